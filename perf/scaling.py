"""How true `net` and `scale` are, on the four-node test cluster. Needs root, like its tests.

python perf/scaling.py bandwidth    bus bandwidth against the cap, through Slurm and Ray
python perf/scaling.py links        whom the pairwise sweep names, and the default sweep's time
python perf/scaling.py model        predicted step times against measured ones
python perf/scaling.py study DIR    the study of docs/how-to/study-scaling.md
"""

import json
import sys
import tempfile
import time
import uuid
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import Cli
from support.cluster import cluster_of
from support.faults import LAUNCHERS

from trainbench.data.cache import cache_root

SLURM = "launcher=slurm", "procs_per_node=1"
QUICK = *SLURM, "scale.quick=true"


def result_of(cli: Cli, command: str, *words: object) -> dict:
    out = cli.cwd / uuid.uuid4().hex[:6]
    cli(command, *words, "tracking=off", f"out={out}")
    return json.loads((out / f"{command}.json").read_text()) | {"folder": out}


def bandwidth(cli: Cli) -> None:
    sweep = "nodes=2,4", "procs_per_node=1", "net.collectives=all_reduce", "net.pairs=false"
    for launcher, (host, *words) in LAUNCHERS.items():
        with cluster_of(4, launcher) as cluster:
            for megabits in (100, 1000):
                cluster.do("shape", f"{megabits}mbit")
                for point in result_of(cli.on(cluster, host), "net", *words, *sweep)["points"]:
                    share = point["busbw_bytes_per_s"] * 8 / megabits / 1e6
                    print(
                        f"{launcher:5} {megabits:4} Mbit  {point['name']}  {share:.1%}", flush=True
                    )


def links(cli: Cli) -> None:
    pairs = *SLURM, "nodes=4", "net.collectives=all_reduce", "net.sizes=4"
    with cluster_of(4, "slurm") as cluster:
        login = cli.on(cluster, "ctl")
        for rate, slow in [("off", None)] * 3 + [("off", "1gbit"), ("200mbit", "100mbit")]:
            cluster.do("shape", rate)
            if slow:
                cluster.do("shape", slow, "n3")
            named = [one["message"] for one in result_of(login, "net", *pairs)["findings"]]
            print(f"all {rate}, n3 {slow or 'alike'}: {named}", flush=True)
        cluster.do("shape", "200mbit")
        for nodes in (2, 4):
            started = time.monotonic()
            result = result_of(login, "net", "launcher=slurm", f"nodes={nodes}")
            largest = max(
                row["bytes"] for row in result["rows"] if row["collective"] == "all_reduce"
            )
            seconds = time.monotonic() - started
            print(
                f"{nodes} nodes: {seconds:.0f} s, to {largest} bytes, {result['findings']}",
                flush=True,
            )


def model(cli: Cli) -> None:
    def error(label: str, fitted: list[dict], actual: dict, *words: str) -> None:
        sources = [f"--from={result['folder']}" for result in fitted]
        forecast = result_of(cli, "scale", *sources, *words)["forecasts"][-1 if words else 0]
        point = actual["points"][-1]
        (step,) = [
            p["step_seconds"] for p in forecast["predictions"] if p["nodes"] == point["nodes"]
        ]
        true = sum(point["profile"]["blocks"]) / len(point["profile"]["blocks"])
        value, low, high = (1000 * step[key] for key in ("value", "low", "high"))
        predicted = f"predicted {value:.1f} ms ({low:.1f} to {high:.1f})"
        print(f"{label}: {predicted}, measured {1000 * true:.1f}, {value / true / 1000 - 1:+.1%}")

    with cluster_of(4, "slurm") as cluster:
        login, two = cli.on(cluster, "ctl"), {}
        for megabits in (25, 50, 100, 200):
            cluster.do("shape", f"{megabits}mbit")
            two[megabits] = result_of(login, "scale", *QUICK, "nodes=1,2")
            four = result_of(login, "scale", *QUICK, "nodes=4")
            error(f"1 and 2 nodes to 4, at {megabits} Mbit", [two[megabits]], four)
    for *seen, unseen in ((50, 200, 100), (50, 100, 25), (50, 100, 200)):
        fitted = [two[megabits] for megabits in seen]
        error(f"{seen} to {unseen} Mbit", fitted, two[unseen], f"scale.bandwidths={unseen}Mbit")


def study(cli: Cli, folder: str) -> None:
    out = Path(folder).absolute()
    with cluster_of(4, "slurm") as cluster:
        login = cli.on(cluster, "ctl")
        cluster.do("shape", "1gbit")
        cluster.do("shape", "400mbit", "n3")
        print(login("net", *SLURM, "nodes=4", f"out={out / 'net'}").stdout)
        words = (
            "nodes=1,2,4",
            "scale.kind=weak",
            "benchmark.global_batch_size=16",
            "benchmark.runs=5",
        )
        print(login("scale", *SLURM, *words, f"out={out / 'scale'}").stdout)


def main() -> None:
    parts = {part.__name__: part for part in (bandwidth, links, model, study)}
    if not sys.argv[1:] or sys.argv[1] not in parts:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        parts[sys.argv[1]](Cli(Path(scratch), {"TRAINBENCH_DATA": cache_root()}), *sys.argv[2:])


if __name__ == "__main__":
    main()
