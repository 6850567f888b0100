"""Serving the model that dlrm_tiny trains."""

import json
import re
import shutil

import pytest
from support.sample_data import fetch_from_shared

from trainbench.inference.result import load_result
from trainbench.rules.mllog import read_log
from trainbench.rules.run import quality_curve

pytestmark = [pytest.mark.slow, pytest.mark.trains]
SERVE = ("infer", "preset=dlrm-tiny", "duration_s=1", "tracking=off")


@pytest.mark.timeout(900)
def test_dlrm_tiny_serves_what_was_trained_and_fails_a_damaged_model(cli, data_cache):
    import torch

    fetch_from_shared("dlrm_tiny", data_cache)
    refusal = " ".join(cli(*SERVE, code=2).stderr.split())
    command = re.search(r"trainbench (run benchmark=dlrm_tiny \S+ \S+)", refusal)[1]
    # Three ranks share the 16 columns unevenly.
    ranks = ("procs_per_node=3", "benchmark.global_batch_size=510", "benchmark.division=open")
    cli(*command.split(), *ranks, "device=cpu", "tracking=off", "out=trained")
    cli(*SERVE, "out=served")
    result = load_result(cli.cwd / "served")
    trained = quality_curve(read_log(cli.cwd / "trained/result_0.txt"))[-1].quality
    assert (result.verdict, result.final.loadgen is not None) == ("valid", True)
    assert result.accuracy.score == pytest.approx(100 * trained, abs=1e-3)

    weights = torch.load(
        shutil.copytree(cli.cwd / "models/dlrm_tiny", cli.cwd / "bad") / "model.pt"
    )
    weights["tables.weight"][::2] = 0
    torch.save(weights, cli.cwd / "bad/model.pt")
    damaged = json.loads(cli(*SERVE, "system.model=bad", "compliance=off", "--json", code=1).stdout)
    assert [f["code"] for f in damaged["findings"] if f["level"] == "error"] == ["accuracy"]
