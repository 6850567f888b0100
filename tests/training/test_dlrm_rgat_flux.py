"""DLRM, R-GAT and FLUX: at full size without weights, shrunk on files of the real formats, and
as twins. RetinaNet needs another environment, so it has a file of its own."""

import io
import json
import shutil
from itertools import islice, takewhile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.official_log import check_official_log
from support.sample_data import fetch_from_shared
from support.tiny_variants import (
    agent_with,
    check_parameter_count,
    check_rcp_table,
    words,
    workload_for,
)

from trainbench.config.closed_division import departures
from trainbench.config.compose import compose
from trainbench.core.errors import BadInput
from trainbench.data.cache import fetch
from trainbench.rules.official import rulesets_with
from trainbench.rules.run import quality_curve, value_of
from trainbench.series.plan import draw_seeds

FULL_SIZES = ["dlrm_dcnv2", "rgat", "flux1"]
# With so large an epsilon, neither Adam nor Adagrad hides a gradient of the wrong scale.
SENSITIVE = {"optimizer__eps": 1, "optimizer__lr": 0.5, "optimizer__warmup_steps": 0}
FULL_DLRM = compose(["benchmark=dlrm_dcnv2"]).built_in
NODES = {"paper": 40, "author": 30, "institute": 4, "fos": 5, "journal": 3, "conference": 2}


@pytest.fixture(scope="module")
def agent(data_cache):
    with agent_with("three_fields", data_cache) as agent:
        yield agent


def shrunk(name, folder, **values):
    """The full-size config, on small files."""
    schedule = {"eval_epochs": "null", "eval_every": 12, "global_batch_size": 6, "max_steps": 4}
    own = {"ruleset": "null", "runs": 3, "data__folder": folder, "target__value": 2}
    return words(name, **schedule | own | SENSITIVE | values)


def everything(samples):
    return samples[np.arange(len(samples))]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        # The tables' rows, the bottom, three crosses of 27 x 128 features, and the top.
        ("dlrm_dcnv2", 204_184_588 * 128 + 171_392 + 3 * (2 * 512 + 1) * 3456 + 5_245_953),
        # For each of 11 relations and 3 layers: a projection, two attention vectors and a bias.
        ("rgat", 11 * 512 * (1024 + 512 + 512 + 3 * 3) + 513 * 2983),
        ("flux1", 11_891_178_560),  # as FLUX.1-schnell's published weights
    ],
)
def test_full_sizes_have_the_references_parameter_counts(name, expected):
    check_parameter_count(name, expected)


@pytest.mark.parametrize(
    ("name", "ruleset"),
    [(name, r) for name in FULL_SIZES for r in rulesets_with(name) if r > "5.1"],
)
def test_full_sizes_log_what_the_official_checker_wants(name, ruleset, tmp_path):
    config = compose([*words(name, ruleset=ruleset), "procs_per_node=8", "device=cpu"])
    check_official_log(config, config.built_in.samples[1], tmp_path)


@pytest.mark.parametrize(
    ("name", "shares"),
    [("flux1", [0.2, 0.4, 0.6, 0.8, 1, 1]), ("retinanet", [0.001, 0.25075, 0.5005, 0.75025, 1, 1])],
)
def test_the_warm_up_has_the_references_rates(name, shares):
    optimizer = compose([f"benchmark={name}"]).built_in.optimizer
    optimizer = optimizer.replace(lr=1, warmup_steps=4, warmup_epochs=0)
    assert [optimizer.lr_at(step) for step in range(1, 7)] == pytest.approx(shares)


@pytest.mark.parametrize("name", ["dlrm_tiny", "rgat_tiny", "flux_tiny", "retinanet_tiny"])
def test_each_twin_has_an_rcp_table_of_its_own_recipe(name):
    check_rcp_table(name)


