"""Decides whether two training results measured the same work, and so can be compared."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from trainbench.compare.compared_result import Side
from trainbench.compare.convergence import convergence_findings
from trainbench.config.file_kinds import is_script
from trainbench.config.identity import Difference, differences, is_under
from trainbench.config.revision import without_folders
from trainbench.config.variables import OF_THE_BATCH, may_change_the_work
from trainbench.core.conditions import require_comparable
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, warning
from trainbench.core.models import digest
from trainbench.rules.result import Result
from trainbench.series.carried_state import ADVICE, is_checkpoint
from trainbench.series.changes import differing_inputs
from trainbench.series.logged_settings import OF_THE_OPTIMISER
from trainbench.series.python_environments import FROM_SOURCE

MAX_LISTED = 5
COMMAND, REVISION, RULESET = "benchmark.command.run", "benchmark.revision", "benchmark.ruleset"
CONVERGENCE = "convergence"  # the word for --changed that allows the convergence to differ
INITIALISATION = "initialisation"  # the word for --changed that allows it to take longer
# B's shortest initialisation is suspect if it exceeds A's longest by all three of these.
INIT_GROWTH, INIT_GROWTH_S, INIT_GROWTH_OF_SCORE = 0.5, 0.5, 0.03


def require_alike(
    a: Side, b: Side, a_result: Result, b_result: Result, changed: Sequence[str] = ()
) -> list[Finding]:
    """Refuse results of different work. Return warnings where that cannot be decided.

    `changed` has patterns of the files and variables that the user says leave the work the same.
    """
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
        return list(_doubts(a, b, a_result, b_result, changed))
    if _is_wrapped(a) and _is_wrapped(b) and all(change.key == REVISION for change in changes):
        if are_hashed and edited and not _undeclared(edited, changed):
            return list(_doubts(a, b, a_result, b_result, changed))
        message = (
            f"B ran another command or other files than A.{files} So it is not known whether they "
            f"did the same work. If they did, name each with --changed, or state one {REVISION}."
        )
        return [warning("other_command", message)]
    named = "".join(
        f" {change.key} is {change.ours} and {change.theirs}." for change in changes[:MAX_LISTED]
    )
    raise BadInput(
        f"These results cannot be compared. They differ in model, data or target.{named}{files}"
    )


def why_unlike(a: Side, b: Side, changed: Sequence[str] = ()) -> str | None:
    """Why two series may have done different work, by the same tests that a gate applies."""
    assert isinstance(a.result, Result) and isinstance(b.result, Result)
    try:
        doubts = require_alike(a, b, a.result, b.result, changed)
    except BadInput as refusal:
        return str(refusal)
    return doubts[0].message if doubts else None


def unlisted_changes(a: Side, b: Side) -> list[Difference]:
    """The logged settings, files and variables that differ, beyond those that the config names."""
    a_result, b_result = a.result, b.result
    if not (isinstance(a_result, Result) and isinstance(b_result, Result)):
        return []
    ours, theirs = a_result.inputs, b_result.inputs
    if not (ours and theirs):
        return []
    files = ours.built | ours.files, theirs.built | theirs.files
    names = sorted(differing_inputs(ours, theirs))
    listed = {*a.facts, *b.facts, *_configured_variables(a), *_configured_variables(b)}
    return [
        *_logged_changes(a_result, b_result),
        *(Difference(name, files[0].get(name), files[1].get(name)) for name in names),
        *(
            change
            for change in _environment_changes(a_result, b_result)
            if change.key not in listed
        ),
    ]


def _doubts(
    a: Side, b: Side, a_result: Result, b_result: Result, changed: Sequence[str]
) -> Iterator[Finding]:
    """Evidence of different work in two results whose tasks have the same identity."""
    yield from _check_checkpoints(a_result, b_result)
    if not (a.plan and b.plan and a.plan.config.benchmark.user_files):
        return  # our own workloads take their work from the config alone
    is_official = a_result.ruleset and a_result.division == "closed"
    if is_official:  # the rules check its settings, and the RCPs its convergence
        return
    if _is_wrapped(a) and _is_wrapped(b) and CONVERGENCE not in changed:
        yield from convergence_findings(a.details, b.details, a_result, b_result)
    if INITIALISATION not in changed:
        yield from _check_untimed_work(a, b, a_result)
    yield from _check_logged_settings(a_result, b_result, changed)
    if not _both_record_inputs(a, b):
        return
    names = [
        *_differing_variables(a, b, a_result, b_result),
        *_differing_data(a, b, a_result, b_result),
        *_rebuilt_packages(a, b),
    ]
    yield from unexplained(names, changed)
    if names := _undeclared(sorted(_rewritten(a, a_result) | _rewritten(b, b_result)), changed):
        message = (
            f"Every run reads {', '.join(names[:MAX_LISTED])} and then rewrites it, so an edit "
            "between A and B cannot be seen. Have the command write to another file, or, if this "
            "one holds no settings, list it in benchmark.command.outputs."
        )
        yield warning("unexplained", message)


def unexplained(differing: Sequence[str], changed: Sequence[str]) -> Iterator[Finding]:
    """Warn of the files and variables that differ, unless the user has named them as `changed`."""
    if names := _undeclared(differing, changed):
        message = (
            f"A and B differ in {', '.join(names[:MAX_LISTED])}"
            f"{' and more' if len(names) > MAX_LISTED else ''}, which may have changed the work. "
            "If the work is the same, name each with `compare --changed NAME`."
        )
        yield warning("unexplained", message)


def _check_untimed_work(a: Side, b: Side, a_result: Result) -> Iterator[Finding]:
    """An edit that moves work to before run_start shortens the time, and nothing gets faster."""
    is_edited = a.identity and b.identity and a.identity.files != b.identity.files
    if not (is_edited and a.details.init_seconds and b.details.init_seconds):
        return
    before, after = max(a.details.init_seconds), min(b.details.init_seconds)
    of_score = INIT_GROWTH_OF_SCORE * (a_result.raw_score_seconds or 0)
    if after - before > max(INIT_GROWTH * before, INIT_GROWTH_S, of_score):
        yield warning(
            "untimed_work",
            f"Initialisation takes at least {after:,.1f} s in B, and at most {before:,.1f} s in A, "
            "so an edit may have moved work off the clock. If none of that time touches the data, "
            f"pass `--changed {INITIALISATION}` to `compare`.",
        )


def _logged_changes(a_result: Result, b_result: Result) -> list[Difference]:
    ours, theirs = a_result.inputs, b_result.inputs
    changes = differences(ours.logged, theirs.logged) if ours and theirs else []
    return [change for change in changes if None not in (change.ours, change.theirs)]


def _check_logged_settings(
    a_result: Result, b_result: Result, changed: Sequence[str]
) -> Iterator[Finding]:
    batches = {run.global_batch_size for run in (*a_result.runs, *b_result.runs)}
    patterns = [pattern.lower() for pattern in changed]  # so that $LR also names a logged lr
    changes = [
        str(change)
        for change in _logged_changes(a_result, b_result)
        if _undeclared([change.key.lower()], patterns)
        and not (len(batches) > 1 and OF_THE_OPTIMISER.search(change.key))
    ]
    if changes:
        message = (
            f"A and B log other settings: {'; '.join(changes[:MAX_LISTED])}. If the work is the "
            "same, name each with `compare --changed NAME`."
        )
        yield warning("unexplained", message)


def _rebuilt_packages(a: Side, b: Side) -> list[str]:
    """A package that was installed from source is the user's code, unless a revision is stated."""
    if not (_has_hashed_revision(a) and _has_hashed_revision(b)):
        return []
    changes = differences(a.facts, b.facts)
    return [key for key, *versions in changes if all(FROM_SOURCE in (v or "") for v in versions)]


