"""A series folder is checked against its plan, and a copy of it is a job of its own."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from support import CONFIGS, codes_of, wait_until
from support.shell_runs import HONEST, Project, codes, message_of

from trainbench import api

# Run 1 crashes once. Run 2 crashes for as long as the file `broken` exists.
SCRIPT = (
    "[ $RUN != 1 -o -e tried ] || { touch tried; exit 1; }; "
    "[ $RUN != 2 -o ! -e broken ] || exit 1; start; sleep 0.0$((RUN + 1)); finish"
)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Two finished series, `out` and `other`."""
    project = Project(tmp_path_factory.mktemp("made"), SCRIPT)
    project.run()
    project.run(out="other")
    return project.root


@pytest.fixture
def out(made, tmp_path):
    return shutil.copytree(made / "out", tmp_path / "out")


def result_of(folder):
    return api.audit(folder)[0]


def cut(path):
    path.write_bytes(path.read_bytes()[:400])


def copy_in(out, other, *names):
    for name in names:
        shutil.copy(other / name, out / name)


REPAIRABLE = {
    "a cut log": lambda out, other: cut(out / "result_0.txt"),
    "an empty log": lambda out, other: (out / "result_0.txt").write_text(""),
    "a missing log": lambda out, other: (out / "result_0.txt").unlink(),
    "a foreign log": lambda out, other: copy_in(out, other, "result_1.txt"),
    "another run's log": lambda out, other: shutil.copy(out / "result_0.txt", out / "result_2.txt"),
    "a cut copy": lambda out, other: cut(out / "attempts/0.1/mllog.txt"),
    "a cut record": lambda out, other: cut(out / "attempts/1.1/attempt.json"),
    "a foreign record": lambda out, other: copy_in(out, other, "attempts/1.1/attempt.json"),
    "no attempts": lambda out, other: shutil.rmtree(out / "attempts"),
    "no records": lambda out, other: shutil.rmtree(out / "records"),
    "an edited result": lambda out, other: copy_in(out, other, "result.json"),
    "Windows line ends": lambda out, other: [
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n")) for path in out.rglob("*.*t*")
    ],
}


@pytest.mark.parametrize("damage", REPAIRABLE)
def test_damage_to_one_copy_changes_neither_score_nor_disclosures(made, out, damage):
    before = result_of(out)
    REPAIRABLE[damage](out, made / "other")
    after = result_of(out)
    assert (after.verdict, after.runs) == ("valid", before.runs)
    assert codes(after) - {"repaired"} == codes(before) == {"retry"}


def test_resume_repairs_a_log_keeps_the_damaged_one_and_says_so(cli, made, out):
    cut(out / "result_0.txt")
    assert "scored from attempts/0.1/mllog.txt" in message_of(result_of(out), "repaired")
    cli("resume", out)
    assert (out / "result_0.txt").read_text() == (made / "out/result_0.txt").read_text()
    assert (out / "set_aside/result_0.txt.1").stat().st_size == 400
    assert "repaired" in codes_of(cli.result())


def test_a_run_whose_log_is_lost_is_repeated_and_the_result_is_provisional(cli, made, out):
    copy_in(out, made / "other", "result_2.txt", "attempts/2.1/mllog.txt")
    assert len(result_of(out).runs) == 2
    cli("resume", out)
    result = result_of(out)
    assert (len(result.runs), result.verdict) == (3, "provisional") and "log_lost" in codes(result)


def test_logs_without_any_record_are_provisional_and_foreign_ones_left_out(cli, made, out):
    for name in ("attempts", "records"):
        shutil.rmtree(out / name)
    assert (result_of(out).verdict, codes(result_of(out))) == ("provisional", {"unrecorded"})
    copy_in(out, made / "other", "result_2.txt")
    shutil.copy(out / "result_0.txt", out / "result_7.txt")
    left_out = [one.file for one in result_of(out).findings if one.code == "foreign_log"]
    assert left_out == ["result_2.txt", "result_7.txt"]
    assert "not known whether they ran on this system" in cli("resume", out, code=2).stderr


@pytest.mark.parametrize(
    ("old", "new"), [('"value": 1.0', '"value": 3.0'), ('"nodes": 1', '"nodes": 8')]
)
def test_an_edited_plan_is_invalid(out, old, new):
    (out / "plan.json").write_text((out / "plan.json").read_text().replace(old, new))
    assert (result_of(out).verdict, "plan_changed" in codes(result_of(out))) == ("invalid", True)


@pytest.mark.parametrize("name", ["plan.json", "attempts/0.1/attempt.json"])
def test_a_newer_format_is_bad_input_to_audit(out, name):
    (out / name).write_text(json.dumps(json.loads((out / name).read_text()) | {"format": 99}))
    with pytest.raises(api.BadInput, match="upgrade trainbench"):
        api.audit(out.parent)


def stopped(cli, *overrides, **env):
    """A series with two of its three runs done."""
    project = Project(cli.cwd, SCRIPT)
    (broken := project.conf / "broken").touch()
    cli("run", "--config-dir", project.conf, *project.words(*overrides), code=3, **env)
    broken.unlink()
    return project


