"""Composing configs, and refusing bad ones."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import EXAMPLES, folder_with

from trainbench.config.compose import compose
from trainbench.config.identity import identity_of
from trainbench.core.errors import BadInput
from trainbench.core.redaction import redact, secrets_in


@given(st.integers(1, 16), st.integers(1, 64), st.integers(1, 64))
def test_the_batch_is_split_exactly(ranks, share, limit):
    config = BASE.replace(procs_per_node=ranks)
    settings = config.benchmark.deepspeed.replace(max_micro_batch=limit)
    benchmark = config.benchmark.replace(global_batch_size=ranks * share, deepspeed=settings)
    micro, accumulation = config.replace(benchmark=benchmark).batches()
    assert micro * accumulation == share
    assert micro == max(n for n in range(1, limit + 1) if share % n == 0)


BASE = compose([])


@pytest.mark.parametrize(
    ("override", "same"),
    [
        ("benchmark.workload.hidden=32", False),
        ("benchmark.target.value=2.5", False),
        ("benchmark.eval_every=640", False),
        ("benchmark.data.prepare.pattern='*hamlet*'", False),
        ("benchmark.global_batch_size=64", True),
        ("benchmark.optimizer.lr=0.1", True),
        ("deepspeed=zero3", True),
    ],
)
def test_an_rcp_is_tied_to_model_data_and_target(override, same):
    assert (identity_of(compose([override])).subject == identity_of(BASE).subject) == same


def test_editing_own_code_unties_its_rcp_and_its_prepared_data(tmp_path):
    text = (
        "defaults: [llama_tiny]\nworkload: {_target_: mine.W}\ndata: {prepare: {_target_: prep.f}}"
    )
    (folder,) = folder_with(tmp_path, benchmark__mine=text)

    def ties(*words, **files):
        for name, code in files.items():
            (folder / f"{name}.py").write_text(code)
        config = compose(["benchmark=mine", *words], [folder])
        return identity_of(config).subject, config.benchmark.data.digest

    subject, data = ties(mine="import layers", layers="act = 'gelu'", prep="a = 1", other="")
    assert ties(layers='act = "gelu"  # smooth', other="b = 2") == (subject, data)
    pinned = ties("benchmark.revision=1")
    changed = ties(layers="act = 'relu'")
    assert changed[0] != subject and changed[1] == data
    assert ties("benchmark.revision=1") == pinned
    assert not set(ties(prep="a = 2")) & set(changed)


def test_a_launcher_without_a_kind_is_told_how_to_start(tmp_path):
    with pytest.raises(BadInput, match="needs a kind"):
        compose(["launcher=site"], folder_with(tmp_path, launcher__site="partition: gpu"))


def test_a_file_cannot_build_on_itself(tmp_path):
    with pytest.raises(BadInput, match="itself among its defaults"):
        compose([], folder_with(tmp_path, benchmark__llama_tiny="defaults: [llama_tiny, _self_]"))


def test_a_secret_is_refused_in_a_config_unless_it_is_a_plain_word(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "trainbench")
    monkeypatch.setenv("HF_TOKEN", "hf_abc123")
    compose([])
    with pytest.raises(BadInput, match=r"experiment contains the secret in \$HF_TOKEN"):
        compose(["experiment=run-hf_abc123"])


def test_a_users_file_wins_and_can_build_on_a_bundled_one(tmp_path):
    folders = folder_with(
        tmp_path,
        benchmark__mine="\ufeffdefaults: [llama_tiny]\r\nruns: 5\r\n",
        benchmark__broken="a: [",
        launcher__local="kind: local\nretries: 7",
    )
    config = compose(["benchmark=mine"], folders)
    assert (config.benchmark.name, config.benchmark.runs, config.launcher.retries) == ("mine", 5, 7)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defaults: [llama_tiny]\nrunz: 5", "Unknown key benchmark.runz"),
        ("defaults: [llama_tiny]\nruns: 5\nruns: 3", "duplicate key runs"),
        ("defaults: [llama_tiny]\n\truns: 5", "mine.yaml is not valid YAML"),
        ("defaults: [lama]", "lama"),
        ("runs: 5".encode("utf-16"), "not UTF-8"),
        ("a: " + "[" * 100 + "]" * 100, "levels"),
        ("", "benchmark.runs is missing"),
        ("- 1", "mapping"),
        ("defaults: [llama_tiny]\nruns: ${nothing}", "nothing"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        compose(["benchmark=mine"], folder_with(tmp_path, benchmark__mine=text))


def test_text_stays_as_typed(tmp_path):
    text = "defaults: [slurm]\ntime: 1:30:00\naccount: 0123\nsetup: ['export A=${HOME}/$(id -u)']"
    words = ["launcher=site", "launcher.nodelist=n[1-2],n7", "launcher.env.X=007", "out=1e3 (new)"]
    config = compose(words, folder_with(tmp_path, launcher__site=text))
    launcher = config.launcher
    assert (launcher.time, launcher.account, launcher.nodelist) == ("1:30:00", "0123", "n[1-2],n7")
    assert (launcher.setup, launcher.env) == (["export A=${HOME}/$(id -u)"], {"X": "007"})
    assert str(config.out) == "1e3 (new)"


@pytest.mark.parametrize("name", ["our_cluster", "slurm", "ray", "ray_on_slurm", "kuberay"])
def test_launcher_presets_compose(name):
    assert compose([f"launcher={name}"], [EXAMPLES / "site"]).launcher.kind in ("slurm", "ray")


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ('{"train_batch_size": 64}', [], "global batch size is 32"),
        ('{"optimizer": {"type": "Lamb"}}', [], "would not follow"),
        ('{"zero_optimization": {"stage": 1}}', ["deepspeed=zero3"], "Remove the setting"),
        ('{"bf16": {"enabled": "maybe"}}', [], "bf16.enabled must be true, false"),
        ('{"a": 1, "a": 2}', [], "twice"),
        ('{"a": ', [], "not valid JSON"),
        ("", [], "is empty"),
    ],
)
def test_a_deepspeed_json_that_disagrees_is_refused(tmp_path, text, words, message):
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(BadInput, match=message):
        compose([f"benchmark.deepspeed.file={tmp_path}/ds.json", *words])


def test_secrets_are_told_from_settings():
    environment = {"HF_TOKEN": "hf_secret", "MLFLOW_TRACKING_URI": "postgresql://u:p%40ssword@h/db"}
    environment |= {"TOKENIZER_PATH": "/models/t", "RAY_AUTH_TOKEN_PATH": "/run/token"}
    environment |= {"MAX_TOKEN": "1048576", "PWD": "/home/user"}
    assert set(secrets_in(environment)) == {"hf_secret", "p%40ssword", "p@ssword"}
    assert redact("at https://u:pw@h/x?token=abc&a=1", []) == "at https://***@h/x?token=***&a=1"


def test_an_empty_section_keeps_what_it_inherits(tmp_path):
    (tmp_path / "benchmark").mkdir()
    (tmp_path / "benchmark/mine.yaml").write_text(
        "defaults: [llama_1b, _self_]\ndeepspeed: # none\n"
    )
    inherited = compose(["benchmark=llama_1b"]).benchmark.deepspeed
    assert inherited != type(inherited)()
    assert compose(["benchmark=mine"], [tmp_path]).benchmark.deepspeed == inherited
