"""The harness, which runs one test in a process of its own on the node.

The traffic runs on a thread, and the main thread is its watchdog. LoadGen cannot be stopped, so
the watchdog aborts a test by returning, which ends the process.
"""

import gc
import math
import os
import resource
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from trainbench import __version__
from trainbench.config.inference import System
from trainbench.core.errors import BadInput, InfrastructureError, TrainbenchError
from trainbench.core.files import fingerprint_of
from trainbench.core.importing import construct
from trainbench.core.models import digest
from trainbench.inference.alteration import altered
from trainbench.inference.conversation import Conversation
from trainbench.inference.dataset import Dataset, digest_of, has_large_outputs, opened, samples_of
from trainbench.inference.loadgen import remote
from trainbench.inference.loadgen.bindings import LoadGen
from trainbench.inference.loadgen.energy import Meter
from trainbench.inference.loadgen.protocol import PROGRESS, Answer, LoadTest, Outcome
from trainbench.inference.loadgen.request_log import Listener, RequestLog, Timings, jsonable
from trainbench.inference.loadgen.sessions import SessionPlayer, warm_up_turn
from trainbench.inference.loadgen.steady_load import SteadyLoad
from trainbench.inference.loadgen.sut import (
    SUT,
    failure_reason,
    own_samples,
    style_of,
    sut_for,
    timeout_reason,
)
from trainbench.inference.samples import (
    PromptScale,
    Sample,
    is_chat,
    is_prompt,
    salted,
    with_defaults,
)
from trainbench.launch.hardware import describe_gpus, inventory, usable_cores

POLL_S = 0.05
HEARTBEAT_S = 1
GRACE_S = 1  # lets LoadGen end by itself and write its summary
SWITCH_INTERVAL_S = 0.0005  # how long a busy Python thread can delay an arrival
MAX_TIMED_ANSWERS = 400  # kept from a timed run, to be compared with the accuracy run
CACHING_TEST_SAMPLES = 16
MAX_HASHED_FILES = 500  # of the samples; the others count only by their sizes
WARM_UP_TOKENS = 4
UNALTERABLE = "the content of such samples cannot be altered safely"


def run(test: LoadTest) -> Outcome | str | None:
    """Run the test, or serve it. An infrastructure failure is returned as its message."""
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))  # a socket per request
    try:
        channel = None
        if test.remote_key:
            is_sut, address = remote.take_role()
            if is_sut:
                channel = remote.accept(address, test.remote_key)
                remote.serve(channel, _build_system(test, _open_dataset(test)), test)
                return None
            channel = remote.connect(address, test.remote_key)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return _Harness(test, channel, Path(folder)).run()
    except InfrastructureError as error:
        return str(error)


def describe() -> dict[str, str]:
    """Describe this node's software and hardware."""
    facts = {"trainbench": __version__, "loadgen": version("mlcommons-loadgen")}
    for library in ("torch", "transformers"):
        with suppress(PackageNotFoundError):
            facts[library] = version(library)
    return facts | {"cores": str(usable_cores())} | describe_gpus() | inventory()


def _open_dataset(test: LoadTest) -> Dataset | None:
    return opened(test.dataset) if test.dataset else None


def _build_system(test: LoadTest, dataset: Dataset | None) -> Any:
    settings, offered = test.system, {"device": test.device, "sampling": test.sampling}
    if dataset:
        offered["dataset"] = dataset
    try:
        return construct(settings.target, settings.options, "system", offered, System.model_fields)
    except TrainbenchError:
        raise
    except Exception as error:
        raise BadInput(f"Cannot create {settings.target}: {failure_reason(error)}.") from error


