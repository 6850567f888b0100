"""Computes the ratio between two results of the same work, with its confidence interval."""

import math
from collections.abc import Callable, Iterator, Sequence
from os.path import commonpath
from statistics import fmean, geometric_mean
from typing import TYPE_CHECKING, Literal

from trainbench.compare.compared_result import Figure, Side, named_once
from trainbench.compare.same_work import require_alike, unlisted_changes
from trainbench.core.conditions import differences, require_comparable
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, disturbances, error, gravest, note, warning
from trainbench.core.models import Frozen
from trainbench.core.statistics import CONFIDENCE, Ratio, ratio_of
from trainbench.rules.log_checks import fingerprint
from trainbench.rules.result import Result, Run
from trainbench.rules.scoring import olympic_mean

if TYPE_CHECKING:
    from trainbench.inference.result import InferenceResult

Outcome = Literal["pass", "regression", "inconclusive"]
TIME_TO_TRAIN = "time to train"
# With one of these warnings a ratio shows neither a pass nor a regression.
UNDECIDABLE = ("unlike_work", "unknown_direction", "no_ratio", "no_interval")
MEASURED_ONCE = (
    "One measurement has no interval, so it cannot rule out a slow-down. Repeat the benchmark on "
    "each side (out=before/1, out=before/2, ...), and compare the parent folders."
)


class Change(Frozen):
    what: str
    a: str | None
    b: str | None


class Decision(Frozen):
    """The gate's decision on one pair. The slow-downs are fractions, and only given for a pass."""

    outcome: Outcome
    reason: str
    largest_slowdown: float | None = None  # the upper bound of the gated ratio, minus 1
    largest_score_slowdown: float | None = None  # the same for the time to train


class Pair(Frozen):
    """Two results side by side. In every ratio, a value above 1 means that B is worse."""

    benchmark: str
    a: str
    b: str
    a_value: float
    b_value: float | None
    unit: str = "s"
    measure: str = TIME_TO_TRAIN  # what the two values are
    ratio: Ratio | None = None  # of the values; for training, the product of the next two
    system: Ratio | None = None  # of the times per sample, which is the system's speed
    convergence: Ratio | None = None  # of the samples needed to reach the target
    # At one batch size, convergence differs by luck, so the gate looks at the time per sample.
    by_time_per_sample: bool = False
    over_latest: Ratio | None = None  # for a pooled A, the gated ratio to its latest result alone
    a_failed_runs: int = 0
    b_failed_runs: int = 0
    b_was_disturbed: bool = False
    answer_shortfall: float = 0  # in inference, the fraction by which B's answers are shorter
    changes: list[Change]
    findings: list[Finding]
    gate: Decision | None = None

    @property
    def has_meaningful_ratio(self) -> bool:
        """Whether a ratio above 1 says that B did the same work, and did it worse."""
        return not self.undecidable or self.undecidable.code == "no_interval"

    @property
    def undecidable(self) -> Finding | None:
        """The most basic reason, if any, why the gate can say nothing about this pair."""
        warnings = {found.code: found for found in self.findings if found.level == "warning"}
        return next((warnings[code] for code in UNDECIDABLE if code in warnings), None)


def pair_of(a: Side, b: Side, changed: Sequence[str] = ()) -> Pair:
    """Compare two training results by their time to train. `changed` is what is under test."""
    a_result, b_result = a.result, b.result
    assert isinstance(a_result, Result) and isinstance(b_result, Result)
    unknowns = require_alike(a, b, a_result, b_result, changed)
    if a_result.verdict == "invalid" or not a_result.score_seconds:
        raise BadInput(f"{a.name} has no score to compare with: {gravest(a_result.findings)}")
    findings = [*unknowns, *_warnings_of([a, b]), *_differing_rules(a_result, b_result)]
    if set(filter(None, map(fingerprint, a_result.runs))) & set(map(fingerprint, b_result.runs)):
        findings.append(warning("same_runs", "A and B hold the same runs: one is a copy."))
    # One failure may be the cluster's. A retry takes it out of the score, but not out of real use.
    if (failures := b.details.failed_attempts) > 2 * a.details.failed_attempts + 1:
        message = (
            f"{failures} of B's attempts failed and were retried, against "
            f"{a.details.failed_attempts} of A's. If the cluster was at fault, repeat B."
        )
        findings.append(warning("more_failures", message))
    # RCP factors from two different tables would make equal times look different.
    is_normalised = a_result.rcp.table == b_result.rcp.table
    a_value, b_value = (
        result.score_seconds if is_normalised else result.raw_score_seconds
        for result in (a_result, b_result)
    )
    assert a_value
    pair = Pair(
        benchmark=a_result.benchmark,
        a=a.name,
        b=b.name,
        a_value=a_value,
        b_value=None,
        a_failed_runs=_failed_runs(a_result),
        b_failed_runs=_failed_runs(b_result),
        b_was_disturbed=bool(disturbances(b_result.findings)),
        changes=[
            *changes_between(a, b),
            *(Change(what=key, a=ours, b=theirs) for key, ours, theirs in unlisted_changes(a, b)),
        ],
        findings=findings,
    )
    if b_result.verdict == "invalid":
        return pair.replace(findings=[*findings, *_errors_of(b)])
    if not b_value:
        raise BadInput(f"{b.name} has no score yet: {gravest(b_result.findings)}")
    factor = b_result.rcp.factor / a_result.rcp.factor if is_normalised else 1

    def values_of_both(of: Callable[[Run], float]) -> tuple[list[float], list[float]]:
        return _values(a_result.runs, of), _values(b_result.runs, of)

    ratio = ratio_of(b_value / a_value, *values_of_both(lambda run: run.seconds or 0), factor)
    pair = pair.replace(b_value=b_value, ratio=ratio, system=ratio)
    timed = list(filter(_is_timed, [*a_result.runs, *b_result.runs]))
    if not all((run.samples or 0) > 0 for run in timed):
        return pair
    per_sample = ratio_of(
        _scored_time_per_sample(b_result) / _scored_time_per_sample(a_result),
        *values_of_both(_time_per_sample),
    )
    # `trained` is set if a run went on after it met the target at `samples`.
    samples = values_of_both(lambda run: run.trained or run.samples or 0)
    return pair.replace(
        system=per_sample,
        convergence=ratio_of(ratio.value / per_sample.value, *samples, factor),
        by_time_per_sample=len({run.global_batch_size for run in timed}) == 1,
    )


