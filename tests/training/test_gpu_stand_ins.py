"""What only GPU clusters run, on CPU ranks that stand in for rails and for device timelines."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from trainbench.config.compose import compose_job
from trainbench.config.study import Net
from trainbench.launch.nodes import Failure
from trainbench.network import probe
from trainbench.network.spec import Link


def test_groups_stay_inside_or_between_nodes_and_each_rank_keeps_its_own_rate(agent):
    words = "procs_per_node=6", "benchmark.global_batch_size=6"
    found = agent.on_ranks("gpu_stand_ins:fabric_and_pairs", *words)
    keys = "collective", "nodes", "ranks", "groups", "wrong"
    assert [tuple(row[key] for key in keys) for row in found["rows"]] == [
        ("all_reduce", 1, 3, 2, 0),
        ("all_gather", 1, 3, 2, 0),
        ("all_reduce", 2, 2, 3, 0),
        ("all_gather", 2, 2, 3, 0),
    ]
    along, across = found["links"]
    assert (len(along), len(across), found["pxn_disabled"]) == (2, 4, "1")
    # Local rank 1 of the second node is slow to receive, so each shift shows it to another sender.
    slowest_senders = {
        link["rail_shift"]: link["by_rank"].index(min(link["by_rank"]))
        for link in along + across
        if link["sender"] == 0
    }
    assert slowest_senders == {0: 1, 1: 0, 2: 2}


@pytest.mark.parametrize(
    ("adapters", "settings", "starts", "codes"),
    [
        (["mlx5_0", "mlx5_1"], {}, 2, ["cross_rail_failed"]),
        (["mlx5_0", "mlx5_1"], {"NCCL_CROSS_NIC": "0"}, 1, []),
        (["mlx5_0", "mlx5_0"], {}, 1, []),
        (["mlx5_0", "mlx5_1"], {"NCCL_NET": "Socket"}, 1, []),
    ],
)
def test_rails_that_are_not_connected_keep_the_other_links(adapters, settings, starts, codes):
    link = Link(sender=0, receiver=1, bytes_per_s=2, best_bytes_per_s=2, by_rank=[1, 1])
    placements = [SimpleNamespace(adapter=name) for name in adapters]
    resources = compose_job(["nodes=2", "procs_per_node=2", "launcher=slurm"]).placed(2).resources
    pool = Mock(resources=resources)
    pool.has_used_tcp.return_value = "NCCL_NET" in settings
    pool.nodes().hosts.return_value = ["a", "b"]
    pool.surveys.return_value = [SimpleNamespace(placements=placements, nccl_settings=settings)] * 2
    pool.on_ranks.side_effect = [[[link]], Failure("Rank 1 on a exited with code 1.")]
    found = probe.pairwise(pool, Net())
    assert (found.links, [one.code for one in found.findings]) == ([link], codes)
    assert pool.on_ranks.call_count == starts


def test_ranks_split_their_timelines_together_and_refuse_one_that_lost_events(agent):
    whole, *damaged = agent.on_ranks("gpu_stand_ins:parts_from_timelines", "procs_per_node=2")
    # Rank 0's compute, then the means of waiting, communication and exposed communication.
    assert whole == pytest.approx([0.010, 0.010, 0.005, 0.005]) and damaged == [None, None]
