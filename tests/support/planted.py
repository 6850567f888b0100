"""Faults that are planted in a test cluster from outside, for `accept` to find."""

import json
import os
import signal
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from support import ROOT
from support.faults import LAUNCHERS

HALF_CYCLE_S = 0.05
# In every process that the agent of this host forks, the fifth linear layer gets one bit wrong.
BIT_FLIP = """
import itertools, os, socket, sys

def plant():
    torch, calls = sys.modules.get("torch"), itertools.count()
    if not torch:
        return
    real = torch.nn.functional.linear

    def linear(*arguments):
        output = real(*arguments)
        if next(calls) == 4 and os.environ.get("LOCAL_RANK") == "0":
            output.data.view(-1).view(torch.int16)[0] ^= 1
        return output

    torch.nn.functional.linear = linear

if socket.gethostname() == {host!r}:
    os.register_at_fork(after_in_child=plant)
"""


def flipping_a_bit(folder, host):
    """The override that makes a host flip the lowest bit of one value."""
    (folder / "planted").mkdir()
    (folder / "planted/sitecustomize.py").write_text(BIT_FLIP.format(host=host))
    return f"launcher.env.PYTHONPATH={folder / 'planted'}{os.pathsep}{ROOT}"


@contextmanager
def in_background(work):
    """Call `work` again and again while the block runs."""
    done = threading.Event()

    def repeat():
        while not done.is_set():
            work()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _send(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def _agents(cluster, host):
    """The agent and its forks, but not the srun that names it in its own command line."""
    found = cluster.processes(host, "-m trainbench.launch.agent")
    with suppress(psutil.Error):
        return [process.pid for process in found if process.name().startswith("python")]
    return _agents(cluster, host)


def _with_descendants(pid):
    """psutil would take longer to find them than a cycle of `half_speed` lasts."""
    try:
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:
        return []
    return [pid, *(found for child in children for found in _with_descendants(int(child)))]


def half_speed(cluster, host):
    """Keep a host's agent and ranks stopped for half of the time."""
    roots = []

    def cycle():
        if not (pids := [pid for root in roots for pid in _with_descendants(root)]):
            roots[:] = _agents(cluster, host)[:1]
        for number in (signal.SIGSTOP, signal.SIGCONT):
            _send(pids, number)
            time.sleep(HALF_CYCLE_S if pids else 0.25)

    return in_background(cycle)


@contextmanager
def throttled(cluster, host, direction):
    """Limit what a host "sends" or "receives". The bridge in ctl has a port named after it."""
    where, device = (host, "eth0") if direction == "sends" else ("ctl", host)
    limit = "tbf", "rate", "200mbit", "burst", "128kb", "latency", "50ms"
    cluster.do("on", where, "tc", "qdisc", "replace", "dev", device, "root", *limit)
    try:
        yield
    finally:
        cluster.do("on", where, "tc", "qdisc", "del", "dev", device, "root")


def at_stage(folder, stage, strike):
    """Call `strike` once, when the acceptance in `folder` gets to a stage."""
    pending = [strike]

    def watch():
        with suppress(FileNotFoundError):
            if pending and stage in json.loads((folder / "progress.json").read_text())["stage"]:
                pending.pop()()
        time.sleep(0.05)

    return in_background(watch)


def accept_with(cli, cluster, launcher, faults, *overrides, out="out"):
    """Run `accept` on four hosts, and return its exit code and its result.

    A fault is a host and "slow", "sends", "receives" or "flips", or "dies" or "hangs" and a stage.
    """
    login, *words = LAUNCHERS[launcher]
    strikes = {
        "dies": lambda host: cluster.do("kill", host),
        "hangs": lambda host: _send(_agents(cluster, host), signal.SIGSTOP),
    }
    with ExitStack() as stack:
        for host, fault, *stage in faults:
            if fault == "flips":
                words.append(flipping_a_bit(cli.cwd, host))
            elif fault == "slow":
                stack.enter_context(half_speed(cluster, host))
            elif fault in strikes:
                strike = strikes[fault]
                stack.enter_context(at_stage(cli.cwd / out, *stage, lambda h=host, s=strike: s(h)))
            else:
                stack.enter_context(throttled(cluster, host, fault))
        process = cli.on(cluster, login).start(
            "accept", *words, "nodes=4", *overrides, f"out={out}"
        )
        output = "".join(process.communicate(timeout=900))
    assert process.returncode in (0, 1), output
    return process.returncode, json.loads((cli.cwd / out / "accept.json").read_text())
