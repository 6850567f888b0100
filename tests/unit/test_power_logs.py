"""From a meter's readings to power logs, whose mean must be that of the timed part alone."""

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
