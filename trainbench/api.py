"""trainbench from Python. What would be exit code 2 or 3 is raised as a `TrainbenchError`."""

from collections.abc import Sequence
from pathlib import Path

from trainbench.audit.auditor import audit
from trainbench.compare.comparison import Comparison, compare
from trainbench.core.errors import BadInput, InfrastructureError, TrainbenchError
from trainbench.jobs.request import request_from
from trainbench.jobs.start import start
from trainbench.rules.result import Result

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
    """One series, as `trainbench run` makes it. The result's `path` is its folder."""
    folders = [config_dirs] if isinstance(config_dirs, str | Path) else config_dirs
    folder = start(request_from(overrides, [Path(folder) for folder in folders]))
    return folder.result().replace(path=str(folder.path))
