"""Measures a run with the site's power meter, and writes the readings in MLPerf's layout.

The official summarizer multiplies a run's time by the mean power between the two markers in a
power log. A meter also runs during initialisation, so the markers are put around the timed part.
"""

import logging
import shutil
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from trainbench.config.launcher import PowerMeter
from trainbench.core.errors import TrainbenchError
from trainbench.core.findings import Finding, warning
from trainbench.rules.mllog import format_line, read_log
from trainbench.rules.power import power_folder
from trainbench.rules.run import summarise
from trainbench.series import meter_process
from trainbench.series.attempt import Attempt
from trainbench.series.meter_process import MeterReport, MeterRequest
from trainbench.series.recorder import Recorder

if TYPE_CHECKING:
    from trainbench.series.job import Series

Events = list[tuple[int, str, float]]  # the time, key and value of each
Reading = tuple[int, float]

# The power rules ask for a reading every second, and for 60 readings in a run.
MAX_MEAN_INTERVAL_MS, MIN_READINGS = 1100, 60
# A run has no power logs if one node's readings have a gap that exceeds both of these.
MAX_GAP_MS, MAX_GAP_SHARE = 5000, 0.02
MIN_SKEW_MS = 1000  # a smaller difference between two nodes' clocks may be the driver's latency
# A pause between two bursts is this many times, and this much, longer than the interval after it.
PAUSE_FACTOR, PAUSE_MARGIN_MS = 2, 5
MAX_LISTED = 3

logger = logging.getLogger(__name__)


class Unusable(ValueError):
    """The readings of a node do not show the power during the run."""


@contextmanager
def measuring_power(
    series: "Series", attempt: Attempt, recorder: Recorder, findings: list[Finding]
) -> Iterator[None]:
    """Run the meter around an attempt, and add whatever goes wrong with it to `findings`."""
    meter, nodes = series.config.launcher.power, series.pool.nodes()
    if meter is None:
        yield
        return
    hosts = nodes.hosts()
    env = {"TRAINBENCH_RUN_INDEX": str(attempt.run), "TRAINBENCH_HOSTS": " ".join(hosts)}
    request = MeterRequest(meter=meter, env=env)
    nodes.call(f"{meter_process.__name__}:start", request)

    def finish() -> None:
        answers = nodes.call(f"{meter_process.__name__}:stop", request)
        if not recorder.is_over:
            return
        reports = [MeterReport.model_validate(answer) for answer in answers]
        folder = power_folder(series.path, series.log_file(attempt.run).name)
        mllog = series.records.folder_of(attempt) / "mllog.txt"
        problems = _write_logs(meter, hosts, reports, mllog, folder)
        place = str(folder.relative_to(series.path))
        findings.extend(warning("power", problem, place) for problem in problems)
        if problems and not folder.exists():  # said at once, since the next runs may take days
            logger.warning("%s: %s", place, problems[0])

    try:
        yield
    except TrainbenchError:
        with suppress(TrainbenchError, OSError):  # an agent that ends stops its own meter
            if nodes.last_task_ended_everywhere:
                finish()
        raise
    finish()


def _write_logs(
    meter: PowerMeter, hosts: list[str], reports: list[MeterReport], mllog: Path, folder: Path
) -> list[str]:
    """Write a run's power logs if every node was measured, and return the problems."""
    shutil.rmtree(folder, ignore_errors=True)
    failures = [
        f"The power meter on {host} {report.problem.rstrip('.')}."
        for host, report in zip(hosts, reports, strict=True)
        if report.problem
    ]
    run = summarise("", read_log(mllog, {"run_start", "run_stop"}))
    if not (run.start_time_ms and run.seconds):
        return failures[:MAX_LISTED]
    start, stop = int(run.start_time_ms), round(run.start_time_ms + 1000 * run.seconds)
    measured = _by_file_name(meter, hosts, reports)
    texts, switches, gaps, shortfalls = {}, [], [], list[str]()
    for name in (*_node_names(hosts), *sorted(n for n in measured if n.startswith("sw_"))):
        events = measured.get(name, [])
        stated = {key: value for _, key, value in events}
        efficiency = stated.get("conversion_eff", meter.conversion_eff)
        try:
            if name.startswith("sw_") and "interconnect_power_est" in stated:
                switches.append(_switch_log(stated["interconnect_power_est"], efficiency, start))
                continue
            readings = _covering(events, start, stop)
        except Unusable as problem:
            gaps.append(f"The run has no energy, because {name} {problem}.")
            continue
        shortfalls += _shortfalls(name, readings)
        if name.startswith("sw_"):  # the official tools read only one value for a switch
            spans = [later[0] - earlier[0] for earlier, later in pairwise(readings)]
            mean = fmean([watts for _, watts in readings[1:]], spans)
            switches.append(_switch_log(mean, efficiency, start))
        else:
            texts[name] = _node_log(readings, efficiency)
    switches += [_switch_log(watts, None, start) for watts in meter.switch_watts]
    texts |= {f"sw_{index}": text for index, text in enumerate(switches)}
    if not gaps:  # the sum over some of the nodes would pass for the whole system's energy
        partial = folder.with_name(f".{folder.name}")
        partial.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            (partial / f"{name}.txt").write_text(text)
        partial.rename(folder)
    return [*failures[:MAX_LISTED], *gaps[:MAX_LISTED], *shortfalls[:1]]


