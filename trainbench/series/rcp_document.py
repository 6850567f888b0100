"""Describes RCP tables as documents, for `rcp list` and `rcp show`."""

from collections.abc import Sequence

from trainbench.report.document import Cell, Document, Table, Text
from trainbench.report.text import figure
from trainbench.rules import official, rcp
from trainbench.rules.rcp_table import RcpPoint, VersionedTable


def rcp_list_document(tables: Sequence[VersionedTable]) -> Document:
    def official_last(found: VersionedTable) -> tuple[bool, str, str]:
        return found.origin == "official", found.table.benchmark, found.table.subject

    rows = [
        {
            "Benchmark": found.table.benchmark,
            "For": found.table.subject,
            "Version": found.version,
            "Origin": found.origin,
            "Hash": found.digest[:12],
            "Batch sizes": ", ".join(map(str, found.table.batch_sizes)),
        }
        for found in sorted(tables, key=official_last)
    ]
    return Document("RCP tables", sections={"Tables": [Table(rows)]})


def rcp_table_document(found: VersionedTable) -> Document:
    table, rule_sets = found.table, _rules_for(found)
    points = rcp.references(table, rule_sets[0].drop)
    kept = rcp.prune(points)
    rows = []
    for point, stored in zip(points, table.points, strict=True):
        row: dict[str, object] = {
            "Batch size": Cell(str(point.batch_size), point.batch_size),
            "Runs": len(stored.counts),
            "Mean": point.mean,
            "Deviation": point.deviation,
        }
        for rules in rule_sets:
            limit = _limit(stored, rules) if point in kept else "pruned"
            row[f"Limit for {rules.runs} runs"] = limit
        rows.append(row)
    name = f"{table.benchmark} v{found.version}" if found.version else table.benchmark
    source = Text(f"{name} for {table.subject} ({found.origin}, {found.digest[:12]})")
    return Document(
        f"RCP table of {name}",
        summary="In brackets: an estimate of how often an honest series would fail that limit.",
        sections={"Reference points": [source, Table(rows)]},
    )


def _rules_for(found: VersionedTable) -> list[rcp.Rules]:
    """Return the rules of each size of series that the table can serve."""
    if found.origin == "official" and found.table.benchmark != "dlrm":
        return [official.rules_of(found.table.benchmark)]
    # A table does not record the size of its series, but has at least twice that many runs.
    fewest = min(len(point.counts) for point in found.table.points)
    return [rcp.Rules(runs=runs) for runs in (3, 5, 10) if runs == 3 or 2 * runs <= fewest]


def _limit(point: RcpPoint, rules: rcp.Rules) -> Cell:
    reference = rcp.reference_of(point, rules.drop)
    limit = rcp.lowest_acceptable_mean(reference, rules.runs) - rules.rcp_allowance
    rate = rcp.false_alarm_rate(point, rules, limit)
    return Cell(f"{figure(limit)} ({'<0.1%' if rate < 0.001 else f'{rate:.1%}'})", limit)
