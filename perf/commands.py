"""How long the quick commands take, on a series of 10 runs and on one of 100.

python perf/commands.py
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

CONFIGS = Path(__file__).absolute().parents[1] / "tests" / "configs"
SCRIPTED = ["--config-dir", str(CONFIGS), "benchmark=scripted", "benchmark.division=closed"]


def seconds_of(words: list[str], cwd: str, repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "trainbench", *words], cwd=cwd, capture_output=True
        )
        times.append(time.perf_counter() - started)
        if done.returncode > 1:
            sys.exit(done.stderr.decode())
    return median(times)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        seconds_of(["rcp", "generate", *SCRIPTED], scratch, repeats=1)
        for runs in (10, 100):
            words = ["run", *SCRIPTED, f"runs={runs}", f"out={runs}_runs", "tracking=off"]
            seconds_of(
                [*words, f"rcp={next(Path(scratch).glob('results/*/rcp.json'))}"], scratch, 1
            )
        commands = [
            "--help",
            "run --dry-run",
            "run --dry-run launcher=slurm",
            "data verify",
            "rcp list",
        ]
        commands += [
            f"{name} {runs}_runs" for name in ("status", "audit", "publish") for runs in (10, 100)
        ]
        for command in commands:
            repeats = 1 if command.startswith("publish") else 5  # a second time has nothing to do
            print(f"{seconds_of(command.split(), scratch, repeats):6.2f} s  {command}")


if __name__ == "__main__":
    main()
