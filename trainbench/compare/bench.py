"""Which figures of `bench` are compared: the throughput at each point."""

from dataclasses import replace

from trainbench.compare.compared_result import Figure, Side
from trainbench.compare.members import THROUGHPUT, Members
from trainbench.compare.studies import label_of, side_of_point
from trainbench.config.identity import identity_of, is_under
from trainbench.scaling.bench.point import BenchPoint
from trainbench.scaling.bench.result import BenchResult

# The data and the target are not used by `bench`, so only these keys say what a step does.
WORK_KEYS = ("benchmark.workload", "benchmark.revision")


def bench_members(name: str, result: BenchResult) -> Members:
    """Points are matched by their axes, so two tuned results may have different winners."""
    found = Members(THROUGHPUT, unfinished=None if result.complete else name)
    for point in (point for point in result.points if not point.is_trial):
        label = label_of({key: point.values[key] for key in result.axes}) or "throughput"
        if not point.performance:
            reason = " ".join((point.message or "It has not been measured.").split())
            found.leave_out(label, name, reason, failed=point.status != "pending")
            continue
        caveats = [
            finding
            for finding in result.findings
            if finding.level == "warning" and finding.file in (None, point.name)
        ]
        figure = Figure(
            label,
            "throughput",
            point.performance.samples_per_s,
            "samples/s",
            _work(point),
            run_id=result.id,
            findings=caveats,
            measurements=[point.global_batch_size / step for step in point.launch_seconds],
        )
        side = side_of_point(name, figure, point, point.config)
        found.add(label, replace(side, facts=side.facts | point.variables))
    return found


def named_as_in(a: Members, b: Members) -> Members:
    """B, in which a point that A reached by other axes, or by none, has the name of A's point."""
    unmatched = {
        _settings(sides[0]): name for name, sides in a.sides.items() if name not in b.sides
    }
    sides = {
        name if name in a.sides else unmatched.pop(_settings(sides[0]), name): sides
        for name, sides in b.sides.items()
    }
    return replace(b, sides=sides)


def _settings(side: Side) -> frozenset[tuple[str, str]]:
    return frozenset(fact for fact in side.facts.items() if fact[0] not in side.system)


def _work(point: BenchPoint) -> dict[str, str]:
    task = identity_of(point.config).task
    work = {key: str(value) for key, value in task.items() if is_under(key, WORK_KEYS)}
    return work | {"global_batch_size": str(point.global_batch_size)}
