"""The traffic of a quick sweep: a fixed concurrency or rate, measured once it is steady.

The load is on before the first measured request, and stays on until the last one has ended. So no
measured request meets an idle server, and the slow ones are not cut off.
"""

import math
import random
import threading
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from time import perf_counter
from typing import Any

import numpy as np

from trainbench.inference.loadgen.accuracy import EMPTY, mostly_empty
from trainbench.inference.loadgen.protocol import PERCENTILES, LoadPoint, LoadTest, Timing
from trainbench.inference.loadgen.request_log import (
    Listener,
    RequestLog,
    Times,
    Timings,
    Tokens,
    percentile,
)

MIN_ARRIVALS = 4
# After the last measured arrival, a request may wait for its first token for the test's duration
# plus this many times the first answer's latency. Only an overloaded server takes that long.
QUEUE_LATENCIES = 10
MAX_DRAIN_S = 3600  # for answers that have begun
# The latency counts as growing from this slope, and if that is so many standard errors above 0.
MIN_GROWTH, GROWTH_ERRORS = 0.02, 3


class SteadyLoad(Listener):
    """`send` issues a request, and `forget` frees its input. Both take its position in the log."""

    def __init__(
        self, test: LoadTest, send: Callable[[int], None], forget: Callable[[int], None]
    ) -> None:
        self._test, self._send, self._forget = test, send, forget
        self._lock, self._is_over = threading.RLock(), threading.Event()
        self._due: list[float] = []  # when each request should have been sent
        self._ended: dict[int, float] = {}
        self._has_begun: set[int] = set()  # the requests that have their first token
        self._token_gaps = array("d")
        self._first = self._stop = math.inf  # the positions of the measured requests
        self._measured_ended = 0
        self._began = self._ramp_s = self._window_s = 0.0

    def run(self) -> None:
        self._began = perf_counter()
        if not self._test.concurrency:
            self._arrive_at_rate()
            return
        with self._lock:
            # The first request of every user arrives at once, which never happens again.
            self._first = self._test.concurrency
            for _ in range(self._test.concurrency):
                self._issue(self._began)
        self._is_over.wait()

    def first_tokens(self, ids: Sequence[int]) -> None:
        self._has_begun.update(ids)

    def complete(
        self, ids: Sequence[int], tokens: Sequence[Tokens], answers: Sequence[Any]
    ) -> None:
        now, users = perf_counter(), self._test.concurrency
        with self._lock:
            if self._is_over.is_set():
                return
            if not self._ended:
                self._ramp_s = now - self._began
                self._window_s = max(
                    self._test.duration_s - self._ramp_s, self._test.duration_s / 2
                )
            for index, position in enumerate(ids):
                self._ended[position] = now
                self._forget(position)
                if self._first <= position < self._stop:
                    self._measured_ended += 1
                    times = tokens[index].times if tokens else ()
                    self._token_gaps.extend(later - earlier for earlier, later in pairwise(times))
            is_late = now > self._began + self._ramp_s + self._window_s
            if users and is_late and len(self._due) >= 2 * users:
                self._stop = min(self._stop, len(self._due))
            if self._measured_ended == self._stop - self._first:
                self._is_over.set()
            elif users:
                for _ in ids:
                    self._issue(now)

    def _issue(self, due: float) -> None:
        self._due.append(due)
        self._send(len(self._due) - 1)

    def _arrive_at_rate(self) -> None:
        for due in self._arrival_times():
            time.sleep(max(due - perf_counter(), 0))
            with self._lock:
                if self._is_over.is_set():
                    return
                self._issue(due)
        self._is_over.set()

    def _arrival_times(self) -> Iterator[float]:
        """Poisson arrivals, of which exactly the expected number fall into the measured window."""
        rng, qps, due = random.Random(self._test.seed or 0), self._test.qps, self._began
        yield due
        while not self._ended:
            yield (due := due + rng.expovariate(qps))
        # If answers differ in length, the load goes on rising until the long ones end too.
        early, latest = range(len(self._due)), due + self._test.duration_s / 2
        while due < latest and not all(position in self._ended for position in early):
            yield (due := due + rng.expovariate(qps))
        count = max(round(qps * self._window_s), MIN_ARRIVALS)
        with self._lock:
            self._first, self._stop = len(self._due), len(self._due) + count
            self._window_s = count / qps
        yield from sorted(due + rng.uniform(0, self._window_s) for _ in range(count))
        due += self._window_s
        give_up_at = due + self._test.duration_s + QUEUE_LATENCIES * self._ramp_s
        while due < give_up_at:
            yield (due := due + rng.expovariate(qps))
        measured = range(int(self._first), int(self._stop))
        if all(position in self._has_begun or position in self._ended for position in measured):
            while due < give_up_at + MAX_DRAIN_S:
                yield (due := due + rng.expovariate(qps))

    def point(self, log: RequestLog, *, is_client: bool) -> LoadPoint:
        with self._lock:
            self._is_over.set()
        test, sent = self._test, len(self._due)
        # A test that was aborted before its window is judged by all of its requests.
        window = range(int(self._first), int(min(self._stop, sent))) if self._first < sent else None
        window = window or range(sent)
        timings, due = Timings(log, window), np.array(self._due)[window]
        measured = timings.measure(test.limit, due, is_client)
        failed = sum(position in window for position in log.failed)
        unanswered = measured.failed - failed
        times: dict[Timing, Times] = dict(timings.times(due).items())
        times["itl"] = np.array(self._token_gaps)
        is_good = timings.succeeded.copy()
        for name, seconds in test.limit.seconds.items():
            is_good &= ~(times[name] > seconds)
        known = {name: values[~np.isnan(values)] for name, values in times.items()}
        point = LoadPoint(
            concurrency=test.concurrency,
            qps=None if test.concurrency else test.qps,
            measurement=measured.replace(failed=failed, offered_qps=None),
            unanswered=unanswered,
            requests_per_s=self._throughput(window, timings, log),
            share_within_slo=is_good.sum() / max(timings.succeeded.sum(), 1)
            if test.limit.seconds and not unanswered
            else None,
            # Without the slowest requests, every percentile would be too low.
            percentiles={
                name: {f"p{rank}": percentile(values, rank / 100) for rank in PERCENTILES}
                for name, values in known.items()
                if len(values) and not unanswered
            },
        )
        # Generated tokens took their work even if they are blank, as with random weights.
        answers = [value for _, value, tokens in log.outputs() if not tokens]
        return _without_empty_answers(point, answers)

    def _throughput(self, window: range, timings: Timings, log: RequestLog) -> float:
        """The successful requests per second."""
        ended, succeeded = self._ended, int(timings.succeeded.sum())
        if not all(position in ended for position in window):
            ends = sorted(batch.done for batch in list(log.batches) for _ in batch.positions)
            return (len(ends) - 1) / (ends[-1] - ends[0]) if len(set(ends)) > 1 else 0
        if users := self._test.concurrency:
            # Little's law. Counting the answers in the window would be off by up to a whole batch.
            return users * succeeded / sum(ended[at] - self._due[at] for at in window)
        return min(succeeded / self._window_s, _rate_behind_backlog(timings))


