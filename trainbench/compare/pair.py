"""The ratios between two results of one benchmark."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from trainbench.compare.alike import require_alike
from trainbench.compare.sides import Side
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, error, gravest, warning
from trainbench.core.models import Frozen
from trainbench.core.statistics import Ratio, ratio_of
from trainbench.rules.log_checks import fingerprint
from trainbench.rules.result import Result, Run
from trainbench.rules.scoring import olympic_mean

Outcome = Literal["pass", "regression", "inconclusive"]
UNLIKE_KINDS = "These results cannot be compared: one is of training and one of inference."


class Change(Frozen):
    what: str
    a: str | None
    b: str | None


class Decision(Frozen):
    """What the gate says of one pair. Only a pass has the slow-downs, which are fractions."""

    outcome: Outcome
    reason: str
    largest_slowdown: float | None = None  # that the gated ratio's interval allows
    largest_score_slowdown: float | None = None  # the same, with luck in convergence


class Pair(Frozen):
    """Each ratio is B's time over A's, so above 1 B is the slower."""

    benchmark: str
    a: str
    b: str
    a_value: float
    b_value: float | None
    unit: str = "s"
    measure: str = "time to train"  # what the two values are
    ratio: Ratio | None = None  # of the scores: the product of the next two
    system: Ratio | None = None  # time per sample
    convergence: Ratio | None = None  # samples to the target
    # At one batch size, convergence differs by luck, so the gate looks at the time per sample.
    by_time_per_sample: bool = False
    a_failed_runs: int = 0
    b_failed_runs: int = 0
    changes: list[Change]
    findings: list[Finding]
    gate: Decision | None = None


def pair_of(a: Side, b: Side) -> Pair:
    """Of two training results."""
    if not (isinstance(a.result, Result) and isinstance(b.result, Result)):
        raise BadInput(UNLIKE_KINDS)
    return _of_training(a, b, a.result, b.result)


def changes_between(a: Side, b: Side) -> list[Change]:
    names = a.facts.keys() | b.facts.keys()
    if a.source != b.source:
        names = a.facts.keys() & b.facts.keys()
    found = (Change(what=name, a=a.facts.get(name), b=b.facts.get(name)) for name in sorted(names))
    return [change for change in found if (change.a or "") != (change.b or "")]


def _of_training(a: Side, b: Side, ours: Result, theirs: Result) -> Pair:
    doubts = require_alike(a, b, ours, theirs)
    if ours.verdict == "invalid" or not ours.score_seconds:
        raise BadInput(f"{a.name} has no score to compare with: {gravest(ours.findings)}")
    findings = [*doubts, *warnings_of([a, b]), *_differing_rules(ours, theirs)]
    if {fingerprint(run) for run in ours.runs} & {fingerprint(run) for run in theirs.runs} - {None}:
        findings.append(warning("same_runs", "A and B hold the same runs: one is a copy."))
    # Factors from two tables would make equal times look different.
    is_normalised = ours.rcp.table == theirs.rcp.table
    a_value, b_value = (
        result.score_seconds if is_normalised else result.raw_score_seconds
        for result in (ours, theirs)
    )
    assert a_value
    pair = Pair(
        benchmark=ours.benchmark,
        a=a.name,
        b=b.name,
        a_value=a_value,
        b_value=None,
        a_failed_runs=_failed_runs(ours),
        b_failed_runs=_failed_runs(theirs),
        changes=changes_between(a, b),
        findings=findings,
    )
    if theirs.verdict == "invalid":
        return pair.replace(findings=[*findings, *errors_of(b)])
    if not b_value:
        raise BadInput(f"{b.name} has no score yet: {gravest(theirs.findings)}")
    factor = theirs.rcp.factor / ours.rcp.factor if is_normalised else 1

    def both(of: Callable[[Run], float]) -> tuple[list[float], list[float]]:
        return _values(ours.runs, of), _values(theirs.runs, of)

    ratio = ratio_of(b_value / a_value, *both(lambda run: run.seconds or 0), factor)
    pair = pair.replace(b_value=b_value, ratio=ratio, system=ratio)
    timed = list(filter(_is_timed, [*ours.runs, *theirs.runs]))
    if not all((run.samples or 0) > 0 for run in timed):
        return pair
    system = ratio_of(_scored_pace(theirs) / _scored_pace(ours), *both(_pace))
    samples = both(lambda run: run.trained or run.samples or 0)
    return pair.replace(
        system=system,
        convergence=ratio_of(ratio.value / system.value, *samples, factor),
        by_time_per_sample=len({run.global_batch_size for run in timed}) == 1,
    )


def warnings_of(sides: Sequence[Side]) -> Iterator[Finding]:
    for side in sides:
        if side.result.verdict == "provisional":
            yield warning("provisional", "Its result is provisional.", side.name)
        yield from (_within(side, one) for one in side.result.findings if one.level == "warning")


def errors_of(side: Side) -> Iterator[Finding]:
    yield error("invalid", "Its result is invalid.", side.name)
    yield from (_within(side, one) for one in side.result.findings if one.level == "error")


def _within(side: Side, finding: Finding) -> Finding:
    return finding.replace(file="/".join(filter(None, [side.name, finding.file])))


def _differing_rules(ours: Result, theirs: Result) -> Iterator[Finding]:
    if ours.ruleset and theirs.ruleset and ours.ruleset != theirs.ruleset:
        yield warning("ruleset", f"A follows ruleset {ours.ruleset} and B {theirs.ruleset}.")
    if ours.rcp.table != theirs.rcp.table:
        a, b = (
            f"the RCP table {rcp.table[:12]} (factor {rcp.factor:.4f})" if rcp.table else "no table"
            for rcp in (ours.rcp, theirs.rcp)
        )
        message = f"A was checked against {a}, and B against {b}. No RCP factor is applied here."
        yield warning("rcp_tables", message)


def _failed_runs(result: Result) -> int:
    return sum(not (run.converged and _is_timed(run)) for run in result.runs)


def _is_timed(run: Run) -> bool:
    return (run.seconds or 0) > 0 and (run.counted or (run.converged and run.compliant))


def _values(runs: Sequence[Run], of: Callable[[Run], float]) -> list[float]:
    """A run that failed takes the place of the slowest, as it does in the score."""
    values = [of(run) for run in runs if _is_timed(run)]
    return values + [max(values)] * (len(runs) - len(values))


def _pace(run: Run) -> float:
    return (run.seconds or 0) / (run.trained or run.samples or 1)


def _scored_pace(result: Result) -> float:
    return olympic_mean(_values([run for run in result.runs if run.in_window], _pace))
