"""Extracts the facts of one run from its log: time, evaluations, convergence and model size."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from trainbench.core.findings import Finding, error
from trainbench.rules.mllog import Event, Log
from trainbench.rules.result import Run

# These benchmarks log their progress as `epoch_num`, which for some counts samples or tokens.
# All later benchmarks log `samples_count`.
COUNTED_IN_EPOCH_NUM = frozenset(
    {"bert", "dlrm", "dlrm_dcnv2", "gnn", "gpt3", "maskrcnn", "minigo", "resnet", "retinanet"}
    | {"rgat", "rnnt", "ssd", "unet3d"}
)
EVALUATION_KEYS = ("eval_accuracy", "eval_error")
MAX_FID, MIN_CLIP = 90.0, 0.15  # Stable Diffusion's two quality targets
# Runs that differ in these keys did different work. `train_samples` is not among them, because
# some implementations use it for the number of samples seen so far.
SIZE_KEYS = ("model_parameters", "eval_samples", "max_sequence_length")


class Evaluation(NamedTuple):
    samples: int | float
    quality: float
    time_ms: float


def number(value: Any) -> int | float | None:
    """Return a logged value if it is a usable number, and None for text, NaN or a huge value."""
    return value if type(value) in (int, float) and abs(value) < 1e18 else None


def first(log: Log, key: str) -> Event | None:
    return next((event for event in log.events if event.key == key), None)


def last(events: Sequence[Event], key: str) -> Event | None:
    return next((event for event in reversed(events) if event.key == key), None)


def value_of(log: Log, key: str) -> Any:
    event = first(log, key)
    return event.value if event else None


def evaluation_of(event: Event) -> Evaluation | None:
    if event.key != "eval_accuracy":
        return None
    samples = number(event.metadata.get("samples_count", event.metadata.get("epoch_num")))
    if samples is None:
        return None
    quality = event.value if isinstance(event.value, int | float) else math.nan
    return Evaluation(samples, quality, event.time_ms)


def quality_curve(log: Log) -> list[Evaluation]:
    return [evaluation for event in log.events if (evaluation := evaluation_of(event))]


def until_stop(log: Log) -> list[Event]:
    """The events up to and including the first run_stop."""
    stop = next((index for index, event in enumerate(log.events) if event.key == "run_stop"), None)
    return log.events if stop is None else log.events[: stop + 1]


def evaluation_seconds(log: Log) -> float:
    """Add up the time between each eval_start and its eval_stop, within the timed run."""
    total, started_ms, stop = 0.0, None, first(log, "run_stop")
    for event in until_stop(log):
        if stop and event.key == "eval_start" and event.time_ms > stop.time_ms:
            break  # checkpoints are evaluated after training, and run_stop is backdated
        if event.key == "run_start":
            total, started_ms = 0.0, None
        elif event.key == "eval_start":
            started_ms = event.time_ms
        elif event.key == "eval_stop" and started_ms is not None:
            total += (event.time_ms - started_ms) / 1000
            started_ms = None
    return total


def summarise(name: str, log: Log) -> Run:
    # Where several ranks log them, the official clock runs from the last start to the first stop.
    start, stop = last(until_stop(log), "run_start"), first(log, "run_stop")
    # The official RCP check, though, uses the last status and the last batch size.
    last_stop, batch = last(log.events, "run_stop"), last(log.events, "global_batch_size")
    seconds = number((stop.time_ms - start.time_ms) / 1000) if start and stop else None
    curve = quality_curve(log)
    seed, batch_size = value_of(log, "seed"), number(batch.value) if batch else None
    return Run(
        log=name,
        seed=seed if isinstance(seed, int) else None,
        converged=bool(start and last_stop and last_stop.metadata.get("status") == "success"),
        seconds=seconds,
        samples=curve[-1].samples if curve else None,
        global_batch_size=int(batch_size) if batch_size and batch_size % 1 == 0 else None,
        start_time_ms=number(start.time_ms) if start else None,
    )


def progress_of(evaluation: Event, benchmark: str, ruleset: str) -> int | float | None:
    """Return how far training had come at an evaluation, in the unit of the RCP table."""
    if benchmark in COUNTED_IN_EPOCH_NUM:
        return number(evaluation.metadata.get("epoch_num"))
    in_steps = (benchmark, ruleset) == ("stable_diffusion", "3.1.0")
    return number(evaluation.metadata.get("step_num" if in_steps else "samples_count"))


def convergence_count(
    log: Log, benchmark: str, ruleset: str, *, bert_train_samples: bool = False
) -> int | float | None:
    """Return the samples, tokens or epochs that an official benchmark's run took to converge."""
    stop = last(log.events, "run_stop")
    events = list(takewhile(lambda event: event is not stop, log.events))
    if benchmark == "bert" and bert_train_samples:
        trained = last(events, "train_samples")
        return number(trained.value) if trained else None
    evaluations = [event for event in events if event.key in EVALUATION_KEYS]
    if benchmark == "stable_diffusion":
        return _first_checkpoint_to_pass(evaluations, ruleset)
    count = progress_of(evaluations[-1], benchmark, ruleset) if evaluations else None
    return None if count is None else round(count, 3)


def _first_checkpoint_to_pass(evaluations: list[Event], ruleset: str) -> int | float | None:
    """Stable Diffusion's two metrics are computed after training, and logged in any order."""
    passed: dict[Any, set[str]] = defaultdict(set)
    for event in evaluations:
        metric, score = event.metadata.get("metric"), number(event.value)
        if score is not None and (
            (metric == "FID" and score <= MAX_FID) or (metric == "CLIP" and score >= MIN_CLIP)
        ):
            passed[progress_of(event, "stable_diffusion", ruleset)].add(metric)
    return min((at for at, metrics in passed.items() if at and len(metrics) == 2), default=None)


def sizes_of(logs: Iterable[Log]) -> dict[str, int | float]:
    found = ((key, number(value_of(log, key))) for log in logs for key in SIZE_KEYS)
    return {key: size for key, size in found if size}


def mixed_sizes(logs: Mapping[str, Log]) -> Iterator[Finding]:
    """Report runs of one set that trained models of different sizes."""
    logged = (number(value_of(log, "model_parameters")) for log in logs.values())
    sizes = sorted({size for size in logged if size})
    if len(sizes) > 1:
        listed = " and ".join(f"{size:,.0f}" for size in sizes)
        yield error("mixed_models", f"The runs log models of {listed} parameters.")
