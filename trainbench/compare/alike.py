"""Whether two training results measured the same thing, so that their ratio means something."""

from trainbench.compare.sides import Side
from trainbench.config.benchmark import Wrapped
from trainbench.config.identity import Difference, differences, is_under
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, warning
from trainbench.core.models import digest
from trainbench.inference.result import require_comparable
from trainbench.rules.result import Result
from trainbench.series.inputs import differing_inputs

SHOWN = 5
COMMAND, REVISION, RULESET = "benchmark.command.run", "benchmark.revision", "benchmark.ruleset"


def require_alike(a: Side, b: Side, ours: Result, theirs: Result) -> list[Finding]:
    """Refuses unlike results. The findings say where it is not known whether they are alike."""
    names = [{"benchmark": ours.benchmark}, {"benchmark": theirs.benchmark}]
    if ours.division and theirs.division:
        names[0]["division"], names[1]["division"] = ours.division, theirs.division
    require_comparable(names, "")
    logged = differences(ours.sizes | _data(a), theirs.sizes | _data(b))
    changes = [one for one in logged if one.ours and one.theirs] + _task_changes(a, b)
    edited = _edited(a, b)
    if a.identity and REVISION in a.identity.task and _is_hashed(a) and _is_hashed(b):
        edited += sorted(differing_inputs(ours.inputs, theirs.inputs))
    files = f" These differ: {', '.join(edited[:SHOWN])}." if edited else ""
    if (a.outputs or b.outputs) and not edited and _is_hashed(a) and _is_hashed(b):
        # Only the files that the command writes can have changed the hash.
        changes = [one for one in changes if one.key != REVISION]
    if not (changes or edited):
        return _other_variables(a, b)
    if _wraps(a) and _wraps(b) and all(one.key == REVISION for one in changes):
        message = (
            f"B ran another command or other files than A.{files} So it is not known whether they "
            f"did the same work. Series that state the same {REVISION} count as alike."
        )
        return [warning("other_command", message)]
    named = "".join(f" {one.key} is {one.ours} and {one.theirs}." for one in changes[:SHOWN])
    raise BadInput(
        f"These results cannot be compared. They differ in model, data or target.{named}{files}"
    )


def _task_changes(a: Side, b: Side) -> list[Difference]:
    ours, theirs = a.identity, b.identity
    if not (ours and theirs and a.plan and b.plan):
        return []  # of plain logs, only what they state is known
    ignored = []
    if ours.task[RULESET] and theirs.task[RULESET]:
        if _wraps(a) != _wraps(b):
            return []
        # Two rounds may share a benchmark, and a submitter's command finds its own data.
        ignored = (
            [RULESET, "benchmark.data"] if _wraps(a) else [RULESET, "benchmark.workload.attention"]
        )
    elif a.plan.format != b.plan.format and ours.format_1_subject == theirs.format_1_subject:
        return []
    if a.plan.format != b.plan.format and _wraps(a):  # format 1 has no revision of a command
        ignored.append(REVISION)
    return [one for one in differences(ours.task, theirs.task) if not is_under(one.key, ignored)]


def _edited(a: Side, b: Side) -> list[str]:
    """The user's files that differed when the runs were made, and the command if it did."""
    ours, theirs = a.identity, b.identity
    if not (ours and theirs and REVISION in ours.task):
        return []
    planned = [(one.files, one.recipe.get(COMMAND)) for one in (ours, theirs)]
    if ours.task[REVISION] == theirs.task.get(REVISION) is not None and planned[0] != planned[1]:
        return []  # the user has stated one revision for both
    # Attempts of format 1 recorded only a command's scripts, and those among the software.
    scripts = (name for name in a.facts if name.endswith((".py", ".sh", ".sub")))
    names = {*ours.files, *theirs.files, *scripts, COMMAND} - a.outputs - b.outputs
    is_complete = _both_record_inputs(a, b)
    changed = (one for one in differences(a.facts, b.facts) if one.key in names)
    return sorted(one.key for one in changed if is_complete or (one.ours and one.theirs))


def _other_variables(a: Side, b: Side) -> list[Finding]:
    names = [one.key for one in differences(a.facts, b.facts) if one.key.startswith("$")]
    message = f"Your code reads {', '.join(names)} from the shell, which differs between A and B."
    return [warning("other_variables", message)] if names and _both_record_inputs(a, b) else []


def _both_record_inputs(a: Side, b: Side) -> bool:
    """Only series of format 2 list all the files and variables that their code reads."""
    return all(side.plan and side.plan.format > 1 for side in (a, b))


def _wraps(side: Side) -> bool:
    return bool(side.plan and isinstance(side.plan.config.benchmark, Wrapped))


def _is_hashed(side: Side) -> bool:
    return bool(side.plan and side.plan.config.benchmark.has_computed_revision)


def _data(side: Side) -> dict[str, str]:
    """Files that are read in place have no hash in the config, so the plan's fingerprint counts."""
    supplied = side.plan and side.plan.data and side.plan.data.supplied
    return {"The fingerprint of the data": digest(supplied)[:16]} if supplied else {}
