"""Work as a Ray job. No folder is shared, so the job prints its files into its own log."""

import base64
import json
import os
import shlex
import shutil
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainbench.config.launcher import Ray, is_dashboard
from trainbench.core.errors import InfrastructureError
from trainbench.core.files import write_atomically
from trainbench.core.redaction import redact
from trainbench.data.node import locate
from trainbench.jobs.job import Job
from trainbench.launch import ray
from trainbench.launch.ray.cluster import IN_JOB, check_reachable
from trainbench.launch.submission import JobState, Submission

MARK = "@trainbench-file "
MIRRORED = (
    "attempts/*/*.log",
    "attempts/*/*.txt",
    "attempts/*/*.json",
    "records/*.json",
    "result_*.txt",
    "stop.json",
    "point.json",
)
MIRROR_S = 1
MAX_UPLOAD_BYTES = 90 * 2**20  # within the smallest limit that Ray has had on a working directory


def dashboard_of(folder: Job) -> str | None:
    config = folder.config
    assert isinstance(config.launcher, Ray)
    address = str(config.launcher.address)
    if is_dashboard(address):
        return address
    if found := ray.probe(config).dashboard:
        with suppress(InfrastructureError):  # by default it listens on the head's loopback only
            check_reachable(found)
            return found
    return None


def submit(folder: Job, dashboard: str, flags: list[str]) -> Submission:
    with tempfile.TemporaryDirectory() as staging:
        # Earlier output stays behind: the job needs only to know what is done.
        skipped = shutil.ignore_patterns(".*", "*.log", "job.*", "cancel")
        shutil.copytree(folder.path, Path(staging, "series"), ignore=skipped)
        room = MAX_UPLOAD_BYTES
        for data in folder.datasets:
            room -= sum(file.size for file in data.files.values())
            if data.files and room > 0:
                shutil.copytree(data.folder, Path(staging, "data", Path(data.folder).name))
        command = ["python", "-u", "-m", "trainbench", "drive", "series", "--mirrored", *flags]
        identity = _ask(
            dashboard,
            "submit_job",
            entrypoint=shlex.join(command),
            submission_id=f"trainbench-{folder.noun}-{uuid.uuid4().hex[:12]}",
            runtime_env={"working_dir": staging},
        )
    return Submission(kind="ray", id=identity, where=dashboard)


def fetch(folder: Job, job: Submission) -> JobState:
    """Bring the folder up to date, and say how the job is doing."""
    ended = folder.path / f".ended.{job.id}"
    if ended.exists():  # the cluster may be long gone
        return JobState(False, ended.read_text())
    try:
        info = _ask(job.where, "get_job_info", job.id)
        _unpack(_ask(job.where, "get_job_logs", job.id), folder)
    except InfrastructureError as error:
        if "does not exist" not in str(error):
            return JobState(True, f"job {job.id} cannot be reached. {error}", unknown=True)
        return JobState(False, f"job {job.id} is no longer known to the cluster")
    text = f"job {job.id} is {info.status.lower()}"
    if not info.status.is_terminal():
        return JobState(True, text, waiting=info.status == "PENDING")
    write_atomically(ended, text := f"job {job.id} ended as {info.status}")
    return JobState(False, text)


def cancel(job: Submission) -> None:
    _ask(job.where, "stop_job", job.id)


def _ask(dashboard: str, method: str, *arguments: Any, **options: Any) -> Any:
    ray.require_ray()
    check_reachable(dashboard)
    os.environ.update(ray.QUIET, RAY_API_SERVER_ADDRESS=dashboard)
    import logging

    from ray.job_submission import JobSubmissionClient

    logging.disable(logging.INFO)
    try:
        return getattr(JobSubmissionClient(dashboard), method)(*arguments, **options)
    except Exception as error:  # the client raises RuntimeError, ConnectionError and its own
        reason = redact(" ".join(str(error).split())[:400])
        raise InfrastructureError(f"Ray Jobs at {dashboard} failed: {reason}") from None


def _unpack(log: str, folder: Job) -> None:
    files: dict[Path, bytearray] = {}
    others = []
    for line in log.splitlines(keepends=True):
        if not line.startswith(MARK):
            others.append(line)
        elif line.endswith("\n"):
            name, offset, text = json.loads(line.removeprefix(MARK))
            path = (folder.path / name).resolve()
            if path.is_relative_to(folder.path.resolve()) and any(map(path.match, MIRRORED)):
                files.setdefault(path, bytearray())[offset:] = base64.b64decode(text)
    files[folder.driver_log] = bytearray("".join(others).encode())
    for path, content in files.items():
        if not path.exists() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, bytes(content))


class _Mirror:
    """Prints what is new in a folder: the new end of a log, or the whole of any other file."""

    def __init__(self, root: Path) -> None:
        self._root, self._lock = root, threading.Lock()
        self._seen = {path: (_stamp(path), 0) for path in self._paths()}

    def _paths(self) -> list[Path]:
        return [path for pattern in MIRRORED for path in sorted(self._root.rglob(pattern))]

    def __call__(self) -> None:
        with self._lock:
            for path in self._paths():
                stamp, sent = self._seen.get(path, (None, 0))
                with suppress(FileNotFoundError), path.open("rb") as file:
                    if (now := _stamp(path)) != stamp:
                        offset = file.seek(0 if path.suffix == ".json" else sent)
                        text = base64.b64encode(file.read()).decode()
                        record = [str(path.relative_to(self._root)), offset, text]
                        sys.stdout.write(f"{MARK}{json.dumps(record)}\n")
                        self._seen[path] = now, file.tell()


def _stamp(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def mirrored(folder: Job) -> Iterator[None]:
    """Around the job's work, in the working directory that `submit` uploaded."""
    os.environ[IN_JOB] = "1"
    mirror = _Mirror(folder.path)
    for data in folder.datasets:
        uploaded = Path("data", Path(data.folder).name)
        if uploaded.is_dir() and not (cached := locate(data)).is_dir():
            partial = shutil.copytree(uploaded, cached.with_name(f".{uuid.uuid4().hex}"))
            with suppress(OSError):  # another job was quicker
                Path(partial).rename(cached)

    def keep_mirroring() -> None:
        while True:
            time.sleep(MIRROR_S)
            mirror()

    threading.Thread(target=keep_mirroring, daemon=True).start()
    try:
        yield
    finally:
        mirror()
