"""What is fixed about a series before anything starts."""

import json
import secrets
from collections.abc import Iterator
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from trainbench.config.benchmark import INIT_LIMIT_S, BuiltIn, RunSpec, Wrapped
from trainbench.config.identity import differences, files_hint, identity_of
from trainbench.config.schema import Config
from trainbench.core.files import PACKAGE, sha256_of
from trainbench.core.findings import Finding, warning
from trainbench.core.models import digest
from trainbench.data.cache import Prepared
from trainbench.jobs.plan import Origin
from trainbench.rules import official
from trainbench.rules.judge import missing_rcp
from trainbench.rules.rcp import Reference, Rules, reference_for
from trainbench.rules.rcp_table import VersionedTable

SEED_BITS = 30  # leaves room to add a rank and stay within a signed 32-bit integer
# The source files whose code runs while the clock does. `code_digest` hashes them.
TIMED_CODE = (
    *("training/*.py", "workloads/*.py", "data/arrays.py"),
    *("config/optimizer.py", "config/benchmark.py", "rules/evaluation_schedule.py"),
)


class Plan(Origin):
    newest_format: ClassVar[int] = 2
    format: int = 2
    config: Config
    seeds: list[int]
    is_reference: bool = False  # its runs make an RCP table, so they get no RCP check
    chooses_settings: bool = False  # whether its first run may choose faster DeepSpeed settings
    rcp: VersionedTable | None = None
    data: Prepared | None = None
    code_digest: str
    sources: dict[str, str] = Field(default_factory=dict)  # the user's Python files
    findings: list[Finding] = Field(default_factory=list)

    @property
    def rules(self) -> Rules:
        benchmark = self.config.benchmark
        if self.is_reference:
            return Rules(runs=len(self.seeds), rcp_applies=False)
        if benchmark.ruleset:
            return official.rules_of(benchmark.name, closed=benchmark.division == "closed")
        return Rules(runs=benchmark.runs, rcp_applies=benchmark.division == "closed")

    @cached_property
    def reference(self) -> Reference | None:
        size = self.config.benchmark.global_batch_size
        return reference_for(self.rcp.table, size, self.rules) if self.rcp and size else None

    def is_of(self, benchmark: BuiltIn | Wrapped) -> bool:
        """Whether the same command would plan this benchmark today."""
        if self.format > 1:
            return self.config.benchmark == benchmark
        planned, asked = (
            identity_of(self.config.replace(benchmark=each))
            for each in (self.config.benchmark, benchmark)
        )
        changes = (change.key for change in differences(planned.recipe, asked.recipe))
        is_alike = planned.format_1_subject == asked.format_1_subject
        return is_alike and set(changes) <= {"benchmark.revision"}

    def spec_of(self, run: int) -> RunSpec:
        benchmark = self.config.benchmark
        return RunSpec(
            benchmark=benchmark.name,
            division=benchmark.division,
            target=benchmark.target,
            seed=self.seeds[run],
            global_batch_size=benchmark.global_batch_size,
            init_limit_s=INIT_LIMIT_S[benchmark.division],
        )

    def warnings(self) -> Iterator[str]:
        """What the user should know before any run starts."""
        yield from (finding.message for finding in self.findings if finding.level != "note")
        batch_size = self.config.benchmark.global_batch_size
        if batch_size is None:
            if self.rules.rcp_applies:
                yield "Set benchmark.global_batch_size to learn now whether an RCP covers it."
        elif self.rules.rcp_applies and self.reference is None:
            hint = "" if self.rcp else files_hint(identity_of(self.config))
            yield missing_rcp(self.rcp.table if self.rcp else None, batch_size).message + hint
        elif self.reference and batch_size < self.reference.batch_size:
            yield (
                f"Batch size {batch_size} is below the smallest RCP, {self.reference.batch_size}. "
                "Unless the runs converge as slowly as that one, the result is provisional."
            )
        if len(self.seeds) < self.rules.runs:
            yield f"A final result needs {self.rules.runs} runs, so this one will be provisional."


def make_plan(config: Config, *, findings: list[Finding], **fields: Any) -> Plan:
    if config.seed is not None:
        message = f"The seeds were fixed by seed={config.seed}; the rules ask for fresh ones."
        findings = [*findings, warning("fixed_seed", message)]
    if config.benchmark.must_equal_reference:
        from trainbench.config.closed_division import departures  # Hydra is slow to import

        findings = [*findings, *departures(config)]
    seeds = draw_seeds(config.runs or config.benchmark.runs, config.seed)
    return Plan(config=config, seeds=seeds, code_digest=code_digest(), findings=findings, **fields)


def draw_seeds(runs: int, fixed: int | None) -> list[int]:
    seeds: dict[int, None] = {}
    for index in count():
        if len(seeds) == runs:
            break
        drawn = secrets.randbits(64) if fixed is None else int(digest([fixed, index]), 16)
        seeds[drawn % 2**SEED_BITS] = None
    return list(seeds)


def code_digest() -> str:
    """Hash this installation's code that runs while the clock does."""
    paths = (path for pattern in TIMED_CODE for path in PACKAGE.glob(pattern))
    return digest(sorted(map(sha256_of, paths)))[:16]


def plan_digest(path: Path) -> str:
    """Hash the parts of a plan file that decide the score, exactly as they are stored."""
    plan = json.loads(path.read_bytes())
    config = {key: plan["config"].get(key) for key in ("nodes", "procs_per_node", "device")}
    config["benchmark"] = plan["config"]["benchmark"] | {"name": None}
    parts = ("seeds", "is_reference", "rcp", "sources", "findings")
    return digest([config, *map(plan.get, parts)])[:16]
