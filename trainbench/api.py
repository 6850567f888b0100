"""trainbench from Python. What would be exit code 2 or 3 is raised as a `TrainbenchError`."""

from collections.abc import Sequence
from pathlib import Path

from trainbench.audit.auditor import audit
from trainbench.compare.comparison import Comparison, compare
from trainbench.core.errors import BadInput, InfrastructureError, TrainbenchError
from trainbench.jobs.lifecycle import start
from trainbench.jobs.plan import Request
from trainbench.rules.result import Result
from trainbench.series.job import Series

__all__ = [
    "BadInput",
    "Comparison",
    "InfrastructureError",
    "Result",
    "TrainbenchError",
    "audit",
    "compare",
    "run",
]


def run(*overrides: str, config_dirs: Sequence[str | Path] | str | Path = ()) -> Result:
    """Run one series, as `trainbench run` does. The result's `path` is its folder."""
    folders = [config_dirs] if isinstance(config_dirs, str | Path) else config_dirs
    series = Series.draft(Request.of("run", overrides, folders))
    start(series)
    return series.result().replace(path=str(series.path))
