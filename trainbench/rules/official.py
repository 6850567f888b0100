"""Benchmarks, run counts and RCP tables of the installed mlperf-logging."""

import json
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from mlperf_logging.benchmark_meta import get_result_file_counts

from trainbench.rules.rcp import Rules
from trainbench.rules.rcp_table import RcpPoint, RcpTable

CHECKERS = Path(str(files("mlperf_logging")))
LLAMA31_405B_ALLOWANCE = 46_080  # sequences: one evaluation interval of round 5.0
COUNT_FIELDS = ("Epochs to converge", "samples to converge")


def subject_of(ruleset: str) -> str:
    return f"mlperf-{ruleset}"


def rules_of(benchmark: str, *, closed: bool = True) -> Rules:
    return Rules(
        runs=get_result_file_counts("training")[benchmark],
        drop=4 if benchmark == "unet3d" else 1,
        rcp_applies=closed,
        rcp_allowance=LLAMA31_405B_ALLOWANCE if benchmark == "llama31_405b" else 0,
    )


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
