"""A comparison in the terminal."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from trainbench.compare.comparison import Comparison
from trainbench.compare.pair import Pair
from trainbench.core.statistics import CONFIDENCE, Estimate, Ratio
from trainbench.report.headline import qualified
from trainbench.report.terminal import (
    STYLES,
    figure,
    finding_line,
    printable,
    seconds_text,
    table_of,
    with_interval,
)

LONGEST = 70
TONES = {"pass": "valid", "inconclusive": "warning", "regression": "invalid"}


def parts(found: Comparison) -> Iterator[RenderableType]:
    if found.nearest:
        yield Text("Closest to A's hardware", "bold")
        yield table_of(
            {
                "Result": one.name,
                "Accelerator": one.accelerator,
                "Count": one.accelerators,
                "Score": seconds_text(one.score_seconds),
            }
            for one in found.nearest
        )
        yield ""
    for pair in found.pairs:
        yield from _pair(pair)
    yield from map(finding_line, found.findings)
    if found.geometric_mean:
        yield f"Geometric mean of {len(found.pairs)} ratios: {_ratio(found.geometric_mean)}"
    if found.outcome:
        yield _headline(found, found.outcome)


def _headline(found: Comparison, outcome: str) -> Text:
    findings = [*found.findings, *(one for pair in found.pairs for one in pair.findings)]
    words, tone = qualified(outcome, TONES[outcome], findings)
    reasons = [finding.message for finding in found.findings if finding.level == "error"]
    reasons += [
        f"{pair.benchmark}: {pair.gate.reason}" if len(found.pairs) > 1 else pair.gate.reason
        for pair in found.pairs
        if pair.gate and pair.gate.outcome == outcome
    ]
    return Text.assemble((words, f"bold {STYLES[tone]}"), ": ", "\n".join(map(printable, reasons)))


def _pair(pair: Pair) -> Iterator[RenderableType]:
    yield Text(printable(pair.benchmark), "bold")
    for label, name, value in (("A", pair.a, pair.a_value), ("B", pair.b, pair.b_value)):
        shown = (
            seconds_text(value) if value and pair.unit == "s" else f"{figure(value)} {pair.unit}"
        )
        yield printable(f"{label}  {shown if value else 'no score'}  {name}")
    if pair.ratio:
        order = "A over B" if pair.unit.endswith("/s") else "B over A"
        label = printable(f"{pair.measure[0].upper()}{pair.measure[1:]}, {order}")
        yield f"{label:31} {_ratio(pair.ratio)}"
    if pair.system and pair.convergence:
        yield f"  time per sample, B over A     {_ratio(pair.system)}"
        samples = _ratio(pair.convergence, "needs more", "needs fewer")
        yield f"  samples to target, B over A   {samples}"
    yield from map(finding_line, pair.findings)
    if pair.changes:
        yield table_of({"Changed": c.what, "A": _cut(c.a), "B": _cut(c.b)} for c in pair.changes)
    else:
        yield "Nothing that is recorded of the system or the config has changed."
    yield ""


def _ratio(ratio: Estimate, above: str = "is slower", below: str = "is faster") -> str:
    text = with_interval(ratio, "{:.3f}".format)
    if ratio.low is None or ratio.high is None:
        return text
    low, high = round(ratio.low, 9), round(ratio.high, 9)
    sense = f"B {above}" if low > 1 else f"B {below}" if high < 1 else "no clear difference"
    confidence = ratio.confidence if isinstance(ratio, Ratio) else CONFIDENCE
    return f"{text[:-1]} at {confidence:.0%}): {sense}"


def _cut(text: str | None) -> str | None:
    return text if not text or len(text) <= LONGEST else f"{text[: LONGEST - 3]}..."
