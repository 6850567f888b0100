"""The parts of the launch layer that are pure."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainbench.config.compose import compose
from trainbench.core.errors import BadInput
from trainbench.launch.protocol import Frames, Output, encode_report
from trainbench.launch.rendezvous import rendezvous_address
from trainbench.launch.slurm.containers import pyxis_flags


@given(
    st.lists(st.tuples(st.text(max_size=40), st.integers(1, 300)), min_size=1, max_size=4),
    st.integers(),
)
def test_reports_survive_being_cut_into_frames_and_interleaved(pieces, seed):
    reports = [Output(task=1, rank=0, text=text * times) for text, times in pieces]
    streams = [encode_report(n, report).split(b"\n")[:-1] for n, report in enumerate(reports)]
    assert all(len(line) < 1000 for stream in streams for line in stream)
    frames, received, chance = Frames(), {}, random.Random(seed)
    while any(streams):
        if whole := frames.add(chance.choice([stream for stream in streams if stream]).pop(0)):
            received[whole[0]] = whole[1]
    assert received == dict(enumerate(reports))


def test_ranks_meet_on_a_network_that_all_nodes_share():
    bridge = ("docker0", "172.17.0.1/16")
    first = [bridge, ("wan", "192.0.2.9/24"), ("eth0", "10.0.0.1/24"), ("ib0", "10.1.0.1/24")]
    second = [bridge, ("eth0", "10.0.0.2/24"), ("ib0", "10.1.0.2/24")]
    assert rendezvous_address([first, second], None) == "10.0.0.1"
    assert rendezvous_address([first, second], "ib0") == "10.1.0.1"
    racks = [[("usb0", f"169.254.3.{n}/16"), ("eth0", f"10.0.{n}.1/24")] for n in (1, 2)]
    assert rendezvous_address(racks, None) == "10.0.1.1"
    assert rendezvous_address([first], None) == "127.0.0.1"
    with pytest.raises(BadInput, match="no IPv4 address on ib9"):
        rendezvous_address([first, second], "ib9")


def test_pyxis_gets_its_flags():
    words = [
        "launcher=pyxis",
        "launcher.container.image=/a b.sqsh",
        "launcher.container.mounts=[/x:/y,/z:/z]",
    ]
    assert pyxis_flags(compose(words).launcher.container, ["A", "B"]) == [
        "--container-image=/a b.sqsh",
        "--container-mounts=/x:/y,/z:/z",
        "--container-env=A,B",
        "--no-container-mount-home",
        "--container-writable",
    ]
