"""Times on the two-node test cluster. Needs root, like the cluster tests.

python perf/on_cluster.py gaps      from one run's stop to the next run's start, for llama_tiny
python perf/on_cluster.py faults    from a fault to its record, with the default limits
"""

import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import Cli
from support.cluster import cluster_of
from support.faults import LAUNCHERS, series_held_in_run_1

from trainbench.data.cache import cache_root

FAULTS = ("rank killed", "rank stopped", "node killed", "link cut")


def gaps(cli: Cli, launcher: str) -> None:
    host, *words = LAUNCHERS[launcher]
    cli("data", "fetch")
    with cluster_of(2, launcher) as cluster:
        cli.on(cluster, host)("run", *words, "nodes=2", "procs_per_node=1", "seed=1", "out=out")
    runs = cli.result()["runs"]
    seconds = [
        (b["start_time_ms"] - a["start_time_ms"]) / 1000 - a["seconds"] for a, b in pairwise(runs)
    ]
    print(f"{launcher:5}  median {median(seconds):.2f} s  longest {max(seconds):.2f} s", flush=True)


def fault(cli: Cli, launcher: str, name: str) -> None:
    # With Slurm's own default time-outs, which are longer than ours.
    with cluster_of(2, launcher, TB_SLURM_EXTRA="") as cluster:
        seconds, reason = series_held_in_run_1(cli, cluster, launcher).strike(name)
    print(f"{launcher:5}  {name:12}  {seconds:5.1f} s  {reason.splitlines()[0][:90]}", flush=True)


def main() -> None:
    if sys.argv[1:] not in (["gaps"], ["faults"]):
        sys.exit(__doc__)
    for launcher in LAUNCHERS:
        for name in FAULTS if sys.argv[1] == "faults" else [None]:
            with tempfile.TemporaryDirectory() as scratch:
                cli = Cli(Path(scratch), {"TRAINBENCH_DATA": cache_root()})
                fault(cli, launcher, name) if name else gaps(cli, launcher)


if __name__ == "__main__":
    main()
