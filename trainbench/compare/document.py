"""Describes a comparison as a document."""

from trainbench.compare.comparison import Comparison
from trainbench.compare.pair import Pair
from trainbench.core.statistics import CONFIDENCE, Estimate, Ratio
from trainbench.report.document import Block, Document, Facts, Row, Table, Text, interval_columns
from trainbench.report.text import figure, seconds_text, with_interval

MAX_VALUE_CHARACTERS = 70


def comparison_document(found: Comparison) -> Document:
    """The verdict is the gate's outcome. Without a gate, it says whether every ratio was found."""
    nearest = [
        {
            "Result": neighbour.name,
            "Accelerator": neighbour.accelerator,
            "Count": neighbour.accelerators,
            "Score": seconds_text(neighbour.score_seconds),
        }
        for neighbour in found.nearest
    ]
    blocks: list[Block] = []
    if nearest:
        blocks += [Text("Closest to A's hardware", is_heading=True), Table(nearest)]
    for pair in found.pairs:
        blocks += _pair_blocks(pair)
    sentences = []
    if mean := found.geometric_mean:
        sentences.append(f"Geometric mean of {len(found.pairs)} ratios: {_ratio(mean)}.")
    parts = [_pair_document(pair) for pair in found.pairs]
    is_single = len(parts) == 1
    for part in parts:
        if part.verdict == found.outcome:
            sentences.append(part.summary if is_single else f"{part.title}: {part.summary}")
    return Document(
        "B against A",
        found.outcome or ("failed" if found.exit_code else "complete"),
        summary=" ".join(sentences),
        findings=[*found.findings, *parts[0].findings] if is_single else found.findings,
        sections={"Comparison": blocks},
        parts=[] if is_single else parts,
        print_part_findings=True,
        csv_rows=lambda: [_csv_row(pair) for pair in found.pairs],
    )


def _pair_document(pair: Pair) -> Document:
    if pair.gate:
        verdict, reason = str(pair.gate.outcome), pair.gate.reason
    else:
        verdict, reason = "complete" if pair.ratio else "failed", ""
    score = _ratio(pair.ratio) if pair.ratio else ""
    return Document(pair.benchmark, verdict, score=score, summary=reason, findings=pair.findings)


def _pair_blocks(pair: Pair) -> list[Block]:
    sides = {
        "A": f"{_score(pair.a_value, pair.unit)}  {pair.a}",
        "B": f"{_score(pair.b_value, pair.unit)}  {pair.b}",
    }
    ratios = {}
    if pair.ratio:
        order = "A over B" if pair.unit.endswith("/s") else "B over A"
        ratios[f"{pair.measure[0].upper()}{pair.measure[1:]}, {order}"] = _ratio(pair.ratio)
    if pair.system and pair.convergence:
        samples = _ratio(pair.convergence, "needs more", "needs fewer")
        ratios["  time per sample, B over A"] = _ratio(pair.system)
        ratios["  samples to target, B over A"] = samples
    changes = Table(
        [{"Changed": c.what, "A": _shortened(c.a), "B": _shortened(c.b)} for c in pair.changes]
    )
    unchanged = Text("Nothing that is recorded of the system or the config has changed.")
    heading = Text(pair.benchmark, is_heading=True)
    return [heading, Facts(sides), Facts(ratios), changes or unchanged]


def _score(value: float | None, unit: str) -> str:
    if not value:
        return "no score"
    return seconds_text(value) if unit == "s" else f"{figure(value)} {unit}"


def _ratio(ratio: Estimate, above: str = "is slower", below: str = "is faster") -> str:
    """Return text such as "1.084 (1.021 to 1.150 at 95%): B is slower"."""
    text = with_interval(ratio, "{:.3f}".format)
    if ratio.low is None or ratio.high is None:
        return text
    if round(ratio.low, 9) > 1:
        meaning = f"B {above}"
    elif round(ratio.high, 9) < 1:
        meaning = f"B {below}"
    else:
        meaning = "no clear difference"
    confidence = ratio.confidence if isinstance(ratio, Ratio) else CONFIDENCE
    return f"{text.removesuffix(')')} at {confidence:.0%}): {meaning}"


def _shortened(text: str | None) -> str:
    if text and len(text) > MAX_VALUE_CHARACTERS:
        return f"{text[: MAX_VALUE_CHARACTERS - 3]}..."
    return text or "-"


def _csv_row(pair: Pair) -> Row:
    return {
        **pair.model_dump(include={"benchmark", "a", "b", "a_value", "b_value", "unit", "measure"}),
        **interval_columns("ratio", pair.ratio),
        **interval_columns("system", pair.system),
        **interval_columns("convergence", pair.convergence),
        "outcome": pair.gate.outcome if pair.gate else None,
    }
