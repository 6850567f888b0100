"""Playing conversations as sessions: a fixed number of users, each of whom waits for every answer.

LoadGen sees a session as one sample. The request log sees each turn as a request, which is issued
only after its delay. So no turn's TTFT, TPOT or latency includes a wait for a tool.
"""

import asyncio
import math
import secrets
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from trainbench.inference.loadgen.protocol import LoadTest, Measurement, SessionStats
from trainbench.inference.loadgen.request_log import Listener, Timings, Tokens, latency_stats
from trainbench.inference.loadgen.sut import SUT
from trainbench.inference.samples import Sample


class Session(NamedTuple):
    id: int  # LoadGen's
    sample: int
    repeat: int  # how often the sample was played before
    positions: list[int]  # of its turns in the request log


def warm_up_turn(sample: Sample) -> Sample:
    """The first turn of a conversation, with a salt that no session has."""
    _, turn = next(sample.input.requests(secrets.token_hex(), sample.output_tokens))
    assert isinstance(turn, Sample)
    return turn


class SessionPlayer(Listener):
    """`load` prepares a sample as the SUT's input of this index."""

    def __init__(
        self,
        test: LoadTest,
        sut: SUT,
        loadgen: Listener,
        load: Callable[[int, Sample], None],
        is_client: bool,
    ) -> None:
        self._test, self._sut, self._loadgen, self._load = test, sut, loadgen, load
        self._is_client = is_client
        # A server's cache outlives the test. A model in this process gets the same prompts always.
        self._test_salt = secrets.token_hex() if is_client else ""
        self._sessions: list[Session] = []
        self._loop = asyncio.new_event_loop()
        self._answered: dict[int, asyncio.Future[None]] = {}  # by position
        self._began, self._delays_s = 0.0, 0.0
        self._measured_turns: float = math.inf

    def issue(self, ids: Sequence[int], indices: Sequence[int]) -> None:
        """Take LoadGen's one query, which has all sessions of the test."""
        repeats: Counter[int] = Counter()
        for id_, index in zip(ids, indices, strict=True):
            self._sessions.append(Session(id_, index, repeats[index], []))
            repeats[index] += 1
        play = self._loop.run_until_complete
        threading.Thread(target=play, args=[self._play_all()], daemon=True).start()

    def complete(
        self, ids: Sequence[int], tokens: Sequence[Tokens], answers: Sequence[Any]
    ) -> None:
        for position in ids:
            self._loop.call_soon_threadsafe(self._answered.pop(position).set_result, None)

    async def _play_all(self) -> None:
        self._began, waiting = perf_counter(), deque(self._sessions)
        users = min(self._test.system.concurrency, len(waiting))
        await asyncio.gather(*(self._be_a_user(waiting) for _ in range(users)))

    async def _be_a_user(self, waiting: deque[Session]) -> None:
        index = len(self._sut.samples)  # a user has one request at a time, so one input will do
        self._sut.samples.append(Sample())
        while waiting:
            await self._play(session := waiting.popleft(), index)
            tokens = sum(self._sut.log.tokens.get(position, 0) for position in session.positions)
            self._loadgen.complete([session.id], [Tokens(tokens, tokens)], [None])
        # From here on the load falls, so MLPerf leaves out the turns that are issued later.
        self._measured_turns = min(self._measured_turns, len(self._sut.log.samples))

    async def _play(self, session: Session, index: int) -> None:
        log, sample = self._sut.log, self._sut.samples[session.sample]
        repeat = f"{self._test_salt}{session.repeat + 1}"
        for delay_s, turn in sample.input.requests(repeat, sample.output_tokens):
            due = perf_counter() + delay_s
            self._load(index, turn)
            await asyncio.sleep(due - perf_counter())
            self._delays_s += delay_s if session.positions else 0
            session.positions.append(position := len(log.samples))
            self._answered[position] = answered = self._loop.create_future()
            self._sut.submit(log.issue([position], [index]))
            await answered
            if position not in log.tokens:  # it failed, and the next turn would depend on it
                return

    def measured(self, whole: Measurement) -> Measurement:
        """Narrow the measurement to the turns under the full load, and add the sessions."""
        if whole.failed or whole.given_up:
            return whole
        log, limit = self._sut.log, self._test.limit
        every, loaded = Timings(log), Timings(log, range(int(self._measured_turns)))
        ends = [(session.positions[0], session.positions[-1]) for session in self._sessions]
        latencies = np.array([every.done[last] - every.issued[first] for first, last in ends])
        stats = SessionStats(
            count=len(ends),
            turns=every.count,
            latency=latency_stats(latencies, limit),
            delay_s=self._delays_s / len(ends),
            tokens_per_s_per_user=loaded.tokens.sum() / (loaded.done - loaded.issued).sum(),
        )
        return loaded.measure(limit, None, self._is_client).replace(
            seconds=loaded.done.max() - self._began,
            joules=whole.joules,
            client_cpu=whole.client_cpu,
            sessions=stats,
        )

    def outputs(self) -> Iterator[tuple[int, Any, int]]:
        """Like RequestLog's. A sample's value has a list of turns for each time it was played."""
        log, plays = self._sut.log, defaultdict[int, list[Any]](list)
        for session in self._sessions:
            answered = (position for position in session.positions if position in log.tokens)
            turns = [{"text": log.answers[at], "tokens": log.tokens[at]} for at in answered]
            plays[session.sample].append(turns)
        yield from ((index, plays[index], 0) for index in sorted(plays))  # turns count the tokens
