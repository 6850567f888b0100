"""For an agent to import before it forks, and an R-GAT that takes its ranks for several nodes."""

import os

import numpy as np

from trainbench.workloads import dlrm, flux, rgat  # noqa: F401


class OnNodes(rgat.Rgat):
    """A node has two ranks, or one if their number is odd.

    Its copy of the features is NaN outside its own range, so reading there would spoil the loss.
    """

    def model(self):
        os.environ["LOCAL_WORLD_SIZE"] = "1" if int(os.environ["WORLD_SIZE"]) % 2 else "2"
        return super().model()

    def open(self, folder):
        splits = super().open(folder)
        per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        node, nodes = (int(os.environ[name]) // per_node for name in ("RANK", "WORLD_SIZE"))
        features = splits.train.graph.features
        for kind, rows in features.items():
            is_own = np.arange(len(rows)) * nodes // len(rows) == node
            features[kind] = np.where(is_own[:, None], rows, np.float16("nan"))
        return splits
