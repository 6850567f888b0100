"""Takes a job of any kind through its whole life cycle, on any launcher."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from support import CONFIGS, wait_until
from support.fork_server import WITH_PLUGINS
from support.inference import SYSTEMS

SCRIPTED = "--config-dir", CONFIGS, "procs_per_node=1"
DOUBLER = "--config-dir", SYSTEMS, "system=doubler", "scenario=offline", "compliance=false"
TWO_POINTS = "launcher.env.POINT=a,b"


class Kind(NamedTuple):
    words: tuple
    name: str  # in `status --json`
    units: int
    hooks: int = 1  # how often each unit runs launcher.before_run


KINDS = {
    "series": Kind(("run", *SCRIPTED, "benchmark=scripted"), "series", 3),
    "suite": Kind(("run", *SCRIPTED, "benchmark=scripted,twin"), "suite", 2, hooks=3),
    "net": Kind(
        ("net", "procs_per_node=1", "net.collectives=all_reduce", "net.sizes=1024", TWO_POINTS),
        "study",
        2,
    ),
    "scale": Kind(("scale", *SCRIPTED, "benchmark=scripted", TWO_POINTS), "study", 2, hooks=4),
    "bench": Kind(("bench", "procs_per_node=1", "steps=1", "repeats=2"), "bench", 2),
    "accept": Kind(("accept", "procs_per_node=1"), "accept", 1),
    "inference": Kind(("infer", *DOUBLER), "inference", 1),
    "sweep": Kind(("infer", *DOUBLER, "system.max_batch=4,8"), "sweep", 2),
    "quick": Kind(
        ("infer", "quick", *DOUBLER[:3], "system.max_batch=4,8", "concurrency=2", "duration_s=0.1"),
        "quick sweep",
        2,
    ),
    "rcp": Kind(
        ("rcp", "generate", *SCRIPTED, "benchmark=scripted", "benchmark.global_batch_size=8,16"),
        "RCP generation",
        2,
        hooks=6,
    ),
    "toy": Kind(("ping",), "ping", 2),
}


def on_a_cluster(*in_ci):
    """The kinds of job to test on a cluster. Each takes up to a minute, so CI runs only some."""
    names = "series", "suite", "scale", "inference", "net", "bench", "sweep", "quick", "rcp"
    return [pytest.param(name, marks=() if name in in_ci else pytest.mark.slow) for name in names]


def with_plugins(cli):
    cli.env["PYTHONPATH"] = WITH_PLUGINS
    return cli


def start_words(cli, kind, launcher):
    """The command that starts the job. A suite also needs a second benchmark."""
    words = [*kind.words, *launcher, "out=out"]
    if kind.name == "suite":
        (cli.cwd / "site/benchmark").mkdir(parents=True)
        shutil.copy(CONFIGS / "scripted.py", cli.cwd / "site")
        shutil.copy(CONFIGS / "benchmark/scripted.yaml", cli.cwd / "site/benchmark/twin.yaml")
        words += ["--config-dir", "site"]
    return words


def local_drivers(cli):
    pids = (json.loads(file.read_text())["id"] for file in cli.cwd.glob("out/**/job.json"))
    processes = [psutil.Process(int(pid)) for pid in pids if psutil.pid_exists(int(pid))]
    return [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]


def check_life_cycle(cli, store, kind, launcher, drivers):
    """`drivers()` gives the processes that are driving the job. Returns the command's words."""
    cli.env["MLFLOW_TRACKING_URI"] = store
    calls, gate, held = (cli.cwd / name for name in ("calls", "gate", "held"))
    done_first = min(kind.units - 1, 1)
    # This hook lets the first of several units through, and then holds the job while `gate` exists.
    hook = (
        f"echo >> {calls}; [ $(wc -l < {calls}) -le {done_first * kind.hooks} ] || "
        f"while [ -e {gate} ]; do touch {held}; sleep 0.05; done"
    )
    words = start_words(cli, kind, [*launcher, f"launcher.before_run={hook}"])

    def ask(*command):
        return json.loads(cli(*command, "--json").stdout)

    def await_state(state, done):
        wait_until(lambda: (now := ask("status", "out"))["state"] == state and now["done"] == done)

    gate.touch()
    assert ask(*words, "--detach")["state"] in ("queued", "running")
    wait_until(held.exists)
    await_state("running", done_first)
    assert ask("cancel", "out")["state"] == "cancelled"
    assert not drivers()

    held.unlink()
    cli("resume", "out", "--detach")
    wait_until(held.exists)
    for driver in drivers():
        driver.kill()
    await_state("stopped", done_first)

    gate.unlink()
    finished = cli("resume", "out", "--json")
    status = json.loads(finished.stdout)
    assert (status["kind"], status["state"], status["done"]) == (kind.name, "finished", kind.units)
    assert "Published to" in finished.stderr
    # Only the unit that was interrupted, once by `cancel` and once by the kill, was started again.
    assert len(calls.read_text()) == kind.units * kind.hooks + 2

    runs = ask("publish", "out")["runs"]
    assert runs and all(run in finished.stderr for run in runs)
    assert "<h1" in Path(ask("report", "out")["report"]).read_text()
    return words
