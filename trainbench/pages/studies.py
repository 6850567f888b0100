"""The pages of a network sweep and of a scaling study."""

from collections.abc import Iterable, Sequence

from trainbench.config.units import both_units
from trainbench.core.models import flattened
from trainbench.network.result import NetResult
from trainbench.pages.page import Block, Facts, Findings, Page, Plots, repeating
from trainbench.report import net, scale, scale_plots
from trainbench.report.terminal import figure, seconds_text
from trainbench.scaling.point import ScalePoint
from trainbench.scaling.result import ScaleResult
from trainbench.series.attempt import System


def net_page(result: NetResult) -> Page:
    widest = max(result.points, key=lambda point: (bool(point.busbw_bytes_per_s), point.ranks))
    slow = [found.message for found in result.findings if found.code.startswith("slow_")]
    page = _page(result, "net", "Network sweep", net.tables(result), Plots(net.drawings(result)))
    if widest.busbw_bytes_per_s:
        page.score = both_units(widest.busbw_bytes_per_s)
        page.summary = f"All-reduce bus bandwidth on {widest.ranks:,} ranks. {' '.join(slow[:1])}"
    if slow and page.tone == "valid":
        page.verdict, page.tone = "slow links", "provisional"
    page.sections["System"] = [_system(widest.system, widest.hosts)]
    return page


def scale_page(result: ScaleResult) -> Page:
    plots = Plots(scale_plots.drawings(result))
    title = f"Scaling of {result.points[0].benchmark}"
    page = _page(result, "scale", title, scale.tables(result), plots)
    measured = [point for point in result.points if point.samples_per_s]
    compared = [point for point in measured if point.baseline not in (None, point.name)]
    if compared:
        shown = max(compared, key=lambda point: (point.ranks, -_efficiency(point)))
        page.score, page.summary = _against_baseline(shown, measured)
    elif measured:
        shown = max(measured, key=lambda point: point.ranks)
        page.score = f"{_figure_of(shown)} on {shown.ranks:,} rank{'s' * (shown.ranks > 1)}"
        page.summary = f"{shown.name} has no point to be compared with, so there is no efficiency."
    if measured:
        page.summary += f" {scale.NOT_TIME_TO_TRAIN}" * (result.measure == "throughput")
        page.sections["System"] = [_system(shown.system, shown.hosts)]
    if page.tone == "valid" and (other := {p.status for p in result.points} - {"valid"}):
        page.verdict, page.tone = " and ".join(sorted(other)), "provisional"
    return page


def _efficiency(point: ScalePoint) -> float:
    assert point.efficiency
    return point.efficiency.value


def _against_baseline(point: ScalePoint, points: Sequence[ScalePoint]) -> tuple[str, str]:
    """The score and the summary. Between points of one size there is no scaling efficiency."""
    score = f"{_efficiency(point):.0%} efficiency on {point.ranks:,} ranks"
    if all(one.ranks == point.ranks for one in points if one.line == point.line):
        score = f"{_efficiency(point):.2f} times the baseline's speed"
    summary = f"{point.name} against {point.baseline}: {_figure_of(point)}."
    worst = max(point.lost, key=lambda part: point.lost[part])
    if point.lost[worst] > 0:
        summary += f" The largest loss: {scale.HEADINGS[worst].lower()}."
    return score, summary


def _figure_of(point: ScalePoint) -> str:
    if point.seconds:
        return f"{seconds_text(point.seconds)} to train"
    return f"{figure(point.samples_per_s)} samples/s"


def _page(
    result: NetResult | ScaleResult, name: str, title: str, tables: Iterable[Block], plots: Plots
) -> Page:
    verdict, tone = ("complete", "valid") if result.complete else ("unfinished", "provisional")
    if result.exit_code:
        verdict, tone = "points failed" if result.failure_code else "invalid", "invalid"
    sections: dict[str, list[Block]] = {
        "Findings": [Findings(result.findings)],
        "Plots": [plots],
        "Figures": list(tables),
        "System": [],
        "To reproduce it": [(repeating(name, result.overrides, result.config_dirs))],
    }
    return Page(title, verdict, tone, f"{len(result.points)} points", "", result.findings, sections)


def _system(system: System | None, hosts: list[str]) -> Facts:
    facts = system.software | system.hardware if system else {}
    return Facts(dict(flattened(facts | {"hosts": " ".join(hosts)})))
