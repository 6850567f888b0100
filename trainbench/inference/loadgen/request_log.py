"""The log of every request in a test run, and the latency statistics computed from it."""

import math
import secrets
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_jsonable_python

from trainbench.config.inference import Bound, Limit
from trainbench.inference.loadgen.protocol import LatencyStats, Measurement, ServiceTime
from trainbench.inference.stages import StageTime

Times = NDArray[np.float64]
ALREADY_ENDED = -1  # in place of LoadGen's id of a request
MAX_REASONS = 20
MAX_SERVICE_TIMES = 2000
MIN_REQUESTS_FOR_GROWTH = 30


class Tokens(NamedTuple):
    generated: int
    streamed: int  # the first token, and those that were generated after it arrived
    times: Sequence[float] = ()  # when each chunk arrived


class Listener:
    """Is told when requests end. LoadGen overrides this, and tests without LoadGen use it as is."""

    def first_tokens(self, ids: Sequence[int]) -> None:
        pass

    def complete(
        self, ids: Sequence[int], tokens: Sequence[Tokens], answers: Sequence[Any]
    ) -> None:
        pass


class Batch(NamedTuple):
    """Requests that succeeded together."""

    positions: Sequence[int]
    started: float
    done: float
    load: int  # the batch size, or the number of requests in flight at a server


class RequestLog:
    """Records each request, and makes sure that the listener hears of its end exactly once.

    A request is identified by its position in the order of arrival. Threads share the log without
    a lock: only the thread that pops a position from `pending` may end that request.
    """

    def __init__(
        self,
        listener: Listener,
        max_answers: float = math.inf,
        failure_delay_s: float = 0,
        copies_answers: bool = True,  # False for large ones, whose copying would add to latency
    ) -> None:
        self._copies_answers = copies_answers
        self._listener, self._max_answers = listener, max_answers
        self._failure_delay_s = failure_delay_s
        # Every n-th answer is kept, from a random offset that the SUT cannot predict.
        self._keep_every, self._keep_offset = 1, secrets.randbits(30)
        self._unreported_failures: deque[tuple[float, int, int]] = deque()  # due, position, id
        self.pending: dict[int, int] = {}  # LoadGen's id by position
        self.samples: list[int] = []  # the sample index by position
        self.arrivals: list[tuple[float, int]] = []  # the time, and how many requests arrived
        self.batches: list[Batch] = []
        self.stages: list[StageTime] = []
        self.first_token_at: dict[int, float] = {}
        self.tokens: dict[int, int] = {}
        self.streamed_tokens: dict[int, int] = {}
        self.prompt_tokens: list[int] = []
        self.cached_tokens = 0
        self.answers: dict[int, Any] = {}
        self.failed: list[int] = []
        self.reasons: Counter[str] = Counter()
        self.ended = 0
        self.last_ended_at = self.last_token_at = 0.0

    def issue(self, ids: Sequence[int], samples: Sequence[int]) -> range:
        """Record the arrival of requests, and return their positions."""
        self.arrivals.append((perf_counter(), len(ids)))
        positions = range(len(self.samples), len(self.samples) + len(ids))
        self.samples += samples
        self.pending.update(zip(positions, ids, strict=True))
        return positions

    def first_token(self, position: int) -> None:
        if (id_ := self.pending.get(position)) is not None:
            self.first_token_at[position] = perf_counter()
            self._listener.first_tokens([id_])

    def finish(
        self,
        positions: Sequence[int],
        answers: Sequence[Any],
        started: float,
        load: int,
        tokens: Sequence[Tokens] = (),
    ) -> None:
        """Record a batch that succeeded. `tokens` is empty for a SUT that generates none."""
        done, pop, stride = perf_counter(), self.pending.pop, self._keep_every
        offset = self._keep_offset % stride
        kept = {
            position: jsonable(answer) if self._copies_answers else answer
            for position, answer in zip(positions, answers, strict=True)
            if position % stride == offset
        }
        ids = [pop(position, ALREADY_ENDED) for position in positions]
        if ALREADY_ENDED in ids:
            for position, id_ in zip(positions, ids, strict=True):
                self._record_failure(position, id_, "another request of its batch timed out")
            return
        self.answers |= kept
        for position, count in zip(positions, tokens, strict=False):
            self.streamed_tokens[position], self.tokens[position] = count.streamed, count.generated
        self.batches.append(Batch(positions, started, done, load))
        self.last_ended_at = done
        self.ended += len(ids)
        logged = list(kept.values()) if self._copies_answers else [None] * len(kept)
        self._listener.complete(ids, tokens, logged)
        if len(self.answers) > self._max_answers:
            self._thin_out_answers(3 * stride)  # an odd stride reaches every slot of a batch

    def _thin_out_answers(self, stride: int) -> None:
        self._keep_every = stride
        for position in list(self.answers):
            if position % stride != self._keep_offset % stride:
                self.answers.pop(position, None)

    def fail(self, positions: Sequence[int], reason: str) -> None:
        for position in positions:
            self._record_failure(position, self.pending.pop(position, ALREADY_ENDED), reason)

    def _record_failure(self, position: int, id_: int, reason: str) -> None:
        if id_ == ALREADY_ENDED:
            return
        self.last_ended_at = now = perf_counter()
        self.failed.append(position)
        is_listed = reason in self.reasons or len(self.reasons) < MAX_REASONS
        self.reasons[reason if is_listed else "other reasons"] += 1
        self._unreported_failures.append((now + self._failure_delay_s, position, id_))
        self.ended += 1

    def outputs(self) -> Iterator[tuple[int, Any, int]]:
        """The sample, the value and the tokens of each answer that was kept."""
        for position, value in sorted(self.answers.items()):
            yield self.samples[position], value, self.tokens.get(position, 0)

    def report_failures(self) -> None:
        """LoadGen cannot count a failure, so complete each failed request after its SLO bound."""
        while self._unreported_failures and self._unreported_failures[0][0] <= perf_counter():
            _, position, id_ = self._unreported_failures.popleft()
            if position not in self.first_token_at:
                self._listener.first_tokens([id_])
            self._listener.complete([id_], [Tokens(2, 2)], [None])


