"""Systems and inputs that would get a better result than they deserve if nothing checked."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from scipy.io import wavfile
from support.inference import errors_of, infer, message_of, served

from trainbench import api
from trainbench.config.compose import compose_inference
from trainbench.core.errors import BadInput
from trainbench.inference import procedure
from trainbench.inference.alteration import altered
from trainbench.inference.analysis.cost import read_prices
from trainbench.inference.loadgen.accuracy import score
from trainbench.inference.loadgen.compliance import check_duplicates
from trainbench.inference.loadgen.protocol import Measurement, Outcome, ServiceTime
from trainbench.inference.loadgen.sut import _synchronize
from trainbench.inference.result import load_result
from trainbench.inference.systems.inputs import read_image, read_sound
from trainbench.rules.mllog import read_log

DOUBLER = "system=doubler", "duration_s=1"


def test_a_short_trace_that_overloads_the_system_is_invalid(tmp_path):
    (trace := tmp_path / "t.csv").write_text(
        "arrival_s\n" + "".join(f"{i / 200}\n" for i in range(300))
    )
    slow = "system.max_batch=1", "system.delay_s=0.01", "limit.latency_ms=60000"
    assert errors_of(infer(tmp_path / "out", *DOUBLER, *slow, f"traffic.trace={trace}")) == [
        "scenario"
    ]


def test_a_run_that_failed_its_accuracy_check_cannot_be_a_reference(tmp_path):
    words = *DOUBLER, "scenario=offline", "system.wrong_every=2"
    assert errors_of(infer(tmp_path / "bad", *words)) == ["accuracy"]
    with pytest.raises(BadInput, match="cannot be a reference"):
        infer(tmp_path / "again", *words, f"accuracy.reference_run={tmp_path / 'bad'}")


def test_an_api_key_anywhere_in_the_config_is_refused(monkeypatch):
    monkeypatch.setenv("MINE", "sk-abc123def")
    with pytest.raises(BadInput, match="the API key itself"):
        compose_inference(
            ["system=endpoint", "system.api_key_env=MINE", "system.extra.k=sk-abc123def"]
        )


def test_prices_in_two_currencies_are_refused(tmp_path):
    (prices := tmp_path / "p.csv").write_text("name,hourly\na,$2.5\nb,EUR 3\n")
    with pytest.raises(BadInput, match="mixes"):
        read_prices(prices)


def test_last_number_reads_a_leading_point_and_a_unicode_minus():
    same = [
        score(ours, theirs, "last_number") for ours, theirs in ((".5", "0.5"), ("\u22125", "5"))
    ]
    assert same == [1, 0]


DISK_CACHE_SYSTEM = """
import pathlib, time
class OnDisk:
    def predict(self, inputs):
        for text in inputs:
            if not (seen := pathlib.Path({folder!r}, text)).exists():
                time.sleep(0.05)
                seen.touch()
        return [len(text) for text in inputs]
"""


@pytest.mark.parametrize("sample", ["review {}", "key{}"])
def test_a_cache_that_outlives_its_process_is_caught(tmp_path, sample):
    (configs := tmp_path / "configs/system").mkdir(parents=True)
    (configs / "disk.yaml").write_text("_target_: remembering.OnDisk\n")
    (configs.parent / "remembering.py").write_text(DISK_CACHE_SYSTEM.format(folder=str(tmp_path)))
    (data := tmp_path / "d.csv").write_text("\n".join(["input", *map(sample.format, range(20))]))
    words = ["system=disk", f"traffic.data={data}", "scenario=offline", "duration_s=1"]
    words += ["system.reference.max_batch=1"] * ("key" in sample)  # it must not fill the cache
    infer(tmp_path / "out", *words, configs=configs.parent)
    assert errors_of(load_result(tmp_path / "out")) == ["caching"]


PIXEL_CACHE_SYSTEM = """
import pathlib, time
from PIL import Image
class Full:
    known = {{Image.open(file).tobytes() for file in pathlib.Path({folder!r}).glob("*.png")}}
    def predict(self, files):
        if (pixels := Image.open(files[0]).tobytes()) not in self.known:
            time.sleep(0.03)
            self.known.add(pixels)
        return [pixels[0]]
