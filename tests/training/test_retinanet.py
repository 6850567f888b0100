"""RetinaNet. `make test-vision` runs this in an environment where torchvision imports."""

import json

import numpy as np
import pytest
from support.official_log import check_official_log
from support.sample_data import fetch_from_shared
from support.tiny_variants import agent_with, check_parameter_count, words, workload_for

from trainbench.config.compose import compose
from trainbench.core.errors import BadInput
from trainbench.rules.run import quality_curve

torchvision = pytest.importorskip("torchvision")
SMALL = {"side": 64, "blocks": [1, 1, 1, 1], "groups": 2, "group_width": 32, "narrower": 16}
SMALL |= {"pyramid_width": 8, "detections": 20}


@pytest.fixture(scope="module")
def agent(data_cache):
    with agent_with("trainbench.workloads.retinanet", data_cache) as agent:
        yield agent


@pytest.fixture
def openimages(tmp_path):
    """Images of several sizes and modes, each white in its one real box."""
    from PIL import Image, ImageDraw

    for split in ("train", "validation"):
        (data := tmp_path / split / "data").mkdir(parents=True)
        images, boxes = [], []
        for number, mode in enumerate(["RGB", "L", "CMYK", "RGB", "RGB"]):
            image, name = Image.new("RGB", (160 + 40 * number, 120)), f"{number:016x}.jpg"
            ImageDraw.Draw(image).rectangle((20, 30, 79, 89), "white")
            image.convert(mode).save(data / name)
            images.insert(0, {"id": 10 + number, "file_name": name, "width": image.width})
            own = {"image_id": 10 + number, "category_id": 263 * (number % 2), "iscrowd": 0}
            boxes += [own | {"bbox": [20, 30, 60, 60]}] * (number < 4)
        boxes.append({"image_id": 10, "category_id": 0, "iscrowd": 1, "bbox": [90, 0, 900, 20]})
        boxes.append({"image_id": 11, "category_id": 5, "iscrowd": 0, "bbox": [9, 9, 0, 9]})
        labels = {
            "info": {},
            "images": images,
            "categories": [{"id": n, "name": str(n), "supercategory": None} for n in range(264)],
            "annotations": [
                box | {"id": number, "area": box["bbox"][2] * box["bbox"][3], "IsOccluded": 0}
                for number, box in enumerate(boxes, start=1)
            ],
        }
        (tmp_path / split / "labels").mkdir()
        (tmp_path / split / "labels/openimages-mlperf.json").write_text(json.dumps(labels))
    return tmp_path


def test_the_full_size_is_torchvisions_retinanet_on_a_resnext():
    import torch
    from torchvision.models import detection
    from torchvision.ops.feature_pyramid_network import LastLevelP6P7

    ours = check_parameter_count("retinanet", 37_060_652)
    with torch.device("meta"):
        backbone = detection.backbone_utils.resnet_fpn_backbone(
            backbone_name="resnext50_32x4d",
            weights=None,
            returned_layers=[2, 3, 4],
            extra_blocks=LastLevelP6P7(256, 256),
        )
        theirs = detection.RetinaNet(backbone, 264)

    def described(model):
        layers = {name: (p.shape, p.requires_grad) for name, p in model.named_parameters()}
        return layers, np.array(model.anchor_generator.sizes).tolist()

    assert described(ours) == described(theirs)


def test_the_new_layers_start_as_the_references_do():
    model = workload_for("retinanet", blocks=[1, 1, 1, 1]).model()
    for name, weight in model.backbone.fpn.named_parameters():
        bound = 0 if name.endswith("bias") else (3 / weight[0].numel()) ** 0.5  # Kaiming's, slope 1
        assert weight.abs().max().item() == pytest.approx(bound, rel=0.01)
    for name, weight in model.head.named_parameters():
        if name.endswith("weight"):
            assert weight.std().item() == pytest.approx(0.01, rel=0.02)
        else:
            assert weight.unique().tolist() == pytest.approx([-4.59512 * ("cls_logits" in name)])
    matcher, head = model.proposal_matcher, model.head.regression_head
    assert (matcher.low_threshold, matcher.high_threshold) == (0.4, 0.5)
    assert matcher.allow_low_quality_matches and head._loss_type == "l1"
    limits = model.score_thresh, model.nms_thresh, model.topk_candidates, model.detections_per_img
    assert limits == (0.05, 0.5, 1000, 300)


