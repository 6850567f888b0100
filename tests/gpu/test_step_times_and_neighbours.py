"""The step times from CUDA events, and a second process on the GPU."""

import json
import subprocess
import sys

import pytest

from trainbench.training.spec import RankSteps

pytestmark = pytest.mark.gpu

NEIGHBOUR = """
import torch
matrix = torch.ones(4096, 4096, device="cuda")
print("ready", flush=True)
while True:
    (matrix @ matrix).sum().item()
"""


def test_the_recorded_steps_add_up_to_the_wall_time(agent):
    found = agent.on_ranks("step_cases:recorded")
    first, *_ = ranks = [RankSteps(**rank) for rank in found["ranks"]]
    recorded_s = sum(a * b for a, b in zip(first.steps, first.step_us, strict=True)) / 1e6
    assert recorded_s == pytest.approx(found["seconds"], rel=0.1)
    assert min(first.forward_us) > 0 and min(ranks[-1].input_us) > 25_000


def test_a_second_process_on_the_gpu_is_interference(cli, device):
    if device == "cpu":
        pytest.skip("needs a GPU")
    words = "benchmark=llama_190m", "benchmark.compile=false", "procs_per_node=1", "repeats=1"
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE) as neighbour:
        try:
            assert neighbour.stdout.readline()
            result = json.loads(cli("bench", *words, "tracking=off", "out=out", "--json").stdout)
        finally:
            neighbour.kill()
    assert any("computed on GPU" in finding["message"] for finding in result["findings"])
