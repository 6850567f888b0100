"""Whole inference benchmarks on the real LoadGen, with systems whose behaviour is known."""

import json
import re
import signal
import subprocess
import sys
from xml.etree import ElementTree

import psutil
import pytest
from support import finish, wait_until
from support.inference import SYSTEMS, errors_of, infer, message_of, served

from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.inference.loadgen.logs import read_summary
from trainbench.inference.result import load_result
from trainbench.inference.systems.server import Start, start
from trainbench.jobs.kinds import open_job
from trainbench.jobs.publishing import publish
from trainbench.launch.rendezvous import free_port
from trainbench.rules.mllog import read_log
from trainbench.tracking.store import open_store


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "out"


def logged(out):
    return {event.key: event.value for event in read_log(out / "mlperf_log_detail.txt").events}


def test_the_command_runs_every_scenario(cli):
    # LoadGen would apply this silently, and issue one sample over and over.
    (cli.cwd / "audit.config").write_text("*.*.performance_issue_same = 1\n")
    common = ("infer", "--config-dir", SYSTEMS, "system=doubler", "system.delay_s=0.0005")
    cli(*common, "scenario=offline,single_stream,multi_stream", "out=closed", "tracking=off")
    cli(*common, "scenario=server,interactive", "qps=1500", "out=open", "tracking=off")
    names = ["Offline", "SingleStream", "MultiStream", "Server", "Server"]
    folders = [*sorted(cli.cwd.glob("closed/[0-9]*")), *sorted(cli.cwd.glob("open/[0-9]*"))]
    for folder, name, least in zip(folders, names, [1, 64, 662, 459, 459], strict=True):
        result = json.loads((folder / "result.json").read_text())
        assert (result["verdict"], result["shortened"]) == ("valid", True)
        assert result["accuracy"]["score"] == 1
        assert "Result is : VALID" in (folder / "mlperf_log_summary.txt").read_text()
        settings = logged(folder)
        assert settings["effective_scenario"] == name
        assert settings["result_query_count"] >= least
        assert not settings["effective_performance_issue_same"]
    assert logged(folders[4])["effective_target_latency_ns"] == 1.5e9
    accuracy = json.loads(next(folders[0].glob("tests/*accuracy/*accuracy.json")).read_text())
    assert {e["qsl_idx"]: int(bytes.fromhex(e["data"])) for e in accuracy} == {
        number: 2 * number for number in range(200)
    }
    # The folder also has the logs of earlier tests, and one of those may have been too short.
    summary = folders[1] / "mlperf_log_summary.txt"
    assert re.search(r"\bvalid\b", cli("infer", "published", summary).stdout)
    assert "scenario (interactive / server)" in cli("infer", "rank", "open", code=2).stderr


def test_a_result_is_published_once(out):
    result = infer(
        out, "system=doubler", "system.delay_s=0.001", "scenario=offline", "price.hourly=3"
    )
    publish(open_job(out))
    publish(open_job(out))
    with open_store(f"sqlite:///{out.parent}/results/mlflow.db") as client:
        (run,) = client.search_runs([client.get_experiment_by_name("trainbench").experiment_id])
    assert run.data.tags["verdict"] == "valid"
    assert run.data.metrics["cost.per_request"] == pytest.approx(3 / 3600 / result.qps)


def test_ttft_and_tpot_match_the_servers_known_delays(out, monkeypatch):
    monkeypatch.setenv("SCRIPTED_PASS", "k3y-0f-the-test")
    monkeypatch.setenv("OUR_WORD", "k3y-0f-the-test")
    monkeypatch.setenv("STARTED_FOR", str(out))
    result = infer(
        out,
        *served("--ttft 0.5 --tpot 0.12 --tokens-per-chunk 2"),
        *("system.api_key_env=OUR_WORD", "traffic.output_tokens=4", "traffic.samples=30"),
        *("limit.percentile=90", "limit.tpot_ms=500", "qps=30", "duration_s=1", "compliance=off"),
    )
    assert (result.verdict, errors_of(result)) == ("provisional", [])
    times, loadgen = result.final.measurement.times, logged(out)
    assert times["ttft"].median == pytest.approx(0.5, rel=0.05)
    assert times["tpot"].median == pytest.approx(0.12, rel=0.05)
    assert loadgen["result_first_token_50.00_percentile_latency_ns"] == pytest.approx(5e8, rel=0.05)
    assert loadgen["result_time_per_output_token_50.00_percentile_ns"] == pytest.approx(
        1.2e8, rel=0.05
    )
    # These agree only if the harness reproduces LoadGen's arrival schedule.
    assert result.qps == pytest.approx(result.final.loadgen.scheduled_qps, rel=0.001)
    assert result.tokens_per_s == pytest.approx(4 * 30)
    assert not any(b"k3y" in path.read_bytes() for path in out.rglob("*") if path.is_file())
    # A server that was left running would be an orphan, so it is found by its environment.
    environments = [p.info["environ"] or {} for p in psutil.process_iter(["environ"])]
    assert str(out) not in [environment.get("STARTED_FOR") for environment in environments]


