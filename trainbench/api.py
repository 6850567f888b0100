"""trainbench from Python. What would be exit code 2 or 3 is raised as a `TrainbenchError`."""

from collections.abc import Sequence
from pathlib import Path

from trainbench.audit.auditor import audit
from trainbench.compare.comparison import Comparison, compare
from trainbench.core.errors import BadInput, InfrastructureError, TrainbenchError
from trainbench.jobs.lifecycle import start
from trainbench.jobs.plan import Request
from trainbench.rules.result import Result
from trainbench.scaling.bench.job import Bench
from trainbench.scaling.bench.result import BenchResult
from trainbench.series.job import Series

__all__ = [
    "BadInput",
    "BenchResult",
    "Comparison",
    "InfrastructureError",
    "Result",
    "TrainbenchError",
    "audit",
    "bench",
    "compare",
    "run",
]

Folders = Sequence[str | Path] | str | Path


def run(*overrides: str, config_dirs: Folders = ()) -> Result:
    """Run one series, as `trainbench run` does. The result's `path` is its folder."""
    series = Series.draft(_request("run", overrides, config_dirs))
    start(series)
    return series.result().replace(path=str(series.path))


def bench(*overrides: str, config_dirs: Folders = ()) -> BenchResult:
    """Measure throughput, as `trainbench bench` does. The result's `path` is its folder.

    A point that ran out of memory or failed raises nothing: its `status` says so.
    """
    job = Bench.draft(_request("bench", overrides, config_dirs))
    start(job)
    return job.result().replace(path=str(job.path))


def _request(command: str, overrides: Sequence[str], config_dirs: Folders) -> Request:
    folders = [config_dirs] if isinstance(config_dirs, str | Path) else config_dirs
    return Request.of(command, overrides, folders)
