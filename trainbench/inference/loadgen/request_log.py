"""The record of a test's requests. It sees to it that each one ends, and ends once.

A request is known by its position in the order of arrival. Threads share the ledger without a
lock: whoever pops a position from `open` owns its ending.
"""

import math
import secrets
from collections import Counter, deque
from collections.abc import Sequence
from itertools import chain
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_jsonable_python

from trainbench.config.inference import Bound, Limit
from trainbench.inference.loadgen.protocol import Measurement, ServiceTime, Spread

MAX_REASONS = 20


class Tokens(NamedTuple):
    generated: int
    streamed: int  # the first, and those that were generated after it arrived


class Sink:
    """Who is told of the answers. This one is nobody; the other is LoadGen."""

    def first_tokens(self, ids: Sequence[int]) -> None:
        pass

    def complete(
        self, ids: Sequence[int], tokens: Sequence[Tokens], answers: Sequence[Any]
    ) -> None:
        pass


class Served(NamedTuple):
    positions: Sequence[int]
    started: float
    done: float
    load: int


class RequestLog:
    def __init__(self, sink: Sink, most_kept: float = math.inf, hold_s: float = 0) -> None:
        self._sink, self._most_kept, self._hold_s = sink, most_kept, hold_s
        self._keep_every, self._keep_at = 1, secrets.randbits(30)
        self._held: deque[tuple[float, int, int]] = deque()
        self.open: dict[int, int] = {}  # position: LoadGen's id
        self.samples: list[int] = []
        self.arrivals: list[tuple[float, int]] = []  # when, how many
        self.served: list[Served] = []
        self.first_token: dict[int, float] = {}
        self.tokens: dict[int, int] = {}
        self.streamed_tokens: dict[int, int] = {}
        self.prompt_tokens: list[int] = []
        self.cached_tokens = 0
        self.answers: dict[int, Any] = {}  # of some positions that the system cannot know
        self.failed: list[int] = []
        self.reasons: Counter[str] = Counter()
        self.ended = 0
        self.last_ending = 0.0

    def issue(self, ids: Sequence[int], samples: Sequence[int]) -> range:
        self.arrivals.append((perf_counter(), len(ids)))
        positions = range(len(self.samples), len(self.samples) + len(ids))
        self.samples += samples
        self.open.update(zip(positions, ids, strict=True))
        return positions

    def begin(self, position: int) -> None:
        """The first token has come."""
        if (id_ := self.open.get(position)) is not None:
            self.first_token[position] = perf_counter()
            self._sink.first_tokens([id_])

    def finish(
        self,
        positions: Sequence[int],
        answers: Sequence[Any],
        started: float,
        load: int,
        tokens: Sequence[Tokens] = (),
    ) -> None:
        done, pop, every = perf_counter(), self.open.pop, self._keep_every
        at = self._keep_at % every
        kept = {p: plain(a) for p, a in zip(positions, answers, strict=True) if p % every == at}
        ids = [pop(position, -1) for position in positions]
        if -1 in ids:  # too late: it was taken for dead
            for position, id_ in zip(positions, ids, strict=True):
                self._condemn(position, id_, "another request of its batch timed out")
            return
        self.answers |= kept
        for position, count in zip(positions, tokens, strict=False):  # none for whole answers
            self.streamed_tokens[position], self.tokens[position] = count.streamed, count.generated
        self.served.append(Served(positions, started, done, load))
        self.last_ending = done
        self.ended += len(ids)
        self._sink.complete(ids, tokens, list(kept.values()))
        if len(self.answers) > self._most_kept:
            self._keep_every = every = 3 * every  # odd, so that it meets every place in a batch
            for position in list(self.answers):
                if position % every != self._keep_at % every:
                    self.answers.pop(position, None)

    def fail(self, positions: Sequence[int], reason: str) -> None:
        for position in positions:
            self._condemn(position, self.open.pop(position, -1), reason)

    def _condemn(self, position: int, id_: int, reason: str) -> None:
        if id_ != -1:
            self.last_ending = perf_counter()
            self.failed.append(position)
            is_listed = reason in self.reasons or len(self.reasons) < MAX_REASONS
            self.reasons[reason if is_listed else "other reasons"] += 1
            self._held.append((self.last_ending + self._hold_s, position, id_))
            self.ended += 1

    def release_failed(self) -> None:
        """LoadGen knows no failure, so it hears of one only when the bound has passed."""
        while self._held and self._held[0][0] <= perf_counter():
            _, position, id_ = self._held.popleft()
            if position not in self.first_token:
                self._sink.first_tokens([id_])
            self._sink.complete([id_], [Tokens(2, 2)], [None])


def plain(answer: Any) -> Any:
    """A copy in JSON's types. Arrays and tensors become lists."""
    return to_jsonable_python(answer, bytes_mode="base64", fallback=lambda array: array.tolist())


Times = NDArray[np.float64]
MAX_SERVICES = 2000
FEWEST_FOR_GROWTH = 30


