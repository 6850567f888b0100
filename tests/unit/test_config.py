"""Composing configs, and refusing bad ones."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import EXAMPLES, folder_with

from trainbench.config.compose import compose
from trainbench.config.identity import identity_of
from trainbench.core.errors import BadInput
from trainbench.core.redaction import redact, secrets_in


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nodez=2"], "Unknown key nodez. Did you mean nodes?"),
        (["+nodez=2"], "Unknown key nodez. Did you mean nodes?"),
        (["++benchmark.optimizer.lrr=1"], "Did you mean benchmark.optimizer.lr?"),
        (
            ["+benchmark.workload.hiden=32"],
            "Unknown key benchmark.workload.hiden. Did you mean hidden?",
        ),
        (["deepspeed.zero=3"], "Did you mean benchmark.deepspeed.zero?"),
        (["launcher.partition=gpu"], "Unknown key launcher.partition for the local launcher"),
        (
            ["benchmark=lama_tiny"],
            "There is no benchmark named lama_tiny. Did you mean llama_tiny?",
        ),
        (["procs_per_node=3", "device=cpu"], "does not divide among 3 ranks"),
        (["nodes=0"], "nodes is 0, but it should be greater than or equal to 1"),
        (["nodes=2"], "launcher=local has one node"),
        (["nodes=1,2"], "a series takes one"),
        (["runs"], "Overrides look like"),
        (["benchmark.deepspeed.zero=4"], "less than or equal to 3"),
        (["benchmark.target.value=nan"], "finite"),
        (["launcher=slurm", "launcher.time=2h"], "not a Slurm time"),
        (["launcher=slurm", "launcher.account=a\n#SBATCH --x"], "no line break"),
        (["launcher.env.HF_TOKEN=hf_abcdefgh"], "looks like a secret"),
        (["launcher.before_run=curl https://me:hunter22@127.0.0.1"], "holds a password"),
        (["benchmark.workload.heads=5"], "multiple of twice the heads"),
        (["benchmark.workload._target_=nowhere.Model"], "Cannot import nowhere.Model"),
        (["benchmark.deepspeed.extra.gradient_cliping=1"], "Did you mean gradient_clipping?"),
        (
            ["launcher.before_run=export WANDB_API_KEY=hunter22"],
            "WANDB_API_KEY looks like a secret",
        ),
        (["rcp=7"], "No RCP table"),
        (["benchmark.deepspeed.extra.zero_optimization.stage=3"], "Set benchmark.deepspeed.zero"),
        (["benchmark.deepspeed.extra.comet.api_key=hunter22"], "comet.api_key looks like a secret"),
    ],
)
@pytest.mark.trains
def test_bad_input_gets_one_message_and_starts_nothing(cli, words, message):
    done = cli("run", "out=out", "tracking=off", *words, code=2)
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert "hunter22" not in done.stderr and "hf_abc" not in done.stderr
    assert not list(cli.cwd.iterdir())


def test_dry_run_writes_nothing_and_warns_of_a_missing_rcp(cli):
    done = cli("run", "--dry-run", "benchmark.global_batch_size=4096")
    assert "does not cover batch size 4096" in done.stderr
    assert "global_batch_size: 4096" in done.stdout
    assert not list(cli.cwd.iterdir())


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
    with pytest.raises(BadInput, match=r"experiment holds the secret in \$HF_TOKEN"):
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


@pytest.mark.trains
def test_own_deepspeed_json(cli):
    (cli.cwd / "ds.json").write_text("""{
        // as Transformers' users have it
        "train_batch_size": "auto", "train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0.5,
        "bf16": {"enabled": "auto"}, "fp16": {"enabled": false},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.002, "betas": "auto"}},
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 5e5},
    }""")
    words = "benchmark.deepspeed.file=ds.json", "benchmark.target.value=5", "device=cpu"
    done = cli("run", *words, "runs=1", "tracking=off", "out=out")
    assert "ZeRO-1 in fp32, global batch 32 = 2 ranks x 4 x 4 accumulation steps" in done.stderr
    benchmark = json.loads((cli.cwd / "out/plan.json").read_text())["config"]["benchmark"]
    assert (benchmark["optimizer"]["lr"], benchmark["optimizer"]["clip"]) == (0.002, 0.5)
    assert benchmark["deepspeed"]["extra"]["zero_optimization"] == {"reduce_bucket_size": 500_000}
    assert cli.result()["runs"][0]["converged"]


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ('{"train_batch_size": 64}', [], "global batch size is 32"),
        ('{"optimizer": {"type": "Lamb"}}', [], "would not follow"),
        ('{"zero_optimization": {"stage": 1}}', ["deepspeed=zero3"], "Drop one"),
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
