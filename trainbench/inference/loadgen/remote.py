"""Serving a system from another node than LoadGen's, as MLPerf's network division asks.

One test is two processes. The SUT's process prepares each sample, untimed, and hands the bytes to
LoadGen's. A timed request carries those bytes over the network, and the answer comes back over it.
"""

import itertools
import math
import os
import pickle
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection
from multiprocessing.connection import Listener as Port
from queue import SimpleQueue
from time import perf_counter
from typing import Any

from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.inference.loadgen.protocol import LoadTest, Style
from trainbench.inference.loadgen.request_log import Listener, RequestLog, Tokens
from trainbench.inference.loadgen.sut import SUT, failure_reason, own_samples, style_of, sut_for
from trainbench.inference.samples import Sample
from trainbench.inference.stages import StageTime

CONNECT_TIMEOUT_S = 60
REPORT_S = 0.5  # how often the SUT says that it is still generating tokens
BATCHES_IN_FLIGHT = 4  # for each worker, so that the network never leaves one idle
# With these, a model library would take the process for a rank of a distributed job.
RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")

Address = tuple[str, int]


def take_role() -> tuple[bool, Address]:
    """Whether this process is the SUT's, and where that one listens."""
    rank, *_ = [os.environ.pop(name) for name in RANK_VARIABLES]
    return rank == "0", (os.environ.pop("MASTER_ADDR"), int(os.environ.pop("MASTER_PORT")))


class Channel:
    """Messages between the two processes. Both have proved that they know the test's key."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self._lock = connection, threading.Lock()
        with socket.socket(fileno=os.dup(connection.fileno())) as same_socket:
            same_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, *message: Any) -> None:
        data = pickle.dumps(message)  # Connection.send would put tensors in shared memory
        with self._lock:
            self.connection.send_bytes(data)

    def receive(self) -> Any:
        return pickle.loads(self.connection.recv_bytes())


def accept(address: Address, key: str) -> Channel:
    with Port(address, authkey=key.encode()) as port:
        while True:
            with suppress(AuthenticationError, EOFError, OSError):  # someone other than LoadGen
                return Channel(port.accept())


def connect(address: Address, key: str) -> Channel:
    deadline = time.monotonic() + CONNECT_TIMEOUT_S
    while True:
        try:
            return Channel(Client(address, authkey=key.encode()))
        except OSError as error:
            if time.monotonic() > deadline:
                raise InfrastructureError(
                    f"LoadGen's node cannot reach the system at {address[0]}: {error}. Set "
                    "launcher.interface to one that joins the nodes."
                ) from error
            time.sleep(0.05)


def serve(channel: Channel, system: Any, test: LoadTest) -> None:
    """Answer LoadGen's process until it ends."""
    sut = sut_for(system, test, [])
    sut.log = log = _ForwardingLog(channel, sut)
    needs_own = test.samples is None and not test.dataset
    channel.send(style_of(system), own_samples(system, test.traffic) if needs_own else None)
    stand_in = cache(lambda output_tokens: Sample(output_tokens=output_tokens))
    reported_at = 0.0
    with suppress(EOFError, ConnectionError):
        while True:
            if log.last_token_at > reported_at + REPORT_S:
                reported_at = log.last_token_at
                channel.send("generating")
            if not channel.connection.poll(REPORT_S):
                continue
            match channel.receive():
                case "prepare", sample:
                    try:
                        channel.send("prepared", pickle.dumps(sut.prepare(sample)))
                    except Exception as error:
                        channel.send("prepared", failure_reason(error))
                case "requests", requests:
                    first = len(log.samples)
                    for number, (data, output_tokens) in enumerate(requests, first):
                        sut.inputs[number] = pickle.loads(data)
                        sut.samples.append(stand_in(output_tokens))
                        log.samples.append(number)
                    sut.submit(range(first, len(log.samples)))


class _ForwardingStages(list[StageTime]):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def append(self, stage: StageTime) -> None:
        self._channel.send("stage", *stage)


