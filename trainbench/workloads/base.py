"""The interface that every workload implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from trainbench.core.errors import BadInput
from trainbench.core.models import Frozen

Batch = dict[str, torch.Tensor]
Indices = NDArray[np.int64]


class Samples(Protocol):
    """A data set that is read by index.

    If its samples are randomly augmented, also define `drawn(indices, seed) -> Batch`. Training
    then calls that in place of indexing.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, indices: Indices, /) -> Batch:
        """The samples at these positions, as one batch on the CPU."""


class Splits(NamedTuple):
    train: Samples
    eval: Samples


class Workload(Frozen, ABC):
    """Subclass this. Annotated fields are the options that the benchmark's file sets."""

    # Entries of a batch that keep their floating-point type, whatever the model's precision.
    exact: ClassVar[tuple[str, ...]] = ()
    in_order: ClassVar[bool] = False  # for training samples that are stored shuffled
    random_evaluation: ClassVar[bool] = False  # whether evaluations also call `drawn`
    steady_shapes: ClassVar[bool] = False  # whether its layers see the same shapes in every step
    read_ahead: ClassVar[bool] = False  # prefetch in a thread, if samples are slow to read
    partitions: ClassVar[bool] = False  # whether model() works under `deepspeed.partitioned`
    causal: ClassVar[bool] = False  # whether attention that is written as plain matmuls is causal

    @abstractmethod
    def model(self) -> torch.nn.Module:
        """A new model. Torch is already seeded."""

    @abstractmethod
    def synthetic(self, size: int) -> Batch:
        """A new random batch that costs what a real one does, for the warm-up and for `bench`."""

    @abstractmethod
    def open(self, folder: Path) -> Splits:
        """Open the prepared data. This counts towards the time to train."""

    @abstractmethod
    def loss(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        """The mean loss over the batch."""

    @abstractmethod
    def evaluate(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        """One number, or one row of numbers, per sample."""

    def model_on(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        """A new model, for a workload that builds it faster where it is going to be trained."""
        return self.model()

    def countable_model(self) -> torch.nn.Module:
        """The model whose FLOPs are counted. It is built on the meta device."""
        return self.model()

    def file_problems(self, folder: Path) -> Iterable[str]:
        """A sentence on each missing or unsuitable file of a data set that is read in place.

        This is called before the job is queued, so read headers and listings, and no samples.
        """
        return []

    def load(self, model: torch.nn.Module, folder: Path) -> None:
        """Put pretrained weights into the new model. This is not timed, so read no samples."""

    def index(self, folder: Path, seed: int) -> None:
        """Work out the order of the samples, before `open`. This is not timed.

        MLPerf's rules let it read metadata, such as the lengths of documents, but no samples.
        """

    def save(self, weights: dict[str, torch.Tensor], to: Path, folder: Path) -> None:
        """Write the trained model's state into `to`. `folder` has the prepared data."""
        torch.save(weights, to / "model.pt")

    def sharded_parameters(self, model: torch.nn.Module) -> list[torch.nn.Parameter]:
        """Parameters that only this rank has, outside `model.parameters()` and on its device.

        Their gradients must be those of the mean loss of all ranks.
        """
        return []

    def sharded_state(self, model: torch.nn.Module) -> dict[str, torch.Tensor]:
        """The sharded parameters by name, whole on rank 0, for `save`. Every rank calls this."""
        return {}

    def recompute(self, model: torch.nn.Module) -> None:
        """Make the model recompute its activations, for `benchmark.deepspeed.recompute`."""
        raise BadInput(f"{type(self).__name__} cannot recompute its activations.")

    def split_sequences(self, model: torch.nn.Module, size: int) -> None:
        """Make the model one of `size` neighbouring ranks that are given the same batches."""
        raise BadInput(f"{type(self).__name__} does not support sequence parallelism.")

    def divisible(self) -> dict[str, int]:
        """The number that each supported kind of parallelism must divide, by its key."""
        return {}

    def after_step(self, model: torch.nn.Module) -> None:
        """Update buffers after the optimiser's step."""

    def hyperparameters(self) -> dict[str, Any]:
        """Further values to log, by MLLOG key."""
        return {}

    def compiled_parts(self, model: torch.nn.Module) -> list[torch.nn.Module]:
        """What `benchmark.compile` hands to torch.compile."""
        return [model]

    def tokens_per_sample(self) -> int | None:
        """For the result's tokens per second, where samples are made of tokens."""
        return None

    def flops_per_sample(self) -> float | None:
        """The FLOPs of a forward and a backward pass, to replace the automatic count."""
        return None

    def quality(self, rows: torch.Tensor) -> float:
        """The metric, from the rows of all evaluation samples in their order."""
        return rows.mean().item()
