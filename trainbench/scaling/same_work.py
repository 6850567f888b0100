"""Makes sure that no speed-up is computed between points that did different work.

Only points with the same `line` are compared, so each kind of work is given a line of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from trainbench.compare.compared_result import side_of_folder
from trainbench.compare.same_work import CONVERGENCE, why_unlike
from trainbench.config.identity import differences, identity_of
from trainbench.core.findings import Finding, warning
from trainbench.rules.result import Result
from trainbench.scaling.plan import StudyPlan
from trainbench.scaling.point import ScalePoint
from trainbench.series.job import Series

Separated = tuple[list[ScalePoint], list[Finding]]


def separate_series(
    points: Sequence[ScalePoint], series: dict[int, tuple[Series, Result]], *, is_study: bool
) -> Separated:
    """Apply the tests of `compare`. `series` has the points that are series, by their index."""
    sides = {index: side_of_folder(one.path, result) for index, (one, result) in series.items()}
    # A study checks its files and variables as it runs, so only its axes can have changed them.
    changed = ("*", CONVERGENCE) if is_study else ()
    return _separated(
        points,
        lambda a, b: why_unlike(sides[a], sides[b], changed) if {a, b} <= sides.keys() else None,
    )


def separate_tasks(points: Sequence[ScalePoint], plan: StudyPlan) -> Separated:
    """Separate the points by their configs alone, for a study that measured only throughput."""
    tasks = [identity_of(point.training).task for point in plan.points]
    return _separated(
        points,
        lambda a, b: "".join(f"{change}. " for change in differences(tasks[b], tasks[a])[:1]),
    )


def _separated(points: Sequence[ScalePoint], why: Callable[[int, int], str | None]) -> Separated:
    """Give each point the line of the first earlier point that did the same work, or a new one."""
    separated, findings = list(points), []
    firsts: defaultdict[str, list[int]] = defaultdict(list)  # the first point of each kind of work
    for index, point in enumerate(points):
        if not point.samples_per_s:
            continue
        others = firsts[point.line]
        alike = next((other for other in others if not why(other, index)), None)
        if alike is not None:
            separated[index] = point.replace(line=separated[alike].line)
            continue
        if others:
            separated[index] = point.replace(line=f"{point.line} as in {point.name}".strip())
            message = (
                f"It (B) may have done other work than {points[others[0]].name} (A), so there is "
                f"no speed-up between them. {why(others[0], index)}"
            )
            findings.append(warning("unlike_work", message.strip(), point.name))
        others.append(index)
    return separated, findings
