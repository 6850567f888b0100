"""Rank functions that stand in for GPUs: two nodes on one machine, and made-up timelines."""

import os
import time
from unittest.mock import patch

import torch.distributed as dist

from trainbench.config.schema import Config
from trainbench.config.study import Net, Sweep
from trainbench.network import collectives, transfers
from trainbench.network.spec import PairsSpec, SweepSpec
from trainbench.scaling.profiler import _Profiler
from trainbench.training.group import join

SLOW_RANK = 4


def fabric_and_pairs(config: Config):
    """The rows of the fabric, and the links along and across the rails with one slow receiver."""
    device = join(config)
    resources = config.resources.replace(nodes=2, procs_per_node=config.ranks // 2)
    start_transfers = dist.batch_isend_irecv

    def delayed(operations):
        if dist.get_rank() == SLOW_RANK and operations[0].op is dist.irecv:
            time.sleep(0.1)
        return start_transfers(operations)

    with (
        patch.object(collectives, "join", return_value=device),
        patch.object(collectives, "MAX_FABRIC_BYTES", {"cpu": 2**22}),
        patch.object(transfers, "join", return_value=device),
        patch.object(transfers, "MAX_REPEATS", 1),
        patch.object(dist, "batch_isend_irecv", delayed),
    ):
        rows = collectives.sweep_fabric(SweepSpec(resources=resources, sweep=Sweep(iterations=1)))
        links = [
            transfers.measure(
                PairsSpec(resources=resources, net=Net(pair_size=64), across_rails=across)
            )
            for across in (False, True)
        ]
    return {"rows": rows, "links": links, "pxn_disabled": os.environ["NCCL_PXN_DISABLE"]}


def parts_from_timelines(config: Config):
    """Two steps in which rank 1 arrives 40 ms late, then the same with events lost on rank 1."""
    profiler = _Profiler.__new__(_Profiler)  # the split needs no model
    profiler.device = join(config)
    is_late = dist.get_rank() == 1
    arrival = 60_000 if is_late else 20_000
    kernel = {"ph": "X", "cat": "kernel", "args": {"correlation": 1}}
    events = [
        kernel | {"name": "gemm", "ts": 0, "dur": arrival},
        kernel | {"name": "ncclDevKernel_AllReduce", "ts": arrival, "dur": 70_000 - arrival},
    ]
    return [
        profiler.timeline_parts({"traceEvents": events[:kept] if is_late else events}, 2, 0)
        for kept in (2, 1, 0)
    ]
