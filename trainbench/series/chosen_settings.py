"""The faster settings that a series chooses once it knows its GPUs, and the fallback from them.

They are kept beside the plan and not in it, so the plan and its identity stay as they were frozen.
"""

import logging
import signal
from collections.abc import Iterator, Sequence
from itertools import count
from typing import TYPE_CHECKING

from pydantic import Field

from trainbench.config.schema import OUT_OF_MEMORY, Config
from trainbench.config.speed import Settings, faster_settings, settings_text, with_settings
from trainbench.config.units import SIZE, parse_size
from trainbench.core.errors import TrainbenchError
from trainbench.core.findings import Finding, note
from trainbench.core.models import Stored
from trainbench.series.attempt import BEFORE_FALLBACK

if TYPE_CHECKING:
    from trainbench.launch.topology import Survey
    from trainbench.series.job import Series

# Everything that the attempts leave in a series' folder.
OF_ATTEMPTS = ("records", "result_*.txt", "attempts/[0-9]*", "monitoring", "power")

logger = logging.getLogger(__name__)


class ChosenSettings(Stored):
    settings: Settings = Field(default_factory=dict)
    ran_out_of_memory: bool = False  # then the plan's own settings apply
    repeated_runs: list[int] = Field(default_factory=list)  # those that had finished by then

    def applied_to(self, config: Config) -> Config:
        return config if self.ran_out_of_memory else with_settings(config, self.settings)

    def facts(self) -> dict[str, str]:
        is_used = self.settings and not self.ran_out_of_memory
        return {"chosen_settings": settings_text(self.settings)} if is_used else {}

    def findings(self) -> Iterator[Finding]:
        if self.ran_out_of_memory:
            yield note(
                "out_of_memory",
                f"A rank ran out of memory with {settings_text(self.settings)}, which trainbench "
                "had chosen for speed. The series started again with the plan's own settings. "
                f"The earlier attempts are in {BEFORE_FALLBACK}/, and do not count.",
            )
        elif self.settings:
            message = (
                f"The GPUs have memory to spare, so all runs use {settings_text(self.settings)}."
            )
            yield note("faster_settings", message)


def choose(series: "Series", surveys: Sequence["Survey"]) -> None:
    """Choose the settings for the nodes' memory, unless an earlier attempt has done so."""
    if series.chosen_file.exists() or series.logs():
        return
    gpu, host = _least(surveys, "gpu_memory"), _least(surveys, "memory", "memory_limit")
    _record(series, ChosenSettings(settings=faster_settings(series.config, gpu, host)))


def fall_back(series: "Series", error: TrainbenchError) -> bool:
    """If our choice ran out of memory, set all attempts aside. Returns whether it did."""
    chosen = series.chosen()
    if not (chosen and chosen.settings) or chosen.ran_out_of_memory:
        return False
    finished = list(series.logs())
    # The kernel kills a rank that exhausts the node's RAM while it builds the whole model.
    is_killed = getattr(error, "code", None) == -signal.SIGKILL
    may_lack_ram = is_killed and "zero" in chosen.settings and not finished
    if not (OUT_OF_MEMORY in str(error) or may_lack_ram):
        return False
    # The files move first, so that a driver that dies here cannot leave runs of both kinds.
    folders = (series.path / BEFORE_FALLBACK / str(number) for number in count(1))
    aside = next(folder for folder in folders if not folder.exists())
    for path in [path for pattern in OF_ATTEMPTS for path in series.path.glob(pattern)]:
        target = aside / path.relative_to(series.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
    _record(series, chosen.replace(ran_out_of_memory=True, repeated_runs=finished))
    return True


def _record(series: "Series", chosen: ChosenSettings) -> None:
    chosen.save(series.chosen_file)
    for finding in chosen.findings():
        logger.warning(finding.message)


def _least(surveys: Sequence["Survey"], *keys: str) -> float:
    """The smallest size that the nodes state under these keys, or 0 if a node states none."""

    def of_node(survey: "Survey") -> float:
        facts = survey.details | survey.system.hardware
        texts = (text for key in keys if SIZE.fullmatch(text := facts.get(key, "")))
        return min(filter(None, map(parse_size, texts)), default=0)

    return min(map(of_node, surveys))
