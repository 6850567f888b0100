"""Network sweeps: units, the schedule of pairs, and finding slow nodes."""

from itertools import combinations, permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainbench.config.overrides import axes_of
from trainbench.config.units import parse_rate, parse_size, rate_text, size_text
from trainbench.core.errors import BadInput
from trainbench.network.links import diagnose, round_robin
from trainbench.network.spec import Link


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
    return [(one.code, one.message) for one in diagnose(links, [f"n{i}" for i in range(ends)], 0.7)]


@given(st.integers(3, 12), st.randoms(), st.sampled_from([(0,), (1,), (0, 1)]))
def test_a_slow_node_is_named_alone_and_noise_names_none(ends, random, sides):
    bad, noise = random.randrange(ends), lambda: random.uniform(0.9, 1.1)
    ((code, message),) = found(ends, lambda *pair: any(pair[side] == bad for side in sides), noise)
    assert code == "slow_node" and message.startswith(f"n{bad} is slow")
    assert found(ends, lambda *pair: False, noise) == []


def test_one_slow_link_blames_no_node():
    ((code, message),) = found(4, lambda *pair: pair == (2, 1))
    assert code == "slow_link" and "from n2 to n1" in message


def test_racks_blame_no_node_and_a_mostly_slow_fabric_does_not_pass():
    def codes(ends, rate):
        pairs = [way for turn in round_robin(ends, 15) for a, b in turn for way in ((a, b), (b, a))]
        links = [
            Link(sender=a, receiver=b, bytes_per_s=(r := rate(a, b)), best_bytes_per_s=r)
            for a, b in pairs
        ]
        return {one.code for one in diagnose(links, list(map(str, range(ends))), 0.7)}

    assert codes(54, lambda a, b: 400 if a // 18 == b // 18 else 200) == {"slow_link"}
    assert codes(4, lambda a, b: 10 if min(a, b) < 2 else 100) == {"slow_fabric"}
