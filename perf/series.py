"""A whole series beside one launch of the baseline per run, for the same steps.

    python perf/series.py [OVERRIDES] [--micro-batch N]...

Ours is timed from the command to its exit, creating an MLflow store and publishing included.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from trainbench.launch.rendezvous import free_port
from trainbench.series.job import Series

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


def baseline_words(
    folder: Series, steps: int, micro_batch: int, place: list[str] | None = None
) -> list[object]:
    """The baseline's command line. `place` has torchrun's options for one of several nodes."""
    config, benchmark = folder.plan.config, folder.plan.config.built_in
    options = {name: value for name, value in benchmark.workload.items() if name != "_target_"}
    flags = {name.replace("vocabulary", "vocab"): int(value) for name, value in options.items()}
    flags |= {"steps": steps, "eval_every": benchmark.eval_steps, "zero": benchmark.deepspeed.zero}
    flags |= {"micro_batch": micro_batch, "warm_steps": int(config.device == "cuda")}
    flags["accumulation"] = benchmark.global_batch_size // config.ranks // micro_batch
    return [
        *("-m", "torch.distributed.run", f"--nproc-per-node={config.local_ranks}"),
        *(place or ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]),
        *(BASELINE, folder.plan.data.folder / "tokens.bin"),
        *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items()),
        *["--bf16"] * (benchmark.deepspeed.dtype == "bf16"),
    ]


def baseline_seconds(output: str) -> float:
    line = next(line for line in output.splitlines() if line.startswith('{"steps"'))
    return json.loads(line)["seconds"]


def baseline(folder: Series, micro_batch: int, cwd: str) -> tuple[float, float]:
    """Wall and clock seconds, for as many steps as each of our runs took."""
    wall = clock = 0.0
    for run in folder.result().runs:
        words = baseline_words(folder, run.samples // run.global_batch_size, micro_batch)
        seconds, output = timed(*words, cwd=cwd)
        wall, clock = wall + seconds, clock + baseline_seconds(output)
    return wall, clock


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--micro-batch", type=int, action="append", help="for the baseline to try")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        timed("-m", "trainbench", "data", "fetch", *options.overrides, cwd=scratch)
        wall, _ = timed("-m", "trainbench", "run", "out=out", *options.overrides, cwd=scratch)
        folder = Series(Path(scratch, "out"))
        config, runs = folder.plan.config, folder.result().runs
        clock = sum(run.seconds for run in runs)
        tokens = sum(run.samples for run in runs) * config.built_in.workload["sequence"]
        print(
            f"{len(runs)} runs, {sum(r.samples // r.global_batch_size for r in runs)} steps in all"
        )
        print(
            f"trainbench   wall {wall:.1f} s, clock {clock:.1f} s, {tokens / clock:,.0f} tokens/s"
        )
        for micro_batch in options.micro_batch or [config.batches().micro]:
            their_wall, their_clock = baseline(folder, micro_batch, scratch)
            walls = f"wall {their_wall:.1f} s ({their_wall / wall:.2f}x)"
            clocks = f"clock {their_clock:.1f} s ({their_clock / clock:.2f}x)"
            rate = f"{tokens / their_clock:,.0f} tokens/s"
            print(f"baseline {micro_batch:<3} {walls}, {clocks}, {rate}", flush=True)


if __name__ == "__main__":
    main()
