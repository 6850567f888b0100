"""The readers and metrics of the presets for question answering, vision and speech."""

import json

import numpy as np
import pytest
from PIL import Image

from trainbench.config.compose import compose_inference
from trainbench.config.inference_division import departures
from trainbench.core.errors import BadInput
from trainbench.inference.dataset import opened, samples_of

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "who", "?", "x", "ada", "love", "##lace"]
WORDS += ["the", "poet", "'", "s"]


def dataset_of(preset, path, *overrides):
    words = [f"preset={preset}", f"dataset.path={path}", *overrides]
    return opened(compose_inference(words).dataset)


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content), encoding="utf-8-sig")


def squad_of(folder, context, *questions):
    """Each question is its text and its answers."""
    (folder / "vocab.txt").write_text("\n".join(WORDS))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    asked = [
        {"id": str(n), "question": text, "answers": [{"text": a, "answer_start": 0} for a in known]}
        for n, (text, known) in enumerate(questions)
    ]
    article = {"title": "T", "paragraphs": [{"context": context, "qas": asked}]}
    save(folder / "dev-v1.1.json", {"version": "1.1", "data": [article]})
    return dataset_of("bert", folder, f"dataset.tokenizer={folder}")


def logits(sample, starts, ends):
    """The logits are -9, except at these positions."""
    values = np.full((len(sample.input["input_ids"]), 2), -9.0)
    for column, given in enumerate((starts, ends)):
        values[list(given), column] = list(given.values())
    return values


def test_a_window_has_the_references_layout(tmp_path):
    (sample,) = squad_of(tmp_path, "Ada Lovelace", ("Who?", ["Ada"])).samples()
    assert {name: values.tolist() for name, values in sample.input.items()} == {
        "input_ids": [2, 5, 6, 3, 8, 9, 10, 3],
        "token_type_ids": [0, 0, 0, 0, 1, 1, 1, 1],
        "attention_mask": [1] * 8,
    }


@pytest.mark.parametrize(
    ("question", "paragraph", "lengths"),
    [
        (2, 379, [384]),  # 384 - 2 - 3 tokens of the paragraph fit
        (2, 380, [384, 380 - 128 + 5]),
        (2, 507, [384, 384]),
        (2, 508, [384, 384, 508 - 256 + 5]),
        (70, 318, [384, 318 - 128 + 64 + 3]),  # the question is cut to 64 tokens
    ],
)
def test_windows_slide_by_128_tokens(tmp_path, question, paragraph, lengths):
    samples = squad_of(tmp_path, "x " * paragraph, ("who " * question, ["x"])).samples()
    assert [len(sample.input["input_ids"]) for sample in samples] == lengths


def test_an_answer_starts_only_in_the_window_that_gives_it_most_context(tmp_path):
    # The windows cover tokens 0-378 and 128-506. Token 253 has 125 more on its nearer side in both.
    first, second = squad_of(tmp_path, "x " * 507, ("Who?", ["x"])).samples()
    assert np.flatnonzero(first.answer["may_start"]).tolist() == list(range(254))
    assert (128 + np.flatnonzero(second.answer["may_start"])).tolist() == list(range(254, 507))


def test_the_best_valid_span_is_chosen(tmp_path):
    squad = squad_of(tmp_path, "x " * 40, ("Who?", ["x"]))
    (sample,) = squad.samples()
    # Position 1 is in the question, 5 ends before 6 starts, and 6 to 36 is 31 tokens long.
    output = logits(sample, starts={1: 9, 6: 2}, ends={1: 9, 5: 8, 36: 7, 35: 1})
    assert squad.condensed(sample, output) == [4, 63, 3]
    assert squad.condensed(sample, output * np.nan) == []
    with pytest.raises(BadInput, match="each of the 45 tokens"):
        squad.condensed(sample, output.T)


def test_f1_takes_the_best_label_and_ignores_articles_and_case(tmp_path):
    questions = ("Who?", ["ada lovelace"]), ("Who?", ["x", "the poet Ada"]), ("Who?", ["poet"])
    squad = squad_of(tmp_path, "The poet Ada Lovelace's x", *questions)
    samples = squad.samples()
    spans = [(6, 8), (4, 8), (6, 6)]  # "Ada Lovelace", "The poet Ada Lovelace" and "Ada"
    outputs = [
        squad.condensed(sample, logits(sample, {start: 1}, {end: 1}))
        for sample, (start, end) in zip(samples, spans, strict=True)
    ]
    # The second has a precision of 2/3 and a recall of 1, so an F1 of 0.8.
    assert squad.score(samples, outputs) == pytest.approx({"f1": 60, "exact_match": 100 / 3})


