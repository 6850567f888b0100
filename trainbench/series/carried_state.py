"""Finds state that one run leaves for another, such as a checkpoint that it then resumes from.

A file is such state if a run reads it before writing it, and some attempt wrote it after its
run_start. What is written before run_start, such as preprocessed data, holds no training.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from trainbench.config.benchmark import Benchmark, Wrapped
from trainbench.config.file_kinds import DOCUMENTS, LOGS, WEIGHTS, is_script, matches_any
from trainbench.core.findings import Finding, note, warning
from trainbench.rules.mllog import Log
from trainbench.rules.result import Run
from trainbench.rules.run import evaluation_of, number, quality_curve, until_stop
from trainbench.series.attempt import Attempt, finished

Period = tuple[float, float]  # from an attempt's run_start to its end, in Unix time

# A file that is written just before run_start may seem newer, since log times are rounded.
ROUNDING_S = 0.01
CHECKPOINT_NAME = re.compile(r"(?i)checkpoint|ckpt|snapshot|resume")
# Trainers give such names to the checkpoint that they resume from, and never to pretrained weights.
LATEST_NAME = re.compile(r"(?i)(^|[\W_])(last|latest|resume)([\W_\d]|$)")
MODEL_NAME = re.compile(r"(?i)model|weights|state|last|latest|best")
STATE_NAME = re.compile(r"(?i)(^|[\W_])(state|progress)([\W_\d]|$)")
CACHE_NAME = re.compile(r"(?i)cache|triton|inductor|torch_extensions|autotun|\.(so|o|cubin|ptx)$")
# The rules let compiled code outlive a run, but not data that was derived on the clock.
COMPILED_NAME = re.compile(
    r"(?i)triton|inductor|torch_extensions|autotun|kernel|compil|computecache|miopen|__pycache__"
    r"|(^|[\W_])(jit|xla|jax)[\W_]|\.(so|o|cubin|ptx|nb[ci])$"
)
# The run that filled a cache has paid for it if it is slower than the others by both of these.
MIN_CACHE_GAIN, MIN_CACHE_GAIN_S = 1.05, 0.1
LOG_NAME = re.compile(r"(?i)(^|[\W_])(results?|metrics|logs?|history|summary|tfevents)([\W_\d]|$)")
ADVICE = (
    "Delete old checkpoints, and give each run its own folder for them, such as "
    "checkpoints/$TRAINBENCH_SEED. If the file is only a cache, list it in "
    "benchmark.command.caches."
)
SHOW_UNTRAINED = (
    "Log an evaluation at 0 samples, before run_start, to show that the model is untrained."
)


def is_checkpoint(name: str) -> bool:
    """Whether the file's name suggests a checkpoint."""
    path = Path(name)
    is_model = path.suffix in WEIGHTS and MODEL_NAME.search(path.stem)
    return bool(CHECKPOINT_NAME.search(name) or (is_model and not CACHE_NAME.search(name)))


def meets_target_at_once(benchmark: Benchmark, log: Log) -> bool:
    """Whether a wrapped command's run already met the target at its first evaluation.

    Such a log is the same whether or not the run began with a trained model.
    """
    if not isinstance(benchmark, Wrapped) or benchmark.command.replay:
        return False
    events = [event for event in until_stop(log) if event.key == "eval_accuracy"]
    if not (target := benchmark.target):  # an official benchmark stops when it meets its target
        return len({point.samples for point in map(evaluation_of, events) if point}) == 1
    qualities = [quality for event in events if (quality := number(event.value)) is not None]
    return bool(qualities) and all(map(target.is_met_by, qualities))


def first_evaluation_findings(benchmark: Benchmark, logs: Mapping[str, Log]) -> Iterator[Finding]:
    """Warn of runs that met the target at once, in a series that no RCP table can check."""
    # An evaluation at 0 samples that meets the target has a finding of its own.
    unproven = [log for log in logs.values() if all(at.samples for at in quality_curve(log))]
    if count := sum(meets_target_at_once(benchmark, log) for log in unproven):
        yield warning(
            "first_evaluation",
            f"{count} of {len(logs)} runs met the target at their first evaluation, so nothing "
            "shows that they began untrained. If they loaded a leftover checkpoint, the time is "
            f"too short. {SHOW_UNTRAINED}",
        )


