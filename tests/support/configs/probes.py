"""Workloads that watch, or disturb, the training loop from inside."""

import math
import os
import sys
import time
from pathlib import Path

from trainbench.workloads.llama import Llama

WATCHING = []


class Watched(Llama):
    """Prints a line, in order with the log, whenever a data file is opened."""

    def model(self):
        if WATCHING:  # the FLOP count builds a second model after the run
            return super().model()
        WATCHING.append(True)

        def report(event, arguments):
            if event == "open" and str(arguments[0]).startswith(os.environ["TRAINBENCH_DATA"]):
                print("opened", time.time_ns() // 10**6, arguments[0], flush=True)

        sys.addaudithook(report)
        print("mapped", "tokens.bin" in Path("/proc/self/maps").read_text())
        print("loaded", sorted({"ray", "mlflow", "hydra"} & sys.modules.keys()))
        print("process", os.getpid(), flush=True)
        return super().model()


class Diverging(Llama):
    def loss(self, model, batch):
        started = getattr(model, "global_steps", 0) > 3
        return super().loss(model, batch) * (math.nan if started else 1)


class Skewed(Llama):
    """Each rank's wall clock is off by hours, and jumps once the run is under way."""

    def open(self, folder):
        true_ns, offset = time.time_ns, (int(os.environ["RANK"]) + 1) * 3600 * 10**9
        time.time_ns = lambda: true_ns() + offset
        time.time = lambda: time.time_ns() / 1e9
        return super().open(folder)


class Dozing(Llama):
    """Slow but alive, or with STUCK a rank that waits for ever."""

    def loss(self, model, batch):
        stuck = "STUCK" in os.environ and os.environ["RANK"] == "1" and model.global_steps > 2
        time.sleep(3600 if stuck else 0.5)
        return super().loss(model, batch)
