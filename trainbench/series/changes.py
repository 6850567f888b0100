"""Finds what has changed between the attempts of a series: the system, files or variables.

The user's files are known in two ways. The plan pins (hashes) those that the config and its scripts
name, and the nodes report any others that the runs read. Nodes cannot tell which program opened a
file, so a file counts against a series only if it was read and has then changed.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from trainbench.config.benchmark import SYSTEM_VARIABLES
from trainbench.config.file_kinds import (
    SETTINGS,
    is_opened_by_people,
    is_script,
    is_script_or_settings,
)
from trainbench.config.identity import differences
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, note, warning
from trainbench.rules.rcp_table import VARIABLES_KEY
from trainbench.rules.result import Inputs, Run
from trainbench.series.adapter import adapter_of
from trainbench.series.attempt import Attempt, finished
from trainbench.series.carried_state import carried_state_findings, is_checkpoint
from trainbench.series.plan import Plan

ACCEPT = "pass --accept-changes to `trainbench resume`, which says so in the result"
# A changed variable that no code names matters if the time per sample shifts by over this factor.
MAX_PACE_SHIFT = 1.1
LIST_OUTPUTS = " If the command writes such a file, list it in benchmark.command.outputs."


class FileChanges(NamedTuple):
    edited: set[str]
    missing: set[str]
    variables: set[str]  # those that the files mention, and that differ now


def refuse_changes(
    plan: Plan, attempts: list[Attempt], new: Attempt, input_changes: FileChanges, *, resuming: bool
) -> None:
    """Refuse to start `new` after a change. `resuming` marks the first attempt of this driver."""
    earlier = finished(attempts, or_running=True)
    if not earlier:
        return
    latest = earlier[-1]
    pinned = changed_files(latest.files, new.files) - _outputs(plan, [*finished(attempts), new])
    # Between two runs the command itself may have written a file. The result settles that later.
    edited = {name for name in pinned if resuming or not _may_be_output(plan, name)}
    missing = latest.files.keys() - new.files.keys()
    changes = [str(change) for change in new.system_changes(latest)]
    changes += [f"{name} has been edited" for name in sorted(edited | input_changes.edited)]
    changes += [f"{name} is missing" for name in sorted(missing | input_changes.missing)]
    variables = {*_changed_variables(latest, new), *input_changes.variables}
    changes += [f"{name} differs in your shell" for name in sorted(variables)]
    if changes:
        raise BadInput(
            f"The system has changed since run {latest.run} ({'; '.join(changes)}), so a score "
            f"would mix two systems. Restore it, ask for alike nodes, or {ACCEPT}."
            + _outputs_hint(plan, pinned | input_changes.edited)
        )


def change_findings(plan: Plan, attempts: list[Attempt]) -> Iterator[Finding]:
    runs, inputs = finished(attempts), SeriesInputs(attempts)
    edited = {name for a, b in pairwise(runs) for name in changed_files(a.files, b.files)}
    changes = {str(change) for run in runs for change in run.system_changes(runs[0])}
    for run in runs:
        names = changed_files(run.files, runs[0].files)
        changes |= {f"{name} differs" for name in names if is_script(Path(name))}
    if changes:
        message = f"The runs were not all made on the same system: {'; '.join(sorted(changes))}."
        yield warning("system_changed", message)
    of_named_files = {name for a, b in pairwise(runs) for name in _changed_variables(a, b)}
    if variables := sorted(of_named_files | inputs.changed_variables()):
        message = (
            f"Your code reads {', '.join(variables)} from the shell, which changed between the "
            "runs, so the result is provisional."
        )
        yield warning("variables_changed", message)
    planned = plan.config.benchmark.fingerprints_by_name().keys()
    absent = {name for run in runs for name in planned - run.files.keys()}
    if missing := sorted(absent | inputs.missing()):
        message = (
            f"Some runs were made without {', '.join(missing[:5])}, which a node could not find, "
            "so the result is provisional. Put the config folder where the nodes can read it."
        )
        yield warning("files_missing", message)
    outputs = _outputs(plan, runs)
    changed = (edited - outputs) | inputs.edited() | inputs.added() | inputs.swapped()
    # A checkpoint that a run saved is reported as carried state, and not as an edit.
    changed -= {name for reads in inputs.runs for name in filter(is_checkpoint, reads.carried)}
    if changed:
        yield warning(
            "files_changed",
            f"{', '.join(sorted(changed))} changed between the runs, so they are not all runs of "
            f"one benchmark, and the result is provisional.{_outputs_hint(plan, changed)}",
        )
    if outputs:
        message = f"{', '.join(sorted(outputs))} changed in every run, and so counts as output."
        yield note("output_files", message + LIST_OUTPUTS)
    yield from carried_state_findings(attempts, changed)
    yield from inputs.notes()


def environment_findings(attempts: list[Attempt], runs: list[Run]) -> Iterator[Finding]:
    """Report variables that changed between the runs, although no code is known to read them.

    Any new login may change one, so they count against the series only if its pace changed too.
    """
    run_of_log = {run.log: run for run in runs if run.seconds}
    paces: defaultdict[frozenset[tuple[str, str]], list[float]] = defaultdict(list)
    for attempt in finished(attempts):
        run = run_of_log.get(f"result_{attempt.run}.txt")
        if run and attempt.reads and attempt.reads.environment is not None:
            pace = (run.seconds or 0) / (run.trained or run.samples or 1)
            paces[frozenset(attempt.reads.environment.items())].append(pace)
    changed = {key for a, b in pairwise(paces) for key, _ in a ^ b}
    if changed:  # those that the code names are reported already
        changed -= {key for attempt in attempts for key in shell_variables([attempt])}
    if not changed:
        return
    message = f"{', '.join(sorted(changed)[:5])} changed in your shell between the runs"
    medians = list(map(median, paces.values()))
    if max(medians) > MAX_PACE_SHIFT * min(medians):
        message += ", and so did the time per sample. The result is provisional."
        yield warning("variables_changed", message)
    else:
        yield note("other_variables", f"{message}, but the time per sample did not.")


def edited_since_planning(plan: Plan, attempts: list[Attempt]) -> list[str]:
    """The pinned files that the runs found with other content than the plan did."""
    planned, runs = plan.config.benchmark.fingerprints_by_name(), finished(attempts)
    names = {name for run in runs for name in changed_files(planned, run.files)}
    return sorted(names - _outputs(plan, runs))


def edited_since_reference(plan: Plan, attempts: list[Attempt]) -> list[str]:
    """The files that both the RCP table's runs and these runs read, but with other content."""
    benchmark = plan.config.benchmark
    if not (plan.rcp and benchmark.has_computed_revision):
        return []
    table, files = plan.rcp.table, SeriesInputs(attempts).of_every_run()
    exact = table.point_at(benchmark.global_batch_size)
    points = [exact] if exact else table.points
    recorded = (series.get("files") for point in points for series in point.series)
    changed = (
        changed_files(reference, files) for reference in recorded if isinstance(reference, dict)
    )
    return sorted(set().union(*changed))


