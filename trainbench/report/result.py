"""A training result in the terminal."""

from collections.abc import Iterator

from rich.table import Column, Table
from rich.text import Text

from trainbench.config.units import size_text
from trainbench.report.headline import verdict_text
from trainbench.report.terminal import console, figure, finding_line, printable
from trainbench.rules.result import Performance, RcpCheck, Result, Run


def show_result(result: Result) -> None:
    out = console()
    if result.runs:
        out.print()
        out.print(runs_table(result), soft_wrap=False)
    out.print()
    for line in (*map(finding_line, result.findings), *_summary(result)):
        out.print(line)


def runs_table(result: Result) -> Table:
    numbers = (Column(name, justify="right") for name in ("Seed", "Samples", "Seconds"))
    table = Table("Log", *numbers, "", box=None, pad_edge=False)
    for run in result.runs:
        table.add_row(
            printable(run.log),
            "-" if run.seed is None else str(run.seed),
            figure(run.samples),
            "-" if run.seconds is None else f"{run.seconds:,.3f}",
            _remark(run, result),
            style=None if run.counted else "dim",
        )
    return table


def _remark(run: Run, result: Result) -> str:
    if not run.converged or not run.compliant:
        return "did not converge" if run.compliant else "not compliant"
    if run.counted or result.raw_score_seconds is None or run.seconds is None:
        return ""
    if not run.in_window:
        return "outside the median window"
    if run.seconds < 0:
        return "dropped: no time"
    # The scorer ranks equal times in launch order.
    ranked = sorted((one for one in result.runs if one.counted or one is run), key=_time_of)
    return f"dropped: {'fastest' if ranked[0] is run else 'slowest'}"


def _time_of(run: Run) -> float:
    return run.seconds or 0


def rcp_line(rcp: RcpCheck) -> str:
    status = rcp.status.replace("_", " ")
    if rcp.margin is None:
        return status
    return (
        f"{status} (mean {figure(rcp.mean)}, reference {figure(rcp.reference_mean)}, "
        f"limit {figure(rcp.limit)}, margin {rcp.margin:+.1%})"
    )


def performance_lines(found: Performance) -> Iterator[tuple[str, str]]:
    speed = [
        f"{figure(found.samples_per_s)} samples/s",
        found.tokens_per_s and f"{figure(found.tokens_per_s)} tokens/s",
        found.utilisation and f"{found.utilisation:.1%} utilisation",
        found.peak_memory_bytes and f"at most {size_text(found.peak_memory_bytes)} a rank",
    ]
    yield "Speed", ", ".join(part for part in speed if part)
    power = [
        found.gpu_joules_per_run and f"{figure(found.gpu_joules_per_run / 1000)} kJ a run",
        found.gpu_peak_watts and f"up to {found.gpu_peak_watts:.0f} W each",
        found.gpu_lowest_mhz and f"down to {found.gpu_lowest_mhz:.0f} MHz",
    ]
    if any(power):
        told = ", ".join(part for part in power if part)
        yield "GPUs", f"{told} (not an official power measurement)"


def _summary(result: Result) -> Iterator[Text]:
    for name, text in performance_lines(result.performance) if result.performance else ():
        yield Text(f"{name:6} {text}")
    rcp = result.rcp
    yield Text(f"RCP    {rcp_line(rcp)}")
    score = "none"
    if result.score_seconds is not None:
        score = f"{result.score_seconds:,.3f} s"
        score += (
            f" = {result.raw_score_seconds:,.3f} s x {rcp.factor:.4f}" if rcp.factor > 1 else ""
        )
    yield Text.assemble("Score  ", (score, "bold"))
    verdict = verdict_text(result.verdict, result.findings)
    yield Text.assemble(f"Result {result.benchmark}: ", verdict)
