"""Where the parts of one result lie in a submission, by MLPerf's submission rules."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from trainbench.audit.system_description import System
from trainbench.jobs.kinds import kind_at
from trainbench.rules.result import Result
from trainbench.series.job import Series


@dataclass
class Entry:
    """One result to export, and the paths that it gets in the package."""

    source: Path
    result: Result
    system: System
    labels: dict[str, str] = field(default_factory=dict)  # the values that replaced placeholders
    warnings: list[str] = field(default_factory=list)  # what the submitter must know or do

    @cached_property
    def series(self) -> Series | None:
        return Series(self.source) if kind_at(self.source) is Series else None

    @property
    def is_bypassed(self) -> bool:
        """A result that is not valid is exported only if its RCP check is left to the review."""
        return self.result.verdict != "valid"

    @property
    def system_name(self) -> str:
        """The name ends in the node count, because each size counts as a separate system."""
        words = re.findall(r"[A-Za-z0-9][A-Za-z0-9.-]*", self.system["system_name"])
        return f"{'_'.join(words)[:100] or 'system'}_n{int(self.system['number_of_nodes'])}"

    @property
    def results(self) -> Path:
        return Path("results", self.system_name, self.result.benchmark)

    @property
    def implementation(self) -> Path:
        return Path("benchmarks", self.result.benchmark, "implementations", self.system_name)

    @property
    def system_file(self) -> Path:
        return Path("systems", f"{self.system_name}.json")


def write_json(path: Path, content: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=4) + "\n")
