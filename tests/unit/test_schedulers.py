"""Scheduler logic without a scheduler: fake Slurm commands, the watchdog and the Ray mirror."""

import base64
import json
import shutil
from types import SimpleNamespace

import pytest
from support.fake_slurm import fake_slurm
from support.shell_runs import Project

from trainbench.config.compose import compose_job
from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.health.doctor import checks
from trainbench.jobs import lifecycle
from trainbench.jobs.plan import Request
from trainbench.launch import watchdog
from trainbench.launch.launcher import Driver, Submission, launcher_of
from trainbench.launch.protocol import NodeHeartbeat
from trainbench.launch.ray.jobs import MARK, Mirror, Receiver
from trainbench.series.job import Series
from trainbench.series.suite import Suite


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    return fake_slurm(tmp_path, monkeypatch)


def launcher(*overrides):
    return launcher_of(compose_job(["launcher=slurm", "nodes=2", *overrides]))


JOB = Submission(kind="slurm", id="7", where="/job/job.sbatch")
DOWN = "echo 'Unable to contact slurm controller (connect failure)' >&2; exit 1"


@pytest.mark.parametrize(
    ("rows", "text", "flags"),
    [
        ([], "job 7 has ended", ""),
        (["TIMEOUT|all|TimeLimit"], "job 7 ended as TIMEOUT", ""),
        (["COMPLETED|all|None"], "job 7 ended as COMPLETED", "succeeded"),
        (["COMPLETING|all|None"], "job 7 is completing", "active"),
        (["PENDING|all|Priority"], "job 7 is pending: Priority", "active waiting"),
        (["PENDING|all|None", "RUNNING|all|None"], "job 7 is running", "active"),
        (["COMPLETED|all|None", "PENDING|all|None"], "job 7 is pending", "active waiting"),
        (["PENDING|all|QOSMaxJobsPerUserLimit"], "QOSMaxJobsPerUserLimit", "active waiting"),
        (["PENDING|all|QOSMaxGRESPerJob"], "QOSMaxGRESPerJob", "active waiting unschedulable"),
        (["PENDING|all|PartitionTimeLimit"], "PartitionTimeLimit", "active waiting unschedulable"),
    ],
)
def test_states_from_squeue(slurm, rows, text, flags):
    slurm.lists(*rows)
    state = launcher().state(JOB)
    assert state.text.endswith(text)
    assert [name for name, value in state._asdict().items() if value is True] == flags.split()


def test_a_reused_job_id_is_not_our_job(slurm):
    slurm.lists("RUNNING|all|None", script="/other/job.sbatch")
    assert not launcher().state(JOB).active


def test_too_few_usable_nodes_block_a_job_without_dooming_it(slurm):
    slurm.lists("PENDING|all|PartitionNodeLimit")
    slurm.answer("sinfo", "echo n1 idle; echo n2 drained")
    state = launcher().state(JOB)
    assert state.blocked and not state.unschedulable and "1 usable nodes of the 2" in state.text


def test_a_forgotten_job_has_ended_but_a_silent_controller_proves_nothing(slurm):
    slurm.answer("squeue", "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1")
    assert not launcher().state(JOB).active
    slurm.answer("squeue", DOWN)
    assert launcher().state(JOB).active and launcher().state(JOB).unknown


@pytest.mark.parametrize(
    ("script", "error"),
    [
        (DOWN, InfrastructureError),
        ("echo 'sbatch: error: invalid partition specified: x' >&2; exit 1", BadInput),
        ("echo 'Requested node configuration is not available' >&2; exit 1", BadInput),
    ],
)
def test_a_refusal_is_bad_input_and_an_outage_is_not(slurm, tmp_path, script, error):
    slurm.answer("sbatch", script)
    with pytest.raises(error):
        launcher().check(Driver("job", tmp_path))


def test_an_array_has_only_the_remaining_units(slurm, tmp_path):
    slurm.answer("sbatch", "echo '7;east'")
    driver = Driver("job", tmp_path, independent_units=[0, 2, 3, 4, 9])
    submission = launcher("launcher.array=true").submit(driver)
    assert (submission.id, submission.cluster) == ("7", "east")
    assert "#SBATCH --array=0,2-4,9\n" in (tmp_path / "job.sbatch").read_text()


def test_only_our_own_script_is_requeued_and_not_for_ever(slurm, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "2")
    launcher().requeue(lambda restarts: True)
    monkeypatch.setenv("TRAINBENCH_SETUP_DONE", "1")
    launcher().requeue(lambda restarts: restarts < 2)
    launcher().requeue(lambda restarts: restarts < 3)
    assert slurm.calls("scontrol") == ["scontrol requeue 7"]


def request_for(tmp_path, *overrides):
    project = Project(tmp_path)
    return Request.of("run", project.words("launcher=slurm", *overrides), [project.conf])


