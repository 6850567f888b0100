"""The readers and metrics of the vision-language, text-to-image and text-to-video presets."""

import base64
import json
import math
import os
from io import BytesIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from PIL import Image
from scipy.linalg import sqrtm
from support.inference import drafted

from trainbench.core.errors import BadInput
from trainbench.inference.dataset import samples_of
from trainbench.inference.datasets import diffusion
from trainbench.inference.datasets.catalogue import Catalogue, hierarchical_f1
from trainbench.inference.datasets.diffusion import CocoCaptions, Gaussian, Scorers, VideoPrompts
from trainbench.inference.samples import Sample
from trainbench.inference.systems.endpoint import Endpoint
from trainbench.inference.targets import check_targets


def picture(kind):
    Image.new("RGB", (4, 4), "red").save(file := BytesIO(), kind)
    return file.getvalue()


def product(title, kind="JPEG", **changes):
    return {
        "product_title": title,
        "product_description": "<p>Soft {product_title} café</p>",
        "product_image": {"bytes": picture(kind), "path": None},
        "potential_product_categories": ["A > B", "A > C"],
        "ground_truth_brand": "Acme",
        "ground_truth_is_secondhand": False,
        "ground_truth_category": "A > B",
    } | changes


def write_products(folder, name, *rows):
    (folder / "data").mkdir(exist_ok=True)
    pq.write_table(pa.Table.from_pylist(list(rows)), folder / f"data/{name}.parquet")


def reply(category, **changes):
    return json.dumps({"category": category, "brand": "", "is_secondhand": False} | changes)


def test_the_catalogue_is_train_then_test_and_is_sent_as_content_parts(tmp_path):
    write_products(tmp_path, "test-00000-of-00001", product("third", "PNG"))
    write_products(tmp_path, "train-00001-of-00002", product("second"))
    write_products(tmp_path, "train-00000-of-00002", product("first"))
    samples = Catalogue(tmp_path).samples()
    titles = [sample.input[1]["content"][0]["text"].split("\n")[1] for sample in samples]
    assert (titles, samples[0].answer) == (["first", "second", "third"], "A > B")
    body = json.loads(Endpoint("http://127.0.0.1:1/v1", "any").prepare(samples[2]))
    system, user = body["messages"]
    assert (system["role"], user["role"]) == ("system", "user")
    url = f"data:image/png;base64,{base64.b64encode(picture('PNG')).decode()}"
    assert user["content"][1] == {"type": "image_url", "image_url": {"url": url}}


def test_only_a_given_template_can_be_the_references_wording(tmp_path):
    write_products(tmp_path, "train", product("Cap"))
    user = "{product_title}|{product_description}|{potential_product_categories}|{other}"
    text = yaml.safe_dump({"system": '{"a": 1}', "user": user}).replace("\n", "\r\n")
    (file := tmp_path / "template.yaml").write_text(text, encoding="utf-8-sig")
    catalogue = Catalogue(tmp_path, str(file))
    system, turn = catalogue.samples()[0].input
    assert system["content"] == '{"a": 1}'
    filled = "Cap|<p>Soft {product_title} café</p>|['A > B', 'A > C']|{other}"
    assert turn["content"][0]["text"] == filled
    assert catalogue.caveats() == []
    assert [finding.code for finding in Catalogue(tmp_path).caveats()] == ["other_metric"]
    file.write_text("system: a\nuser: '{product_title}'\n")
    with pytest.raises(BadInput, match="should contain"):
        Catalogue(tmp_path, str(file))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "has none"),
        ([{"product_title": "Cap"}], "lacks the column ground_truth_category"),
        ([product("Cap"), product("Hat", product_image=None)], "without an image"),
        ([product("Cap", product_image={"bytes": b"text"})], "cannot identify image"),
    ],
)
def test_a_wrong_catalogue_is_refused(tmp_path, rows, message):
    if rows:
        write_products(tmp_path, "train", *rows)
    with pytest.raises(BadInput, match=message):
        samples_of(Catalogue(tmp_path))


def test_hierarchical_f1_pools_the_common_prefixes(tmp_path):
    pairs = [  # with the levels that are right, chosen and true
        (reply("A > B > C"), "A > B > C"),  # 3, 3, 3
        (reply("A > X > C"), "A > B > C"),  # 1, 3, 3: C does not count below a wrong level
        (reply(" A >  B"), "A > B > C > D"),  # 2, 2, 4
        (reply("A>B"), "A > B"),  # 0, 1, 2
        (f"```json\n{reply('A > B')}\n```", "A > B"),  # 0, 2, 2
        (reply("A", colour="red"), "A"),  # 0, 1, 1
    ]
    samples = [Sample(answer=true) for _, true in pairs]
    precision, recall = 6 / 12, 6 / 15
    assert Catalogue(tmp_path).score(samples, [output for output, _ in pairs]) == {
        "hierarchical_f1": pytest.approx(2 * precision * recall / (precision + recall)),
        "unreadable_replies": 2,
    }
    assert hierarchical_f1(["B"], ["A"]) == 0