def test_the_search_finds_the_max_qps_of_a_known_queue(out):
    # 40 slots of 0.4 s serve 100 a second. If p90 may wait 0.2 s, M/D/40 allows about 95 QPS.
    result = infer(
        out,
        *served("--ttft 0.3 --tpot 0.1 --slots 40"),
        *("traffic.output_tokens=2", "traffic.samples=40", "duration_s=6", "compliance=off"),
        *("limit.percentile=90", "limit.ttft_ms=500", "limit.tpot_ms=null", "price.hourly=3.6"),
    )
    assert result.qps == pytest.approx(95, rel=0.1)
    assert result.offline_qps == pytest.approx(100, rel=0.15)
    assert result.final.name.endswith("server")
    assert read_summary(out / "mlperf_log_summary.txt").valid
    assert result.cost.per_million_tokens == pytest.approx(1e3 / result.qps / 2)
    ElementTree.parse(out / "latency.svg")


def test_a_system_below_the_accuracy_target_gets_no_metric(out):
    overrides = (
        "system=doubler",
        "scenario=offline",
        "system.wrong_every=200",
        "system.delay_s=0.001",
    )
    assert infer(out, *overrides).accuracy.percent == 99.5
    strict = infer(
        out / "strict",
        *overrides,
        "accuracy.target=99.9",
        f"accuracy.reference_run={out}",
        "system.wrong_every=50",
    )
    assert errors_of(strict) == ["accuracy"]
    assert strict.accuracy.reference == 0.995
    assert (strict.metric, [step.name for step in strict.steps]) == (
        None,
        ["01-repeats", "02-accuracy"],
    )


def test_short_answers_fail_the_accuracy_check(out):
    result = infer(out, "system=talker", "system.most=8", "accuracy.target=80")
    expected = "8.0 tokens on average, and need 90% to 110% of the 10.0"
    assert expected in message_of(result, "accuracy")


@pytest.mark.parametrize(
    "system",
    [
        ["system=doubler", "system.cache=true", "system.delay_s=0.05", "traffic.samples=12"],
        # Its cache is full from the accuracy run.
        [*served("--ttft 0.06 --cache"), "traffic.samples=12", "traffic.output_tokens=2"],
    ],
)
def test_a_cache_is_caught(out, system):
    assert errors_of(infer(out, *system)) == ["caching"]


def test_answering_differently_when_timed_is_caught(out):
    careless = ("system.fault=careless", "system.after=40", "system.delay_s=0.001")
    result = infer(out, "system=doubler", "scenario=single_stream", *careless)
    assert result.final.loadgen.valid
    assert (errors_of(result), result.metric) == (["timed_answers"], None)


def test_a_trace_is_replayed_with_its_lengths(out):
    rows = [f"{i // 10 * 100};{5 + i};{3 + i % 3}" for i in range(60)]
    (out.parent / "trace.csv").write_text(
        "Arrival (ms);Input length;Output length\n" + "\n".join(rows)
    )
    overrides = ("system=talker", "system.step_s=0.001", "traffic.trace=trace.csv")
    result = infer(out, *overrides, "traffic.trace_speed=2")
    assert (result.source, result.verdict) == ("trace", "provisional")
    assert "it takes 459" in message_of(result, "too_few_requests")
    assert result.qps == pytest.approx(59 / 0.25)
    assert result.output_tokens == 4
    assert not (out / "mlperf_log_summary.txt").exists()


def test_no_search_runs_if_a_single_request_misses_the_slo(out):
    result = infer(out, "system=doubler", "system.delay_s=0.01", "limit.latency_ms=5")
    assert errors_of(result) == ["no_rate", "scenario"]
    assert not any("probe" in step.name for step in result.steps)


