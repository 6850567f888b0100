"""`llama_tiny` on two test hosts with a slow link, beside the baseline. Needs root.

    python perf/slow_link.py [OVERRIDES] [--rate 100mbit] [--runs 3]

The bytes are those that the second host's interface sends during the whole command, so they include
the warm-up step, the evaluations, the scheduler's messages and TCP's acknowledgements.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from series import baseline_seconds, baseline_words
from support import Cli
from support.cluster import Cluster, cluster_of

from trainbench.data.cache import cache_root
from trainbench.rules.mllog import read_log
from trainbench.rules.run import value_of
from trainbench.series.job import Series

FIRST_HOST = "10.77.0.1"


def bytes_sent(cluster: Cluster) -> int:
    counters = cluster.do("on", "n2", "cat", "/proc/net/dev").partition("eth0:")[2].split()
    return int(counters[8])


def baseline(cluster: Cluster, series: Series, steps: int) -> float:
    """The seconds on the baseline's clock."""
    launchers = []
    for rank, host in enumerate(("n1", "n2")):
        place = ["--nnodes=2", f"--node-rank={rank}", f"--master-addr={FIRST_HOST}"]
        words = baseline_words(series, steps, series.plan.config.batches().micro, place)
        command = [*cluster.prefix(host), sys.executable, *map(str, words)]
        launchers.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    outputs = [launcher.communicate()[0] for launcher in launchers]
    return baseline_seconds(outputs[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rate", default="100mbit")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, cluster_of(2, "slurm") as cluster:
        cli = Cli(Path(scratch), {"TRAINBENCH_DATA": cache_root()})
        cli("data", "fetch")
        cluster.do("shape", options.rate)
        placed = "launcher=slurm", "nodes=2", "procs_per_node=1", "tracking=off", "out=out"
        before = bytes_sent(cluster)
        cli.on(cluster, "ctl")("run", *placed, f"runs={options.runs}", *options.overrides)
        ours_sent = bytes_sent(cluster) - before

        series = Series(cli.cwd / "out")
        runs = series.result().runs
        steps = [run.samples // run.global_batch_size for run in runs]
        before = bytes_sent(cluster)
        theirs_s = sum(baseline(cluster, series, count) for count in steps)
        theirs_sent = bytes_sent(cluster) - before
        parameters = value_of(read_log(cli.cwd / "out/result_0.txt"), "model_parameters")
        value_bytes = 4 if series.plan.config.built_in.precision == "fp32" else 2

    # Each of two ranks must send half of the gradients, and then half of the weights.
    least = parameters * value_bytes * sum(steps)
    ours_s, samples = sum(run.seconds for run in runs), sum(run.samples for run in runs)
    for name, seconds, sent in (
        ("trainbench", ours_s, ours_sent),
        ("baseline", theirs_s, theirs_sent),
    ):
        traffic = f"{sent / sum(steps):,.0f} bytes a step, {sent / least:.3f} times the minimum"
        print(f"{name:10} {samples / seconds:5.0f} samples/s, {traffic}")
    print(f"trainbench is {theirs_s / ours_s:.2f} times as fast")


if __name__ == "__main__":
    main()
