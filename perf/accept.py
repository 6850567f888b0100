"""Whether `accept` names planted faults and passes a healthy cluster, and how long it takes.

python perf/accept.py slurm|ray faults [NAME...]   each planted fault, or the named ones
python perf/accept.py slurm|ray healthy [COUNT]    acceptances with no fault, by default 20

It makes four test hosts, so it needs root, like the cluster tests.
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import Cli
from support.cluster import cluster_of
from support.faults import LAUNCHERS
from support.planted import accept_with

FAULTS = {
    "half-speed": [("n2", "slow")],
    "slow-sending": [("n3", "sends")],
    "slow-receiving": [("n1", "receives")],
    "flipped-bit": [("n4", "flips")],
    "death": [("n3", "dies", "the timing of the devices")],
    "half-speed+slow-sending": [("n4", "slow"), ("n2", "sends")],
    "flipped-bit+death": [("n1", "flips"), ("n2", "dies", "the pairwise sweep")],
    "hang": [("n4", "hangs", "doctor's checks")],
    "death-at-start": [("n2", "dies", "the start")],
    "death-of-driver": [("n1", "dies", "the search")],  # under Ray, n1 is the head and must live
}


def timed(cli: Cli, cluster: object, launcher: str, faults: list, out: str) -> tuple:
    started = time.monotonic()
    code, result = accept_with(cli, cluster, launcher, faults, "tracking=off", out=out)
    return code, result, time.monotonic() - started


def print_findings(result: dict) -> None:
    for finding in result["findings"]:
        print(f"    {finding['level']} {finding['code']}: {finding['message']}", flush=True)


def faults(launcher: str, names: list[str]) -> None:
    for name in names or [name for name in FAULTS if launcher == "slurm" or "driver" not in name]:
        with tempfile.TemporaryDirectory() as scratch, cluster_of(4, launcher) as cluster:
            cli = Cli(Path(scratch), {"TRAINBENCH_DATA": scratch})
            code, result, seconds = timed(cli, cluster, launcher, FAULTS[name], "out")
        planted, named = sorted(host for host, *_ in FAULTS[name]), sorted(result["exclude"])
        outcome = "right" if (named, code) == (planted, 1) else "WRONG"
        print(
            f"{name:24} planted {planted}, named {named}, exit {code}, {seconds:.0f} s: {outcome}"
        )
        print_findings(result)
        for host, readings in result["readings"].items() if outcome == "WRONG" else ():
            print(f"    {host}", *(f"{name} {one['share']:.0%}" for name, one in readings.items()))


def healthy(launcher: str, count: int) -> None:
    passes, times = 0, []
    with tempfile.TemporaryDirectory() as scratch, cluster_of(4, launcher) as cluster:
        cli = Cli(Path(scratch), {"TRAINBENCH_DATA": scratch})
        for number in range(count):
            code, result, seconds = timed(cli, cluster, launcher, [], f"out{number}")
            passes, times = passes + (code == 0), [*times, seconds]
            print(f"{result['verdict']}, {result['rounds']} rounds, {seconds:.1f} s", flush=True)
            print_findings(result)
    print(f"{passes} of {count} passed; median {median(times):.0f} s, longest {max(times):.0f} s")


def main() -> None:
    match sys.argv[1:]:
        case [launcher, "faults", *names] if launcher in LAUNCHERS and set(names) <= set(FAULTS):
            faults(launcher, names)
        case [launcher, "healthy", *count] if launcher in LAUNCHERS:
            healthy(launcher, int(count[0]) if count else 20)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
