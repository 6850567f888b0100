"""Pairs up the members of two results, and sums up their ratios and the gate's decisions."""

import math
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path

from pydantic import Field

from trainbench.compare.compared_result import Side
from trainbench.compare.gate import gated
from trainbench.compare.loading import members_of
from trainbench.compare.members import GROUP, INFERENCE, THROUGHPUT, TRAINING, Members
from trainbench.compare.pair import TIME_TO_TRAIN, Outcome, Pair, pair_of, pair_of_figures
from trainbench.compare.pooling import pooled
from trainbench.compare.same_work import unexplained
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, error, gravest, has_error, warning
from trainbench.core.models import Frozen, Stored
from trainbench.core.statistics import Estimate, geometric_mean
from trainbench.rules.result import Result
from trainbench.rules.system import gpu_model

MAX_NEAREST = 5
MAX_TOLERANCE = 0.5  # a larger number was probably meant as a percentage


class Neighbour(Frozen):
    """A published result whose hardware is close to A's."""

    name: str
    benchmark: str
    accelerator: str
    accelerators: int
    score_seconds: float


class Comparison(Stored):
    pairs: list[Pair]
    geometric_mean: Estimate | None = None  # of the pairs' ratios, if there are several
    tolerance: float | None = None
    outcome: Outcome | None = None  # the gate's worst decision, if a tolerance was given
    largest_slowdown: float | None = None  # the largest of all pairs, if the gate passes
    nearest: list[Neighbour] = Field(default_factory=list)  # if B is a published round
    baseline_runs: list[str] = Field(default_factory=list)  # the MLflow runs behind an A like @last
    findings: list[Finding] = Field(default_factory=list)

    @property
    def lacks_baseline(self) -> bool:
        return any(finding.code == "no_baseline" for finding in self.findings)

    @property
    def exit_code(self) -> int:
        """1 if B lacks a result that A has, if there is no baseline, or if a gate does not pass."""
        is_lacking = has_error(self.findings) or any(p.b_value is None for p in self.pairs)
        return int(is_lacking or self.lacks_baseline or self.outcome not in (None, "pass"))


def compare(
    a: str | Path,
    b: str | Path,
    *,
    tolerance: float | None = None,
    ruleset: str | None = None,
    changed: Sequence[str] = (),
) -> Comparison:
    """Compare B with the baseline A. `tolerance` is a fraction, such as 0.03.

    A may name earlier results in the tracking store, as `@last` does.
    `changed` has patterns of the files and variables under test, which do not keep B from passing.
    """
    if tolerance is not None and not 0 <= tolerance < MAX_TOLERANCE:
        raise BadInput(
            f"A tolerance of {tolerance:.0%} is no gate. It is a fraction below {MAX_TOLERANCE}, "
            "such as 0.03, or on the command line a percentage, such as 3%."
        )
    a_members, b_members = _both_sides(a, b, ruleset)
    if tolerance is not None:
        _require_fit_for_a_gate(a_members, b_members)
    if _repeated(b_members):
        found = _with_round(a_members.all_sides, b_members)
    else:
        found = _member_by_member(a_members, b_members, changed)
    findings = [*found.findings, *a_members.findings, *b_members.findings]
    found = found.replace(findings=findings, baseline_runs=a_members.run_ids)
    ratios = [pair.ratio for pair in found.pairs if pair.ratio and pair.has_meaningful_ratio]
    if len(ratios) == len(found.pairs) > 1:
        mean = geometric_mean(ratios)
        if any(pair.measure != TIME_TO_TRAIN for pair in found.pairs):
            mean = Estimate(value=mean.value)  # one job's figures are not independent of each other
        found = found.replace(geometric_mean=mean)
    return found if tolerance is None else _with_gate(found, tolerance)


def _both_sides(a: str | Path, b: str | Path, ruleset: str | None) -> tuple[Members, Members]:
    if isinstance(a, str) and a.startswith("@"):
        from trainbench.compare.baseline import baseline_of

        b_members = members_of(b, ruleset)
        return baseline_of(a, b, b_members), b_members
    a_members = members_of(a, ruleset)
    if repeated := _repeated(a_members):
        raise BadInput(f"{a} holds several results of {repeated}. Give one of them as A.")
    b_members = _members_of_b(b, ruleset, a_members)
    _require_comparable(a_members, b_members)
    if a_members.kind == THROUGHPUT:
        from trainbench.compare.bench import named_as_in

        b_members = named_as_in(a_members, b_members)
    return a_members, b_members


