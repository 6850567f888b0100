"""Sessions through LoadGen, against a server with known delays and in process."""

import json
from collections import defaultdict

import pytest
from support.conversations import BASH, coding, written
from support.inference import drafted, errors_of, infer, message_of, served

from trainbench.core.errors import BadInput
from trainbench.inference.document import inference_document

DELAY_S, TTFT_S, TPOT_S, TOKENS = 0.8, 0.05, 0.02, 6


def sessions(folder, *commands, delay_s=0.0):
    rows = [row for name in "abc" for row in coding(name, *commands, delay_s=delay_s)]
    return [
        "preset=qwen3.6-35b-a3b",
        f"dataset.path={written(folder, rows)}",
        f"traffic.output_tokens={TOKENS}",
        "accuracy.targets.tokens_per_turn.between=[1,10]",
        "system.concurrency=2",
        "duration_s=0.1",
    ]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """Two passes over three sessions of two turns, with the requests that the server saw."""
    folder = tmp_path_factory.mktemp("sessions")
    server = served(f"--ttft {TTFT_S} --tpot {TPOT_S} --calls ls --record {folder}/seen.jsonl")
    words = sessions(folder, "ls", f"ls; touch {folder}/ran", delay_s=DELAY_S)
    result = infer(folder / "out", *words, *server, "price.hourly=3.6")
    return result, list(map(json.loads, (folder / "seen.jsonl").read_text().splitlines())), folder


def test_a_tools_delay_counts_for_the_session_and_not_for_a_turn(played):
    measured = played[0].final.measurement
    times, stats, turn_s = measured.times, measured.sessions, TTFT_S + (TOKENS - 1) * TPOT_S
    assert TTFT_S <= times["ttft"].median <= times["ttft"].max < DELAY_S
    assert times["tpot"].median == pytest.approx(TPOT_S, rel=0.5)
    assert turn_s <= times["latency"].median <= times["latency"].max < DELAY_S
    assert (stats.count, stats.turns, stats.delay_s) == (6, 12, pytest.approx(DELAY_S))
    # A session's wait for a free user does not count, or the last ones would take three times this.
    assert DELAY_S + 2 * turn_s <= stats.latency.median <= stats.latency.max < 2.5 * DELAY_S
    assert stats.tokens_per_s_per_user == pytest.approx(TOKENS / times["latency"].mean)


def test_the_timed_answers_are_scored_and_no_tool_is_run(played):
    result, _, folder = played
    assert [run.name for run in result.steps] == ["01-offline"]
    assert result.final.loadgen.valid
    assert (result.accuracy.score, result.verdict) == (75, "provisional")
    assert "SWE-bench" in message_of(result, "other_metric")
    assert not (folder / "ran").exists()


def test_the_metric_is_tokens_per_second_and_a_request_is_a_turn(played):
    result = played[0]
    measured = result.final.measurement
    assert result.metric.value == pytest.approx(measured.requests * TOKENS / measured.seconds)
    assert result.cost.per_request == pytest.approx(0.001 * measured.seconds / measured.requests)
    lines = inference_document(result, None).key_figures
    assert lines["Sessions"].startswith("6, 2 at a time, with 2.0 turns")
    assert {"TTFT", "TPOT", "Session", "Per user"} <= lines.keys()


def test_each_turn_waits_for_the_last_and_only_a_session_shares_its_prefix(played):
    by_session = defaultdict(list)
    for request in played[1][3:]:  # after the warm-up
        by_session[request["session"]].append(request)
    for first, second in by_session.values():
        assert second["at"] - first["at"] >= DELAY_S + TTFT_S + (TOKENS - 1) * TPOT_S
        assert second["messages"][:2] == first["messages"]
        assert (second["tools"], second["presence_penalty"], second["top_k"]) == ([BASH], 1.5, 20)
    systems = [request["messages"][0]["content"] for request, _ in by_session.values()]
    assert (len(set(systems)), len({text.split("\n")[0] for text in systems})) == (6, 2)


def test_the_turns_after_the_load_has_fallen_are_scored_and_not_timed(tmp_path):
    words = sessions(tmp_path, "ls")
    short = [row for name in "abc" for row in coding(name, "ls")]
    written(tmp_path, short + coding("long", "ls", "cat a", "cat b", delay_s=1.5))
    result = infer(tmp_path / "out", *words, *served("--ttft 0.1 --calls ls"))
    measured = result.final.measurement
    assert (measured.requests, measured.sessions.turns, round(result.accuracy.score)) == (4, 6, 67)
    assert measured.seconds < 1.5


@pytest.mark.slow
def test_a_run_that_is_too_short_is_repeated_with_more_passes(tmp_path):
    words = [*sessions(tmp_path, "ls", "ls"), "duration_s=1", "system.concurrency=1"]
    result = infer(tmp_path / "out", *words, *served("--ttft 0.05 --calls ls"))
    assert [run.passed for run in result.steps] == [False, True]
    assert result.final.measurement.seconds >= 1
    assert result.final.measurement.sessions.count % 3 == 0


@pytest.mark.parametrize(
    ("flags", "errors"),
    [
        ("--calls pwd", ["accuracy"]),
        ("--calls ls --fault abort --after 5", ["scenario"]),
        ("--calls ls --fault one_token --after 5", []),
    ],
)
@pytest.mark.slow
def test_a_wrong_answer_and_a_failed_turn_are_errors_but_a_short_turn_is_not(
    tmp_path, flags, errors
):
    words = sessions(tmp_path, "ls", "ls")
    assert errors_of(infer(tmp_path / "out", *words, *served(f"--ttft 0.03 {flags}"))) == errors


def test_a_system_in_process_plays_sessions_too(tmp_path):
    words = [*sessions(tmp_path, "ls", "ls", delay_s=DELAY_S), "system=talker"]
    anything = "accuracy.targets.inline_accuracy.between=[0,100]"
    measured = infer(tmp_path / "out", *words, anything, "system.concurrency=3").final.measurement
    assert (measured.sessions.turns, measured.output_tokens) == (12, TOKENS)
    assert measured.times["latency"].max < DELAY_S <= measured.sessions.latency.median


@pytest.mark.parametrize("word", ["scenario=single_stream", "system.loaded_samples=2"])
@pytest.mark.slow
def test_sessions_refuse_another_load(tmp_path, word):
    with pytest.raises(BadInput, match="All sessions are played"):
        infer(tmp_path / "out", *sessions(tmp_path, "ls"), "system=talker", word)


@pytest.mark.parametrize(
    "preset", ["kimi-k3", "qwen3.6-35b-a3b", "deepseek-v4.1-flash", "edge-agentic"]
)
def test_an_official_preset_needs_only_its_data_and_a_server(tmp_path, preset):
    path = written(tmp_path, coding("a", "ls"))
    words = f"preset={preset}", f"dataset.path={path}", "system.url=http://127.0.0.1:1/v1"
    assert drafted(*words).plan.departures == []
    with pytest.raises(BadInput, match=r"needs dataset\.path"):
        drafted(words[0])


def test_speculative_decoding_is_named_where_a_sessions_rules_forbid_it(tmp_path):
    words = ["preset=edge-agentic", sessions(tmp_path, "ls")[1], "traffic.output_tokens=2"]
    server = served("--ttft 0.03 --calls ls --speculative-config {}")
    result = infer(tmp_path / "out", *words, *server, "duration_s=0.1")
    assert "the server uses speculative decoding" in message_of(result, "open_division")