@pytest.mark.parametrize(
    ("name", "steps", "odd_one_out"),
    [
        ("dlrm_tiny", {"global_batch_size": 510, "max_steps": 18}, 3),  # 5,000 held out
        ("rgat_tiny", {"eval_every": 1536, "max_steps": 6}, 2),  # 1,727
        ("flux_tiny", {"global_batch_size": 36, "max_steps": 16}, 3),  # 256
    ],
)
def test_a_twin_learns_alike_on_any_ranks(agent, data_cache, name, steps, odd_one_out):
    fetch_from_shared(name, data_cache)
    alone = agent.curve(*words(name, **steps), "procs_per_node=1")
    assert len(alone) == 2
    assert (alone[1] < alone[0]) == (name == "flux_tiny")
    for ranks in {2, odd_one_out}:
        shared = agent.curve(*words(name, **steps), f"procs_per_node={ranks}")
        assert shared == pytest.approx(alone, abs=1e-3 if name == "rgat_tiny" else 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dlrm_tiny", "rgat_tiny", "flux_tiny"])
def test_a_twin_gives_a_valid_series(cli, data_cache, name):
    fetch_from_shared(name, data_cache)
    cli("run", f"benchmark={name}", "device=cpu", "seed=1", "tracking=off", "out=out")
    assert (cli.result()["verdict"], cli.result()["rcp"]["status"]) == ("valid", "pass")


@pytest.fixture
def criteo(tmp_path):
    """24 days of unequal length, as the reference's script saves them."""
    random, days = np.random.default_rng(0), []
    sizes = workload_for("dlrm_dcnv2").ids_per_table
    for day in range(24):
        rows = 45 if day == 23 else 1 + day % 5
        dense = random.random((rows, 13), np.float32)
        labels = random.integers(2, size=(rows, 1), dtype=np.int32)
        ids = [random.integers(1000, size=(rows, size), dtype=np.int32) for size in sizes]
        np.save(tmp_path / f"day_{day}_dense.npy", dense)
        np.save(tmp_path / f"day_{day}_labels.npy", labels)
        np.savez(
            tmp_path / f"day_{day}_sparse_multi_hot.npz", **{str(n): x for n, x in enumerate(ids)}
        )
        days.append({"dense": dense, "labels": labels[:, 0], "ids": np.hstack(ids)})
    return tmp_path, days


def test_criteo_is_read_across_days_and_half_the_last_is_held_out(criteo):
    folder, days = criteo
    train, held_out = workload_for("dlrm_dcnv2").open(folder)
    indices = np.r_[50 : len(train), :20, 7, 7, 3]
    assert (len(train), len(held_out)) == (66, 23)
    for name, found in train[indices].items():
        assert np.array_equal(found, np.concatenate([day[name] for day in days[:23]])[indices])
        assert np.array_equal(everything(held_out)[name], days[23][name][:23])


def test_criteo_files_that_are_cut_or_foreign_are_named(criteo):
    folder, workload = criteo[0], workload_for("dlrm_dcnv2")
    archive, labels = folder / "day_9_sparse_multi_hot.npz", folder / "day_4_labels.npy"
    for spoil, message in [
        (
            lambda: np.savez(archive, **dict.fromkeys(map(str, range(26)), np.ones((5, 3)))),
            r"1\.npy in .*day_9.* \(5, 2\)",
        ),
        (lambda: np.savez_compressed(archive, **{"0": np.ones(1)}), "day_9.*is compressed"),
        (lambda: archive.write_bytes(archive.read_bytes()[:50]), "day_9.*incomplete"),
        (lambda: labels.write_bytes(labels.read_bytes()[:-1]), "day_4_labels.*incomplete"),
        (lambda: labels.write_bytes(b""), "day_4_labels.*incomplete"),
        (labels.unlink, "day_4_labels.*missing"),
    ]:
        spoil()
        with pytest.raises(BadInput, match=message):
            workload.open(folder)


@pytest.mark.parametrize(("ranks", "width", "accumulation"), [(2, 5, 3), (3, 2, 1)])
def test_sharded_tables_train_like_whole_ones(agent, criteo, ranks, width, accumulation):
    """Against a dense EmbeddingBag for each table, in one plain process."""
    import torch
    from sklearn.metrics import roc_auc_score

    shape = {"table_rows": list(range(5, 31)), "bottom": [8, width], "cross_rank": 4, "top": [16]}
    workload = workload_for("dlrm_dcnv2", **shape)
    torch.manual_seed(draw_seeds(1, fixed=1)[0])
    model, (train, held_out) = workload.model(), workload.open(criteo[0])
    tables = model.tables.weight.detach().split(shape["table_rows"])
    model.bags = torch.nn.ModuleList(
        torch.nn.EmbeddingBag.from_pretrained(t.clone(), freeze=False, mode="sum") for t in tables
    )
    model.tables = lambda ids: torch.stack(
        [
            bag(own % bag.num_embeddings)
            for bag, own in zip(model.bags, ids.split(workload.ids_per_table, 1), strict=True)
        ],
        dim=1,
    )
    optimizer, losses, areas = torch.optim.Adagrad(model.parameters(), 0.5, eps=1), [], []
    for indices in np.arange(36).reshape(6, 6):
        (loss := workload.loss(model, train[indices])).backward()
        optimizer.step()
        optimizer.zero_grad()
        logits, labels = workload.evaluate(model, everything(held_out)).detach().T
        losses.append(loss.item())
        areas.append(roc_auc_score(labels, logits))

    options = {f"workload__{key}": value for key, value in shape.items()}
    split = {"eval_every": 6, "max_steps": 6, "deepspeed__accumulation": accumulation}
    log = agent.log(*shrunk("dlrm_dcnv2", criteo[0], **options, **split), f"procs_per_node={ranks}")
    logged = [event.metadata["train_loss"] for event in log.events if event.key == "eval_start"]
    assert logged == pytest.approx(losses, rel=1e-5)
    assert [point.quality for point in quality_curve(log)] == pytest.approx(areas, rel=1e-5)
    assert value_of(log, "model_parameters") == sum(map(torch.numel, model.parameters()))


def test_dlrm_starts_and_crosses_as_torchrec_does():
    import torch

    model = workload_for("dlrm_tiny", bottom=[64, 32], cross_rank=64).model()
    for table in model.tables.weight.split([16554, 10506, 26, 101]):
        bound = len(table) ** -0.5
        assert table.abs().max().item() == pytest.approx(bound, rel=0.02)
        assert table.std().item() == pytest.approx(bound / 3**0.5, rel=0.1)
    for down, up in model.crosses:
        assert down.bias is None and not up.bias.any()
        for weight in (down.weight, up.weight):
            assert weight.std().item() == pytest.approx((2 / (160 + 64)) ** 0.5, rel=0.05)
            assert weight.abs().max() > 3 * weight.std()  # normal, and not uniform
    assert model.top[0].weight.abs().max().item() == pytest.approx(160**-0.5, rel=0.01)

    dense, ids = torch.rand(4, 2), torch.randint(26, (4, 6))
    first = crossed = torch.hstack([model.bottom(dense), *model.tables(ids).unbind(1)])
    for down, up in model.crosses:
        crossed = first * (crossed @ down.weight.T @ up.weight.T + up.bias) + crossed
    torch.testing.assert_close(model(dense, ids), model.top(crossed)[:, 0])
    layers = [type(layer).__name__ for layer in (*model.bottom, *model.top)]
    assert layers == ["Linear", "ReLU"] * 4 + ["Linear"]


@given(st.integers(1, 2**24))
def test_dlrm_is_evaluated_at_the_rules_interval_for_one_epoch_at_most(batch_size):
    samples = 4_195_197_692
    benchmark = FULL_DLRM.replace(global_batch_size=batch_size, max_steps=2**40)
    last = benchmark.last_step(samples)
    steps = list(takewhile(lambda step: step <= last, benchmark.evaluated_steps(samples)))
    interval = samples // (20 * batch_size)
    assert steps[:20] == [interval * number for number in range(1, 21)]
    assert last * batch_size <= samples < (last + 1) * batch_size


def test_a_dlrm_run_gives_up_at_the_end_of_the_epoch(agent, criteo):
    shape = {"table_rows": [9] * 26, "bottom": [4], "cross_rank": 2, "top": [4]}
    options = {f"workload__{key}": value for key, value in shape.items()}
    schedule = {"eval_every": "null", "eval_epochs": 0.25, "global_batch_size": 7, "max_steps": 99}
    log = agent.log(*shrunk("dlrm_dcnv2", criteo[0], **options, **schedule), "procs_per_node=1")
    marks = [event for event in log.events if event.key in ("eval_start", "run_stop")]
    assert [mark.metadata["samples_count"] for mark in marks] == [14, 28, 42, 56, 63]  # of 66
    assert marks[-1].metadata["status"] == "aborted"


def test_the_closed_division_holds_dlrm_to_one_epoch_and_older_plans_stay_provisional():
    config = compose(["benchmark=dlrm_dcnv2"])
    older = config.replace(benchmark=FULL_DLRM.replace(max_epochs=None))
    assert not departures(config) and "max_epochs" in departures(older)[0].message
    assert list(islice(older.built_in.evaluated_steps(4_195_197_692), 2)) == [3201, 6402]


@pytest.fixture(scope="module")
def igbh(tmp_path_factory):
    """As split_seeds.py and compress_graph.py leave it. A node's first feature is its id."""
    import torch
    from scipy.sparse import csc_array

    folder, random, edges = tmp_path_factory.mktemp("igbh"), np.random.default_rng(0), {}

    def save(name, tensor):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(tensor, folder / name)

    features = {
        kind: torch.from_numpy(random.normal(size=(n, 1024))).half() for kind, n in NODES.items()
    }
    for kind, rows in features.items():
        rows[:, 0] = torch.arange(len(rows))
        save(f"{kind}/node_feat_fp16.pt", rows)
    for relation in workload_for("rgat").relations:
        sender, _, receiver = relation.split("__")
        linked = random.random((NODES[sender], NODES[receiver] - 1)) < 0.2  # the last has no edge
        matrix, edges[relation] = csc_array(linked), torch.from_numpy(np.argwhere(linked).T)
        save(f"CSC/{relation}/indptr.pt", torch.tensor(matrix.indptr).long())
        save(f"CSC/{relation}/indices.pt", torch.tensor(matrix.indices).long())
    (np.arange(40, dtype=np.float32) % 3).tofile(folder / "paper/node_label_2K.npy")
    order = torch.from_numpy(random.permutation(40))
    save("train_idx.pt", order[:24])
    save("val_idx.pt", order[24:39])  # a view, so the file holds all 40
    return folder, features, edges, order


def test_with_every_neighbour_rgat_is_the_model_on_the_whole_graph(igbh):
    import torch
    from torch_geometric.nn import HeteroConv

    folder, features, edges, order = igbh
    workload = workload_for("rgat", hidden=8, fanouts=[99] * 3)
    model, states = workload.model().eval(), {kind: x.float() for kind, x in features.items()}
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)  # the biases too
    edges = {tuple(name.split("__")): pairs for name, pairs in edges.items()}
    for number, layer in enumerate(model.layers):
        states = {k: torch.nn.functional.leaky_relu(x) if number else x for k, x in states.items()}
        states = HeteroConv({tuple(name.split("__")): layer[name] for name in layer})(states, edges)
    indices = np.r_[:15, 3, 3]
    batch, papers = workload.open(folder).eval[indices], order[24:39][indices]
    found = model({k: v.float() if v.is_floating_point() else v for k, v in batch.items()})
    torch.testing.assert_close(found, model.classifier(states["paper"])[papers])
    assert batch["labels"].tolist() == (papers % 3).tolist()


