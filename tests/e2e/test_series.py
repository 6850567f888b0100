"""A series from start to end, and through interruptions, on the local launcher."""

import hashlib
import json
import mmap
import os
import pty
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from support import BRIEF, CONFIGS, ROOT, SCRIPTED, codes_of, finish, wait_until, write_files

from trainbench.data.node import is_cached
from trainbench.rules.mllog import read_log
from trainbench.rules.run import value_of


def held(cli, runs):
    """Settings that keep these runs waiting until the returned file is removed."""
    (gate := cli.cwd / "gate").touch()
    cli.env |= {"HOLD": runs, "HOLD_FILE": gate}
    return gate


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.trains
def test_kill_9_leaves_nothing_running_and_resume_repeats_nothing(cli):
    driver = cli.start("run", *BRIEF, "runs=3", "benchmark.target.value=3", "device=cpu")
    cli.await_line("1.1", "run_start")
    driver.send_signal(signal.SIGSTOP)  # so that it cannot get further while we look
    family = psutil.Process(driver.pid).children(recursive=True)
    driver.kill()
    assert family
    wait_until(lambda: all(map(is_gone, family)), 10)
    first_log = (cli.cwd / "out/result_0.txt").read_text()
    cli("resume", "out")
    assert (cli.cwd / "out/result_0.txt").read_text() == first_log
    finished = [a["run"] for a in cli.attempts().values() if a["outcome"] == "finished"]
    assert finished == [0, 1, 2]


def test_a_killed_series_resumes_with_its_finished_runs(cli):
    gate = held(cli, "2")
    driver = cli.start("run", *SCRIPTED, "runs=4")
    cli.await_line("2.1", "under way")
    assert cli("status", "out").stdout.startswith("running: 2 of 4 runs done")
    assert "another process" in cli("resume", "out", code=2).stderr
    driver.kill()
    driver.wait()
    kept = [(cli.cwd / f"out/result_{run}.txt").read_text() for run in (0, 1)]
    (cli.cwd / "out/result_1.txt").unlink()  # as if killed between the log and its copy
    assert cli("status", "out").stdout.startswith("stopped")

    gate.unlink()
    cli("resume", "out")
    assert [(cli.cwd / f"out/result_{run}.txt").read_text() for run in (0, 1)] == kept
    outcomes = {name: attempt["outcome"] for name, attempt in cli.attempts().items()}
    assert outcomes == dict.fromkeys(["0.1", "1.1", "2.2", "3.1"], "finished") | {
        "2.1": "interrupted"
    }
    seeds = [value_of(read_log(cli.cwd / f"out/attempts/2.{n}/mllog.txt"), "seed") for n in (1, 2)]
    assert seeds[0] == seeds[1]
    assert {"retry", "median_window"} <= set(codes_of(cli.result()))

    before = cli.attempts(), cli.result()
    cli("resume", "out")
    assert (cli.attempts(), cli.result()) == before


def test_detach_cancel_and_resume(cli):
    gate = held(cli, "1")
    cli("run", *SCRIPTED, "--detach")
    cli.await_line("1.1", "under way")
    assert "1 of 3 runs finished" in cli("cancel", "out").stdout
    assert cli("status", "out").stdout.startswith("cancelled: 1 of 3")
    assert cli.result()["verdict"] == "provisional"
    gate.unlink()
    cli("resume", "out")
    assert cli.result()["verdict"] == "valid"


def test_ctrl_c_keeps_finished_runs(cli):
    held(cli, "1")
    driver = cli.start("run", *SCRIPTED)
    cli.await_line("1.1", "under way")
    driver.send_signal(signal.SIGINT)
    assert "1 of 3 runs are finished and kept" in finish(driver, 130).stderr


def test_a_folder_with_another_series_is_left_alone(cli):
    cli("run", *SCRIPTED)
    before = {path: path.read_bytes() for path in cli.cwd.rglob("*") if path.is_file()}
    assert "already holds a job (series)" in cli("run", *SCRIPTED, code=2).stderr
    assert {path: path.read_bytes() for path in cli.cwd.rglob("*") if path.is_file()} == before


@pytest.mark.cold_start
def test_a_closed_pipe_changes_neither_the_series_nor_the_exit_code(cli):
    driver = cli.start("run", *SCRIPTED)
    driver.stdout.close()
    driver.stderr.close()
    assert (driver.wait(), cli.result()["verdict"]) == (0, "valid")


def test_seeds_are_fresh_unless_fixed(cli):
    for out, seed in (("a", "null"), ("b", "null"), ("c", 5), ("d", 5)):
        cli("run", *SCRIPTED, f"out={out}", f"seed={seed}")
    a, b, c, d = ({run["seed"] for run in cli.result(out)["runs"]} for out in "abcd")
    assert len(a | b | c) == 9
    assert c == d


