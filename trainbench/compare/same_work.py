"""Decides whether two training results measured the same work, and so can be compared."""

from trainbench.compare.compared_result import Side
from trainbench.config.identity import Difference, differences, is_under
from trainbench.core.conditions import require_comparable
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, warning
from trainbench.core.models import digest
from trainbench.rules.result import Result
from trainbench.series.carried_state import ADVICE, is_checkpoint
from trainbench.series.changes import differing_inputs

MAX_LISTED = 5
MAX_EVALUATION_SHIFT = 1.25  # another batch size may move an evaluation by this factor
COMMAND, REVISION, RULESET = "benchmark.command.run", "benchmark.revision", "benchmark.ruleset"


def require_alike(a: Side, b: Side, a_result: Result, b_result: Result) -> list[Finding]:
    """Refuse results of different work. Return warnings where that cannot be decided."""
    names = [{"benchmark": a_result.benchmark}, {"benchmark": b_result.benchmark}]
    if a_result.division and b_result.division:
        names[0]["division"], names[1]["division"] = a_result.division, b_result.division
    require_comparable(names, "")
    logged = differences(
        a_result.sizes | _data_fingerprint(a), b_result.sizes | _data_fingerprint(b)
    )
    changes = [change for change in logged if change.ours and change.theirs] + _task_changes(a, b)
    edited = _edited_files(a, b)
    are_hashed = _has_hashed_revision(a) and _has_hashed_revision(b)
    if are_hashed and a.identity and REVISION in a.identity.task:
        edited += sorted(differing_inputs(a_result.inputs, b_result.inputs))
    files = f" These differ: {', '.join(edited[:MAX_LISTED])}." if edited else ""
    if are_hashed and (a.outputs or b.outputs) and not edited:
        # Only the files that the command writes can have changed the hash.
        changes = [change for change in changes if change.key != REVISION]
    if not (changes or edited):
        return [
            *_check_variables(a, b),
            *_check_checkpoints(a_result, b_result),
            *_check_first_evaluations(a, b),
        ]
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
    a_identity, b_identity = a.identity, b.identity
    if not (a_identity and b_identity and a.plan and b.plan):
        return []  # plain logs have no config to compare
    ignored = []
    if a_identity.task[RULESET] and b_identity.task[RULESET]:
        if _is_wrapped(a) != _is_wrapped(b):
            return []
        # A benchmark may be the same in two rounds, and a wrapped command brings its own data.
        ignored = [RULESET, "benchmark.data" if _is_wrapped(a) else "benchmark.workload.attention"]
    elif (
        a.plan.format != b.plan.format
        and a_identity.format_1_subject == b_identity.format_1_subject
    ):
        return []
    if a.plan.format != b.plan.format and _is_wrapped(a):  # format 1 did not hash commands
        ignored.append(REVISION)
    return [
        change
        for change in differences(a_identity.task, b_identity.task)
        if not is_under(change.key, ignored)
    ]


def _edited_files(a: Side, b: Side) -> list[str]:
    """List the user's files, and the command, that differed when the runs were made."""
    a_identity, b_identity = a.identity, b.identity
    if not (a_identity and b_identity and REVISION in a_identity.task):
        return []
    planned = [
        (identity.files, identity.recipe.get(COMMAND)) for identity in (a_identity, b_identity)
    ]
    revision = a_identity.task[REVISION]
    if revision and revision == b_identity.task.get(REVISION) and planned[0] != planned[1]:
        return []  # the user has stated the same revision for both
    # Attempts of format 1 recorded only a command's scripts, as part of the system's software.
    scripts = (name for name in a.facts if name.endswith((".py", ".sh", ".sub")))
    names = {*a_identity.files, *b_identity.files, *scripts, COMMAND} - a.outputs - b.outputs
    is_complete = _both_record_inputs(a, b)
    changed = (change for change in differences(a.facts, b.facts) if change.key in names)
    return sorted(
        change.key for change in changed if is_complete or (change.ours and change.theirs)
    )


def _check_variables(a: Side, b: Side) -> list[Finding]:
    names = [change.key for change in differences(a.facts, b.facts) if change.key.startswith("$")]
    message = f"Your code reads {', '.join(names)} from the shell, which differs between A and B."
    return [warning("other_variables", message)] if names and _both_record_inputs(a, b) else []


def _check_checkpoints(a_result: Result, b_result: Result) -> list[Finding]:
    """Warn of a checkpoint that only one side read, even if both state the same revision."""
    if not (a_result.inputs and b_result.inputs):
        return []
    one_sided = a_result.inputs.files.keys() ^ b_result.inputs.files.keys()
    names = sorted(
        filter(is_checkpoint, differing_inputs(a_result.inputs, b_result.inputs) & one_sided)
    )
    message = f"Only one side read {', '.join(names[:MAX_LISTED])}, and may have resumed. {ADVICE}"
    return [warning("carried_state", message)] if names else []


def _check_first_evaluations(a: Side, b: Side) -> list[Finding]:
    """Warn if a command skips the other side's first evaluation, as one that resumes does."""
    if not (_is_wrapped(a) and _is_wrapped(b) and a.first_evaluations and b.first_evaluations):
        return []
    early, late = sorted((a.first_evaluations, b.first_evaluations), key=min)
    if not 0 < MAX_EVALUATION_SHIFT * max(early) < min(late):
        return []
    message = (
        f"One side's runs first evaluate after {max(early):,.0f} samples, and the other's only "
        f"after {min(late):,.0f}. Either those resumed from a checkpoint, or they evaluate less "
        "often. Give each run its own checkpoint folder, and both sides the same evaluations."
    )
    return [warning("maybe_resumed", message)]


def _both_record_inputs(a: Side, b: Side) -> bool:
    """Whether both list every file and variable that they read, which format 1 does not."""
    return all(side.plan and side.plan.format > 1 for side in (a, b))


def _is_wrapped(side: Side) -> bool:
    return bool(side.plan and side.plan.config.benchmark.kind == "command")


def _has_hashed_revision(side: Side) -> bool:
    return bool(side.plan and side.plan.config.benchmark.has_computed_revision)


def _data_fingerprint(side: Side) -> dict[str, str]:
    """Data that is read in place has no hash in the config, so use the plan's fingerprint."""
    supplied = side.plan.data.supplied if side.plan and side.plan.data else None
    return {"The fingerprint of the data": digest(supplied)[:16]} if supplied else {}