def _with_gate(found: Comparison, tolerance: float) -> Comparison:
    pairs = [gated(pair, tolerance) for pair in found.pairs]
    decisions = [pair.gate for pair in pairs if pair.gate]
    outcomes = {decision.outcome for decision in decisions}
    if has_error(found.findings):
        outcomes.add("regression")
    is_partial = any(finding.code == "not_measured" for finding in found.findings)
    if is_partial or found.lacks_baseline or not pairs:
        outcomes.add("inconclusive")
    ranking: tuple[Outcome, ...] = "regression", "inconclusive", "pass"
    outcome = min(outcomes, key=ranking.index)
    largest = max(d.largest_slowdown or 0 for d in decisions) if outcome == "pass" else None
    return found.replace(
        pairs=pairs, tolerance=tolerance, outcome=outcome, largest_slowdown=largest
    )


def _members_of_b(b: str | Path, ruleset: str | None, a_members: Members) -> Members:
    """Read B. If its logs fit several rulesets, assume A's."""
    results = (side.result for side in a_members.all_sides)
    a_ruleset = next((result.ruleset for result in results if isinstance(result, Result)), None)
    try:
        return members_of(b, ruleset)
    except BadInput as problem:
        if ruleset or not a_ruleset or a_ruleset not in str(problem):
            raise
        return members_of(b, a_ruleset)


def _repeated(members: Members) -> str | None:
    """Name a training benchmark of which there are several results, as in a published round."""
    counts = Counter({name: len(sides) for name, sides in members.sides.items()})
    if members.kind != TRAINING or max(counts.values(), default=0) < 2:
        return None
    return counts.most_common(1)[0][0]


def _require_comparable(a_members: Members, b_members: Members) -> None:
    if a_members.kind != b_members.kind:
        first, second = sorted([a_members.kind, b_members.kind], key=lambda kind: kind != TRAINING)
        notes = [f for f in (*a_members.findings, *b_members.findings) if f.code == "no_repeats"]
        raise BadInput(
            f"These results cannot be compared: one is of {first} and one of {second}."
            + "".join(f" {note.file}: {note.message}" for note in notes)
        )
    if not a_members.sides:
        raise BadInput(f"A has nothing to compare with. {gravest(a_members.findings)}")


def _require_fit_for_a_gate(a_members: Members, b_members: Members) -> None:
    if name := a_members.unfinished or b_members.unfinished:
        raise BadInput(f"{name} is unfinished. Carry it on with `trainbench resume`.")
    if repeated := _repeated(b_members):
        raise BadInput(f"B holds several results of {repeated}. For a gate, give one of them.")
    a, b = (
        {Path(side.name).resolve() for side in each.all_sides} for each in (a_members, b_members)
    )
    if a and a == b:
        raise BadInput("A and B are the same results, so the gate could only pass.")


def _member_by_member(a_members: Members, b_members: Members, changed: Sequence[str]) -> Comparison:
    """Pair the members of the same name, and report each member that only one side has."""
    pairs, findings = [], []
    for name, a in a_members.sides.items():
        if b := b_members.sides.get(name):
            pair_up = _pair_with_nights if a_members.is_from_store else _pair
            pairs.append(pair_up(name, a, b, a_members, b_members, changed))
        elif a_members.kind in (TRAINING, GROUP) or b_members.has_failed(name):
            # A benchmark that B could not finish must not count as one that is no slower.
            findings.append(error("missing", f"B has no result of {name}."))
        else:
            findings.append(warning("not_measured", f"B did not measure {name}."))
    if a_members.is_from_store and not a_members.sides:
        return Comparison(pairs=[])
    only_in_b = [name for name in b_members.sides if name not in a_members.sides]
    findings += [warning("missing", f"A has no result of {name}.") for name in only_in_b]
    if not pairs and only_in_b and not (a_members.failed or b_members.failed):
        if a_members.kind == TRAINING:
            pair_of(
                a_members.all_sides[0], b_members.all_sides[0]
            )  # raises, and names the difference
        raise BadInput(
            "These results have nothing in common. For example, A has "
            f"{next(iter(a_members.sides))} and B has {only_in_b[0]}."
        )
    return Comparison(pairs=pairs, findings=findings)


