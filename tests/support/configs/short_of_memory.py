"""A workload that runs out of memory at a large micro-batch, but only from its second run on."""

import os

from trainbench.workloads.llama import Llama


class ShortOfMemory(Llama):
    def loss(self, model, batch):
        if len(batch["tokens"]) > 2 and os.environ["TRAINBENCH_RUN_INDEX"] != "0":
            raise MemoryError
        return super().loss(model, batch)
