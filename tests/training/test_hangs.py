"""Real ranks that hang while they spin are ended, and their stacks are in the error."""

import pytest
from support import CONFIGS

from trainbench.config.compose import compose
from trainbench.config.folders import python_sources
from trainbench.launch import watchdog
from trainbench.launch.nodes import Failure
from trainbench.launch.pool import NodePool


@pytest.fixture(scope="module")
def pool():
    limits = ["launcher.stall_s=2", "launcher.silence_s=30"]
    resources = compose(["device=cpu", "procs_per_node=3", *limits]).resources
    with NodePool(resources, python_sources([CONFIGS]), ["hangs"]) as started:
        started.surveys()
        yield started


@pytest.fixture
def error_of(pool, tmp_path, monkeypatch):
    def run(function, start_s=600, stall_s=600):
        limits = pool.resources.launcher.replace(start_s=start_s, stall_s=stall_s)
        monkeypatch.setattr(pool.nodes(), "_limits", limits)
        pool.job_folder = tmp_path
        with pytest.raises(Failure) as stuck:
            pool.on_ranks(f"hangs:{function}", pool.resources)
        return str(stuck.value)

    return run


def test_a_hang_in_the_first_collective_ends_at_the_deadline(error_of, tmp_path):
    error = error_of("in_first_collective", start_s=4)
    assert "the first collective did not end within 4 s (launcher.start_s)" in error
    assert "  rank 1 on " in error and "\n    keep_busy (hangs.py:" in error
    assert error.count("  ranks 0,2 on ") == 2  # their stack, and their collective
    assert "waits in gloo:all_reduce, number 1 of process group 0" in error
    (saved,) = tmp_path.glob("hangs/*.txt")
    assert error.endswith(str(saved))
    assert (
        saved.read_text().count("\n== rank ") == 3 and '"input_sizes": [[1]]' in saved.read_text()
    )


def test_initialisation_that_keeps_printing_ends_at_its_deadline(error_of, monkeypatch):
    monkeypatch.setattr(watchdog, "init_deadline_s", lambda *_: 4)
    error = error_of("in_a_python_loop")
    assert "initialisation did not end within 4 s" in error and "in_a_python_loop (" in error


def test_spinning_is_not_progress(error_of):
    error = error_of("after_a_batch", stall_s=3)
    assert "nothing has computed, printed or advanced for 3 s" in error
    assert "has started nothing since gloo:all_reduce, number 1 of process group 0" in error
    assert "waits in gloo:broadcast, number 2 of process group 0" in error
