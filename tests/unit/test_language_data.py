"""The readers of tokens and of checkpoints."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.language_files import write_govreport, write_indexed

from trainbench.config.compose import compose
from trainbench.core.errors import BadInput

DOCUMENTS = st.lists(st.lists(st.integers(0, 999), min_size=1, max_size=20), min_size=1, max_size=6)


@given(st.lists(DOCUMENTS, min_size=1, max_size=3), st.integers(1, 9), st.booleans())
def test_indexed_files_give_every_token_once_as_a_label(tmp_path_factory, files, sequence, wide):
    from trainbench.workloads.tokens import Indexed

    folder, tokens, labels = tmp_path_factory.mktemp("c4"), [], []
    for number, documents in enumerate(files):
        write_indexed(folder / f"en.{number}", documents, np.int32 if wide else np.uint16)
        stream = [token for document in documents for token in document]
        used = (len(stream) - 1) // sequence * sequence
        tokens, labels = tokens + stream[:used], labels + stream[1 : used + 1]
    samples = Indexed([folder / f"en.{number}" for number in range(len(files))], sequence, 1000)
    assert len(samples) * sequence == len(tokens)
    if tokens:
        batch = samples[np.arange(len(samples))]
        assert batch["tokens"].flatten().tolist() == tokens
        assert batch["labels"].flatten().tolist() == labels


def test_nothing_is_predicted_from_a_separator(tmp_path):
    from trainbench.workloads.tokens import Indexed

    write_indexed(tmp_path / "c4", [[1, 2, 9], [3, 4, 9]])
    batch = Indexed([tmp_path / "c4"], 5, 10, separator=9)[np.array([0])]
    assert batch["labels"].tolist() == [[2, 9, -100, 4, 9]]


@pytest.mark.parametrize(
    ("suffix", "damage", "options", "message"),
    [
        ("bin", lambda content: content[:-4], {}, "has 36 bytes, and its index says 40"),
        ("idx", lambda content: content[:40], {}, "cut short"),
        ("idx", lambda _: b"<html>Access denied</html>" * 2, {}, "not a Megatron index"),
        ("idx", bytes, {"first": 4}, "has 3 sequences"),
        ("idx", bytes, {"vocabulary": 3}, "another tokenizer"),
    ],
)
def test_unfit_indexed_files_are_named(tmp_path, suffix, damage, options, message):
    from trainbench.workloads.tokens import Indexed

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
