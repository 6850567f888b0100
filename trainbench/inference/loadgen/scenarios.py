"""The tests of one benchmark: each is run, stored in its folder, and extended until it decides."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from trainbench.config.inference import OFFICIAL_DURATION_S
from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.core.files import write_atomically
from trainbench.inference.bench import Bench
from trainbench.inference.display import Narrator
from trainbench.inference.loadgen.logs import SUMMARY, read_summary
from trainbench.inference.loadgen.protocol import MAX_REQUESTS, Kind, LoadTest, Outcome, ServiceTime
from trainbench.inference.loadgen.request_log import FEWEST_FOR_GROWTH
from trainbench.inference.loadgen.slo import (
    ProbeResult,
    breach,
    failures_in,
    find_max_qps,
    is_decided,
    is_no_better,
    objection,
    queries_needed,
    queries_to_decide,
)
from trainbench.inference.result import TestRun
from trainbench.report.text import duration

ATTEMPTS = 4  # of a run that ends too soon because the system is quicker than expected
EXTENSION = 3  # the most by which a run grows at a time
FIRST_PROBE = 0.8  # of the Offline throughput
SAFE = 0.9  # of the Offline throughput: below this no backlog lasts
PROBE_LATE = 2  # a probe has enough queries to expect so many beyond the percentile
RETREATS = (0.95, 0.93, 0.9, 0.8, 0.7, 0.5)  # after each full run that fails


class FinishedRun(NamedTuple):
    step: TestRun
    outcome: Outcome

    @property
    def passed(self) -> bool:
        return self.step.problem is None


class ScenarioRunner:
    def __init__(self, bench: Bench, base: LoadTest, folder: Path, narrator: Narrator) -> None:
        self.base, self._bench, self._folder, self._narrator = base, bench, folder, narrator
        self.steps: list[TestRun] = []
        self.services: list[ServiceTime] = []
        self._samples = 0  # known after the first test

    def run(
        self,
        name: str,
        kind: Kind,
        judge: Callable[[TestRun], str | None] | None = None,
        **changes: Any,
    ) -> FinishedRun:
        trial = self.base.replace(kind=kind, **changes)
        if max(trial.qps * trial.duration_s, trial.min_queries) > MAX_REQUESTS:
            raise BadInput(
                f"{trial.qps:,.0f} requests a second for {trial.duration_s:g} s are more than the "
                f"{MAX_REQUESTS:,} that a test can record. Lower duration_s."
            )
        name = f"{len(self.steps) + 1:02}-{name}"
        self._warn_of_long_pass(trial)
        with self._narrator.during(name) as progress:
            outcome = self._bench.run(trial, progress)
        (folder := self._folder / name).mkdir()
        for file, text in outcome.logs.items():
            write_atomically(folder / file, text)
        step = TestRun(name=name, measurement=outcome.measurement)
        if kind != "accuracy" and SUMMARY in outcome.logs and not step.measurement.given_up:
            step = step.replace(loadgen=read_summary(folder / SUMMARY))
        step = step.replace(problem=(judge or _failures)(step))
        self.steps.append(step)
        if kind == "repeats":
            self.services += outcome.services[::2]
        elif kind != "accuracy":
            self.services += outcome.services
        self._narrator.after(step, trial.limit)
        self._samples = outcome.samples
        return FinishedRun(step, outcome)

    def _warn_of_long_pass(self, trial: LoadTest) -> None:
        if not (trial.whole_passes and trial.kind in ("server", "single_stream")):
            return
        samples = min(self._samples, trial.system.loaded_samples or self._samples)
        if samples / trial.qps > max(2 * trial.duration_s, OFFICIAL_DURATION_S):
            self._narrator.say(
                f"Each of the {samples:,} samples is sent at least once, which may take "
                f"{duration(samples / trial.qps)}. system.loaded_samples=N times only N of them."
            )

    def throughput(self, expected_qps: float, duration_s: float) -> FinishedRun:
        """For a rate to start from. What a server refuses here is not held against it."""
        for _ in range(ATTEMPTS):
            sizes = {"duration_s": duration_s, "tolerated_failures": MAX_REQUESTS}
            done = self.run("throughput", "offline", None, qps=expected_qps, **sizes)
            measured = done.step.measurement
            if not measured.throughput:
                raise InfrastructureError(f"The system has stopped working: {done.step.problem}.")
            if measured.failed or measured.seconds > 0.75 * duration_s:
                break
            expected_qps = measured.throughput
        return done

    def closed(self, kind: Kind, expected_qps: float, duration_s: float) -> FinishedRun:
        """Offline or a stream. LoadGen sizes them by the expected rate, and never extends them."""
        size = self.base.samples_per_query if kind == "multi_stream" else 1
        least = 1 if kind == "offline" else queries_needed(1, self.base.limit.fraction)
        for _ in range(ATTEMPTS):
            done = self.run(
                kind,
                kind,
                lambda step: _failures(step) or objection(step.loadgen),
                qps=expected_qps / size,
                duration_s=duration_s,
                min_queries=least,
            )
            measured = done.step.measurement
            if done.passed or measured.failed or measured.seconds > 1.05 * duration_s:
                break
            expected_qps = max(expected_qps, measured.throughput) * 1.2
        return done

    def server(
        self, qps: float, duration_s: float, safe_qps: float, *, insist: bool = False
    ) -> FinishedRun:
        """A full run, made longer while early stopping can neither pass it nor fail it.

        Unless we `insist` on this rate, a lower one soon becomes the quicker way to an answer.
        """
        limit = self.base.limit

        def judge(step: TestRun) -> str | None:
            if problem := breach(step.measurement, limit, safe_qps):
                return problem
            if not is_decided(step.measurement, limit):
                late = max(step.measurement.over.values())
                needed = queries_needed(late, limit.fraction)
                return f"with {late:,} late, early stopping needs {needed:,} requests"
            return objection(step.loadgen)

        count = max(queries_needed(0, limit.fraction), math.ceil(qps * duration_s))
        longest = min(max(EXTENSION * count, int(qps * OFFICIAL_DURATION_S)), MAX_REQUESTS)
        longest = longest if insist else min(longest, EXTENSION**2 * count)
        while True:
            done = self._arrivals("server", qps, duration_s, count, count // 2, judge)
            measured = done.step.measurement
            if breach(measured, limit, safe_qps) or is_decided(measured, limit):
                return done
            if measured.requests >= longest:
                return done
            late, most = max(measured.over.values()), min(EXTENSION * measured.requests, longest)
            count = queries_to_decide(late, measured.requests, limit.fraction, most)

    def peak(
        self,
        offline_qps: float,
        ceiling: float,
        probe_s: float,
        confirm: Callable[[float], FinishedRun],
    ) -> FinishedRun:
        """Short probes find the rate, and only a full run can confirm it."""
        limit, probes = self.base.limit, list[FinishedRun]()

        def probe(qps: float) -> ProbeResult:
            count = max(round(PROBE_LATE / (1 - limit.fraction)), math.ceil(qps * probe_s))
            tolerated = math.ceil(count * (1 - limit.fraction)) + count // 10
            done = self._arrivals(
                "probe",
                qps,
                probe_s,
                count,
                tolerated,
                lambda step: breach(step.measurement, limit, SAFE * offline_qps),
            )
            probes.append(done)
            if done.passed:
                return "pass"
            stuck = len(probes) > 2 and is_no_better(
                done.step.measurement, probes[-3].step.measurement
            )
            return "hopeless" if stuck else "fail"

        qps = find_max_qps(probe, FIRST_PROBE * offline_qps, ceiling)
        if qps is None:
            return probes[-1]
        for retreat in RETREATS:
            if (done := confirm(qps)).passed:
                break
            qps *= retreat
        return done

    def _arrivals(
        self,
        name: str,
        qps: float,
        duration_s: float,
        count: int,
        tolerated: int,
        judge: Callable[[TestRun], str | None],
    ) -> FinishedRun:
        sizes = {
            "duration_s": duration_s,
            "min_queries": max(count, FEWEST_FOR_GROWTH),
            "tolerated_failures": tolerated,
            # A probe gives no figure, and a pass over a large data set would make it long.
            "whole_passes": self.base.whole_passes and name != "probe",
        }
        return self.run(name, "server", judge, qps=qps, **sizes)


def _failures(step: TestRun) -> str | None:
    return failures_in(step.measurement) if step.measurement.failed else None