@settings(max_examples=25)
@given(st.integers(1, 6), st.integers(0, 2**62))
def test_neighbours_are_real_distinct_and_the_same_in_any_batch(igbh, fanout, seed):
    folder, _, edges, order = igbh
    train = workload_for("rgat", fanouts=[fanout]).open(folder).train

    def cited_by(indices):
        batch = train.drawn(indices, seed)
        ids = batch["features/paper"][:, 0].long()
        return sorted(map(tuple, ids[batch["0/paper__cites__paper"]].T.tolist()))

    drawn, real = cited_by(np.arange(24)), edges["paper__cites__paper"]
    assert drawn == sorted(cited_by(np.arange(9)) + cited_by(np.arange(9, 24)))
    assert len(set(drawn)) == len(drawn) and set(drawn) <= set(map(tuple, real.T.tolist()))
    for paper in order[:24].tolist():
        assert sum(to == paper for _, to in drawn) == min(fanout, (real[1] == paper).sum())


@pytest.mark.parametrize("name", ["rgat", "rgat_tiny"])
def test_each_neighbour_is_equally_likely(igbh, name):
    from scipy.stats import chisquare

    from trainbench.workloads.rgat import _sampled

    workload = workload_for("rgat", stock_random=workload_for(name).stock_random)
    nodes, draw = np.arange(7000), workload.open(igbh[0]).train.draw
    senders = _sampled(np.arange(7001) * 7, np.tile(np.arange(7), 7000), nodes, 3, draw, key=1)[0]
    assert chisquare(np.bincount(senders)).pvalue > 0.01


