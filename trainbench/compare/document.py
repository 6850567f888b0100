"""Describes a comparison as a document."""

from collections.abc import Iterable
from dataclasses import replace

from trainbench.compare.changes_table import change_row
from trainbench.compare.comparison import Comparison
from trainbench.compare.pair import TIME_TO_TRAIN, Change, Pair
from trainbench.core.statistics import CONFIDENCE, Estimate, Ratio
from trainbench.report.document import Block, Document, Facts, Row, Table, Text, interval_columns
from trainbench.report.text import measured_text, seconds_text, with_interval

MAX_REASONS = 5
UNCHANGED = Text("Nothing that is recorded of the system or the config has changed.")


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
    parts = [_pair_document(pair) for pair in found.pairs]
    is_single = len(parts) == 1
    findings = list(found.findings)
    # A sweep has too many figures for a block each, and most findings apply to all of them.
    is_table = len(parts) > 1 and any(pair.measure != TIME_TO_TRAIN for pair in found.pairs)
    if is_table:
        changes = dict.fromkeys(change for pair in found.pairs for change in pair.changes)
        blocks += [Table([_table_row(pair) for pair in found.pairs]), _changes(changes)]
    else:
        blocks += [block for pair in found.pairs for block in _pair_blocks(pair)]
    if is_single or is_table:
        findings += dict.fromkeys(finding for part in parts for finding in part.findings)
        parts = [replace(part, findings=()) for part in parts]
    sentences = []
    if mean := found.geometric_mean:
        sentences.append(f"Geometric mean of {len(found.pairs)} ratios: {_ratio(mean)}.")
    return Document(
        "B against A",
        _verdict(found),
        summary=" ".join([*sentences, *_reasons(found)]),
        findings=findings,
        sections={"Comparison": blocks},
        parts=[] if is_single else parts,
        print_part_findings=True,
        csv_rows=lambda: [_csv_row(pair) for pair in found.pairs],
    )


def _verdict(found: Comparison) -> str:
    if found.lacks_baseline and not found.pairs:
        return "no baseline"
    return found.outcome or ("failed" if found.exit_code else "complete")


def _reasons(found: Comparison) -> list[str]:
    """Explain the gate's outcome by the pairs that decided it, the slowest first."""
    decided = [(p, p.gate) for p in found.pairs if p.gate and p.gate.outcome == found.outcome]
    if len(found.pairs) == 1 and decided:
        return [gate.reason for _, gate in decided]
    names_by_reason: dict[str, list[str]] = {}
    for pair, gate in sorted(decided, key=lambda item: -(item[1].largest_slowdown or 0)):
        names_by_reason.setdefault(gate.reason, []).append(pair.benchmark)
    sentences = [
        f"{first} and {len(others)} more: {reason}" if others else f"{first}: {reason}"
        for reason, (first, *others) in names_by_reason.items()
    ]
    if len(sentences) > MAX_REASONS:
        sentences[MAX_REASONS:] = ["--json gives the reasons for the others."]
    if found.lacks_baseline:
        sentences.append("Without a baseline, nothing shows that B is no slower.")
    elif not decided and found.outcome in ("inconclusive", "regression"):
        sentences.append("B lacks results that A has.")
    return sentences


def _table_row(pair: Pair) -> Row:
    return {
        "Result": pair.benchmark,
        "Measure": pair.measure,
        "A": measured_text(pair.a_value, pair.unit),
        "B": measured_text(pair.b_value, pair.unit),
        "Ratio (above 1, B is worse)" if pair.has_meaningful_ratio else "Ratio": _ratio_of(pair),
        "Gate": pair.gate.outcome if pair.gate else None,
    }


def _changes(changes: Iterable[Change]) -> Block:
    rows = [change_row(c.what, {"A": c.a, "B": c.b}) for c in changes]
    return Table(rows) if rows else UNCHANGED


def _ratio_of(pair: Pair) -> str:
    if not pair.ratio:
        return ""
    if not pair.has_meaningful_ratio:
        return with_interval(pair.ratio, "{:.3f}".format)
    return _ratio(pair.ratio)


def _pair_document(pair: Pair) -> Document:
    if pair.gate:
        verdict, reason = str(pair.gate.outcome), pair.gate.reason
    else:
        verdict, reason = "failed" if pair.b_value is None else "complete", ""
    score = _ratio_of(pair)
    return Document(pair.benchmark, verdict, score=score, summary=reason, findings=pair.findings)


def _pair_blocks(pair: Pair) -> list[Block]:
    sides = {
        "A": f"{measured_text(pair.a_value, pair.unit)}  {pair.a}",
        "B": f"{measured_text(pair.b_value, pair.unit)}  {pair.b}",
    }
    ratios = {}
    if pair.ratio:
        order = "A over B" if pair.unit.endswith("/s") else "B over A"
        ratios[f"{pair.measure[0].upper()}{pair.measure[1:]}, {order}"] = _ratio_of(pair)
    if pair.system and pair.convergence:
        convergence = _ratio(pair.convergence, "needs more", "needs fewer")
        ratios["  time per sample, B over A"] = _ratio(pair.system)
        ratios["  samples to target, B over A"] = convergence
    heading = Text(pair.benchmark, is_heading=True)
    return [heading, Facts(sides), Facts(ratios), _changes(pair.changes)]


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


def _csv_row(pair: Pair) -> Row:
    return {
        **pair.model_dump(include={"benchmark", "a", "b", "a_value", "b_value", "unit", "measure"}),
        **interval_columns("ratio", pair.ratio),
        **interval_columns("system", pair.system),
        **interval_columns("convergence", pair.convergence),
        "outcome": pair.gate.outcome if pair.gate else None,
    }
