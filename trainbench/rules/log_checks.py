"""Checks that logs are honest records of separate runs: their clocks, copies and seeds."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from trainbench.core.findings import Finding, error, warning
from trainbench.rules.mllog import Event, Log, short_repr
from trainbench.rules.result import Run
from trainbench.rules.run import number, value_of

# One rank logs these keys, in order. Other keys come from many hosts, whose clocks may differ.
SEQUENTIAL_KEYS = frozenset(
    {"init_stop", "run_start", "run_stop", "eval_start", "eval_stop", "eval_accuracy"}
    | {"block_start", "block_stop", "epoch_start", "epoch_stop"}
)
# These benchmarks evaluate checkpoints after the training, and then backdate run_stop.
DATED_BACK = ("stable_diffusion", "qwen35_397b_grpo")
CLOCK_SLACK_MS = 1000  # time may run backwards this far without a warning
RANK_SKEW_MS = 250  # how far apart ranks may log the same event
# A time_ms in this range is really in seconds (2017 to 2096). As milliseconds it would be 1970.
UNIX_SECONDS = 1.5e9, 4e9
Fingerprint = tuple[float, float | None]


def check_clock(run: Run, log: Log, benchmark: str = "") -> Iterator[Finding]:
    """Warn if time runs backwards in a log, other than where the benchmark's rules ask for it."""
    events = [event for event in log.events if event.key in SEQUENTIAL_KEYS]
    if run.seconds is not None and run.seconds < 0:
        line = next(event.line for event in events if event.key == "run_stop")
        message = f"run_stop is {-run.seconds:,.3f} s before run_start, so the run has no time."
        yield warning("time_backwards", message, run.log, line)
    elif benchmark == "qwen35_397b_grpo":
        yield from _check_backdated_stop(run, events)
    elif benchmark not in DATED_BACK:
        for earlier, later in pairwise(events):
            if (backwards_ms := earlier.time_ms - later.time_ms) > CLOCK_SLACK_MS:
                message = (
                    f"Time runs backwards: {later.key} is {backwards_ms / 1000:,.3f} s before the "
                    f"{earlier.key} on line {earlier.line}. The clock was set, or the log edited."
                )
                yield warning("time_backwards", message, run.log, later.line)
                return


def _check_backdated_stop(run: Run, events: list[Event]) -> Iterator[Finding]:
    """run_stop has the time of the passing checkpoint's last update, which follows its start."""
    stop = next((event for event in events if event.key == "run_stop"), None)
    if not (stop and run.converged and run.samples):
        return
    for event in events:
        samples = number(event.metadata.get("samples_count"))
        is_needed = event.key == "block_start" and samples is not None and samples < run.samples
        if is_needed and (early_ms := event.time_ms - stop.time_ms) > CLOCK_SLACK_MS:
            message = (
                f"run_stop is backdated to {early_ms / 1000:,.3f} s before the block_start on line "
                f"{event.line}, though the checkpoint that passes was trained in that block. The "
                "rules want the time of that checkpoint's last weight update."
            )
            yield warning("time_backwards", message, run.log, stop.line)
            return


def timing_problem(log: Log) -> str | None:
    """Say why the official time, from the last run_start to the first run_stop, is too short."""
    starts = [event.time_ms for event in log.events if event.key == "run_start"]
    stops = [event.time_ms for event in log.events if event.key == "run_stop"]
    if not (starts and stops):
        return None
    if UNIX_SECONDS[0] < starts[0] < UNIX_SECONDS[1]:
        return "its time_ms holds seconds, and must hold milliseconds"
    span_ms = max(stops) - min(starts)
    untimed_ms = max(max(starts) - min(starts), max(stops) - min(stops))
    if untimed_ms > max(0.01 * span_ms, RANK_SKEW_MS):
        return (
            f"it logs {len(starts)} starts and {len(stops)} stops over {span_ms / 1000:,.3f} s, so "
            "it restarted, holds several runs, or comes from ranks that did not wait for each other"
        )
    return None


def check_duplicates(
    runs: Iterable[Run], seen: dict[Fingerprint, str] | None = None
) -> Iterator[Finding]:
    """Warn of runs that are copies of each other, or of the logs that `seen` names."""
    seen = dict(seen or {})
    for run in runs:
        if (key := fingerprint(run)) and (original := seen.setdefault(key, run.log)) != run.log:
            message = f"The run starts and stops in the same millisecond as {original}: a copy."
            yield warning("duplicate_log", message, run.log)


def check_one_setup(runs: Sequence[Run], logs: Iterable[Log]) -> Iterator[Finding]:
    """Warn of a set that is not separate runs of one setup, which the official tools accept."""
    platforms = sorted(
        {str(name) for log in logs if (name := value_of(log, "submission_platform"))}
    )
    sizes = sorted({run.global_batch_size for run in runs if run.global_batch_size})
    problems = []
    if len(platforms) > 1:
        problems.append(f"name the systems {' and '.join(map(short_repr, platforms))}")
    if len(sizes) > 1:
        problems.append(f"have the global batch sizes {' and '.join(map(str, sizes))}")
    if any(check_duplicates(runs)):
        problems.append("hold the same run more than once")
    for problem in problems:
        message = f"The logs {problem}, so the result is provisional. Remove the stray logs."
        yield warning("mixed_runs", message)


def fingerprint(run: Run) -> Fingerprint | None:
    """Two logs with the same start time and duration are taken to be of the same run."""
    return None if run.start_time_ms is None else (run.start_time_ms, run.seconds)


def check_seeds(logs: Sequence[tuple[str, Log]]) -> Iterator[Finding]:
    """Check the closed division's rule that every run logs a seed of its own.

    As in the official checker, a seed may recur if another line of source code logs it.
    """
    log_by_source_line: dict[tuple[int, str], str] = {}
    log_by_seed: dict[int, str] = {}
    for name, log in logs:
        events = [event for event in log.events if event.key == "seed"]
        if not events:
            yield error("seed", "No seed is logged; every run needs one.", name)
        problems = []
        for event in events:
            try:
                seed = int(event.value)
                source_line = (seed, repr((event.metadata["file"], event.metadata["lineno"])))
            except (ValueError, TypeError, OverflowError, KeyError):
                message = (
                    f"The seed is {short_repr(event.value)}; the rules want an integer, with "
                    "`file` and `lineno` in its metadata."
                )
                problems.append(error("seed", message, name, event.line))
                continue
            if (first_log := log_by_source_line.get(source_line)) is not None:
                message = (
                    f"The seed {short_repr(seed)} is already logged in {first_log}; the rules "
                    "want a new seed for every run, logged once."
                )
                problems.append(error("seed", message, name, event.line))
            elif log_by_seed.setdefault(seed, name) != name:
                message = f"The seed {short_repr(seed)} is also used in {log_by_seed[seed]}."
                problems.append(warning("seed", message, name, event.line))
            log_by_source_line.setdefault(source_line, name)
        # Report only the worst problem of a log, since every rank may repeat it.
        yield from sorted(problems, key=lambda finding: finding.level != "error")[:1]
