"""Two results, two suites, or a result and a published round."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from pathlib import Path

from pydantic import Field

from trainbench.compare.gate import gated
from trainbench.compare.inference import pair_of_inference
from trainbench.compare.pair import Outcome, Pair, pair_of
from trainbench.compare.sides import Side, sides_of
from trainbench.contents import contents_of, holds_training_runs
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, error, has_error, warning
from trainbench.core.models import Frozen, Stored
from trainbench.core.statistics import Estimate, geometric_mean
from trainbench.rules.result import Result
from trainbench.rules.system import gpu_model

NEAREST = 5
MOST_TOLERANCE = 0.5  # from here on, per cent were probably meant


class Neighbour(Frozen):
    name: str
    benchmark: str
    accelerator: str
    accelerators: int
    score_seconds: float


class Comparison(Stored):
    pairs: list[Pair]
    geometric_mean: Estimate | None = None  # of a suite's ratios
    tolerance: float | None = None
    outcome: Outcome | None = None  # with a tolerance: the worst of the pairs'
    largest_slowdown: float | None = None  # with a pass: the largest of the pairs'
    nearest: list[Neighbour] = Field(default_factory=list)  # where B is a round
    findings: list[Finding] = Field(default_factory=list)

    @property
    def exit_code(self) -> int:
        """A gate is open only on a pass. Without one, only a result that B lacks is a failure."""
        is_lacking = has_error(self.findings) or any(not pair.ratio for pair in self.pairs)
        return int(is_lacking or self.outcome not in (None, "pass"))


def compare(
    a: str | Path, b: str | Path, *, tolerance: float | None = None, ruleset: str | None = None
) -> Comparison:
    """B against the baseline A. `tolerance` is a fraction, such as 0.03."""
    if tolerance is not None and not 0 <= tolerance < MOST_TOLERANCE:
        raise BadInput(
            f"A tolerance of {tolerance:.0%} is no gate. It is a fraction below {MOST_TOLERANCE}, "
            "such as 0.03, or on the command line a percentage, such as 3%."
        )
    ours = _sides(a, ruleset)
    if repeated := _repeated(ours):
        raise BadInput(f"{a} holds several results of {repeated}. Give one of them as A.")
    theirs = _of_b(b, ruleset, ours)
    if tolerance is not None:
        _require_fit_for_a_gate(ours, theirs)
    if not all(isinstance(side.result, Result) for side in (*ours, *theirs)):
        found = Comparison(pairs=[pair_of_inference(ours, theirs)])
    else:
        found = _with_round(ours, theirs) if _repeated(theirs) else _with_suite(ours, theirs)
        found = found.replace(findings=[*found.findings, *_left_out(a), *_left_out(b)])
    if len(found.pairs) > 1 and all(pair.ratio for pair in found.pairs):
        found = found.replace(
            geometric_mean=geometric_mean([p.ratio for p in found.pairs if p.ratio])
        )
    return found if tolerance is None else _with_gate(found, tolerance)


def _with_gate(found: Comparison, tolerance: float) -> Comparison:
    pairs = [gated(pair, tolerance) for pair in found.pairs]
    decisions = [pair.gate for pair in pairs if pair.gate]
    outcomes = {decision.outcome for decision in decisions}
    if has_error(found.findings):
        outcomes.add("regression")
    ranking: tuple[Outcome, ...] = "regression", "inconclusive", "pass"
    outcome = min(outcomes, key=ranking.index)
    largest = max(one.largest_slowdown or 0 for one in decisions) if outcome == "pass" else None
    return found.replace(
        pairs=pairs, tolerance=tolerance, outcome=outcome, largest_slowdown=largest
    )


def _sides(given: str | Path, ruleset: str | None) -> list[Side]:
    """A folder that holds only inference results gives them all, as repeats."""
    path = Path(given)
    repeats = contents_of(path).inference
    if repeats and path not in repeats and not holds_training_runs(path):
        return [side for folder in repeats for side in sides_of(folder, ruleset)]
    return sides_of(given, ruleset)


def _left_out(given: str | Path) -> Iterator[Finding]:
    contents = contents_of(Path(given))
    for folder in (*contents.studies, *contents.inference):
        yield warning("left_out", "Left out: only time to train is compared here.", str(folder))


def _require_fit_for_a_gate(ours: Sequence[Side], theirs: Sequence[Side]) -> None:
    if name := next((side.name for side in (*ours, *theirs) if side.is_unfinished), None):
        raise BadInput(f"{name} is unfinished. Carry it on with `trainbench resume`.")
    if repeated := _repeated(theirs):
        raise BadInput(f"B holds several results of {repeated}. For a gate, give one of them.")
    if {Path(side.name).resolve() for side in ours} == {Path(s.name).resolve() for s in theirs}:
        raise BadInput("A and B are the same results, so the gate could only pass.")


def _of_b(b: str | Path, ruleset: str | None, ours: Sequence[Side]) -> list[Side]:
    """Logs that fit several rulesets are taken to follow A's."""
    own = ours[0].result.ruleset if isinstance(ours[0].result, Result) else None
    try:
        return _sides(b, ruleset)
    except BadInput as problem:
        if ruleset or not own or own not in str(problem):
            raise
        return sides_of(b, own)


