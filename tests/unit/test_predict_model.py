"""The model of step time: its errors on real and on simulated clusters, and its monotonicity."""

import csv
from statistics import fmean, median

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SHARED, require
from support.step_times import CLUSTERS, held_out, simulated_rows, write_table

from trainbench.scaling.predict.fit import fit
from trainbench.scaling.predict.model import step_seconds
from trainbench.scaling.predict.setup import Case, Network, Setup, Shape
from trainbench.scaling.predict.sources import read_sources
from trainbench.scaling.predict.traffic import transfers

LLAMA_8B = Shape(
    hidden=4096, ffn=14336, layers=32, heads=32, kv_heads=8, vocab=128256, seq_len=8192
)
MOE = LLAMA_8B.replace(expert_layers=32, experts=8, top_k=2, expert_ffn=2048)


def published(name):
    path = SHARED / "published" / f"step_times_h100_{name}.csv"
    require(path.exists(), f"needs {path}")
    return list(csv.DictReader(path.read_text().splitlines()))


def median_error(pairs):
    return median(abs(step.value / true - 1) for step, true in pairs)


def share_held(pairs):
    return fmean(step.low <= true <= step.high for step, true in pairs)


@pytest.mark.parametrize("name", ["efa", "fsdp"])
def test_real_clusters_are_predicted_from_four_nodes(tmp_path, name):
    pairs = held_out(tmp_path, published(name))
    assert median_error(pairs) <= 0.07
    assert 0.7 <= share_held(pairs) <= 0.9
    assert median(step.high / step.low for step, _ in pairs) <= 1.5


@pytest.mark.parametrize("name", ["efa", "fsdp"])
def test_a_model_that_was_left_out_of_the_fit_is_predicted(tmp_path, name):
    rows = published(name)
    for model in {row["model"] for row in rows if int(row["nodes"]) > 4}:
        assert median_error(held_out(tmp_path, rows, model)) <= 0.1, model


@pytest.mark.parametrize("hardware", CLUSTERS, ids=lambda hardware: hardware.gpu)
def test_other_hardware_that_follows_other_laws_is_predicted(tmp_path, hardware):
    pairs = held_out(tmp_path, simulated_rows(hardware, 240))
    assert median_error(pairs) <= 0.07
    assert 0.65 <= share_held(pairs) <= 0.9


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    rows = simulated_rows(CLUSTERS[0], 40, sizes=(1, 2, 4))
    return fit(
        read_sources([write_table(tmp_path_factory.mktemp("fit") / "a.csv", rows)]).measurements
    )


setups = st.builds(
    Setup,
    model=st.just("any"),
    gpu=st.just("any"),
    shape=st.sampled_from([LLAMA_8B, MOE, LLAMA_8B.replace(hidden=512, ffn=2048, seq_len=128)]),
    nodes=st.sampled_from([1, 2, 3, 16, 512]),
    gpus_per_node=st.sampled_from([1, 4, 8]),
    zero=st.integers(0, 3),
    micro_batch=st.integers(1, 8),
    global_batch=st.integers(1, 10_000),
    **dict.fromkeys(["tp", "sp", "ep"], st.sampled_from([1, 1, 2, 8])),
    **dict.fromkeys(["deepspeed", "on_cpu", "recompute", "overlap"], st.booleans()),
).filter(lambda setup: not setup.problem())


@settings(max_examples=150)
@given(setups, st.floats(6, 13), st.floats(-7, -2), st.floats(1, 100), st.floats(1, 100))
def test_a_better_fabric_is_never_slower(fitted, setup, bandwidth, latency, faster, quicker):
    worse = Network(10**bandwidth, 10**latency)
    better = [
        Network(worse.bytes_per_s * faster, worse.latency_seconds),
        Network(worse.bytes_per_s, worse.latency_seconds / quicker),
    ]
    slow, *others = fitted.predict([Case(setup, network) for network in (worse, *better)])
    for fast in others:
        for end in ("value", "low", "high"):
            assert getattr(fast, end) <= getattr(slow, end) * (1 + 1e-12)  # up to rounding
    assert slow.low < slow.value < slow.high


def test_a_slow_node_and_a_slow_link_each_cost_time(fitted):
    setup = fitted.measurements[0].case.setup.resized(4, 64)
    cluster, case = fitted.cluster_for(setup), Case(setup, Network(1e11))
    healthy = step_seconds(case, cluster)
    slowed = step_seconds(case, cluster._replace(slowness=2 * cluster.slowness))
    assert 1.2 * healthy < slowed <= 2 * healthy
    assert step_seconds(Case(setup, Network(1e10)), cluster) > 1.2 * healthy


def test_zero_3_at_full_size_sends_what_deepspeed_was_seen_to():
    """One rank of 512 made 307 all-gathers of 30.20 GB, and 17 reduce-scatters of 16.06 GB."""
    job = {"nodes": 64, "gpus_per_node": 8, "zero": 3, "micro_batch": 1, "global_batch": 512}
    setup = Setup(model="8b", gpu="any", shape=LLAMA_8B, deepspeed=True, **job)
    scatter, gather, _ = transfers(setup)
    assert (scatter.calls, scatter.bytes) == (17, pytest.approx(16.06e9, rel=1e-3))
    assert (gather.calls, gather.bytes) == pytest.approx((307, 30.20e9), rel=0.02)