def shell_variables(attempts: list[Attempt]) -> dict[str, str]:
    """Hashes of the variables that the latest run's code may have read from the shell."""
    runs, inputs = finished(attempts), SeriesInputs(attempts)
    found = {key: text for run in runs[-1:] for key, text in run.details.items() if key[0] == "$"}
    for reads in inputs.runs[-1:]:
        for name in inputs.of_every_run():
            found |= reads.variables.get(name, {})
    return found


def recipe_variables(attempts: list[Attempt]) -> dict[str, str]:
    """The shell's variables without those that only change the speed."""
    found = shell_variables(attempts)
    return {key: found[key] for key in sorted(found) if not key[1:].startswith(SYSTEM_VARIABLES)}


def variables_unlike_reference(plan: Plan, attempts: list[Attempt]) -> list[str]:
    """The shell's variables that differ from those of the RCP table's runs, if it records them."""
    if not (plan.rcp and finished(attempts)):
        return []
    table, current = plan.rcp.table, recipe_variables(attempts)
    exact = table.point_at(plan.config.benchmark.global_batch_size)
    recorded = (
        point.provenance.get(VARIABLES_KEY) for point in ([exact] if exact else table.points)
    )
    changes = (
        differences(current, reference) for reference in recorded if isinstance(reference, dict)
    )
    return sorted({change.key for found in changes for change in found})