def test_rgat_draws_neighbours_from_numpys_generator_and_anew_in_each_evaluation(igbh):
    workload = workload_for("rgat", fanouts=[1])
    held_out = workload.open(igbh[0]).eval
    stock = np.random.default_rng(5).integers(2**48, size=40)
    assert (held_out.draw(np.arange(40), 5) == stock).all()
    first, second = (held_out.drawn(np.arange(15), seed)["features/paper"] for seed in (1, 2))
    assert workload.random_evaluation and first.tolist() != second.tolist()


def test_each_feature_is_read_on_one_node_and_the_curve_is_the_same_on_any_ranks(agent, igbh):
    small = shrunk("rgat", igbh[0], workload__hidden=8, workload__classes=3, workload__dropout=0)
    small += ["benchmark.optimizer.lr=0.05", "benchmark.workload._target_=three_fields.OnNodes"]
    curves = []
    for ranks in (1, 3, 4):  # one node, three nodes, and two nodes of two ranks
        log = agent.log(*small, "benchmark.global_batch_size=12", f"procs_per_node={ranks}")
        losses = [e.metadata["train_loss"] for e in log.events if e.key == "eval_start"]
        curves.append([*losses, *(point.quality for point in quality_curve(log))])
        assert (value_of(log, "train_samples"), value_of(log, "eval_samples")) == (24, 15)
        assert value_of(log, "flops_per_sample") > 0
    assert len(curves[0]) == 8
    assert curves[1:] == [pytest.approx(curves[0], rel=1e-5)] * 2


