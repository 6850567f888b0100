"""What timings of collectives prove about the links, and what the gate and `compare` make of it."""

import pytest
from support import ROOT
from support.nccl_output import output

from trainbench.compare.network import figures_of
from trainbench.network.document import net_document
from trainbench.network.fabric import fabric_of
from trainbench.network.nccl_tests import imported
from trainbench.network.result import NetResult
from trainbench.network.spec import row_of
from trainbench.scaling.plan import StudyOrigin
from trainbench.scaling.study import Study

SIZE, LINK = 2**30, 200e9  # a message, and what all adapters of a node carry together


def row(collective, nodes, ranks, bytes_per_link, groups=1):
    return row_of(collective, nodes, ranks, SIZE, bytes_per_link / LINK).replace(groups=groups)


@pytest.mark.parametrize("nodes", [2, 4, 64])
def test_no_algorithm_gives_more_than_the_links_carry(nodes):
    ranks = 8 * nodes
    ring = row("all_reduce", nodes, ranks, 2 * SIZE * (ranks - 1) / ranks)
    tree = row("all_reduce", nodes, ranks, 2 * SIZE * (nodes - 1) / nodes)
    sharp = row("all_reduce", nodes, ranks, SIZE)
    two_level_gather = row("all_gather", nodes, ranks, SIZE * (nodes - 1) / nodes)
    for timed in (ring, tree, sharp, two_level_gather):
        found = fabric_of([timed], "nccl-tests").between_nodes_per_node
        assert found.bytes_per_s <= LINK * 1.000001 <= found.if_ring_bytes_per_s * 1.000002
    assert sharp.busbw_bytes_per_s > 1.8 * LINK
    assert fabric_of([ring], "gloo").busbw == pytest.approx(LINK)


@pytest.mark.parametrize(
    "timed",
    [
        row("all_gather", 4, 4, 8 * SIZE * 3 / 4, groups=8),
        row("all_to_all", 4, 32, 8 * SIZE * 3 / 4),
    ],
)
def test_some_collectives_give_the_rate_exactly(timed):
    found = fabric_of([timed], "nccl").between_nodes_per_node
    assert (found.bytes_per_s, found.if_ring_bytes_per_s) == (pytest.approx(LINK), None)


def test_links_inside_a_node_are_kept_apart_and_small_messages_give_only_a_latency():
    inside = row("all_gather", 1, 8, SIZE * 7 / 8 / 2, groups=4)
    tiny = row_of("all_reduce", 4, 4, 4, 30e-6).replace(groups=8)
    fabric = fabric_of([inside, tiny], "nccl")
    assert fabric.in_node_per_rank.bytes_per_s == pytest.approx(2 * LINK)
    assert (fabric.between_nodes_per_node, fabric.in_node_latency) == (None, None)
    assert fabric.between_nodes_latency.hop_seconds == pytest.approx(5e-6)


def test_a_ring_of_sends_through_one_adapter_says_nothing_of_a_whole_node():
    assert fabric_of([row("send_receive", 2, 16, 8 * SIZE)], "nccl-tests").busbw is None


def import_text(folder, text):
    (folder / "a.log").write_text(text)
    return imported(StudyOrigin(overrides=[]), [folder / "a.log"], None)


def test_an_imported_all_reduce_says_what_it_leaves_open(tmp_path):
    result = import_text(tmp_path, output())
    assert net_document(result).key_figures["Between nodes"] == (
        "at least 107.4 GB/s (859 Gbit/s) per node, and 161.1 GB/s if NCCL used a ring"
    )
    assert result.points[0].busbw_bytes_per_s == pytest.approx(161.06e9, rel=1e-4)


@pytest.mark.parametrize(
    ("second_group", "place", "rate"),
    [("13", "between_nodes_per_node", 107.37e9), ("23", "in_node_per_rank", 53.69e9)],
)
def test_the_groups_of_nccl_tests_split_are_read(tmp_path, second_group, place, rate):
    text = output(program="all_gather", op="none", factor=0.5)
    for rank in second_group:
        text = text.replace(f"Rank  {rank} Group  0", f"Rank  {rank} Group  1")
    known = import_text(tmp_path, text).fabric(0).model_dump(exclude_none=True)
    assert {key for key in known if "latency" not in key} == {place}
    assert known[place]["bytes_per_s"] == pytest.approx(rate, rel=1e-3)


def test_compare_sets_only_figures_of_the_same_meaning_against_each_other(tmp_path):
    def links_of(result):
        return [one.title for one in figures_of(result, 0, "p") if one.measure == "bandwidth"]

    old = Study(ROOT / "tests/stored/study_1/net").result()
    assert isinstance(old, NetResult) and old.fabric(0).busbw == old.points[0].busbw_bytes_per_s
    assert links_of(old) == []
    small = row_of("all_reduce", 2, 2, 1024, 1e-4)
    on_gpus = old.replace(points=[old.points[0].replace(backend="nccl")], rows=[small, old.rows[0]])
    assert [len(one.findings) for one in figures_of(on_gpus, 0, "p")] == [1, 0]
    bound = import_text(tmp_path, output())
    assert links_of(bound) == ["p: between nodes, per node, at least, by all_reduce"]
    exact = import_text(tmp_path, output(program="alltoall", op="none", factor=0.75))
    assert links_of(exact) == ["p: between nodes, per node"]