class _ForwardingLog(RequestLog):
    """Reports each event to LoadGen's process, which takes the times on its own clock."""

    def __init__(self, channel: Channel, sut: SUT) -> None:
        super().__init__(Listener())
        self._channel, self._sut, self.stages = channel, sut, _ForwardingStages(channel)

    def first_token(self, position: int) -> None:
        self._channel.send("first_token", position)

    def finish(
        self,
        positions: Sequence[int],
        answers: Sequence[Any],
        started: float,
        load: int,
        tokens: Sequence[Tokens] = (),
    ) -> None:
        counts = self.prompt_tokens, self.cached_tokens
        self._channel.send(
            "finish", positions, answers, perf_counter() - started, load, tokens, counts
        )
        self.prompt_tokens, self.cached_tokens = [], 0
        self._forget(positions)

    def fail(self, positions: Sequence[int], reason: str) -> None:
        self._channel.send("fail", self._forget(positions), reason)

    def _forget(self, positions: Sequence[int]) -> list[int]:
        """Free the inputs, and return the positions that had not ended before."""
        inputs = self._sut.inputs
        return [at for at in positions if inputs.pop(at, self) is not self]


class RemoteSUT(SUT):
    """Stands for the system in LoadGen's process."""

    def __init__(self, channel: Channel, test: LoadTest) -> None:
        super().__init__(self, test.system, [])
        try:
            hello = channel.receive()
        except (EOFError, ConnectionError) as error:
            raise InfrastructureError("The system's process ended at its start.") from error
        self.style: Style = hello[0]
        self.own_samples: list[Sample] | None = hello[1]
        self._channel, self._numbers = channel, itertools.count()
        self._sent: dict[int, tuple[RequestLog, int]] = {}  # the log and position by number
        self._waiting: SimpleQueue[tuple[RequestLog, range]] = SimpleQueue()
        self._prepared: SimpleQueue[bytes | str] = SimpleQueue()
        # Offline issues everything at once, which must not pile up in the SUT's memory.
        busy = BATCHES_IN_FLIGHT * test.system.max_batch * test.system.workers
        window = 2**31 if test.sets_its_own_load else max(test.system.concurrency, busy)
        self._window = threading.Semaphore(window)
        for work in (self._send, self._listen):
            threading.Thread(target=work, daemon=True).start()

    def prepare(self, sample: Sample) -> bytes:
        self.preparing_since = perf_counter()
        self._channel.send(
            "prepare", self.prompt_scale.fitted(sample) if self.prompt_scale else sample
        )
        if isinstance(prepared := self._prepared.get(), str):
            raise BadInput(prepared)
        self.preparing_since = math.inf
        return prepared

    def submit(self, positions: range) -> None:
        self._waiting.put((self.log, positions))

    def _send(self) -> None:
        with suppress(ConnectionError):  # the agent reports how the SUT's process ended
            while True:
                log, positions = self._waiting.get()
                # A batch arrives whole, as it does within one process.
                for start in range(0, len(positions), self.settings.max_batch):
                    requests = []
                    for position in positions[start : start + self.settings.max_batch]:
                        self._window.acquire()
                        self._sent[next(self._numbers)] = log, position
                        index = log.samples[position]
                        requests.append((self.inputs[index], self.samples[index].output_tokens))
                    self._channel.send("requests", requests)

    def _listen(self) -> None:
        with suppress(EOFError, ConnectionError):
            while True:
                match self._channel.receive():
                    case "prepared", prepared:
                        self._prepared.put(prepared)
                    case ("generating",):
                        self.log.last_token_at = perf_counter()
                    case "first_token", number:
                        log, position = self._sent[number]
                        log.first_token(position)
                    case "stage", numbers, name, seconds:
                        for log, position in filter(None, map(self._sent.get, numbers)):
                            log.stages.append(StageTime([position], name, seconds))
                    case "finish", numbers, answers, seconds, load, tokens, (prompts, cached):
                        log, positions = self._ended(numbers)
                        log.prompt_tokens += prompts
                        log.cached_tokens += cached
                        log.finish(positions, answers, perf_counter() - seconds, load, tokens)
                    case "fail", numbers, reason if numbers:
                        log, positions = self._ended(numbers)
                        log.fail(positions, reason)

    def _ended(self, numbers: Sequence[int]) -> tuple[RequestLog, list[int]]:
        self._window.release(len(numbers))
        ended = [self._sent.pop(number) for number in numbers]
        return ended[0][0], [position for _, position in ended]
