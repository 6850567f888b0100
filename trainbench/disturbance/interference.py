"""Finds the time that a job lost to other processes on its cores or its GPUs.

On the cores that takes two things at once: the ranks waited for a core, and something that is not
part of the job used those cores for long enough to explain it. So neither a busy neighbour on other
cores counts, nor a job whose own threads wait for each other.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from trainbench.core.findings import Finding, warning
from trainbench.core.ranges import hostlist, parse_ranges, ranges
from trainbench.disturbance.significance import MIN_LOST_S
from trainbench.launch.protocol import CoreUse, Load
from trainbench.report.text import printable

Cause = Literal["cores", "gpus", "hypervisor"]
# The share of the time on the clock from which a loss is reported. A virtual machine always loses a
# little to its hypervisor, whenever an idle CPU is woken.
MIN_SHARE: dict[Cause, float] = {"cores": 0.1, "gpus": 0.05, "hypervisor": 0.2}
MIN_SHARE_TO_NAME = 0.2  # of the CPU time that other processes used
MAX_NAMED = 3


class Loss(NamedTuple):
    """What one host lost to one cause in one run."""

    host: str
    cause: Cause
    seconds: float
    clock_s: float  # the length of the run
    processes: Sequence[str] = ()  # the names of those that could be seen
    gpus: Sequence[int] = ()


def losses_of(loads: Sequence[Load]) -> list[Loss]:
    by_kernel = defaultdict(list)
    for load in loads:
        if load.cores:
            by_kernel[load.cores.kernel or load.host].append(load.cores)
    losses: list[Loss] = []
    for load in loads:
        if cores := load.cores:
            losses += _core_losses(load, cores, by_kernel[cores.kernel or load.host])
        if shared := [g for g in load.shared_gpus if g.others_s > MIN_SHARE["gpus"] * load.seconds]:
            losses.append(
                Loss(
                    load.host,
                    "gpus",
                    seconds=min(max(gpu.others_s for gpu in shared), load.seconds),
                    clock_s=load.seconds,
                    processes=[name for gpu in shared for name in gpu.programs],
                    gpus=[gpu.index for gpu in shared],
                )
            )
    return losses


def _core_losses(load: Load, cores: CoreUse, same_kernel: list[CoreUse]) -> Iterator[Loss]:
    """Nodes that are containers on one machine see each other's ranks as unknown processes."""
    cpus = parse_ranges(cores.cpus)
    ours = [node for node in same_kernel if parse_ranges(node.cpus) & cpus]
    foreign_s = max(cores.busy_s - sum(node.own_s for node in ours), 0)
    waited_s = sum(node.waited_s for node in ours)
    explained = min(foreign_s / waited_s, 1) if waited_s else 0
    names = [name for name, used in cores.others.items() if used >= MIN_SHARE_TO_NAME * foreign_s]
    yield Loss(load.host, "cores", explained * cores.longest_wait_s, load.seconds, names)
    stolen = cores.stolen_s / (cores.stolen_s + cores.busy_s) if cores.stolen_s else 0
    # On an idle machine a little stolen time is a large share, so the share has a second limit.
    yield Loss(load.host, "hypervisor", min(stolen * load.seconds, cores.stolen_s), load.seconds)


def interference(runs: Sequence[Sequence[Loss]]) -> Iterator[Finding]:
    """Give a warning for each cause that took a material share of all the runs' time."""
    clock_s = sum(max(loss.clock_s for loss in run) for run in runs if run)
    for cause, min_share in MIN_SHARE.items():
        by_run = [[loss for loss in run if loss.cause == cause] for run in runs]
        # In synchronous training, all ranks lose as much time as the node that loses most.
        lost_s = sum(max(loss.seconds for loss in run) for run in by_run if run)
        if lost_s >= max(min_share * clock_s, MIN_LOST_S):
            losses = (loss for run in by_run for loss in run)
            large = [loss for loss in losses if loss.seconds >= min_share * loss.clock_s]
            yield warning("interference", _message(cause, large, lost_s / clock_s))


def _message(cause: Cause, losses: list[Loss], share: float) -> str:
    hosts = hostlist(loss.host for loss in losses)
    names = Counter(printable(name) for loss in losses for name in loss.processes)
    named = ", ".join(name for name, _ in names.most_common(MAX_NAMED))
    who = f"Other processes ({named or 'not visible to this job'})"
    if cause == "cores":
        return f"{who} kept ranks on {hosts} waiting for a core for {share:.0%} of the time."
    if cause == "gpus":
        gpus = ranges(gpu for loss in losses for gpu in loss.gpus)
        return f"{who} computed on GPU {gpus} of {hosts} for {share:.0%} of the time."
    return f"The hypervisor gave {share:.0%} of the CPU time of {hosts} to other virtual machines."