def _changed_variables(before: Attempt, after: Attempt) -> list[str]:
    """List the shell variables (`$NAME`) that differ. Attempts of format 1 recorded none."""
    changes = differences(before.details, after.details) if before.format > 1 else []
    return [change.key for change in changes if change.key.startswith("$")]


def written_files(plan: Plan, attempts: list[Attempt]) -> set[str]:
    """The pinned files that have turned out to be the command's output."""
    return _outputs(plan, finished(attempts))


def changed_files(before: dict[str, str], after: dict[str, str]) -> set[str]:
    return {name for name in before.keys() & after.keys() if before[name] != after[name]}


def _may_be_output(plan: Plan, name: str) -> bool:
    return adapter_of(plan.config).may_write_user_files and not is_script(Path(name))


def _outputs_hint(plan: Plan, names: set[str]) -> str:
    return LIST_OUTPUTS if any(_may_be_output(plan, name) for name in names) else ""


def _outputs(plan: Plan, runs: list[Attempt]) -> set[str]:
    """The files that change in every run. These are output, since a person edits a file once."""
    steps = [changed_files(a.files, b.files) for a, b in pairwise(runs)]
    always = set.intersection(*steps) if len(steps) > 1 else set()
    return {name for name in always if _may_be_output(plan, name)}


