"""`accept` on the GPUs of this machine, with the smaller model to keep it short."""

import json

import pytest

from trainbench.health.figures import FIGURES

pytestmark = pytest.mark.gpu


def test_every_check_of_a_node_runs_and_training_repeats_in_every_bit(cli, device):
    model = ["benchmark=llama_190m", "benchmark.compile=false"] if device == "cuda" else []
    process = cli.start("accept", *model, f"device={device}", "tracking=off", "out=out")
    output = "".join(process.communicate(timeout=480))
    assert process.returncode == 0, output
    result = json.loads((cli.cwd / "out/accept.json").read_text())
    (measured,) = map(set, result["readings"].values())
    assert {"matmul", "memory"} <= measured <= FIGURES.keys()
    assert ("host_copy" in measured) == (device == "cuda")
    assert "agree in every bit" in result["checks"]["corruption"] and result["training"]
