"""The report of an acceptance. It leads with the verdict, the nodes to drain and their cost."""

from collections.abc import Sequence
from functools import partial

from trainbench.core.findings import Finding, error
from trainbench.core.ranges import hostlist
from trainbench.health import plots
from trainbench.health.figures import FIGURES, value_text
from trainbench.health.plan import AcceptPlan
from trainbench.health.result import Acceptance
from trainbench.health.verdict import cost_text, faults_by_host, slowdown_of
from trainbench.report.document import (
    Cell,
    Document,
    Drawing,
    Facts,
    Plots,
    Row,
    Sections,
    Table,
    Text,
    rerun_command,
)
from trainbench.report.text import duration, figure, plural, seconds_text

MAX_NODE_FINDINGS = 20
MAX_LEADING_ROWS = 16  # a larger cluster's full table goes to the end of the file
LEGEND = (
    "Each figure is a share of what the node's peers typically gave. Storage and links vary from "
    "moment to moment, so they count as a fault only if they stay far lower."
)
COLUMNS = {
    "matmul": "Matmul",
    "memory": "Memory",
    "host_copy": "Host copy",
    "in_node": "In node",
    "storage": "Storage",
    "send": "Send",
    "receive": "Receive",
}
REASONS = {
    "corruption": "wrong results",
    "node_lost": "died or hung",
    "check_failed": "failed a check",
    "gpu_missing": "missing GPU",
    "software": "other software",
    "hardware_errors": "hardware errors",
    "storage_unusable": "no storage",
    "slow_device": "slow device",
    "slow_node": "slow inside",
    "slow_link": "slow link",
    "adapter_down": "adapter down",
    "adapter_slow": "slow adapter",
    "memlock": "memlock limit",
    "slow_storage": "slow storage",
}


def acceptance_document(result: Acceptance, plan: AcceptPlan) -> Document:
    rows = _node_rows(result)
    is_long = len(rows) > MAX_LEADING_ROWS
    shown = f"These are the worst {MAX_LEADING_ROWS} nodes. " if is_long else ""
    legend = Text(f"{shown}{LEGEND}", "note")

    nodes = plural(len(result.hosts) or plan.config.nodes, "node")

    def details() -> Sections:
        rerun = rerun_command("accept", plan.overrides, plan.config_dirs)
        return {
            "Other checks": [Facts(result.checks)],
            "System": [Facts(result.system)],
            "Run it again": [rerun],
            "Every node": [Table(rows)] if is_long else [],
        }

    return Document(
        "Acceptance",
        result.verdict,
        subtitle=f"of {nodes}, {result.created:%Y-%m-%d %H:%M} UTC",
        score=_score(result),
        summary=_summary(result),
        key_figures=_key_figures(result, plan.config.nodes),
        findings=_findings(result),
        sections={
            "Nodes": [Plots(_drawings(result)), Table(rows[:MAX_LEADING_ROWS]), legend],
            "Against the hardware": [Table(_hardware_rows(result))],
        },
        details=details,
        csv_rows=partial(_csv_rows, result),
    )


def _score(result: Acceptance) -> str:
    nodes = plural(len(result.hosts), "node")
    if result.exclude:
        return f"Drain {len(result.exclude):,} of {nodes}"
    return {"pass": f"{nodes} healthy", "fail": "Do not accept yet"}.get(result.verdict, "")


def _summary(result: Acceptance) -> str:
    shared = [one for one in result.findings[len(result.exclude) :] if one.level == "error"]
    others = len(result.hosts) - len(result.exclude)
    if shared:
        return f"Draining nodes will not fix this: {shared[0].message}"
    if not result.complete:
        return "The checks are not finished, so more faults may be found."
    if not result.exclude:
        return "No check found a faulty node."
    if not others:
        return "No node is fit for training."
    return f"The other {plural(others, 'node')} showed no fault, so training can start there."


