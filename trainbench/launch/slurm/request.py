"""What a new job asks Slurm for: the GPUs of the nodes that it may get, with cores and memory."""

import argparse
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trainbench.config.launcher import Resources, Slurm
from trainbench.core.errors import BadInput, TrainbenchError
from trainbench.launch.slurm import commands, gres

# The options of sbatch and srun that bear on a job's nodes, GPUs, cores and memory.
SHORT_FLAGS = {
    "partition": "-p",
    "nodelist": "-w",
    "exclude": "-x",
    "constraint": "-C",
    "clusters": "-M",
    "gpus": "-G",
    "cpus-per-task": "-c",
}
GPU_OPTIONS = {"gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"}
CPU_OPTIONS = {"cpus-per-task", "cpus-per-gpu"}
MEMORY_OPTIONS = {"mem", "mem-per-cpu", "mem-per-gpu"}
OTHER_OPTIONS = {"ntasks-per-node", "sockets-per-node"}
# sinfo also counts the cores and memory that a site keeps for the system, which no job can get.
ALLOCATABLE_SHARE = 0.9
WHOLE_NODE = None, "0"  # --exclusive grants all of a node's cores, and --mem=0 all of its memory
# The end of a partition's name, with * for the default one, and its [[DAYS-]HOURS:]MINUTES:SECONDS.
PARTITION_TIME = re.compile(r"(?m)(\*?)\|(?:(\d+)-)?(?:(\d+):)?(\d+):\d+$")


class Node(NamedTuple):
    name: str
    gpus: Counter[str]  # by type
    cpus: int  # hardware threads
    threads_per_core: int
    memory_mb: int
    features: list[str]
    in_default_partition: bool


def settings_of(resources: Resources) -> Slurm:
    assert isinstance(resources.launcher, Slurm)
    return resources.launcher


def options_in(flags: Sequence[str]) -> dict[str, str]:
    """The values of the options above, in a user's own flags for sbatch or srun."""
    if not flags:
        return {}
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in {*SHORT_FLAGS, *GPU_OPTIONS, *CPU_OPTIONS, *MEMORY_OPTIONS, *OTHER_OPTIONS}:
        spellings = filter(None, [f"--{name}", SHORT_FLAGS.get(name)])
        parser.add_argument(*spellings, dest=name, nargs="?")
    known, _ = parser.parse_known_args(flags)
    return {name: value for name, value in vars(known).items() if value}


def list_nodes(*filters: str, cluster: str | None = None) -> list[Node]:
    """The nodes that pass these options of sinfo, once for each partition that they are in."""
    command = ["sinfo", "-h", "-N", *filters, "-o", "%N|%P|%G|%c|%Z|%m|%f"]
    try:
        lines = commands.output_of(command, cluster).splitlines()
    except TrainbenchError:
        if commands.is_configured():
            raise
        return []  # not a login node; sbatch reports that once the config has been checked
    return [_node_of(line) for line in lines if "|" in line]  # the others name the cluster


def _node_of(line: str) -> Node:
    name, partition, resources, cpus, threads, memory, features = line.split("|")
    sizes = int(cpus), int(threads), int(memory)
    return Node(name, gres.gpus_in(resources), *sizes, features.split(","), partition[-1:] == "*")


def meets(constraint: str, features: list[str]) -> bool:
    """Whether a node with these features could be part of a job with this `--constraint`."""
    if re.search(r"[\[(*!]", constraint):  # the job's nodes may differ, so any feature will do
        return not set(re.findall(r"[\w.-]+", constraint)).isdisjoint(features)
    return any(set(re.split("[&,]", term)) <= set(features) for term in constraint.split("|"))