def pair_of_figures(a: Sequence[Side], b: Sequence[Side], *, refuse_unlike: bool = False) -> Pair:
    """Compare numbers other than a time to train, each measured once or in several repeats.

    Figures of different work are refused with `refuse_unlike`, and otherwise get a warning.
    """
    a_figures, b_figures = ([side.figure for side in sides if side.figure] for sides in (a, b))
    for side, figure in zip(a, a_figures, strict=True):
        if figure.value is None:
            raise BadInput(f"{side.name} has no figure to compare with: {gravest(figure.findings)}")
    findings = list(_warnings_of([*a, *b]))
    run_ids = [figure.run_id for figure in (*a_figures, *b_figures) if figure.run_id]
    if len(set(run_ids)) < len(run_ids):
        findings.append(warning("same_runs", "One of these results is a copy of another."))
    pair = Pair(
        benchmark=a_figures[0].title,
        a=_common_name(a),
        b=_common_name(b),
        a_value=_mean(a_figures),
        b_value=None,
        unit=a_figures[0].unit,
        measure=a_figures[0].measure,
        b_was_disturbed=any(disturbances(figure.findings) for figure in b_figures),
        changes=changes_between(a[0], b[0]),
        findings=findings,
    )
    for side, figure in zip(b, b_figures, strict=True):
        if figure.value is None:
            require_comparable(
                [{key: a_figures[0].work[key] for key in figure.work}, figure.work], ""
            )
            return pair.replace(findings=[*findings, *_errors_of(side)])
    findings += _check_work([*a_figures, *b_figures], refuse_unlike)
    if (a_results := _inference_results(a_figures)) and (
        b_results := _inference_results(b_figures)
    ):
        from trainbench.compare.inference import changed_answers, doubts

        findings += doubts(a_results, b_results)
        findings += changed_answers(a_figures[0], b_figures[0])
    pair = pair.replace(answer_shortfall=_answer_shortfall(a_figures, b_figures))
    if all((figure.value or 0) > 0 for figure in (*a_figures, *b_figures)):
        ratio = _ratio_of_figures(a_figures, b_figures)
        findings += _interval_findings(ratio, a_figures, b_figures)
        pair = pair.replace(ratio=ratio, system=ratio)
    else:
        findings.append(warning("no_ratio", "A value is zero or negative, so there is no ratio."))
    return pair.replace(b_value=_mean(b_figures), findings=findings)


def changes_between(a: Side, b: Side) -> list[Change]:
    names = a.facts.keys() | b.facts.keys()
    if a.source != b.source:
        names = a.facts.keys() & b.facts.keys()
    changed = [name for name in sorted(names) if a.facts.get(name, "") != b.facts.get(name, "")]
    return [
        Change(what=name, a=a.facts.get(name), b=b.facts.get(name)) for name in named_once(changed)
    ]


def _answer_shortfall(a_figures: Sequence[Figure], b_figures: Sequence[Figure]) -> float:
    """The fraction by which B's answers are shorter than A's."""
    a, b = (
        [figure.answer_length for figure in side if figure.answer_length]
        for side in (a_figures, b_figures)
    )
    return max(1 - fmean(b) / fmean(a), 0) if a and b else 0


