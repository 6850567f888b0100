"""Network sweeps: units, sizes, the schedule of pairs, and finding slow nodes and adapters."""

from itertools import combinations, permutations
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainbench.config.overrides import axes_of
from trainbench.config.units import parse_rate, parse_size, rate_text, size_text
from trainbench.core.errors import BadInput
from trainbench.network.diagnosis import diagnose
from trainbench.network.links import Pairwise, round_robin, schedule
from trainbench.network.spec import Link, aligned_size


@pytest.mark.parametrize(
    ("text", "size"),
    {
        "4M": 2**22,
        "4MiB": 2**22,
        "4 mib": 2**22,
        "1g": 2**30,
        "4MB": 4e6,
        "1.5K": 1536,
        "8B": 8,
    }.items(),
)
def test_sizes_are_read_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["100Gbit", "100Gb/s", "100 gbps", "12.5GB/s", "100000Mbit/s"])
def test_bits_and_bytes_are_told_apart(text):
    assert parse_rate(text) == 12.5e9


@pytest.mark.parametrize("text", ["100", 100, "100G", "100gb/s", "fast", "-1Gbit"])
def test_a_rate_without_a_clear_unit_is_refused(text):
    with pytest.raises(ValueError, match="clear unit"):
        parse_rate(text)


@given(st.integers(4, 2**40), st.booleans())
def test_what_is_printed_can_be_typed_again(amount, bits):
    assert parse_size(size_text(amount)) == pytest.approx(amount, rel=1e-3)
    assert parse_rate(rate_text(amount, bits=bits)) == pytest.approx(amount, rel=1e-3)


def test_lists_are_axes_except_where_a_comma_is_text():
    words = ["nodes=8", "nodes=range(1,4)", "launcher.env.NCCL_ALGO=Ring,Tree", "net.sizes=1M,4M"]
    text = ["launcher.nodelist=a,b", "launcher.env.NCCL_IB_HCA='x,y'", "out=a,b"]
    axes = axes_of(words + text, "net")
    assert axes.values == {"nodes": ["1", "2", "3"], "launcher.env.NCCL_ALGO": ["Ring", "Tree"]}
    assert (axes.options, axes.shared) == ({"sizes": "1M,4M"}, text)
    with pytest.raises(BadInput, match="more than 1,000 points"):
        axes_of(["nodes=range(1,1000000000)"], "net")


@given(st.integers(2, 70), st.integers(1, 80))
def test_rounds_are_disjoint_and_enough_of_them_join_every_pair(ends, limit):
    turns = list(round_robin(ends, limit))
    for turn in turns:
        assert len({end for pair in turn for end in pair}) == 2 * len(turn) >= ends - 1
    met = sorted(pair for turn in turns for pair in turn)
    assert len(turns) <= limit and len(set(met)) == len(met)
    if limit >= ends:
        assert met == list(combinations(range(ends), 2))


def found(ends, is_slow, noise=lambda: 1):
    rates = {
        pair: (50 if is_slow(*pair) else 100) * noise() for pair in permutations(range(ends), 2)
    }
    links = [
        Link(sender=a, receiver=b, bytes_per_s=rate, best_bytes_per_s=rate)
        for (a, b), rate in rates.items()
    ]
    findings = diagnose(Pairwise([f"n{i}" for i in range(ends)], links), 0.7).findings
    return [(one.code, one.message) for one in findings]


@given(st.integers(3, 12), st.randoms(), st.sampled_from([(0,), (1,), (0, 1)]))
def test_a_slow_node_is_named_alone_and_noise_names_none(ends, random, sides):
    bad, noise = random.randrange(ends), lambda: random.uniform(0.9, 1.1)
    ((code, message),) = found(ends, lambda *pair: any(pair[side] == bad for side in sides), noise)
    assert code == "slow_node" and message.startswith(f"n{bad} is slow")
    assert found(ends, lambda *pair: False, noise) == []


def test_one_slow_link_blames_no_node():
    ((code, message),) = found(4, lambda *pair: pair == (2, 1))
    assert code == "slow_link" and "from n2 to n1" in message


