import os
import time

from trainbench.workloads.llama import Llama


class Lagging(Llama):
    """Rank 1 is slow in every step. A negative lag is an error."""

    lag_s: float

    def loss(self, model, batch):
        time.sleep(self.lag_s if os.environ["RANK"] == "1" else 0)
        return super().loss(model, batch)
