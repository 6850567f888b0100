"""File locks with one owner at a time, on this machine and on all others that share the folder.

`flock` is enough on one machine, where the kernel frees the lock however its owner dies. On GPFS,
and on Lustre with `localflock`, other machines do not see that lock. So the owner also keeps a
claim: an empty file beside the lock, which it touches as a heartbeat. Another machine may remove a
claim only after it has expired.
"""

import errno
import fcntl
import logging
import os
import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from trainbench.core.errors import BadInput, InfrastructureError

TIMEOUT_S = 1.0  # `owning` retries this long, because `is_owned` takes the lock for a moment
POLL_S = 0.02
HEARTBEAT_S = 3.0
EXPIRY_S = 60.0
# A claim that looks old is still watched for this many heartbeats, as the two clocks may differ.
WATCHED_HEARTBEATS = 3

logger = logging.getLogger(__name__)


@contextmanager
def owning(path: Path, refusal: str | None = None) -> Iterator[None]:
    """Hold the lock. If it is taken, raise BadInput(`refusal`), or wait if `refusal` is None."""
    deadline = time.monotonic() + TIMEOUT_S
    with path.open("a+b") as file:
        while not _try_lock(file.fileno(), fcntl.LOCK_EX):
            if refusal is not None and time.monotonic() > deadline:
                raise BadInput(refusal)
            time.sleep(POLL_S)
        claim, released = _claim(path, refusal), threading.Event()
        heartbeat = threading.Thread(target=_keep_alive, args=[claim, released], daemon=True)
        heartbeat.start()
        try:
            yield
        finally:
            released.set()
            heartbeat.join()
            with suppress(OSError):  # a claim that cannot be removed will expire
                claim.unlink()


def is_owned(path: Path) -> bool:
    """Whether a process has the lock. This writes nothing, so a read-only folder will do."""
    try:
        with path.open("rb") as file:
            if not _try_lock(file.fileno(), fcntl.LOCK_SH):
                return True
    except FileNotFoundError:
        return False
    heartbeats = (_last_heartbeat(claim) for claim in _claims(path) if not _is_local(claim))
    return any(heartbeat and not _looks_expired(heartbeat) for heartbeat in heartbeats)


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@cache
def _kernel_id() -> str:
    """An id of this machine. Unlike a host name, it is the same in all its containers."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _claims(path: Path) -> list[Path]:
    return list(path.parent.glob(f"{path.name}@*"))


def _is_local(claim: Path) -> bool:
    return f"@{_kernel_id()}." in claim.name


def _claim(path: Path, refusal: str | None) -> Path:
    """Make the lock's only claim. The caller has the `flock`, so other local claims are stale."""
    while True:
        for other in _claims(path):
            if _is_local(other) or not _has_live_owner(other):
                other.unlink(missing_ok=True)
            elif refusal is not None:
                raise BadInput(refusal)
        claim = path.with_name(f"{path.name}@{_kernel_id()}.{uuid.uuid4().hex[:8]}")
        claim.touch()
        # Of two machines that claim at the same time, at least one sees the other and withdraws.
        if _claims(path) == [claim]:
            return claim
        claim.unlink(missing_ok=True)
        time.sleep(random.SystemRandom().uniform(0, 10 * POLL_S))


def _has_live_owner(claim: Path) -> bool:
    """Watch another machine's claim until it has a heartbeat, is released, or has expired."""
    started, first = time.monotonic(), _last_heartbeat(claim)
    has_warned = False
    while first and (latest := _last_heartbeat(claim)):
        if latest != first:
            return True
        watched = time.monotonic() - started
        if watched > WATCHED_HEARTBEATS * HEARTBEAT_S:
            if watched > EXPIRY_S or _looks_expired(latest):
                break
            if not has_warned:
                has_warned = True
                message = "Waiting up to %g s for another machine's lock on %s to expire."
                logger.warning(message, EXPIRY_S, claim.parent)
        time.sleep(10 * POLL_S)
    return False


def _last_heartbeat(claim: Path) -> float | None:
    try:
        with claim.open("rb") as file:  # NFS would answer a plain stat from its cache
            return os.fstat(file.fileno()).st_mtime
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return None
        raise


def _looks_expired(heartbeat: float) -> bool:
    return abs(time.time() - heartbeat) > EXPIRY_S


def _keep_alive(claim: Path, released: threading.Event) -> None:
    while not released.wait(HEARTBEAT_S):
        try:
            os.utime(claim)
        except FileNotFoundError:
            # This process was suspended, and the folder may have a new owner. An orderly stop
            # would write to the folder, so end as a crash does.
            with suppress(OSError):
                os.write(2, f"error: Lost the lock on {claim.parent}.\n".encode())
            os._exit(InfrastructureError.exit_code)
        except OSError:
            logger.debug("Cannot renew %s.", claim, exc_info=True)
