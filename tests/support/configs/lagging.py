import os
import time

from trainbench.workloads.llama import Llama


class Lagging(Llama):
    """Rank 1 takes LAG_S seconds longer in every step. A negative lag is an error."""

    def loss(self, model, batch):
        time.sleep(float(os.environ.get("LAG_S", 0)) if os.environ["RANK"] == "1" else 0)
        return super().loss(model, batch)
