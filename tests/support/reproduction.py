"""Checkouts of the v5.1 results, and stand-ins for the tools that submitters' scripts call."""

import json
import os
import shutil
import sys
from pathlib import Path

from support import submissions, unpacked

TOOLS = Path(__file__).with_name("submitter_tools")
TIME_SCALE = 4000  # a published run of 80 minutes is replayed in 1.2 s


def whole_checkout(tmp_path_factory):
    """Every submitter's logs, and the scripts of six."""
    checkout = unpacked("training_v5.1_scripts.tar.xz", tmp_path_factory)
    for submitter in submissions.published(tmp_path_factory)[0].iterdir():
        (checkout / submitter.name).mkdir(exist_ok=True)
        for name in ("results", "systems"):
            (checkout / submitter.name / name).symlink_to(submitter / name)
    # The archive has only config scripts and run scripts, and AMD's LoRA also calls this one.
    for script in checkout.glob("*/benchmarks/llama2_70b_lora/**/run_with_docker.sh"):
        script.with_name("runtime_tunables.sh").touch()
    return checkout


def fast_checkout(whole, name, benchmark, folder):
    """One result with its submitter's scripts, and logs whose times are divided by TIME_SCALE."""
    submitter, system = name.split("/")
    for part in ("benchmarks", "systems"):
        shutil.copytree(whole / submitter / part, folder / submitter / part)
    logs = Path(submitter, "results", system, benchmark)
    (folder / logs).mkdir(parents=True)
    for log in (whole / logs).glob("result_*.txt"):
        lines = log.read_text(errors="replace").splitlines()
        records = (line.partition(":::MLLOG ")[2] for line in lines if "tracked_stats" not in line)
        events = [json.loads(record) for record in records if record]
        start = events[0]["time_ms"]
        scaled = (e | {"time_ms": start + (e["time_ms"] - start) / TIME_SCALE} for e in events)
        (folder / logs / log.name).write_text(
            "".join(f":::MLLOG {json.dumps(e)}\n" for e in scaled)
        )
    return folder / logs


class StandIns:
    """A folder for the PATH, and what its programs were asked to do."""

    def __init__(self, folder, logs, *, real_slurm=False):
        self.folder, self._logs, self._calls = folder, logs, folder / "calls"
        shutil.copytree(TOOLS, folder)
        (folder / "torchrun").symlink_to("training")
        (folder / "python3").symlink_to(sys.executable)
        for name in ("sudo", "enroot", "nvidia-smi", "sleep", *["scontrol"] * (not real_slurm)):
            (folder / name).symlink_to("host_tool")
        if real_slurm:
            (folder / "real_srun").symlink_to("/usr/bin/srun")
        self.env = {"PATH": f"{folder}:{os.environ['PATH']}"}
        self.play()

    def play(self, slowdown=1, hang_at=None, crashes=0):
        settings = {"slowdown": slowdown, "hang_at": hang_at, "crashes": crashes}
        Path(f"{self._calls}.json").write_text(json.dumps(settings | {"logs": str(self._logs)}))

    def calls(self):
        return self._calls.read_text()

    def trainings(self):
        """The process id, the arguments and the variables of each start of the training."""
        return list(map(json.loads, Path(f"{self._calls}.runs").read_text().splitlines()))
