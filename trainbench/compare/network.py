"""Which figures of a network sweep are compared."""

from collections.abc import Iterator

from trainbench.compare.compared_result import Figure
from trainbench.config.units import size_text
from trainbench.core.findings import warning
from trainbench.network.fabric import MIN_BANDWIDTH_BYTES, Fabric
from trainbench.network.result import NetResult
from trainbench.network.spec import aligned_size

OLD_TIMING = (
    "The busbw of 0.2.0 may read low here: on GPUs it included Python's time in small messages, "
    "and did not align the ranks' shares."
)


def figures_of(result: NetResult, index: int, label: str) -> Iterator[Figure]:
    """The busbw of each row, and the bandwidth of the links, which no algorithm can inflate."""
    point = result.points[index]
    is_old_on_gpus = point.backend == "nccl" and point.ranks > 1 and not point.fabric
    for row in result.rows:
        if row.point == index:
            name = f"{label}: {row.collective} {size_text(row.bytes)}"
            measure, rate = "busbw", row.busbw_bytes_per_s
            if row.ranks == 1:  # nothing crosses a link, so busbw is always 0
                measure, rate = "algbw", row.algbw_bytes_per_s
            work = {"ranks": str(row.ranks), "groups": str(row.groups)}
            is_aligned = row.bytes == aligned_size(row.collective, row.bytes, row.ranks)
            is_doubtful = is_old_on_gpus and (row.bytes < MIN_BANDWIDTH_BYTES or not is_aligned)
            findings = [warning("old_timing", OLD_TIMING)] if is_doubtful else []
            yield Figure(name, measure, rate / 1e9, "GB/s", work, findings=findings)
    # A sweep of 0.2.0 has none of these. Its all-reduce busbw must not stand in for them.
    fabric = point.fabric or Fabric()
    for place, bandwidth in (
        ("between nodes, per node", fabric.between_nodes_per_node),
        ("inside a node, per rank", fabric.in_node_per_rank),
    ):
        if bandwidth:
            # A lower bound is comparable only with one from the same collective.
            bound = (
                f", at least, by {bandwidth.collective}" if bandwidth.if_ring_bytes_per_s else ""
            )
            name, work = f"{label}: {place}{bound}", {"ranks": str(point.ranks)}
            yield Figure(name, "bandwidth", bandwidth.bytes_per_s / 1e9, "GB/s", work)