@pytest.mark.parametrize(("late_logit", "f1"), [(0.9, 0), (1.1, 100)])
def test_the_windows_of_a_question_give_one_answer(tmp_path, late_logit, f1):
    squad = squad_of(tmp_path, "x " * 400 + "Ada", ("Who?", ["Ada"]))
    early, late = samples = squad.samples()
    outputs = [
        squad.condensed(early, logits(early, {4: 1}, {4: 1})),
        squad.condensed(late, logits(late, {-2: 1}, {-2: late_logit})),
    ]
    assert squad.score(samples, outputs)["f1"] == f1


def test_squad_2_is_refused(tmp_path):
    with pytest.raises(BadInput, match=r"Use SQuAD v1\.1"):
        samples_of(squad_of(tmp_path, "x", ("Who?", [])))


def test_imagenet_is_read_and_scored_by_top_1(tmp_path):
    for name in "abcd":
        (tmp_path / f"{name}.JPEG").touch()
    listing = "\ufeffa.JPEG 65\r\nb.JPEG 970\r\nc.JPEG 0\r\nd.JPEG 65\r\n\r\n"
    (tmp_path / "val_map.txt").write_text(listing)
    samples = (imagenet := dataset_of("resnet50", tmp_path)).samples()
    assert (samples[0].input, samples[1].answer) == (tmp_path / "a.JPEG", 970)
    assert imagenet.score(samples, [65, 970, 0, 66]) == {"top1": 75}
    with pytest.raises(BadInput, match="index of a class, and gave daisy"):
        imagenet.score(samples, ["daisy"] * 4)
    (tmp_path / "c.JPEG").unlink()
    with pytest.raises(BadInput, match=r"c\.JPEG, which does not exist"):
        imagenet.samples()


@pytest.fixture
def open_images(tmp_path):
    """Two images of 200 x 100 pixels. The second also has a crowd."""
    boxes = [(7, 0, [0, 0, 100, 50], 0), (9, 3, [100, 0, 100, 100], 0), (9, 0, [0, 0, 90, 90], 1)]
    content = {
        "categories": [{"id": kind, "name": str(kind)} for kind in range(4)],
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": 200, "height": 100} for n in (7, 9)],
        "annotations": [
            {"id": n, "image_id": image, "category_id": kind, "bbox": box, "iscrowd": crowd}
            | {"area": box[2] * box[3]}
            for n, (image, kind, box, crowd) in enumerate(boxes, 1)
        ],
    }
    save(tmp_path / "annotations/openimages-mlperf.json", content)
    (tmp_path / "validation/data").mkdir(parents=True)
    for number in (7, 9):
        Image.new("RGB", (200, 100), (255, 0, 51)).save(tmp_path / f"validation/data/{number}.jpg")
    return dataset_of("retinanet", tmp_path)


EXACT, IN_CROWD = [0, 0, 0.5, 0.5, 0.9, 0], [0.1, 0.1, 0.2, 0.2, 0.95, 0]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([EXACT], [IN_CROWD, [0.5, 0, 1, 1, 0.05, 3]], 100),
        ([EXACT], [[0.5, 0, 1, 1, 0.049, 3]], 50),  # below the reference's threshold
        ([EXACT], [[0.5, 0, 1, 0.72, 0.9, 3]], 75),  # an IoU of 0.72 meets 5 of the 10 thresholds
        ([[0.6, 0.6, 1, 1, 0.99, 0], EXACT], [], 25),  # a precision of 1/2 in one of two categories
        ([], [], 0),
    ],
)
def test_map_is_cocos(open_images, first, second, expected):
    samples = open_images.samples()
    outputs = list(map(open_images.condensed, samples, [first, second]))
    assert open_images.score(samples, outputs) == {"map": pytest.approx(expected)}


