"""Finds the address, port and interface for the ranks' rendezvous, without sending a packet."""

import socket
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import IPv4Interface

import psutil

from trainbench.core.errors import BadInput

LOOPBACK = "127.0.0.1"


def interfaces() -> list[tuple[str, str]]:
    """Name and address/mask of each interface that is up, the host name's own address first."""
    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    found = [
        (name, f"{address.address}/{address.netmask}")
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if name in up and address.family == socket.AF_INET
    ]
    found = [entry for entry in found if not IPv4Interface(entry[1]).is_loopback]
    if len(found) > 1:
        with suppress(OSError):
            own = socket.gethostbyname(socket.gethostname())
            found.sort(key=lambda entry: not entry[1].startswith(f"{own}/"))
    return found


def rendezvous_address(nodes: Sequence[list[tuple[str, str]]], interface: str | None) -> str:
    """An address of the first node that the others can be expected to reach."""
    if len(nodes) == 1:
        return LOOPBACK
    parsed = [[(name, IPv4Interface(text)) for name, text in node] for node in nodes]
    nodes_with_ip = Counter(address.ip for node in parsed for _, address in node)
    nodes_in_network = Counter(
        network for node in parsed for network in {a.network for _, a in node}
    )
    candidates = [address for name, address in parsed[0] if interface in (None, name)]
    if not candidates:
        names = ", ".join(name for name, _ in parsed[0]) or "none"
        raise BadInput(
            f"The first node has no IPv4 address on {interface or 'any interface'} "
            f"(it has: {names}). Set launcher.interface to one that joins the nodes."
        )
    # Prefer a unique address in the network that most nodes share. A container bridge has the
    # same address on every node, and reaches none of the others. Nor does a link-local address,
    # such as that of the USB link to a server's BMC.
    best = min(
        candidates,
        key=lambda a: (a.is_link_local, nodes_with_ip[a.ip], -nodes_in_network[a.network]),
    )
    return str(best.ip)


def own_address(interface: str | None) -> str:
    """The address at which other nodes are likely to reach this one."""
    return rendezvous_address([interfaces(), []], interface)


def address_toward(address: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # only consults the routing table
        return str(probe.getsockname()[0])


def interface_toward(address: str) -> str | None:
    own = address_toward(address)
    addresses = psutil.net_if_addrs().items()
    return next(
        (name for name, entries in addresses if any(e.address == own for e in entries)), None
    )


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
