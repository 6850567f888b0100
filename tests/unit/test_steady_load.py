"""The arithmetic of a quick sweep, on a simulated clock."""

import heapq
import itertools
import random
import threading
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainbench.config.inference import Limit, Quick, System, Traffic
from trainbench.inference.loadgen import request_log, steady_load
from trainbench.inference.loadgen.protocol import LoadTest
from trainbench.inference.loadgen.request_log import RequestLog, Tokens
from trainbench.inference.loadgen.steady_load import SteadyLoad
from trainbench.inference.progress import seconds_left
from trainbench.inference.quick.result import point_of
from trainbench.inference.samples import PromptScale, Sample, salted, with_defaults

TOKENS, SYSTEM = 11, System(_target_="none")
SLO = Limit(percentile=90, ttft_ms=300)


def load_test(**settings):
    return LoadTest(**{"kind": "steady", "system": SYSTEM, "traffic": Traffic()} | settings)


@pytest.fixture
def simulate(monkeypatch):
    """Run a load against `serve`, which gives a request's (TTFT, TPOT) from its position."""
    clock, events, order = [100.0], [], itertools.count()

    def advance(until, is_over=lambda: False):
        while events and events[0][0] <= until and not is_over():
            clock[0], _, happen = heapq.heappop(events)
            happen()

    def sleep(seconds):
        advance(until := clock[0] + seconds)
        clock[0] = until

    for module in (request_log, steady_load):
        monkeypatch.setattr(module, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(steady_load.time, "sleep", sleep)
    monkeypatch.setattr(threading.Event, "wait", lambda self: advance(1e9, self.is_set))

    def run(serve, tokens=lambda: TOKENS, fails=lambda _: False, **settings):
        def send(position):
            log.issue([position], [0])
            began, (ttft, tpot), count = clock[0], serve(position, clock[0]), tokens()
            times = [began + ttft + token * tpot for token in range(count)]
            ending = [position], [""], began, 1, [Tokens(count, count, times)]
            if fails(position):
                failure = partial(log.fail, [position], "cut")
                for happen in (failure, log.report_failures):
                    heapq.heappush(events, (times[0], next(order), happen))
                return
            heapq.heappush(events, (times[0], next(order), lambda: log.first_token(position)))
            heapq.heappush(events, (times[-1], next(order), lambda: log.finish(*ending)))

        load = SteadyLoad(load_test(limit=SLO, **settings), send, forget=lambda _: None)
        log = RequestLog(load)
        load.run()
        config = Quick(name="n", system=SYSTEM, limit=SLO, launcher={"kind": "local"})
        return point_of(load.point(log, is_client=True), config)

    return run


@pytest.mark.parametrize("load", [{"concurrency": 8}, {"qps": 20}])
def test_every_percentile_is_that_of_the_known_delays(simulate, load):
    point = simulate(
        lambda n, _: (0.4, 0.04) if n % 13 == 0 else (0.2, 0.02), duration_s=30, **load
    )
    for name, fast in {"ttft": 0.2, "tpot": 0.02, "itl": 0.02, "latency": 0.4}.items():
        expected = {"p50": fast, "p90": fast, "p95": 2 * fast, "p99": 2 * fast}
        assert point.percentiles[name] == pytest.approx(expected)
    rate = load.get("qps") or 8 / (0.4 * 14 / 13)
    assert point.requests_per_s == pytest.approx(rate, rel=0.02)
    assert point.tokens_per_s == pytest.approx(TOKENS * point.requests_per_s)
    assert point.goodput == pytest.approx(12 / 13 * point.requests_per_s, rel=0.01)
    assert point.meets_slo


def test_the_first_burst_is_left_out_and_a_slow_last_request_is_not(simulate):
    point = simulate(
        lambda n, _: (5 if n < 4 else 9 if n == 7 else 1, 0.1), concurrency=4, duration_s=1
    )
    assert point.measurement.requests == 4
    assert point.percentiles["ttft"] == pytest.approx({"p50": 1, "p90": 9, "p95": 9, "p99": 9})


@pytest.mark.parametrize(("qps", "is_answered"), [(20, True), (500, False)])
def test_an_overloaded_server_shows_its_capacity_and_never_meets_the_slo(
    simulate, qps, is_answered
):
    free_at = [0.0]

    def one_at_a_time(_, now):
        free_at[0] = max(free_at[0], now) + 0.1
        return free_at[0] - now - 0.01, 0.001

    point = simulate(one_at_a_time, qps=qps, duration_s=5)
    assert point.requests_per_s == pytest.approx(10, rel=0.02)
    assert point.is_overloaded and not point.meets_slo and point.goodput is None
    assert bool(point.percentiles) == is_answered


@pytest.mark.parametrize("lengths", [(16, 512), (128, 384), (2, 4000)])
@pytest.mark.parametrize("seed", range(5))
def test_answers_of_many_lengths_are_no_overload(simulate, lengths, seed):
    rng = random.Random(seed)
    tokens = partial(rng.randint, *lengths)
    point = simulate(
        lambda *_: (rng.uniform(0.2, 0.21), 0.02), tokens, qps=4, duration_s=10, seed=seed
    )
    assert point.requests_per_s == pytest.approx(4)
    assert point.meets_slo and not point.is_overloaded


def test_a_failure_lowers_the_goodput_only_once(simulate):
    point = simulate(lambda *_: (0.2, 0.02), fails=lambda n: n % 2, concurrency=4, duration_s=30)
    assert point.goodput == point.requests_per_s == pytest.approx(4 / 0.6, rel=0.02)
    assert not point.meets_slo


@given(st.integers(0, 40), st.sampled_from([1, 1.3, 5]), st.integers(64, 2000))
def test_a_synthetic_prompt_is_cut_to_the_servers_count(template, per_word, asked):
    def counted(sample):
        return template + per_word * len(sample.input.split())

    scale = PromptScale.measured(template + per_word, 100, template + 100 * per_word)
    (sample,) = with_defaults([Sample(prompt_tokens=asked)], Traffic(), 0)
    for prompt in (sample, salted(sample)):
        assert abs(counted(scale.fitted(prompt)) - asked) <= per_word / 2 + 1e-6
    assert scale.fitted(Sample("the user's own")).input == "the user's own"


def test_a_salt_can_leave_the_system_prompt_to_the_cache():
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    system, user = salted(Sample(chat), keep_system_prompt=True).input
    assert system == chat[0] and len(user["content"].split()) == 4
    assert salted(Sample(chat)).input[0] != chat[0]


def test_a_salt_goes_before_a_messages_typed_parts():
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [image]}]
    for turns in (chat, chat[1:]):
        *system, user = salted(Sample(turns), keep_system_prompt=True).input
        salt, kept = user["content"]
        assert (system, len(salt["text"].split()), kept) == (turns[:-1], 3, image)


def test_the_time_left_covers_both_the_duration_and_the_requests():
    server = load_test(kind="server", duration_s=600, min_queries=1000)
    assert seconds_left(server, 500, 100) == 500
    assert seconds_left(server, 100, 100) == 900
    assert seconds_left(load_test(kind="accuracy"), 64, 10) == 30
    assert seconds_left(load_test(kind="accuracy"), 0, 10) is None
