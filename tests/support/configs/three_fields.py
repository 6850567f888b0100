"""For an agent to import before it forks, and an R-GAT that takes its ranks for several nodes."""

import os

import numpy as np

from trainbench.workloads import dlrm, flux, rgat  # noqa: F401


class OnNodes(rgat.Rgat):
    """A node's copy of the features is NaN outside its own range, which would spoil the loss."""

    nodes: int

    def model(self):
        os.environ["LOCAL_WORLD_SIZE"] = str(int(os.environ["WORLD_SIZE"]) // self.nodes)
        return super().model()

    def open(self, folder):
        splits = super().open(folder)
        node = int(os.environ["RANK"]) // int(os.environ["LOCAL_WORLD_SIZE"])
        features = splits.train.graph.features
        for kind, rows in features.items():
            is_own = np.arange(len(rows)) * self.nodes // len(rows) == node
            features[kind] = np.where(is_own[:, None], rows, np.float16("nan"))
        return splits
