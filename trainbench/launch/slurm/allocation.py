"""Finds the GPUs and CPUs of the Slurm allocation in which this process runs.

The controller is asked, because Slurm's variables are not enough: salloc sets none for `--gres`,
and none for the GPUs that come with `--exclusive`.
"""

import os
import re
from collections import Counter
from functools import cache
from typing import NamedTuple

from trainbench.launch.slurm import commands, gres


class Allocation(NamedTuple):
    gpus_per_node: int  # on the node that has the fewest
    step_gres: str  # the --gres with which a step gets those GPUs


def job_id() -> str:
    # The last task of an array has the array's own id, which would mean all of its tasks.
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array else os.environ["SLURM_JOB_ID"]


def cpus_per_node() -> int | None:
    """The CPUs on the node that has the fewest, from a list such as `72(x2),36`."""
    counts = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    return min(map(int, counts), default=None)


def current() -> Allocation:
    return _of_job(job_id())


@cache
def _of_job(job: str) -> Allocation:
    return parse(commands.output_of(["scontrol", "--details", "show", "job", job]))


def parse(details: str) -> Allocation:
    """Read the output of `scontrol --details show job`."""
    requests = dict(re.findall(r"(?m)^ *TresPer(Node|Task|Job|Socket)=(\S+)", details))
    # A step may name a type of GPU only if the job did.
    types = set(gres.gpus_in(",".join(requests.values())))
    kind = types.pop() if len(types) == 1 else ""
    held = re.findall(r"(?m)^ *Nodes=\S+ CPU_IDs=.* GRES=(\S*)", details)
    count = min((_usable_gpus(gres.gpus_in(node), kind) for node in held), default=0)
    # An exclusive job holds all of a node's GPUs, even if it asked for fewer.
    per_node = requests.get("Node", "")
    count = min(count, gres.gpus_in(per_node).total() or count)
    others = [entry for entry in gres.entries_of(per_node) if not gres.is_gpu(entry)]
    return Allocation(count, ",".join([gres.gpu_entry(kind, count), *others]))


def _usable_gpus(gpus: Counter[str], requested_type: str) -> int:
    types = [requested_type] if requested_type in gpus else gres.preferred_types(gpus)
    return gres.ranks_on(types[0], sum(gpus[kind] for kind in types)) if types else 0