def test_changed_code_is_refused_on_resume_unless_accepted_and_then_disclosed(cli):
    shutil.copytree(CONFIGS, cli.cwd / "conf")
    words = "--config-dir", "conf", *SCRIPTED[2:], "launcher.retries=0"
    cli("run", *words, PLAY="ok,crash", code=3)
    with (cli.cwd / "conf/scripted.py").open("a") as script:
        script.write("# faster\n")
    assert "The system has changed" in cli("resume", "out", code=2).stderr
    cli("resume", "out", "--accept-changes")
    assert {"system_changed", "files_changed"} <= set(codes_of(cli.result()))


def test_hooks_and_a_sites_cache_command_run_in_order(cli):
    hooks = [
        f"launcher.{key}=echo {key} $TRAINBENCH_RUN_INDEX"
        for key in ("before_run", "clear_cache", "after_run")
    ]
    cli("run", *SCRIPTED, *hooks, "runs=1")
    lines = (cli.cwd / "out/attempts/0.1/output.log").read_text().splitlines()
    assert [*lines[:2], lines[-1]] == ["0: before_run 0", "0: clear_cache 0", "0: after_run 0"]
    assert value_of(read_log(cli.cwd / "out/result_0.txt"), "cache_clear") is True
    failed = cli("run", *SCRIPTED, "launcher.clear_cache=echo no sudo; false", "out=b", code=3)
    assert "no sudo" in failed.stderr
    hung = cli(
        "run", *SCRIPTED, "launcher.after_run=sleep 99", "launcher.stall_s=1", "runs=1", "out=c"
    )
    assert "went wrong after its clock had stopped. A hook is stuck on" in hung.stdout


def test_the_data_leaves_the_page_cache_before_a_run_or_the_result_says_so(cli, request):
    cache = request.config.cache.mkdir("page_cache")  # the temporary folder may be in memory
    content = b"x" * 2**20
    source = {"file": "t.bin", "path": "t.bin", "sha256": hashlib.sha256(content).hexdigest()}
    benchmark = {"defaults": ["scripted", "_self_"], "data": {"name": "t", "sources": [source]}}
    write_files(cli.cwd, {"benchmark/mine.yaml": json.dumps(benchmark), "t.bin": content.decode()})
    cli.env["TRAINBENCH_DATA"] = cache
    words = "--config-dir", ".", *SCRIPTED, "benchmark=mine", f"benchmark.command.workdir={CONFIGS}"
    cli("data", "fetch", *words)
    (data,) = cache.glob("t-*/t.bin")
    assert data.read_bytes() == content and is_cached(data)

    gate = held(cli, "0")
    driver = cli.start("run", *words, "runs=1")
    cli.await_line("0.1", "under way")
    assert not is_cached(data)  # the script never reads it
    gate.unlink()
    finish(driver)
    assert value_of(read_log(cli.cwd / "out/result_0.txt"), "cache_clear") is True
    assert "cache_clear" not in codes_of(cli.result())

    with data.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        assert mapped[:] == content  # the kernel keeps pages that a process has mapped
        cli("run", *words, "runs=1", "out=mapped")
    assert value_of(read_log(cli.cwd / "mapped/result_0.txt"), "cache_clear") is False
    assert "cache_clear" in codes_of(cli.result("mapped"))


def test_a_terminal_gets_the_live_panel(cli):
    gate = held(cli, "1")
    ours, theirs = pty.openpty()
    env = os.environ | {k: str(v) for k, v in cli.env.items()} | {"TERM": "xterm", "COLUMNS": "100"}
    command = ["trainbench", "run", *SCRIPTED]
    with subprocess.Popen(command, cwd=cli.cwd, env=env, stdout=theirs, stderr=theirs) as driver:
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen += chunk
                if b"run 1: 9 at 0 samples" in screen:
                    gate.unlink(missing_ok=True)
    assert driver.returncode == 0
    assert "━".encode() in screen and b"1 of 3 runs done" in screen


@pytest.mark.parametrize("command", ["status", "resume", "cancel"])
def test_a_wrong_folder_and_a_newer_format_are_refused(cli, command):
    assert "not a job folder" in cli(command, "nowhere", code=2).stderr
    (cli.cwd / "plan.json").write_text('{"format": 99}')
    assert "upgrade trainbench" in cli(command, ".", code=2).stderr


def test_the_wheel_runs_outside_the_checkout(cli):
    build = [sys.executable, "-m", "build", "--outdir", cli.cwd / "dist", ROOT]
    subprocess.run(build, check=True, capture_output=True)
    shutil.unpack_archive(next(cli.cwd.glob("dist/*.whl")), cli.cwd / "site", "zip")
    assert {path.name.partition("-")[0] for path in (cli.cwd / "site").iterdir()} == {"trainbench"}
    cli.env["PYTHONPATH"] = cli.cwd / "site"
    done = cli("run", "--dry-run", "launcher=slurm")
    assert "#SBATCH" in done.stdout and "RCP table (bundled" in done.stderr
    shutil.rmtree(cli.cwd / "site/trainbench/_data/rcp")
    assert "No RCP table exists" in cli("run", "--dry-run").stderr  # so the wheel's copy was in use
