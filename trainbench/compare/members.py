"""One argument of `compare`, as a set of named members.

A member is a suite's benchmark, a study's point, one collective at one size, or one metric.
"""

from dataclasses import dataclass, field, replace

from trainbench.compare.compared_result import Side
from trainbench.core.findings import Finding, gravest, warning
from trainbench.rules.result import Result
from trainbench.tracking.labels import Labels

TRAINING, INFERENCE, THROUGHPUT, GROUP = "training", "inference", "bench", "a group of jobs"
QUICK = "a quick sweep"


@dataclass
class Members:
    kind: str  # completes the sentence "This is a result of ..."
    # Several results under one name are repeats or, for training, those of a published round.
    sides: dict[str, list[Side]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    failed: set[str] = field(default_factory=set)  # the members or points that have no result
    repeats: int = 1
    unfinished: str | None = None  # the name of a job that is still to be resumed
    # Set for a baseline such as `@last:5`. Several results under one name are then earlier nights.
    is_from_store: bool = False
    run_ids: list[str] = field(default_factory=list)  # the MLflow runs of such a baseline

    @property
    def all_sides(self) -> list[Side]:
        return [side for sides in self.sides.values() for side in sides]

    def labelled(self, labels: Labels) -> "Members":
        """Add the commit and the tags to the facts, as ones that may differ between repeats."""
        facts = labels.facts
        sides = {
            name: [replace(s, facts=s.facts | facts, system={*s.system, *facts}) for s in sides]
            for name, sides in self.sides.items()
        }
        return replace(self, sides=sides)

    def add(self, name: str, side: Side) -> None:
        self.sides.setdefault(name, []).append(side)
        if side.is_unfinished:
            self.unfinished = side.name

    def add_if_scored(self, name: str, side: Side) -> None:
        result = side.result
        value = result.score_seconds if isinstance(result, Result) else result.value
        if value and result.verdict != "invalid":
            self.add(name, side)
            return
        self.leave_out(name, side.name, gravest(result.findings), failed=not side.is_unfinished)
        if side.is_unfinished:
            self.unfinished = side.name

    def leave_out(self, name: str, folder: object, reason: str, *, failed: bool = True) -> None:
        self.findings.append(warning("left_out", f"{name} has no result. {reason}", str(folder)))
        if failed:
            self.failed.add(name)

    def has_failed(self, name: str) -> bool:
        """Whether this member, or the point that it belongs to, was tried without success."""
        return name in self.failed or name.partition(": ")[0] in self.failed
