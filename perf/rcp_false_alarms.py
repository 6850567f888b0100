"""How often an honest llama_tiny series fails the RCP test.

    python perf/rcp_false_alarms.py OUT --series 50 --parallel 10 device=cpu procs_per_node=1

Runs the series that OUT does not hold yet, with fresh seeds, and checks each against the bundled
table. Drawing tens from all their runs then estimates rates too small to count.
"""

import argparse
import random
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trainbench.config.compose import compose
from trainbench.rules import rcp
from trainbench.rules.rcp import false_alarm_rate
from trainbench.series.job import Series
from trainbench.series.rcp_choice import choose_rcp_offline

DRAWS = 20_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--series", type=int, default=20)
    parser.add_argument("--parallel", type=int, default=1)
    options = parser.parse_intermixed_args()

    def counts_of(index: int) -> list[float]:
        folder = Series(options.out / str(index))
        if not folder.plan_file.exists():
            words = ["run", "tracking=off", f"out={folder.path}", *options.overrides]
            subprocess.run([sys.executable, "-m", "trainbench", *words], capture_output=True)
        return [run.samples for run in folder.result().runs]

    with ThreadPoolExecutor(options.parallel) as pool:
        series = list(pool.map(counts_of, range(options.series)))
    config = compose([])
    table, rules = choose_rcp_offline(config, None).table, rcp.Rules(runs=config.benchmark.runs)

    def fails(counts: list[float]) -> bool:
        return rcp.check(table, config.benchmark.global_batch_size, counts, rules).status != "pass"

    pooled = [count for counts in series for count in counts]
    drawn = sum(fails(random.choices(pooled, k=rules.runs)) for _ in range(DRAWS))
    print(f"samples to converge, of {len(pooled)} runs: {sorted(Counter(pooled).items())}")
    print(f"{sum(map(fails, series))} of {len(series)} series failed")
    print(f"{drawn / DRAWS:.2%} of {DRAWS:,} drawn series failed")
    point = table.point_at(config.benchmark.global_batch_size)
    limit = rcp.lowest_acceptable_mean(rcp.reference_of(point, rules.drop), rules.runs)
    print(f"{false_alarm_rate(point, rules, limit):.2%} is the estimate from the table alone")


if __name__ == "__main__":
    main()
