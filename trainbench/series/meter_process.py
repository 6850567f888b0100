"""On a node: runs the site's power meter beside a run, and reads what it printed or wrote.

`start` leaves a keeper process behind, which owns the meter and everything that the meter starts.
`stop` ends the keeper. If the job is cancelled or the driver dies, the agent ends it with SIGHUP.
Either way, the keeper runs the meter's own stop command.
"""

import math
import os
import select
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from pydantic import Field

from trainbench.config.launcher import PowerMeter
from trainbench.core.models import Frozen
from trainbench.core.redaction import redact
from trainbench.launch import heartbeat
from trainbench.launch.protocol import SCRATCH
from trainbench.launch.supervisor import (
    FINISH_S,
    PR_SET_CHILD_SUBREAPER,
    become_finisher,
    kill_descendants,
    prctl,
)
from trainbench.rules.mllog import TOKEN, Event, parse_line, read_or_explain
from trainbench.rules.power import POWER_KEYS
from trainbench.rules.run import number

POLL_S = 0.05
LAST_READING_S = 2  # how long to wait for a reading that covers the end of the run
MAX_OUTPUT_BYTES = 2**28
SHOWN_CHARACTERS = 300


class MeterRequest(Frozen):
    meter: PowerMeter
    env: dict[str, str]


class MeterReport(Frozen):
    time_ms: int  # when the node was asked to stop, by its own clock
    # The time, key and value of each event, by the name of what was measured.
    events: dict[str, list[tuple[int, str, float]]] = Field(default_factory=dict)
    problem: str | None = None


def _folder() -> Path:
    return Path(os.environ[SCRATCH], "power")


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


def _wait_until(is_done: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not is_done():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_S)
    return True


def _runs_here(meter: PowerMeter) -> bool:
    return meter.per == "node" or os.environ["NODE_RANK"] == "0"


def start(request: MeterRequest) -> None:
    """Start the meter, and wait for its first reading. `stop` reports whatever goes wrong."""
    folder = _folder()
    if not _runs_here(request.meter):
        return
    with suppress(OSError):
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "logs").mkdir(parents=True)
        (folder / "output").touch()
        if (keeper := os.fork()) == 0:
            try:
                _Keeper(request, folder).run()
            except Exception as error:
                (folder / "problem").write_text(f"could not be run: {error}")
            finally:
                kill_descendants(spare_finishers=False)
                os._exit(0)
        (folder / "keeper").write_text(str(keeper))
        _wait_until(
            lambda: any(_events(folder)) or (folder / "problem").exists(), request.meter.timeout_s
        )


def stop(request: MeterRequest) -> MeterReport:
    folder, asked_ms = _folder(), _now_ms()
    if not _runs_here(request.meter):
        return MeterReport(time_ms=asked_ms)
    events: dict[str, list[tuple[int, str, float]]] = {}
    try:
        with suppress(psutil.NoSuchProcess):
            keeper = psutil.Process(int((folder / "keeper").read_text()))
            if keeper.ppid() == os.getppid():  # else it has ended, and its id was reused
                keeper.terminate()
                limit_s = LAST_READING_S + 2 * request.meter.timeout_s + 1
                _wait_until(lambda: keeper.status() == psutil.STATUS_ZOMBIE, limit_s)
                keeper.kill()
        for name, event in _events(folder):
            if event.key in POWER_KEYS and (value := number(event.value)) is not None:
                events.setdefault(name, []).append((int(event.time_ms), event.key, value))
        problem = _problem(folder)
    except OSError as error:
        problem = f"could not be run: {error}"
    return MeterReport(time_ms=asked_ms, events=events, problem=problem)


def _problem(folder: Path) -> str | None:
    if not (folder / "problem").exists():
        return None
    lines = (folder / "output").read_bytes().splitlines()
    last = lines[-1].partition(b" ")[2].decode(errors="replace") if lines else ""
    output = f". Its last output: {redact(last)[:SHOWN_CHARACTERS]}" if last else ""
    return (folder / "problem").read_text() + output


