"""The split of a step from a GPU's timeline, on traces written in the layout of Kineto."""

import gzip
import json
from itertools import count
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainbench.scaling.profile import Profile
from trainbench.scaling.timeline import packed, split, timeline_of

ORIGIN = 5_012_345_678_901.125  # Kineto counts microseconds from a distant base time
GEMM = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64"
GATHER = "ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
OLD_REDUCE = "ncclKernel_AllReduce_RING_LL_Sum_float(ncclDevComm*, unsigned long, ncclWork*)"
LAUNCHES = count(100)


def event(name, start_ms, end_ms, category="kernel", stream=7):
    times = {"ts": ORIGIN + 1000 * start_ms, "dur": 1000 * (end_ms - start_ms)}
    arguments = {"device": 0, "context": 1, "stream": stream, "correlation": next(LAUNCHES)}
    place = {"pid": 0, "tid": stream, "args": arguments}
    return {"ph": "X", "cat": category, "name": name} | times | place


NOT_WORK = [
    {"ph": "M", "name": "thread_name", "ts": ORIGIN, "pid": 0, "tid": 7, "args": {"name": "s"}},
    {
        "ph": "f",
        "id": 1,
        "pid": 0,
        "tid": 7,
        "ts": ORIGIN,
        "cat": "ac2g",
        "name": "ac2g",
        "bp": "e",
    },
    {"ph": "i", "s": "g", "name": "Record Window End", "pid": "", "tid": "", "ts": ORIGIN + 1e6},
    {"ph": "X", "cat": "Trace", "name": "PyTorch Profiler (0)", "ts": ORIGIN - 1e5, "dur": 1e6},
    event("nccl:all_gather", -5, 500, "gpu_user_annotation", 20),
    event("cudaStreamSynchronize", -5, 500, "cuda_runtime"),
]


def splits_ms(*ranks):
    timelines = [timeline_of([*NOT_WORK, *events]) for events in ranks]
    shortest = list(map(min, zip(*(one.collective_seconds for one in timelines), strict=True)))
    return [tuple(round(1000 * part, 3) for part in split(one, shortest)) for one in timelines]


def test_only_communication_that_no_compute_hides_is_exposed():
    events = [
        event("Memcpy HtoD (Pinned -> Device)", 0, 1, "gpu_memcpy"),
        event(GEMM, 1, 10),
        event(GATHER, 4, 14, stream=20),
        event(OLD_REDUCE, 12, 16, stream=24),
        event(GEMM, 18, 20),  # the GPU was idle for 2 ms, waiting for the host
    ]
    assert splits_ms(events) == [(14, 0, 6, 12)]


def test_waiting_for_a_late_rank_is_not_communication():
    early = [event(GEMM, 0, 10), event(GATHER, 10, 33)]
    late = [event(GEMM, 0, 30), event(GATHER, 30, 33)]
    assert splits_ms(early, late) == [(10, 20, 3, 3), (30, 0, 3, 3)]


def test_collectives_are_matched_by_launch_order_and_not_by_their_place_in_the_file():
    def rank():
        return [event(GEMM, 0, 1), event(GATHER, 1, 9), event(OLD_REDUCE, 9, 10)]

    assert splits_ms(rank(), rank()[::-1]) == [(1, 0, 9, 9)] * 2


SPANS = st.lists(st.tuples(st.integers(0, 40), st.integers(1, 12)), min_size=1, max_size=8)


@given(SPANS, SPANS)
def test_the_split_equals_a_count_of_milliseconds(kernels, collectives):
    busy, sending = (
        {ms for start, length in spans for ms in range(start, start + length)}
        for spans in (kernels, collectives)
    )
    events = [event(GEMM, start, start + length) for start, length in kernels]
    events += [event(GATHER, start, start + length) for start, length in collectives]
    length, exposed = max(busy | sending) + 1 - min(busy | sending), len(sending - busy)
    assert splits_ms(events) == [(length - exposed, 0, exposed, len(sending))]


def test_a_large_trace_keeps_its_start_and_says_how_much_is_left_out():
    random = Random(0)
    events = [event(f"kernel_{random.random()}", start, start + 1) for start in range(2000)]
    trace = {"schemaVersion": 1, "traceEvents": [*reversed(events), NOT_WORK[0]]}
    assert json.loads(gzip.decompress(packed(trace)))["eventsLeftOut"] == 0
    content = packed(trace, max_bytes=10_000)
    cut = json.loads(gzip.decompress(content))
    assert len(content) <= 10_000 and 0 < cut["eventsLeftOut"] < 1900
    assert cut["traceEvents"] == [NOT_WORK[0], *events[: -cut["eventsLeftOut"]]]


@pytest.mark.parametrize(
    ("measured", "codes"),
    [
        ({"compute": 0.72, "exposed": 0.3}, []),
        ({"compute": 0.7}, []),
        ({"compute": 1.3}, ["split_mismatch"]),  # the network's share would be negative
        ({"compute": 0.3}, ["split_mismatch"]),  # more is missing than the collectives took
        ({"compute": 1.0, "exposed": 0.3}, ["split_mismatch"]),
        ({"compute": 0.7, "lacks_timeline": True}, ["no_timeline"]),
    ],
)
def test_a_split_that_does_not_add_up_says_so(measured, codes):
    unused = ["input", "stragglers", "evaluation", "slowest_rank", "slowest_excess"]
    fields = dict.fromkeys(unused, 0) | {"evaluation_interval": 1, "accumulation": 1}
    profile = Profile(blocks=[1.0], communication=0.4, traffic=[], **fields, **measured)
    assert [finding.code for finding in profile.findings("nodes=2")] == codes
    assert sum(profile.parts().values()) == pytest.approx(1)
