"""The tracking record of a set of logs that was scored by `audit`."""

from dataclasses import replace
from pathlib import Path

from trainbench.core.models import digest
from trainbench.rules.mllog import read_log
from trainbench.rules.result import Result
from trainbench.series.mlflow_record import result_record
from trainbench.tracking.record import Record


def audited_record(result: Result, logs: Path) -> Record:
    """Build the record of a result whose log files are in the folder `logs`."""
    # The same logs under the same rules get the same id, in whichever folder they were audited.
    runs = [run.model_dump(exclude={"trained"}) for run in result.runs]
    record = result_record(
        digest([result.benchmark, result.ruleset, runs])[:32],
        "/".join(part for part in logs.parts[-4:] if part not in ("/", "results")),
        result,
        {run.log: logs / run.log for run in result.runs},
        read=lambda name: read_log(logs / name),
    )
    batch_size = result.runs[0].global_batch_size if result.runs else None
    tags = {"kind": "audit", "folder": logs, "ruleset": result.ruleset, "division": result.division}
    return replace(
        record,
        parameters={"benchmark": {"name": result.benchmark, "global_batch_size": batch_size}},
        tags={**record.tags, **tags},
    )