def test_rgat_starts_as_the_reference_does_and_refuses_other_features(igbh):
    model = workload_for("rgat").model()
    for layer, width in zip(model.layers, (1024, 512, 512), strict=True):
        for attention in layer.values():
            bound = (6 / (width + 512)) ** 0.5  # Glorot's, which is PyG's default
            assert attention.lin.weight.abs().max().item() == pytest.approx(bound, rel=0.01)
            assert not (attention.bias.any() or attention.dropout or attention.add_self_loops)
    assert model.classifier.weight.abs().max().item() == pytest.approx(512**-0.5, rel=0.01)
    assert model.dropout.p == 0.2
    with pytest.raises(BadInput, match=r"node_feat_fp16.pt has the shape \(40, 1024\)"):
        workload_for("rgat", features=8).open(igbh[0])


SMALL_FLUX = {"double_layers": 1, "single_layers": 1, "heads": 2, "rope": [2, 2, 2]}
SMALL_FLUX |= {"latent_side": 4, "text_tokens": 3, "text_width": 5, "pooled_width": 7}


@pytest.fixture(scope="module")
def cc12m(tmp_path_factory):
    """As the `datasets` library saves it: shards of several record batches each."""
    import pyarrow as pa
    import torch

    def stored(tensor):
        np.save(file := io.BytesIO(), tensor.view(torch.uint16).numpy())
        return file.getvalue()

    folder, splits = tmp_path_factory.mktemp("cc12m"), {}
    shapes = workload_for("flux1", **SMALL_FLUX).shapes
    for split, count in ("cc12m_preprocessed", 400), ("coco_preprocessed", 11):
        tensors = splits[split] = {k: torch.randn(count, *s).bfloat16() for k, s in shapes.items()}
        columns = {name: list(map(stored, values)) for name, values in tensors.items()}
        columns |= {"timestep": np.arange(count) % 8} if split.startswith("coco") else {}
        table = pa.table({"__key__": list(map(str, range(count))), **columns})
        (folder / split).mkdir()
        shards = {"data-00000-of-00002.arrow": table[:7], "data-00001-of-00002.arrow": table[7:]}
        for name, shard in shards.items():
            with pa.ipc.new_stream(str(folder / split / name), table.schema) as stream:
                stream.write_table(shard, max_chunksize=3)
        listing = {"_data_files": [{"filename": name} for name in shards], "_split": None}
        (folder / split / "state.json").write_text(json.dumps(listing))
    (folder / "empty_encodings").mkdir()
    np.save(folder / "empty_encodings/t5_empty.npy", np.full((1, 3, 5), 9, np.float16))
    np.save(folder / "empty_encodings/clip_empty.npy", np.full((1, 7), 9, np.float16))
    return folder, splits


