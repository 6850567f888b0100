"""Makes sure that no process outlives the agent that started it.

The kernel ends the ranks with their agent, but not the processes that they have started, such as
data loaders. The supervisor is the agent's parent. It inherits those processes and kills them,
because they would slow every later run. Only a finisher, such as the keeper of a power meter, is
first given a few seconds to clean up.
"""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Collection
from contextlib import suppress

import psutil

PR_SET_PDEATHSIG = 1
PR_SET_NAME = 15
PR_SET_CHILD_SUBREAPER = 36
MAX_KILL_PASSES = 20
GRACE_S = 3  # how long a signalled agent has before it is killed
FINISHER_NAME = "tb-finisher"
FINISH_S = 8  # how long a finisher has after SIGHUP; a driver waits 10 s for its agents to end


def prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def die_with_parent(by_signal: int) -> None:
    prctl(PR_SET_PDEATHSIG, by_signal)


def become_finisher() -> None:
    """Have this process get SIGHUP instead of SIGKILL when its agent ends.

    It must then end itself and its descendants within FINISH_S.
    """
    ctypes.CDLL(None).prctl(PR_SET_NAME, FINISHER_NAME.encode())


def _finishers(processes: Collection[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with suppress(psutil.Error):
            if process.name() == FINISHER_NAME and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def end_descendants() -> None:
    """Kill every descendant of this process, once the finishers have had their time."""
    kill_descendants()
    finishers = _finishers(psutil.Process().children(recursive=True))
    for finisher in finishers:
        with suppress(psutil.Error):
            finisher.send_signal(signal.SIGHUP)
    deadline = time.monotonic() + FINISH_S + 1
    while _finishers(finishers) and time.monotonic() < deadline:
        time.sleep(0.05)
    if finishers:
        kill_descendants(spare_finishers=False)


def kill_descendants(
    spared: Collection[psutil.Process] = (), *, spare_finishers: bool = True
) -> None:
    """Kill every descendant of this process, except the `spared` children, finishers and theirs."""
    killed: set[psutil.Process] = set()
    for _ in range(MAX_KILL_PASSES):  # a process may fork between being listed and being killed
        found: set[psutil.Process] = set()
        for child in set(psutil.Process().children()) - set(spared):
            with suppress(psutil.Error):
                found |= {child, *child.children(recursive=True)}
        for finisher in _finishers(found) if spare_finishers else ():
            with suppress(psutil.Error):
                found -= {finisher, *finisher.children(recursive=True)}
        if found <= killed:
            return
        for process in found - killed:
            with suppress(psutil.Error):
                process.kill()
        killed |= found


def fork_under_supervisor() -> None:
    """Fork. The child returns and goes on as the agent, and the parent supervises it."""
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    if agent := os.fork():
        # A new command line, so that killing the agents by name does not kill this process too.
        os.execv(sys.executable, [sys.executable, "-P", "-m", __name__, str(agent)])
    die_with_parent(signal.SIGTERM)


def supervise(agent: int) -> int:
    """Wait for the agent, clean up after it, and return its exit code (negative for a signal)."""

    def pass_on(number: int, _: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(agent, signal.SIGKILL if number == signal.SIGALRM else number)
        signal.alarm(GRACE_S)

    signals = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGALRM)
    for number in signals:
        signal.signal(number, pass_on)
    while (ended := os.wait())[0] != agent:
        pass
    for number in signals:  # the agent's id may be reused from now on
        signal.signal(number, signal.SIG_IGN)
    signal.alarm(0)
    end_descendants()
    return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    code = supervise(int(sys.argv[1]))
    if code < 0:  # so that srun and the driver report the signal that ended the agent
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code)
