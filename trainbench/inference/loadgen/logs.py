"""Reading LoadGen's summary and detail logs, from our own runs or from MLPerf submissions."""

import re
from pathlib import Path

from trainbench.core.errors import BadInput
from trainbench.core.models import Frozen
from trainbench.rules.mllog import read_log

SUMMARY, DETAIL = "mlperf_log_summary.txt", "mlperf_log_detail.txt"
MAX_SUMMARY_BYTES = 2**20
NUMBER = r"\s*:\s*([\d.]+(?:e[+-]?\d+)?)\s*$"
# The first of these that a summary has is its metric, as in MLPerf's results tables.
THROUGHPUTS = [
    (r"(?:Completed tokens|Tokens) per second(?: \(inferred\))?", "tokens/s"),
    (r"Samples per second", "samples/s"),
    (r"(?:Completed|Scheduled) samples per second", "queries/s"),
]


class Metric(Frozen):
    name: str
    value: float
    unit: str


class Summary(Frozen):
    scenario: str
    valid: bool  # LoadGen says VALID and logged no error
    metric: Metric
    samples_per_s: float | None
    scheduled_qps: float | None
    unmet: list[str]  # the constraints that LoadGen marks as not satisfied
    errors: list[str]
    version: str | None = None


def read_summary(path: Path) -> Summary:
    """Read a summary, and the errors in the detail log next to it if there is one."""
    if path.stat().st_size > MAX_SUMMARY_BYTES:
        raise BadInput(f"{path} is too large to be a LoadGen summary.")
    text = path.read_text(encoding="utf-8-sig", errors="replace")

    def number(label: str) -> float | None:
        found = re.search(rf"(?m)^{label}{NUMBER}", text)
        return float(found[1]) if found else None

    scenario = re.search(r"(?m)^Scenario\s*:\s*(\w[\w ]*\w)", text)
    verdict = re.search(r"(?m)^Result is\s*:\s*(VALID|INVALID)\s*$", text)
    ending = re.search(r"(?im)^(No|\d+) errors? encountered", text)
    if not (scenario and verdict and ending):
        raise BadInput(f"{path} is not a complete summary of a LoadGen performance run.")
    if stream := re.search(rf"(?m)^([\d.]+)th percentile latency \(ns\){NUMBER}", text):
        # With tokens, the early-stopping estimates are of TTFT and TPOT, so use the percentile.
        estimate = number(rf" \* Early stopping {re.escape(stream[1])}th percentile estimate")
        nanoseconds = estimate if estimate and "TTFT" not in text else float(stream[2])
        metric = Metric(name=f"p{float(stream[1]):g} latency", value=nanoseconds / 1e6, unit="ms")
    else:
        for label, unit in THROUGHPUTS:
            if (value := number(label)) is not None:
                metric = Metric(name="throughput", value=value, unit=unit)
                break
        else:
            raise BadInput(f"{path} has no throughput or latency.")
    detail = path.with_name(path.name.replace("summary", "detail"))
    events = read_log(detail).events if detail.is_file() and detail != path else []
    errors = [str(event.value) for event in events if event.metadata.get("is_error")]
    if not errors and ending[1].isdigit():
        errors = [f"{ending[1]} errors, which the detail log lists"]
    versions = (str(event.value).split()[0] for event in events if event.key == "loadgen_version")
    return Summary(
        scenario=scenario[1].replace(" ", ""),
        valid=verdict[1] == "VALID" and not errors,
        metric=metric,
        samples_per_s=number("(?:Completed samples|Samples) per second"),
        scheduled_qps=number("Scheduled samples per second"),
        unmet=[name.lower() for name in re.findall(r"(?m)^\s+(\w[\w ]*) satisfied ?: NO", text)],
        errors=list(dict.fromkeys(errors)),
        version=next(versions, None),
    )
