"""One test, in a process of its own on the node.

The traffic runs on a thread, and the main thread is its watchdog: LoadGen cannot be stopped, so a
test is given up by returning, which ends the process.
"""

import gc
import inspect
import math
import resource
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from trainbench import __version__
from trainbench.core.errors import BadInput, InfrastructureError, TrainbenchError, did_you_mean
from trainbench.core.importing import TARGET, resolve
from trainbench.core.models import digest
from trainbench.inference.loadgen.bindings import LoadGen
from trainbench.inference.loadgen.energy import Meter
from trainbench.inference.loadgen.protocol import PROGRESS, Answer, LoadTest, Outcome
from trainbench.inference.loadgen.request_log import RequestLog, Sink, Timings
from trainbench.inference.loadgen.sut import (
    Batching,
    Serving,
    Streaming,
    reason_of,
    style_of,
    timed_out,
)
from trainbench.inference.samples import Sample, completed, is_prompt, salted
from trainbench.launch import devices
from trainbench.launch.inventory import inventory

TICK_S = 0.05
REPORT_S = 1
GRACE_S = 1  # for LoadGen to end by itself, and write its summary
SWITCH_S = 0.0005  # how long a Python thread may keep an arrival waiting
KEPT_ANSWERS = 400
REPEATS = 16


def run(trial: LoadTest) -> Outcome | str:
    """A text tells how the infrastructure failed."""
    sys.setswitchinterval(SWITCH_S)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a socket per request
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return _Test(trial, Path(folder)).outcome()
    except InfrastructureError as error:
        return str(error)


class _Test:
    def __init__(self, trial: LoadTest, folder: Path) -> None:
        self.trial, self.folder = trial, folder
        system = system_of(trial)
        self.samples, self.style = samples_of(trial, system), style_of(system)
        if self.style == "predict" and trial.limit.seconds.keys() - {"latency"}:
            raise BadInput(
                "This system gives whole answers, so it has no TTFT or TPOT. Bound "
                "limit.latency_ms instead."
            )
        is_open_loop = trial.kind in ("server", "trace")
        concurrency = None if is_open_loop else trial.system.concurrency
        self.serving: Serving = (
            Streaming(system, trial.system, list(self.samples), concurrency)
            if self.style == "stream"
            else Batching(system, trial.system, list(self.samples))
        )
        self.meter: Meter | None = None
        self.crash: BaseException | None = None

    def outcome(self) -> Outcome:
        trial, serving = self.trial, self.serving
        self._warm_up()
        gc.freeze()
        loadgen = None
        if trial.kind not in ("repeats", "trace"):
            loadgen = LoadGen(trial, len(self.samples), self.style != "predict")
        most_kept = math.inf if trial.kind == "accuracy" else KEPT_ANSWERS
        hold_s = 1.05 * max(trial.limit.seconds.values(), default=0)
        serving.ledger = ledger = RequestLog(loadgen or Sink(), most_kept, hold_s)
        cpu_before = serving.cpu_seconds()
        traffic: Callable[[], None] = self._repeat if trial.kind == "repeats" else self._replay
        if loadgen:
            traffic = partial(loadgen.run, self._issue, self._load, self.folder)
        ended = self._watch(traffic, trial.tolerated_failures)
        cpu, joules = serving.cpu_seconds(), self.meter.read() if self.meter else {}
        timings, schedule = Timings(ledger), None
        if trial.kind == "trace":
            schedule = np.array(trial.arrivals[: timings.count])
        elif loadgen and trial.kind == "server":
            schedule = loadgen.schedule[: timings.count]
        measurement = timings.measure(trial.limit, schedule, self.style == "stream")
        answered = (serving.samples[ledger.samples[at]] for at in [*ledger.tokens])
        made_up = [(s.prompt_tokens, s.output_tokens or 0) for s in answered if s.prompt_tokens]
        asked_prompt, asked_output = np.mean(made_up, axis=0).tolist() if made_up else (None, None)
        return Outcome(
            measurement=measurement.replace(
                given_up=not ended,
                joules=joules,
                client_cpu=cpu and (cpu - (cpu_before or 0)) / measurement.seconds,
                asked_tokens=asked_output,
                asked_prompt_tokens=asked_prompt,
            ),
            style=self.style,
            data=self._digest() if trial.kind == "accuracy" else "",
            samples=len(self.samples),
            labels=[s.answer for s in self.samples] if trial.kind == "accuracy" else [],
            answers=[
                Answer(sample=ledger.samples[at], value=value, tokens=ledger.tokens.get(at, 0))
                for at, value in sorted(ledger.answers.items())
            ],
            services=timings.services(),
            logs={log.name: log.read_text() for log in self.folder.iterdir() if log.stat().st_size},
        )

    def _digest(self) -> str:
        def content(value: object) -> object:
            return value.tobytes().hex() if isinstance(value, np.ndarray) else str(value)

        has_tokens = self.style != "predict"
        return digest(
            [digest([content(s.input), has_tokens and s.output_tokens]) for s in self.samples]
        )

    def _warm_up(self) -> None:
        """Single requests and a full batch. A system that cannot work at all says why here."""
        serving, settings, last = self.serving, self.trial.system, len(self.samples) - 1
        serving.ledger = ledger = RequestLog(Sink())

        def traffic() -> None:
            self._load([last])
            for count in (1, 1, settings.max_batch * settings.workers):
                if timed_out(settings) not in ledger.reasons:
                    self._ask([last] * count)
            if self.trial.kind == "repeats" and self._has_prompts and self.style != "stream":
                # The first input of each length is slow, which would look like a cache.
                self._load(alike := self._unseen())
                for index in alike if not ledger.failed else ():
                    self._ask([index])

        self._watch(traffic, tolerated=sys.maxsize)
        if timed_out(settings) in ledger.reasons:
            raise InfrastructureError(f"The warm-up failed: {timed_out(settings)}.")
        if not ledger.served:
            kind = (
                InfrastructureError if isinstance(serving.error, InfrastructureError) else BadInput
            )
            raise kind(f"The warm-up failed: {next(iter(ledger.reasons))}.")

    def _load(self, indices: Sequence[int]) -> None:
        try:
            self.serving.load(indices)
            self.meter = Meter(self.trial.device != "cpu") if self.trial.is_local else None
        except BaseException as error:
            self.crash = error
            threading.Event().wait()  # never back into LoadGen

    def _issue(self, ids: Sequence[int], indices: Sequence[int]) -> None:
        self.serving.submit(self.serving.ledger.issue(ids, indices))

    def _ask(self, indices: Sequence[int]) -> None:
        self._issue(indices, indices)
        self._await_answers()

    def _await_answers(self) -> None:
        ledger = self.serving.ledger
        while ledger.ended < len(ledger.samples):
            time.sleep(0.002)

    def _repeat(self) -> None:
        self._load(chosen := self._unseen())
        for index in chosen:
            self._ask([index])
            self._ask([index])

    def _unseen(self) -> range:
        """Samples that are new to the system. A server remembers, so prompts are made new."""
        samples = self.serving.samples
        if not self._has_prompts:
            return range(min(REPEATS, len(samples) - 1))  # the last one has warmed it up
        for sample in islice(cycle(self.samples), REPEATS):
            samples.append(salted(sample))
        return range(len(samples) - REPEATS, len(samples))

    @property
    def _has_prompts(self) -> bool:
        first = self.samples[0]
        is_prose = self.style != "predict" or " " in str(first.input)  # and not some key
        return bool(first.prompt_tokens) or (is_prose and is_prompt(first.input))

    def _replay(self) -> None:
        arrivals = self.trial.arrivals
        self._load(range(len(self.samples)))
        start = perf_counter()
        for position, due in enumerate(arrivals):
            if (early := start + due - perf_counter()) > 0:
                time.sleep(early)
            self._issue([position], [position % len(self.samples)])
        self._await_answers()

    def _watch(self, traffic: Callable[[], None], tolerated: int) -> bool:
        """Whether the traffic came to its end."""
        ledger, settings = self.serving.ledger, self.trial.system
        # A stream times out by itself, unless it blocks the event loop.
        patience = settings.timeout_s + GRACE_S * (self.style == "stream")
        thread = threading.Thread(target=traffic, daemon=True)
        thread.start()
        idle, reported, stalls, deadline = perf_counter(), 0.0, 0, float("inf")
        while thread.is_alive() and (now := perf_counter()) < deadline:
            if self.crash:
                raise BadInput(f"Cannot prepare a sample: {reason_of(self.crash)}.")
            if now - self.serving.preparing_since > settings.timeout_s:
                raise InfrastructureError(f"Cannot prepare a sample: {timed_out(settings)}.")
            if not ledger.open:
                idle = now
            elif now - max(idle, ledger.last_ending) > patience:
                ledger.fail(list(ledger.open), timed_out(settings))
                stalls += 1
            if len(ledger.failed) > tolerated or stalls > 1:
                deadline = min(deadline, now + GRACE_S)
            ledger.release_failed()
            if now > reported + REPORT_S:
                reported = now
                print(f"{PROGRESS}{ledger.ended}", flush=True)
                if self.meter:
                    self.meter.read()
            thread.join(TICK_S)
        return not thread.is_alive()


