"""Sending requests to the system under test (SUT): in batches on threads, or as async streams."""

import asyncio
import math
import re
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import fields, is_dataclass
from io import IOBase
from pathlib import Path
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any, get_args

import numpy as np
from pydantic import BaseModel

from trainbench.config.inference import System, Traffic
from trainbench.core.errors import BadInput, TrainbenchError
from trainbench.core.redaction import redact
from trainbench.inference.loadgen.protocol import LoadTest, Style
from trainbench.inference.loadgen.request_log import RequestLog, Tokens, jsonable
from trainbench.inference.samples import PromptScale, Sample, Usage
from trainbench.inference.stages import SERVING

MAX_REASON_LENGTH = 300
RENEWAL_SHARE = 0.01  # of the timeout. Renewing it for every token would slow the client
MAX_CHUNKS_PER_TOKEN = 4
MAX_SYNCHRONIZED_PARTS = 16  # of one answer, because the search runs on the clock
PLAIN_TYPES = frozenset({str, bytes, int, float, bool, type(None), np.ndarray})


def style_of(system: object) -> Style:
    found: list[Style] = [name for name in get_args(Style) if callable(getattr(system, name, None))]
    if len(found) != 1:
        raise BadInput(
            f"{type(system).__name__} needs exactly one of the methods predict, generate and "
            "stream. docs/reference/python.md describes them."
        )
    return found[0]


def own_samples(system: Any, traffic: Traffic) -> list[Sample] | None:
    if not hasattr(system, "samples"):
        return None
    own = system.samples(traffic.samples)
    return [sample if isinstance(sample, Sample) else Sample(sample) for sample in own]


def sut_for(system: Any, test: LoadTest, samples: list[Sample]) -> "SUT":
    if style_of(system) != "stream":
        return BatchingSUT(system, test.system, samples)
    concurrency = None if test.sets_its_own_load else test.system.concurrency
    return StreamingSUT(system, test.system, samples, concurrency)


def failure_reason(error: BaseException) -> str:
    """Describe an error in one short line, without secrets."""
    text = str(error)
    if not isinstance(error, TrainbenchError):
        frame = traceback.extract_tb(error.__traceback__)[-1]
        text = f"{type(error).__name__} in {Path(frame.filename).name}, line {frame.lineno}: {text}"
    return " ".join(redact(text).split())[:MAX_REASON_LENGTH].rstrip(".")


def timeout_reason(settings: System) -> str:
    return f"no answer within {settings.timeout_s:g} s (system.timeout_s)"


class SUT:
    """The user's system object, together with its samples (LoadGen's QSL)."""

    log: RequestLog  # the harness sets one for the warm-up and another for the test
    accepts_short_answers = False  # those of no token or one, which have no TPOT

    def __init__(self, system: Any, settings: System, samples: list[Sample]) -> None:
        self.system, self.settings, self.samples = system, settings, samples
        self.inputs: dict[int, Any] = {}  # the prepared samples by index
        self.preparing_since = math.inf  # lets the watchdog notice a prepare() that hangs
        self.first_error: BaseException | None = None
        self.prompt_scale: PromptScale | None = None  # known after a server's warm-up

    def load(self, indices: Sequence[int]) -> None:
        """Prepare the inputs of these samples. As in MLPerf, this is not timed."""
        self.inputs = {}  # frees the earlier ones first
        self.inputs = {index: self.prepare(self.samples[index]) for index in indices}

    def prepare(self, sample: Sample) -> Any:
        self.preparing_since = perf_counter()
        if self.prompt_scale:
            sample = self.prompt_scale.fitted(sample)
        prepared = self.system.prepare(sample) if hasattr(self.system, "prepare") else sample.input
        self.preparing_since = math.inf
        return prepared

    def submit(self, positions: range) -> None:
        """Queue the requests at these positions of the log, without waiting for them."""
        raise NotImplementedError

    def client_cpu_seconds(self) -> float | None:
        """The CPU time of the client, or None if the system computes in this process."""
        return None

    def sample_at(self, position: int) -> Sample:
        return self.samples[self.log.samples[position]]

    def _fail(self, positions: Sequence[int], error: BaseException) -> None:
        self.first_error = self.first_error or error
        self.log.fail(positions, failure_reason(error))

    def _finish_text(
        self, position: int, pieces: list[Any], tokens: Tokens, started: float, load: int
    ) -> None:
        asked = self.sample_at(position).output_tokens or 2
        if not self.accepts_short_answers and (not pieces or tokens.generated < min(asked, 2)):
            reason = f"the answer has {'one token' if pieces else 'no tokens'}, so it has no TPOT"
            self.log.fail([position], reason)
        else:
            answer = getattr(self.system, "decode", "".join)(pieces)
            self.log.finish([position], _computed([answer]), started, load, [tokens])