def _undeclared(names: Sequence[str], changed: Sequence[str]) -> list[str]:
    patterns = [pattern.removeprefix("$") for pattern in changed]
    return [
        name
        for name in names
        if not any(fnmatchcase(name.removeprefix("$"), pattern) for pattern in patterns)
    ]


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


def _differing_variables(a: Side, b: Side, a_result: Result, b_result: Result) -> list[str]:
    """The variables that may change the work, whether they came from the config or the shell."""
    shell = [{key: text for key, text in side.facts.items() if key[0] == "$"} for side in (a, b)]
    names = {change.key for change in differences(*shell)}
    configured = differences(_configured_variables(a), _configured_variables(b))
    names |= {change.key for change in configured}
    # A variable that has only moved between the shell and the config still has the same hash.
    ours, theirs = (_environment(result) or {} for result in (a_result, b_result))
    names -= {name for name, _ in ours.items() & theirs.items()}
    if any(result.inputs and result.inputs.reads_any_variable for result in (a_result, b_result)):
        names |= {change.key for change in _environment_changes(a_result, b_result)}
    logs_batch = all(run.global_batch_size for run in (*a_result.runs, *b_result.runs))
    return sorted(
        name
        for name in names
        if may_change_the_work(name[1:]) and not (logs_batch and OF_THE_BATCH.fullmatch(name[1:]))
    )


def _configured_variables(side: Side) -> dict[str, str | None]:
    env = side.plan.config.launcher.env | side.plan.config.benchmark.env if side.plan else {}
    return {f"${name}": value for name, value in env.items()}


def _environment(result: Result) -> dict[str, str] | None:
    return result.inputs.environment if result.inputs else None


def _environment_changes(a_result: Result, b_result: Result) -> list[Difference]:
    ours, theirs = _environment(a_result), _environment(b_result)
    return [] if ours is None or theirs is None else differences(ours, theirs)


def _differing_data(a: Side, b: Side, a_result: Result, b_result: Result) -> list[str]:
    """The command line, settings and data that differ. A user's own revision covers only code."""
    assert a.identity and b.identity
    if _has_hashed_revision(a) and _has_hashed_revision(b):
        return []
    ours, theirs = (
        {COMMAND: without_folders(identity.recipe.get(COMMAND, ()))} | identity.files
        for identity in (a.identity, b.identity)
    )
    # A file that has only moved has the same content under another name.
    named = {
        key
        for key, here, there in differences(ours, theirs)
        if (here and there) or not (here in theirs.values() or there in ours.values())
    }
    names = (named - a.outputs - b.outputs) | differing_inputs(a_result.inputs, b_result.inputs)
    return sorted(name for name in names if not is_script(Path(name)))


def _rewritten(side: Side, result: Result) -> set[str]:
    """The settings files that runs rewrite, so that their content at the start is not known."""
    assert side.identity
    unchanged = side.identity.files.keys() - side.outputs
    return set(result.inputs.rewritten) - unchanged if result.inputs else set()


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