def _events(folder: Path) -> Iterator[tuple[str, Event]]:
    """The meter's events, each with the name of what it measured, which may be empty."""
    with (folder / "output").open("rb") as output:
        for line in output:
            arrival, _, text = line.partition(b" ")
            if TOKEN in text:
                if (event := parse_line(text)) and number(event.time_ms):
                    yield "", event
                continue
            with suppress(ValueError):  # the line is not a reading
                *name, watts = text.decode().split()
                if len(name) <= 1 and 0 <= float(watts) < math.inf:
                    yield "".join(name), Event("power_reading", float(watts), {}, int(arrival))
    for path in sorted((folder / "logs").glob("*.txt")):
        events = read_or_explain(path, POWER_KEYS).events
        yield from ((path.stem, event) for event in events if number(event.time_ms))


class _Keeper:
    """Runs the meter, and stores each line that it prints with the time of its arrival."""

    def __init__(self, request: MeterRequest, folder: Path) -> None:
        self._meter, self._folder, self._is_stopping = request.meter, folder, False
        self._exit_by = math.inf  # on the monotonic clock; SIGHUP sets it
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_stopping", True))
        signal.signal(signal.SIGHUP, self._hurry)
        become_finisher()
        prctl(PR_SET_CHILD_SUBREAPER, 1)  # so that a meter that daemonises stays a descendant
        os.close(int(os.environ.pop(heartbeat.VARIABLE)))
        self._env = os.environ | request.env | {"TRAINBENCH_POWER_DIR": str(folder / "logs")}
        # Programs buffer what they print to a pipe, which would make the arrival times wrong.
        self._reader, self._terminal = os.openpty()
        self._output = (folder / "output").open("ab", buffering=0)
        self._unfinished_line = b""

    def _hurry(self, *_: object) -> None:
        self._is_stopping = True
        self._exit_by = min(self._exit_by, time.monotonic() + FINISH_S)

    def run(self) -> None:
        meter, timeout_s = self._shell(self._meter.start), self._meter.timeout_s
        self._read_until(lambda: self._is_stopping or meter.poll(), math.inf)
        if meter.returncode:
            self._complain(f"exited with code {meter.returncode}")
        else:
            self._read_until(lambda: self._exit_by < math.inf, LAST_READING_S)
        if self._meter.stop:
            self._read_until(lambda: self._is_stopping, math.inf)
            stopper = self._shell(self._meter.stop)
            if not self._read_until(lambda: stopper.poll() is not None, timeout_s):
                self._complain(f"did not stop within {timeout_s:g} s, and was killed")
                return
            if stopper.returncode:
                self._complain(f"had a stop command that exited with code {stopper.returncode}")
        for process in _descendants():
            with suppress(psutil.Error):
                process.terminate()
        if not self._read_until(lambda: not _descendants(), timeout_s):
            self._complain(f"ignored SIGTERM for {timeout_s:g} s, and was killed")

    def _shell(self, lines: list[str]) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            ["bash", "-ec", "\n".join(lines)],
            env=self._env,
            stdout=self._terminal,
            stderr=self._terminal,
            start_new_session=True,
        )

    def _complain(self, problem: str) -> None:
        if not (path := self._folder / "problem").exists():
            path.write_text(problem)

    def _read_until(self, is_done: Callable[[], object], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while time.monotonic() < min(deadline, self._exit_by):
            was_done = is_done()  # asked first, so that a process's last output is still read
            if select.select([self._reader], [], [], 0 if was_done else POLL_S)[0]:
                text = self._unfinished_line + os.read(self._reader, 2**16)
                *lines, self._unfinished_line = text[-(2**17) :].split(b"\n")
                now = _now_ms()
                self._output.write(b"".join(b"%d %s\n" % (now, line.strip()) for line in lines))
                if self._output.tell() > MAX_OUTPUT_BYTES:
                    raise OSError(f"it printed over {MAX_OUTPUT_BYTES // 2**20} MiB")
            if was_done:
                return True
        return False


def _descendants() -> list[psutil.Process]:
    running = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running
