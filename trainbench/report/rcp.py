"""RCP tables in the terminal."""

from rich.table import Column, Table

from trainbench.report.terminal import console, figure, printable
from trainbench.rules import official, rcp
from trainbench.rules.rcp import false_alarm_rate
from trainbench.rules.rcp_table import RcpPoint, VersionedTable


def show_list(tables: list[VersionedTable]) -> None:
    rows = Table(
        "Benchmark", "For", "Version", "Origin", "Hash", "Batch sizes", box=None, pad_edge=False
    )
    for found in sorted(
        tables, key=lambda t: (t.origin == "official", t.table.benchmark, t.table.subject)
    ):
        table, sizes = found.table, ", ".join(map(str, found.table.batch_sizes))
        names = map(printable, (table.benchmark, table.subject))
        rows.add_row(*names, str(found.version), found.origin, found.digest[:12], sizes)
    console().print(rows, soft_wrap=False)


def show_table(found: VersionedTable) -> None:
    table, out = found.table, console()
    # A table does not say how many runs its series have, but it holds at least twice as many.
    fewest = min(len(point.counts) for point in table.points)
    series = [rcp.Rules(runs=runs) for runs in (3, 5, 10) if runs == 3 or 2 * runs <= fewest]
    if found.origin == "official" and table.benchmark != "dlrm":
        series = [official.rules_of(table.benchmark)]
    points = rcp.references(table, series[0].drop)
    kept = rcp.prune(points)
    names = ["Batch size", "Runs", "Mean", "Deviation"]
    names += [f"Limit for {rules.runs} runs" for rules in series]
    rows = Table(*(Column(name, justify="right") for name in names), box=None, pad_edge=False)
    for point, stored in zip(points, table.points, strict=True):
        shown = (_limit(stored, rules) if point in kept else "pruned" for rules in series)
        figures = (figure(value) for value in (point.mean, point.deviation))
        rows.add_row(str(point.batch_size), str(len(stored.counts)), *figures, *shown)
    version = f" v{found.version}" if found.version else ""
    out.print(
        printable(
            f"{table.benchmark}{version} for {table.subject} ({found.origin}, {found.digest[:12]})"
        )
    )
    out.print(rows, soft_wrap=False)
    out.print("In brackets: an estimate of how often an honest series would fail that limit.")


def _limit(point: RcpPoint, rules: rcp.Rules) -> str:
    reference = rcp.reference_of(point, rules.drop)
    limit = rcp.lowest_acceptable_mean(reference, rules.runs) - rules.rcp_allowance
    rate = false_alarm_rate(point, rules, limit)
    return f"{figure(limit)} ({'<0.1%' if rate < 0.001 else f'{rate:.1%}'})"
