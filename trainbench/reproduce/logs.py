"""Reads the hyperparameters and the timed evaluations from published logs and from our own."""

import re
from collections import defaultdict
from collections.abc import Iterable
from statistics import median
from typing import Any

from trainbench.rules.mllog import Log
from trainbench.rules.run import last, quality_curve, until_stop

HYPERPARAMETER = re.compile(
    r"(opt|lora)_\w+|global_batch_size|gradient_accumulation_steps|max_steps|max_sequence_length"
    r"|eval_samples"
)


def hyperparameters_in(log: Log) -> dict[str, Any]:
    events = (event for event in log.events if HYPERPARAMETER.fullmatch(event.key))
    return {
        event.key: event.value for event in events if isinstance(event.value, int | float | str)
    }


def timed_evaluations(log: Log) -> list[tuple[float, float, float]]:
    """The samples, the seconds since run_start and the quality at each evaluation of a run."""
    events = until_stop(log)
    if not (start := last(events, "run_start")):
        return []
    # Every rank may log an evaluation, and it is over when the last has.
    by_samples = {point.samples: point for point in quality_curve(Log(events))}
    return [
        (samples, (point.time_ms - start.time_ms) / 1000, point.quality)
        for samples, point in sorted(by_samples.items())
        if samples > 0 and point.time_ms > start.time_ms
    ]


def median_evaluations(logs: Iterable[Log]) -> list[tuple[float, float, float]]:
    """The evaluations of the typical run, as far as at least half of the runs went."""
    runs = [timed_evaluations(log) for log in logs]
    by_samples: defaultdict[float, list[tuple[float, float]]] = defaultdict(list)
    for samples, seconds, quality in (evaluation for run in runs for evaluation in run):
        by_samples[samples].append((seconds, quality))
    medians: list[tuple[float, float, float]] = []
    for samples, points in sorted(by_samples.items()):
        if 2 * len(points) >= len(runs):
            seconds, quality = (median(column) for column in zip(*points, strict=True))
            if not medians or round(seconds, 3) > medians[-1][1]:
                medians.append((samples, round(seconds, 3), round(quality, 4)))
    return medians