def _check_work(figures: Sequence[Figure], refuse_unlike: bool) -> Iterator[Finding]:
    work = [{**figure.work, "unit": figure.unit} for figure in figures]
    if all(figure.model for figure in figures):
        work = [own | {"model": str(f.model)} for own, f in zip(work, figures, strict=True)]
    if refuse_unlike:
        require_comparable(work, "")
    elif found := differences(work):
        named = "; ".join(f"{key} ({' / '.join(values)})" for key, values in found.items())
        yield warning("unlike_work", f"A and B did not do the same work. They differ in {named}.")
    if not (results := _inference_results(figures)):
        return
    from trainbench.inference.result import unequal_lengths

    if problem := unequal_lengths(results):
        if refuse_unlike:
            raise BadInput(f"These results cannot be compared: {problem}")
        yield warning("unlike_work", f"A and B cannot be compared: {problem}")


def _inference_results(figures: Sequence[Figure]) -> list["InferenceResult"]:
    return [figure.inference for figure in figures if figure.inference]


def _ratio_of_figures(a_figures: Sequence[Figure], b_figures: Sequence[Figure]) -> Ratio:
    denominator, numerator = (
        (b_figures, a_figures) if a_figures[0].unit.endswith("/s") else (a_figures, b_figures)
    )
    ratio = ratio_of(
        _mean(numerator) / _mean(denominator), _measurements(denominator), _measurements(numerator)
    )
    search_step = max(figure.search_step for figure in (*a_figures, *b_figures))
    if ratio.log_error is None or search_step == 1:
        return ratio
    # Repeats of a search may all end on the same value, though the true one is anywhere in a step.
    step_error = math.log(search_step) / math.sqrt(12)  # the deviation of a uniform distribution
    log_error = math.hypot(ratio.log_error, step_error, step_error)
    return ratio.replace(log_error=log_error).at(CONFIDENCE)


def _interval_findings(
    ratio: Ratio, a_figures: Sequence[Figure], b_figures: Sequence[Figure]
) -> Iterator[Finding]:
    if ratio.high is None and a_figures[0].needs_no_repeats:
        message = "A side was measured only once, so the ratio has no interval."
        yield note("no_interval", message)
    elif ratio.high is None:
        yield warning("no_interval", MEASURED_ONCE)
    elif min(len(a_figures), len(b_figures)) == 1:
        message = "The interval covers the variation within one job, and not that between jobs."
        yield note("within_job", message)


def _measurements(repeats: Sequence[Figure]) -> Sequence[float]:
    return (
        repeats[0].measurements if len(repeats) == 1 else [figure.value or 0 for figure in repeats]
    )


def _mean(repeats: Sequence[Figure]) -> float:
    values = [figure.value or 0 for figure in repeats]
    return geometric_mean(values) if len(values) > 1 and min(values) > 0 else fmean(values)


def _common_name(sides: Sequence[Side]) -> str:
    names = [side.name for side in sides]
    return names[0] if len(names) == 1 else commonpath(names) or "."


def _warnings_of(sides: Sequence[Side]) -> Iterator[Finding]:
    for side in sides:
        if side.result.verdict == "provisional":
            yield warning("provisional", "Its result is provisional.", side.name)
        yield from (
            _located(side, found) for found in side.result.findings if found.level == "warning"
        )


def _errors_of(side: Side) -> Iterator[Finding]:
    yield error("invalid", "Its result is invalid.", side.name)
    yield from (_located(side, found) for found in side.result.findings if found.level == "error")


def _located(side: Side, finding: Finding) -> Finding:
    return finding.replace(file="/".join(filter(None, [side.name, finding.file])))


def _differing_rules(a_result: Result, b_result: Result) -> Iterator[Finding]:
    if a_result.ruleset and b_result.ruleset and a_result.ruleset != b_result.ruleset:
        yield warning("ruleset", f"A follows ruleset {a_result.ruleset} and B {b_result.ruleset}.")
    if a_result.rcp.table != b_result.rcp.table:
        a, b = (
            f"the RCP table {rcp.table[:12]} (factor {rcp.factor:.4f})" if rcp.table else "no table"
            for rcp in (a_result.rcp, b_result.rcp)
        )
        message = f"A was checked against {a}, and B against {b}. No RCP factor is applied here."
        yield warning("rcp_tables", message)


def _failed_runs(result: Result) -> int:
    return sum(not (run.converged and _is_timed(run)) for run in result.runs)


def _is_timed(run: Run) -> bool:
    return (run.seconds or 0) > 0 and (run.counted or (run.converged and run.compliant))


def _values(runs: Sequence[Run], of: Callable[[Run], float]) -> list[float]:
    """Collect a value of each run. As in the score, a failed run counts like the slowest."""
    values = [of(run) for run in runs if _is_timed(run)]
    return values + [max(values)] * (len(runs) - len(values))


def _time_per_sample(run: Run) -> float:
    return (run.seconds or 0) / (run.trained or run.samples or 1)


def time_per_sample_of(result: Result) -> float | None:
    """The scored time per sample, if the result has a score and its runs log their samples."""
    timed = list(filter(_is_timed, result.runs))
    if result.raw_score_seconds and timed and all((run.samples or 0) > 0 for run in timed):
        return _scored_time_per_sample(result)
    return None


def _scored_time_per_sample(result: Result) -> float:
    return olympic_mean(_values([run for run in result.runs if run.in_window], _time_per_sample))
