"""Reading a server's stream: the answer, the finish reason, and the tokens that count for TPOT."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer
from hypothesis import given
from hypothesis import strategies as st
from support.inference import errors_of, infer, message_of, served

from trainbench.config.inference import Accuracy
from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.inference.analysis.what_if import predict
from trainbench.inference.loadgen.accuracy import (
    Answers,
    against_labels,
    agreement,
    check_accuracy,
    final_answers,
)
from trainbench.inference.loadgen.sut import Reply
from trainbench.inference.samples import WORDS, Sample, Usage
from trainbench.inference.systems.endpoint import Endpoint

DONE = "[DONE]"
STEP_S = 0.06


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


def usage(tokens, **details):
    return {"choices": [], "usage": {"completion_tokens": tokens, **details}}


def reply_of(pieces):
    reply = Reply()
    for step, piece in enumerate(pieces):
        reply.add(piece, step * STEP_S)
    return reply


def ask(*streams):
    """One endpoint reads each list of events over HTTP. Returns the last reply and its output."""
    waiting = list(streams)

    async def answer(_):
        events = (event if event == DONE else json.dumps(event) for event in waiting.pop(0))
        body = "".join(f"data: {event}\n\n" for event in events)
        return web.Response(text=body, content_type="text/event-stream")

    async def read():
        app = web.Application()
        app.router.add_post("/v1/chat/completions", answer)
        async with LoopbackServer(app, host="127.0.0.1") as server:
            endpoint = Endpoint(str(server.make_url("/v1")), model="m")
            try:
                while waiting:
                    reply = reply_of([piece async for piece in endpoint.stream(b"{}")])
            finally:
                await endpoint._session.close()
            return reply, endpoint.decode(reply.chunks)

    return asyncio.run(read())


REASONING = "Could it be Paris? No."


@pytest.mark.parametrize(
    "events",
    [
        [delta(reasoning_content=REASONING), delta(content="It is Lyon")],
        [delta(reasoning=REASONING, content=""), delta(content="It is Lyon")],
        [
            delta(reasoning=REASONING, reasoning_content=REASONING, content="It is"),
            delta(content=" Lyon"),
        ],
        [delta(content=text) for text in ("<th", "ink>", REASONING, "</think", ">It is Lyon")],
        [delta(content=REASONING), delta(content="</think>It is Lyon")],
        [delta(content=f"[THINK]{REASONING}[/THINK]It is Lyon")],
        [
            delta(
                content=[
                    {"thinking": [{"text": REASONING}]},
                    {"type": "text", "text": "It is Lyon"},
                ]
            )
        ],
    ],
)
def test_reasoning_is_not_the_answer(events):
    _, output = ask([delta(role="assistant", content=""), *events, delta("stop")])
    assert final_answers([output]) == ["It is Lyon"]
    assert [against_labels([output], [city], "contains") for city in ("Paris", "Lyon")] == [0, 1]


def test_reasoning_that_is_cut_off_is_no_answer():
    assert final_answers([f"<think>{REASONING}", "Lyon"]) == ["", "Lyon"]
    assert final_answers([REASONING, f"{REASONING}</think>Lyon"]) == ["", "Lyon"]


def test_one_stray_closing_tag_does_not_erase_the_other_answers():
    assert final_answers(["Lyon"] * 40 + ["</think>Lyon"]) == ["Lyon"] * 41


@given(st.lists(st.tuples(*[st.text("ab <>/\n")] * 2), min_size=1))
def test_only_text_outside_the_tags_is_left(parts):
    output = "".join(f"<think>{thought}</think>{said}" for thought, said in parts)
    assert final_answers([output]) == ["".join(said for _, said in parts)]


def test_agreement_compares_reasoning_only_if_there_is_no_answer():
    long = "<think>" + "so " * 500 + "</think>"
    assert agreement([f"{long}Paris"], [f"{long}Lyon"]) == 0
    assert agreement(["<think>a</think>Lyon"], ["<think>b</think>Lyon"]) == 1
    assert agreement(["<think>a b c"], ["<think>a b c"]) == 1
    assert agreement(["<think>a b c"], ["<think>d e f"]) == 0.25


def test_the_accuracy_check_skips_unlabelled_samples_and_reports_unfinished_reasoning():
    ours = Answers(data="", values=["Lyon", "x", f"<think>{REASONING}"], tokens=[2, 2, 2])
    settings = Accuracy(metric="contains", reference_score=0.5)
    found, (finding,) = check_accuracy(ours, None, ["Lyon", None, "Paris"], settings)
    assert found.score == 0.5
    assert "1 of 3 outputs end before their reasoning" in finding.message


@pytest.mark.parametrize("reason", ["abort", "error", "content_filter", "cancelled"])
def test_an_abnormal_finish_reason_is_a_failure(reason):
    with pytest.raises(InfrastructureError, match=f"finish_reason {reason}"):
        ask([delta(content="It"), delta(content=" is"), delta(reason), usage(2), DONE])


def test_done_without_finish_reason_fails_once_the_server_has_sent_one():
    cut = [delta(content="It"), delta(content=" is"), DONE]
    assert ask(cut, cut)[1] == "It is"
    with pytest.raises(InfrastructureError, match="broke off"):
        ask([delta(content="It"), delta("stop"), DONE], cut)


def test_a_tool_call_is_an_answer():
    def call(id_):
        first = {"index": 0, "id": id_, "function": {"name": "weather", "arguments": ""}}
        rest = [{"function": {"arguments": text}} for text in ('{"city":', ' "Lyon"', "}")]
        calls = [delta(tool_calls=[part]) for part in (first, *rest)]
        return ask([*calls, delta("tool_calls"), usage(9), DONE])

    (reply, output), (_, again) = call("call_1"), call("call_2")
    assert output == again
    assert output == '<tool_call>{"name": "weather", "arguments": {"city": "Lyon"}}</tool_call>'
    assert (reply.tokens, reply.streamed_tokens) == (9, 9)


@pytest.mark.parametrize("order", [[0, 2, 1, 3], [0, 1, 2, 3]], ids=["numbered", "unnumbered"])
def test_the_parts_of_several_tool_calls_are_told_apart(order):
    parts = [
        {"name": "a", "arguments": "["},
        {"arguments": "1]"},
        {"name": "b"},
        {"arguments": "2"},
    ]
    index = [{"index": at // 2} if order[1] == 2 else {} for at in range(4)]
    calls = [delta(tool_calls=[{"function": parts[at]} | index[at]]) for at in order]
    _, output = ask([delta(content="So"), *calls, delta("tool_calls"), DONE])
    assert output == (
        'So<tool_call>{"name": "a", "arguments": [1]}</tool_call>'
        '<tool_call>{"name": "b", "arguments": 2}</tool_call>'
    )


EIGHT_WORDS = [delta(content=f" {word}") for word in WORDS[:8]]
THOUGHTS = [delta(reasoning=" hm")] * 3


@pytest.mark.parametrize(
    ("events", "tokens", "streamed"),
    [
        (EIGHT_WORDS, 8, 8),
        ([*EIGHT_WORDS, usage(9)], 9, 9),  # with the token that ends the sequence
        ([*EIGHT_WORDS, usage(55)], 55, 8),
        ([*EIGHT_WORDS, usage(10, completion_tokens_details={"reasoning_tokens": 2})], 10, 8),
        ([*EIGHT_WORDS, usage(10, reasoning_tokens=2)], 10, 8),
        ([*THOUGHTS, *EIGHT_WORDS, usage(12, reasoning_tokens=3)], 12, 12),
        (
            [*THOUGHTS, *EIGHT_WORDS, usage(90, reasoning_tokens=82)],
            90,
            11,
        ),  # only a summary is shown
        ([*EIGHT_WORDS, *[delta(content="")] * 20, usage(28)], 28, 28),  # special tokens
        ([EIGHT_WORDS[0], *[delta(content=" a b c d")] * 3, usage(13)], 13, 13),
        ([*[delta(content=" a b c d")] * 3, usage(12)], 12, 9),
        ([EIGHT_WORDS[0], *[delta(content="你好世界")] * 3, usage(13)], 13, 13),
        ([delta(content="a b c d e f"), usage(6)], 6, 1),
        ([EIGHT_WORDS[0], usage(21), EIGHT_WORDS[1], usage(24), EIGHT_WORDS[2], usage(27)], 27, 7),
    ],
)
def test_tpot_counts_only_the_tokens_after_the_first_chunk(events, tokens, streamed):
    reply, _ = ask([*events, delta("stop"), DONE])
    assert (reply.tokens, reply.streamed_tokens) == (tokens, streamed)


@given(st.lists(st.sampled_from(WORDS), min_size=4), st.integers(0, 10**4), st.integers(1, 4))
def test_hidden_and_buffered_tokens_barely_inflate_the_streamed_count(words, hidden, burst):
    reply = Reply()
    for index, word in enumerate(words):
        reply.add(f" {word}", max(index, burst - 1) * STEP_S)
    reply.add(Usage(None, len(words) + hidden), len(words) * STEP_S)
    true = len(words) - burst + 1
    assert 1 <= reply.streamed_tokens <= true + 3 + 0.06 * len(words)
    assert hidden or reply.streamed_tokens == true


def test_the_request_includes_usage_and_refuses_n_above_one():
    url, chat = "http://127.0.0.1:1", [{"role": "user", "content": "Hi"}]
    options = {"stream_options": {"continuous_usage_stats": True}}
    body = json.loads(Endpoint(url, "m", "completions", extra=options).prepare(Sample(chat)))
    assert body["stream_options"] == {"include_usage": True, "continuous_usage_stats": True}
    assert body["prompt"] == "Hi"
    with pytest.raises(BadInput, match=r"system\.extra\.n"):
        Endpoint(url, "m", extra={"n": 4})


QUICK = ("traffic.samples=20", "traffic.output_tokens=8", "duration_s=0.3", "limit.percentile=80")
SERVER = (*QUICK, "qps=40", "compliance=off")


@pytest.mark.parametrize(
    ("flag", "code"), [("--hidden 47", "unstreamed_tokens"), ("--buffer", "buffered_answers")]
)
def test_hidden_or_buffered_tokens_do_not_lower_tpot(tmp_path, flag, code):
    result = infer(tmp_path, *served(f"--tpot {STEP_S} {flag}"), *SERVER, "limit.tpot_ms=30")
    assert errors_of(result) == ["scenario"]
    assert "TPOT bound" in message_of(result, "scenario")
    assert result.final.measurement.times["tpot"].median == pytest.approx(STEP_S, rel=0.25)
    assert message_of(result, code)
    if code == "buffered_answers":
        with pytest.raises(BadInput, match="all at once"):
            predict(tmp_path, [])
    else:
        assert not result.final.loadgen.valid
        assert result.output_tokens == 55
        assert predict(tmp_path, []).qps is None


def test_a_benchmark_does_not_score_reasoning(tmp_path):
    # To a prompt of 5 letters the server says w5 and w6 as reasoning, and then w7 and w8.
    (data := tmp_path / "data.csv").write_text("prompt,answer\nfirst,w5\nother,w8\n")
    gated = ("accuracy.metric=contains", "accuracy.reference_score=1", "traffic.output_tokens=4")
    words = (*served("--reasoning 2"), f"traffic.data={data}", *gated, "compliance=off")
    result = infer(tmp_path / "out", *words)
    assert (result.accuracy.score, errors_of(result)) == (0.5, ["accuracy"])


@pytest.mark.parametrize(
    ("flag", "code"), [("", None), ("--most 3", "short_answers"), ("--context 2", "short_prompts")]
)
def test_truncated_prompts_or_answers_make_the_result_provisional(tmp_path, flag, code):
    words = (*served(f"--tpot 0.005 {flag}"), *QUICK, "scenario=offline")
    result = infer(tmp_path, *words, "system.reference.api=chat")
    assert result.verdict == ("provisional" if code else "valid")
    assert not code or message_of(result, code)


def test_a_cache_that_the_server_reports_is_caught(tmp_path):
    result = infer(tmp_path, *served("--reports-cache"), *QUICK)
    assert "50% of the prompt tokens" in message_of(result, "caching")
    assert result.verdict == "invalid"
