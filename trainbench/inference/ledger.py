"""The record of a test's requests. It sees to it that each one ends, and ends once.

A request is known by its position in the order of arrival. Threads share the ledger without a
lock: whoever pops a position from `open` owns its ending.
"""

import math
import secrets
from collections import Counter, deque
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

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


class Ledger:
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