def carried_files(
    benchmark: Benchmark,
    modified: Mapping[str, float],
    periods: Sequence[Period],
    *,
    seems_trained: bool,
) -> list[str]:
    """List the files that are carried state. `modified` has the mtime of each file read.

    If the run `seems_trained` from its start, no checkpoint is taken for pretrained weights.
    """
    assert benchmark.user_files
    saved = [name for name in benchmark.user_files.written if not name.startswith("*")]
    carried = []
    for name, written_at in sorted(modified.items()):
        # A manual test may have left a checkpoint that no run of the series writes again.
        is_saved_by_code = any(map(Path(name).match, saved))
        is_latest = Path(name).suffix in WEIGHTS and LATEST_NAME.search(Path(name).stem)
        is_leftover = (is_saved_by_code or seems_trained) and is_checkpoint(name)
        is_leftover |= is_saved_by_code and bool(STATE_NAME.search(Path(name).stem))
        is_state = _is_on_the_clock(written_at, periods) or is_latest or is_leftover
        if is_state and not _is_harmless(benchmark, name):
            carried.append(name)
    return carried


def cached_files(
    benchmark: Benchmark, modified: Mapping[str, float], periods: Sequence[Period]
) -> list[str]:
    """List the caches that an attempt filled on the clock, other than those of compiled code."""
    return [
        name
        for name, written_at in sorted(modified.items())
        if _is_on_the_clock(written_at, periods)
        and CACHE_NAME.search(name)
        and not (COMPILED_NAME.search(name) or is_checkpoint(name) or is_script(Path(name)))
        and not (Path(name).suffix in LOGS or matches_any(Path(name), benchmark.cache_patterns))
    ]


def cache_findings(attempts: list[Attempt], runs: Sequence[Run]) -> Iterator[Finding]:
    """Report data that one run derived on the clock, and that the others got for free."""
    cached = {f"result_{run.run}.txt": run.reads.cached for run in finished(attempts) if run.reads}
    timed = [run for run in runs if run.seconds and run.log in cached]
    if not (readers := [run for run in timed if cached[run.log]]):
        return
    names = ", ".join(sorted({name for run in readers for name in cached[run.log]})[:5])
    message = f"Runs read {names}, which an earlier attempt wrote after its run_start"
    if timed[0] in readers or is_slower(timed[0], readers, MIN_CACHE_GAIN, MIN_CACHE_GAIN_S):
        yield warning(
            "derived_data",
            f"{message}. Their times leave that work out, so the result is provisional. Delete it "
            "in launcher.before_run, or prepare the data before run_start. If it is compiled "
            "code, list it in benchmark.command.caches.",
        )
    else:
        yield note("reused_cache", f"{message}, but they were hardly faster for it.")


def is_slower(run: Run, others: Sequence[Run], factor: float, margin_s: float) -> bool:
    """Whether a run took longer than any of the others would have for as many samples."""
    pace = max((other.seconds or 0) / (other.samples or 1) for other in others)
    expected = pace * (run.samples or 1)
    return (run.seconds or 0) > max(factor * expected, expected + margin_s)


def _is_on_the_clock(written_at: float, periods: Sequence[Period]) -> bool:
    return any(start + ROUNDING_S < written_at <= end for start, end in periods)


def _is_harmless(benchmark: Benchmark, name: str) -> bool:
    path = Path(name)
    if matches_any(path, benchmark.cache_patterns):
        return True
    if is_script(path) or path.suffix in {*DOCUMENTS, *LOGS, ".ipynb"}:
        return True
    is_log = LOG_NAME.search(path.name) and path.suffix not in WEIGHTS
    return bool(is_log or CACHE_NAME.search(name)) and not is_checkpoint(name)


def carried_state_findings(attempts: list[Attempt], edited: set[str]) -> Iterator[Finding]:
    """Warn of carried state, except in the `edited` files, which are reported already."""
    readers = Counter(name for run in finished(attempts) if run.reads for name in run.reads.carried)
    # A single read may be by a person who is inspecting the previous run's output.
    names = [name for name in readers if readers[name] > 1 or is_checkpoint(name)]
    if names := sorted(set(names) - edited):
        yield warning(
            "carried_state",
            f"Runs read {', '.join(names[:5])}, which earlier training had left behind, so they "
            f"may not have started from scratch. The result is provisional. {ADVICE} If it "
            "holds pretrained weights, log an evaluation at 0 samples.",
        )
