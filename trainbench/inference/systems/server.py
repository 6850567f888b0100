"""Starting and stopping the user's server on the node. If `stop` never runs, the agent kills it."""

import os
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

from trainbench.core.errors import BadInput
from trainbench.core.models import Frozen
from trainbench.launch.link import ending_of
from trainbench.launch.protocol import SCRATCH
from trainbench.launch.rendezvous import free_port

HOST, PORT = "{host}", "{port}"
POLL_S = 0.2
STOP_TIMEOUT_S = 20
LOG_BYTES = 2**22
TAIL_LINES = 15


class Start(Frozen):
    command: list[str]
    url: str
    host: str  # this node's address
    limit_s: float


class Running(Frozen):
    pid: int
    url: str
    log: Path


def start(request: Start) -> Running | str:
    """Start the server and wait until it answers. A failure is returned as its message."""
    port = str(free_port())
    url, *command = (
        word.replace(HOST, request.host).replace(PORT, port)
        for word in (request.url, *request.command)
    )
    if _is_up(url):
        raise BadInput(
            f"Something answers at {url} already, and would be measured in place of "
            f"system.serve. Stop it, or use {PORT} in the command for a free port."
        )
    with tempfile.NamedTemporaryFile(dir=os.environ[SCRATCH], delete=False) as log:
        try:
            process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        except OSError as error:
            Path(log.name).unlink()
            raise BadInput(
                f"Cannot start {command[0]} (system.serve): {error.strerror}."
            ) from error
    running = Running(pid=process.pid, url=url, log=Path(log.name))
    deadline = time.monotonic() + request.limit_s
    while not _is_up(url):
        if (code := process.poll()) is not None or time.monotonic() > deadline:
            late = f"did not answer at {url} within {request.limit_s:g} s (launcher.start_s)"
            tail = "\n".join(stop(running).splitlines()[-TAIL_LINES:])
            return f"The server {late if code is None else ending_of(code)}. Last output:\n{tail}"
        time.sleep(POLL_S)
    return running


def _is_up(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(f"{url.rstrip('/')}/models", timeout=5).close()
    except urllib.error.HTTPError as error:
        return error.code != 503  # 503 means that it is still loading its model
    except OSError:
        return False
    return True


def stop(running: Running) -> str:
    """Stop the server and its child processes, and return the end of its output."""
    with suppress(psutil.NoSuchProcess):
        server = psutil.Process(running.pid)
        processes = [server, *server.children(recursive=True)]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        for process in psutil.wait_procs(processes, STOP_TIMEOUT_S)[1]:
            process.kill()
    with running.log.open("rb") as log:
        log.seek(max(running.log.stat().st_size - LOG_BYTES, 0))
        text = log.read().decode(errors="replace")
    running.log.unlink()
    return text