def _build_samples(
    test: LoadTest, dataset: Dataset | None, own: Callable[[], list[Sample] | None]
) -> list[Sample]:
    if test.samples is not None:
        samples = test.samples
    elif dataset:
        samples = samples_of(dataset, timed=test.kind != "accuracy")
    elif (of_system := own()) is not None:
        samples = of_system
    else:
        samples = [Sample()] * test.traffic.samples
    if len(samples) < 2:
        raise BadInput(f"A benchmark needs 2 samples or more, and there are {len(samples)}.")
    return with_defaults(samples, test.traffic, test.seed or 0)


class _Harness:
    def __init__(self, test: LoadTest, channel: remote.Channel | None, scratch: Path) -> None:
        self.test, self.scratch = test, scratch
        self.dataset = _open_dataset(test)
        self.sut: SUT
        if channel:
            self.sut = far = remote.RemoteSUT(channel, test)
            self.style, own = far.style, lambda: far.own_samples
        else:
            system = _build_system(test, self.dataset)
            self.sut = sut_for(system, test, [])
            self.style, own = style_of(system), lambda: own_samples(system, test.traffic)
        self.has_large_outputs = bool(self.dataset and has_large_outputs(self.dataset))
        self.samples = _build_samples(test, self.dataset, own)
        self.sut.samples += self.samples
        if self.style == "predict" and test.limit.seconds.keys() - {"latency"}:
            raise BadInput(
                "This system gives whole answers, so it has no TTFT or TPOT. Set "
                "limit.latency_ms instead."
            )
        self.has_sessions = isinstance(self.samples[0].input, Conversation)
        if self.has_sessions and (self.style == "predict" or test.kind == "steady"):
            raise BadInput(
                "Sessions need `trainbench infer`, and a system that generates tokens. To sweep "
                "the load, give it a list, as in system.concurrency=8,32."
            )
        # An agent may rightly end a turn at once.
        self.sut.accepts_short_answers = self.has_sessions
        self.meter: Meter | None = None
        self.load_error: BaseException | None = None
        # These say how samples are made new to a cache. The warm-up finds what the system accepts.
        self.salts = self.alters = False
        self.unaltered: str | None = None

    def run(self) -> Outcome:
        test, sut = self.test, self.sut
        (log_folder := self.scratch / "logs").mkdir()
        is_scored = test.kind == "accuracy" or self.has_sessions
        self._warm_up()
        gc.freeze()
        loadgen = steady = player = None
        traffic: Callable[[], None]
        if test.kind == "repeats":
            traffic = self._send_each_twice
        elif test.kind == "trace":
            traffic = self._replay_trace
        elif test.kind == "steady":
            steady = self._steady_load()
            traffic = steady.run
        else:
            loadgen = LoadGen(test, len(self.samples), has_tokens=self.style != "predict")
            traffic = partial(loadgen.run, self._issue, self._load, log_folder)
            if self.has_sessions:
                player = SessionPlayer(test, sut, loadgen, self._load_turn, self.style == "stream")
                traffic = partial(loadgen.run, player.issue, lambda _: self._load([]), log_folder)
        sut.log = log = RequestLog(
            player or loadgen or steady or Listener(),
            max_answers=math.inf if is_scored else MAX_TIMED_ANSWERS,
            # LoadGen must see a failed request miss the SLO.
            failure_delay_s=0 if steady else 1.05 * max(test.limit.seconds.values(), default=0),
            copies_answers=not self.has_large_outputs,
        )
        cpu_before = sut.client_cpu_seconds() or 0
        finished = self._supervise(traffic, test.max_failures)
        cpu, joules = sut.client_cpu_seconds(), self.meter.read() if self.meter else {}

        point = steady.point(log, is_client=self.style == "stream") if steady else None
        timings, schedule = Timings(log), None
        if test.kind == "trace":
            schedule = np.array(test.arrivals[: timings.count])
        elif loadgen and test.kind == "server":
            schedule = loadgen.schedule[: timings.count]
        measurement = timings.measure(test.limit, schedule, is_client=self.style == "stream")
        answered = map(sut.sample_at, list(log.tokens))
        lengths = [(s.prompt_tokens, s.output_tokens or 0) for s in answered if s.prompt_tokens]
        asked_prompt, asked_output = np.mean(lengths, axis=0).tolist() if lengths else (None, None)
        of_whole_test = {
            "given_up": not finished,
            "joules": joules,
            "client_cpu": None if cpu is None else (cpu - cpu_before) / measurement.seconds,
            "asked_tokens": asked_output,
            "asked_prompt_tokens": asked_prompt,
        }
        measurement = measurement.replace(**of_whole_test)
        names_model = test.names_model and hasattr(sut.system, "served_models")
        return Outcome(
            measurement=player.measured(measurement) if player else measurement,
            point=point and point.replace(measurement=point.measurement.replace(**of_whole_test)),
            style=self.style,
            sample_count=len(self.samples),
            samples_digest=self._samples_digest() if is_scored else "",
            files_digest=self._files_digest() if is_scored or steady else "",
            labels=self._labels() if is_scored else [],
            answers=[]
            if steady
            else list(self._answers(player.outputs() if player else log.outputs())),
            unaltered=self.unaltered,
            models=sut.system.served_models() if names_model else [],
            service_times=timings.service_times(),
            logs={f.name: f.read_text() for f in log_folder.iterdir() if f.stat().st_size},
        )

    def _labels(self) -> list[Any]:
        """A data set scores on the node, so its labels stay here."""
        return [None if self.dataset else sample.answer for sample in self.samples]

    def _answers(self, outputs: Iterable[tuple[int, Any, int]]) -> Iterator[Answer]:
        for index, value, tokens in outputs:
            if self.dataset and self.has_large_outputs:
                value = jsonable(self.dataset.condensed(self.sut.samples[index], value))
                print(f"{PROGRESS}{self.sut.log.ended}", flush=True)  # a heartbeat, as this is slow
            yield Answer(sample=index, value=value, tokens=tokens)

    def _samples_digest(self) -> str:
        """Results store this digest, so the way in which it is computed must not change."""
        if self.dataset:
            timed = samples_of(self.dataset, timed=True) if self.dataset.timed_tokens else []
            return digest_of(self.samples + timed)
        digests, has_tokens = [], self.style != "predict"
        for sample in self.samples:
            value = sample.input
            content = value.tobytes().hex() if isinstance(value, np.ndarray) else str(value)
            digests.append(digest([content, sample.output_tokens if has_tokens else False]))
        return digest(digests)

    def _files_digest(self) -> str:
        """Smaller files under the same names are less work, so their content is traffic too."""
        if self.dataset:
            return ""
        names = [sample.input for sample in self.samples if isinstance(sample.input, str | Path)]
        stride, marks = math.ceil(len(names) / MAX_HASHED_FILES), list[str | int]()
        for index, name in enumerate(names):
            if not index % stride:
                print(f"{PROGRESS}{self.sut.log.ended}", flush=True)  # a heartbeat, as this is slow
            with suppress(OSError):
                if os.path.isfile(name):  # noqa: PTH113
                    path = Path(name)
                    marks.append(path.stat().st_size if index % stride else fingerprint_of(path))
        return digest(marks)[:12] if marks else ""

    def _warm_up(self) -> None:
        """Send two single requests and a full batch. Raise if the SUT does not work at all.

        A server's counts of a long and a short prompt show how it tokenises synthetic ones.
        """
        sut, settings, sample = self.sut, self.test.system, self.samples[-1]
        if self.has_sessions:
            sample = warm_up_turn(sample)
        if self.test.kind == "steady":  # it has a ramp-up of its own, so these can be short
            sample = replace(sample, output_tokens=WARM_UP_TOKENS)
        words = sample.prompt_tokens if self.style == "stream" else None
        short = replace(sample, input=sample.input.partition(" ")[0]) if words else sample
        whole_index, short_index = len(sut.samples), len(sut.samples) + 1
        sut.samples += [sample, short]
        sut.log = log = RequestLog(Listener(), copies_answers=not self.has_large_outputs)
        timeout = timeout_reason(settings)

        def traffic() -> None:
            self._load([whole_index, short_index])
            batch = [whole_index] * settings.max_batch * settings.workers
            for indices in ([whole_index], [short_index], batch):
                if timeout not in log.reasons:
                    self._send_and_wait(indices)
            if words and len(log.prompt_tokens) > 2 and not log.failed:
                of_words, of_one_word = log.prompt_tokens[:2]
                sut.prompt_scale = PromptScale.measured(of_one_word, words, of_words)
            self.salts = self._has_prompts
            if self.test.kind in ("repeats", "steady") and not log.failed:
                with self._reporting_load_errors():
                    self._try_alterations(sample)

        self._supervise(traffic, max_failures=sys.maxsize)
        if timeout in log.reasons:
            raise InfrastructureError(f"The warm-up failed: {timeout}.")
        if not log.batches:
            is_outage = isinstance(sut.first_error, InfrastructureError)
            kind = InfrastructureError if is_outage else BadInput
            raise kind(f"The warm-up failed: {next(iter(log.reasons))}.") from sut.first_error

    def _try_alterations(self, warm: Sample) -> None:
        """A system that parses its input may refuse an altered one, and is honest all the same."""
        is_repeats = self.test.kind == "repeats"
        if self.salts:
            tried = [] if warm.prompt_tokens else [warm]
            if is_repeats and self.style != "stream":
                # The first input of each length is slow, which would look like a cache miss.
                tried = list(islice(cycle(self.samples), CACHING_TEST_SAMPLES))
            self.salts = all(self._accepts(salted, one) for one in tried)
        # Only the warm-up's sample is tried, as a cache may see through the alteration.
        if is_repeats and not self.salts:
            is_alterable = self._altered(warm).input is not warm.input
            self.alters = is_alterable and self._accepts(self._altered, warm)

    def _accepts(self, alter: Callable[[Sample], Sample], sample: Sample) -> bool:
        """Try twice, so that a passing fault is not taken for a refusal."""
        sut, log, reason = self.sut, self.sut.log, ""
        for _ in range(2):
            index, failed = len(sut.samples), len(log.failed)
            sut.samples.append(alter(sample))
            try:
                sut.load([index])
            except Exception as error:
                sut.preparing_since, reason = math.inf, failure_reason(error)
                continue
            self._send_and_wait([index])
            if len(log.failed) == failed:
                return True
            reason = next(iter(log.reasons))
        change = (
            "random words before a prompt" if alter is salted else "an altered copy of a sample"
        )
        self.unaltered = f"the system fails on {change} ({reason})"
        return False

    def _altered(self, sample: Sample) -> Sample:
        copy = altered(sample.input, self.scratch)
        if not (copy.is_new or self.unaltered):
            self.unaltered = UNALTERABLE
        return replace(sample, input=copy.input)

    def _load(self, indices: Sequence[int]) -> None:
        with self._reporting_load_errors():
            self.sut.load(indices)
            self.meter = Meter(self.test.device != "cpu") if self.test.measure_energy else None

    def _load_turn(self, index: int, turn: Sample) -> None:
        with self._reporting_load_errors():
            self.sut.samples[index], self.sut.inputs[index] = turn, self.sut.prepare(turn)

    @contextmanager
    def _reporting_load_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # An exception would abort the process in LoadGen, so leave it to the watchdog.
            self.load_error = error
            threading.Event().wait()

    def _issue(self, ids: Sequence[int], indices: Sequence[int]) -> None:
        self.sut.submit(self.sut.log.issue(ids, indices))

    def _send_and_wait(self, indices: Sequence[int]) -> None:
        self._issue(indices, indices)
        self._wait_for_answers()

    def _wait_for_answers(self) -> None:
        log = self.sut.log
        while log.ended < len(log.samples):
            time.sleep(0.002)

    def _send_each_twice(self) -> None:
        """The traffic of the compliance test for caching."""
        with self._reporting_load_errors():
            indices = self._unseen_samples()
        self._load(indices)
        for index in indices:
            self._send_and_wait([index])
            self._send_and_wait([index])

    def _unseen_samples(self) -> range:
        """Choose samples that no cache has seen: altered copies, if the system accepts them."""
        samples, first = self.sut.samples, len(self.sut.samples)
        if self.salts:
            samples.extend(map(salted, islice(cycle(self.samples), CACHING_TEST_SAMPLES)))
        else:
            unused = self.samples[:-1][:CACHING_TEST_SAMPLES]  # the warm-up used the last
            samples.extend(map(self._altered, unused) if self.alters else unused)
            if not self.alters:
                self.unaltered = self.unaltered or UNALTERABLE
        return range(first, len(samples))

    @property
    def _has_prompts(self) -> bool:
        first = self.samples[0]
        if self.style == "stream" and is_chat(first.input):  # a server caches typed parts too
            return True
        # A single word given to predict() may be a lookup key, which a prefix would break.
        is_prose = self.style != "predict" or " " in str(first.input)
        return bool(first.prompt_tokens) or (is_prose and is_prompt(first.input))

    def _steady_load(self) -> SteadyLoad:
        """Every prompt gets a random start, since a server's prefix cache would know a repeat."""
        sut, count, has_prompts = self.sut, len(self.samples), self.salts
        if not has_prompts:
            count = self.test.loaded_samples(count)
            self._supervise(partial(self._load, range(count)), max_failures=0)
        first_index = len(sut.samples)

        def send(position: int) -> None:
            index = position % count
            if has_prompts:
                sample, index = self.samples[index], first_index + position
                sut.samples.append(sample)
                with self._reporting_load_errors():
                    sut.inputs[index] = sut.prepare(salted(sample, keep_system_prompt=True))
            self._issue([position], [index])

        def forget(position: int) -> None:
            sut.inputs.pop(first_index + position, None)

        return SteadyLoad(self.test, send, forget)

    def _replay_trace(self) -> None:
        self._load(range(len(self.samples)))
        start = perf_counter()
        for position, due in enumerate(self.test.arrivals):
            if (wait_s := start + due - perf_counter()) > 0:
                time.sleep(wait_s)
            self._issue([position], [position % len(self.samples)])
        self._wait_for_answers()

    def _supervise(self, traffic: Callable[[], None], max_failures: int) -> bool:
        """Run the traffic under the watchdog. Return False if it had to be aborted."""
        log, settings = self.sut.log, self.test.system
        timeout_s, timeout = settings.timeout_s, timeout_reason(settings)
        # A stream times out by itself, so only step in if it blocks the event loop.
        stall_s = timeout_s + GRACE_S if self.style == "stream" else timeout_s
        thread = threading.Thread(target=traffic, daemon=True)
        thread.start()
        last_idle, last_heartbeat, stalls, deadline = perf_counter(), 0.0, 0, math.inf
        while thread.is_alive() and (now := perf_counter()) < deadline:
            if error := self.load_error:
                raise BadInput(f"Cannot prepare a sample: {failure_reason(error)}.") from error
            if now - self.sut.preparing_since > timeout_s:
                raise InfrastructureError(f"Cannot prepare a sample: {timeout}.")
            if not log.pending:
                last_idle = now
            elif now - max(last_idle, log.last_ended_at, log.last_token_at) > stall_s:
                log.fail(list(log.pending), timeout)
                stalls += 1
            if len(log.failed) > max_failures or stalls > 1:
                deadline = min(deadline, now + GRACE_S)
            log.report_failures()
            if now > last_heartbeat + HEARTBEAT_S:
                last_heartbeat = now
                print(f"{PROGRESS}{log.ended}", flush=True)
                if self.meter:
                    self.meter.read()
            thread.join(POLL_S)
        return not thread.is_alive()
