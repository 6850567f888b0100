"""How true `net` and `scale` are, on the four-node test cluster. Needs root, like its tests.

python perf/scaling.py bandwidth    bus bandwidth against the cap, through Slurm and Ray
python perf/scaling.py links        whom the pairwise sweep names, and the default sweep's time
python perf/scaling.py model DIR    predicted step times against measured ones, which DIR keeps
python perf/scaling.py study DIR    the study of docs/how-to/study-scaling.md
"""

import json
import sys
import tempfile
import time
import uuid
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import Cli
from support.cluster import cluster_of
from support.faults import LAUNCHERS

from trainbench.data.cache import cache_root

SLURM = "launcher=slurm", "procs_per_node=1"
QUICK = *SLURM, "scale.quick=true"
# A shaped link saves up credit while the ranks compute, which no real link does. The tests' burst
# of 128 kB would hide all of a step's compute, so this one is small, with a queue about as long.
SMALL_BURST = "4kb", "150ms"
SMALL_BATCH = "benchmark.global_batch_size=8"
RATES = (10, 20, 40)  # in Mbit/s
LINK_LIMITED = (10, 20)  # above these, four ranks on two cores wait for the cores as well
PAYLOAD_SHARE = 1448 / 1514  # of an Ethernet frame, which is what a sweep reads of a link's rate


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


def model(cli: Cli, folder: str) -> None:
    """Measure the studies that `folder` lacks, and then predict each from some of the others."""
    studies = {
        (megabits, nodes): Path(folder, f"{megabits}mbit_{nodes.replace(',', '_')}").absolute()
        for megabits in RATES
        for nodes in ("1,2", "4")
        if nodes == "1,2" or megabits in LINK_LIMITED
    }
    if missing := {key: out for key, out in studies.items() if not (out / "scale.json").exists()}:
        with cluster_of(4, "slurm") as cluster:
            for (megabits, nodes), out in missing.items():
                cluster.do("shape", f"{megabits}mbit", "", *SMALL_BURST)
                words = *QUICK, SMALL_BATCH, f"nodes={nodes}", "tracking=off", f"out={out}"
                cli.on(cluster, "ctl")("scale", *words)

    def check(label: str, fitted: list[Path], actual: Path, limit: float, *words: str) -> bool:
        point = json.loads((actual / "scale.json").read_text())["points"][-1]
        printed = cli("predict", "--from", *fitted, f"nodes={point['nodes']}", *words, "--json")
        (answer,) = json.loads(printed.stdout)["answers"]
        value, low, high = (1000 * answer["step_seconds"][key] for key in ("value", "low", "high"))
        true = 1000 * fmean(point["profile"]["blocks"])
        predicted = f"predicted {value:.1f} ms ({low:.1f} to {high:.1f})"
        error = value / true - 1
        print(f"{label}: {predicted}, measured {true:.1f}, {error:+.1%} (limit {limit:.0%})")
        return abs(error) <= limit

    passed = []
    for megabits in LINK_LIMITED:
        label = f"1 and 2 nodes to 4, at {megabits} Mbit"
        passed.append(check(label, [studies[megabits, "1,2"]], studies[megabits, "4"], 0.15))
    for unseen in RATES:
        seen = [megabits for megabits in RATES if megabits != unseen]
        fitted = [studies[megabits, "1,2"] for megabits in seen]
        bandwidth = f"bandwidth={unseen * PAYLOAD_SHARE}Mbit/node"
        passed.append(
            check(f"{seen} to {unseen} Mbit", fitted, studies[unseen, "1,2"], 0.1, bandwidth)
        )
    sys.exit(not all(passed))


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
