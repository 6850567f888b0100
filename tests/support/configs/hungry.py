"""A workload with the troubles that `bench` must tell apart. Rank 1 has them, and rank 0 waits."""

import os
import signal
from itertools import count
from pathlib import Path

import torch

from trainbench.scaling.bench import spec
from trainbench.workloads.llama import Llama

# A stand-in for the kernel's count of OOM kills. The agent imports this module before it forks.
spec.VMSTAT = Path("vmstat").absolute()
PASSES = count()


class Hungry(Llama):
    trouble: str = "none"
    largest_micro_batch: int = 1000

    def loss(self, model, batch):
        if os.environ["RANK"] == "1" and model.training and not next(model.parameters()).is_meta:
            self.make_trouble(len(next(iter(batch.values()))))
        return super().loss(model, batch)

    def make_trouble(self, micro_batch):
        with Path("passes").open("a") as log:
            log.write(f"{self.trouble} {os.getpid()}\n")
        if self.trouble == "refused" or micro_batch > self.largest_micro_batch:
            torch.empty(2**60, dtype=torch.uint8)
        if self.trouble == "oom_kill":
            spec.VMSTAT.write_text("oom_kill 1\n")
        if self.trouble in ("oom_kill", "other_kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.trouble == "holds_memory" and not next(PASSES):
            torch.ones(2**28, dtype=torch.uint8)
