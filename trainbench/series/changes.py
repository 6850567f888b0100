"""What has changed between the attempts of a series: the system, or the user's files."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from trainbench.config.benchmark import Wrapped
from trainbench.config.identity import differences, fingerprints_by_name
from trainbench.config.named_files import is_script
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, warning
from trainbench.series.attempt import Attempt, finished
from trainbench.series.plan import Plan

ACCEPT = "pass --accept-changes to `trainbench resume`, which says so in the result"
LIST_OUTPUTS = " If the command writes such a file, list it in benchmark.command.outputs."


def refuse_changes(plan: Plan, attempts: list[Attempt], new: Attempt, *, resuming: bool) -> None:
    """Before `new` starts. `resuming` is true of the first attempt that this driver makes."""
    kept = [one for one in attempts if one.outcome in ("finished", "running") and one.system]
    if not kept:
        return
    latest = max(kept, key=lambda attempt: attempt.started)
    changes = [str(change) for change in new.system_changes(latest)]
    names = changed_files(latest.files, new.files) - _outputs(plan, [*finished(attempts), new])
    # Between two runs the command itself may have written a file. The result settles that.
    changes += [
        f"{name} has been edited"
        for name in sorted(names)
        if resuming or not _may_be_output(plan, name)
    ]
    changes += [f"{name} is missing" for name in sorted(latest.files.keys() - new.files.keys())]
    if changes:
        hint = LIST_OUTPUTS if any(_may_be_output(plan, name) for name in names) else ""
        raise BadInput(
            f"The system has changed since run {latest.run} ({'; '.join(changes)}), so a score "
            f"would mix two systems. Restore it, ask for alike nodes, or {ACCEPT}.{hint}"
        )


def edited_since_planning(plan: Plan, attempts: list[Attempt]) -> list[str]:
    """The files that were edited after planning. The plan's RCP table is for the old ones."""
    planned, runs = fingerprints_by_name(plan.config.benchmark), finished(attempts)
    names = {name for one in runs for name in changed_files(planned, one.files)}
    return sorted(names - _outputs(plan, runs))


def change_findings(plan: Plan, attempts: list[Attempt]) -> Iterator[Finding]:
    runs = finished(attempts)
    changes = {str(change) for one in runs for change in one.system_changes(runs[0])}
    edited = {name for one in runs for name in changed_files(one.files, runs[0].files)}
    if changes := changes | {f"{name} differs" for name in edited if is_script(Path(name))}:
        message = f"The runs were not all made on the same system: {'; '.join(sorted(changes))}."
        yield warning("system_changed", message)
    details = (differences(a.details, b.details) for a, b in pairwise(runs) if a.format > 1)
    if read := sorted({one.key for found in details for one in found if one.key.startswith("$")}):
        message = (
            f"Your code reads {', '.join(read)} from the shell, which changed between the runs."
        )
        yield warning("variables_changed", message)
    planned = fingerprints_by_name(plan.config.benchmark).keys()
    if missing := sorted({name for one in runs for name in planned - one.files.keys()}):
        message = (
            f"Some runs were made without {', '.join(missing[:5])}, which a node could not find, "
            "so the result is provisional. Put the config folder where the nodes can read it."
        )
        yield warning("files_missing", message)
    outputs = _outputs(plan, runs)
    if names := {n for a, b in pairwise(runs) for n in changed_files(a.files, b.files)} - outputs:
        hint = LIST_OUTPUTS if any(_may_be_output(plan, name) for name in names) else ""
        yield warning(
            "files_changed",
            f"{', '.join(sorted(names))} changed between the runs, so they are not all runs of "
            f"one benchmark, and the result is provisional.{hint}",
        )
    if outputs:
        message = f"{', '.join(sorted(outputs))} changed in every run, and so counts as output."
        yield Finding(level="note", code="output_files", message=message + LIST_OUTPUTS)


def written_files(plan: Plan, attempts: list[Attempt]) -> set[str]:
    """Those of the plan's files that have turned out to be the command's output."""
    return _outputs(plan, finished(attempts))


def changed_files(before: dict[str, str], after: dict[str, str]) -> set[str]:
    return {name for name in before.keys() & after.keys() if before[name] != after[name]}


def _may_be_output(plan: Plan, name: str) -> bool:
    path = Path(name)
    return isinstance(plan.config.benchmark, Wrapped) and not is_script(path)


def _outputs(plan: Plan, runs: list[Attempt]) -> set[str]:
    """A person edits a file once. One that is new after every run is written by the command."""
    steps = [changed_files(a.files, b.files) for a, b in pairwise(runs)]
    always = set.intersection(*steps) if len(steps) > 1 else set()
    return {name for name in always if _may_be_output(plan, name)}
