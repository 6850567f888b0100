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
from trainbench.series.inputs import InputWatch, SeriesInputs
from trainbench.series.plan import Plan

ACCEPT = "pass --accept-changes to `trainbench resume`, which says so in the result"
LIST_OUTPUTS = " If the command writes such a file, list it in benchmark.command.outputs."


def refuse_changes(
    plan: Plan, attempts: list[Attempt], new: Attempt, watch: InputWatch, *, resuming: bool
) -> None:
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
    edited, missing = watch.changes(resuming=resuming)
    changes += [f"{name} has been edited" for name in sorted(edited)]
    missing |= latest.files.keys() - new.files.keys()
    changes += [f"{name} is missing" for name in sorted(missing)]
    changes += [f"{name} differs in your shell" for name in _changed_variables(latest, new)]
    if changes:
        hint = LIST_OUTPUTS if any(_may_be_output(plan, name) for name in names | edited) else ""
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
    inputs = SeriesInputs(attempts)
    edited = {name for one in runs for name in changed_files(one.files, runs[0].files)}
    if changes := changes | {f"{name} differs" for name in edited if is_script(Path(name))}:
        message = f"The runs were not all made on the same system: {'; '.join(sorted(changes))}."
        yield warning("system_changed", message)
    if read := sorted({name for a, b in pairwise(runs) for name in _changed_variables(a, b)}):
        message = (
            f"Your code reads {', '.join(read)} from the shell, which changed between the runs, "
            "so the result is provisional."
        )
        yield warning("variables_changed", message)
    planned = fingerprints_by_name(plan.config.benchmark).keys()
    absent = {name for one in runs for name in planned - one.files.keys()}
    if missing := sorted(absent | inputs.missing()):
        message = (
            f"Some runs were made without {', '.join(missing[:5])}, which a node could not find, "
            "so the result is provisional. Put the config folder where the nodes can read it."
        )
        yield warning("files_missing", message)
    outputs = _outputs(plan, runs)
    names = {name for a, b in pairwise(runs) for name in changed_files(a.files, b.files)} - outputs
    if names := names | inputs.edited() | inputs.added():
        hint = LIST_OUTPUTS if any(_may_be_output(plan, name) for name in names) else ""
        yield warning(
            "files_changed",
            f"{', '.join(sorted(names))} changed between the runs, so they are not all runs of "
            f"one benchmark, and the result is provisional.{hint}",
        )
    if outputs:
        message = f"{', '.join(sorted(outputs))} changed in every run, and so counts as output."
        yield Finding(level="note", code="output_files", message=message + LIST_OUTPUTS)
    yield from inputs.notes()


def edited_since_reference(plan: Plan, attempts: list[Attempt]) -> list[str]:
    """The files that both the RCP table's runs and these runs read, but with other content."""
    benchmark = plan.config.benchmark
    if not (plan.rcp and benchmark.has_computed_revision):
        return []
    table, files = plan.rcp.table, SeriesInputs(attempts).of_every_run()
    exact = table.point_at(benchmark.global_batch_size)
    points = [exact] if exact else table.points
    recorded = (series.get("files") for point in points for series in point.series)
    changed = (changed_files(theirs, files) for theirs in recorded if isinstance(theirs, dict))
    return sorted(set().union(*changed))


def _changed_variables(before: Attempt, after: Attempt) -> list[str]:
    """Attempts of format 1 recorded no variables."""
    changes = differences(before.details, after.details) if before.format > 1 else []
    return [change.key for change in changes if change.key.startswith("$")]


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
