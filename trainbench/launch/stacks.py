"""On a node: makes the ranks of a stuck job print their stacks and their flight records."""

import faulthandler
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from trainbench.launch import heartbeat
from trainbench.launch.protocol import FLIGHT_MARK

STACK_SIGNAL, FLIGHT_SIGNAL = signal.SIGRTMIN + 4, signal.SIGRTMIN + 5
SAMPLE_S = 1
PRINT_S = 0.25  # how long a process gets to print its stack
# A job's flight records hold this many collectives in all, but at least a few of each rank.
MAX_FLIGHT_ENTRIES, MIN_ENTRIES_PER_RANK = 100_000, 4

FlightRecord = Callable[[], list[dict[str, Any]]]


# In a rank that calls a function of ours


def enable() -> None:
    """Print the stacks on request, and after a crash. Call this before any thread is started."""
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL)  # this works even while C code holds the GIL
    signal.pthread_sigmask(signal.SIG_BLOCK, [FLIGHT_SIGNAL])  # the monitor thread takes it


def start_monitor(flight_record: FlightRecord, *, spins: bool) -> None:
    """Start the thread that prints the flight record on request.

    For a rank that `spins` while it waits, as NCCL and CUDA do, the thread also tells the agent
    whenever the main thread has moved on.
    """

    def monitor() -> None:
        last_position = None
        while not signal.sigtimedwait([FLIGHT_SIGNAL], SAMPLE_S):
            if spins and (position := _position_of_main_thread()) != last_position:
                last_position = position
                heartbeat.send(heartbeat.PYTHON_ADVANCED)
        _print_flight_record(flight_record())

    threading.Thread(target=monitor, name="trainbench-monitor", daemon=True).start()


def _position_of_main_thread() -> tuple[int, int, int]:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return id(frame), id(frame.f_code), frame.f_lasti


def _print_flight_record(entries: list[dict[str, Any]]) -> None:
    """Print the collectives around the first unfinished one, each on a line of its own."""
    count = max(MAX_FLIGHT_ENTRIES // int(os.environ["WORLD_SIZE"]), MIN_ENTRIES_PER_RANK)
    unfinished = next((i for i, entry in enumerate(entries) if not entry["retired"]), len(entries))
    end = min(unfinished + count // 2, len(entries))
    for entry in entries[max(end - count, 0) : end]:
        os.write(1, f"{FLIGHT_MARK}{json.dumps(entry)}\n".encode())


# In the agent


def ask_our_ranks(pids: Iterable[int]) -> None:
    processes = [process for pid in pids for process in _python_processes(pid)[:1]]
    for number in (STACK_SIGNAL, FLIGHT_SIGNAL):
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(number)
        time.sleep(PRINT_S)


def abort_commands(pids: Iterable[int], read_output: Callable[[], None]) -> None:
    """Abort a user command's Python processes, so that PYTHONFAULTHANDLER prints their stacks.

    They may share one pipe, and would fail as soon as a peer ends. So all are suspended first, and
    then aborted one at a time.
    """
    processes = [process for pid in pids for process in reversed(_python_processes(pid))]
    for process in processes:
        with suppress(psutil.Error):
            process.suspend()
    for process in processes:
        with suppress(psutil.Error):
            process.rlimit(psutil.RLIMIT_CORE, (0, 0))
            process.send_signal(signal.SIGABRT)
            process.resume()
            deadline = time.monotonic() + PRINT_S
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)
        read_output()


def _python_processes(pid: int) -> list[psutil.Process]:
    """This process and its descendants if they run Python, without forks such as data loaders."""
    found = []
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                parent = process.parent() if process != root else None
                is_fork = parent and parent.cmdline() == process.cmdline()
                if Path(process.exe()).name.startswith("python") and not is_fork:
                    found.append(process)
    return found