class BatchingSUT(SUT):
    """Dynamic batching: a free worker waits up to max_wait_ms for up to max_batch requests."""

    def __init__(self, system: Any, settings: System, samples: list[Sample]) -> None:
        super().__init__(system, settings, samples)
        self._serve = self._predict if style_of(system) == "predict" else self._generate
        self._arrived: SimpleQueue[range] = SimpleQueue()
        self._waiting: deque[int] = deque()
        self._lock = threading.Lock()
        for _ in range(settings.workers):
            threading.Thread(target=self._work, daemon=True).start()

    def submit(self, positions: range) -> None:
        self._arrived.put(positions)

    def _next_batch(self) -> list[int]:
        waiting, max_batch = self._waiting, self.settings.max_batch
        with self._lock:
            if not waiting:
                waiting += self._arrived.get()
            deadline = perf_counter() + self.settings.max_wait_ms / 1000
            with suppress(Empty):
                while len(waiting) < max_batch:
                    waiting += self._arrived.get(timeout=max(deadline - perf_counter(), 0))
            return [waiting.popleft() for _ in range(min(len(waiting), max_batch))]

    def _work(self) -> None:
        while True:
            positions = self._next_batch()
            SERVING.set((self.log.stages, positions))
            try:
                inputs, samples = self.inputs, self.log.samples
                self._serve(positions, [inputs[samples[position]] for position in positions])
            except BaseException as error:
                self._fail(positions, error)

    def _predict(self, positions: list[int], inputs: list[Any]) -> None:
        started = perf_counter()
        answers = self.system.predict(inputs)
        # Copying a tensor from a GPU also waits until it has been computed.
        answers = answers.tolist() if hasattr(answers, "tolist") else _computed(list(answers))
        if len(answers) != len(inputs):
            raise BadInput(f"predict gave {len(answers)} answers to {len(inputs)} inputs")
        _synchronize(answers)
        self.log.finish(positions, answers, started, len(positions))

    def _generate(self, positions: list[int], inputs: list[Any]) -> None:
        started, size = perf_counter(), len(positions)
        asked = [self.sample_at(position).output_tokens for position in positions]
        running: dict[int, list[Any]] = {row: [] for row in range(size)}
        step_times: list[float] = []

        def finish(row: int) -> None:
            pieces = running.pop(row)
            tokens = Tokens(len(pieces), len(pieces), step_times[: len(pieces)])
            self._finish_text(positions[row], pieces, tokens, started, size)

        for step in self.system.generate(inputs):
            if len(step) != size:
                raise BadInput(f"generate gave {len(step)} tokens in a step of {size} inputs")
            _synchronize(step)
            self.log.last_token_at = perf_counter()
            step_times.append(self.log.last_token_at)
            for row, pieces in list(running.items()):
                if step[row] is not None:
                    if not pieces:
                        self.log.first_token(positions[row])
                    pieces.append(step[row])
                if step[row] is None or len(pieces) == asked[row]:
                    finish(row)
            if not running:
                break
        for row in list(running):
            finish(row)


