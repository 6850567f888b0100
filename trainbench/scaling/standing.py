"""What the results of `net` and `scale` share: how each point fared."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from trainbench.core.findings import Finding, error, has_error, warning
from trainbench.scaling.plan import Heading, Outcome, StudyPlan, name_of
from trainbench.series.changes import changed_files


class StudyResult(Heading):
    file_name: ClassVar[str]
    findings: list[Finding]
    complete: bool = True  # no point is still to be measured
    failure_code: int = 0  # the exit code of the worst point that failed

    @property
    def exit_code(self) -> int:
        return self.failure_code or int(has_error(self.findings))


def standing_of(outcomes: Sequence[Outcome]) -> dict[str, object]:
    return {
        "complete": all(one.done or one.failure for one in outcomes),
        "failure_code": max((one.failure.exit_code for one in outcomes if one.failure), default=0),
    }


def findings_about(plan: StudyPlan, outcomes: Sequence[Outcome]) -> Iterator[Finding]:
    first = next((outcome.system for outcome in outcomes if outcome.system), None)
    files = next((outcome.files for outcome in outcomes if outcome.files), {})
    for point, outcome in zip(plan.points, outcomes, strict=True):
        name = name_of(point.values) or None
        if outcome.failure:
            yield error("failed_point", " ".join(outcome.failure.message.split()), name)
        if wrong := [row for row in outcome.rows if row.wrong]:
            where = ", ".join(dict.fromkeys(row.collective for row in wrong))
            message = f"{sum(row.wrong or 0 for row in wrong):,} values were wrong in {where}."
            yield error("wrong_values", message, name)
        found = outcome.system.differences(first) if first and outcome.system else []
        # Variables such as NCCL_ALGO may be the study's axes.
        if changes := [str(change) for change in found if not change.key.isupper()]:
            message = f"This point ran on another system than the first: {'; '.join(changes)}."
            yield warning("system_changed", message, name)
        if edited := sorted(changed_files(files, outcome.files)):
            message = f"This point ran another {', '.join(edited)} than the first."
            yield warning("files_changed", message, name)
    for remark in dict.fromkeys(outcome.remark for outcome in outcomes if outcome.remark):
        yield Finding(level="note", code="no_profile", message=remark)
