"""Runs a driver as a Ray job, and copies its files back.

Ray Jobs can upload a folder, but return nothing except the job's log. So the driver prints each
change to its folder as a numbered record in that log, and `sync` applies the records it has not
yet seen.
"""

import base64
import json
import logging
import os
import shlex
import shutil
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from trainbench.core.errors import InfrastructureError, is_our_bug
from trainbench.core.files import write_atomically
from trainbench.core.redaction import redact
from trainbench.data.node import locate
from trainbench.launch.launcher import DRIVER_LOG, Driver, QueueState, Submission
from trainbench.launch.ray.cluster import IN_RAY_JOB, NO_OUTSIDE_CALLS, check_reachable

MARK = "@trainbench-file "
DELETED = -1  # in place of a record's offset
NEVER_COPIED = (".*", "job.*", "cancel", DRIVER_LOG)  # these belong to the submitting side
APPENDED_TO = (".log", ".txt")
MIRROR_S = 1
TIMEOUT_S = 60
FIRST_TAIL_LINES, TAIL_GROWTH = 16, 4
MAX_UPLOAD_BYTES = 90 * 2**20  # within the smallest limit that Ray has had on a working directory

logger = logging.getLogger(__name__)


def submit(driver: Driver, dashboard: str) -> Submission:
    with tempfile.TemporaryDirectory() as staging:
        # Earlier output stays behind, since the driver only needs to know what is finished.
        skipped = shutil.ignore_patterns(*NEVER_COPIED, "*.log")
        shutil.copytree(driver.folder, Path(staging, "job"), ignore=skipped)
        room = MAX_UPLOAD_BYTES
        for data in driver.datasets:
            room -= sum(file.size for file in data.files.values())
            if data.files and room > 0:
                shutil.copytree(data.folder, Path(staging, "data", Path(data.folder).name))
        command = ["python", "-u", "-m", "trainbench", "drive", "job", *driver.flags]
        with _client(dashboard) as client:
            identity = client.submit_job(
                entrypoint=f"{IN_RAY_JOB}=1 {shlex.join(command)}",
                submission_id=f"trainbench-{uuid.uuid4().hex[:12]}",
                runtime_env={"working_dir": staging},
            )
    return Submission(kind="ray", id=identity, where=dashboard)


def final_state(job: Submission, folder: Path) -> QueueState | None:
    """The state of a job that has ended, if all its files have already been copied back."""
    ended = folder / f".ended.{job.id}"
    return QueueState(False, ended.read_text()) if ended.exists() else None


def sync(job: Submission, folder: Path) -> QueueState:
    receiver = Receiver(folder, job.id)
    try:
        with _client(job.where) as client:
            status = (details := client.get_job_info(job.id)).status
            if status.is_terminal():
                receiver.finish(client.get_job_logs(job.id))
            elif status == "RUNNING":
                receiver.catch_up(partial(_end_of_log, client, job.id, details.driver_node_id))
    except InfrastructureError as error:
        if "does not exist" not in str(error):
            return QueueState(True, f"job {job.id} cannot be reached. {error}", unknown=True)
        return QueueState(False, f"job {job.id} is no longer known to the cluster")
    if status.is_terminal():
        write_atomically(folder / f".ended.{job.id}", text := f"job {job.id} ended as {status}")
        return QueueState(False, text)
    return QueueState(True, f"job {job.id} is {status.lower()}", waiting=status == "PENDING")


def _end_of_log(client: Any, job_id: str, node_id: str, lines: int) -> str:
    """The last lines of a job's log, or the whole log if the dashboard does not serve a part."""
    # The client's public methods fetch only the whole log. This private one adds the token for us.
    query = {"submission_id": job_id, "node_id": node_id, "lines": lines}
    response = client._do_request("GET", "/api/v0/logs/file", params=query, timeout=TIMEOUT_S)
    if response.ok:
        return str(response.content.decode(errors="replace"))
    logger.debug("The dashboard refused a part of the log: %s", response.text)
    return str(client.get_job_logs(job_id))


def cancel(job: Submission) -> None:
    with _client(job.where) as client:
        client.stop_job(job.id)


@contextmanager
def _client(dashboard: str) -> Iterator[Any]:
    check_reachable(dashboard)
    os.environ.update(NO_OUTSIDE_CALLS, RAY_API_SERVER_ADDRESS=dashboard)
    from ray.job_submission import JobSubmissionClient

    for name in ("ray", "ray.dashboard.modules.dashboard_sdk"):
        logging.getLogger(name).setLevel(logging.WARNING)
    try:
        yield JobSubmissionClient(dashboard)
    except Exception as error:  # Ray raises RuntimeError, ConnectionError and types of its own
        if is_our_bug(error):
            raise
        logger.debug("Ray Jobs failed.", exc_info=True)
        reason = redact(" ".join(str(error).split())[:400])
        raise InfrastructureError(f"Ray Jobs at {dashboard} failed: {reason}") from error


