"""A whole llama_tiny series beside one launch of the baseline per run, for the same steps.

    python perf/series.py [OVERRIDES]

Ours is timed from the command to its exit, creating an MLflow store and publishing included.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from trainbench.launch.network import free_port
from trainbench.series.folder import Folder

BASELINE = Path(__file__).with_name("trainer_baseline.py").absolute()


def timed(*words: object, cwd: str) -> tuple[float, str]:
    env = {k: v for k, v in os.environ.items() if k != "MLFLOW_TRACKING_URI"}
    env["MLFLOW_DISABLE_TELEMETRY"] = "true"
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *map(str, words)], cwd=cwd, env=env, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - started, done.stdout


def baseline_words(folder: Folder, steps: int) -> list[object]:
    config, benchmark = folder.plan.config, folder.plan.config.built_in
    shape = {name.replace("vocabulary", "vocab"): n for name, n in benchmark.workload.items()}
    del shape["_target_"]
    flags = shape | {"steps": steps, "eval_every": benchmark.eval_steps}
    flags |= {"micro_batch": config.batches().micro, "zero": benchmark.deepspeed.zero}
    return [
        *("-m", "torch.distributed.run", f"--nproc-per-node={config.local_ranks}"),
        *("--master-addr=127.0.0.1", f"--master-port={free_port()}"),
        *(BASELINE, folder.plan.data.folder / "tokens.bin"),
        *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items()),
        *["--bf16"] * (benchmark.deepspeed.precision == "bf16"),
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        timed("-m", "trainbench", "data", "fetch", *sys.argv[1:], cwd=scratch)
        our_wall, _ = timed("-m", "trainbench", "run", "out=out", *sys.argv[1:], cwd=scratch)
        folder = Folder(Path(scratch, "out"))
        runs, their_wall, their_clock = folder.result().runs, 0.0, 0.0
        for run in runs:
            words = baseline_words(folder, run.samples // run.global_batch_size)
            wall, output = timed(*words, cwd=scratch)
            line = next(line for line in output.splitlines() if line.startswith('{"steps"'))
            their_wall, their_clock = their_wall + wall, their_clock + json.loads(line)["seconds"]
    our_clock = sum(run.seconds for run in runs)
    print(f"{len(runs)} runs, {sum(r.samples // r.global_batch_size for r in runs)} steps in all")
    for name, ours, theirs in (("wall", our_wall, their_wall), ("clock", our_clock, their_clock)):
        print(f"{name:5}  trainbench {ours:6.1f} s  baseline {theirs:6.1f} s  {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
