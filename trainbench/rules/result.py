"""The result of a series or a set of logs, as in `result.json` and `audit --json`."""

from collections.abc import Iterable
from typing import Literal, Self

from pydantic import Field

from trainbench.core.findings import Finding, Verdict, has_error
from trainbench.core.models import Frozen, Stored

# A warning with any of these codes keeps the score, but makes the result provisional.
PROVISIONAL = {
    "carried_state",
    "departure",
    "derived_data",
    "files_changed",
    "files_missing",
    "idle_rank",
    "log_lost",
    "maybe_resumed",
    "mixed_runs",
    "other_work",
    "rcp_unofficial",
    "replay",
    "settings_changed",
    "short_time",
    "unrecorded",
    "variables_changed",
}


class Run(Frozen):
    log: str
    seed: int | None = None
    converged: bool = False
    compliant: bool = True
    seconds: float | None = None
    samples: int | float | None = None  # at the last evaluation, in the unit of the RCP table
    trained: int | float | None = None  # total samples, if training went on past the target
    global_batch_size: int | None = None
    in_window: bool = False  # in the scored window, even if dropped as fastest or slowest
    counted: bool = False  # its time is part of the olympic mean
    start_time_ms: float | None = None
    energy_joules: float | None = None


class RcpCheck(Frozen):
    """How the samples to converge compare with the reference convergence points (RCP)."""

    status: Literal["pass", "fail", "missing", "not_applicable"]
    factor: float = 1.0  # multiplies the score of runs that converge faster than the reference
    table: str | None = None  # the content hash of the RCP table
    mean: float | None = None  # the olympic mean of the runs' samples to converge
    reference_mean: float | None = None
    limit: float | None = None  # the lowest acceptable mean

    @property
    def margin(self) -> float | None:
        """How far the mean lies above the limit, as a fraction of the limit."""
        return self.mean / self.limit - 1 if self.mean and self.limit else None


class Performance(Frozen):
    """Throughput and resource use over the counted runs' timed part, without the RCP factor."""

    samples_per_s: float
    tokens_per_s: float | None = None
    flops_per_s: float | None = None
    utilisation: float | None = None  # MFU, as a fraction of the devices' peak FLOP/s
    peak_memory_bytes: float | None = None  # of one rank
    # These come from NVML, which is not an official power measurement.
    gpu_joules_per_run: float | None = None
    gpu_peak_watts: float | None = None
    gpu_lowest_mhz: float | None = None
    gpu_throttled_by: list[str] = Field(default_factory=list)


class Inputs(Frozen):
    """The user's files that the runs were seen to read, beyond those that the plan lists."""

    files: dict[str, str]  # a fingerprint of each
    of_every_run: list[str]  # the files that all runs read
    outputs: list[str]  # files and folders that the runs made themselves
    is_complete: bool  # whether several runs were watched, and no read can have been missed
    built: dict[str, str] = Field(default_factory=dict)  # outputs that later runs read unchanged
    rewritten: list[str] = Field(default_factory=list)  # settings that each run reads, then writes
    environment: dict[str, str] | None = None  # hashes of the variables that may be settings
    logged: dict[str, str] = Field(default_factory=dict)  # the settings that all runs log alike
    reads_any_variable: bool = False  # the code may read variables that it does not name


class Result(Stored):
    path: str
    benchmark: str
    verdict: Verdict
    raw_score_seconds: float | None
    score_seconds: float | None
    rcp: RcpCheck
    runs: list[Run]
    findings: list[Finding]
    ruleset: str | None = None  # only official benchmarks have a ruleset and a division
    division: str | None = None
    energy_joules: float | None = None  # the mean of the counted runs, times rcp.factor
    performance: Performance | None = None
    sizes: dict[str, int | float] = Field(default_factory=dict)  # such as model_parameters
    inputs: Inputs | None = None

    def with_findings(self, findings: Iterable[Finding]) -> Self:
        """Add findings, and lower the verdict if they call for it."""
        found, verdict = [*self.findings, *findings], self.verdict
        if verdict == "valid" and any(finding.code in PROVISIONAL for finding in found):
            verdict = "provisional"
        return self.replace(findings=found, verdict="invalid" if has_error(found) else verdict)


def unscored(name: str, why: Finding) -> Result:
    """Make an invalid result for a series that cannot be scored at all."""
    return Result(
        path=name,
        benchmark=name,
        verdict="invalid",
        raw_score_seconds=None,
        score_seconds=None,
        rcp=RcpCheck(status="not_applicable"),
        runs=[],
        findings=[why],
    )