@pytest.fixture
def coco(tmp_path):
    folder = tmp_path / "coco2014"
    for made in (folder / "captions", folder / "latents", tmp_path / "tools"):
        made.mkdir(parents=True)
    rows = [
        "id\timage_id\tcaption\theight\twidth\tfile_name\tcoco_url",
        '7\t1\t"A sign says ""stop""."\t4\t4\ta.jpg\t',
        "9\t2\tNA\t4\t4\tb.jpg\t",
    ]
    (folder / "captions/captions.tsv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    torch.save(torch.arange(16.0).view(1, 4, 2, 2), folder / "latents/latents.pt")
    return folder


def test_every_caption_gets_the_fixed_latents(coco):
    inputs = [sample.input for sample in CocoCaptions(coco).samples()]
    assert [one["prompt"] for one in inputs] == ['A sign says "stop".', "NA"]
    assert all(one["latents"].ravel().tolist() == list(range(16)) for one in inputs)


class NoTensor:
    def __reduce__(self):
        return os.getpid, ()


@pytest.mark.parametrize("latents", [torch.zeros(2, 4, 2, 2), torch.zeros(()), {}, NoTensor()])
def test_wrong_latents_are_refused(coco, latents):
    torch.save(latents, coco / "latents/latents.pt")
    with pytest.raises(BadInput, match="one tensor with 4 dimensions"):
        samples_of(CocoCaptions(coco))


def test_wrong_captions_and_statistics_are_refused_before_any_test(coco):
    with pytest.raises(BadInput, match=r"Set dataset\.statistics"):
        CocoCaptions(coco).check()
    np.savez(coco.parent / "tools/val2014.npz", mu=np.zeros(2), sigma=np.eye(2))
    with pytest.raises(BadInput, match="not about Inception's features"):
        CocoCaptions(coco).check()
    (coco / "captions/captions.tsv").write_text("id,caption\n1,A cat\n")
    with pytest.raises(BadInput, match="column `caption`"):
        samples_of(CocoCaptions(coco))


def test_fid_and_clip_score_on_a_worked_example(coco, monkeypatch):
    monkeypatch.setattr(diffusion, "INCEPTION_FEATURES", 2)
    np.savez(coco.parent / "tools/val2014.npz", mu=[3.0, 4.0], sigma=np.diag([6.0, 24.0]))
    # The features have the mean 0 and, dividing by n - 1, the covariance diag(2/3, 8/3).
    outputs = [[0.3, 1, 0], [0.4, -1, 0], [0.2, 0, 2], [-0.1, 0, -2]]
    fid = 25 + (2 / 3 + 8 / 3) + 30 - 2 * (2 + 8)
    assert CocoCaptions(coco).score([], outputs) == pytest.approx({"clip_score": 20, "fid": fid})


def test_the_frechet_distance_equals_that_by_a_matrix_square_root():
    rng = np.random.default_rng(0)
    a, b = (Gaussian.of(rng.normal(size=(40, 8)) @ rng.normal(size=(8, 8))) for _ in "ab")
    spread = np.trace(a.covariance + b.covariance - 2 * sqrtm(a.covariance @ b.covariance).real)
    expected = np.square(a.mean - b.mean).sum() + spread
    assert diffusion.frechet_distance(a, b) == pytest.approx(expected)


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "vbench_prompts.txt").write_text(
        "a cat, oil \r\n\r\n0012\r\n", encoding="utf-8-sig"
    )
    torch.save(torch.ones(1, 2, 2, 2, 2, dtype=torch.bfloat16), tmp_path / "fixed_latent.pt")
    dataset = VideoPrompts(tmp_path, videos=str(tmp_path / "videos"))
    first_pixels = lambda frames: np.array([frame[0, 0] for frame in frames], float)  # noqa: E731
    dataset.scorers = Scorers(first_pixels, lambda caption, frames: 0.25)
    return dataset


def test_videos_are_scored_and_saved_under_vbenchs_names(prompts):
    from imageio.v2 import mimread

    samples = prompts.samples()
    assert [sample.input["prompt"] for sample in samples] == ["a cat, oil", "0012"]
    prompts.check()
    colours = [(255, 0, 0), (255, 255, 0), (0, 255, 0)]
    row = prompts.condensed(samples[0], [Image.new("RGB", (16, 16), one) for one in colours])
    # Each frame is at 45 degrees to the one before it, so the third is at 90 to the first.
    consistency = (math.sqrt(0.5) + math.sqrt(0.5) / 2) / 2
    assert prompts.score(samples[:1], [row]) == pytest.approx(
        {"prompt_similarity": 25, "subject_consistency": 100 * consistency, "motion": 100 / 3}
    )
    assert len(mimread(prompts.videos / "a cat, oil-0.mp4")) == 3
    assert [finding.code for finding in prompts.caveats()] == ["other_metric"]


def test_outputs_and_prompts_that_cannot_be_videos_are_refused(prompts):
    with pytest.raises(BadInput, match="It gave float64"):
        prompts.condensed(prompts.samples()[0], np.zeros((2, 4, 4, 3)))
    (prompts.path / "vbench_prompts.txt").write_text("day/night\n")
    with pytest.raises(BadInput, match="is no name"):
        prompts.check()


@pytest.mark.parametrize(
    ("preset", "scores", "misses"),
    [
        ("qwen3-vl-235b-a22b", {"hierarchical_f1": 0.7824}, 0),
        ("qwen3-vl-235b-a22b", {"hierarchical_f1": 0.7823}, 1),
        ("stable-diffusion-xl", {"clip_score": 31.69, "fid": 23.95}, 0),
        ("stable-diffusion-xl", {"clip_score": 31.82, "fid": 23.01}, 2),
    ],
)
def test_the_official_targets(tmp_path, preset, scores, misses):
    config = drafted(f"preset={preset}", f"dataset.path={tmp_path}").plan.config
    assert len(check_targets(scores, {}, config.accuracy)[1]) == misses