def test_a_wrong_api_key_is_reported_but_never_printed(out, monkeypatch):
    monkeypatch.setenv("SCRIPTED_PASS", "the-right-0ne")
    monkeypatch.setenv("OUR_WORD", "Wr0ng-k3y")
    with pytest.raises(BadInput, match=r"HTTP 401.*Bearer \*\*\*"):
        infer(out, *served(), "system.api_key_env=OUR_WORD")
    assert not out.exists()


def test_the_output_of_a_server_that_fails_to_start_is_shown(out):
    with pytest.raises(InfrastructureError, match=r"(?s)exited with code 2.*--gpus"):
        infer(out, *served("--gpus 9"))
    assert errors_of(load_result(out)) == ["unfinished"]


def test_a_server_that_is_already_there_is_not_mistaken_for_ours(out):
    port = free_port()
    with subprocess.Popen([sys.executable, SYSTEMS / "scripted_server.py", str(port)]) as other:
        try:
            wait_until(lambda: psutil.Process(other.pid).net_connections())
            with pytest.raises(BadInput, match="already"):
                url = f"http://127.0.0.1:{port}/v1"
                start(Start(command=["true"], url=url, host="127.0.0.1", limit_s=5))
        finally:
            other.kill()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["limit.percentile=0.95"], "Write 95 for"),
        (["limit.percentile=100"], "between 50 and 99.99"),
        (["limit.latency=5"], "Did you mean limit.latency_ms"),
        (["system=doubler", "system.limits.interactive.latncy_ms=5"], "Unknown key limits.inter"),
        (["system=doubler", "system.limits.sever.latency_ms=5"], "limits.sever"),
        (["scenario=offline", "qps=5"], "takes no rate"),
        (["scenario=interactive", "preset=mixtral-8x7b"], "needs a bound"),
        (["scenario=Online"], "'offline', 'server'"),
        (["traffic.output_tokens=1"], "2 or more"),
        (["duration_s=0"], "duration_s"),
        (["server_num_issue_query_threads=2"], "Unknown key"),
        (["system=endpoint", "system.api_key=abcdef123"], "looks like a secret"),
        (["system=endpoint", "system.serve=vllm serve --api-key abc123"], "looks like a secret"),
        (["system=endpoint", "system.url=http://me:passw0rd@127.0.0.1/v1"], "password"),
        (["traffic.trace=absent.csv"], "Cannot read"),
        (["system=doubler", "system.max_bach=2"], "Did you mean max_batch"),
        (["system=doubler", "limit.ttft_ms=100"], "no TTFT"),
    ],
)
def test_bad_input_is_explained_and_leaves_no_folder(out, overrides, message):
    with pytest.raises(BadInput, match=message):
        infer(out, *overrides)
    assert not out.exists()


def test_an_interrupted_benchmark_keeps_its_tests_and_stops_its_server(cli):
    process = cli.start("infer", *served("--ttft 0.01"), "traffic.output_tokens=2", "out=out")
    wait_until(lambda: (cli.cwd / "out/tests/02-repeats").exists())
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    assert "Interrupted" in finish(process, code=130).stderr
    assert not psutil.wait_procs(family, 10)[1]
    result = load_result(cli.cwd / "out")
    assert (errors_of(result), len(result.steps)) == (["unfinished"], 2)


def test_a_used_folder_is_refused(out):
    out.mkdir()
    (out / "result.json").write_text("mine")
    with pytest.raises(BadInput, match="would be overwritten"):
        infer(out, "system=doubler")
    assert (out / "result.json").read_text() == "mine"


@pytest.mark.parametrize("scenario", [["scenario=offline"], ["qps=300", "limit.percentile=90"]])
def test_a_data_set_may_ask_for_one_token_answers(tmp_path, scenario):
    (data := tmp_path / "d.csv").write_text("input_length,output_length\n5,1\n6,0\n7,3\n")
    words = ("system=talker", "system.step_s=0.005", f"traffic.data={data}", *scenario)
    result = infer(tmp_path / "out", *words)
    assert (result.verdict, result.output_tokens) == ("valid", 2)
    assert "1 of 3 (line 3)" in message_of(result, "rows_left_out")
    assert result.tokens_per_s == pytest.approx(2 * result.qps)
    assert result.metric.value == (result.qps if result.config.qps else result.tokens_per_s)
