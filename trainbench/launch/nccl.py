"""NCCL's settings and its debug log, which is the only place where it names its network.

RCCL has the same variables and writes the same lines.
"""

import glob
import os
import re
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from trainbench.core.redaction import is_secret_name
from trainbench.launch import sysfs
from trainbench.launch.protocol import SCRATCH

OUR_LOG = f"${SCRATCH}/nccl.%p.log"
INFO, WARNING, NETWORK = "NCCL INFO ", "NCCL WARN ", "Using network "
# The lines that name the network, or explain the choice. NCCL prints hundreds of others per rank.
ABOUT_TRANSPORT = re.compile(
    rf"[NR]CCL version|{NETWORK}|NET/(IB|Socket) ?: (Using|No device)|libibverbs"
    r"|NET/OFI (Initializing|Selected)|NCCL_(NET|IB_DISABLE|IB_HCA) set by|MNNVL 1 cliqueId"
)
# A rank that srun starts has no agent to follow its log, so these bash lines filter it with grep.
SHELL_FILTER = f"""
exec {{nccl_log}}> >(grep --line-buffered -E '{WARNING}|{ABOUT_TRANSPORT.pattern}' 2>/dev/null)
export NCCL_DEBUG_FILE=/proc/$!/fd/0
"""
MAX_USERS_LOG_BYTES = 2**23  # NCCL names its network early, and may log every collective later
CLOCK_SKEW_S = 5  # a file server sets a file's time by its own clock


def settings() -> dict[str, str]:
    """NCCL's variables as it reads them: the environment first, then the user's and site's file."""
    users_file = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")  # noqa: PTH111
    found: dict[str, str] = {}
    for file in (sysfs.path("etc/nccl.conf"), Path(users_file)):
        found |= dict(re.findall(r"(?m)^(NCCL_\w+)=(.*)", sysfs.text_of(file)))
    found |= {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}
    return {name: value for name, value in found.items() if not is_secret_name(name)}


def debug_variables(users: Mapping[str, str]) -> dict[str, str]:
    """The variables that make NCCL name its network, or none if the user has a log of their own."""
    if users.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE") or users.get("NCCL_DEBUG_FILE"):
        return {}
    return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,ENV"}


def sets_up_own_log(script: str) -> bool:
    """Whether a script or command line, outside its comments, asks NCCL for a log."""
    lines = (line.partition("#")[0] for line in script.splitlines() if "NCCL_DEBUG" in line)
    return any(re.search(r"NCCL_DEBUG(_FILE|\b.{0,40}(?i:INFO|TRACE))", line) for line in lines)


class LogFiles:
    """The files that NCCL writes on this node during one task, which the agent follows."""

    def __init__(self, name: str, workdir: str | None) -> None:
        """`name` is OUR_LOG, or the user's NCCL_DEBUG_FILE."""
        self._is_ours, self._host = name == OUR_LOG, socket.gethostname().partition(".")[0]
        name = glob.escape(str(Path(workdir or "", os.path.expandvars(name))))
        self._pattern = name.replace("%h", self._host).replace("%p", "*")
        self._started = time.time() - CLOCK_SKEW_S
        self._offsets: dict[Path, int] = {}
        self._seen: set[str] = set()

    def news(self) -> Iterator[str]:
        """The new lines for the job's output: each fact about the transport once, and warnings."""
        if not self._is_ours and any(message.startswith(NETWORK) for message in self._seen):
            return  # stop reading, since the user's files may lie on a shared file system
        for line in self._new_lines():
            message = line.rpartition(INFO)[2]
            if not self._is_ours and f"{self._host}:" not in line:
                continue  # another node wrote it
            if WARNING in line and self._is_ours:
                yield line
            elif ABOUT_TRANSPORT.search(message) and message not in self._seen:
                self._seen.add(message)
                yield line

    def remove(self) -> None:
        for file in self._offsets if self._is_ours else ():
            file.unlink(missing_ok=True)

    def _new_lines(self) -> list[str]:
        lines = []
        for file in map(Path, sorted(glob.glob(self._pattern))):  # noqa: PTH207
            with suppress(OSError):
                offset = self._offsets.get(file, 0)
                is_wanted = self._is_ours or offset < MAX_USERS_LOG_BYTES
                if is_wanted and file.is_file() and file.stat().st_mtime >= self._started:
                    with file.open("rb") as log:
                        log.seek(offset)
                        whole, newline, _ = log.read().rpartition(b"\n")
                    self._offsets[file] = offset + len(whole + newline)
                    lines += whole.decode(errors="replace").splitlines()
        return lines
