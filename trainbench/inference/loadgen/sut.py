"""Driving a system: dynamic batching on threads, or many streams on one event loop."""

import asyncio
import math
import re
import threading
import time
import traceback
from collections import deque
from collections.abc import Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any, get_args

from trainbench.config.inference import System
from trainbench.core.errors import BadInput, TrainbenchError
from trainbench.core.redaction import redact
from trainbench.inference.loadgen.protocol import Style
from trainbench.inference.loadgen.request_log import RequestLog, Tokens
from trainbench.inference.samples import Sample, Usage

STYLES: tuple[Style, ...] = get_args(Style)
REASON_CHARACTERS = 300


def style_of(system: object) -> Style:
    found = [style for style in STYLES if callable(getattr(system, style, None))]
    if len(found) != 1:
        raise BadInput(
            f"{type(system).__name__} needs exactly one of the methods predict, generate and "
            "stream. docs/inference.md describes them."
        )
    return found[0]


class Serving:
    """A system with its samples. `ledger` is replaced after the warm-up."""

    ledger: RequestLog

    def __init__(self, system: Any, settings: System, samples: list[Sample]) -> None:
        self.system, self.settings, self.samples = system, settings, samples
        self.style = style_of(system)
        self.inputs: dict[int, Any] = {}
        self.preparing_since = math.inf
        self.error: BaseException | None = None  # the first

    def load(self, indices: Sequence[int]) -> None:
        """Untimed, like LoadGen's own loading of samples."""
        prepare = getattr(self.system, "prepare", lambda sample: sample.input)
        self.inputs = {}
        for index in indices:
            self.preparing_since = perf_counter()
            self.inputs[index] = prepare(self.samples[index])
        self.preparing_since = math.inf

    def submit(self, positions: range) -> None:
        raise NotImplementedError

    def cpu_seconds(self) -> float | None:
        """Spent on driving a system that runs elsewhere."""
        return None

    def _fail(self, positions: Sequence[int], error: BaseException) -> None:
        self.error = self.error or error
        self.ledger.fail(positions, reason_of(error))

    def _finish_text(
        self, position: int, pieces: list[Any], tokens: Tokens, started: float, load: int
    ) -> None:
        asked = self.samples[self.ledger.samples[position]].output_tokens or 2
        if not pieces or tokens.generated < min(asked, 2):
            reason = f"the answer has {'one token' if pieces else 'no tokens'}, so it has no TPOT"
            return self.ledger.fail([position], reason)
        answer = getattr(self.system, "decode", "".join)(pieces)
        return self.ledger.finish([position], [answer], started, load, [tokens])


def reason_of(error: BaseException) -> str:
    text = str(error)
    if not isinstance(error, TrainbenchError):
        place = traceback.extract_tb(error.__traceback__)[-1]
        name = Path(place.filename).name
        text = f"{type(error).__name__} in {name}, line {place.lineno}: {text}"
    return " ".join(redact(text).split())[:REASON_CHARACTERS].rstrip(".")


class Batching(Serving):
    """A free worker takes all that waits, up to max_batch, and lingers up to max_wait_ms."""

    def __init__(self, system: Any, settings: System, samples: list[Sample]) -> None:
        super().__init__(system, settings, samples)
        self._arrived: SimpleQueue[range] = SimpleQueue()
        self._waiting: deque[int] = deque()
        self._taking = threading.Lock()
        for _ in range(settings.workers):
            threading.Thread(target=self._work, daemon=True).start()

    def submit(self, positions: range) -> None:
        self._arrived.put(positions)

    def _take(self) -> list[int]:
        waiting, most = self._waiting, self.settings.max_batch
        with self._taking:
            if not waiting:
                waiting += self._arrived.get()
            deadline = perf_counter() + self.settings.max_wait_ms / 1000
            with suppress(Empty):
                while len(waiting) < most:
                    waiting += self._arrived.get(timeout=max(deadline - perf_counter(), 0))
            return [waiting.popleft() for _ in range(min(len(waiting), most))]

    def _work(self) -> None:
        serve = self._predict if self.style == "predict" else self._generate
        while True:
            positions = self._take()
            try:
                inputs, samples = self.inputs, self.ledger.samples
                serve(positions, [inputs[samples[position]] for position in positions])
            except BaseException as error:
                self._fail(positions, error)

    def _predict(self, positions: list[int], inputs: list[Any]) -> None:
        started = perf_counter()
        answers = self.system.predict(inputs)
        # On a GPU this copy is also what waits for the work to be done.
        answers = answers.tolist() if hasattr(answers, "tolist") else list(answers)
        if len(answers) != len(inputs):
            raise BadInput(f"predict gave {len(answers)} answers to {len(inputs)} inputs")
        _wait_for(answers)
        self.ledger.finish(positions, answers, started, len(positions))

    def _generate(self, positions: list[int], inputs: list[Any]) -> None:
        started, ledger, load = perf_counter(), self.ledger, len(positions)
        asked = [self.samples[ledger.samples[position]].output_tokens for position in positions]
        running: dict[int, list[Any]] = {row: [] for row in range(load)}
        for step in self.system.generate(inputs):
            if len(step) != load:
                raise BadInput(f"generate gave {len(step)} tokens in a step of {load} inputs")
            _wait_for(step)
            for row, pieces in list(running.items()):
                if step[row] is not None:
                    if not pieces:
                        ledger.begin(positions[row])
                    pieces.append(step[row])
                if step[row] is None or len(pieces) == asked[row]:
                    self._finish_text(
                        positions[row], running.pop(row), _all_of(pieces), started, load
                    )
            if not running:
                break
        for row, pieces in running.items():
            self._finish_text(positions[row], pieces, _all_of(pieces), started, load)