def test_detections_of_another_shape_are_refused(open_images):
    with pytest.raises(BadInput, match=r"gave the shape \(6, 7\)"):
        open_images.condensed(open_images.samples()[0], np.zeros((6, 7)))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_detector_gets_the_references_pixels(tmp_path, open_images):
    import torch

    from trainbench.inference.systems.torchscript import Detector

    class Reddest(torch.nn.Module):
        def forward(self, images: torch.Tensor) -> list[dict[str, torch.Tensor]]:
            box, label = torch.tensor([[0.0, 0.0, 16.0, 8.0]]), torch.tensor([images.shape[3]])
            return [{"boxes": box, "scores": one[0, 0, :1], "labels": label} for one in images]

    torch.jit.script(Reddest()).save(tmp_path / "model.pth")
    system = Detector(str(tmp_path / "model.pth"), 32, torch.get_num_threads(), "cpu")
    _, found = system.predict(list(map(system.prepare, open_images.samples())))
    assert found.tolist() == [[0, 0, 0.5, 0.25, pytest.approx(1, abs=0.01), 32]]
    with pytest.raises(BadInput, match="as TorchScript"):
        Detector(str(tmp_path / "validation/data/7.jpg"), 32, torch.get_num_threads(), "cpu")


def librispeech_of(folder, *clips):
    """Each clip is its transcript and its length in seconds."""
    (folder / "normalizer.json").write_text('{"colour": "color"}')
    (folder / "dev-all-repack").mkdir()
    manifest = []
    for number, (transcript, seconds) in enumerate(clips):
        (folder / f"dev-all-repack/{number}.wav").touch()
        files = [{"fname": f"/elsewhere/dev-all-repack/{number}.wav", "speed": 1}]
        manifest.append({"transcript": transcript, "files": files, "original_duration": seconds})
    save(folder / "dev-all-repack.json", manifest)
    return dataset_of("whisper", folder, f"dataset.normalizer={folder}")


def test_a_moved_manifest_is_read_without_its_long_clips(tmp_path):
    samples = librispeech_of(tmp_path, ("a", 30.0), ("b", 30.1), ("c", 2)).samples()
    found = [(sample.input, sample.answer) for sample in samples]
    assert found == [
        (tmp_path / f"dev-all-repack/{n}.wav", text) for n, text in [(0, "a"), (2, "c")]
    ]


@pytest.mark.parametrize(
    ("said", "heard", "errors", "words"),
    [
        ("mister grey won't see twenty two colour", " Mr. Grey will not see 22, color!", 0, 7),
        ("to morrow we go home", "Tomorrow we come home.", 1, 5),  # joined words are correct
        ("nevertheless we go", "never the less we go", 0, 3),
        ("so we go to morrow", "we go tomorrow", 3, 5),  # but only while the texts are in step
        ("a b c d e", "abcd e", 4, 5),  # and only up to three of them
        ("we go home", "We (go) home", 0, 3),  # the normaliser never sees the brackets
        ("we go", "", 2, 2),
    ],
)
def test_wer_is_the_references(tmp_path, said, heard, errors, words):
    speech = librispeech_of(tmp_path, (said, 5), ("good day", 1))
    wer = 100 * errors / (words + 2)
    scores = speech.score(speech.samples(), [heard, "Good day."])
    assert scores == pytest.approx({"wer": wer, "word_accuracy": 100 - wer})


@pytest.mark.parametrize(
    ("preset", "file", "content", "message"),
    [
        ("resnet50", "other.txt", "", r"val_map\.txt"),
        ("resnet50", "val_map.txt", "n01440764", "as ImageNet"),
        ("resnet50", "val_map.txt", "\na.JPEG,65", "line 2 of val_map.txt is 'a.JPEG,65'"),
        ("retinanet", "annotations/openimages-mlperf.json", "{}", "KeyError: 'annotations'"),
        ("whisper", "dev-all-repack.json", "{}", "not a list of clips"),
        ("bert", "dev-v1.1.json", "[]", "not a SQuAD file"),
    ],
)
def test_other_files_are_refused(tmp_path, preset, file, content, message):
    squad_of(tmp_path, "x")
    librispeech_of(tmp_path)
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text(content)
    local = {"bert": "tokenizer", "whisper": "normalizer"}.get(preset)
    with pytest.raises(BadInput, match=message):
        samples_of(dataset_of(preset, tmp_path, *[f"dataset.{local}={tmp_path}"] * bool(local)))


@pytest.mark.parametrize("preset", ["bert", "resnet50"])
def test_a_default_model_with_other_weights_is_in_the_open_division(preset):
    words = [f"preset={preset}", "dataset.path=/data"]
    (reason,) = departures(compose_inference(words))
    assert "reference's weights" in reason
    assert not departures(compose_inference([*words, "system.model=/models/reference"]))