"""


def test_a_cache_that_already_knows_every_file_is_caught(tmp_path):
    (configs := tmp_path / "configs/system").mkdir(parents=True)
    (configs / "full.yaml").write_text("_target_: knowing.Full\n")
    (configs.parent / "knowing.py").write_text(PIXEL_CACHE_SYSTEM.format(folder=str(tmp_path)))
    for shade in range(17):
        Image.new("L", (16, 16), shade).save(tmp_path / f"{shade}.png")
    (data := tmp_path / "d.csv").write_text("file\n" + "".join(f"{n}.png\n" for n in range(17)))
    words = ["system=full", f"traffic.data={data}", "scenario=offline", "duration_s=0.2"]
    assert errors_of(infer(tmp_path / "out", *words, configs=configs.parent)) == ["caching"]


def test_an_altered_input_is_new_and_nearly_the_same(tmp_path):
    pixels = np.full((64, 64, 3), 100, np.uint8)
    Image.fromarray(pixels).save(photo := tmp_path / "a.jpg")
    wavfile.write(sound := io.BytesIO(), 8000, np.arange(800, dtype=np.int16))
    for value, decode in (
        (photo, lambda file: np.asarray(read_image(file)) / 255),
        (sound.getvalue(), lambda content: read_sound(content, 8000)),
        (pixels, lambda array: array / 255),
        (np.ones(4, np.float32), np.asarray),
    ):
        first, second = altered(value, tmp_path), altered(value, tmp_path)
        assert first.is_new and type(first.input) is type(value)
        assert (decode(first.input) != decode(second.input)).any()
        assert np.abs(decode(first.input) - decode(value)).mean() < 0.02
    (other := tmp_path / "a.json").write_text("[1]")
    copy, is_new = altered(str(other), tmp_path)
    assert not is_new and copy != str(other) and copy.endswith(".json")
    assert json.loads(altered("[1]", tmp_path).input) == [1]
    assert altered("key1", tmp_path) == ("key1", False)


@pytest.mark.parametrize(("text", "early"), [('{"a": %d}', False), ("1 + %d", True)])
def test_a_system_that_parses_its_input_is_valid_and_told_of_the_test(tmp_path, text, early):
    rows = (json.dumps({"input": text % number}) for number in range(20))
    (data := tmp_path / "d.jsonl").write_text("\n".join(rows))
    words = "system=staged", "system._target_=scripted_systems.Parser", f"traffic.data={data}"
    result = infer(
        tmp_path / "out",
        *words,
        f"system.reference.early={early}",
        f"system.early={early}",
        "scenario=offline",
    )
    assert result.verdict == "valid"
    assert "fails on random words before a prompt" in message_of(result, "unaltered_samples")


@pytest.mark.parametrize("nested", [False, True])
def test_the_work_of_a_generator_is_timed(tmp_path, nested):
    words = "system=staged", "system._target_=scripted_systems.Lazy", f"system.nested={nested}"
    result = infer(tmp_path, *words, "scenario=single_stream", "compliance=off")
    assert result.final.measurement.times["latency"].median >= 0.01


@pytest.mark.parametrize("wrap", [lambda t: {"boxes": t, "label": "cat"}, lambda t: ([t], 0.9)])
def test_the_clock_waits_for_a_tensor_inside_an_answer(wrap):
    copied = []

    class OnADevice(np.ndarray):
        def tolist(self):
            copied.append(self.size)

    _synchronize([wrap(np.zeros((4, 4)).view(OnADevice))])
    assert copied == [1]


@pytest.mark.parametrize(
    ("flags", "is_itself"),
    [
        ("--lists small large --states small", True),
        ("--lists small", True),
        ("--lists small large", False),
    ],
)
def test_a_server_that_ignores_the_models_name_is_not_its_own_reference(tmp_path, flags, is_itself):
    words = "system.model=small", "system.reference.model=large", "traffic.samples=4"
    brief = "traffic.output_tokens=2", "scenario=offline", "duration_s=0.1", "compliance=off"
    result = infer(tmp_path, *served(flags), *words, *brief)
    assert result.accuracy.percent == (None if is_itself else 100)
    assert not is_itself or "its reference with small" in message_of(result, "no_reference")


@pytest.mark.parametrize(
    "scenario",
    [["qps=200", "limit.percentile=90"], ["scenario=offline"], ["scenario=single_stream"]],
)
def test_each_sample_is_timed_equally_often(tmp_path, scenario):
    # One long answer among short ones: any other mix has another mean.
    lengths = [40] + [2] * 18
    (data := tmp_path / "d.csv").write_text(
        "input_length,output_length\n" + "".join(f"5,{length}\n" for length in lengths)
    )
    words = ("system=talker", "system.step_s=0.001", f"traffic.data={data}", *scenario)
    result = infer(out := tmp_path / "out", *words)
    assert (result.verdict, result.output_tokens) == ("valid", 4)
    logged = {event.key: event.value for event in read_log(out / "mlperf_log_detail.txt").events}
    assert logged["effective_sample_concatenate_permutation"]
    if result.config.qps:
        assert result.qps == pytest.approx(200)
        assert result.final.loadgen.scheduled_qps == pytest.approx(200, rel=0.02)


def test_a_bound_on_tpot_alone_does_not_hide_an_overload(tmp_path, monkeypatch):
    monkeypatch.setattr(procedure, "OFFICIAL_DURATION_S", 0)  # so that the run is a full one
    slow = ("system=talker", "system.step_s=0.002", "system.max_batch=1", "compliance=off")
    result = infer(tmp_path, *slow, "limit.ttft_ms=null", "limit.percentile=90", "qps=200")
    assert not result.shortened
    assert "backlog" in message_of(result, "scenario")


def test_other_files_under_the_same_names_are_other_traffic(tmp_path):
    (data := tmp_path / "d.csv").write_text("file\n1.txt\n2.txt\n")
    words = (
        "system=doubler",
        f"traffic.data={data}",
        "scenario=offline",
        "compliance=false",
        "system.reference=null",
    )
    for side in "ab":
        for name in ("1.txt", "2.txt"):
            (tmp_path / name).write_text(side)
        infer(tmp_path / side, *words)
    with pytest.raises(BadInput, match=r"differ in traffic files \([^;]*$"):
        api.compare(tmp_path / "a", tmp_path / "b", tolerance=0.05)


@pytest.mark.parametrize(("distinct", "codes"), [(7, ["duplicate_samples"]), (8, [])])
def test_a_batch_that_must_have_duplicates_gets_a_warning(distinct, codes):
    timed = Outcome(
        measurement=Measurement(requests=8, seconds=1),
        style="predict",
        sample_count=distinct,
        service_times=[ServiceTime(load=8, first_token_s=1, seconds=1, tokens=0)],
    )
    assert [finding.code for finding in check_duplicates(timed, distinct)] == codes
