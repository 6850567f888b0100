"""`net` and the profiler on a real GPU: device timing, and Kineto's own trace."""

import gzip
import json
import os

import pytest
from support import ROOT

from trainbench.config.study import COLLECTIVES
from trainbench.scaling.timeline import timeline_of

pytestmark = pytest.mark.gpu

# Each all-reduce takes the host 200 microseconds longer, and the device no longer.
SLOW_HOST = """
import time
import torch.distributed as dist

def all_reduce(*arguments, real=dist.all_reduce, **options):
    until = time.perf_counter() + 200e-6
    while time.perf_counter() < until:
        pass
    return real(*arguments, **options)

dist.all_reduce = all_reduce
"""


def test_the_sweep_checks_every_collective_and_does_not_time_the_host(cli, device):
    (cli.cwd / "sitecustomize.py").write_text(SLOW_HOST)
    path = os.pathsep.join([str(cli.cwd), str(ROOT)])  # trainbench need not be installed
    words = "net.sizes=1K,4M", f"launcher.env.PYTHONPATH={path}", f"device={device}"
    cli("net", *words, "tracking=off", "out=out")
    result = json.loads((cli.cwd / "out/net.json").read_text())
    assert {row["collective"] for row in result["rows"] if row["wrong"] == 0} == set(COLLECTIVES)
    backend, smallest = result["points"][0]["backend"], result["rows"][0]
    if device == "cuda":
        assert backend == "nccl" and smallest["p50_seconds"] < 100e-6
    else:  # a CPU is timed by the host, which shows that the delay is in place
        assert backend == "gloo" and smallest["p50_seconds"] > 200e-6


def test_the_profile_comes_from_the_timeline_and_is_stored_with_its_trace(cli, device):
    benchmark = "llama_190m" if device == "cuda" else "llama_tiny"
    words = f"benchmark={benchmark}", "scale.quick=true", "scale.profile_s=2", f"device={device}"
    cli("scale", *words, "tracking=off", "out=out")
    result = json.loads((cli.cwd / "out/scale.json").read_text())
    trace = json.loads(gzip.decompress((cli.cwd / "out/points/0/trace.json.gz").read_bytes()))
    (point,) = result["points"]
    assert point["shares"]["input"] < point["shares"]["compute"] and trace["traceEvents"]
    if device == "cuda":
        assert point["profile"]["exposed"] is not None
        assert len(timeline_of(trace["traceEvents"]).compute) > 100
