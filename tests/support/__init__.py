"""Helpers shared by the tests."""

import json
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest

from trainbench.core.findings import DISTURBED
from trainbench.rules.mllog import read_log
from trainbench.rules.run import quality_curve

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
EXAMPLES = ROOT / "examples"
CONFIGS = Path(__file__).with_name("configs")
# A stand-in for training that takes a moment and needs no torch.
SCRIPTED = ("--config-dir", CONFIGS, "benchmark=scripted", "tracking=off", "out=out")
WARM = ("benchmark.optimizer.warmup_steps=10",)
# Real training, to a target that takes 30 steps.
BRIEF = ("benchmark.target.value=3.3", *WARM, "seed=1", "tracking=off", "out=out")


def require(condition, reason):
    """Skip where a tool or file is lacking, except in CI, which must have them all."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def unpacked(name, tmp_path_factory):
    """A new folder with the content of an archive of published files."""
    archive = SHARED / "published" / name
    require(archive.exists(), f"needs {archive}")
    folder = tmp_path_factory.mktemp("published")
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    return folder


def shared_by_workers(tmp_path_factory):
    """The one temporary folder of this pytest run, however many workers it has."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


class Cli:
    """The installed command, as a user calls it in a working directory."""

    def __init__(self, cwd, env, prefix=()):
        self.cwd, self.env, self.prefix = cwd, env, list(prefix)
        self.started = []

    def on(self, cluster, host):
        other = Cli(self.cwd, self.env, cluster.prefix(host))
        other.started = self.started
        return other

    def start(self, *words, **env):
        env = {name: str(value) for name, value in (self.env | env).items()}
        command = [sys.executable, "-P", "-m", "trainbench", *map(str, words)]
        if self.prefix:  # a test host starts with an empty environment
            command = [*self.prefix, "env", *map("=".join, env.items()), *command]
        process = subprocess.Popen(
            command,
            cwd=self.cwd,
            env=None if self.prefix else os.environ | env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.started.append(process)
        return process

    def __call__(self, *words, code=0, **env):
        return finish(self.start(*words, **env), code)

    def result(self, out="out"):
        return json.loads((self.cwd / out / "result.json").read_text())

    def attempts(self, out="out"):
        paths = sorted((self.cwd / out).glob("attempts/*/attempt.json"))
        return {path.parent.name: json.loads(path.read_text()) for path in paths}

    def await_line(self, attempt, text, out="out"):
        path = self.cwd / out / "attempts" / attempt / "output.log"
        wait_until(lambda: path.exists() and text in path.read_text())


def finish(process, code=0):
    stdout, stderr = process.communicate(timeout=480)
    assert process.returncode == code, stdout + stderr
    return subprocess.CompletedProcess(process.args, code, stdout, stderr)


def wait_until(condition, seconds=180):
    asked = time.monotonic()
    deadline = asked + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        # A costly condition is asked less often, or the wait would keep a core busy.
        time.sleep(min(0.02 + 4 * (time.monotonic() - asked), 1))
        asked = time.monotonic()
    return value


def curve_of(log):
    return [point.quality for point in quality_curve(read_log(log))]


def codes_of(result):
    """Without the disturbances, which the tests that run beside this one really cause."""
    return [found["code"] for found in result["findings"] if found["code"] not in DISTURBED]


def folder_with(tmp_path, **files):
    for name, content in files.items():
        path = tmp_path / "conf" / f"{name.replace('__', '/')}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [tmp_path / "conf"]


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def stored_result(folder):
    """A study's result as its file holds it, and not as it would be computed today."""
    from trainbench.network.result import NetResult
    from trainbench.scaling.result import ScaleResult

    kind = NetResult if (folder / NetResult.file_name).exists() else ScaleResult
    return kind.load(folder / kind.file_name)
