"""The commands still work on what earlier releases stored."""

import json
import shutil
from pathlib import Path

import pytest
from support.shell_runs import Project

from trainbench.rules.rcp_table import RcpTable
from trainbench.rules.result import Result
from trainbench.series.job import Series
from trainbench.tracking.rcps import EXPERIMENT, RcpStore
from trainbench.tracking.store import experiment_id, open_store

STORED = Path(__file__).parents[1] / "stored"
FORMATS = sorted(STORED.glob("format_*"))


@pytest.mark.parametrize("samples", FORMATS, ids=lambda path: path.name)
def test_a_series_and_its_rcp_record_open(cli, samples):
    folder = Series(shutil.copytree(samples / "series", cli.cwd / "series"))
    stored = Result.load(folder.result_file)  # later releases may derive more from the same logs
    assert folder.result().model_dump(include=stored.model_fields_set) == stored.model_dump(
        include=stored.model_fields_set
    )
    assert cli("status", "series").stdout.startswith("finished")

    record = json.loads((samples / "rcp_run.json").read_text())
    record["tags"]["origin"] = "imported"  # so that it cannot be taken for the bundled one
    with open_store(f"sqlite:///{cli.cwd}/mlflow.db") as client:
        run = client.create_run(experiment_id(client, EXPERIMENT), tags=record["tags"]).info.run_id
        for key, value in record["params"].items():
            client.log_param(run, key, value)
        client.set_terminated(run)
        stored = RcpStore(client).tables(folder.plan.rcp.table.subject)[0]
    assert (stored.origin, stored.table) == ("imported", folder.plan.rcp.table)


def test_a_table_of_format_1_applies_until_a_file_is_edited(cli):
    project = Project(cli.cwd, "cat model.json; start; sleep 0.05; finish 101")
    (project.conf / "model.json").write_text("{}")
    cli("rcp", "import", STORED / "wrapped_1/rcp.json")
    words = "tracking=on", "benchmark.division=closed"
    for out in "abc":
        cli("run", "--config-dir", project.conf, *project.words(*words, out=out))
        if out == "b":
            (project.conf / "model.json").write_text('{"hidden": 8}')
    table = RcpTable.load(STORED / "wrapped_1/rcp.json").digest
    assert [cli.result(out)["rcp"]["table"] for out in "abc"] == [table, table, None]