def test_following_gives_up_on_a_controller_that_stays_down(slurm, tmp_path):
    slurm.answer("squeue", DOWN)
    with pytest.raises(InfrastructureError, match=r"(?s)No longer following.*trainbench resume"):
        lifecycle.start(Series.draft(request_for(tmp_path, "launcher.start_s=0.05")))
    assert not slurm.calls("scancel") and (tmp_path / "out/job.json").exists()


def test_a_job_that_can_never_start_is_cancelled_and_frees_its_folder(slurm, tmp_path):
    slurm.lists("PENDING|all|PartitionTimeLimit", script=tmp_path / "out/job.sbatch")
    with pytest.raises(BadInput, match="could never start"):
        lifecycle.start(Series.draft(request_for(tmp_path)))
    assert slurm.calls("scancel") == ["scancel 7"] and not (tmp_path / "out").exists()


def test_a_job_that_ends_early_shows_the_end_of_its_log(slurm, tmp_path):
    slurm.answer("sbatch", f"[ $1 = --test-only ] || echo 'no module' > {tmp_path}/out/driver.log")
    with pytest.raises(InfrastructureError, match=r"before the series did\.\nno module"):
        lifecycle.start(Series.draft(request_for(tmp_path)))


def test_doctor_cancels_its_job_or_says_that_it_could_not(slurm, tmp_path, capsys):
    slurm.answer("squeue", DOWN)
    slurm.answer("scancel", DOWN)
    (queue,) = checks(request_for(tmp_path, "launcher.start_s=0.05"))
    assert (queue.name, queue.exit_code) == ("queue", 3) and "not cancelled" not in queue.text
    assert slurm.calls("scancel") == ["scancel 7"]
    assert "slurm job 7 may still be queued" in capsys.readouterr().err


def test_a_job_whose_submission_lost_its_answer_is_found_and_can_be_cancelled(slurm, tmp_path):
    slurm.answer("sbatch", "[ $1 = --test-only ] || { echo 'Socket timed out' >&2; exit 1; }")
    slurm.answer("squeue", DOWN)
    with pytest.raises(InfrastructureError, match="Cannot reach Slurm"):
        lifecycle.start(series := Series.draft(request_for(tmp_path)))
    assert lifecycle.is_active(series)  # nobody can tell yet

    script = tmp_path / "out/job.sbatch"
    by_user = f"echo '8|/other/job.sbatch'; echo '9|{script}'"
    by_id = f"echo 'PENDING|all|Priority|{script}'"
    slurm.answer("squeue", f'case "$*" in *--jobs=9*) {by_id};; *) {by_user};; esac')
    lifecycle.resume(series, detach=True)
    assert lifecycle.status_of(series).scheduler == "job 9 is pending: Priority"
    assert len(slurm.calls("sbatch --parsable")) == 1
    lifecycle.cancel(series)
    assert slurm.calls("scancel") == ["scancel 9"]

    slurm.answer("sbatch", "echo 10")
    lifecycle.resume(series, detach=True)
    assert lifecycle.submission_of(series).id == "10"


def test_a_result_that_the_file_system_shows_late_is_waited_for(slurm, tmp_path):
    slurm.lists("COMPLETED|all|None", script=tmp_path / "out/job.sbatch")
    series = Series.draft(request_for(tmp_path)).create()
    lifecycle.submit(series)
    answers = iter([[2]] * 30)  # the last run seems unfinished for the first 30 looks
    series.remaining = lambda: next(answers, [])
    lifecycle.follow(series)
    assert not list(answers) and series.result_file.exists()


def test_a_cancellation_that_slurm_drops_is_sent_again(slurm, tmp_path, monkeypatch):
    monkeypatch.setattr(lifecycle, "RECANCEL_S", 0)
    slurm.lists("PENDING|all|Priority", script=tmp_path / "out/job.sbatch")
    lifecycle.start(series := Series.draft(request_for(tmp_path)), detach=True)
    works = f"echo '#!/bin/sh' > {slurm.folder}/squeue"
    slurm.answer("scancel", f"[ -e once ] && {works}; touch once")
    lifecycle.cancel(series)
    assert len(slurm.calls("scancel")) == 2


@pytest.fixture
def suite_of(tmp_path):
    project = Project(tmp_path)
    for name in "abc":
        shutil.copy(project.conf / "benchmark/shell.yaml", project.conf / f"benchmark/{name}.yaml")

    def draft(names):
        words = project.words("launcher=slurm", f"benchmark={names}")
        return Suite.draft(Request.of("run", words, [project.conf]))

    return draft


def test_a_suite_cannot_be_planned_anew_without_a_member_that_is_queued(slurm, tmp_path, suite_of):
    slurm.lists("PENDING|all|Priority", script=tmp_path / "out/b/job.sbatch")
    lifecycle.start(suite_of("a,b"), detach=True)
    with pytest.raises(BadInput, match="out/b is being run"):
        lifecycle.start(suite_of("a,c"), detach=True)