class Receiver:
    """Applies the records in a job's log to the local folder, each of them once."""

    def __init__(self, folder: Path, job_id: str) -> None:
        self._folder = folder.resolve()
        self._applied_file = folder / f".synced.{job_id}"  # how many records have been applied
        self._lock = FileLock(folder / ".lock.sync")

    def catch_up(self, tail: Callable[[int], str]) -> None:
        """Fetch only as much of the end of the log as is new. `tail(n)` gives its last n lines."""
        with self._lock:
            applied, count = self._applied(), FIRST_TAIL_LINES
            while True:
                lines = _whole_lines(tail(count))
                records = [index for index, line in enumerate(lines) if MARK in line]
                if len(lines) < count - 1:  # that is the whole log; its last line may be cut off
                    first_number = 0
                    break
                number = _number_of(lines[records[0]]) if records else None
                if number is not None and number < applied:
                    first_number = number
                    break
                count *= TAIL_GROWTH
            if records:  # plain output after the last record waits for the next record
                self._apply(lines[: records[-1] + 1], first_number)

    def finish(self, whole_log: str) -> None:
        with self._lock:
            self._apply(_whole_lines(whole_log), 0)

    def _applied(self) -> int:
        return int(self._applied_file.read_text()) if self._applied_file.exists() else 0

    def _apply(self, lines: list[str], number: int) -> None:
        applied, output = self._applied(), []
        for line in lines:
            text, is_record, record = line.partition(MARK)
            if number >= applied:
                output.append(text)
                if is_record:
                    self._write(*json.loads(record)[:3])
            number += bool(is_record)
        with (self._folder / DRIVER_LOG).open("a", encoding="utf-8") as log:
            log.writelines(output)
        write_atomically(self._applied_file, str(max(number, applied)))

    def _write(self, name: str, offset: int, encoded: str) -> None:
        path = (self._folder / name).resolve()
        if not (path.is_relative_to(self._folder) and _is_copied(path.relative_to(self._folder))):
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        if offset == DELETED:
            path.unlink(missing_ok=True)
        elif offset == 0:
            write_atomically(path, base64.b64decode(encoded))
        else:
            with path.open("ab") as file:
                file.truncate(offset)
                file.write(base64.b64decode(encoded))


def _whole_lines(text: str) -> list[str]:
    return [f"{line}\n" for line in text.split("\n")[:-1]]


def _number_of(line: str) -> int | None:
    """A job that 0.2.0 submitted does not number its records, so its whole log is needed."""
    record = json.loads(line.partition(MARK)[2])
    return record[3] if len(record) > 3 else None


def _is_copied(relative: Path) -> bool:
    return not any(fnmatch(part, pattern) for part in relative.parts for pattern in NEVER_COPIED)


class Mirror:
    """Prints a record for each change in a folder: the new end of a log, or a whole other file."""

    def __init__(self, root: Path) -> None:
        self._root, self._lock, self._records = root, threading.Lock(), 0
        self._sent = {path: (status, 0) for path, status in self._files().items()}

    def __call__(self) -> None:
        with self._lock:
            files = self._files()
            for path in self._sent.keys() - files.keys():
                del self._sent[path]
                self._print(path, DELETED, b"")
            # Oldest first, so that a log arrives before the file that says it is complete.
            for path, status in sorted(files.items(), key=lambda item: item[1].st_mtime_ns):
                before, sent = self._sent.get(path, (None, 0))
                if before and _version(before) == _version(status):
                    continue
                is_same_file = before and before.st_ino == status.st_ino
                has_grown = is_same_file and path.suffix in APPENDED_TO and status.st_size >= sent
                with suppress(FileNotFoundError), path.open("rb") as file:
                    self._print(path, file.seek(sent if has_grown else 0), file.read())
                    self._sent[path] = status, file.tell()

    def _files(self) -> dict[Path, os.stat_result]:
        files = {}
        for folder, _, names in os.walk(self._root):
            for path in (Path(folder, name) for name in names):
                with suppress(FileNotFoundError):
                    if _is_copied(path.relative_to(self._root)):
                        files[path] = path.stat()
        return files

    def _print(self, path: Path, offset: int, content: bytes) -> None:
        name, encoded = str(path.relative_to(self._root)), base64.b64encode(content).decode()
        sys.stdout.write(f"{MARK}{json.dumps([name, offset, encoded, self._records])}\n")
        self._records += 1


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def mirroring(driver: Driver) -> Iterator[None]:
    """Surrounds the driver's work, in the working directory that `submit` uploaded."""
    mirror = Mirror(driver.folder)
    for data in driver.datasets:
        uploaded = Path("data", Path(data.folder).name)
        if uploaded.is_dir() and not (cached := locate(data)).is_dir():
            copy = shutil.copytree(uploaded, cached.with_name(f".{uuid.uuid4().hex}"))
            with suppress(OSError):  # another job got there first
                Path(copy).rename(cached)

    def keep_mirroring() -> None:
        while True:
            time.sleep(MIRROR_S)
            mirror()

    threading.Thread(target=keep_mirroring, daemon=True).start()
    try:
        yield
    finally:
        mirror()
