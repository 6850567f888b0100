"""A benchmark's folder, and the plan that is frozen in it before anything starts."""

import importlib.util
import re
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from trainbench.config.compose import compose_inference
from trainbench.config.folders import python_sources
from trainbench.config.inference import Inference
from trainbench.config.overrides import axes_of
from trainbench.core.errors import BadInput
from trainbench.core.files import expanded, out_folder
from trainbench.core.models import Stored
from trainbench.inference.loadgen.logs import DETAIL, SUMMARY
from trainbench.inference.result import ANSWERS, RESULT, SERVICES

PLAN, TESTS, PLOT = "inference.json", "tests", "latency.svg"
SCRIPT, DRIVER_LOG, SERVER_LOG, SYSTEM_LOG = "job.sbatch", "driver.log", "server.log", "system.log"
OWN_FILES = [PLAN, TESTS, PLOT, RESULT, ANSWERS, SERVICES, SUMMARY, DETAIL]
OWN_FILES += [SCRIPT, DRIVER_LOG, SERVER_LOG, SYSTEM_LOG]


class Plan(Stored):
    id: str
    config: Inference
    sources: dict[str, str]  # the user's Python files
    overrides: list[str] = Field(default_factory=list)  # that repeat this one benchmark
    config_dirs: list[Path] = Field(default_factory=list)


@dataclass(frozen=True)
class Benchmark:
    folder: Path
    plan: Plan

    def check_unused(self) -> None:
        if taken := next(filter(Path.exists, (self.folder / name for name in OWN_FILES)), None):
            raise BadInput(f"{taken} would be overwritten. Choose another out=.")

    def create(self) -> None:
        self.check_unused()
        try:
            (self.folder / TESTS).mkdir(parents=True)  # fails for the second of two who race
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise BadInput(f"Cannot use {self.folder}: {error.strerror}. Change out=.") from error
        self.plan.save(self.folder / PLAN)

    def discard(self) -> None:
        """So that a corrected command can use the same out=."""
        shutil.rmtree(self.folder / TESTS)
        for name in OWN_FILES:
            (self.folder / name).unlink(missing_ok=True)
        with suppress(OSError):  # it holds files of the user's
            self.folder.rmdir()


def planned(overrides: Sequence[str], config_dirs: Sequence[Path]) -> list[Benchmark]:
    """One benchmark, or with lists among the overrides one for each combination."""
    if not all(map(importlib.util.find_spec, ("mlperf_loadgen", "aiohttp"))):
        raise BadInput("LoadGen is not installed. In the checkout, run: pip install '.[infer]'")
    folders = [expanded(folder).absolute() for folder in config_dirs]
    default = out_folder(None, "infer")
    benchmarks = []
    axes = axes_of(overrides, "infer")
    if axes.options:
        raise BadInput(f"Write {next(iter(axes.options))} without `infer.` before it.")
    for number, values in enumerate(axes.points(), start=1):
        own = axes.overrides(values)
        config = compose_inference(own, folders)
        folder = out_folder(config.out or default, "infer")
        if values:
            varied = [f"{k.rpartition('.')[2]}={v}" for k, v in values.items() if k != "system"]
            config = config.replace(name=" ".join([config.name, *varied])[:200])
            folder /= f"{number}-" + re.sub(r"[^\w.=-]+", "-", config.name)[:100]
        plan = Plan(
            id=uuid.uuid4().hex,
            config=config,
            sources=python_sources(folders),
            overrides=own,
            config_dirs=folders,
        )
        benchmarks.append(Benchmark(folder, plan))
        benchmarks[-1].check_unused()
    return benchmarks
