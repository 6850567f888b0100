"""Systems and inputs that would get a better result than they deserve if nothing checked."""

import pytest
from support.inference import errors_of, infer, message_of

from trainbench.config.compose import compose_inference
from trainbench.core.errors import BadInput
from trainbench.inference import procedure
from trainbench.inference.analysis.cost import read_prices
from trainbench.inference.loadgen.accuracy import score
from trainbench.inference.result import load_result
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
    infer(tmp_path / "out", *words, configs=configs.parent)
    assert errors_of(load_result(tmp_path / "out")) == ["caching"]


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
