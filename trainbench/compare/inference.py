"""The ratio between inference results. Repeats of a measurement give it an interval."""

import math
from collections.abc import Sequence
from os.path import commonpath
from statistics import geometric_mean

from trainbench.compare.pair import UNLIKE_KINDS, Pair, changes_between, errors_of, warnings_of
from trainbench.compare.sides import Side
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, gravest, warning
from trainbench.core.statistics import CONFIDENCE, Ratio, ratio_of
from trainbench.inference.loadgen.slo import RESOLUTION
from trainbench.inference.result import InferenceResult, require_comparable


def pair_of_inference(a: Sequence[Side], b: Sequence[Side]) -> Pair:
    """Each side is one measurement, or several repeats of it."""
    ours, theirs = _repeats(a), _repeats(b)
    for side, result in zip(a, ours, strict=True):
        if not result.metric:
            raise BadInput(f"{side.name} has no figure to compare with: {gravest(result.findings)}")
    metric = ours[0].metric
    assert metric
    before, after = ([one.metric.value for one in side if one.metric] for side in (ours, theirs))
    findings = list(warnings_of([*a, *b]))
    measurements = [one.final.model_dump_json() for one in (*ours, *theirs) if one.final]
    if len(set(measurements)) < len(measurements):
        findings.append(warning("same_runs", "One of these results is a copy of another."))
    pair = Pair(
        benchmark=f"{ours[0].scenario}: {metric.name}",
        a=_name_of(a),
        b=_name_of(b),
        a_value=geometric_mean(before),
        b_value=None,
        unit=metric.unit,
        measure=metric.name,
        changes=changes_between(a[0], b[0]),
        findings=findings,
    )
    if invalid := [side for side, result in zip(b, theirs, strict=True) if not result.metric]:
        require_comparable([{"scenario": one.scenario} for one in (*ours, *theirs)], "")
        return pair.replace(findings=[*findings, *errors_of(invalid[0])])
    bases = [one.basis | {"unit": str(one.metric and one.metric.unit)} for one in (*ours, *theirs)]
    if all(models := [side.facts.get("system.model", "") for side in (*a, *b)]):
        bases = [basis | {"model": model} for basis, model in zip(bases, models, strict=True)]
    require_comparable(bases, "")
    under, over = (after, before) if metric.unit.endswith("/s") else (before, after)
    ratio = ratio_of(geometric_mean(over) / geometric_mean(under), under, over)
    if any(one.config.has_arrivals and not one.config.qps for one in (*ours, *theirs)):
        ratio = _with_search_error(ratio)
    if ratio.high is None:
        once = "A side was measured only once, so the ratio has no interval."
        findings.append(Finding(level="note", code="no_interval", message=once))
    return pair.replace(b_value=geometric_mean(after), ratio=ratio, system=ratio, findings=findings)


def _with_search_error(ratio: Ratio) -> Ratio:
    """Repeats of a search may all end on one rate, though the true one lies anywhere in a step."""
    if ratio.log_error is None:
        return ratio
    error = math.log(RESOLUTION) / math.sqrt(12)  # the deviation of a uniform distribution
    return ratio.replace(log_error=math.hypot(ratio.log_error, error, error)).at(CONFIDENCE)


def _repeats(sides: Sequence[Side]) -> list[InferenceResult]:
    results = [side.result for side in sides if isinstance(side.result, InferenceResult)]
    if len(results) < len(sides):
        raise BadInput(UNLIKE_KINDS)
    node_facts = {name for result in results for name in result.node}
    for side in sides[1:]:
        if changed := [c.what for c in changes_between(sides[0], side) if c.what not in node_facts]:
            raise BadInput(
                f"{sides[0].name} and {side.name} are not repeats of one benchmark: they differ in "
                f"{', '.join(changed)}. Give one of them."
            )
    return results


def _name_of(sides: Sequence[Side]) -> str:
    names = [side.name for side in sides]
    return names[0] if len(names) == 1 else commonpath(names) or "."