def test_groups_that_are_slow_to_each_other_are_named():
    code, message = found(7, lambda a, b: a // 4 != b // 4)[0]
    assert code == "slow_groups" and "2 groups" in message and "(n[0-3]; n[4-6])" in message
    assert "slow_groups" not in dict(found(7, lambda a, b: a // 4 != b // 4 and a + b > 5))


def test_racks_blame_no_node_and_a_mostly_slow_fabric_does_not_pass():
    def codes(ends, rate):
        pairs = [way for turn in round_robin(ends, 15) for a, b in turn for way in ((a, b), (b, a))]
        links = [
            Link(sender=a, receiver=b, bytes_per_s=(r := rate(a, b)), best_bytes_per_s=r)
            for a, b in pairs
        ]
        return {
            one.code for one in diagnose(Pairwise(list(map(str, range(ends))), links), 0.7).findings
        }

    assert codes(54, lambda a, b: 400 if a // 18 == b // 18 else 200) == {
        "slow_groups",
        "slow_link",
    }
    assert codes(4, lambda a, b: 10 if min(a, b) < 2 else 100) == {"slow_fabric"}


@given(st.sampled_from(["all_gather", "reduce_scatter", "all_to_all"]), st.integers(2, 100))
def test_shares_are_aligned_to_16_bytes_as_in_nccl_tests(collective, ranks):
    for size in (2**12, 10**6, 2**30):
        values_per_rank = (size // 4 // ranks) & -4
        assert aligned_size(collective, size, ranks) == 4 * values_per_rank * ranks
    assert aligned_size(collective, 4, ranks) == 16 * ranks
    assert aligned_size("all_reduce", 1001, ranks) == 1000


@pytest.mark.parametrize("nodes", [2, 3, 16, 1000])
def test_every_shift_between_rails_is_tried_in_a_fixed_number_of_rounds(nodes):
    along, across = schedule(nodes, 8, 15, False), schedule(nodes, 8, 15, True)
    assert len(along) <= 30 and {turn.rail_shift for turn in along} == {0}
    assert [turn.rail_shift for turn in across[::2]] == list(range(1, 8))


def on_rails(nodes, speed, across=1.0, adapter=lambda rank: f"mlx5_{rank}"):
    """Diagnose nodes of 8 GPUs. `speed(node, rank)` is an adapter's share of 50 GB/s."""
    links = []
    for turn in schedule(nodes, 8, 15, False) + schedule(nodes, 8, 15, True):
        for a, b in turn.pairs:
            shift, full = turn.rail_shift, 50e9 * (across if turn.rail_shift else 1)
            rates = [full * min(speed(a, r), speed(b, (r + shift) % 8)) for r in range(8)]
            node = dict.fromkeys(["bytes_per_s", "best_bytes_per_s"], 8 * min(rates))
            links.append(Link(sender=a, receiver=b, by_rank=rates, rail_shift=shift, **node))
    adapters = [list(map(adapter, range(8)))] * nodes
    return diagnose(Pairwise([f"n{i}" for i in range(nodes)], links, adapters), 0.7)


@pytest.mark.parametrize("nodes", [2, 3, 4, 33])
def test_a_slow_adapter_is_named_alone_even_between_two_nodes(nodes):
    suspects, (finding,) = on_rails(nodes, lambda *end: 0.5 if end == (1, 5) else 1)
    assert (suspects, finding.code) == (["n1"], "slow_adapter")
    assert finding.message.startswith("n1 has a slow adapter, mlx5_5 (local rank 5): ")
    assert "sends at 25 GB/s" in finding.message
    assert on_rails(nodes, lambda *end: 1) == ([], [])


def test_suspects_are_ranked_and_ranks_that_share_an_adapter_give_one_finding():
    speeds = {(2, 4): 0.6, (2, 5): 0.6} | {(7, rank): 0.1 for rank in range(8)}
    suspects, findings = on_rails(
        12, lambda *end: speeds.get(end, 1), adapter=lambda rank: f"mlx5_{rank // 2}"
    )
    assert suspects == ["n7", "n2"]
    assert [finding.message.partition(":")[0] for finding in findings] == [
        "n7 is slow on every adapter",
        "n2 has a slow adapter, mlx5_2 (local rank 4 and 5)",
    ]


@pytest.mark.parametrize(
    ("code", "speed", "across"),
    [
        ("slow_rail", lambda _, rank: 0.5 if rank == 3 else 1, 1),
        ("slow_cross_rail", lambda *_: 1, 0.4),
    ],
)
def test_slow_switches_blame_no_node(code, speed, across):
    suspects, findings = on_rails(8, speed, across)
    assert (suspects, [finding.code for finding in findings]) == ([], [code])


def suspects_among(nodes, is_bad):
    rates = {pair: 10 if is_bad(*pair) else 100 for pair in combinations(range(nodes), 2)}
    links = [
        Link(sender=a, receiver=b, bytes_per_s=rate, best_bytes_per_s=rate, test="all_to_all")
        for (a, b), rate in rates.items()
    ]
    return diagnose(Pairwise(list(map(str, range(nodes))), links), 0.7).suspects


def test_bad_pairs_that_fall_at_random_seldom_blame_a_node_and_a_flaky_node_stands_out():
    random = Random(0)
    alarms = sum(bool(suspects_among(16, lambda *_: random.random() < 0.2)) for _ in range(200))
    assert alarms <= 6  # the rule allows 1%, which gives 7 or more in 200 less than once in 200
    flaky = lambda *pair: random.random() < (0.8 if 5 in pair else 0.1)  # noqa: E731
    assert sum(suspects_among(16, flaky) == ["5"] for _ in range(50)) >= 45
