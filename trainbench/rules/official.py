"""Benchmarks, run counts and RCP tables of the installed mlperf-logging."""

import json
import math
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from mlperf_logging.benchmark_meta import get_allowed_benchmarks, get_result_file_counts

from trainbench.core.errors import BadInput
from trainbench.rules.rcp import Rules
from trainbench.rules.rcp_table import RcpPoint, RcpTable

CHECKERS = Path(str(files("mlperf_logging")))
LLAMA31_405B_ALLOWANCE = 46_080  # sequences: one evaluation interval of round 5.0
MOST_EPOCHS = 100  # the official tables do not name their unit, and any count of samples is more
COUNT_FIELDS = ("Epochs to converge", "samples to converge")


def subject_of(ruleset: str) -> str:
    return f"mlperf-{ruleset}"


def rules_of(benchmark: str, *, closed: bool = True) -> Rules:
    return Rules(
        runs=get_result_file_counts("training")[benchmark],
        drop=4 if benchmark == "unet3d" else 1,
        rcp_applies=closed and benchmark != "minigo",
        rcp_allowance=LLAMA31_405B_ALLOWANCE if benchmark == "llama31_405b" else 0,
        # The checker's stand-in for infinity is 1e9, and gpt3 alone takes more than that.
        rcp_failure_count=1e9 if benchmark == "gpt3" else math.inf,
        status_decides_time=False,
    )


@cache
def rulesets() -> list[str]:
    """Oldest first. The rounds before 1.0 had other log formats and no RCPs."""
    return sorted({ruleset for ruleset, _ in table_files()}, key=version_of)


def version_of(ruleset: str) -> tuple[int, ...]:
    return tuple(map(int, ruleset.split(".")))


def ruleset_named(name: str) -> str:
    """5.1.0, from that or from 5.1 or v5.1."""
    version = name.strip().lower().removeprefix("v")
    for ruleset in rulesets():
        if ruleset in (version, f"{version}.0"):
            return ruleset
    raise BadInput(f"There is no ruleset {name!r}. Choose one of {', '.join(rulesets())}.")


def rulesets_with(benchmark: str) -> list[str]:
    """Empty for a benchmark that is not official."""
    return [name for name in rulesets() if benchmark in get_allowed_benchmarks("training", name)]


@cache
def table_files() -> dict[tuple[str, str], Path]:
    """By ruleset and benchmark."""
    return {
        (path.parent.name.removeprefix("training_"), path.stem.removeprefix("rcps_")): path
        for path in sorted(CHECKERS.glob("rcp_checker/training_*/rcps_*.json"))
    }


@cache
def table_of(ruleset: str, benchmark: str) -> RcpTable | None:
    path = table_files().get((ruleset, benchmark))
    if path is None:
        return None
    points = points_from(json.loads(path.read_bytes()))
    return RcpTable(benchmark=benchmark, subject=subject_of(ruleset), points=points)


def points_from(records: dict[str, dict[str, Any]]) -> list[RcpPoint]:
    """Points from the contents of a file in the official checker's format."""
    return [
        RcpPoint(
            batch_size=record["BS"],
            counts=next((record[name] for name in COUNT_FIELDS if name in record), []),
            provenance={k: v for k, v in record.items() if k not in ("BS", *COUNT_FIELDS)},
        )
        for record in records.values()
    ]
