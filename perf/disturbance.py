"""Plants each kind of disturbance beside real training, and counts false alarms in quiet series.

python perf/disturbance.py LAUNCHER faults [CODE]  plants the cause of each finding, or of one
python perf/disturbance.py LAUNCHER quiet [N]      counts how many of N quiet series (20) have none

LAUNCHER is local, slurm or ray. The last two need root, like the cluster tests. Further words are
overrides. Run it on a machine that does nothing else.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import Cli, finish
from support.cluster import cluster_of
from support.faults import LAUNCHERS

from trainbench.core.findings import DISTURBED
from trainbench.data.cache import cache_root

RUNS = 4
# Runs of about 80 steps. The other target has no RCP table, so the series stays valid.
SERIES = (f"runs={RUNS}", "benchmark.division=open", "benchmark.target.value=2.9", "tracking=off")
STOPPED_S = RUNNING_S = 0.007  # shorter than a step, so that every step is slowed


class TwoRanks:
    """Two ranks: on this machine, or one on each of two test hosts."""

    def __init__(self, cli: Cli, words: list[str], agents: Callable[[], list[psutil.Process]]):
        self.cli, self.words, self.agents, self.count = cli, words, agents, 0

    def findings(self, slowed: tuple[int, ...] = (), from_run: int = 0) -> list[dict[str, str]]:
        """Run a series. From one run on, stop and continue some ranks, which halves their speed."""
        self.count += 1
        out = f"series{self.count}"
        process = self.cli.start("run", *SERIES, *self.words, f"out={out}")
        for run in range(from_run, RUNS) if slowed else []:
            self.cli.await_line(f"{run}.1", "init_start", out)
            time.sleep(0.05)
            throttle(self.newest_ranks(slowed))
        finish(process)
        return [found for found in self.cli.result(out)["findings"] if found["code"] in DISTURBED]

    def newest_ranks(self, wanted: tuple[int, ...]) -> list[psutil.Process]:
        """Ranks are forks of an agent that lead a session. They are started in order."""
        agents = self.agents()
        ranks = [
            process
            for process in agents
            if process.parent() in agents and os.getsid(process.pid) == process.pid
        ]
        return [ranks[rank] for rank in wanted]


def throttle(ranks: list[psutil.Process]) -> None:
    """Stop and continue the ranks until one of them has ended."""
    with suppress(psutil.NoSuchProcess):
        while True:
            try:
                for rank in ranks:
                    rank.send_signal(signal.SIGSTOP)
                time.sleep(STOPPED_S)
            finally:
                for rank in filter(psutil.Process.is_running, ranks):
                    rank.send_signal(signal.SIGCONT)
            time.sleep(RUNNING_S)


@contextmanager
def busy_loop() -> Iterator[None]:
    """It runs outside the test hosts, so that they cannot see it."""
    loop = subprocess.Popen(["sh", "-c", "while :; do :; done"], start_new_session=True)
    try:
        yield
    finally:
        loop.kill()
        loop.wait()


def two_ranks(launcher: str, overrides: list[str], stack: ExitStack) -> TwoRanks:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    cli, agent = Cli(folder, {"TRAINBENCH_DATA": cache_root()}), "trainbench.launch.agent"
    cli("data", "fetch")
    if launcher == "local":

        def local_agents() -> list[psutil.Process]:
            started = psutil.Process(cli.started[-1].pid).children(recursive=True)
            return sorted((p for p in started if agent in p.cmdline()), key=lambda p: p.pid)

        return TwoRanks(cli, ["procs_per_node=2", *overrides], local_agents)
    cluster = stack.enter_context(cluster_of(2, launcher))
    host, *words = LAUNCHERS[launcher]
    return TwoRanks(
        cli.on(cluster, host),
        [*words, "nodes=2", "procs_per_node=1", *overrides],
        lambda: [found for node in ("n1", "n2") for found in cluster.processes(node, agent)],
    )


def show(title: str, findings: list[dict[str, str]]) -> None:
    lines = [f"  {found['code']}: {found['message']}" for found in findings]
    print(title, *(lines or ["  no finding"]), sep="\n", flush=True)


def plant(ranks: TwoRanks, codes: Sequence[str]) -> None:
    if "interference" in codes:
        with busy_loop():
            show("A busy loop", ranks.findings())
    if "straggler" in codes:
        show("One rank at half speed: rank 1, or that of host n2", ranks.findings(slowed=(1,)))
    if "drift" in codes:
        show("Both ranks slowed from halfway", ranks.findings((0, 1), from_run=RUNS // 2))


def main() -> None:
    words = [word for word in sys.argv[1:] if "=" not in word]
    overrides = [word for word in sys.argv[1:] if "=" in word]
    with ExitStack() as stack:
        match words:
            case ["local" | "slurm" | "ray" as launcher, "faults", *codes]:
                plant(two_ranks(launcher, overrides, stack), codes or DISTURBED)
            case ["local" | "slurm" | "ray" as launcher, "quiet", *count]:
                ranks, quiet = two_ranks(launcher, overrides, stack), 0
                total = int(count[0]) if count else 20
                for index in range(total):
                    if findings := ranks.findings():
                        show(f"Series {index + 1}", findings)
                    quiet += not findings
                print(f"{launcher}: {quiet} of {total} quiet series had no finding")
            case _:
                sys.exit(__doc__)


if __name__ == "__main__":
    main()
