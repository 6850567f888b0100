"""The driver's connection to its agents."""

import logging
import os
import re
import shlex
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, NamedTuple

from trainbench.core.errors import InfrastructureError
from trainbench.launch.protocol import FRAME_MARK

AGENT = ("-P", "-u", "-m", "trainbench.launch.agent")  # Python's arguments that start an agent
DIAGNOSTIC_LINES = 15
CLOSE_TIMEOUT_S = 5

logger = logging.getLogger(__name__)

# A function that is called often during every wait, and raises an error to abort the wait.
Poll = Callable[[], None]


class Lost(NamedTuple):
    """The last item in the inbox, which says how the connection ended."""

    reason: str
    code: int


class Link:
    """Pipes to one process that stands for all agents: an agent itself, srun or Ray's bridge."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], name: str) -> None:
        self._name = name
        self.inbox: SimpleQueue[bytes | Lost] = SimpleQueue()
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._diagnostics: deque[bytes] = deque(maxlen=DIAGNOSTIC_LINES)
        pipe = subprocess.PIPE
        logger.debug("Starting %s", shlex.join(command))
        try:
            # The process gets its own session, so that Ctrl-C reaches only the driver.
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True
            )
        except OSError as error:
            raise InfrastructureError(f"Cannot start {command[0]}: {error.strerror}.") from error
        self._errors = _thread(self._read_errors, self._process.stderr)
        _thread(self._read, self._process.stdout)
        _thread(self._write, self._process.stdin)

    def send(self, data: bytes) -> None:
        """Queue the data for every agent, without waiting for it to be written."""
        self._outbox.put(data)

    def send_signal(self, number: int) -> None:
        """Signal the process and the others of its group, such as the commands of a script."""
        with suppress(ProcessLookupError, PermissionError):  # only sudo may be left in the group
            os.killpg(self._process.pid, number)

    def close(self, *, at_once: bool = False) -> None:
        self._outbox.put(None)
        if at_once:
            self._process.terminate()
        for ending in (signal.SIGTERM, signal.SIGKILL):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(CLOSE_TIMEOUT_S)
                return
            self.send_signal(ending)

    def _write(self, stream: IO[bytes]) -> None:
        with suppress(BrokenPipeError), stream:
            while (data := self._outbox.get()) is not None:
                stream.write(data)
                stream.flush()

    def _read_errors(self, stream: IO[bytes]) -> None:
        with stream:
            self._diagnostics.extend(stream)

    def _read(self, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                if FRAME_MARK not in line:  # such as a container runtime's complaint
                    self._diagnostics.append(line)
                if line.endswith(b"\n"):
                    self.inbox.put(line[:-1])
        code = self._process.wait()
        self._errors.join(1)
        output = b"".join(self._diagnostics.copy()).decode(errors="replace").strip()
        details = f": {output}" if output else "."
        if "\n" in output:  # srun's first error names the node
            first_error = re.search(r"(?m)^srun: error: (.*)", output)
            details = f"{f' ({first_error[1]})' if first_error else ''}. Last output:\n{output}"
        self.inbox.put(Lost(f"{self._name} {ending_of(code)}{details}", code))


def _thread(target: Callable[[IO[bytes]], None], stream: IO[bytes] | None) -> threading.Thread:
    thread = threading.Thread(target=target, args=[stream], daemon=True)
    thread.start()
    return thread


def ending_of(code: int) -> str:
    if code < 0:
        return f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"
