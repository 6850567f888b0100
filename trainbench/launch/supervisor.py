"""The agent's parent, which ends whatever the agent leaves running if it is killed outright.

The kernel ends the ranks with their agent, but not the processes that they have started, such as
data loaders. Those become children of this process, and would otherwise slow every later run.
"""

import os
import signal
import sys
from contextlib import suppress

from trainbench.launch.processes import (
    PR_SET_CHILD_SUBREAPER,
    die_with_parent,
    kill_descendants,
    prctl,
)

GRACE_S = 3


def fork_under_supervisor() -> None:
    """Returns in a new child, while this process becomes its supervisor."""
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    if agent := os.fork():
        # Under another command line, so that whoever kills every agent by name spares this.
        os.execv(sys.executable, [sys.executable, "-P", "-m", __name__, str(agent)])
    die_with_parent(signal.SIGTERM)


def supervise(agent: int) -> int:
    """The agent's exit code, negative for a signal."""

    def pass_on(number: int, _: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(agent, signal.SIGKILL if number == signal.SIGALRM else number)
        signal.alarm(GRACE_S)

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGALRM):
        signal.signal(number, pass_on)
    while (ended := os.wait())[0] != agent:
        pass
    signal.alarm(0)
    kill_descendants()
    return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    code = supervise(int(sys.argv[1]))
    if code < 0:  # so that srun and the driver report the signal that ended the agent
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)