def _node_names(hosts: list[str]) -> list[str]:
    return [f"node_{index}" for index in range(len(hosts))]


def _by_file_name(
    meter: PowerMeter, hosts: list[str], reports: list[MeterReport]
) -> dict[str, Events]:
    """Sort the events by node_K and sw_K, with their times by the first node's clock."""
    node_of_host = dict(zip(hosts, _node_names(hosts), strict=True))
    measured: dict[str, Events] = {}
    for index, (host, report) in enumerate(zip(hosts, reports, strict=True)):
        skew = report.time_ms - reports[0].time_ms
        skew = skew if abs(skew) > MIN_SKEW_MS else 0
        for name, events in report.events.items():
            if meter.per == "node" and (name in ("", host) or name.startswith("node_")):
                name = f"node_{index}"
            elif not name and len(hosts) == 1:
                name = "node_0"
            elif name.startswith("sw_") and name in measured:
                continue  # an earlier node's meter has read the same switch
            known = measured.setdefault(node_of_host.get(name, name), [])
            repeats = set(known)  # a meter may print the lines that it also writes to a file
            corrected = [(time_ms - skew, key, value) for time_ms, key, value in events]
            known += [event for event in corrected if event not in repeats]
    return measured


def _covering(events: Events, start: int, stop: int) -> list[Reading]:
    """The readings from the last before the run to the first after it."""
    readings = [(time_ms, value) for time_ms, key, value in events if key == "power_reading"]
    if _come_in_bursts(sorted(time_ms for time_ms, _ in readings)):
        raise Unusable(
            "has several readings at once, which could be parts of its power or repeats. Make the "
            "meter print one total at a time, unbuffered. To add up a line per power supply or "
            "outlet, pipe them through `awk '{sum += $1} END {print sum}'`"
        )
    watts_at = dict(readings)
    times = sorted(watts_at)
    if not times:
        raise Unusable("has no readings in a form that docs/how-to/measure-power.md lists")
    allowed = max(MAX_GAP_MS, MAX_GAP_SHARE * (stop - start))
    times = [time_ms for time_ms in times if start - allowed <= time_ms <= stop + allowed]
    times = times[max(bisect_right(times, start) - 1, 0) : bisect_left(times, stop) + 1]
    gap = max(later - earlier for earlier, later in pairwise(sorted([start, *times, stop])))
    if len(times) < 2 or gap > allowed:
        raise Unusable(f"has no reading for {gap / 1000:,.1f} s of the run")
    if not any(watts_at[time_ms] > 0 for time_ms in times[1:]):
        raise Unusable("reads 0 W")
    return [(time_ms, watts_at[time_ms]) for time_ms in times]


def _come_in_bursts(times: list[int]) -> bool:
    """Whether the readings come in groups with pauses between, as with a line per power supply.

    A slow BMC or a busy node also causes a pause now and then, but not as a rule.
    """
    intervals = [later - earlier for earlier, later in pairwise(times)]
    pause_before = {
        index: interval
        for index, (interval, following) in enumerate(pairwise(intervals), start=1)
        if interval > PAUSE_FACTOR * following + PAUSE_MARGIN_MS
    }
    if not pause_before:
        return False
    sizes = Counter(end - begin for begin, end in pairwise([0, *pause_before, len(times)]))
    size, bursts = sizes.most_common(1)[0]
    paused_share = sum(pause_before.values()) / sum(intervals)
    if bursts > 1 and size * bursts > len(times) / 2:  # most bursts have the same size
        return paused_share > 0.25
    return len(pause_before) > 2 and paused_share > 0.75


def _shortfalls(name: str, readings: list[Reading]) -> Iterator[str]:
    count = len(readings) - 1
    interval_ms = (readings[-1][0] - readings[0][0]) / count
    if interval_ms > MAX_MEAN_INTERVAL_MS or count < MIN_READINGS:
        yield (
            f"{name} has {count:,} readings, one every {interval_ms / 1000:.1f} s. MLPerf's power "
            f"rules want at least {MIN_READINGS}, and one every second."
        )


def _node_log(readings: list[Reading], efficiency: float | None) -> str:
    """Each reading covers the time since the one before, so the first only marks the start."""
    first_ms, last_ms = readings[0][0], readings[-1][0]
    lines = [
        _efficiency_line(efficiency, first_ms),
        format_line("power_measurement_start", None, {}, first_ms),
        *(format_line("power_reading", watts, {}, time_ms) for time_ms, watts in readings[1:]),
        format_line("power_measurement_stop", None, {}, last_ms),
    ]
    return "".join(lines)


def _switch_log(watts: float, efficiency: float | None, time_ms: int) -> str:
    estimate = format_line("interconnect_power_est", watts, {}, time_ms)
    return _efficiency_line(efficiency, time_ms) + estimate


def _efficiency_line(efficiency: float | None, time_ms: int) -> str:
    return format_line("conversion_eff", efficiency, {}, time_ms) if efficiency else ""
