"""From a meter's readings to power logs, whose mean must be that of the timed part alone."""

import random
from itertools import accumulate, cycle, islice

import pytest
from mlperf_logging.result_summarizer.result_summarizer import _compute_total_power
from support.submissions import LAUNCH_MS, write_log

from trainbench.config.launcher import PowerMeter
from trainbench.series.meter_process import MeterReport
from trainbench.series.power_logs import _write_logs


def report(skew_s=0, missing=(), every_s=1):
    """A node that draws 1000 W during the run's 100 s, and 100 W before and after."""
    seconds = (at for at in range(-600, 200, every_s) if at not in missing)
    readings = [
        (LAUNCH_MS + 1000 * (at + skew_s), "power_reading", 1000 if 0 < at <= 100 else 100)
        for at in seconds
    ]
    return MeterReport(time_ms=LAUNCH_MS + 1000 * (200 + skew_s), events={"": readings})


def write(tmp_path, second):
    meter, log = PowerMeter(start="x"), write_log(tmp_path, 0)
    return _write_logs(meter, ["a", "b"], [report(), second], log, tmp_path / "power/result_0")


@pytest.mark.parametrize("skew_s", [0, -45, 3600])
def test_idle_time_and_a_wrong_clock_do_not_change_the_official_energy(tmp_path, skew_s):
    assert write(tmp_path, report(skew_s)) == []
    joules = _compute_total_power(str(tmp_path), "result_0.txt", 100_000, "5.1.0")
    assert joules == pytest.approx(2 * 1000 * 100)


@pytest.mark.parametrize(
    "missing", [range(-600, 20), range(40, 60), range(80, 200), range(-9, 190)]
)
def test_a_gap_on_one_node_leaves_the_run_without_power_logs(tmp_path, missing):
    (problem,) = write(tmp_path, report(missing=missing))
    assert "node_1 has no reading for" in problem and not (tmp_path / "power").exists()


def test_a_slow_meter_is_used_and_reported(tmp_path):
    (problem,) = write(tmp_path, report(every_s=2))
    assert "one every 2.0 s" in problem and (tmp_path / "power/result_0/node_1.txt").exists()


def with_intervals(*intervals_ms):
    """A node whose readings repeat these intervals, from before the run until after it."""
    times = accumulate(islice(cycle(intervals_ms), 2000), initial=LAUNCH_MS - 5000)
    readings = [(time_ms, "power_reading", 1000) for time_ms in times]
    return MeterReport(time_ms=LAUNCH_MS + 200_000, events={"": readings})


@pytest.mark.parametrize(
    "intervals_ms",
    [
        [0, 1000],  # two power supplies
        [0, 1, 0, 0, 2, 0, 0, 1000],  # a line per GPU
        [300, 1100],  # one slow query for each supply
        [200] * 7 + [1000],
        [0, 900, 0, 0, 900, 0, 0, 0, 900, 0, 0, 0, 0, 900],  # buffered output
    ],
)
def test_several_readings_at_once_give_no_energy(tmp_path, intervals_ms):
    (problem,) = write(tmp_path, with_intervals(*intervals_ms))
    assert "node_1 has several readings at once" in problem and "print sum" in problem
    assert not (tmp_path / "power").exists()


@pytest.mark.parametrize(
    "intervals_ms",
    [
        [1000] * 40 + [3000, 0, 0],  # the node was busy, and three lines arrived together
        random.Random(0).choices([700, 800, 3000], [10, 10, 2], k=2000),  # a BMC that times out
        random.Random(0).choices(range(200, 1500), k=2000),
    ],
)
def test_uneven_readings_are_used(tmp_path, intervals_ms):
    write(tmp_path, with_intervals(*intervals_ms))
    joules = _compute_total_power(str(tmp_path), "result_0.txt", 100_000, "5.1.0")
    assert joules == pytest.approx(2 * 1000 * 100)


def test_readings_that_are_both_printed_and_written_count_once(tmp_path):
    events = report().events[""]
    assert write(tmp_path, report().replace(events={"": events, "node_1": events})) == []
