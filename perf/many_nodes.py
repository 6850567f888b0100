"""The driver's processor time and memory for a ten-run series on simulated nodes of eight ranks.

    python perf/many_nodes.py

The driver, its link and its folder are the real ones. One process plays all the agents: each rank
prints 20 lines a run, and each node sends 10 heartbeats.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from trainbench.config.compose import compose
from trainbench.data.cache import Prepared
from trainbench.jobs.driver import drive
from trainbench.launch import protocol
from trainbench.launch.launcher import LocalLauncher
from trainbench.launch.link import Link
from trainbench.rules.mllog import format_line
from trainbench.series.job import Series
from trainbench.series.plan import make_plan

SIZES = (16, 64, 256, 1024)
RANKS_PER_NODE, LINES, BEATS = 8, 20, 10


def answer_of(task: protocol.Task, node: int) -> object:
    if task.function.endswith(":survey"):
        interfaces = [("eth0", f"10.0.{node // 250}.{node % 250 + 1}/16")]
        system = {"software": {"torch": "2"}, "hardware": {"cpu": "simulated"}}
        return {"system": system, "details": {}, "gpus": 0, "interfaces": interfaces}
    if task.function.endswith(":ready"):
        return {"evicted": True, "time_ms": 1, "port": 1, "data_folder": None}
    return None


def play_agents() -> None:
    def say(node: int, report: protocol.Report) -> None:
        sys.stdout.buffer.write(protocol.encode_report(node, report))

    log = format_line("run_start", None, {}, 1)
    log += format_line("eval_accuracy", 0.0, {"samples_count": 1}, 2)
    log += format_line("run_stop", None, {"status": "success"}, 3)
    for order in map(protocol.ORDERS.validate_json, sys.stdin.buffer):
        if isinstance(order, protocol.Setup):
            nodes = range(order.nodes)
            for node in nodes:
                say(node, protocol.Ready(host=f"node{node}"))
        for node in nodes if isinstance(order, protocol.Task) else ():
            for _ in range(BEATS if order.rendezvous else 0):
                say(node, protocol.NodeHeartbeat(working=True))
            for rank in range(node * order.processes, (node + 1) * order.processes):
                if order.rendezvous:
                    text = "a line of a rank's output\n" * LINES + log * (rank == 0)
                    say(node, protocol.Output(task=order.id, rank=rank, text=text))
                say(
                    node,
                    protocol.Exit(task=order.id, rank=rank, code=0, value=answer_of(order, node)),
                )
        sys.stdout.flush()


def measure(nodes: int) -> None:
    LocalLauncher.connect = lambda *_: Link(
        [sys.executable, __file__, "agents"], os.environ, "simulator"
    )
    words = [f"nodes={nodes}", f"procs_per_node={RANKS_PER_NODE}", "benchmark.division=open"]
    config = compose(words).placed(gpus=0)
    with tempfile.TemporaryDirectory() as scratch:
        data = Prepared(folder=Path(scratch), files={})
        plan = make_plan(config, overrides=words, data=data, findings=[])
        series = Series(Path(scratch), plan).create()
        started = time.process_time()
        drive(series)
        seconds = time.process_time() - started
        assert len(series.logs()) == 10
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    each = f"{1000 * seconds / nodes:5.1f} ms a node"
    print(f"{nodes:5} nodes  {seconds:6.2f} s  {each}  {megabytes:4.0f} MB")


if __name__ == "__main__":
    if sys.argv[1:] == ["agents"]:
        play_agents()
    elif sys.argv[1:]:
        measure(int(sys.argv[1]))
    else:
        for size in SIZES:
            subprocess.run([sys.executable, __file__, str(size)], check=True)
