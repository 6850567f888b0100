"""Running MLPerf's scenarios from the driver, and repeating a test that was too short to count."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainbench.config.inference import OFFICIAL_DURATION_S
from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.core.files import write_atomically
from trainbench.inference.dataset import Contents
from trainbench.inference.document import progress_line
from trainbench.inference.loadgen import slo
from trainbench.inference.loadgen.logs import SUMMARY, read_summary
from trainbench.inference.loadgen.protocol import Kind, LoadTest, Measurement, Outcome, ServiceTime
from trainbench.inference.loadgen.request_log import MIN_REQUESTS_FOR_GROWTH
from trainbench.inference.pool import InferencePool
from trainbench.inference.progress import showing_progress
from trainbench.inference.result import TestRun
from trainbench.report.terminal import console
from trainbench.report.text import duration, printable

MAX_REQUESTS = 50_000_000
ATTEMPTS = 4  # how often a run is tried if it ends too soon, as the SUT is faster than expected
MAX_EXTENSION = 3  # the largest factor by which a Server run is lengthened at a time
FIRST_PROBE = 0.8  # the first probe's QPS, as a share of the Offline throughput
SAFE_LOAD = 0.9  # below this share of the Offline throughput, any backlog drains again
LATE_PER_PROBE = 2  # a probe is long enough to expect this many queries beyond the percentile
BACKOFFS = (0.95, 0.93, 0.9, 0.8, 0.7, 0.5)  # factors on the QPS after each full run that fails
NO_IMPROVEMENT = 0.95  # a latency or failure rate must fall below this ratio to count as better
OFFLINE_SLACK = 1.1  # LoadGen issues this many times the samples that the expected QPS asks for
SESSIONS_PER_USER = 2  # with one each, the load would fall as soon as the shortest session ends

Judge = Callable[[TestRun], str | None]  # returns why a test run failed, or None if it passed


def _failed_requests(run: TestRun) -> str | None:
    return slo.describe_failures(run.measurement) if run.measurement.failed else None


def _loadgen_problem(run: TestRun) -> str | None:
    if run.loadgen is None:
        return "LoadGen left no summary"
    if run.loadgen.errors:  # LoadGen may log an error and still say VALID
        return f"LoadGen logged an error: {run.loadgen.errors[0]}"
    return None if run.loadgen.valid else f"LoadGen says INVALID ({', '.join(run.loadgen.unmet)})"


class ScenarioRunner:
    """Runs variations of the `base` test on the node, and saves the logs of each in `folder`."""

    def __init__(self, pool: InferencePool, base: LoadTest, folder: Path, final_s: float) -> None:
        """`final_s` is the least duration of the benchmark's last test."""
        self.base, self._pool, self._folder, self._final_s = base, pool, folder, final_s
        self._console = console(stderr=True)
        self.runs: list[TestRun] = []
        self.outcomes: dict[str, Outcome] = {}  # by the name of the run
        self.service_times: list[ServiceTime] = []
        self._sample_count = 0  # known after the first test

    def run(
        self, kind: Kind, judge: Judge = _failed_requests, name: str = "", **changes: Any
    ) -> TestRun:
        """Run one test, the base test with `changes` to its settings, and print a line on it."""
        test = self.base.replace(kind=kind, **changes)
        if max(test.qps * test.duration_s, test.min_queries) > MAX_REQUESTS:
            raise BadInput(
                f"{test.qps:,.0f} requests a second for {test.duration_s:g} s are more than the "
                f"{MAX_REQUESTS:,} that a test can record. Lower duration_s."
            )
        name = f"{len(self.runs) + 1:02}-{name or kind}"
        self._warn_of_long_pass(test)
        is_final = kind == "trace" or test.duration_s == self._final_s
        with showing_progress(name, test, later_s=0 if is_final else self._final_s) as progress:
            outcome = self._pool.run(test, progress)
        (folder := self._folder / name).mkdir()
        for file, text in outcome.logs.items():
            write_atomically(folder / file, text)
        run = TestRun(name=name, measurement=outcome.measurement)
        if kind != "accuracy" and SUMMARY in outcome.logs and not run.measurement.given_up:
            run = run.replace(loadgen=read_summary(folder / SUMMARY))
        run = run.replace(problem=judge(run))
        self.runs.append(run)
        self.outcomes[name], self._sample_count = outcome, outcome.sample_count
        if kind == "repeats":
            self.service_times += outcome.service_times[::2]  # a repeat may have been cached
        elif kind != "accuracy":
            self.service_times += outcome.service_times
        line = printable(progress_line(run, test.limit))
        self._console.print(line, style="dim" if run.problem else None)
        return run

    def _warn_of_long_pass(self, test: LoadTest) -> None:
        if not (test.whole_passes and test.kind in ("server", "single_stream")):
            return
        samples = test.loaded_samples(self._sample_count)
        if samples / test.qps > max(2 * test.duration_s, OFFICIAL_DURATION_S):
            self._console.print(
                f"Each of the {samples:,} samples is sent at least once, which may take "
                f"{duration(samples / test.qps)}. Set system.loaded_samples=N to use only N."
            )

    def estimate_throughput(self, expected_qps: float, duration_s: float) -> TestRun:
        """Do a short Offline run. A server may refuse some requests without aborting it."""
        settings: dict[str, Any] = {"duration_s": duration_s, "max_failures": MAX_REQUESTS}
        for _ in range(ATTEMPTS):
            done = self.run("offline", name="throughput", qps=expected_qps, **settings)
            if not done.measurement.throughput:
                raise InfrastructureError(f"The system has stopped working: {done.problem}.")
            if done.measurement.failed or done.measurement.seconds > 0.75 * duration_s:
                break
            expected_qps = done.measurement.throughput
        return done

    def closed_loop(self, kind: Kind, expected_qps: float, duration_s: float) -> TestRun:
        """Run Offline, SingleStream or MultiStream.

        LoadGen fixes the number of queries from the expected QPS, so a run that ends too soon is
        repeated with a higher one.
        """
        query_size = self.base.samples_per_query if kind == "multi_stream" else 1
        min_queries = 1 if kind == "offline" else slo.queries_needed(1, self.base.limit.fraction)
        for _ in range(ATTEMPTS):
            done = self.run(
                kind,
                lambda run: _failed_requests(run) or _loadgen_problem(run),
                qps=expected_qps / query_size,
                duration_s=duration_s,
                min_queries=min_queries,
            )
            measured = done.measurement
            if done.passed or measured.failed or measured.seconds > 1.05 * duration_s:
                break
            expected_qps = max(expected_qps, measured.throughput) * 1.2
        return done

    def sessions(self, contents: Contents, duration_s: float) -> TestRun:
        """Play whole passes over the conversations, until the full load lasts for `duration_s`."""

        def judge(run: TestRun) -> str | None:
            if not run.measurement.failed and run.measurement.seconds < duration_s:
                return f"all users were busy for only {run.measurement.seconds:.3g} s"
            return _failed_requests(run) or _loadgen_problem(run)

        wanted: float = SESSIONS_PER_USER * self.base.system.concurrency
        for _ in range(ATTEMPTS):
            passes = math.ceil(wanted / contents.samples)
            done = self.run(
                "offline",
                judge,
                qps=(passes - 0.5) * contents.samples / duration_s / OFFLINE_SLACK,  # it rounds up
                duration_s=duration_s,
                min_queries=passes * contents.turns,
            )
            if done.measurement.failed or done.measurement.seconds >= duration_s:
                break
            wanted = 1.2 * passes * contents.samples * duration_s / done.measurement.seconds
        return done

    def server(
        self, qps: float, duration_s: float, safe_qps: float, *, is_user_qps: bool = False
    ) -> TestRun:
        """Do a full Server run, and lengthen it until early stopping passes it or it fails.

        A search stops lengthening sooner, because trying a lower QPS is quicker.
        """
        limit = self.base.limit

        def judge(run: TestRun) -> str | None:
            if violation := slo.slo_violation(run.measurement, limit, safe_qps):
                return violation
            if needed := slo.too_few_queries(run.measurement, limit):
                late = max(run.measurement.over.values())
                return f"with {late:,} late, early stopping needs {needed:,} requests"
            return _loadgen_problem(run)

        count = max(slo.queries_needed(0, limit.fraction), math.ceil(qps * duration_s))
        max_count = min(max(MAX_EXTENSION * count, int(qps * OFFICIAL_DURATION_S)), MAX_REQUESTS)
        if not is_user_qps:
            max_count = min(max_count, MAX_EXTENSION**2 * count)
        while True:
            done = self.run(
                "server",
                judge,
                qps=qps,
                duration_s=duration_s,
                min_queries=max(count, MIN_REQUESTS_FOR_GROWTH),
                max_failures=count // 2,
            )
            measured = done.measurement
            if slo.slo_violation(measured, limit, safe_qps) or measured.requests >= max_count:
                return done
            if not slo.too_few_queries(measured, limit):
                return done
            late = max(measured.over.values())
            next_max = min(MAX_EXTENSION * measured.requests, max_count)
            count = slo.queries_to_decide(late, measured.requests, limit.fraction, next_max)

    def search(
        self, offline_qps: float, ceiling: float, probe_s: float, duration_s: float
    ) -> TestRun:
        """Find the maximum QPS under the SLO with short probes, and confirm it with a full run."""
        limit, safe_qps = self.base.limit, SAFE_LOAD * offline_qps
        probes: list[TestRun] = []

        def probe(qps: float) -> slo.ProbeResult:
            count = max(round(LATE_PER_PROBE / (1 - limit.fraction)), math.ceil(qps * probe_s))
            done = self.run(
                "server",
                lambda run: slo.slo_violation(run.measurement, limit, safe_qps),
                name="probe",
                qps=qps,
                duration_s=probe_s,
                min_queries=max(count, MIN_REQUESTS_FOR_GROWTH),
                max_failures=math.ceil(count * (1 - limit.fraction)) + count // 10,
                whole_passes=False,  # a pass over a large data set would make the probe long
            )
            probes.append(done)
            if done.passed:
                return "pass"
            if len(probes) > 2 and _is_no_better(done.measurement, probes[-3].measurement):
                return "hopeless"
            return "fail"

        qps = slo.find_max_qps(probe, FIRST_PROBE * offline_qps, ceiling)
        if qps is None:
            return probes[-1]
        for backoff in BACKOFFS:
            if (done := self.server(qps, duration_s, safe_qps)).passed:
                break
            qps *= backoff
        return done


def _is_no_better(lower: Measurement, higher: Measurement) -> bool:
    """Whether a lower QPS did no better than a higher one, so that load is not the problem."""
    if lower.failed or higher.failed:
        return lower.failed / lower.requests >= NO_IMPROVEMENT * higher.failed / higher.requests > 0
    now, before = lower.times["latency"], higher.times["latency"]
    return now.mean >= NO_IMPROVEMENT * before.mean and now.tail >= NO_IMPROVEMENT * before.tail