def _without_empty_answers(point: LoadPoint, answers: Sequence[Any]) -> LoadPoint:
    """If most of the sampled answers are empty, count that share of the requests as failed."""
    if not (empty := mostly_empty(answers)):
        return point
    measured, share = point.measurement, empty / len(answers)
    count = max(round(share * (measured.requests - measured.failed - point.unanswered)), 1)
    failures = Counter(measured.failures) + Counter({f"the answer is {EMPTY}": count})
    failed = min(measured.failed + count, measured.requests)
    return point.replace(
        measurement=measured.replace(failed=failed, failures=dict(failures.most_common())),
        requests_per_s=(1 - share) * point.requests_per_s,
    )


def _rate_behind_backlog(timings: Timings) -> float:
    """The rate of the answers if the latency kept growing, and infinity if it did not."""
    issued, done, tokens = (
        values[timings.succeeded] for values in (timings.issued, timings.done, timings.tokens)
    )
    if len(done) < MIN_ARRIVALS:
        return math.inf
    growth, error = _slope(issued, done - issued, tokens)
    if growth <= max(GROWTH_ERRORS * error, MIN_GROWTH):
        return math.inf
    interval_s, _ = _slope(np.arange(len(done), dtype=float), done, tokens)
    return 1 / interval_s


def _slope(x: Times, y: Times, tokens: Times) -> tuple[float, float]:
    """The slope of y over x and its standard error, allowing for the answers' lengths."""
    terms = np.column_stack([x - x.mean(), np.ones(len(x)), np.nan_to_num(tokens)])
    inverse = np.linalg.pinv(terms)
    coefficients = inverse @ (y - y.mean())
    variance = np.sum((y - y.mean() - terms @ coefficients) ** 2) / (len(x) - terms.shape[1])
    return float(coefficients[0]), math.sqrt(variance * np.sum(inverse[0] ** 2))
