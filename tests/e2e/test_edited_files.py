"""Results of edited or different code are never taken for the same benchmark."""

import json
from pathlib import Path

import pytest
from support import write_files
from support.shell_runs import HONEST, Project, message_of

from trainbench import api
from trainbench.audit.export import export
from trainbench.config.compose import compose
from trainbench.config.identity import identity_of
from trainbench.rules.official import table_files
from trainbench.rules.rcp_table import RcpPoint, RcpTable
from trainbench.rules.system import ESSENTIAL


def test_an_edited_file_unties_the_rcp_table_and_is_named_by_compare(cli):
    project = Project(cli.cwd, f"cat model.json; {HONEST}")
    write_files(project.conf, {"model.json": '{"hidden": 128}'})
    words = "tracking=on", "benchmark.division=closed"

    def run(*command, out):
        cli(*command, "--config-dir", project.conf, *project.words(*words, out=out))

    run("rcp", "generate", out="reference")
    run("run", out="a")
    write_files(project.conf, {"model.json": '{"hidden": 8}'})
    run("run", out="b")
    assert [cli.result(out)["rcp"]["status"] for out in "ab"] == ["pass", "missing"]
    assert "These differ: model.json" in cli("compare", "a", "b").stdout
    assert "model.json" in cli("compare", "a", "b", "--tolerance=40%", code=1).stdout


def test_a_script_that_is_edited_in_the_queue_loses_its_rcp_table(tmp_path):
    from trainbench.jobs.lifecycle import resume
    from trainbench.series.job import Series

    project, words = (
        Project(tmp_path, "exit 1"),
        ["benchmark.division=closed", "launcher.retries=0"],
    )
    subject = identity_of(compose(project.words(*words), [project.conf])).subject
    point = RcpPoint(batch_size=8, counts=[100] * 6)
    RcpTable(benchmark="shell", subject=subject, points=[point]).save(tmp_path / "rcp.json")
    with pytest.raises(api.InfrastructureError):
        project.run(*words, f"rcp={tmp_path / 'rcp.json'}")
    project.write(HONEST)
    resume(folder := Series(tmp_path / "out"))
    assert folder.result().verdict == "provisional"
    assert "train.sh changed after" in message_of(folder.result(), "rcp_model")


def test_wrapped_series_of_models_of_different_sizes_do_not_compare(tmp_path):
    project = Project(tmp_path, f"log model_parameters $SIZE; {HONEST}")
    a, b = (project.run(f"benchmark.command.env.SIZE={size}", out=size) for size in ("8e9", "1e9"))
    with pytest.raises(api.BadInput, match="model_parameters is 8"):
        api.compare(a.path, b.path)


def test_reference_runs_of_another_benchmark_or_batch_size_make_no_table(cli):
    project = Project(cli.cwd)
    words = "--config-dir", project.conf, *project.words()
    done = cli("rcp", "import", table_files()["5.1.0", "retinanet"], *words, code=2)
    assert "holds the RCPs of retinanet" in done.stderr
    done = cli("rcp", "generate", *words, "benchmark.global_batch_size=16,8", code=2)
    assert "TRAINBENCH_GLOBAL_BATCH_SIZE" in done.stderr


def test_a_script_that_is_edited_between_the_points_of_a_study_is_refused(cli):
    project = Project(cli.cwd)
    edit = f"launcher.after_run=test -z $TRAINBENCH_RUN_INDEX || echo : >> {project.conf}/train.sh"
    words = "--config-dir", project.conf, *project.words(edit, "runs=1"), "launcher.env.A=1,2"
    assert "train.sh changed since the other points" in cli("scale", *words, code=2).stdout
    assert "train.sh changed between" in cli("resume", "out", "--accept-changes").stdout


def test_export_refuses_other_code_than_a_series_ran(tmp_path):
    project = Project(tmp_path)
    series = project.run().path
    answers = dict.fromkeys(ESSENTIAL, "") | {"submitter": "a", "system_name": "b"}
    answers |= {"status": "Preview", "host_processors_per_node": "1"}
    (tmp_path / "system.json").write_text(json.dumps(answers))
    project.write("exit")
    with pytest.raises(api.BadInput, match=r"is not the train\.sh that"):
        export(
            [Path(series)], tmp_path / "p", system_file=tmp_path / "system.json", code=project.conf
        )
