"""What was observed during one run of a series or one launch of `bench`, and the findings on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from trainbench.core.errors import BadInput, NewerFormat
from trainbench.core.files import write_atomically
from trainbench.core.findings import Finding, warning
from trainbench.core.models import Stored
from trainbench.disturbance.drift import Pace, drift, pace_of_log
from trainbench.disturbance.interference import Loss, interference, losses_of
from trainbench.disturbance.stragglers import Lag, lags_of, stragglers
from trainbench.launch.protocol import Load
from trainbench.rules.mllog import Log
from trainbench.training.spec import RankSteps

CACHED_FILES = 128


class Monitoring(Stored):
    on_gpus: bool
    hosts: list[str] = Field(min_length=1)  # in the order of their ranks
    loads: list[Load] = Field(default_factory=list)  # of each node, while the clock ran
    ranks: list[RankSteps] = Field(default_factory=list)  # a wrapped command has none

    @model_validator(mode="after")
    def _ranks_have_the_same_blocks(self) -> Self:
        lists = ((r.steps, r.step_us, r.input_us, r.forward_us) for r in self.ranks)
        if len({len(one) for of_rank in lists for one in of_rank}) > 1:
            raise ValueError("the ranks' lists differ in length")
        return self

    def save(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, self.model_dump_json() + "\n")  # indents would triple its size

    @cached_property
    def losses(self) -> list[Loss]:
        return losses_of(self.loads)

    @cached_property
    def lags(self) -> list[Lag]:
        return lags_of(self.ranks, self.hosts)


@dataclass(frozen=True)
class Monitored:
    """The runs or launches behind one figure, by their names, in the order in which they ran."""

    runs: Mapping[str, Monitoring]
    damaged: Sequence[Finding] = ()
    logs: Mapping[str, Log] = field(default_factory=dict)  # these stand in for missing step times

    def paces(self) -> list[Pace]:
        """The ranks' steps are equally long, so the first rank's stand for all."""
        return [
            Pace(name, [time / 1e6 for time in run.ranks[0].step_us], run.ranks[0].steps)
            if run.ranks
            else pace_of_log(name, self.logs.get(name, Log()))
            for name, run in self.runs.items()
        ]

    def findings(self) -> list[Finding]:
        runs = self.runs.values()
        on_gpus = any(run.on_gpus for run in runs)
        return [
            *interference([run.losses for run in runs]),
            *stragglers([run.lags for run in runs], on_gpus=on_gpus),
            *drift(self.paces(), on_gpus=on_gpus),
            *self.damaged,
        ]


def load_all(paths: Mapping[str, Path], logs: Mapping[str, Log] | None = None) -> Monitored:
    """Load the files that exist. Earlier releases wrote none, and neither does a killed driver."""
    runs, damaged = {}, []
    for name, path in paths.items():
        try:
            status = path.stat()
            runs[name] = _loaded(path, status.st_ino, status.st_mtime_ns)
        except FileNotFoundError:
            continue
        except NewerFormat:
            raise
        except BadInput:
            message = f"It is not known whether {name} was disturbed: the file is damaged."
            damaged.append(warning("unmonitored", message, f"{path.parent.name}/{path.name}"))
    return Monitored(runs, damaged, logs or {})


@lru_cache(CACHED_FILES)
def _loaded(path: Path, *_version: int) -> Monitoring:
    """The driver reads every run's file again after each run, so they are cached."""
    return Monitoring.load(path)
