"""The readers of tokens and of checkpoints."""

from itertools import zip_longest

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.language_files import VALIDATION, write_c4, write_govreport, write_indexed

from trainbench.config.compose import compose
from trainbench.core.errors import BadInput

DOCUMENTS = st.lists(st.lists(st.integers(0, 999), max_size=20), min_size=1, max_size=6)


def samples_as_megatron_cuts_them(documents, sequence, seed):
    """GPTDataset's three steps for one epoch, on lists."""
    random, documents = np.random.RandomState(seed), list(documents)
    if seed is not None:
        random.shuffle(documents)
    stream = [token for document in documents for token in document]
    rows = [stream[at : at + sequence + 1] for at in range(0, len(stream) - sequence, sequence)]
    if seed is not None:
        random.shuffle(rows)
    return rows


def rows_of(samples):
    batch = samples[np.arange(len(samples))]
    assert batch["tokens"][:, 1:].tolist() == batch["labels"][:, :-1].tolist()
    return np.hstack([batch["tokens"], batch["labels"][:, -1:]]).tolist()


@given(
    st.lists(DOCUMENTS, min_size=1, max_size=3),
    st.integers(1, 9),
    st.none() | st.integers(0, 2**30),
    st.sampled_from([np.int32, np.uint16]),
)
def test_documents_are_shuffled_then_cut_and_files_take_turns(
    tmp_path_factory, files, sequence, seed, kind
):
    from trainbench.workloads.indexed import Indexed

    folder, shards = tmp_path_factory.mktemp("c4"), []
    for number, documents in enumerate(files):
        write_indexed(folder / f"en.{number}", documents := [*documents, [7] * 10], kind)
        shards.append(samples_as_megatron_cuts_them(documents, sequence, seed))
    prefixes = [folder / f"en.{number}" for number in range(len(files))]
    in_turn = [row for turn in zip_longest(*shards) for row in turn if row]
    assert rows_of(Indexed(prefixes, sequence, 1000, seed=seed)) == in_turn


def test_the_order_is_the_one_that_megatron_core_gave(tmp_path):
    """The rows are from megatron-core 0.16.1, whose builder blended these two files evenly."""
    from trainbench.workloads.indexed import Indexed

    for name, start in (("a", 0), ("b", 100)):
        write_indexed(tmp_path / name, np.split(start + np.arange(21), [2, 3, 9, 12, 17]))
    samples = Indexed([tmp_path / "a", tmp_path / "b"], 4, 200, seed=1234)
    assert rows_of(samples)[:6] == [
        *([18, 19, 20, 0, 1], [118, 119, 120, 100, 101], [3, 4, 5, 6, 7]),
        *([103, 104, 105, 106, 107], [15, 16, 9, 10, 11], [115, 116, 109, 110, 111]),
    ]


@pytest.mark.parametrize("name", ["llama31_8b", "llama31_405b", "gpt_oss_20b", "deepseekv3_671b"])
def test_c4_is_read_in_the_references_order_and_indexed_without_its_tokens(tmp_path, name):
    from trainbench.training.loop import build_workload

    workload = build_workload(compose([f"benchmark={name}"])).replace(sequence=8, eval_sequences=5)
    documents = write_c4(tmp_path)
    contents = {path: path.read_bytes() for path in tmp_path.glob("*.bin")}
    for path, content in contents.items():
        path.write_bytes(bytes(len(content)))
    workload.index(tmp_path, seed=3)
    for path, content in contents.items():
        path.write_bytes(content)
    data = workload.open(tmp_path)
    numbers = (6, 7) if name == "llama31_405b" else (6,)
    files = [documents[f"c4-train.en_{number}_text_document"] for number in numbers]
    turns = zip_longest(*(samples_as_megatron_cuts_them(file, 8, 3) for file in files))
    assert workload.in_order
    assert rows_of(data.train) == [row for turn in turns for row in turn if row]
    eval_seed = None if name == "llama31_405b" else 3
    held_out = samples_as_megatron_cuts_them(documents[VALIDATION], 8, eval_seed)
    assert rows_of(data.eval) == held_out[:5]
    assert data.train.separator == (128_001 if name == "gpt_oss_20b" else None)
    assert workload.random_evaluation == (name == "deepseekv3_671b")


