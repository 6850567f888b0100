"""How long `bench` takes from start to result, and `tune=true` beside a full grid.

    python perf/bench.py [--compile] [--smallest]

Each command is timed to its exit, imports and a new MLflow store included. Without --compile,
`torch.compile` is left out of both the grid and the search, as compiling takes minutes on CPUs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from trainbench.scaling.bench.result import BenchResult

MODEL = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
TINY = "model=config.json", "seq_len=64"
GRID = (
    "micro_batch=4,8,16",
    "deepspeed=zero0,zero1,zero2,zero3",
    "benchmark.deepspeed.recompute=false,true",
)
STARTS, REMATCH_LAUNCHES = 3, 9


def bench(*words: str) -> tuple[float, BenchResult]:
    env = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
    command = [sys.executable, "-m", "trainbench", "bench", *words, "out=out"]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(MODEL))
        started = time.perf_counter()
        done = subprocess.run(command, cwd=scratch, env=env, capture_output=True, text=True)
        seconds = time.perf_counter() - started
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return seconds, BenchResult.load(Path(scratch, "out", BenchResult.file_name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="search and try compile too")
    parser.add_argument("--smallest", action="store_true", help="only check that this script works")
    options = parser.parse_args()
    brief = ["steps=1", "repeats=1", "tracking=off"] if options.smallest else []

    times = [bench(*TINY, *brief)[0] for _ in range(1 if brief else STARTS)]
    print(f"start to result: median {median(times):.1f} s of", *(f"{s:.1f}" for s in times))

    work = [*TINY, "benchmark.global_batch_size=32", *brief]
    work += [] if options.compile else ["benchmark.compile=false"]
    axes = [*GRID[: 1 if brief else None], *["benchmark.compile=false,true"] * options.compile]
    grid_s, grid = bench(*work, *axes)
    tune_s, tuned = bench(*work, "tune=true")
    best, found = grid.winner, tuned.winner
    print(f"grid: {len(grid.points)} points in {grid_s:.1f} s, best {best.name}")
    print(f"tune: {len(tuned.points)} points in {tune_s:.1f} s, best {found.name}")
    print(f"tune takes {tune_s / grid_s:.2f} of the grid's time")
    if found.config.benchmark == best.config.benchmark:
        print("both chose the same settings")
        return
    # The grid's best figure is the luckiest of many, so both winners are measured anew.
    launches = brief or [f"repeats={REMATCH_LAUNCHES}"]
    of_grid, of_tune = (bench(*work, *one.overrides, *launches)[1].winner for one in (best, found))
    steps = f"{1000 * of_tune.step_seconds:.2f} ms against {1000 * of_grid.step_seconds:.2f} ms"
    print(
        f"tune's step is {of_tune.step_seconds / of_grid.step_seconds:.3f} of the grid's: {steps}"
    )


if __name__ == "__main__":
    main()
