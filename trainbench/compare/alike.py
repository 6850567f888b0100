"""Decides whether two training results measured the same work, and so can be compared."""

from trainbench.compare.sides import Side
from trainbench.config.identity import Difference, differences, is_under
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, warning
from trainbench.core.models import digest
from trainbench.inference.result import require_comparable
from trainbench.rules.result import Result
from trainbench.series.carried_state import ADVICE, is_checkpoint
from trainbench.series.changes import differing_inputs

MAX_LISTED = 5
COMMAND, REVISION, RULESET = "benchmark.command.run", "benchmark.revision", "benchmark.ruleset"


def require_alike(a: Side, b: Side, ours: Result, theirs: Result) -> list[Finding]:
    """Refuse results of different work. Return warnings where that cannot be decided."""
    names = [{"benchmark": ours.benchmark}, {"benchmark": theirs.benchmark}]
    if ours.division and theirs.division:
        names[0]["division"], names[1]["division"] = ours.division, theirs.division
    require_comparable(names, "")
    logged = differences(ours.sizes | _data_fingerprint(a), theirs.sizes | _data_fingerprint(b))
    changes = [change for change in logged if change.ours and change.theirs] + _task_changes(a, b)
    edited = _edited_files(a, b)
    are_hashed = _has_hashed_revision(a) and _has_hashed_revision(b)
    if are_hashed and a.identity and REVISION in a.identity.task:
        edited += sorted(differing_inputs(ours.inputs, theirs.inputs))
    files = f" These differ: {', '.join(edited[:MAX_LISTED])}." if edited else ""
    if are_hashed and (a.outputs or b.outputs) and not edited:
        # Only the files that the command writes can have changed the hash.
        changes = [change for change in changes if change.key != REVISION]
    if not (changes or edited):
        return _check_variables(a, b) + _check_checkpoints(ours, theirs)
    if _is_wrapped(a) and _is_wrapped(b) and all(change.key == REVISION for change in changes):
        message = (
            f"B ran another command or other files than A.{files} So it is not known whether they "
            f"did the same work. Series that state the same {REVISION} count as alike."
        )
        return [warning("other_command", message)]
    named = "".join(
        f" {change.key} is {change.ours} and {change.theirs}." for change in changes[:MAX_LISTED]
    )
    raise BadInput(
        f"These results cannot be compared. They differ in model, data or target.{named}{files}"
    )


def _task_changes(a: Side, b: Side) -> list[Difference]:
    ours, theirs = a.identity, b.identity
    if not (ours and theirs and a.plan and b.plan):
        return []  # plain logs have no config to compare
    ignored = []
    if ours.task[RULESET] and theirs.task[RULESET]:
        if _is_wrapped(a) != _is_wrapped(b):
            return []
        # A benchmark may be the same in two rounds, and a wrapped command brings its own data.
        ignored = [RULESET, "benchmark.data" if _is_wrapped(a) else "benchmark.workload.attention"]
    elif a.plan.format != b.plan.format and ours.format_1_subject == theirs.format_1_subject:
        return []
    if a.plan.format != b.plan.format and _is_wrapped(a):  # format 1 did not hash commands
        ignored.append(REVISION)
    return [
        change
        for change in differences(ours.task, theirs.task)
        if not is_under(change.key, ignored)
    ]


def _edited_files(a: Side, b: Side) -> list[str]:
    """List the user's files, and the command, that differed when the runs were made."""
    ours, theirs = a.identity, b.identity
    if not (ours and theirs and REVISION in ours.task):
        return []
    planned = [(identity.files, identity.recipe.get(COMMAND)) for identity in (ours, theirs)]
    revision = ours.task[REVISION]
    if revision and revision == theirs.task.get(REVISION) and planned[0] != planned[1]:
        return []  # the user has stated the same revision for both
    # Attempts of format 1 recorded only a command's scripts, as part of the system's software.
    scripts = (name for name in a.facts if name.endswith((".py", ".sh", ".sub")))
    names = {*ours.files, *theirs.files, *scripts, COMMAND} - a.outputs - b.outputs
    is_complete = _both_record_inputs(a, b)
    changed = (change for change in differences(a.facts, b.facts) if change.key in names)
    return sorted(
        change.key for change in changed if is_complete or (change.ours and change.theirs)
    )


def _check_variables(a: Side, b: Side) -> list[Finding]:
    names = [change.key for change in differences(a.facts, b.facts) if change.key.startswith("$")]
    message = f"Your code reads {', '.join(names)} from the shell, which differs between A and B."
    return [warning("other_variables", message)] if names and _both_record_inputs(a, b) else []


def _check_checkpoints(ours: Result, theirs: Result) -> list[Finding]:
    """A stated revision covers edits, and not a checkpoint that one side starts from."""
    if not (ours.inputs and theirs.inputs):
        return []
    one_sided = ours.inputs.files.keys() ^ theirs.inputs.files.keys()
    names = sorted(filter(is_checkpoint, differing_inputs(ours.inputs, theirs.inputs) & one_sided))
    message = f"Only one side read {', '.join(names[:MAX_LISTED])}, and may have resumed. {ADVICE}"
    return [warning("carried_state", message)] if names else []


def _both_record_inputs(a: Side, b: Side) -> bool:
    """Only series of format 2 list all the files and variables that their code reads."""
    return all(side.plan and side.plan.format > 1 for side in (a, b))


def _is_wrapped(side: Side) -> bool:
    return bool(side.plan and side.plan.config.benchmark.kind == "command")


def _has_hashed_revision(side: Side) -> bool:
    return bool(side.plan and side.plan.config.benchmark.has_computed_revision)


def _data_fingerprint(side: Side) -> dict[str, str]:
    """Data that is read in place has no hash in the config, so use the plan's fingerprint."""
    supplied = side.plan.data.supplied if side.plan and side.plan.data else None
    return {"The fingerprint of the data": digest(supplied)[:16]} if supplied else {}