def test_each_evaluation_of_deepseek_draws_other_sequences_whatever_the_ranks(tmp_path):
    from trainbench.training.loop import build_workload

    workload = build_workload(compose(["benchmark=deepseekv3_671b"]))
    workload = workload.replace(sequence=8, eval_sequences=5)
    write_c4(tmp_path)
    write_indexed(tmp_path / VALIDATION, documents := np.arange(150).reshape(15, 10).tolist())
    workload.index(tmp_path, seed=3)
    held_out = workload.open(tmp_path).eval

    def drawn(indices, seed):
        return [tuple(row) for row in held_out.drawn(np.array(indices), seed)["tokens"].tolist()]

    assert drawn(range(5), 1) == drawn([0, 1], 1) + drawn([2, 3, 4], 1) != drawn(range(5), 2)
    assert len(set(drawn(range(5), 1))) == len(held_out) == 5
    whole_file = samples_as_megatron_cuts_them(documents, 8, 3)
    seen = {row for seed in range(200) for row in drawn(range(5), seed)}
    assert seen == {tuple(row[:8]) for row in whole_file}
    with pytest.raises(ValueError, match="resample_eval needs an eval_file"):
        type(workload)(**workload.model_dump() | {"train_files": [], "eval_file": None})


def test_nothing_is_predicted_from_a_separator(tmp_path):
    from trainbench.workloads.indexed import Indexed

    write_indexed(tmp_path / "c4", [[1, 2, 9], [3, 4, 9]])
    batch = Indexed([tmp_path / "c4"], 5, 10, separator=9)[np.array([0])]
    assert batch["labels"].tolist() == [[2, 9, -100, 4, 9]]


@pytest.mark.parametrize(
    ("suffix", "damage", "options", "message"),
    [
        ("bin", lambda content: content[:-4], {}, "has 36 bytes, and its index says 40"),
        ("idx", lambda content: content[:40], {}, "cut short"),
        ("idx", lambda _: b"<html>Access denied</html>" * 2, {}, "not a Megatron index"),
        ("idx", lambda content: content[:34] + bytes(4) + content[38:], {}, "is damaged"),
        ("idx", bytes, {"at_least": 4}, "has 3 sequences"),
        ("idx", bytes, {"vocabulary": 3}, "another tokenizer"),
    ],
)
def test_unfit_indexed_files_are_named(tmp_path, suffix, damage, options, message):
    from trainbench.workloads.indexed import Indexed

    write_indexed(tmp_path / "c4", [range(4), range(6)])
    path = tmp_path / f"c4.{suffix}"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(BadInput, match=message):
        Indexed([tmp_path / "c4"], 3, **{"vocabulary": 10} | options)[np.array([0])]


def test_unfit_packed_sequences_are_named(tmp_path):
    from trainbench.training.loop import build_workload

    workload = build_workload(compose(["benchmark=llama2_70b_lora"]))
    write_govreport(tmp_path, 16)
    with pytest.raises(BadInput, match="of 8,192 tokens each"):
        workload.open(tmp_path)
    with pytest.raises(BadInput, match="has 24 validation sequences"):
        workload.replace(sequence=16).open(tmp_path)
    next(tmp_path.glob("data/train*")).write_bytes(b"PAR1")
    with pytest.raises(BadInput, match=r"train\*\.parquet must have"):
        workload.replace(sequence=16).open(tmp_path)


@given(st.lists(st.integers(1, 5), min_size=3, max_size=3), st.integers(1, 4), st.integers(1, 7))
def test_the_ranks_partitions_make_up_a_fused_tensor(tmp_path_factory, rows, width, ranks):
    import torch
    from safetensors.torch import save_file

    from trainbench.workloads.partitions import Checkpoint

    folder, partitions = tmp_path_factory.mktemp("checkpoint"), []
    parts = [torch.rand(count, width) for count in rows]
    for name, part in zip("qkv", parts, strict=True):
        save_file({f"layer.{name}_proj.weight": part}, folder / f"{name}.safetensors")
    whole = torch.cat(parts)
    for rank in range(ranks):
        tensor, size = torch.empty(0), -(-whole.numel() // ranks)
        tensor.ds_shape, tensor.ds_tensor = whole.shape, torch.zeros(size)
        tensor.ds_numel, tensor.ds_tensor.ds_numel = whole.numel(), size
        tensor.ds_process_group = None
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.distributed, "get_rank", lambda _, rank=rank: rank)
            Checkpoint(folder).load([("layer.qkv_proj.weight", tensor)])
        partitions.append(tensor.ds_tensor)
    assert torch.equal(torch.cat(partitions)[: whole.numel()], whole.flatten())


def test_unfit_checkpoints_are_named(tmp_path):
    import torch
    from safetensors.torch import save_file

    from trainbench.workloads.partitions import Checkpoint

    path = tmp_path / "model.safetensors"
    save_file({"a": torch.ones(4, 2), "b": torch.ones(2).to(torch.float8_e4m3fn)}, path)
    for name, shape, message in [
        ("a", (2, 4), "another model"),
        ("a", (3, 2), "another model"),
        ("b", (2,), "F8_E4M3 weights"),
        ("c", (2,), "lacks c"),
    ]:
        with pytest.raises(BadInput, match=message):
            Checkpoint(tmp_path).load([(name, torch.empty(shape))])
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(BadInput, match="Download it again"):
        Checkpoint(tmp_path)