def test_resume_refuses_other_variables_and_cores_also_without_the_attempts(cli):
    stopped(cli, NCCL_ALGO="Ring", NCCL_DEBUG_FILE="job1.log")
    shutil.rmtree(cli.cwd / "out/attempts")
    assert "NCCL_ALGO is Tree against Ring" in cli("resume", "out", code=2, NCCL_ALGO="Tree").stderr
    cli.env["NCCL_ALGO"] = "Ring"
    assert "OMP_NUM_THREADS is 7" in cli("resume", "out", code=2, OMP_NUM_THREADS=7).stderr
    cli.prefix = ["taskset", "--cpu-list", "0"]
    assert "cores is 1 against" in cli("resume", "out", code=2).stderr
    cli.prefix = []
    cli("resume", "out", NCCL_DEBUG_FILE="job2.log")
    assert cli.result()["verdict"] == "valid"


def test_a_variable_that_the_script_reads_from_the_shell_is_disclosed_but_not_stored(cli):
    stopped(cli, "benchmark.command.run=bash -c 'WIDTH=$LAYERS bash train.sh'", LAYERS="twelve")
    assert "$LAYERS differs" in cli("resume", "out", code=2, LAYERS="two").stderr
    cli("resume", "out", "--accept-changes", LAYERS="two")
    assert "$LAYERS" in message_of(result_of(cli.cwd / "out"), "variables_changed")
    assert "twelve" not in (cli.cwd / "out/records/0.1.json").read_text()


def test_a_project_that_has_moved_does_not_go_on_without_its_files(cli):
    stopped(cli).conf.rename(cli.cwd / "elsewhere")
    assert "train.sh is missing" in cli("resume", "out", code=2).stderr


def test_a_script_behind_a_shell_that_is_edited_is_refused_and_never_valid(cli):
    project = stopped(cli, 'benchmark.command.run=bash -c "bash train.sh"')
    project.write(HONEST)
    assert "train.sh has been edited" in cli("resume", "out", code=2).stderr
    cli("resume", "out", "--accept-changes")
    assert cli.result()["verdict"] == "provisional" and "files_changed" in codes_of(cli.result())


@pytest.mark.parametrize(
    ("when", "verdict", "code"),
    [("true", "valid", "output_files"), ("[ $RUN = 0 ]", "provisional", "files_changed")],
)
def test_a_file_that_changes_in_every_run_is_output_and_one_that_changes_once_an_edit(
    tmp_path, when, verdict, code
):
    project = Project(tmp_path, f"{HONEST}; if {when}; then now | dd of=state.json; fi")
    (project.conf / "state.json").write_text("0")
    result = project.run()
    assert (result.verdict, codes(result)) == (verdict, {code})
    if code == "output_files":
        again = api.compare(result.path, project.run(out="again").path)
        assert "other_command" not in codes(again.pairs[0])
    assert not codes(project.run("benchmark.command.outputs=[state.*]", out="listed"))


@pytest.mark.parametrize("first", ["v1", "null"])
def test_output_files_do_not_hide_a_difference_in_the_stated_revision(tmp_path, first):
    project = Project(tmp_path, f"{HONEST}; now | dd of=state.json")
    (project.conf / "state.json").write_text("0")
    a, b = (project.run(f"benchmark.revision={name}", out=f"_{name}") for name in (first, "v2"))
    assert "output_files" in codes(a)
    comparison = api.compare(a.path, b.path, tolerance=0.4)
    assert "other_command" in codes(comparison.pairs[0]) and comparison.outcome != "pass"


def parents(cli):
    with closing(sqlite3.connect(cli.cwd / "results/mlflow.db")) as database:
        query = """SELECT value, (SELECT count(*) FROM tags JOIN runs AS child USING (run_uuid)
            WHERE value = parent.run_uuid AND child.lifecycle_stage = 'active')
            FROM runs AS parent JOIN tags USING (run_uuid)
            WHERE key = 'name' AND lifecycle_stage = 'active'"""
        return sorted(database.execute(query))


def test_a_copy_is_published_apart_a_moved_folder_is_not_and_deleted_runs_come_back(cli):
    from mlflow import MlflowClient

    stopped(cli, "tracking=on")
    cli("publish", "out")
    shutil.copytree(cli.cwd / "out", cli.cwd / "copy")
    cli("resume", "copy")
    (cli.cwd / "out").rename(cli.cwd / "moved")
    cli("resume", "moved")
    cli("publish", "copy")
    assert parents(cli) == [("copy", 3), ("moved", 3)]
    assert [one.path for one in api.audit(cli.cwd)] == ["copy", "moved"]

    client = MlflowClient(f"sqlite:///{cli.cwd}/results/mlflow.db")
    experiment = client.get_experiment_by_name("trainbench").experiment_id
    client.delete_run(client.search_runs([experiment], "tags.name = 'moved'")[0].info.run_id)
    cli("publish", "moved")
    assert parents(cli) == [("copy", 3), ("moved", 3)]


def test_cancelling_a_copy_leaves_the_original_running(cli):
    project = Project(cli.cwd, "start; while [ -e gate ]; do sleep 0.05; done; finish")
    (gate := project.conf / "gate").touch()
    cli("run", "--config-dir", project.conf, *project.words(), "--detach")
    cli.await_line("0.1", "run_start")
    shutil.copytree(cli.cwd / "out", cli.cwd / "copy")
    try:
        assert "is not running" in cli("cancel", "copy").stdout
        assert cli("status", "out").stdout.startswith("running")
    finally:
        gate.unlink()
    wait_until(lambda: cli("status", "out").stdout.startswith("finished"))


def test_resume_refuses_another_power_cap(cli):
    stopped(cli, f"launcher.env.PYTHONPATH={CONFIGS / 'nvml'}")
    assert "gpu_power_cap is 2 x 500 W" in cli("resume", "out", code=2, CAP=500).stderr
