"""The clock that times a run, writes its MLLOG lines and stops all ranks together."""

import math
import os
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

from trainbench.config.benchmark import RUN_VARIABLE, RunSpec
from trainbench.core.errors import BadInput
from trainbench.rules.mllog import format_line


class Clock:
    """Times one run and writes its MLLOG. Every rank makes the same calls; rank 0 prints.

    Create it before the model, because the time allowed for initialisation starts here.
    """

    def __init__(self, spec: RunSpec | None = None) -> None:
        if spec is None and RUN_VARIABLE not in os.environ:
            raise BadInput(f"{RUN_VARIABLE} is not set. Start this script with `trainbench run`.")
        self.spec = spec or RunSpec.model_validate_json(os.environ[RUN_VARIABLE])
        if self.spec.target is None:
            raise BadInput("Clock needs benchmark.target. An official benchmark logs for itself.")
        self.seed, self._target = self.spec.seed, self.spec.target
        self.stopped = False
        self._is_rank_zero = os.environ.get("RANK", "0") == "0"
        # All times come from rank 0's monotonic clock, so clock skew and NTP jumps change none.
        self._epoch_ns = time.time_ns() - time.monotonic_ns()
        self._init_start_ms = self._now_ms()
        self.log("init_start", time_ms=self._init_start_ms)
        self.log("submission_benchmark", self.spec.benchmark)
        self.log("submission_division", self.spec.division)
        self.log("seed", self.seed)
        if self.spec.global_batch_size:
            self.log("global_batch_size", self.spec.global_batch_size)

    def log(self, key: str, value: Any = None, time_ms: int | None = None, **metadata: Any) -> None:
        self._write({key: value}, metadata, time_ms)

    def _write(
        self, events: dict[str, Any], metadata: dict[str, Any], time_ms: int | None = None
    ) -> None:
        """Log the events in one write, because each write wakes the agent and the driver."""
        if self._is_rank_zero:
            now = time_ms or self._now_ms()
            lines = (format_line(key, value, metadata, now) for key, value in events.items())
            sys.stdout.write("".join(lines))
            sys.stdout.flush()

    def start(self) -> None:
        """Start the timed part of the run. Call it before anything touches the data set."""
        _barrier()
        # Initialisation beyond the allowed time counts as training, so run_start is backdated.
        allowed_until = self._init_start_ms + round(self.spec.init_limit_s * 1000) - 1
        now = self._now_ms()
        overrun_ms = max(now - allowed_until, 0)
        self.log("init_stop", time_ms=now - overrun_ms, overrun_ms=overrun_ms)
        self.log("run_start", time_ms=now - overrun_ms)
        _barrier()  # no rank may start before rank 0 has read the time
        self.log("block_start", samples_count=0)

    def evaluating(self, samples: int, **metadata: Any) -> None:
        """Log the start of an evaluation. Calling this is optional."""
        _synchronise_device()
        self.log("eval_start", samples_count=samples, **metadata)

    def stops_at(self, quality: float, samples: int, **metadata: Any) -> bool:
        """Record an evaluation. True on all ranks if rank 0's quality is on target or NaN."""
        quality = _from_rank_zero(float(quality))
        self._write(
            {"eval_accuracy": quality, "eval_stop": None}, {"samples_count": samples, **metadata}
        )
        if not math.isfinite(quality):
            self.give_up(samples, "the quality is not a finite number")
        elif self._target.is_met_by(quality):
            self._stop(samples, status="success")
        return self.stopped

    def give_up(self, samples: int, reason: str = "the training ended short of the target") -> None:
        """End the run as not converged, unless it has already stopped."""
        if not self.stopped:
            self._stop(samples, status="aborted", reason=reason)

    def _stop(self, samples: int, **metadata: Any) -> None:
        _barrier()
        self.stopped, now = True, self._now_ms()
        self.log("block_stop", time_ms=now, samples_count=samples)
        self.log("run_stop", time_ms=now, samples_count=samples, **metadata)

    def _now_ms(self) -> int:
        return (self._epoch_ns + time.monotonic_ns()) // 1_000_000


def _synchronise_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _collective_tensor(value: float) -> torch.Tensor:
    on_gpu = dist.get_backend() == "nccl"
    return torch.tensor([value], dtype=torch.float64, device="cuda" if on_gpu else "cpu")


def _barrier() -> None:
    _synchronise_device()
    if dist.is_initialized():
        dist.all_reduce(_collective_tensor(0))
        _synchronise_device()


def _from_rank_zero(value: float) -> float:
    if not dist.is_initialized():
        return value
    tensor = _collective_tensor(value)
    dist.broadcast(tensor, src=0)
    return tensor.item()