def describe() -> dict[str, str]:
    facts = {"trainbench": __version__, "loadgen": version("mlcommons-loadgen")}
    for library in ("torch", "transformers"):
        with suppress(PackageNotFoundError):
            facts[library] = version(library)
    return facts | {"cores": str(devices.usable_cores())} | devices.describe_gpus() | inventory()


def system_of(trial: LoadTest) -> Any:
    settings = trial.system
    maker, options = resolve({TARGET: settings.target} | settings.options)
    parameters = inspect.signature(maker).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in sorted(options.keys() - parameters.keys()):
            hint = did_you_mean(name, [*parameters, *type(settings).model_fields])
            raise BadInput(f"Unknown key system.{name}: {settings.target} does not take it.{hint}")
    if "device" in parameters:
        options.setdefault("device", trial.device)
    try:
        return maker(**options)
    except TrainbenchError:
        raise
    except Exception as error:
        raise BadInput(f"Cannot make {settings.target}: {reason_of(error)}.") from error


def samples_of(trial: LoadTest, system: Any) -> list[Sample]:
    seed = trial.seed or 0
    if trial.samples is not None:
        samples = trial.samples
    elif hasattr(system, "samples"):
        own = system.samples(trial.traffic.samples)
        samples = [sample if isinstance(sample, Sample) else Sample(sample) for sample in own]
    else:
        samples = [Sample()] * trial.traffic.samples
    if len(samples) < 2:
        raise BadInput(f"A benchmark needs 2 samples or more, and there are {len(samples)}.")
    return completed(samples, trial.traffic, seed)
