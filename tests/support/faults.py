"""Faults that strike the second run of a series on a test cluster."""

import json
import signal
import time
from dataclasses import dataclass

from support import SCRIPTED, wait_until
from support.cluster import RAY_HEAD

LAUNCHERS = {
    "slurm": ("ctl", "launcher=slurm"),
    "ray": ("n1", "launcher=ray", f"launcher.address={RAY_HEAD}:6379"),
}


@dataclass
class Struck:
    """A series whose run 1 waits on both nodes until `gate` is removed."""

    cli: object
    cluster: object
    process: object
    gate: object

    def strike(self, fault):
        """The seconds from the fault until the attempt is recorded as failed, and the reason."""
        started = time.monotonic()
        if fault == "rank killed":
            self.cluster.processes("n2", "scripted.py")[-1].kill()
        elif fault == "rank stopped":
            self.cluster.processes("n2", "scripted.py")[-1].send_signal(signal.SIGSTOP)
        elif fault == "node killed":
            self.cluster.do("kill", "n2")
        elif fault == "link cut":
            self.cluster.do("link", "n2", "down")
        record = self.cli.cwd / "out/attempts/1.1/attempt.json"
        reason = wait_until(lambda: json.loads(record.read_text())["reason"], 150)
        return time.monotonic() - started, reason


def series_held_in_run_1(cli, cluster, launcher, *overrides):
    host, *words = LAUNCHERS[launcher]
    cli = cli.on(cluster, host)
    (gate := cli.cwd / "gate").touch()
    words += [
        "nodes=2",
        "procs_per_node=1",
        "launcher.env.HOLD=1",
        f"launcher.env.HOLD_FILE={gate}",
    ]
    process = cli.start("run", *SCRIPTED, *words, *overrides)
    for rank in (0, 1):
        cli.await_line("1.1", f"{rank}: under way")
    return Struck(cli, cluster, process, gate)
