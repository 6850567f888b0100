"""Reads which network NCCL chose on each node, and stops a job that has fallen back to TCP."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from trainbench.core.findings import Finding, note, warning
from trainbench.core.ranges import hostlist
from trainbench.launch.nccl import ABOUT_TRANSPORT, INFO, NETWORK
from trainbench.launch.nodes import Listener, TcpFallback
from trainbench.launch.topology import Survey
from trainbench.rules.mllog import TOKEN

FACTS = {
    "network": re.compile(rf"{NETWORK}(.*\S)"),
    "provider": re.compile(r"NET/OFI Selected [Pp]rovider is (\w+)"),
    "plugin": re.compile(r"NET/OFI Initializing (.*\S)"),
    "version": re.compile(r"([NR]CCL version[ :]*\S+)"),
    "IB": re.compile(r"NET/IB ?: Using (.*)"),
    "Socket": re.compile(r"NET/Socket ?: Using (.*)"),
    "nvlink_gpus": re.compile(r"MNNVL 1 cliqueId \w+ cliqueSize (\d+)"),
    "no_verbs": re.compile(r"Failed to open (libibverbs)"),
}
SETTING = re.compile(r"(NCCL_\w+) set by environment to (\S+?)\.?\s*$")
DEVICE = re.compile(r"\[\d+\]([^\s:]+)")  # as in "[0]mlx5_0:1/IB" and "[0]eth0:10.0.0.1<0>"
TCP_PROVIDERS = ("tcp", "sockets")  # of libfabric


class Transport:
    """What NCCL has said on one node."""

    def __init__(self) -> None:
        self.said: dict[str, str] = {}  # FACTS, and the variables that NCCL says it has read

    def read(self, line: str) -> None:
        for name, pattern in FACTS.items():
            if found := pattern.search(line):
                self.said.setdefault(name, found[1])
        if setting := SETTING.search(line):
            self.said[setting[1]] = setting[2]

    @property
    def network(self) -> str | None:
        return self.said.get("network")

    @property
    def is_tcp(self) -> bool:
        over_tcp = (
            "Libfabric" in (self.network or "") and self.said.get("provider") in TCP_PROVIDERS
        )
        return over_tcp or (self.network or "").endswith("Socket")

    def facts(self) -> dict[str, str]:
        network = self.network or ""
        devices = self.said.get("IB" if network.startswith("IB") else network, "")
        if "/RoCE" in devices:  # NCCL calls RoCE "IB" too
            network += " (RoCE)"
        elif "Libfabric" in network and "provider" in self.said:
            network += f" ({self.said['provider']})"
        facts = {
            "transport": network,
            "transport devices": " ".join(DEVICE.findall(devices)),
            "transport library": ", ".join(filter(None, map(self.said.get, ("version", "plugin")))),
        }
        if gpus := self.said.get("nvlink_gpus"):  # among these, NCCL does not use its network
            facts["NVLink domain"] = f"{gpus} of the job's GPUs"
        return {name: text for name, text in facts.items() if text}


class TransportWatch:
    """Reads the ranks' output for NCCL's network, and hides the debug lines that we switched on."""

    def __init__(
        self,
        hosts: Sequence[str],
        surveys: Sequence[Survey],
        processes: int,
        listener: Listener,
        *,
        hides_info: bool,
    ) -> None:
        self.by_node: defaultdict[int, Transport] = defaultdict(Transport)
        self._hosts, self._surveys, self._processes = hosts, surveys, processes
        self._listener, self._hides_info = listener, hides_info
        self._has_stopped_job = False

    def __call__(self, rank: int, line: str) -> None:
        is_about_transport = "CCL " in line and ABOUT_TRANSPORT.search(line)
        # NCCL prints to standard output where it cannot open our file, as in some containers.
        is_noise = self._hides_info and INFO in line and TOKEN.decode() not in line
        if is_about_transport or not is_noise:
            self._listener(rank, line)
        if is_about_transport:
            node = rank // self._processes
            self.by_node[node].read(line)
            self._refuse_fallback(node)

    def _refuse_fallback(self, node: int) -> None:
        transport, survey = self.by_node[node], self._surveys[node]
        settings = survey.system.settings | survey.nccl_settings | transport.said
        is_wanted = (
            settings.get("NCCL_NET", "").lower().endswith("socket")
            or settings.get("NCCL_IB_DISABLE", "0") not in ("", "0")
            or settings.get("FI_PROVIDER") in TCP_PROVIDERS
        )
        if transport.is_tcp and survey.expects_rdma and not (is_wanted or self._has_stopped_job):
            self._has_stopped_job = True  # more lines arrive while the ranks are being killed
            names = hostlist(adapter.name for adapter in survey.adapters)
            raise TcpFallback(
                f"NCCL fell back to TCP on {self._hosts[node]}, which has RDMA adapters ({names}), "
                f"so the job was stopped. {_likely_cause(survey, settings)} To measure TCP on "
                "purpose, pass launcher.env.NCCL_NET=Socket."
            )

    def findings(self) -> Iterator[Finding]:
        on_tcp, unknown = [], []
        for node, (host, survey) in enumerate(zip(self._hosts, self._surveys, strict=True)):
            transport = self.by_node[node]
            has_rdma = survey.expects_rdma or any(one.is_active for one in survey.adapters)
            if transport.is_tcp and has_rdma:
                on_tcp.append(host)
            elif survey.placements and not transport.network:
                unknown.append(host)
        if on_tcp:
            message = f"NCCL used TCP on {hostlist(on_tcp)}, and not the RDMA adapters there."
            yield warning("tcp_transport", message)
        if unknown:
            message = (
                f"NCCL did not name its network on {hostlist(unknown)}, so a fallback to TCP would "
                "not have been noticed. Remove your NCCL_DEBUG settings, or set NCCL_DEBUG=INFO "
                "with INIT among the subsystems."
            )
            yield note("transport_unknown", message)


def _likely_cause(survey: Survey, settings: dict[str, str]) -> str:
    active = [adapter for adapter in survey.adapters if adapter.is_active]
    if not active:
        states = " or ".join(sorted({adapter.state for adapter in survey.adapters}))
        return f"Every port is {states}: check the cables and the subnet manager."
    if settings.get("provider") in TCP_PROVIDERS:
        return "Libfabric found only its TCP provider: check `fi_info` where the ranks run."
    if all(adapter.link_layer == "Unknown" for adapter in active):
        return (
            "These are EFA adapters, which NCCL reaches only through the aws-ofi-nccl plugin: put "
            "its folder and libfabric's in launcher.env.LD_LIBRARY_PATH."
        )
    if "no_verbs" in settings:
        return "NCCL could not load libibverbs: install rdma-core where the ranks run."
    if wanted := settings.get("NCCL_IB_HCA"):
        return f"NCCL_IB_HCA={wanted} may match no active adapter."
    return (
        "NCCL could open none of them. A container needs /dev/infiniband (MELLANOX_VISIBLE_DEVICES"
        "=all under pyxis, an RDMA resource under Kubernetes) and the package ibverbs-providers."
    )
