"""The collectives that the model of step time assumes, against those of four real ranks."""

from collections import Counter
from pathlib import Path

import pytest
import support

from trainbench.config.compose import compose
from trainbench.config.deepspeed import communication_settings
from trainbench.scaling.predict import traffic
from trainbench.scaling.predict.describe import setup_of
from trainbench.series.pool import TrainingPool

SMALL = "device=cpu", "procs_per_node=4", "benchmark.global_batch_size=8"
SMALL += ("benchmark.workload.sequence=16",)
WIDE_MLP = "benchmark.workload.ffn=1600"  # too large for ZeRO-3 to keep whole on every rank
CASES = {
    "ZeRO-0": "zero=0 accumulation=2",
    "ZeRO-1": "zero=1 accumulation=2 precision=bf16",
    "ZeRO-2": "zero=2 accumulation=2",
    "ZeRO-2 in buckets": "zero=2 bucket_size=70000",
    "ZeRO-3": f"zero=3 accumulation=2 {WIDE_MLP}",
    "expert": "benchmark=deepseek_tiny zero=1 expert_parallel=2",
    "tensor": "zero=1 tensor_parallel=2 accumulation=2",
    "tensor with recomputation": "zero=0 tensor_parallel=2 recompute=true",
}
ULYSSES = {"size": 2, "micro_batch": 2, "seq_len": 16, "heads": 4, "kv_heads": 2, "head_dim": 16}
SCALAR_BYTES = 128  # the model leaves out messages up to this size: norms, flags and token counts


def config_of(words):
    keys = [w if w.startswith("benchmark") else f"benchmark.deepspeed.{w}" for w in words.split()]
    return compose([*SMALL, *keys]).placed(0)


@pytest.fixture(scope="module")
def recorded():
    configs = [config_of(words) for words in CASES.values()]
    ranks = Path(support.__file__).with_name("recording_ranks.py")
    cases = {"configs": configs, "ulysses": ULYSSES | {"layers": 2}}
    cases["as_on_nccl"] = config_of(CASES["ZeRO-2"])
    with TrainingPool(configs[0], {ranks.name: ranks.read_text()}) as pool:
        return pool.on_ranks("recording_ranks:record", cases)


def totals(transfers):
    """The calls and the bytes of each collective and group size."""
    calls, sizes = Counter(), Counter()
    for collective, ranks, count, size in transfers:
        calls[collective, ranks] += count
        sizes[collective, ranks] += size
    return dict(calls), dict(sizes)


def assumed(setup, phases=("layers", "background", "update")):
    found = (one for one in traffic.transfers(setup) if one.phase in phases)
    return totals((one.collective, one.ranks, one.calls, one.bytes) for one in found)


def real(calls_by_rank):
    """The mean over the ranks, because a router gives each a different share of the tokens."""
    share = 1 / len(calls_by_rank)
    calls = (call for calls in calls_by_rank for call in calls if call[2] > SCALAR_BYTES)
    return totals((collective, ranks, share, share * size) for collective, ranks, size in calls)


@pytest.mark.parametrize(("index", "case"), list(enumerate(CASES)), ids=list(CASES))
def test_the_assumed_collectives_are_those_of_deepspeed(recorded, index, case):
    steps = [rank["steps"][index] for rank in recorded]
    setup = setup_of(config_of(CASES[case]), parameters=steps[0]["parameters"])
    (calls, sizes), (real_calls, real_sizes) = assumed(setup), real([s["calls"] for s in steps])
    assert sizes == pytest.approx(real_sizes, rel=1e-9)
    if case == "expert":  # DeepSeek's norms skip weight decay, and so have a gather of their own
        calls["all_gather", 4] += 1
    assert calls == real_calls


def test_the_assumed_collectives_on_gpus_are_those_of_the_code_for_nccl(recorded):
    steps = [rank["as_on_nccl"] for rank in recorded]
    setup = setup_of(config_of(CASES["ZeRO-2"]), parameters=steps[0]["parameters"])
    assert assumed(setup.replace(on_cpu=False)) == real([step["calls"] for step in steps])


def test_the_assumed_collectives_are_those_of_ulysses(recorded):
    setup = setup_of(config_of("zero=0")).replace(sp=2, micro_batch=2, global_batch=4)
    assert assumed(setup, ["layers"]) == real([rank["ulysses"] for rank in recorded])


def test_the_assumed_settings_are_those_of_the_engine():
    for zero in (1, 2, 3):
        settings = communication_settings(config_of(f"zero={zero}"))
        assert settings["reduce_bucket_size"] == traffic.ZERO_BUCKETS[zero]
