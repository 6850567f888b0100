"""A whole launcher in one file, whose scheduler is a shell. Only its entry point mentions it."""

import os
import shlex
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

from trainbench.launch.launcher import Launcher, QueueState, Submission
from trainbench.launch.link import AGENT, Link


class ToyLauncher(Launcher):
    @property
    def must_submit(self):
        return "TOY_JOB" not in os.environ

    def submit(self, driver):
        command = f"TOY_JOB=1 {shlex.join(driver.command)} >> {shlex.quote(str(driver.log))} 2>&1"
        pid = subprocess.check_output(["sh", "-c", f"{command} </dev/null & echo $!"], text=True)
        return Submission(kind="toy", id=pid.strip(), where="here")

    def state(self, submission):
        with suppress(psutil.Error):
            if psutil.Process(int(submission.id)).status() != psutil.STATUS_ZOMBIE:
                return QueueState(True, f"{submission} is running")
        return QueueState(False, f"{submission} has ended")

    def cancel(self, submission):
        with suppress(ProcessLookupError):
            os.kill(int(submission.id), signal.SIGTERM)

    def connect(self, env):
        assert not self.must_submit, "only a toy job may start agents"
        return Link([sys.executable, *AGENT, "0"], {**os.environ, **env}, name="the toy")