class SeriesInputs:
    """What the attempts of one series have read, told apart from what they have written."""

    def __init__(self, attempts: list[Attempt]) -> None:
        self.runs = [attempt.reads for attempt in finished(attempts) if attempt.reads]
        self._all = [attempt.reads for attempt in attempts if attempt.reads]
        self._outputs = {name for reads in self._all for name in reads.outputs}
        if len(self.runs) > 1:  # a person edits a file once, and a command writes it in every run
            self._outputs |= set.intersection(*(set(reads.written) for reads in self.runs))
        self._versions: defaultdict[str, list[str]] = defaultdict(list)
        for reads in self.runs:
            for name in reads.files:
                if not self.is_output(name):
                    self._versions[name].append(reads.files[name])

    def is_output(self, name: str) -> bool:
        return _is_in_outputs(name, self._outputs)

    def latest(self) -> dict[str, str]:
        return {name: versions[-1] for name, versions in sorted(self._versions.items())}

    def of_every_run(self) -> dict[str, str]:
        count, latest = len(self.runs), self.latest()
        return {name: latest[name] for name in latest if len(self._versions[name]) == count}

    def summary(self) -> Inputs | None:
        if not self.runs:
            return None
        read = {name for reads in self.runs for name in reads.files}
        return Inputs(
            files=self.latest(),
            of_every_run=list(self.of_every_run()),
            outputs=sorted(name for name in self._outputs if name in read or name.endswith("/")),
            is_complete=len(self.runs) > 1 and all(reads.is_complete for reads in self.runs),
            built=self._built(),
            rewritten=sorted(set.intersection(*(set(reads.rewritten) for reads in self.runs))),
            environment=self.runs[-1].environment,
            reads_any_variable=self.runs[-1].reads_any_variable,
        )

    def _built(self) -> dict[str, str]:
        """The outputs that the last run read and left alone, such as a cache of the first run."""
        last = self.runs[-1]
        untouched = last.files.keys() - {*last.written, *last.outputs}
        return {name: last.files[name] for name in sorted(untouched) if self.is_output(name)}

    def edited(self) -> set[str]:
        """The files that changed, without scripts and documents that only some runs read.

        Those were probably opened by their author, and not by the command.
        """
        always = self.of_every_run()
        return {
            name
            for name, versions in self._versions.items()
            if len(set(versions)) > 1 and (name in always or not is_opened_by_people(Path(name)))
        }

    def changed_variables(self) -> set[str]:
        """The variables that changed, of those that the files of every run mention."""
        return {
            change.key
            for name in self.of_every_run().keys() - self.edited()
            for a, b in pairwise(self.runs)
            for change in differences(a.variables.get(name, {}), b.variables.get(name, {}))
        }

    def added(self) -> set[str]:
        """The files that appeared during the series, and that every run has read since."""
        written = {name for reads in self._all for name in reads.written}
        return {
            name
            for index, reads in enumerate(self.runs)
            for name in set(reads.added) - written
            if index and len(self._versions.get(name, ())) == len(self.runs) - index
        }

    def swapped(self) -> set[str]:
        """The settings that the first runs read, and those that the rest read in their place."""
        known = {name for name in self._versions if Path(name).suffix in SETTINGS}
        read = [known & reads.files.keys() for reads in self.runs]
        # Two runs must agree first, because each run may have a file of its own.
        for index in range(2, len(read)):
            if read[index] != read[index - 1]:
                dropped = set.intersection(*read[:index]).difference(*read[index:])
                replacements = set.intersection(*read[index:]).difference(*read[:index])
                if dropped and replacements:
                    return dropped | replacements
        return set()

    def missing(self) -> set[str]:
        return {name for reads in self.runs for name in reads.missing if not self.is_output(name)}

    def notes(self) -> Iterator[Finding]:
        if not all(reads.is_complete for reads in self.runs):
            message = (
                "Not every file that the runs read could be watched, so an edit to one may have "
                "gone unnoticed. Keep large trees out of the working directory."
            )
            yield note("unwatched_files", message)


def differing_inputs(ours: Inputs | None, theirs: Inputs | None) -> set[str]:
    """The files by which two series differ."""
    if not (ours and theirs):
        return set()
    shared = ours.files.keys() & theirs.files.keys()
    always = {*ours.of_every_run} & {*theirs.of_every_run}
    names = {name for name in shared if name in always or not is_opened_by_people(Path(name))}
    names = {name for name in names if ours.files[name] != theirs.files[name]}
    if ours.is_complete and theirs.is_complete:
        names |= _read_only_by(ours, theirs) | _read_only_by(theirs, ours)
    outputs = {*ours.outputs, *theirs.outputs}
    names = {name for name in names if not _is_in_outputs(name, outputs)}
    # A cache that one series built must be the one that the other found.
    return names | changed_files(ours.built, theirs.files) | changed_files(theirs.built, ours.files)


def _is_in_outputs(name: str, outputs: set[str]) -> bool:
    """Whether the file is an output, or is inside an output folder (which ends in a slash)."""
    return not outputs.isdisjoint([name, *(f"{folder}/" for folder in Path(name).parents)])


def _read_only_by(ours: Inputs, theirs: Inputs) -> set[str]:
    """The settings and data that each of our runs read, and that the other series did without."""
    contents = set(theirs.files.values())
    groups = {(path.parent, path.suffix) for path in map(Path, theirs.files)}
    names = set()
    for name in set(ours.of_every_run) - theirs.files.keys():
        path = Path(name)
        is_moved = ours.files[name] in contents
        # Runs that train for longer read more shards of the same data.
        is_shard = (path.parent, path.suffix) in groups and not is_script_or_settings(path)
        # Scripts are skipped: if another script is loaded, the code that loads it differs too.
        if not (is_moved or is_shard or is_script(path)):
            names.add(name)
    return names