def jsonable(answer: Any) -> Any:
    """Copy an answer into JSON's types. Arrays and tensors become lists."""
    return to_jsonable_python(answer, bytes_mode="base64", fallback=lambda array: array.tolist())


class Timings:
    """A request log as arrays by position, with NaN for an event that never happened."""

    def __init__(self, log: RequestLog, window: range | None = None) -> None:
        """`window` has the positions to keep, if not all."""
        # Work on copies, because the threads of an aborted test may still be writing.
        batches, arrivals = list(log.batches), list(log.arrivals)
        self._log = log
        issued = np.repeat([when for when, _ in arrivals], [count for _, count in arrivals])
        self._window = slice(window.start, window.stop) if window else slice(len(issued))
        started, done, load = served = np.full((3, len(issued)), np.nan)
        sizes = [len(batch.positions) for batch in batches]
        positions = np.fromiter(chain.from_iterable(b.positions for b in batches), int, sum(sizes))
        started[positions] = np.repeat([batch.started for batch in batches], sizes)
        done[positions] = np.repeat([batch.done for batch in batches], sizes)
        load[positions] = np.repeat([batch.load for batch in batches], sizes)
        self.issued = issued[self._window]
        self.started, self.done, self.load = served[:, self._window]
        self.count = len(self.issued)
        self.first_token = self._by_position(log.first_token_at.copy())
        self.tokens = self._by_position(log.tokens.copy())
        self.streamed = self._by_position(log.streamed_tokens.copy())
        self.succeeded = ~np.isnan(self.done)
        self.is_buffered = (self.streamed == 1) & (self.tokens > 1)

    def _by_position(self, values: Mapping[int, float]) -> Times:
        array = np.full(len(self._log.samples), np.nan)
        array[list(values)] = list(values.values())
        return array[self._window]

    def times(self, due: Times) -> dict[Bound, Times]:
        """Each request's times since it was due, or NaN if it failed."""
        steps = np.where(self.streamed > 1, self.streamed - 1, np.nan)
        # If all tokens arrive at once, the time of the whole request gives an upper bound on TPOT.
        buffered_tpot = (self.done - self.started) / (np.fmax(self.tokens, 2) - 1)
        return {
            "latency": self.done - due,
            "ttft": np.where(self.succeeded, self.first_token - due, np.nan),
            "tpot": np.where(
                self.is_buffered, buffered_tpot, (self.done - self.first_token) / steps
            ),
        }

    def stages(self) -> dict[str, Times]:
        """The total time in each stage, of each successful request that went through it."""
        totals: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for positions, name, seconds in list(self._log.stages):
            for position in positions:
                totals[name][position] += seconds
        arrays = {name: self._by_position(total)[self.succeeded] for name, total in totals.items()}
        return {name: values[~np.isnan(values)] for name, values in arrays.items()}

    def measure(self, limit: Limit, schedule: Times | None, is_client: bool) -> Measurement:
        """With a `schedule`, latency counts from the scheduled arrival and not from the sending."""
        # No request is issued early, so the most punctual request shows when the schedule began.
        due = self.issued if schedule is None else schedule + np.min(self.issued - schedule)
        succeeded, failed = self.succeeded, int(np.sum(~self.succeeded))
        times = {name: values[~np.isnan(values)] for name, values in self.times(due).items()}
        tokens = self.tokens[~np.isnan(self.tokens)]
        prompts = self._log.prompt_tokens
        measurement = Measurement(
            requests=self.count,
            failed=failed,
            failures=dict(self._log.reasons.most_common()),
            seconds=max(self._log.last_ended_at - due[0], 1e-9),
            times={
                name: latency_stats(values, limit) for name, values in times.items() if len(values)
            },
            stages={name: latency_stats(s, limit) for name, s in self.stages().items() if len(s)},
            over={name: failed + int(np.sum(times[name] > s)) for name, s in limit.seconds.items()},
            output_tokens=tokens.mean() if len(tokens) else None,
            streamed_tokens=np.nanmean(self.streamed) if len(tokens) else None,
            prompt_tokens=np.mean(prompts) if prompts else None,
            cached_tokens=self._log.cached_tokens / len(prompts) if prompts else None,
            one_token_answers=int(np.sum(tokens == 1)),
            buffered_answers=int(np.sum(self.is_buffered)),
        )
        if schedule is None or self.count < 2:
            return measurement
        sent = np.fmax(self.started, self.issued) if is_client else self.issued
        return measurement.replace(
            offered_qps=float((self.count - 1) / max(schedule[-1], 1e-9)),
            growth=_latency_growth(due[succeeded], times["latency"]),
            client_lag_s=percentile(sent - due, limit.fraction),
        )

    def service_times(self) -> list[ServiceTime]:
        """Return the service times of an evenly spaced sample of the successful requests."""
        total = self.done - self.started
        first = np.where(np.isnan(self.first_token), total, self.first_token - self.started)
        positions = np.flatnonzero(self.succeeded)
        tokens = np.fmax(self.streamed, 0)
        return [
            ServiceTime(int(self.load[at]), float(first[at]), float(total[at]), int(tokens[at]))
            for at in positions[:: len(positions) // MAX_SERVICE_TIMES + 1]
        ]


def percentile(values: Times, fraction: float) -> float:
    """Pick a percentile at the same rank as LoadGen does, without interpolation."""
    rank = min(int(len(values) * fraction), len(values) - 1)
    return float(np.partition(values, rank)[rank])


def latency_stats(values: Times, limit: Limit) -> LatencyStats:
    median, tail = percentile(values, 0.5), percentile(values, limit.fraction)
    return LatencyStats(mean=values.mean(), median=median, tail=tail, max=values.max())


def _latency_growth(arrivals: Times, latencies: Times) -> float:
    """Split the test into thirds, and return the smaller slope between their median latencies."""
    if len(arrivals) < MIN_REQUESTS_FOR_GROWTH:
        return 0
    times = [np.median(third) for third in np.array_split(arrivals, 3)]
    medians = [np.median(third) for third in np.array_split(latencies, 3)]
    return float(np.min(np.diff(medians) / np.maximum(np.diff(times), 1e-9)))