def test_encodings_are_read_and_a_tenth_lose_their_caption(cc12m):
    import torch

    folder, splits = cc12m
    train = workload_for("flux1", **SMALL_FLUX).open(folder).train
    indices = np.random.default_rng(0).permutation(400)
    batch = train.drawn(indices, seed=5)
    dropped = (batch["t5_encodings"] == 9).all(dim=(1, 2))
    assert 20 < dropped.sum() < 60 and (batch["clip_encodings"][dropped] == 9).all()
    for name, stored in splits["cc12m_preprocessed"].items():
        assert torch.equal(batch[name][~dropped], stored[indices][~dropped])
    assert batch["noise"].std() == pytest.approx(1, abs=0.02)
    assert batch["time"].mean() == pytest.approx(0.5, abs=0.05)
    assert torch.equal(train.drawn(indices[5:7], seed=5)["noise"], batch["noise"][5:7])
    assert not torch.equal(train.drawn(indices[5:7], seed=6)["noise"], batch["noise"][5:7])
    with pytest.raises(BadInput, match=r"mean in .*arrow has the shape \(16, 4, 4\)"):
        workload_for("flux1", **SMALL_FLUX | {"latent_side": 2}).open(folder)


def test_flux_evaluates_with_stored_timesteps_and_drops_captions_there_too(cc12m):
    import torch

    held_out = workload_for("flux1", **SMALL_FLUX).open(cc12m[0]).eval
    batches = [held_out.drawn(np.arange(11), seed) for seed in range(40)]
    dropped = sum((batch["clip_encodings"] == 9).all(dim=1).sum() for batch in batches)
    assert 25 < dropped < 65
    for batch in batches:
        assert torch.equal(batch["mean"], cc12m[1]["coco_preprocessed"]["mean"])
        assert batch["time"].tolist() == [n % 8 / 8 for n in range(11)]


def test_each_evaluation_of_flux_has_new_noise(agent, cc12m):
    flux = {f"workload__{key}": value for key, value in SMALL_FLUX.items()}
    flux |= {"target__value": 0, "deepspeed__precision": "fp32"}
    frozen = ["benchmark.optimizer.lr=0", "procs_per_node=1"]
    first, second = agent.curve(*shrunk("flux1", cc12m[0], **flux), "deepspeed=zero0", *frozen)
    assert first != second


@pytest.mark.parametrize("name", FULL_SIZES)
def test_the_training_order_is_the_references(name):
    from types import SimpleNamespace

    from trainbench.training.trainer import feed

    trainer = SimpleNamespace(workload=workload_for(name), read=lambda _, indices, seed: indices)
    epochs = np.concatenate(list(islice(feed(trainer, range(50), 4, seed=1), 25))).reshape(2, 50)
    assert (np.sort(epochs) == np.arange(50)).all()
    assert (epochs == np.arange(50)).all() == (name != "rgat")  # only R-GAT shuffles


