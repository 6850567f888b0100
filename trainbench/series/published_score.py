"""How a series stands against the published result that it reproduces."""

from collections.abc import Iterable, Iterator
from statistics import fmean

from trainbench.config.published import Published
from trainbench.config.schema import Config
from trainbench.core.findings import Finding, note, warning
from trainbench.report.text import seconds_text
from trainbench.rules.mllog import Log
from trainbench.rules.result import Result
from trainbench.series.published_settings import (
    changed_settings,
    other_work_message,
    tuning_findings,
)


def against_published(
    config: Config, published: Published, logs: Iterable[Log], result: Result
) -> Iterator[Finding]:
    changes = changed_settings(config, logs)
    yield from tuning_findings(changes)
    if message := other_work_message(changes):
        message += f" The result is provisional, and is no reproduction of {published.name}."
        yield warning("other_work", message)
    else:
        yield from _gap(published, result)


def _gap(published: Published, result: Result) -> Iterator[Finding]:
    """Split the gap between the scores into the system's speed and the luck of the seeds."""
    runs = [(run.samples, run.seconds) for run in result.runs if run.counted]
    counted = [(samples, seconds) for samples, seconds in runs if samples and seconds]
    if not (result.score_seconds and counted):
        return
    slowdown = fmean(published.slowdown(samples, seconds) for samples, seconds in counted)
    sample_ratio = fmean(samples for samples, _ in counted) / published.samples
    message = (
        f"The score is {result.score_seconds / published.score_seconds - 1:+.1%} against the "
        f"{seconds_text(published.score_seconds)} of {published.name}. Time per sample is "
        f"{slowdown - 1:+.1%}, and the samples to converge, which vary with the seeds, are "
        f"{sample_ratio - 1:+.1%}."
    )
    yield note("published", message)