def _all_of(pieces: list[Any]) -> Tokens:
    return Tokens(generated=len(pieces), streamed=len(pieces))


def _wait_for(values: Any) -> None:
    """A GPU returns tensors before it has computed them. Copying the last one waits for all."""
    if len(values) and hasattr(last := values[-1], "tolist"):
        last.tolist()


class Streaming(Serving):
    """Each request is a task. With a concurrency, no more than so many are under way."""

    def __init__(
        self, system: Any, settings: System, samples: list[Sample], concurrency: int | None
    ) -> None:
        super().__init__(system, settings, samples)
        self._concurrency = concurrency
        self._waiting: deque[int] = deque()
        self._tasks: set[asyncio.Task[None]] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def submit(self, positions: range) -> None:
        self._waiting += positions
        self._loop.call_soon_threadsafe(self._admit)

    def cpu_seconds(self) -> float:
        return time.clock_gettime(time.pthread_getcpuclockid(self._thread.ident or 0))

    def _admit(self, ended: asyncio.Task[None] | None = None) -> None:
        if ended:
            self._tasks.discard(ended)
        while self._waiting and len(self._tasks) != self._concurrency:
            task = self._loop.create_task(self._ask(self._waiting.popleft()))
            self._tasks.add(task)
            task.add_done_callback(self._admit)

    async def _ask(self, position: int) -> None:
        started, ledger, load = perf_counter(), self.ledger, len(self._tasks)
        reply = Reply()
        try:
            stream = self.system.stream(self.inputs[ledger.samples[position]])
            async with asyncio.timeout(self.settings.timeout_s), aclosing(stream):
                async for piece in stream:
                    if reply.add(piece, perf_counter()):
                        ledger.begin(position)
            if reply.usage and reply.usage.prompt_tokens:
                ledger.prompt_tokens.append(reply.usage.prompt_tokens)
                ledger.cached_tokens += reply.usage.cached_tokens
            tokens = Tokens(reply.tokens, reply.streamed_tokens)
            self._finish_text(position, reply.chunks, tokens, started, load)
        except TimeoutError:
            ledger.fail([position], timed_out(self.settings))
        except (Exception, SystemExit) as error:
            self._fail([position], error)


def timed_out(settings: System) -> str:
    return f"no answer within {settings.timeout_s:g} s (system.timeout_s)"


FASTEST_STEP_S = 0.0002  # chunks that follow each other more closely came out of a buffer
SHORTEST_BUFFERED = 4  # fewer tokens also arrive together when the client is briefly busy
# Tokens without text, such as the end of the sequence and the tags around reasoning.
CONTROL_TOKENS, CONTROL_SHARE = 2, 0.05
ONE_WORD = re.compile(r"\s?[A-Za-z]+")
# Tokenizers rarely cut UTF-8 text into smaller pieces than these.
SMALLEST_TOKENS = re.compile(rb"[A-Za-z]{1,4}|[\x80-\xff]{1,2}|[^ ]| (?![A-Za-z])")


class Reply:
    def __init__(self) -> None:
        self.chunks: list[Any] = []
        self.usage: Usage | None = None
        self._arrivals: list[float] = []
        self._counts: dict[int, int] = {}  # chunks so far: the server's count of tokens by then

    def add(self, piece: Any, now: float) -> bool:
        """Whether this piece is the first token."""
        if isinstance(piece, Usage):
            self.usage, self._counts[len(self.chunks)] = piece, piece.output_tokens
            return False
        if not self.chunks and _is_empty(piece):  # sent before any work is done
            return False
        self.chunks.append(piece)
        self._arrivals.append(now)
        return len(self.chunks) == 1

    @property
    def tokens(self) -> int:
        """All that were generated."""
        if self.usage:
            return self.usage.output_tokens
        return sum(not _is_empty(chunk) for chunk in self.chunks)

    @property
    def streamed_tokens(self) -> int:
        """The first token and those generated after it arrived. In doubt, the lower number."""
        tokens, chunks = self.tokens, self.chunks
        if tokens < SHORTEST_BUFFERED or not chunks:
            return tokens
        together = self._first_burst()
        if together == len(chunks):
            return 1
        if not self.usage:
            return 1 + sum(not _is_empty(chunk) for chunk in chunks[together:])
        if together in self._counts:
            return max(1 + tokens - self._counts[together], 1)
        visible = max(tokens - self.usage.hidden_tokens, min(len(chunks), tokens))
        fewest = list(map(_fewest_tokens, chunks))
        if not _could_hold(chunks, visible):
            visible = sum(fewest)
        early = sum(fewest[:together])
        if early > 1:
            early = round(visible * early / sum(fewest))
        return min(1 + visible - early, tokens)

    def _first_burst(self) -> int:
        """How many chunks arrived together with the first, itself included."""
        first = self._arrivals[0]
        return 1 + max(
            index
            for index, arrival in enumerate(self._arrivals)
            if arrival - first <= index * FASTEST_STEP_S
        )


def _is_empty(chunk: Any) -> bool:
    return isinstance(chunk, str) and not chunk


def _fewest_tokens(chunk: Any) -> int:
    return max(len(chunk.split()), 1) if isinstance(chunk, str) else 1


def _most_tokens(chunk: Any) -> int:
    if not isinstance(chunk, str) or ONE_WORD.fullmatch(chunk):
        return 1
    return max(len(SMALLEST_TOKENS.findall(chunk.encode(errors="replace"))), 1)


def _could_hold(chunks: list[Any], tokens: int) -> bool:
    with_text = (1 - CONTROL_SHARE) * tokens - CONTROL_TOKENS
    return with_text <= len(chunks) or with_text <= sum(map(_most_tokens, chunks))