class JobRequest:
    """Works out the request for some resources. It calls sinfo only if `may_ask` is true."""

    def __init__(self, resources: Resources, *, may_ask: bool) -> None:
        self._resources, self._settings, self._may_ask = resources, settings_of(resources), may_ask
        # The user's options, from the weakest source to the strongest.
        variables = (name for name in os.environ if name.startswith("SBATCH_"))
        self._given = {commands.option_of(name): os.environ[name] for name in variables}
        keys = self._settings.model_dump(include=set(SHORT_FLAGS), exclude_none=True)
        self._given |= keys | options_in(self._settings.sbatch)

    def gpus_per_node(self) -> int:
        """The GPUs that the user has asked for, or else those that the nodes have."""
        if stated := self._settings.gpus_per_node or self._gpus_in_options():
            return stated
        if self._settings.gpus_per_node == 0 or self._resources.device == "cpu":
            return 0
        return self._offered_gpus(self._eligible_nodes())[1]

    def gpu_type(self) -> str | None:
        """The type of GPU that the job would get, if Slurm's GRES leave no doubt."""
        if self._settings.gpu_type:
            return self._settings.gpu_type
        kinds = {kind for node in self._eligible_nodes() for kind in node.gpus}
        return (kinds.pop() or None) if len(kinds) == 1 else None

    def max_minutes(self) -> int | None:
        """The longest time limit that all of the job's partitions allow, if any has a maximum."""
        if not self._may_ask:
            return None
        named = self._given.get("partition")
        sinfo = ["sinfo", "-h", *([f"--partition={named}"] if named else []), "-o", "%P|%l"]
        rows = PARTITION_TIME.findall(commands.run(sinfo, "", self._given.get("clusters")).stdout)
        limits = (
            1440 * int(days or 0) + 60 * int(hours or 0) + int(minutes)
            for is_default, days, hours, minutes in rows
            if named or is_default
        )
        return min(limits, default=None)

    def options(self) -> dict[str, object]:
        """The options of sbatch for GPUs, cores and memory. Those that are None are left out."""
        settings, resources = self._settings, self._resources
        kind, count = settings.gpu_type, settings.gpus_per_node
        finds_gpus = count is None and resources.device == "cuda" and not self._gpus_in_options()
        nodes = self._eligible_nodes() if finds_gpus or not settings.exclusive else []
        if finds_gpus and (offered := self._offered_gpus(nodes))[1]:
            kind, count = offered[0], resources.local_ranks
        gpus = count or self._gpus_in_options()
        cpus, memory = WHOLE_NODE if settings.exclusive else self._share_of(nodes, kind, gpus)
        options: dict[str, object] = {
            "cpus-per-task": settings.cpus_per_node or self._unless_given(CPU_OPTIONS, cpus),
            "mem": settings.memory or self._unless_given(MEMORY_OPTIONS, memory),
        }
        if count:
            # The user's own --gres, for a local disk say, would replace ours.
            other_gres = "gres" in self._given and not gres.gpus_in(self._given["gres"])
            entry = gres.gpu_entry(kind, count)
            if other_gres:
                options["gpus-per-node"] = entry.removeprefix("gpu:")
            else:
                options["gres"] = entry
        return options

    def _unless_given(self, options: set[str], default: object) -> object:
        return default if options.isdisjoint(self._given) else None

    def _gpus_in_options(self) -> int:
        """The GPUs per node that `launcher.sbatch` or an SBATCH_* variable asks for."""

        def gpus(option: str) -> int:
            values = filter(None, self._given.get(option, "").split(","))
            return gres.gpus_in(",".join(f"gpu:{value}" for value in values)).total()

        def per_node(option: str) -> int:
            return int(text) if (text := self._given.get(option, "")).isdecimal() else 1

        return (
            gres.gpus_in(self._given.get("gres", "")).total()
            or gpus("gpus-per-node")
            or gpus("gpus-per-task") * per_node("ntasks-per-node")
            or gpus("gpus-per-socket") * per_node("sockets-per-node")
            or gpus("gpus") // self._resources.nodes
        )

    def _eligible_nodes(self) -> list[Node]:
        if not self._may_ask:
            return []
        given, cluster = self._given, self._given.get("clusters")
        filters = {"--partition": given.get("partition"), "--nodes": given.get("nodelist")}
        words = [f"{flag}={value}" for flag, value in filters.items() if value]
        nodes = list_nodes(*words, cluster=cluster)
        if not given.get("partition"):
            nodes = [node for node in nodes if node.in_default_partition] or nodes
        if constraint := given.get("constraint"):
            nodes = [node for node in nodes if meets(constraint, node.features)]
        by_name = {node.name: node for node in nodes}
        if exclude := given.get("exclude"):
            for node in list_nodes(f"--nodes={exclude}", cluster=cluster):
                by_name.pop(node.name, None)
        return list(by_name.values())

    def _offered_gpus(self, nodes: list[Node]) -> tuple[str | None, int]:
        """The type of GPU to name, if one must be named, and how many each node can give."""
        resources, wanted = self._resources, self._settings.gpu_type
        present = sum((node.gpus for node in nodes), Counter[str]())
        if not present:
            return wanted, 0
        if wanted and wanted not in present:
            raise BadInput(f"launcher.gpu_type is {wanted}, and the nodes have {_listed(present)}.")
        counts = {
            kind: sorted(gres.ranks_on(kind, node.gpus[kind]) for node in nodes)
            for kind in ([wanted] if wanted else gres.preferred_types(present))
        }
        # The most GPUs of each type that enough nodes have. Slurm refuses too many nodes itself.
        needed = min(resources.nodes, len(nodes))
        offers = {kind: each[-needed] for kind, each in counts.items() if each[-needed]}
        if not offers:
            raise BadInput(
                f"The job needs {resources.nodes} nodes, and fewer than that have GPUs of one "
                "type. Lower nodes, choose another launcher.partition, or pass device=cpu."
            )
        enough = [kind for kind in offers if offers[kind] >= (resources.procs_per_node or 1)]
        if len(enough) > 1:
            raise BadInput(
                f"The job could get GPUs of several types: {_listed(enough)}. Choose with "
                "launcher.gpu_type or launcher.constraint, or pass device=cpu."
            )
        kind = max(offers, key=offers.__getitem__)
        return wanted or (kind if len(present) > 1 else None), offers[kind]

    def _share_of(self, nodes: list[Node], kind: str | None, gpus: int) -> tuple[int, str | None]:
        """The CPUs and memory for part of a node: the GPUs' share, or else a core per rank."""
        ranks = self._resources.local_ranks
        fitting = [n for n in nodes if 0 < gpus <= (n.gpus[kind] if kind else n.gpus.total())]
        if not fitting:
            return ranks * min((node.threads_per_core for node in nodes), default=1), None
        share = ALLOCATABLE_SHARE * gpus
        cpus = int(share * min(node.cpus / node.gpus.total() for node in fitting))
        megabytes = int(share * min(node.memory_mb / node.gpus.total() for node in fitting))
        return max(cpus, ranks), f"{megabytes}M" if megabytes else None


def _listed(kinds: Iterable[str]) -> str:
    return ", ".join(sorted(kind or "untyped" for kind in kinds))
