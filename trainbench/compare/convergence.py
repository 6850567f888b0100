"""Uses the logs to check that two series of a wrapped command trained in the same way.

The same work has the same quality at the same sample count, within the noise between runs. That
needs no knowledge of where a command keeps its checkpoints and settings.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean, variance

from trainbench.compare.run_details import RunDetails
from trainbench.core.findings import Finding, warning
from trainbench.rules.result import Result
from trainbench.rules.run import Evaluation

Curves = Sequence[Sequence[Evaluation]]

MAX_EVALUATION_SHIFT = 1.25  # another batch size may move an evaluation by this factor
MAX_SAMPLES_RATIO = 1.5  # between A's luckiest run and B's unluckiest
# Two qualities differ if the gap between their means exceeds all three of these.
NOISE_DEVIATIONS = 4  # standard deviations between runs
SHARE_OF_PROGRESS = 0.1  # of the change from the first evaluation to the last
SHARE_OF_QUALITY = 0.02
ADVICE = (
    "One side may have resumed from a checkpoint, or trained another model or on other data. If "
    "the change under test is meant to do this, pass `--changed convergence` to `compare`."
)


def convergence_findings(
    a: RunDetails, b: RunDetails, a_result: Result, b_result: Result
) -> Iterator[Finding]:
    a_batch, b_batch = (
        max((run.global_batch_size or 0 for run in result.runs), default=0)
        for result in (a_result, b_result)
    )
    if skipped := _skipped_evaluation(a.curves, b.curves):
        yield warning("maybe_resumed", skipped)
    elif start := _other_start(a, b):
        yield warning("other_convergence", f"{start} {ADVICE}")
    # A smaller batch needs fewer samples, and any change of batch size changes the quality curve.
    elif b_batch >= a_batch and (sooner := _far_sooner(a_result, b_result)):
        yield warning("other_convergence", f"{sooner} {ADVICE}")
    elif b_batch == a_batch and (gap := _other_quality(a.curves, b.curves)):
        yield warning("other_convergence", f"{gap} {ADVICE}")


def _skipped_evaluation(a: Curves, b: Curves) -> str | None:
    """A command that resumes with its sample count skips the other side's first evaluation."""
    if not (a and b):
        return None
    early, late = sorted(([curve[0].samples for curve in side] for side in (a, b)), key=min)
    if MAX_EVALUATION_SHIFT * max(early) >= min(late):
        return None
    return (
        f"One side's runs first evaluate after {max(early):,.0f} samples, and the other's only "
        f"after {min(late):,.0f}. Either those resumed from a checkpoint, or they evaluate less "
        "often. Give each run its own checkpoint folder, and both sides the same evaluations."
    )


def _far_sooner(a_result: Result, b_result: Result) -> str | None:
    a, b = (
        [run.samples for run in result.runs if run.converged and run.samples]
        for result in (a_result, b_result)
    )
    if min(len(a), len(b)) < 2 or min(a) <= MAX_SAMPLES_RATIO * max(b):
        return None
    return f"B's runs need at most {max(b):,.0f} samples, and A's at least {min(a):,.0f}."


def _other_start(a: RunDetails, b: RunDetails) -> str | None:
    """Compare the qualities at 0 samples, which no batch size or optimiser can change."""
    if not (a.starts[1:] and b.starts[1:] and a.curves):
        return None
    progress = abs(a.curves[0][-1].quality - fmean(a.starts))
    if not _are_apart(a.starts, b.starts, progress if math.isfinite(progress) else 0):
        return None
    return f"At 0 samples, A's quality is {fmean(a.starts):.4g} and B's is {fmean(b.starts):.4g}."


def _are_apart(ours: Sequence[float], theirs: Sequence[float], progress: float) -> bool:
    noise = math.sqrt((variance(ours) + variance(theirs)) / 2)
    allowed = max(
        NOISE_DEVIATIONS * noise, SHARE_OF_PROGRESS * progress, SHARE_OF_QUALITY * abs(fmean(ours))
    )
    return abs(fmean(ours) - fmean(theirs)) > allowed


def _other_quality(a: Curves, b: Curves) -> str | None:
    """Compare the qualities at the first sample count at which every run evaluated."""
    if min(len(a), len(b)) < 2:
        return None
    qualities = [
        {point.samples: point.quality for point in curve if math.isfinite(point.quality)}
        for curve in (*a, *b)
    ]
    if not (shared := set.intersection(*map(set, qualities))):
        return None
    samples = min(shared)
    found = [run[samples] for run in qualities]
    ours, theirs = found[: len(a)], found[len(a) :]
    progress = max(abs(run[max(run)] - run[samples]) for run in qualities)
    if not _are_apart(ours, theirs, progress):
        return None
    return (
        f"After {samples:,.0f} samples, A's quality is {fmean(ours):.4g} and B's is "
        f"{fmean(theirs):.4g}, which is far more apart than the runs of either side."
    )
