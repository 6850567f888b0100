"""Warnings about logs that may comply and still not be honest records of separate runs."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from trainbench.core.findings import Finding, error, warning
from trainbench.rules.mllog import Log, short_repr
from trainbench.rules.result import Run

# Logged by one rank in order. Earlier keys come from many hosts, whose lines and clocks mix.
SEQUENTIAL_KEYS = frozenset(
    {"init_stop", "run_start", "run_stop", "eval_start", "eval_stop", "eval_accuracy"}
    | {"block_start", "block_stop", "epoch_start", "epoch_stop"}
)
CLOCK_SLACK_MS = 1000
SPREAD_SLACK_MS = 250  # between ranks that log the same event
EPOCH_SECONDS = 1.5e9, 4e9  # the years 2017 to 2096, or as milliseconds some weeks of 1970
Fingerprint = tuple[float, float | None]


def check_clock(run: Run, log: Log, *, evaluated_afterwards: bool = False) -> Iterator[Finding]:
    """Where checkpoints are evaluated afterwards, the rules let run_stop be dated back."""
    events = [event for event in log.events if event.key in SEQUENTIAL_KEYS]
    if run.seconds is not None and run.seconds < 0:
        line = next(event.line for event in events if event.key == "run_stop")
        message = f"run_stop is {-run.seconds:,.3f} s before run_start, so the run has no time."
        yield warning("time_backwards", message, run.log, line)
    elif not evaluated_afterwards:
        for earlier, later in pairwise(events):
            if (step := earlier.time_ms - later.time_ms) > CLOCK_SLACK_MS:
                message = (
                    f"Time runs backwards: {later.key} is {step / 1000:,.3f} s before the "
                    f"{earlier.key} on line {earlier.line}. The clock was set, or the log edited."
                )
                yield warning("time_backwards", message, run.log, later.line)
                return


def misread_clock(log: Log) -> str | None:
    """Why the official reading of a log, from its last start to its first stop, is too short."""
    starts = [event.time_ms for event in log.events if event.key == "run_start"]
    stops = [event.time_ms for event in log.events if event.key == "run_stop"]
    if not (starts and stops):
        return None
    if EPOCH_SECONDS[0] < starts[0] < EPOCH_SECONDS[1]:
        return "its time_ms holds seconds, and must hold milliseconds"
    whole = max(stops) - min(starts)
    left_out = max(max(starts) - min(starts), max(stops) - min(stops))
    if left_out > max(0.01 * whole, SPREAD_SLACK_MS):
        return (
            f"it logs {len(starts)} starts and {len(stops)} stops over {whole / 1000:,.3f} s, so "
            "it restarted, holds several runs, or comes from ranks that did not wait for each other"
        )
    return None


def check_duplicates(
    runs: Iterable[Run], seen: dict[Fingerprint, str] | None = None
) -> Iterator[Finding]:
    """Runs that repeat each other, or one of `seen`, which gives other logs' names."""
    seen = dict(seen or {})
    for run in runs:
        if (key := fingerprint(run)) and (original := seen.setdefault(key, run.log)) != run.log:
            message = f"The run starts and stops in the same millisecond as {original}: a copy."
            yield warning("duplicate_log", message, run.log)


def fingerprint(run: Run) -> Fingerprint | None:
    return None if run.start_time_ms is None else (run.start_time_ms, run.seconds)


def check_seeds(logs: Sequence[tuple[str, Log]]) -> Iterator[Finding]:
    """As in the official checker, a seed may recur if another line of source code logs it."""
    by_place: dict[tuple[int, str], str] = {}
    by_value: dict[int, str] = {}
    for name, log in logs:
        events = [event for event in log.events if event.key == "seed"]
        problems = (
            [] if events else [error("seed", "No seed is logged; every run needs one.", name)]
        )
        for event in events:
            try:
                seed = int(event.value)
                place = (seed, repr((event.metadata["file"], event.metadata["lineno"])))
            except (ValueError, TypeError, OverflowError, KeyError):
                message = (
                    f"The seed is {short_repr(event.value)}; the rules want an integer, with `file` and "
                    "`lineno` in its metadata."
                )
                problems.append(error("seed", message, name, event.line))
                continue
            if place in by_place:
                message = (
                    f"The seed {short_repr(seed)} is already logged in {by_place[place]}; the rules "
                    "want a new seed for every run, logged once."
                )
                problems.append(error("seed", message, name, event.line))
            elif by_value.setdefault(seed, name) != name:
                message = f"The seed {short_repr(seed)} is also used in {by_value[seed]}."
                problems.append(warning("seed", message, name, event.line))
            by_place.setdefault(place, name)
        # Every rank may repeat the mistake, and one finding is enough.
        yield from sorted(problems, key=lambda finding: finding.level != "error")[:1]