def _computed(answers: list[Any]) -> list[Any]:
    """An iterator does its work only when it is read, so read it before the clock stops."""
    return jsonable(answers) if _has_iterator(answers) else answers


def _has_iterator(value: Any) -> bool:
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, list | tuple):
        if isinstance(value, BaseModel):
            value = vars(value).values()
        elif is_dataclass(value):
            value = [getattr(value, field.name) for field in fields(value)]
        else:
            return isinstance(value, Iterator) and not isinstance(value, IOBase)
    # This runs on the clock, and the first test is much quicker than a call for each item.
    return not PLAIN_TYPES.issuperset(map(type, value)) and any(map(_has_iterator, value))


def _synchronize(values: Any) -> None:
    """A GPU returns tensors before it has computed them. Copying the last tensor waits for all."""
    if len(values) and hasattr(last := values[-1], "tolist"):
        last.tolist()
    elif len(values):
        _wait_for_tensors_in(last)


def _wait_for_tensors_in(answer: Any) -> None:
    """Copy one number of each tensor in an answer, such as a dict of boxes and scores."""
    if isinstance(answer, dict):
        answer = tuple(answer.values())
    if isinstance(answer, list | tuple):
        for part in answer[-MAX_SYNCHRONIZED_PARTS:]:
            if type(part) not in PLAIN_TYPES:
                _wait_for_tensors_in(part)
    elif hasattr(answer, "reshape") and hasattr(answer, "tolist"):
        answer.reshape(-1)[-1:].tolist()


class StreamingSUT(SUT):
    """Runs each request as an asyncio task. `concurrency` caps the requests in flight."""

    def __init__(
        self, system: Any, settings: System, samples: list[Sample], concurrency: int | None
    ) -> None:
        super().__init__(system, settings, samples)
        self._concurrency = concurrency or math.inf
        self._waiting: deque[int] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def submit(self, positions: range) -> None:
        self._waiting += positions
        self._loop.call_soon_threadsafe(self._start_waiting)

    def client_cpu_seconds(self) -> float:
        return time.clock_gettime(time.pthread_getcpuclockid(self._thread.ident or 0))

    def _start_waiting(self, ended: asyncio.Task[None] | None = None) -> None:
        if ended:
            self._tasks.discard(ended)
        while self._waiting and len(self._tasks) < self._concurrency:
            task = self._loop.create_task(self._request(self._waiting.popleft()))
            self._tasks.add(task)
            task.add_done_callback(self._start_waiting)

    async def _request(self, position: int) -> None:
        started, log, load = perf_counter(), self.log, len(self._tasks)
        reply, timeout_s, renewed_at = Reply(), self.settings.timeout_s, started
        asked = self.sample_at(position).output_tokens or 0
        SERVING.set((log.stages, (position,)))
        try:
            stream = self.system.stream(self.inputs[log.samples[position]])
            async with asyncio.timeout(timeout_s) as timeout, aclosing(stream):
                async for piece in stream:
                    if reply.add(piece, now := perf_counter()):
                        log.first_token(position)
                    # Each token renews the timeout, until the answer is far longer than asked for.
                    is_due = now > renewed_at + RENEWAL_SHARE * timeout_s
                    if is_due and 0 < len(reply.chunks) <= MAX_CHUNKS_PER_TOKEN * asked:
                        log.last_token_at = renewed_at = now
                        timeout.reschedule(self._loop.time() + timeout_s)
            if reply.usage and reply.usage.prompt_tokens:
                log.prompt_tokens.append(reply.usage.prompt_tokens)
                log.cached_tokens += reply.usage.cached_tokens
            tokens = Tokens(reply.tokens, reply.streamed_tokens, reply.arrivals)
            self._finish_text(position, reply.chunks, tokens, started, load)
        except TimeoutError:
            log.fail([position], timeout_reason(self.settings))
        except (Exception, SystemExit) as error:
            self._fail([position], error)


