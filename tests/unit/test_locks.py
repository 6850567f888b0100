"""Folder ownership where `flock` is node-local, as on GPFS. Each machine is a forked process."""

import fcntl
import multiprocessing
import os
import signal
import time
from contextlib import contextmanager

import pytest
from support import wait_until

from trainbench.core import locks
from trainbench.core.errors import BadInput

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def lock(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "HEARTBEAT_S", 0.05)
    monkeypatch.setattr(locks, "POLL_S", 0.002)
    monkeypatch.setattr(locks, "TIMEOUT_S", 0.05)
    return tmp_path / ".lock"


def on_machine(name, work):
    """Start `work` on a machine whose `flock` no other machine sees. None is this machine."""

    def run():
        if name:
            fcntl.flock, locks._kernel_id = lambda *_: None, lambda: name
        work()

    process = FORK.Process(target=run, daemon=True)
    process.start()
    return process


@contextmanager
def owner_on(machine, lock):
    def hold():
        with locks.owning(lock, "busy"):
            lock.with_name("held").touch()
            time.sleep(600)

    owner = on_machine(machine, hold)
    try:
        wait_until(lock.with_name("held").exists)
        yield owner
    finally:
        owner.kill()
        owner.join()


def assert_refused(lock):
    with pytest.raises(BadInput, match="busy"), locks.owning(lock, "busy"):
        pass


def test_a_live_owner_on_another_machine_keeps_the_lock_whatever_the_clocks_say(lock, monkeypatch):
    with owner_on("other", lock) as owner:
        assert locks.is_owned(lock)
        assert_refused(lock)
        now = time.time
        monkeypatch.setattr(locks, "WATCHED_HEARTBEATS", 1000)  # the test machine may be busy
        monkeypatch.setattr(time, "time", lambda: now() + 3600)
        assert_refused(lock)
        assert owner.is_alive()


def test_a_crashed_owner_on_this_machine_frees_the_lock_at_once(lock):
    with owner_on(None, lock):
        assert_refused(lock)
    assert not locks.is_owned(lock)
    with locks.owning(lock, "busy"):
        assert locks.is_owned(lock)
    assert not list(lock.parent.glob(".lock@*"))


def test_the_claim_of_a_crashed_machine_expires(lock, monkeypatch):
    with owner_on("other", lock):
        pass
    assert locks.is_owned(lock)
    monkeypatch.setattr(locks, "EXPIRY_S", 0.3)
    with locks.owning(lock, "busy"):
        assert not list(lock.parent.glob(".lock@other*"))
    assert not locks.is_owned(lock)


def test_an_owner_that_was_suspended_past_the_expiry_ends_when_it_wakes(lock, monkeypatch):
    with owner_on("other", lock) as owner:
        os.kill(owner.pid, signal.SIGSTOP)
        os.waitpid(owner.pid, os.WUNTRACED)
        monkeypatch.setattr(locks, "EXPIRY_S", 0.2)
        with locks.owning(lock, "busy"):
            os.kill(owner.pid, signal.SIGCONT)
            owner.join(60)
        assert owner.exitcode == 3


def test_machines_that_want_the_lock_together_take_turns(lock):
    (counter := lock.with_name("counter")).write_text("0")

    def count():
        for _ in range(10):
            with locks.owning(lock):
                seen = int(counter.read_text())
                time.sleep(0.002)
                counter.write_text(str(seen + 1))

    machines = [on_machine(name, count) for name in "abcd"]
    for machine in machines:
        machine.join()
    assert counter.read_text() == "40"