def test_every_bad_file_of_a_full_size_is_named_at_once(criteo, igbh, cc12m, tmp_path_factory):
    from trainbench.training.loop import check_files
    from trainbench.training.spec import TrainSpec

    flux = {f"workload__{key}": value for key, value in SMALL_FLUX.items()}
    shards = [f"{split}_preprocessed/data-00001-of-00002.arrow" for split in ("cc12m", "coco")]
    graph = ["fos/node_feat_fp16.pt", "CSC/paper__topic__fos/indices.pt"]
    for name, source, options, files in [
        ("dlrm_dcnv2", criteo, {}, ["day_3_dense.npy", "day_17_sparse_multi_hot.npz"]),
        ("rgat", igbh, {}, graph),
        ("flux1", cc12m, flux, shards),
    ]:
        folder = shutil.copytree(source[0], tmp_path_factory.mktemp(name) / "data")
        config = compose(shrunk(name, folder, **options))
        spec = TrainSpec(config=config, data=fetch(config.built_in.data, {}))
        check_files(spec)
        paths, both = [folder / file for file in files], f"(?s){files[0]}.*{files[1]}"
        for path in paths:
            path.write_bytes(path.read_bytes()[:-100])
        with pytest.raises(BadInput, match=both):
            check_files(spec)
        for path in paths:
            path.unlink()
        with pytest.raises(BadInput, match=both):  # this check needs no torch
            fetch(config.built_in.data, {})


@pytest.mark.slow
def test_bad_files_are_refused_while_a_series_is_planned(criteo):
    from trainbench.jobs.plan import Request
    from trainbench.series.job import Series

    for day in (2, 20):
        (criteo[0] / f"day_{day}_labels.npy").write_bytes(b"")
    overrides = [*words("dlrm_dcnv2", data__folder=criteo[0]), "device=cpu", "tracking=off"]
    with pytest.raises(BadInput, match=r"(?s)criteo in .* cannot be used.*day_2_lab.*day_20_lab"):
        Series.draft(Request.of("run", overrides)).prepare()


def test_flux_starts_as_the_reference_does_and_is_scored_per_time():
    import torch
    from diffusers import FluxPipeline

    from trainbench.workloads.flux import _patches

    workload = workload_for("flux_tiny", latent_shift=0.5, latent_scale=2)
    weights = dict((model := workload.model()).named_parameters())
    for name, outputs in {
        "transformer_blocks.0.attn.add_k_proj": 3 * 64,
        "transformer_blocks.0.attn.to_out.0": 64,
        "single_transformer_blocks.0.proj_mlp": 7 * 64,
        "single_transformer_blocks.0.attn.to_q": 7 * 64,
    }.items():
        bound = (6 / (64 + outputs)) ** 0.5
        assert weights[f"{name}.weight"].max().item() == pytest.approx(bound, rel=0.01)
    norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.RMSNorm)]
    assert len(norms) == 2 * 4 + 2 * 2 and all(norm.eps is None for norm in norms)
    embedder = weights["time_text_embed.timestep_embedder.linear_1.weight"]
    assert embedder.std().item() == pytest.approx(0.02, rel=0.05)
    assert not any(weight.any() for name, weight in weights.items() if name.endswith("bias"))
    zero = [name for name, w in weights.items() if w.dim() == 2 and not w.any()]
    assert len(zero) == 2 * 2 + 2 + 2  # the blocks' modulations, and the last layer's two parts

    batch = {name: values.float() for name, values in workload.synthetic(3).items()}
    batch["time"] = torch.tensor([0, 0, 0.5])
    latent = (batch["mean"] + batch["logvar"].exp().sqrt() * batch["noise"][:, 0] - 0.5) * 2
    a, b, c = (batch["noise"][:, 1] - latent).square().mean(dim=(1, 2, 3)).tolist()
    assert workload.quality(workload.evaluate(model, batch)) == pytest.approx((a + b) / 4 + c / 2)
    assert torch.equal(_patches(latent), FluxPipeline._pack_latents(latent, 3, 4, 8, 8))


def test_flux_under_zero3_trains_like_the_whole_model(agent, cc12m):
    options = {f"workload__{key}": value for key, value in SMALL_FLUX.items()}
    small = shrunk("flux1", cc12m[0], **options, target__value=0, deepspeed__precision="fp32")
    whole = agent.curve(*small, "deepspeed=zero0", "procs_per_node=1")
    assert whole[1] < whole[0] - 0.001
    for recompute in ("false", "true"):
        sharded = agent.curve(*small, f"benchmark.deepspeed.recompute={recompute}")
        assert sharded == pytest.approx(whole, rel=1e-5)
    assert agent.curve(*small, "benchmark.deepspeed.precision=bf16") == pytest.approx(
        whole, rel=0.01
    )
