"""One benchmark from start to verdict: accuracy, compliance, then the scenario."""

import math
from typing import Any

from trainbench.config.inference import OFFICIAL_DURATION_S, Limit
from trainbench.core.errors import BadInput
from trainbench.core.files import expanded, sha256_of, write_atomically
from trainbench.core.findings import Finding, error, has_error, warning
from trainbench.inference.bench import Bench
from trainbench.inference.display import Narrator
from trainbench.inference.loadgen import checks
from trainbench.inference.loadgen.checks import Answers
from trainbench.inference.loadgen.logs import DETAIL, SUMMARY
from trainbench.inference.loadgen.metrics import SATURATED, figures_of, remarks
from trainbench.inference.loadgen.protocol import LoadTest, Outcome
from trainbench.inference.loadgen.scenarios import SAFE, FinishedRun, ScenarioRunner
from trainbench.inference.loadgen.slo import breach, is_decided, is_too_slow, queries_needed
from trainbench.inference.plan import TESTS, Benchmark
from trainbench.inference.result import (
    ANSWERS,
    SERVICES,
    InferenceResult,
    load_result,
    require_checks_passed,
)
from trainbench.inference.traffic import read_samples, read_trace
from trainbench.report.formats import csv_text
from trainbench.report.terminal import finding_line

PROBE_SHARE, SHORTEST_PROBE_S = 0.1, 2.0
ROUNDS = 10  # of requests in the throughput test, so that the last one does not weigh much
BETWEEN_QUERIES_S = 0.0001  # a guess at LoadGen's own time in SingleStream
# Warnings that leave something unproven, and with it the result provisional.
UNPROVEN = {
    "no_reference",
    "compliance_skipped",
    "too_few_requests",
    "short_answers",
    "short_prompts",
}