def tail(values: Times, fraction: float) -> float:
    """The percentile as LoadGen takes it: a value that occurred, and rather the higher."""
    rank = min(int(len(values) * fraction), len(values) - 1)
    return float(np.partition(values, rank)[rank])


def growth(arrivals: Times, latencies: Times) -> float:
    """How fast a backlog builds: the lesser slope between the medians of three thirds."""
    if len(arrivals) < FEWEST_FOR_GROWTH:
        return 0
    when, taken = (
        [np.median(part) for part in np.array_split(v, 3)] for v in (arrivals, latencies)
    )
    return float(np.min(np.diff(taken) / np.maximum(np.diff(when), 1e-9)))


class Timings:
    """An array for each moment in the life of a request, with NaN where it never came."""

    def __init__(self, ledger: RequestLog) -> None:
        # Copies, because a test that was given up may still be running.
        served, arrivals = list(ledger.served), list(ledger.arrivals)
        self._ledger = ledger
        self.issued = np.repeat([when for when, _ in arrivals], [count for _, count in arrivals])
        self.count = len(self.issued)
        self.started, self.done, self.load = np.full((3, self.count), np.nan)
        sizes = [len(entry.positions) for entry in served]
        positions = np.fromiter(chain.from_iterable(e.positions for e in served), int, sum(sizes))
        self.started[positions] = np.repeat([entry.started for entry in served], sizes)
        self.done[positions] = np.repeat([entry.done for entry in served], sizes)
        self.load[positions] = np.repeat([entry.load for entry in served], sizes)
        self.first = self._spread_out(dict(ledger.first_token))
        self.tokens = self._spread_out(dict(ledger.tokens))
        self.streamed = self._spread_out(dict(ledger.streamed_tokens))
        self.good = ~np.isnan(self.done)

    def _spread_out(self, values: dict[int, float] | dict[int, int]) -> Times:
        array = np.full(len(self._ledger.samples), np.nan)
        array[list(values)] = list(values.values())
        return array[: self.count]

    def measure(self, limit: Limit, schedule: Times | None, is_client: bool) -> Measurement:
        """Latency runs from the `schedule`, if there is one, and not from the actual sending."""
        # No request is issued early, so the most punctual one shows when the schedule began.
        due = self.issued if schedule is None else schedule + np.min(self.issued - schedule)
        good, failed = self.good, int(np.sum(~self.good))
        tpot = (self.done - self.first) / np.where(self.streamed > 1, self.streamed - 1, np.nan)
        # An answer that arrives all at once hides when its decoding began. It can have taken no
        # longer than the whole request.
        is_buffered = (self.streamed == 1) & (self.tokens > 1)
        times: dict[Bound, Times] = {
            "latency": self.done - due,
            "ttft": self.first - due,
            "tpot": np.where(
                is_buffered, (self.done - self.started) / (np.fmax(self.tokens, 2) - 1), tpot
            ),
        }
        times = {name: values[good & ~np.isnan(values)] for name, values in times.items()}
        handed_over = np.fmax(self.started, self.issued) if is_client else self.issued
        tokens = self.tokens[~np.isnan(self.tokens)]
        prompts = self._ledger.prompt_tokens
        measurement = Measurement(
            requests=self.count,
            failed=failed,
            failures=dict(self._ledger.reasons.most_common()),
            seconds=max(self._ledger.last_ending - due[0], 1e-9),
            times={
                name: Spread(
                    mean=values.mean(),
                    median=tail(values, 0.5),
                    tail=tail(values, limit.fraction),
                    max=values.max(),
                )
                for name, values in times.items()
                if len(values)
            },
            over={name: failed + int(np.sum(times[name] > s)) for name, s in limit.seconds.items()},
            output_tokens=tokens.mean() if len(tokens) else None,
            streamed_tokens=np.nanmean(self.streamed) if len(tokens) else None,
            prompt_tokens=np.mean(prompts) if prompts else None,
            cached_tokens=self._ledger.cached_tokens / len(prompts) if prompts else None,
            one_token_answers=int(np.sum(tokens == 1)),
            buffered_answers=int(np.sum(is_buffered)),
        )
        if schedule is None or self.count < 2:
            return measurement
        return measurement.replace(
            offered_qps=float((self.count - 1) / max(schedule[-1], 1e-9)),
            growth=growth(due[good], times["latency"]),
            client_lag_s=tail(handed_over - due, limit.fraction),
        )

    def services(self) -> list[ServiceTime]:
        """An even sample of the requests that succeeded, without their time in our queue."""
        total = self.done - self.started
        first = np.where(np.isnan(self.first), total, self.first - self.started)
        good = np.flatnonzero(self.good)
        tokens = np.fmax(self.streamed, 0)
        return [
            ServiceTime(int(self.load[at]), float(first[at]), float(total[at]), int(tokens[at]))
            for at in good[:: len(good) // MAX_SERVICES + 1]
        ]