def test_retinanet_shuffles_its_images():
    from types import SimpleNamespace

    from trainbench.training.trainer import feed

    trainer = SimpleNamespace(workload=workload_for("retinanet"), read=lambda _, part, seed: part)
    steps = feed(trainer, range(50), 50, seed=1)
    first, second = next(steps).tolist(), next(steps).tolist()
    assert sorted(first) == sorted(second) == list(range(50)) != first != second


def test_resizing_bytes_is_resizing_floats_up_to_rounding(openimages):
    import torch
    from PIL import Image

    images = workload_for("retinanet").open(openimages).eval
    pixels = np.random.default_rng(0).integers(256, size=(683, 1024, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(images.folder / "data" / images.names[0], "png")
    planes = torch.tensor(pixels).permute(2, 0, 1)[None].float()
    exact = torch.nn.functional.interpolate(planes, (800, 800), mode="bilinear")
    assert (images[np.arange(1)]["images"].permute(0, 3, 1, 2) - exact).abs().max() < 1.1


def test_any_narrower_backbone_runs_or_is_refused():
    from trainbench.training.loop import build_workload

    narrow = words("retinanet_tiny", workload__narrower=8, workload__group_width=4)
    with pytest.raises(BadInput, match="no channels unless group_width is at least 8"):
        build_workload(compose(narrow))
    for narrower, width in (8, 8), (3, 4):
        workload = workload_for("retinanet", **SMALL | {"narrower": narrower, "group_width": width})
        assert workload.loss(workload.model(), workload.synthetic(1)).isfinite()


def test_missing_images_of_both_splits_and_the_backbone_are_named_at_once(openimages):
    for split, number in ("train", 1), ("train", 3), ("validation", 2):
        (openimages / split / "data" / f"{number:016x}.jpg").unlink()
    train, held_out, backbone = workload_for("retinanet", **SMALL).file_problems(openimages)
    assert "0001.jpg" in train and "0003.jpg" in train and "0002.jpg" in held_out
    assert "7cdf4587.pth is missing" in backbone


def test_the_full_size_logs_what_the_official_checker_wants(tmp_path):
    config = compose(["benchmark=retinanet", "procs_per_node=8", "device=cpu"])
    check_official_log(config, config.built_in.samples[1], tmp_path)


def test_numpys_generator_picks_the_mirrored_images(openimages):
    train, indices = workload_for("retinanet", **SMALL).open(openimages).train, np.arange(4)
    plain = train[indices]["boxes"]
    for seed in range(4):
        is_mirrored = (train.drawn(indices, seed)["boxes"] != plain).flatten(1).any(dim=1)
        draws = [np.random.default_rng([seed, index]).random() for index in range(4)]
        assert is_mirrored.tolist() == [draw < 0.5 for draw in draws]


def test_boxes_follow_their_images_through_stretching_and_mirroring(openimages):
    train = workload_for("retinanet").open(openimages).train
    lefts = set()
    for seed in range(3):
        batch = train.drawn(np.arange(5), seed)
        assert batch["images"].shape == (5, 800, 800, 3)
        assert batch["boxes"][:, :, 4].tolist() == [[0, 0], [263, -1], [0, -1], [263, -1], [-1, -1]]
        assert batch["boxes"][0, 1, [0, 2]].tolist() in ([450, 800], [0, 350])  # cut at the edge
        for image, boxes in zip(batch["images"][:4], batch["boxes"], strict=False):
            down, across = np.nonzero(image[:, :, 0].numpy() > 127)
            white = [across.min(), down.min(), across.max() + 1, down.max() + 1]
            assert boxes[0, :4].tolist() == pytest.approx(white, abs=2)
            lefts.add(white[0] < 400 - (white[2] - white[0]) / 2)
    assert lefts == {True, False}

    (openimages / "train/data" / train.names[2]).write_bytes(b"<html>")
    with pytest.raises(BadInput, match=r"0002\.jpg is missing, incomplete"):
        train[np.arange(5)]
    with pytest.raises(BadInput, match="has the category 263"):
        workload_for("retinanet", classes=80).open(openimages)


def test_the_metric_is_cocos_in_the_pixels_of_the_files(openimages):
    import torch
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    workload, random = workload_for("retinanet"), np.random.default_rng(0)
    batch, found, results = workload.open(openimages).eval[np.arange(5)], [], []
    for number, (width, height) in enumerate(batch["sizes"].tolist()):
        boxes = np.array([20, 30, 80, 90]) + random.normal(0, 5, (3 * number, 4))
        boxes = np.vstack([boxes, [100, 2, 150, 18]])  # in the first image, inside a crowd
        labels, scores = random.choice([0, 263], len(boxes)), random.random(len(boxes))
        stretched = boxes * 800 / [width, height, width, height]
        parts = {"boxes": stretched, "labels": labels, "scores": scores}
        found.append({name: torch.from_numpy(part) for name, part in parts.items()})
        results += [
            [10 + number, *box[:2], *box[2:] - box[:2], score, label]
            for box, label, score in zip(boxes, labels, scores, strict=True)
        ]
    truth = COCO(openimages / "validation/labels/openimages-mlperf.json")
    scoring = COCOeval(truth, truth.loadRes(np.array(results)), "bbox")
    for stage in (scoring.evaluate, scoring.accumulate, scoring.summarize):
        stage()
    assert 0.02 < scoring.stats[0] < 0.9
    rows = workload.evaluate(lambda _: found, batch)
    assert workload.quality(rows) == pytest.approx(scoring.stats[0])


def test_the_full_config_starts_from_a_checkpoint_and_trains_in_bf16(agent, openimages):
    import torch

    from trainbench.workloads.retinanet import ResNeXt

    workload = workload_for("retinanet", **SMALL)
    weights, path = ResNeXt(workload).state_dict(), openimages / workload.checkpoint
    weights["layer2.0.bn1.running_var"].fill_(4)
    torch.save(weights, path, _use_new_zipfile_serialization=False)  # as old as the real one
    workload.load(model := workload.model(), openimages)
    assert all(torch.equal(weights[k], v) for k, v in model.backbone.body.state_dict().items())
    with pytest.raises(BadInput, match="does not match this backbone"):
        workload.load(workload.replace(narrower=8).model(), openimages)

    options = {f"workload__{key}": value for key, value in SMALL.items()}
    schedule = {"global_batch_size": 4, "max_steps": 3, "parameters": "null", "samples": "null"}
    log = agent.log(*words("retinanet", data__folder=openimages, **options, **schedule))
    marks = [event.metadata for event in log.events if event.key == "eval_start"]
    assert [mark["epoch_num"] for mark in marks] == [1.6, 2.4]
    assert all(0 < mark["train_loss"] < 10 for mark in marks)


def test_the_twin_learns_alike_on_any_ranks(agent, data_cache):
    fetch_from_shared("retinanet_tiny", data_cache)
    brief = words("retinanet_tiny", max_steps=6, eval_every=48)
    logs = [agent.log(*brief, f"procs_per_node={ranks}") for ranks in (1, 2, 4)]  # 46 held out
    losses = [e.metadata["train_loss"] for log in logs for e in log.events if e.key == "eval_start"]
    alone, *shared = (quality_curve(log)[0].quality for log in logs)
    assert losses[1:] == pytest.approx([losses[0]] * 2, rel=1e-4)
    assert alone > 0 and shared == pytest.approx([alone] * 2, rel=0.01)


@pytest.mark.slow
def test_the_twin_gives_a_valid_series(cli, data_cache):
    fetch_from_shared("retinanet_tiny", data_cache)
    cli("run", "benchmark=retinanet_tiny", "device=cpu", "seed=1", "tracking=off", "out=out")
    assert (cli.result()["verdict"], cli.result()["rcp"]["status"]) == ("valid", "pass")
