"""A benchmark that names a model, a text and a tokenizer, as it is composed without torch."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import EXAMPLES

from trainbench.config import compose as composing
from trainbench.config import text
from trainbench.config.compose import compose
from trainbench.config.identity import identity_of
from trainbench.config.model import ModelKeys, shape_of
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput
from trainbench.data.cache import fetch

BENCHMARK = """\
defaults: [causal_lm, _self_]
model: config.json
text: corpus
target: {metric: loss, value: 5, direction: min}
"""
TOKENIZER = {
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {"type": "WordLevel", "vocab": {"?": 0, "to": 1, "be": 70_000}, "unk_token": "?"},
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINBENCH_DATA", str(tmp_path / "cache"))
    folder = tmp_path / "project"
    for inner in ("benchmark", "corpus"):
        (folder / inner).mkdir(parents=True)
    (folder / "benchmark/mine.yaml").write_text(BENCHMARK)
    shutil.copy(EXAMPLES / "own_text/config.json", folder)
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    (folder / "corpus/a.txt").write_text("to be\nor not")
    (folder / "corpus/b.txt").write_text("to be\n")
    return folder


def subject(folder):
    return identity_of(compose(["benchmark=mine"], [folder])).subject


def edit(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("config.json", b"192", b"128"),
        ("corpus/b.txt", b"be", b"bo"),
        ("tokenizer.json", b"1", b"2"),
    ],
)
def test_the_identity_follows_the_config_the_text_and_the_tokenizer(project, name, old, new):
    before = subject(project)
    edit(project / name, old, new)
    assert subject(project) != before


def test_the_identity_ignores_where_and_how_the_files_are_saved(project):
    before = subject(project)
    edit(
        project / "config.json", b"{", b'{"transformers_version": "4.1", "torch_dtype": "float16",'
    )
    for path in filter(Path.is_file, project.rglob("*")):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    (project / "corpus/.DS_Store").write_bytes(b"\0\1")
    assert subject(project.rename(project.with_name("moved"))) == before


def test_a_text_is_tokenised_in_name_order_or_taken_as_bytes(project):
    def tokens(*overrides):
        data = compose(["benchmark=mine", *overrides], [project]).benchmark.data
        return (fetch(data, {}).folder / "tokens.bin").read_bytes()

    assert list(memoryview(tokens()).cast("I")) == [1, 70_000, 0, 0, 1, 70_000]
    assert tokens("benchmark.tokenizer=bytes") == b"to be\nor not\nto be\n"


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.text("ab é", max_size=20), min_size=2, max_size=6), st.data())
def test_pieces_do_not_depend_on_how_a_text_is_split_into_files(tmp_path_factory, lines, data):
    folder, lines = tmp_path_factory.mktemp("text"), [f"{line}\n" for line in lines]
    cut = data.draw(st.integers(0, len(lines)))
    (folder / "parts").mkdir()
    for name, part in {"whole": lines, "parts/1": lines[:cut], "parts/2": lines[cut:]}.items():
        (folder / name).write_text("".join(part), encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "PIECE_CHARACTERS", 8)
        whole, parts = (list(text.text_pieces(folder / name)) for name in ("whole", "parts"))
    assert whole == parts and "".join(whole) == "".join(lines) and max(map(len, whole)) <= 8


def test_the_plan_holds_the_whole_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stated = '{"model_type": "gpt2", "n_embd": 8, "n_positions": 32, "limit": [0, Infinity]}'
    Path("config.json").write_text(stated)
    stored = compose(["benchmark.model=config.json"]).model_dump_json()
    benchmark = Config.model_validate_json(stored).built_in
    assert benchmark.name == "gpt2"
    assert benchmark.workload["config"]["limit"] == [0, {"__float__": "Infinity"}]
    assert shape_of(benchmark.workload).items() >= {"hidden": 8, "ffn": 32, "sequence": 32}.items()


def test_seq_len_sets_a_bundled_models_sequence_length():
    assert compose(["benchmark.seq_len=32"]).built_in.workload["sequence"] == 32
    assert set(composing.MODEL_KEYS) == set(ModelKeys.model_fields)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b'{"model_type": "llama",}', "is not valid JSON"),
        ("config.json", b"[]", "it has no model_type"),
        ("config.json", b'{"model_type": "t5", "is_encoder_decoder": true}', "an encoder-decoder"),
        ("config.json", None, "config.json does not exist"),
        ("tokenizer.json", None, "has no tokenizer.json. Set `tokenizer:`.*`bytes`"),
        ("tokenizer.json", b"{}", "is not a tokenizer.json"),
        ("corpus/b.txt", "to be".encode("utf-16"), "b.txt is not UTF-8 text"),
    ],
)
def test_a_bad_file_gets_one_message(project, name, content, message):
    if content:
        (project / name).write_bytes(content)
    else:
        (project / name).unlink()
    with pytest.raises(BadInput, match=message):
        fetch(compose(["benchmark=mine"], [project]).benchmark.data, {})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("benchmark=llama_tiny benchmark.model=x", "has a workload of its own"),
        ("benchmark=dlrm_tiny benchmark.seq_len=8", "has no sequence length"),
        ("benchmark.text=x", "only together with benchmark.model"),
        ("benchmark.model=/no/such/folder", "does not exist"),
    ],
)
def test_keys_that_do_not_fit_are_refused(overrides, message):
    with pytest.raises(BadInput, match=message):
        compose(overrides.split())


@pytest.mark.slow
def test_a_hub_name_gives_its_config_and_an_unknown_one_a_message():
    benchmark = compose(["benchmark.model=openai-community/gpt2"]).built_in
    assert (benchmark.name, benchmark.workload["sequence"]) == ("gpt2", 1024)
    with pytest.raises(BadInput, match="is not a file, a folder or a name on the Hugging Face Hub"):
        compose(["benchmark.model=openai-community/no-such-model"])
