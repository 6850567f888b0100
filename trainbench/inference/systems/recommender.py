"""Serves a DLRM-DCNv2 that `trainbench run` has trained and saved."""

from typing import NoReturn

import torch

from trainbench.core.errors import BadInput
from trainbench.core.files import expanded
from trainbench.inference.datasets.recommendation import Pairs
from trainbench.inference.samples import Sample
from trainbench.inference.systems.pretrained import set_up_torch
from trainbench.workloads.dlrm import SAVED_SHAPE, load_saved

Features = tuple[torch.Tensor, torch.Tensor]  # dense features and ids, with a row for each pair


class Recommender:
    def __init__(
        self,
        model: str,
        benchmark: str = "dlrm_tiny",  # the one that trains the model, for the message without it
        dtype: str = "float32",
        threads: int | None = None,
        device: str = "auto",
    ) -> None:
        if not ((folder := expanded(model)) / SAVED_SHAPE).is_file():
            raise BadInput(
                f"There is no trained DLRM in {model} (system.model). Train one with: "
                f"trainbench run benchmark={benchmark} runs=1 benchmark.save={model}"
            )
        self.device, self.dtype = set_up_torch(dtype, threads, device)
        self.shape, self.network = load_saved(folder, self.device, self.dtype)

    def prepare(self, sample: Sample) -> Features:
        pairs, needed = sample.input, (self.shape.dense_features, tuple(self.shape.ids_per_table))
        if not isinstance(pairs, Pairs) or (pairs.dense_features, pairs.ids_per_table) != needed:
            raise BadInput("system.model was trained on other features than the data set has")
        dense, ids = map(torch.from_numpy, pairs.read())
        return dense.to(self.dtype), ids

    @torch.inference_mode()
    def predict(self, queries: list[Features]) -> list[torch.Tensor]:
        dense, ids = (torch.cat(part).to(self.device) for part in zip(*queries, strict=True))
        clicks = self.network(dense, ids).sigmoid().cpu()
        return list(clicks.split([len(rows) for rows, _ in queries]))


def refuse_hstu() -> NoReturn:
    raise BadInput(
        "trainbench cannot run DLRM v3's HSTU model. Put the reference's code, or your own, into a "
        "system as docs/reference/presets.md shows, and choose it with system=NAME."
    )