def _key_figures(result: Acceptance, nodes: int) -> dict[str, str]:
    by_reason: dict[str, list[str]] = {}
    for host, faults in faults_by_host(result.faults).items():
        by_reason.setdefault(REASONS[faults[0].code], []).append(host)
    found = {"Drain": "; ".join(f"{hostlist(hosts)} ({why})" for why, hosts in by_reason.items())}
    if result.exclude:
        found["Leave out with"] = f"--exclude={hostlist(result.exclude)}"
    harm = []
    if REASONS["corruption"] in by_reason:
        harm.append("Models may be trained wrongly without any error.")
    elif REASONS["node_lost"] in by_reason or REASONS["hardware_errors"] in by_reason:
        harm.append("Jobs may crash or hang.")
    if slowdown := slowdown_of(result.faults):
        harm.append(f"Training on all nodes {cost_text(slowdown, nodes)}.")
    found["If they stay"] = " ".join(harm)
    if training := result.training:
        tokens, mfu = training.tokens_per_s_per_device, training.utilisation
        rates = [
            f"{seconds_text(training.step_seconds)} a step",
            f"{figure(tokens)} tokens/s a device" if tokens else "",
            f"MFU {mfu:.0%}" if mfu else "",
        ]
        where = f"{training.model} on {plural(training.nodes, 'healthy node')}"
        found["Training"] = f"{where}: {', '.join(filter(None, rates))}"
    if result.cycles:
        found["Checked for"] = f"{duration(result.seconds)}, in {plural(result.cycles, 'cycle')}"
    return {name: text for name, text in found.items() if text}


def _findings(result: Acceptance) -> Sequence[Finding]:
    count = len(result.exclude)
    of_nodes, others = result.findings[:count], result.findings[count:]
    if count <= MAX_NODE_FINDINGS:
        return result.findings
    message = f"{count - MAX_NODE_FINDINGS:,} more nodes are faulty. accept.json has the evidence."
    return [*of_nodes[:MAX_NODE_FINDINGS], error("more_nodes", message), *others]


def _lowest_share(result: Acceptance, host: str) -> float:
    return min((one.share for one in result.readings.get(host, {}).values()), default=0)


def _node_rows(result: Acceptance) -> list[Row]:
    """The nodes to drain, and then the others with the slowest first."""
    by_host, has_kinds = faults_by_host(result.faults), len(set(result.kinds.values())) > 1
    others = [host for host in result.hosts if host not in by_host]
    if len(result.hosts) > MAX_LEADING_ROWS:
        others.sort(key=partial(_lowest_share, result))
    slow_kinds = {one.kind for one in result.typical if one.is_too_slow}
    rows: list[Row] = []
    for host in (*by_host, *others):
        faults, readings = by_host.get(host, []), result.readings.get(host, {})
        verdict = Cell("ok", tone="valid") if readings else Cell("not checked", tone="warning")
        if faults:
            verdict = Cell(f"drain: {REASONS[faults[0].code]}", tone="invalid")
        elif result.kinds.get(host) in slow_kinds:
            verdict = Cell("below expected", tone="warning")
        row: dict[str, object] = {"Node": host, "Verdict": verdict}
        low = {fault.figure for fault in faults}
        for name, heading in COLUMNS.items():
            one = readings.get(name)
            row[heading] = one and Cell(f"{one.share:.0%}", tone="invalid" if name in low else None)
        rows.append(row | {"Kind": result.kinds.get(host) if has_kinds else None})
    return rows


def _hardware_rows(result: Acceptance) -> list[Row]:
    has_kinds = len({one.kind for one in result.typical}) > 1
    return [
        {
            "Figure": FIGURES[one.figure].title,
            "Typical": Cell(
                value_text(one.figure, one.value), tone="invalid" if one.is_too_slow else None
            ),
            "Expected": value_text(one.figure, one.expected) if one.expected else "not known",
            "Kind": one.kind if has_kinds else None,
            "Source": one.source,
        }
        for one in result.typical
    ]


def _csv_rows(result: Acceptance) -> list[Row]:
    by_host, rows = faults_by_host(result.faults), list[Row]()
    for host in result.hosts:
        faults = by_host.get(host, [])
        row: dict[str, object] = {"host": host, "kind": result.kinds.get(host)}
        row |= {"drain": bool(faults), "faults": " ".join(dict.fromkeys(f.code for f in faults))}
        row["slowdown"] = slowdown_of(faults)
        for name, one in result.readings.get(host, {}).items():
            row |= {name: one.value, f"{name}_share": one.share}
        rows.append(row)
    return rows


def _drawings(result: Acceptance) -> list[Drawing]:
    if not result.readings:
        return []
    is_small = len(result.hosts) <= plots.MAX_NAMED_ROWS
    heat_map = (
        partial(plots.by_figure, result, COLUMNS) if is_small else partial(plots.grid, result)
    )
    drawings: list[Drawing] = [("heat_map", heat_map)]
    if not is_small:
        drawings.append(("spread", partial(plots.spread, result, COLUMNS)))
    if result.cycles > 1:
        drawings.append(("burn_in", partial(plots.burn_in, result)))
    return drawings
