"""Shell scripts that stand in for Slurm's commands."""

import os

from trainbench.jobs import lifecycle
from trainbench.launch.slurm import allocation


class FakeSlurm:
    """Puts shell scripts in place of Slurm's commands. Each call is written to `calls`."""

    def __init__(self, folder):
        self.folder = folder
        self.answer("sbatch", "echo 7")
        self.answer("squeue", "")
        self.answer("sinfo", "echo n1 idle")
        self.answer("scontrol", "")
        self.answer("scancel", f"echo '#!/bin/sh' > {folder}/squeue")

    def answer(self, command, script):
        record = f'echo {command} "$@" >> {self.folder}/calls'
        (self.folder / command).write_text(f"#!/bin/sh\n{record}\n{script}\n")
        (self.folder / command).chmod(0o755)

    def lists(self, *rows, script="/job/job.sbatch"):
        """Make squeue print these rows of state, partition and reason."""
        self.answer("squeue", "\n".join(f"echo '{row}|'{script}" for row in rows))

    def calls(self, command):
        lines = (self.folder / "calls").read_text().splitlines()
        return [line for line in lines if line.startswith(command)]


def fake_slurm(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.setattr(lifecycle, "MIN_POLL_S", 0.01)
    monkeypatch.setattr(lifecycle, "CANCEL_POLL_S", 0.01)
    allocation._of_job.cache_clear()
    monkeypatch.chdir(tmp_path)
    return FakeSlurm(tmp_path / "bin")
