"""RCP tables in the terminal."""

from rich.table import Column, Table

from trainbench.report.terminal import console, figure, printable
from trainbench.rules import official, rcp
from trainbench.series.plan import VersionedTable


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
    # An RCP takes twice the runs of a series, which is all that a table says of the series.
    fewest = min(len(point.counts) for point in table.points)
    rules = rcp.Rules(runs=next((runs for runs in (10, 5) if 2 * runs <= fewest), 3))
    if found.origin == "official" and table.benchmark != "dlrm":
        rules = official.rules_of(table.benchmark)
    points = rcp.references(table, rules.drop)
    kept = rcp.prune(points)
    names = ("Batch size", "Runs", "Mean", "Deviation", f"Limit for {rules.runs} runs")
    rows = Table(*(Column(name, justify="right") for name in names), box=None, pad_edge=False)
    for point, stored in zip(points, table.points, strict=True):
        limit = rcp.lowest_acceptable_mean(point, rules.runs) - rules.rcp_allowance
        figures = (figure(value) for value in (point.mean, point.deviation))
        shown = figure(limit) if point in kept else "pruned"
        rows.add_row(str(point.batch_size), str(len(stored.counts)), *figures, shown)
    version = f" v{found.version}" if found.version else ""
    out.print(
        printable(
            f"{table.benchmark}{version} for {table.subject} ({found.origin}, {found.digest[:12]})"
        )
    )
    out.print(rows, soft_wrap=False)