def test_a_member_that_can_never_start_is_recorded_as_failed(slurm, tmp_path, suite_of):
    lifecycle.start(suite := suite_of("a,b"), detach=True)
    slurm.lists("PENDING|all|PartitionTimeLimit", script=tmp_path / "out/a/job.sbatch")
    with pytest.raises(InfrastructureError, match="2 of the 2"):
        lifecycle.resume(suite)
    entry = suite.result().series[0]
    assert entry.exit_code == 2 and "could never start" in entry.problem


def alarm_after(monkeypatch, seconds, reports, step=1):
    """The first alarm when each node sends `reports[node]` at every step."""
    clock = SimpleNamespace(monotonic=iter(range(0, seconds + 1, step)).__next__)
    monkeypatch.setattr(watchdog, "time", clock)
    dog = watchdog.Watchdog(2, silence_s=10, stall_s=100)
    for _ in range(seconds // step):
        for node, report in reports.items():
            dog.note(node, report)
        if alarm := dog.check():
            return alarm
    return None


WORKING, IDLE = NodeHeartbeat(working=True), NodeHeartbeat()


def test_the_watchdog_tells_dead_stopped_stuck_and_slow_apart(monkeypatch):
    assert alarm_after(monkeypatch, 10, {0: WORKING}) is None
    assert alarm_after(monkeypatch, 11, {0: WORKING})[1:3] == (1, None)
    stopped = NodeHeartbeat(working=True, stopped=[5])
    assert alarm_after(monkeypatch, 12, {0: WORKING, 1: stopped})[1:3] == (1, 5)
    assert "nothing has computed" in alarm_after(monkeypatch, 101, {0: IDLE, 1: IDLE}).reason
    assert alarm_after(monkeypatch, 1000, {0: IDLE, 1: WORKING}) is None


def test_the_watchdog_does_not_blame_nodes_for_a_suspended_driver(monkeypatch):
    assert alarm_after(monkeypatch, 3600, {}, step=3600) is None


class RayJob:
    """A mirrored folder, the job's log, and the folder that the log is applied to."""

    def __init__(self, root, capsys):
        self.remote, self.local, self._capsys = root / "remote", root / "local", capsys
        self.remote.mkdir()
        self.local.mkdir()
        self.mirror, self.log, self.fetched = Mirror(self.remote), "", 0

    def write(self, name, content, mode="ab"):
        (self.remote / name).parent.mkdir(parents=True, exist_ok=True)
        with (self.remote / name).open(mode) as file:
            file.write(content)
        self.mirror()
        self.log += self._capsys.readouterr().out

    def tail(self, count):
        text = "".join(self.log.splitlines(keepends=True)[-count:])
        self.fetched += len(text)
        return text

    def poll(self):
        Receiver(self.local, "job").catch_up(self.tail)


def test_a_poll_of_a_ray_job_fetches_only_the_new_end_of_its_log(tmp_path, capsys):
    job = RayJob(tmp_path, capsys)
    for number in range(500):
        job.write("attempts/0.1/output.log", b"line %d \xff\n" % number)
        job.log += f"said {number}\n"
        if number % 97 == 0:
            job.poll()
    job.poll()
    job.write("result.json", b"{}")
    job.fetched = 0
    job.poll()
    assert job.fetched < len(job.log) / 20
    Receiver(job.local, "job").finish(job.log + "the end\n")
    for name in ("attempts/0.1/output.log", "result.json"):
        assert (job.local / name).read_bytes() == (job.remote / name).read_bytes()
    said = [f"said {number}" for number in range(500)]
    assert (job.local / "driver.log").read_text().splitlines() == [*said, "the end"]


def test_the_mirror_replaces_and_deletes_files_and_ignores_a_cut_record(tmp_path, capsys):
    job = RayJob(tmp_path, capsys)
    job.write("old.txt", b"old")
    job.write("state.json", b"a long first version")
    job.poll()
    (job.remote / "old.txt").unlink()
    job.write("state.json", b"short", mode="wb")
    job.log += f'{MARK}["cut'
    job.poll()
    assert (job.local / "state.json").read_bytes() == b"short"
    assert not (job.local / "old.txt").exists()


def test_records_of_0_2_0_apply_and_none_leaves_the_folder(tmp_path):
    (local := tmp_path / "local").mkdir()
    content = base64.b64encode(b"text").decode()
    names = "result_0.txt", "../outside.txt", "job.json", ".lock"
    Receiver(local, "job").finish("".join(f"{MARK}{json.dumps([n, 0, content])}\n" for n in names))
    written = [p for p in tmp_path.rglob("*") if p.is_file() and p.read_bytes() == b"text"]
    assert written == [local / "result_0.txt"]