def _repeated(sides: Sequence[Side]) -> str | None:
    """A training benchmark of which there are several results."""
    counts = Counter(side.benchmark for side in sides if isinstance(side.result, Result))
    return next((name for name, count in counts.most_common(1) if count > 1), None)


def _with_suite(ours: Sequence[Side], theirs: Sequence[Side]) -> Comparison:
    by_name = {side.benchmark: side for side in theirs}
    pairs = [
        pair_of(side, by_name.pop(side.benchmark)) for side in ours if side.benchmark in by_name
    ]
    if not pairs:
        pair_of(ours[0], theirs[0])  # which names the difference
    paired = {pair.a for pair in pairs}
    # A benchmark that B could not finish must not pass for one that is no slower.
    findings = [
        error("missing", f"B has no result of {s.benchmark}.") for s in ours if s.name not in paired
    ]
    findings += [warning("missing", f"A has no result of {name}.") for name in by_name]
    return Comparison(pairs=pairs, findings=findings)


def _with_round(ours: Sequence[Side], theirs: Sequence[Side]) -> Comparison:
    scored = [
        side for side in theirs if _score(side) and side.source == "logs" and "gpu" in side.facts
    ]
    if not scored:
        raise BadInput(f"B holds several results of {_repeated(theirs)}. Give one of them.")
    pairs, nearest, findings = [], list[Side](), []
    for side in ours:
        own = Path(side.name).resolve()
        others = [one for one in scored if Path(one.name).resolve() != own]
        alike = [one for one in others if _kind(one) == _kind(side)]
        ranked = nearest_first(side, alike or others)[:NEAREST]
        nearest += [one for one in ranked if one not in nearest]
        if alike:
            pairs.append(pair_of(side, ranked[0]))
        else:
            message = f"B has no result of {side.benchmark} in its division, so there is no ratio."
            findings.append(warning("missing", message))
    return Comparison(pairs=pairs, findings=findings, nearest=list(map(_neighbour, nearest)))


def _score(side: Side) -> float | None:
    result = side.result
    return (
        result.score_seconds if isinstance(result, Result) and result.verdict != "invalid" else None
    )


def _kind(side: Side) -> tuple[str, str | None]:
    return side.benchmark, side.result.division if isinstance(side.result, Result) else None


def _neighbour(side: Side) -> Neighbour:
    return Neighbour(
        name=side.name,
        benchmark=side.benchmark,
        accelerator=side.facts["gpu"],
        accelerators=count_of(side),
        score_seconds=_score(side) or 0,
    )


def nearest_first(ours: Side, others: Sequence[Side]) -> list[Side]:
    """By the accelerator's model, then by how many there are, then by the rest of its name."""
    model = _model_of(ours)

    def distance(other: Side) -> tuple[float, ...]:
        own, its = (side.facts.get("gpu", "").lower() for side in (ours, other))
        return (
            round(1 - SequenceMatcher(None, model, _model_of(other)).ratio(), 2),
            abs(math.log(count_of(other) / count_of(ours))),
            1 - SequenceMatcher(None, own, its).ratio(),
        )

    return sorted(others, key=distance)


def count_of(side: Side) -> int:
    counts = (side.facts.get(name, "").strip() for name in ("nodes", "procs_per_node"))
    return math.prod(max(int(count), 1) if count.isdecimal() else 1 for count in counts)


def _model_of(side: Side) -> str:
    return gpu_model(side.facts.get("gpu", ""))