FASTEST_DECODE_STEP_S = 0.0002  # chunks that arrive faster than this came out of a buffer
MIN_BUFFERED_TOKENS = 4  # fewer tokens may arrive together just because the client was busy
# An allowance for tokens without text, such as the end of the sequence and reasoning tags.
CONTROL_TOKENS, CONTROL_SHARE = 2, 0.05
ONE_WORD = re.compile(r"\s?[A-Za-z]+")
# Tokenizers rarely cut UTF-8 text into smaller pieces than these.
SMALLEST_TOKENS = re.compile(rb"[A-Za-z]{1,4}|[\x80-\xff]{1,2}|[^ ]| (?![A-Za-z])")


class Reply:
    """One streamed answer, and how many of its tokens count for TPOT.

    TPOT is the time after the first chunk, divided by the tokens generated in that time. The
    server's own count can be higher: it includes hidden reasoning, and the tokens that were
    buffered and sent with the first chunk.
    """

    def __init__(self) -> None:
        self.chunks: list[Any] = []
        self.usage: Usage | None = None
        self.arrivals: list[float] = []
        self._tokens_after: dict[int, int] = {}  # the server's token count after n chunks

    def add(self, piece: Any, now: float) -> bool:
        """Add a chunk or a Usage, and return whether it is the first token."""
        if isinstance(piece, Usage):
            self.usage, self._tokens_after[len(self.chunks)] = piece, piece.output_tokens
            return False
        if not self.chunks and _is_empty(piece):  # servers send this before they do any work
            return False
        self.chunks.append(piece)
        self.arrivals.append(now)
        return len(self.chunks) == 1

    @property
    def tokens(self) -> int:
        """The number of generated tokens, hidden or not."""
        if self.usage:
            return self.usage.output_tokens
        return sum(not _is_empty(chunk) for chunk in self.chunks)

    @property
    def streamed_tokens(self) -> int:
        """Count the first token and those generated after it arrived. If unsure, count low."""
        tokens, chunks = self.tokens, self.chunks
        if tokens < MIN_BUFFERED_TOKENS or not chunks:
            return tokens
        burst_chunks = self._first_burst()
        if burst_chunks == len(chunks):
            return 1
        if not self.usage:
            return 1 + sum(not _is_empty(chunk) for chunk in chunks[burst_chunks:])
        if burst_chunks in self._tokens_after:
            return max(1 + tokens - self._tokens_after[burst_chunks], 1)
        visible = max(tokens - self.usage.hidden_tokens, min(len(chunks), tokens))
        min_per_chunk = list(map(_fewest_tokens, chunks))
        if not _could_contain(chunks, visible):
            visible = sum(min_per_chunk)
        burst_tokens = sum(min_per_chunk[:burst_chunks])
        if burst_tokens > 1:
            burst_tokens = round(visible * burst_tokens / sum(min_per_chunk))
        return min(1 + visible - burst_tokens, tokens)

    def _first_burst(self) -> int:
        """Count the first chunk and those that arrived together with it."""
        first = self.arrivals[0]
        return 1 + max(
            index
            for index, arrival in enumerate(self.arrivals)
            if arrival - first <= index * FASTEST_DECODE_STEP_S
        )


def _is_empty(chunk: Any) -> bool:
    return isinstance(chunk, str) and not chunk


def _fewest_tokens(chunk: Any) -> int:
    return max(len(chunk.split()), 1) if isinstance(chunk, str) else 1


def _most_tokens(chunk: Any) -> int:
    if not isinstance(chunk, str) or ONE_WORD.fullmatch(chunk):
        return 1
    return max(len(SMALLEST_TOKENS.findall(chunk.encode(errors="replace"))), 1)


def _could_contain(chunks: list[Any], tokens: int) -> bool:
    """Whether the text of these chunks is long enough to consist of this many tokens."""
    with_text = (1 - CONTROL_SHARE) * tokens - CONTROL_TOKENS
    return with_text <= len(chunks) or with_text <= sum(map(_most_tokens, chunks))
