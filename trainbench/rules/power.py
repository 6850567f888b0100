"""Computes a result's energy from its power logs, `power/RUN/node_K.txt` and `sw_K.txt`."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean

from trainbench.core.findings import Finding, error, warning
from trainbench.rules.mllog import Event, Log, read_or_explain, short_repr
from trainbench.rules.result import Result
from trainbench.rules.run import number

POWER_KEYS = frozenset(
    {"power_measurement_start", "power_measurement_stop", "power_reading"}
    | {"interconnect_power_est", "conversion_eff"}
)


class BadPowerLog(ValueError):
    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def power_folder(folder: Path, log: str) -> Path:
    return folder / "power" / _stem(log)


def _stem(name: str) -> str:
    return Path(name.removesuffix(".gz")).stem


def with_energy(result: Result, folder: Path, allowed_failures: float = math.inf) -> Result:
    """Add the energy. The result is invalid if more runs than allowed lack sound power logs."""
    if not (folder / "power").is_dir():
        return result
    files = {run.log: _meter_files(power_folder(folder, run.log)) for run in result.runs}
    file_counts = Counter(_file_counts(meters) for meters in files.values() if meters["node"])
    usual_counts = file_counts.most_common(1)[0][0] if file_counts else ()
    runs, findings, failed = [], [], []
    for run in result.runs:
        problems = list(_check_numbering(run.log, files[run.log]))
        watts = _mean_watts(folder, run.log, files[run.log], usual_counts)
        if isinstance(watts, Finding):
            problems.append(watts)
        elif run.seconds is not None:
            run = run.replace(energy_joules=watts * run.seconds)
        findings += problems
        if problems or not run.compliant:
            failed.append(run.log)
        runs.append(run)
    if findings and len(failed) > allowed_failures:
        message = (
            f"{len(failed)} runs lack a compliant log or sound power logs ({', '.join(failed)}); "
            f"the rules allow {allowed_failures}."
        )
        findings.append(error("power", message))
    counted = [run.energy_joules for run in runs if run.counted]
    known = [joules for joules in counted if joules is not None]
    energy = fmean(known) * result.rcp.factor if known and len(known) == len(counted) else None
    return result.replace(runs=runs, energy_joules=energy).with_findings(findings)


def _meter_files(folder: Path) -> dict[str, list[Path]]:
    return {
        kind: sorted([*folder.glob(f"{kind}_*.txt"), *folder.glob(f"{kind}_*.txt.gz")])
        for kind in ("node", "sw")
    }


def _file_counts(meters: dict[str, list[Path]]) -> tuple[int, ...]:
    return tuple(map(len, meters.values()))


def _check_numbering(log: str, meters: dict[str, list[Path]]) -> Iterator[Finding]:
    """Warn of gaps in the files' numbers, which the official checker rejects."""
    for kind, paths in meters.items():
        numbers = {_stem(path.name).rpartition("_")[2].lstrip("0") or "0" for path in paths}
        if numbers != set(map(str, range(len(paths)))):
            last = f" to {kind}_{len(paths) - 1}.txt" if len(paths) > 1 else ""
            message = (
                f"The rules want the {kind} logs named {kind}_0.txt{last}. "
                "Rename them, and check that none is missing."
            )
            yield warning("power", message, str(power_folder(Path(), log)))


def _mean_watts(
    folder: Path, log: str, meters: dict[str, list[Path]], usual_counts: tuple[int, ...]
) -> float | Finding:
    """Return a run's mean power, or a finding that says why it cannot be computed."""
    place = str(power_folder(Path(), log))
    if not meters["node"]:
        return warning("power", f"{log} has no power logs; the rules want node_0.txt here.", place)
    if _file_counts(meters) != usual_counts:
        message = "{} node and {} switch logs, where the other runs have {} and {}."
        return warning("power", message.format(*_file_counts(meters), *usual_counts), place)
    total = 0.0
    for kind, paths in meters.items():
        if len({_stem(path.name) for path in paths}) < len(paths):
            message = f"A {kind} log is here both plain and gzipped. Remove one of the two."
            return warning("power", message, place)
        for path in paths:
            meter = read_or_explain(path, POWER_KEYS)
            try:
                if meter.problem:
                    raise BadPowerLog(meter.problem)
                total += _node_watts(meter) if kind == "node" else _switch_watts(meter)
            except BadPowerLog as problem:
                name = str(path.relative_to(folder))
                return warning(
                    "power", f"The energy cannot be computed: {problem}.", name, problem.line
                )
    return total


def _node_watts(log: Log) -> float:
    """Return a node's mean power. Each reading covers the time since the previous reading."""
    start = stop = None
    previous = watt_ms = 0.0
    events = sorted(log.events, key=lambda event: event.time_ms)
    for event in events:
        if event.key == "power_measurement_start":
            start = previous = event.time_ms
        elif event.key == "power_measurement_stop":
            stop = event.time_ms
        elif event.key == "power_reading" and start is not None and stop is None:
            watt_ms += _amount(event) * (event.time_ms - previous)
            previous = event.time_ms
    if start is None:
        raise BadPowerLog("power_measurement_start is not logged")
    duration = (previous if stop is None else stop) - start
    if not (duration > 0 and watt_ms > 0):
        raise BadPowerLog("no power_reading lies between the measurement's start and stop")
    return _efficiency(events) * watt_ms / duration


def _switch_watts(log: Log) -> float:
    """Return a switch's power, which the rules allow to be an estimate."""
    for index, event in enumerate(log.events):
        if event.key == "interconnect_power_est":
            return _efficiency(log.events[:index]) * _amount(event)
    return 0.0


def _efficiency(events: Iterable[Event]) -> float:
    logged = [event for event in events if event.key == "conversion_eff"]
    return _amount(logged[-1]) if logged else 1.0


def _amount(event: Event) -> float:
    if (amount := number(event.value)) is None:
        raise BadPowerLog(f"{event.key} is {short_repr(event.value)} and not a number", event.line)
    return amount
