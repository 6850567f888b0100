"""Times each rank's steps, and the part of a step that the rank does without its peers.

Synchronous training makes all ranks' steps equally long. A slow rank shows only in work that
contains no collective: reading its input, and its first forward pass. Where that pass has
collectives, a few of its linear layers are timed in its place.

A step only leaves marks on a stopwatch. They are read later, so nothing waits for the device.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

from trainbench.training.deepspeed_internals import full_shape
from trainbench.training.spec import RankSteps
from trainbench.training.stopwatch import Stopwatch
from trainbench.training.trainer import Trainer
from trainbench.workloads import Batch

# Consecutive steps are merged into blocks, to keep within these limits for a rank and for a run.
MAX_BLOCKS, MAX_BLOCKS_OF_ALL_RANKS, MIN_BLOCKS = 256, 200_000, 16
READ_EVERY = 500  # steps; a long run must not pile up CUDA events
MAX_TIMED_LAYERS = 6
WORK_PER_FORWARD = 3  # a backward pass takes about twice as long as its forward pass

Lap = Literal["input", "forward", "other", "end"]  # what a mark is the end of


class Steps(NamedTuple):
    """The seconds of one step, or their sums over a block of steps."""

    steps: int
    whole: float
    input: float
    forward: float

    def plus(self, other: "Steps") -> "Steps":
        return Steps._make(a + b for a, b in zip(self, other, strict=True))


class StepRecorder:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._watches: list[tuple[Stopwatch, list[Lap]]] = []
        self._unread = 0
        self._is_in_first_forward = False
        blocks_per_rank = MAX_BLOCKS_OF_ALL_RANKS // trainer.ranks
        self._max_blocks = max(min(blocks_per_rank, MAX_BLOCKS), MIN_BLOCKS)
        self._times_layers = trainer.forward_has_collectives
        timed_share = self._time_layers() if self._times_layers else 1
        self._work_per_forward = WORK_PER_FORWARD * trainer.accumulation / timed_share
        trainer.after_forward = self._after_forward
        self.forget()

    def start(self) -> None:
        """Begin consecutive steps. What came between, such as an evaluation, is left out."""
        self._watches.append((watch := Stopwatch(self._trainer.device), []))
        watch.mark()

    def step(self, steps: Iterator[list[Batch]], lr: float) -> torch.Tensor:
        """Train on the next of `steps`, and return the loss."""
        batches = next(steps)
        self._mark("input")
        self._is_in_first_forward = True
        loss = self._trainer.train_on(batches, lr)
        self._mark("end")
        self._unread += 1
        return loss

    def read_old_marks(self) -> None:
        """Now and then, read the marks that the device is certain to have passed."""
        if self._unread >= READ_EVERY:
            newest = self._watches.pop()
            self.read()
            self._watches.append(newest)
            self.start()

    def read(self) -> list[Steps]:
        """Return each step since the last reading. This waits for the device."""
        steps = []
        for watch, laps in self._watches:
            seconds = dict.fromkeys(laps, 0.0)
            for lap, length in zip(laps, watch.laps(), strict=True):
                seconds[lap] += length
                if lap == "end":
                    whole = sum(seconds.values())
                    steps.append(Steps(1, whole, seconds["input"], seconds.get("forward", 0)))
                    seconds = dict.fromkeys(seconds, 0.0)
        self._watches, self._unread = [], 0
        for step in steps:
            self._add(step)
        return steps

    def forget(self) -> None:
        """Leave the steps that have been read out of the summary."""
        self._blocks: list[Steps] = []
        self._block_steps = 1

    def summary(self) -> RankSteps:
        self.read()
        return RankSteps(
            steps=[block.steps for block in self._blocks],
            step_us=[round(1e6 * block.whole / block.steps) for block in self._blocks],
            input_us=[round(1e6 * block.input / block.steps) for block in self._blocks],
            forward_us=[round(1e6 * block.forward / block.steps) for block in self._blocks],
            work_per_forward=self._work_per_forward,
        )

    def _add(self, step: Steps) -> None:
        blocks = self._blocks
        if len(blocks) == self._max_blocks and blocks[-1].steps == self._block_steps:
            merged = [a.plus(b) for a, b in zip(blocks[::2], blocks[1::2], strict=False)]
            blocks[: 2 * len(merged)] = merged
            self._block_steps *= 2
        if blocks and blocks[-1].steps < self._block_steps:
            blocks[-1] = blocks[-1].plus(step)
        else:
            blocks.append(step)

    def _mark(self, lap: Lap) -> None:
        watch, laps = self._watches[-1]
        watch.mark()
        laps.append(lap)

    def _mark_in_first_forward(self, lap: Lap) -> None:
        if self._is_in_first_forward:
            self._mark(lap)

    def _after_forward(self) -> None:
        if not self._times_layers:
            self._mark_in_first_forward("forward")
        self._is_in_first_forward = False

    def _time_layers(self) -> float:
        """Time a few linear layers, and return their share of all linear layers' weights.

        DeepSpeed gives experts and tensor-parallel layers other classes, so these layers have no
        collective inside, and do the same work on every rank.
        """
        model = self._trainer.engine.module
        layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
        # A hook inside a compiled block would split its graph.
        compiled = self._trainer.workload.compiled_parts(model) if self._trainer.compiled else []
        inside_compiled = {layer for part in compiled for layer in part.modules()}
        timed = [layer for layer in layers if layer not in inside_compiled]
        timed = timed[:: math.ceil(len(timed) / MAX_TIMED_LAYERS) or 1]
        for layer in timed:
            # ZeRO-3's hooks gather and release the weights, so ours go inside them.
            layer.register_forward_pre_hook(lambda *_: self._mark_in_first_forward("other"))
            layer.register_forward_hook(
                lambda *_: self._mark_in_first_forward("forward"), prepend=True
            )
        return _weights(timed) / _weights(layers) if timed else 1


def _weights(layers: list[torch.nn.Linear]) -> int:
    return sum(full_shape(layer.weight).numel() for layer in layers)
