"""`llama_1b` on one GPU, in bf16 and in FP8, beside the Trainer baseline in bf16.

    python perf/gpu.py [--steps N] [--cpu]

All three take the same steps and evaluations. It needs no internet, because it trains on the text
of Python's standard library. `--cpu` rehearses the script on `llama_tiny`, and measures nothing.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from series import baseline_seconds, baseline_words, timed
from support import Cli
from support.offline_text import write_offline_config

from trainbench.rules.mllog import Log, read_log
from trainbench.rules.run import first, quality_curve, value_of
from trainbench.series.job import Series

TARGETS = {"bf16": 1.6, "fp8": 2.0}  # times the baseline
MAX_LOSS_GAP = 0.01


def train(cli: Cli, precision: str, overrides: list[str]) -> Log:
    # The target is out of reach, so that the run takes all its steps.
    endless = "benchmark.target.value=0.001", "benchmark.division=open", "runs=1", "seed=1"
    own = f"precision={precision}", f"out={precision}", "procs_per_node=1", "tracking=off"
    output = cli.start("run", *overrides, *endless, *own).communicate()
    if not (log := cli.cwd / precision / "result_0.txt").exists():
        sys.exit("".join(output))
    return read_log(log)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--cpu", action="store_true")
    options = parser.parse_args()
    overrides = ["device=cpu"] if options.cpu else ["benchmark=llama_1b", "device=cuda"]
    overrides.append(f"benchmark.max_steps={options.steps}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TRAINBENCH_DATA"] = f"{scratch}/cache"
        cli = Cli(Path(scratch), {"TRAINBENCH_CONFIG": write_offline_config(Path(scratch, "conf"))})
        rates, curves = {}, {}
        for precision in TARGETS:
            log = train(cli, precision, overrides)
            start, stop = first(log, "run_start"), first(log, "run_stop")
            tokens = stop.metadata["samples_count"] * value_of(log, "tokens_per_sample")
            rates[precision] = 1000 * tokens / (stop.time_ms - start.time_ms)
            curves[precision] = [point.quality for point in quality_curve(log)]
            print(f"{precision:8} {rates[precision]:9,.0f} tokens/s", flush=True)
        series = Series(cli.cwd / "bf16")
        words = baseline_words(series, options.steps, series.plan.config.batches().micro)
        baseline = tokens / baseline_seconds(timed(*words, cwd=scratch)[1])
    print(f"baseline {baseline:9,.0f} tokens/s")
    for precision, target in TARGETS.items():
        print(
            f"{precision} is {rates[precision] / baseline:.2f} times the baseline (target {target})"
        )
    gap = max(abs(fp8 / bf16 - 1) for bf16, fp8 in zip(*curves.values(), strict=True))
    print(f"The loss curves differ by {gap:.2%} at most (target {MAX_LOSS_GAP:.0%})")
    print(json.dumps(curves))


if __name__ == "__main__":
    main()
