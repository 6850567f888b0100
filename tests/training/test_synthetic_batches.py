"""Synthetic batches cost what real ones cost."""

import numpy as np
import pytest
from support.sample_data import fetch_from_shared
from support.tiny_variants import workload_for

from trainbench.config.compose import compose
from trainbench.data.cache import fetch


def real_and_synthetic(name, size, data_cache, monkeypatch):
    import torch

    monkeypatch.setenv("TRAINBENCH_DATA", str(data_cache))
    if name != "gpt_oss_tiny":
        fetch_from_shared(name, data_cache)
    workload = workload_for(name)
    train = workload.open(fetch(compose([f"benchmark={name}"]).benchmark.data, {}).folder).train
    torch.manual_seed(0)
    real = train[np.random.default_rng(0).choice(len(train), size, replace=False)]
    synthetic, another = workload.synthetic(size), workload.synthetic(size)
    assert {key: (one.dtype, one.dim()) for key, one in synthetic.items()} == {
        key: (one.dtype, one.dim()) for key, one in real.items()
    }
    assert not all(torch.equal(synthetic[key], another[key]) for key in synthetic)
    return workload, real, synthetic


def test_a_synthetic_graph_has_the_real_fan_out(data_cache, monkeypatch):
    from trainbench.workloads.flops import count_flops

    workload, *batches = real_and_synthetic("rgat_tiny", 256, data_cache, monkeypatch)
    real, synthetic = (
        [count_flops(workload, batch), sum(b.shape[1] for key, b in batch.items() if "__" in key)]
        for batch in batches
    )
    assert synthetic == pytest.approx(real, rel=0.2)


def test_synthetic_clicks_touch_as_many_rows_as_real_ones(data_cache, monkeypatch):
    workload, *batches = real_and_synthetic("dlrm_tiny", 512, data_cache, monkeypatch)
    tables = workload.model().tables
    real, synthetic = (len((b["ids"] % tables.rows + tables.first_rows).unique()) for b in batches)
    assert synthetic == pytest.approx(real, rel=0.25)


def test_synthetic_tokens_load_the_experts_as_text_does(data_cache, monkeypatch):
    workload, *batches = real_and_synthetic("gpt_oss_tiny", 32, data_cache, monkeypatch)
    models = [workload.model().lm for _ in range(4)]

    def busiest_share(batch):
        outputs = [lm(batch["tokens"], output_router_logits=True) for lm in models]
        layers = [logits for output in outputs for logits in output.router_logits]
        loads = [logits.topk(workload.top_k).indices.flatten().bincount() for logits in layers]
        return np.mean([load.max() / load.sum() for load in loads])

    real, synthetic = map(busiest_share, batches)
    assert synthetic == pytest.approx(real, rel=0.15)


def test_the_full_graph_is_sampled_without_its_data():
    from trainbench.workloads.flops import count_flops

    workload = workload_for("rgat", features=8)
    batch = workload.synthetic(16)
    assert {key.partition("/")[2] for key in batch if key.startswith("0/")} >= {*workload.relations}
    # A paper has 32 citations on average, of which up to 15 are drawn.
    assert 8 < batch["2/paper__cites__paper"].shape[1] / 16 <= 15
    assert count_flops(workload, batch) > 0