def _pair(
    name: str,
    a: list[Side],
    b: list[Side],
    a_members: Members,
    b_members: Members,
    changed: Sequence[str],
) -> Pair:
    if isinstance(a[0].result, Result) and isinstance(b[0].result, Result):
        return pair_of(a[0], b[0], changed).replace(benchmark=name)
    if not (a[0].figure and b[0].figure):
        raise BadInput(f"{name} cannot be compared: only one side of it is a training result.")
    if a_members.kind == INFERENCE:
        return pair_of_figures(a, b, refuse_unlike=True)
    pair = pair_of_figures(a, b, refuse_unlike=a_members.kind == THROUGHPUT)
    variables = [change.what for change in pair.changes if change.what.startswith("$")]
    doubts = unexplained(variables, changed) if a_members.kind == THROUGHPUT else ()
    return pair.replace(
        benchmark=name,
        findings=[*pair.findings, *doubts],
        a_failed_runs=max(a_members.repeats - len(a), 0) if a_members.has_failed(name) else 0,
        b_failed_runs=max(b_members.repeats - len(b), 0) if b_members.has_failed(name) else 0,
    )


def _pair_with_nights(
    name: str,
    nights: list[Side],
    b: list[Side],
    a_members: Members,
    b_members: Members,
    changed: Sequence[str],
) -> Pair:
    """Compare B with each earlier result, newest first, and pool the ratios."""
    pairs = [_pair(name, [night], b, a_members, b_members, changed) for night in nights]
    if len(pairs) == 1 or not all(pair.ratio for pair in pairs):
        return pairs[0]
    return pooled(pairs, _pair(name, b, b, b_members, b_members, changed))


def _with_round(a_sides: Sequence[Side], b_members: Members) -> Comparison:
    """Compare each of A's results with the published result on the most similar hardware."""
    published = (
        side for side in b_members.all_sides if side.source == "logs" and "gpu" in side.facts
    )
    scored = [side for side in published if _score(side)]
    if not scored:
        raise BadInput(f"B holds several results of {_repeated(b_members)}. Give one of them.")
    pairs, nearest, findings = [], list[Side](), []
    for side in a_sides:
        a_path = Path(side.name).resolve()
        others = [other for other in scored if Path(other.name).resolve() != a_path]
        alike = [other for other in others if _category(other) == _category(side)]
        ranked = nearest_first(side, alike or others)[:MAX_NEAREST]
        nearest += [other for other in ranked if other not in nearest]
        if alike:
            pairs.append(pair_of(side, ranked[0]))
        else:
            benchmark = _training(side).benchmark
            message = f"B has no result of {benchmark} in its division, so there is no ratio."
            findings.append(warning("missing", message))
    return Comparison(pairs=pairs, findings=findings, nearest=list(map(_neighbour, nearest)))


def _training(side: Side) -> Result:
    assert isinstance(side.result, Result)
    return side.result


def _score(side: Side) -> float | None:
    return None if side.result.verdict == "invalid" else _training(side).score_seconds


def _category(side: Side) -> tuple[str, str | None]:
    return _training(side).benchmark, _training(side).division


def _neighbour(side: Side) -> Neighbour:
    return Neighbour(
        name=side.name,
        benchmark=_training(side).benchmark,
        accelerator=side.facts["gpu"],
        accelerators=_accelerator_count(side),
        score_seconds=_score(side) or 0,
    )


def nearest_first(side: Side, others: Sequence[Side]) -> list[Side]:
    """Sort by similarity: of the accelerator's model, then of the count, then of its full name."""
    gpu = side.facts.get("gpu", "")

    def distance(other: Side) -> tuple[float, ...]:
        other_gpu = other.facts.get("gpu", "")
        return (
            round(1 - SequenceMatcher(None, gpu_model(gpu), gpu_model(other_gpu)).ratio(), 2),
            abs(math.log(_accelerator_count(other) / _accelerator_count(side))),
            1 - SequenceMatcher(None, gpu.lower(), other_gpu.lower()).ratio(),
        )

    return sorted(others, key=distance)


def _accelerator_count(side: Side) -> int:
    counts = (side.facts.get(name, "").strip() for name in ("nodes", "procs_per_node"))
    return math.prod(max(int(count), 1) if count.isdecimal() else 1 for count in counts)