class Procedure:
    """Reads the user's files when it is made, so that bad ones are refused before any wait."""

    def __init__(self, benchmark: Benchmark) -> None:
        self.folder, self.config = benchmark.folder, benchmark.plan.config
        config, traffic = self.config, self.config.traffic
        self._findings: list[Finding] = []
        tell = self._findings.append
        self._trace = read_trace(traffic, tell) if traffic.trace else None
        self._samples = read_samples(traffic.data, tell) if traffic.data else None
        if self._samples and self._trace and self._trace.samples:
            raise BadInput(
                "The trace has lengths, from which prompts are made up, and traffic.data has "
                "prompts too. Drop traffic.data, or the trace's columns of lengths."
            )
        self._reference: Answers | None = None
        if earlier := config.accuracy.reference_run:
            if not (path := expanded(earlier) / ANSWERS).is_file():
                raise BadInput(f"accuracy.reference_run should be a folder with an {ANSWERS}.")
            require_checks_passed(load_result(path.parent), "be a reference")
            self._reference = Answers.load(path)
        self._probe_s = min(
            max(config.duration_s * PROBE_SHARE, SHORTEST_PROBE_S), config.duration_s
        )
        length_s = self._trace.arrivals[-1] if self._trace else config.duration_s
        self._is_short = length_s < OFFICIAL_DURATION_S
        self._basis = {"scenario": config.scenario, "accuracy": f"{config.accuracy.target:g}"}
        self._basis["limit"] = "none" if config.scenario == "offline" else str(config.limit)
        self._basis["arrivals"] = "LoadGen"
        if config.has_arrivals and not traffic.trace:
            self._basis["rate"] = "given" if config.qps else "searched"
        if traffic.trace:
            self._basis["arrivals"] = f"{sha256_of(traffic.trace)[:12]} x {traffic.trace_speed:g}"
        if config.scenario == "multi_stream":
            self._basis["samples_per_query"] = str(config.samples_per_query)
        self._figures: dict[str, Any] = {}
        self._steps: ScenarioRunner | None = None
        self._final: FinishedRun | None = None

    @property
    def has_begun(self) -> bool:
        return "style" in self._figures  # the system's accuracy run is done

    def run(self, bench: Bench, narrator: Narrator) -> None:
        config, system = self.config, self.config.system
        for finding in self._findings:  # about the user's files, so worth knowing before the wait
            narrator.say(finding_line(finding))
        base = LoadTest(
            kind="accuracy",
            system=system,
            traffic=config.traffic,
            samples=self._samples,
            limit=config.limit,
            whole_passes=True,
            samples_per_query=config.samples_per_query,
            device=config.device,
            seed=config.seed,
            is_local=bool(system.serve) or not system.options.get("url"),
        )
        self._steps = steps = ScenarioRunner(bench, base, self.folder / TESTS, narrator)
        self._figures["node"] = bench.describe()
        self._basis["version"] = "LoadGen " + self._figures["node"]["loadgen"].rpartition(".")[0]
        if system.reference is not None and not (
            self._reference or config.accuracy.reference_score
        ):
            with bench.serving(system.as_reference()) as reference:
                done = steps.run("reference", "accuracy", system=reference, limit=Limit())
            if not done.passed:
                raise BadInput(f"The reference does not work: {done.step.problem}.")
            self._reference = Answers.of(done.outcome)
        with bench.serving(system) as served:
            steps.base = base.replace(system=served)
            # The user's samples cannot always be made new, and a cache may outlive a process.
            unloaded = self._test_caching(steps) if self._samples else None
            untimed = self._gate(steps)
            if not self._samples and self._is_clean():
                unloaded = self._test_caching(steps)
            if self._is_clean():
                self._measure(steps, untimed, unloaded)

    def _is_clean(self) -> bool:
        return not has_error(self._findings)

    def _gate(self, steps: ScenarioRunner) -> Outcome:
        step, outcome = steps.run("accuracy", "accuracy")
        self._figures["style"], self._basis["traffic"] = outcome.style, outcome.data[:12]
        if step.problem:
            advice = " If the server is overloaded, lower system.concurrency."
            message = f"In the accuracy run {step.problem}.{advice * (outcome.style == 'stream')}"
            self._findings.append(error("failed_requests", message))
            return outcome
        (answers := Answers.of(outcome)).save(self.folder / ANSWERS)
        gate, findings = checks.gate(answers, self._reference, outcome.labels, self.config.accuracy)
        self._figures["accuracy"] = gate
        self._findings += findings
        if gate.percent is None:
            message = (
                "There is no reference, so accuracy is not gated. Set system.reference, "
                "accuracy.reference_run or accuracy.reference_score."
            )
            self._findings.append(warning("no_reference", message))
        return outcome

    def _test_caching(self, steps: ScenarioRunner) -> FinishedRun | None:
        if not self.config.compliance:
            self._findings.append(warning("compliance_skipped", "No compliance test was run."))
            return None
        step, outcome = done = steps.run("repeats", "repeats")
        if step.problem:
            self._findings.append(error("failed_requests", f"One at a time, {step.problem}."))
        else:
            self._findings += checks.caching(outcome)
        return done

    def _measure(
        self, steps: ScenarioRunner, untimed: Outcome, unloaded: FinishedRun | None
    ) -> None:
        config, qps = self.config, untimed.measurement.throughput
        timed: list[FinishedRun] = []
        if config.has_arrivals or self._probe_s < config.duration_s / 2:
            quickest = min(service.seconds for service in untimed.services)
            searches = config.has_arrivals and not (config.qps or self._trace)
            rounds = ROUNDS if searches and untimed.style == "stream" else 0
            length_s = max(self._probe_s, rounds * quickest)
            timed.append(steps.throughput(qps, length_s))
            self._figures["offline_qps"] = qps = timed[0].step.measurement.throughput
        if self._trace:
            final = self._replay(steps, qps)
        elif config.has_arrivals:
            final = self._serve(steps, qps, untimed, unloaded)
        else:
            assert config.scenario not in ("server", "interactive")
            if config.scenario == "single_stream":
                # This rate sets the run's length, and Offline's is far higher. Without a
                # measurement of single requests, the first attempt is the shortest possible.
                qps = 1 / config.duration_s
                if unloaded:
                    qps = 1 / (unloaded.step.measurement.times["latency"].mean + BETWEEN_QUERIES_S)
            final = steps.closed(config.scenario, qps, config.duration_s)
        self._final = final
        if final.step.problem:
            self._findings.append(error("scenario", f"In {final.step.name}, {final.step.problem}."))
        if not (self._trace and self._trace.samples):  # its prompts are not the accuracy run's
            timed.append(final)
        if config.compliance:
            least, metric = config.system.agreement, config.accuracy.metric
            found = (
                checks.timed_answers(
                    d.outcome.answers, Answers.of(untimed), untimed.labels, least, metric
                )
                for d in timed
            )
            self._findings += next(filter(None, found), [])

    def _serve(
        self,
        steps: ScenarioRunner,
        offline_qps: float,
        untimed: Outcome,
        unloaded: FinishedRun | None,
    ) -> FinishedRun:
        config = self.config

        def full_run(qps: float) -> FinishedRun:
            return steps.server(qps, config.duration_s, SAFE * offline_qps, insist=bool(config.qps))

        if config.qps:
            return full_run(config.qps)
        if unloaded and (problem := is_too_slow(unloaded.step.measurement, config.limit)):
            done = FinishedRun(unloaded.step.replace(problem=problem), unloaded.outcome)
        else:
            # Offline holds only so many requests open, and a server may do better with more.
            # In a short run, though, an overload would pass for that.
            ceiling = offline_qps
            if untimed.style == "stream":
                ceiling *= SATURATED if self._is_short else math.inf
            done = steps.peak(offline_qps, ceiling, self._probe_s, full_run)
        if not done.passed:
            self._findings.append(error("no_rate", f"No rate was found that holds {config.limit}."))
        return done

    def _replay(self, steps: ScenarioRunner, offline_qps: float) -> FinishedRun:
        assert self._trace
        limit, (arrivals, samples) = self.config.limit, self._trace
        # With lengths of its own, the trace is other work than the Offline run did.
        safe_qps = 0 if samples else SAFE * offline_qps
        if not self._is_short and limit.seconds.keys() != {"tpot"}:
            safe_qps = math.inf  # in a long trace, a backlog that matters breaks the bound
        done = steps.run(
            "trace",
            "trace",
            lambda step: breach(step.measurement, limit, safe_qps),
            arrivals=arrivals,
            samples=samples or self._samples,
            min_queries=len(arrivals),
            tolerated_failures=len(arrivals) // 2,
        )
        message = "The arrivals are the trace's and not LoadGen's, so this is no MLPerf scenario."
        for length in ("prompt_tokens", "output_tokens") if done.outcome.style != "predict" else ():
            if not (samples and getattr(samples[0], length)):
                message += f" The trace has no {length}, so those are the traffic's."
        self._findings.append(Finding(level="note", code="not_loadgen", message=message))
        if done.passed and not is_decided(measured := done.step.measurement, limit):
            needed = queries_needed(max(measured.over.values()), limit.fraction)
            message = (
                f"The trace has {measured.requests:,} requests, and it takes {needed:,} to show "
                f"with confidence that p{limit.percentile:g} holds."
            )
            self._findings.append(warning("too_few_requests", message))
        return done

    def result(self, interruption: BaseException | None = None) -> InferenceResult:
        """Also writes the files that stand beside it."""
        config, steps = self.config, self._steps.steps if self._steps else []
        findings, figures = list(self._findings), dict(self._figures)
        if interruption:
            findings.append(error("unfinished", str(interruption)))
        if self._steps and self._steps.services:
            rows = [service._asdict() for service in self._steps.services]
            write_atomically(self.folder / SERVICES, csv_text(rows))
        if self._is_short:
            message = f"The run was shortened from MLPerf's {OFFICIAL_DURATION_S} s."
            findings.append(warning("shortened", message))
        if final := self._final:
            for name in final.outcome.logs.keys() & {SUMMARY, DETAIL}:
                write_atomically(self.folder / name, final.outcome.logs[name])
            findings += remarks(config, final.step, steps)
            figures["client_bottleneck"] = any(f.code == "client_bottleneck" for f in findings)
        verdict = "provisional" if UNPROVEN & {f.code for f in findings} else "valid"
        if not final or has_error(findings):
            verdict = "invalid"
        else:
            figures |= figures_of(config, final.step, figures.get("offline_qps"))
        return InferenceResult(
            name=config.name,
            scenario=config.scenario,
            verdict=verdict,
            source="trace" if self._trace else "loadgen",
            shortened=self._is_short,
            findings=findings,
            basis=self._basis,
            final=final and final.step,
            steps=steps,
            config=config,
            **figures,
        )
