"""What one log says about its run."""

import math
from typing import Any, NamedTuple

from trainbench.rules.mllog import Event, Log
from trainbench.rules.result import Run


class Evaluation(NamedTuple):
    samples: int | float
    quality: float
    time_ms: float


def first(log: Log, key: str) -> Event | None:
    return next((event for event in log.events if event.key == key), None)


def value_of(log: Log, key: str) -> Any:
    event = first(log, key)
    return event.value if event else None


def evaluation_of(event: Event) -> Evaluation | None:
    if event.key != "eval_accuracy":
        return None
    samples = event.metadata.get("samples_count", event.metadata.get("epoch_num"))
    if not isinstance(samples, int | float):
        return None
    quality = event.value if isinstance(event.value, int | float) else math.nan
    return Evaluation(samples, quality, event.time_ms)


def quality_curve(log: Log) -> list[Evaluation]:
    return [evaluation for event in log.events if (evaluation := evaluation_of(event))]


def summarise(name: str, log: Log) -> Run:
    start, stop = first(log, "run_start"), first(log, "run_stop")
    curve = quality_curve(log)
    seed, batch_size = value_of(log, "seed"), value_of(log, "global_batch_size")
    return Run(
        log=name,
        seed=seed if isinstance(seed, int) else None,
        converged=bool(start and stop and stop.metadata.get("status") == "success"),
        seconds=(stop.time_ms - start.time_ms) / 1000 if start and stop else None,
        samples=curve[-1].samples if curve else None,
        global_batch_size=batch_size if isinstance(batch_size, int) else None,
    )
