"""The arithmetic of scaling studies, on made-up points."""

import math
import random
from statistics import fmean

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from trainbench.config.study import Scale
from trainbench.core.statistics import around
from trainbench.scaling.point import ScalePoint, with_speedups
from trainbench.scaling.predict.forecasts import forecasts
from trainbench.scaling.predict.stored import Forecast
from trainbench.scaling.predict.training_time import samples_at
from trainbench.scaling.profile import Profile, Traffic

GRADIENTS, BATCH = 1e8, 4096


def true_step(nodes, bandwidth, latency=1e-5):
    """Of a ring all-reduce that nothing hides: compute, and communication."""
    return 0.01 + 1e-3 * BATCH / nodes, 2 * (nodes - 1) * (latency + GRADIENTS / nodes / bandwidth)


def point_at(nodes, bandwidth, samples=1e6):
    compute, talking = true_step(nodes, bandwidth)
    step = compute + talking
    profile = Profile(
        **dict.fromkeys(["input", "stragglers", "slowest_rank", "slowest_excess"], 0),
        blocks=[step] * 3,  # repeats that agree show that the profile is exact
        compute=compute,
        communication=talking,
        evaluation=1e-9,
        evaluation_interval=BATCH,
        accumulation=1,
        traffic=[Traffic(collective="all_reduce", ranks=nodes, calls=1, bytes=GRADIENTS)]
        * (nodes > 1),
    )
    return ScalePoint(
        name=str(nodes),
        benchmark="made-up",
        nodes=nodes,
        ranks=nodes,
        global_batch_size=BATCH,
        backend="gloo",
        status="valid",
        seconds=samples / BATCH * step,
        samples=samples,
        samples_per_s=BATCH / step,
        shares={name: part / step for name, part in profile.parts().items()} | {"evaluation": 0},
        busbw_bytes_per_s=bandwidth if nodes > 1 else None,
        latency_seconds=2 * (nodes - 1) * 1e-5,
        profile=profile,
    )


@given(st.integers(2, 512), st.floats(1e7, 1e11), st.floats(0.8, 3))
def test_the_lost_parts_add_up_to_the_time_beyond_perfect_scaling(nodes, bandwidth, extra):
    base, point = with_speedups([point_at(1, bandwidth), point_at(nodes, bandwidth, extra * 1e6)])
    assert point.speedup.value == pytest.approx(base.seconds / point.seconds)
    assert sum(point.lost_seconds.values()) == pytest.approx(point.seconds - base.seconds / nodes)
    assert point.lost_seconds["communication"] == pytest.approx(
        1e6 / BATCH * true_step(nodes, bandwidth)[1], rel=1e-9, abs=1e-9
    )
    assert point.throughput_efficiency / extra == pytest.approx(point.efficiency.value)


@settings(max_examples=4)
@given(st.floats(1e7, 1e10), st.floats(0.1, 10))
@example(1e7, 10)
@example(3e8, 10)
@example(1e10, 10)
def test_the_model_finds_a_known_law_and_where_it_stops_paying(bandwidth, times):
    points = [point_at(nodes, bandwidth) for nodes in (1, 2, 4)]
    *_, other = forecasts(points, Scale(bandwidths=[times * bandwidth], predict=[3000]))
    steps = {nodes: sum(true_step(nodes, times * bandwidth)) for nodes in (2**n for n in range(11))}
    for one in other.predictions[:-1]:
        assert one.step_seconds.value == pytest.approx(steps[one.nodes], rel=0.02)
        assert one.seconds.low < steps[one.nodes] * 1e6 / BATCH < one.seconds.high
    # Beyond the only batch size that was tried, nothing is known of convergence.
    assert (other.predictions[-1].global_batch_size, other.predictions[-1].seconds) == (6000, None)
    last = other.pays_up_to_nodes
    assert last == 1024 or steps[last] / steps[2 * last] < 1.25 * 1.02
    assert last == 1 or steps[last // 2] / steps[last] > 1.25 / 1.02


def test_communication_that_compute_hid_shows_again_on_a_slower_fabric():
    def hidden(point):
        profile = point.profile.replace(blocks=[point.profile.compute])
        shares = {"compute": 1, "evaluation": 0}
        return point.replace(profile=profile, shares=shares, samples_per_s=BATCH / profile.step)

    points = [hidden(point_at(nodes, 1e10)) for nodes in (2, 4)]
    found = [one for one in forecasts(points, Scale(bandwidths=[1e7])) if isinstance(one, Forecast)]
    fast, slow = (forecast.predictions[2].step_seconds.value for forecast in found)
    assert fast == pytest.approx(true_step(4, 1e10)[0], rel=0.01)
    # Its one bucket leaves after the backward pass, so none of it is hidden.
    assert slow == pytest.approx(sum(true_step(4, 1e7)), rel=0.02)


def test_the_rcp_curve_is_interpolated_and_carried_on():
    curve = [(16, 1000), (32, 1200), (64, 2000)]
    assert [samples_at(curve, size) for size in (8, 24, 64, 128)] == [1000, 1100, 2000, 3600]


def test_intervals_hold_the_true_ratio_19_times_in_20():
    draw, held = random.Random(1), 0
    for _ in range(1000):
        a = [draw.lognormvariate(math.log(2), 0.05) for _ in range(3)]
        b = [draw.lognormvariate(0, 0.03) for _ in range(5)]
        interval = around(fmean(a) / fmean(b), a, b)
        held += interval.low < 2 < interval.high
    assert 925 < held < 975
