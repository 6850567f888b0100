"""The sequence of tests in a benchmark: the accuracy check, compliance tests, then the scenario."""

import math
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Any

from trainbench.config.inference import OFFICIAL_DURATION_S, Limit, System
from trainbench.core.errors import BadInput
from trainbench.core.files import expanded, sha256_of, write_atomically
from trainbench.core.findings import Finding, error, has_error, note, warning
from trainbench.inference.dataset import Contents, Scoring
from trainbench.inference.division import division_of, require_none
from trainbench.inference.job import InferenceJob
from trainbench.inference.loadgen import slo
from trainbench.inference.loadgen.accuracy import Answers, check_accuracy
from trainbench.inference.loadgen.compliance import (
    check_caching,
    check_duplicates,
    check_timed_answers,
    check_timed_caching,
    check_timed_lengths,
)
from trainbench.inference.loadgen.logs import DETAIL, SUMMARY
from trainbench.inference.loadgen.metrics import MAX_SERVER_TO_OFFLINE, caveats, metrics_of
from trainbench.inference.loadgen.protocol import LoadTest, Outcome
from trainbench.inference.loadgen.scenarios import SAFE_LOAD, ScenarioRunner
from trainbench.inference.pool import InferencePool
from trainbench.inference.result import (
    ANSWERS,
    SERVICES,
    TESTS,
    AccuracyCheck,
    InferenceResult,
    TestRun,
    edited_files,
    load_result,
    require_checks_passed,
)
from trainbench.inference.system_files import system_files
from trainbench.inference.targets import (
    TOKENS,
    check_targets,
    needs_reference,
    require_known_scores,
)
from trainbench.inference.traffic import read_samples, read_trace
from trainbench.report.formats import csv_text
from trainbench.report.terminal import print_finding

PROBE_SHARE, MIN_PROBE_S = 0.1, 2.0  # a probe's share of a full run, and its minimum length
# A server's Offline run lasts this many request latencies, so that its ramp-down hardly counts.
OFFLINE_ROUNDS = 10
LOADGEN_OVERHEAD_S = 0.0001  # a guess at LoadGen's own time between SingleStream queries
# The codes of the warnings that make a result provisional.
PROVISIONAL = {
    "no_reference",
    "constant_answers",
    "compliance_skipped",
    "too_few_requests",
    "short_answers",
    "short_prompts",
    "files_changed",
    "other_metric",
}


class Procedure:
    """Runs one benchmark. The constructor reads the user's files, so bad input fails early."""

    def __init__(self, benchmark: InferenceJob) -> None:
        self.folder, self.config = benchmark.path, benchmark.plan.config
        config, traffic = self.config, self.config.traffic
        self._findings: list[Finding] = []
        self._trace = read_trace(traffic, self._findings.append) if traffic.trace else None
        self._samples = read_samples(traffic.data, self._findings.append) if traffic.data else None
        if config.dataset and self._trace and self._trace.samples:
            raise BadInput("The preset has its own data set. Drop the trace's token counts.")
        path = config.dataset and config.dataset.path
        if path and config.launcher.kind != "ray" and not path.exists():
            raise BadInput(f"dataset.path is {path}, which does not exist.")
        if self._samples and self._trace and self._trace.samples:
            raise BadInput(
                "The trace has token counts, from which prompts are generated, and traffic.data "
                "has prompts too. Drop traffic.data, or the trace's columns of token counts."
            )
        self._reference: Answers | None = None
        self._reference_models: list[str] = []  # set if the system's server is the reference's too
        if reference_run := config.accuracy.reference_run:
            if not (path := expanded(reference_run) / ANSWERS).is_file():
                raise BadInput(f"accuracy.reference_run should be a folder with an {ANSWERS}.")
            require_checks_passed(load_result(path.parent), "be a reference")
            self._reference = Answers.load(path)
        self._probe_s = min(max(config.duration_s * PROBE_SHARE, MIN_PROBE_S), config.duration_s)
        self._final_s = self._trace.arrivals[-1] if self._trace else config.duration_s
        self._is_shortened = self._final_s < OFFICIAL_DURATION_S
        self._basis = self._basis_from_config()
        self._fields: dict[str, Any] = {}  # the fields of the result that are known so far
        self._runner: ScenarioRunner | None = None
        self._final: TestRun | None = None
        self._timed_tokens: float | None = None  # set if timed runs have samples of their own
        plan, self._accepts_changes = benchmark.plan, benchmark.accepts_changes
        self._find_files = partial(system_files, config.system, plan.sources, plan.config_dirs)
        self._departures = list(plan.departures)
        self._files: dict[str, str] = {}  # their fingerprints before the first test

    def _basis_from_config(self) -> dict[str, str]:
        config, traffic = self.config, self.config.traffic
        basis = {
            "scenario": config.scenario,
            "accuracy": f"{config.accuracy.target:g}",
            "limit": "none" if config.scenario == "offline" else str(config.limit),
            "arrivals": "LoadGen",
        }
        if traffic.trace:
            basis["arrivals"] = f"{sha256_of(traffic.trace)[:12]} x {traffic.trace_speed:g}"
        elif config.has_arrivals:
            basis["rate"] = "given" if config.qps else "searched"
        if config.scenario == "multi_stream":
            basis["samples_per_query"] = str(config.samples_per_query)
        return basis

    @property
    def has_begun(self) -> bool:
        """Whether the SUT's accuracy run has finished, so that there is a result worth keeping."""
        return "style" in self._fields

    def check_files(self, finished: Sequence[InferenceResult]) -> None:
        """Refuse a system that has changed since the other benchmarks of its sweep were run."""
        self._files = self._find_files()
        if edited := edited_files(self._files, finished):
            message = f"{', '.join(edited)} changed since the sweep's other benchmarks were run."
            if not self._accepts_changes:
                raise BadInput(f"{message} Restore it, or resume with --accept-changes.")
            self._findings.append(warning("files_changed", message))

    def run(self, pool: InferencePool) -> None:
        config, system = self.config, self.config.system
        for finding in self._findings:  # show problems with the user's files before the long wait
            print_finding(finding)
        base = LoadTest(
            kind="accuracy",
            system=system,
            traffic=config.traffic,
            samples=self._samples,
            dataset=config.dataset,
            sampling=config.sampling,
            limit=config.limit,
            whole_passes=True,
            samples_per_query=config.samples_per_query,
            device=config.device,
            seed=config.seed,
            measure_energy=bool(system.serve) or not system.is_server,
        )
        self._runner = runner = ScenarioRunner(pool, base, self.folder / TESTS, self._final_s)
        self._fields["node"] = node = pool.describe()
        self._basis["version"] = "LoadGen " + node["loadgen"].rpartition(".")[0]
        has_reference = bool(self._reference or config.accuracy.reference_score)
        contents = self._read_dataset(pool) if config.dataset else None
        requests = (contents.turns or contents.samples) if contents else 1  # for the time left
        if contents:
            has_reference |= not needs_reference(config.accuracy)
        # Samples that cannot be altered are new to a cache only in the first test, since a cache
        # may outlive its process. A server's synthetic prompts can always be altered.
        has_sessions = bool(contents and contents.turns)
        tests_first = self._samples or config.dataset or not system.is_server
        unloaded = None
        if tests_first and not (system.serve or has_sessions):
            unloaded = self._test_caching(runner)
        names_model = not has_reference and system.shares_server_with_reference
        if system.reference is not None and not has_reference:
            with pool.serving(system.as_reference()) as reference:
                done = runner.run(
                    "accuracy",
                    name="reference",
                    system=reference,
                    limit=Limit(),
                    min_queries=requests,
                    names_model=names_model,
                )
            if not done.passed:
                raise BadInput(f"The reference does not work: {done.problem}.")
            self._reference = Answers.of(runner.outcomes[done.name])
            self._reference_models = runner.outcomes[done.name].models
        with pool.serving(system) as served:
            runner.base = base.replace(system=served)
            if contents and contents.turns:
                runner.base = runner.base.replace(names_model=names_model)
                self._run_sessions(runner, pool, contents)
                self._check_speculation(pool, served)
                return
            if tests_first and system.serve:
                unloaded = self._test_caching(runner)
            answered = runner.run("accuracy", min_queries=requests, names_model=names_model)
            accuracy_run = self._check_accuracy(answered, runner, pool)
            self._check_speculation(pool, served)
            if not tests_first and not has_error(self._findings):
                unloaded = self._test_caching(runner)
            if not has_error(self._findings):
                self._run_scenario(runner, pool, accuracy_run, unloaded)

    def _read_dataset(self, pool: InferencePool) -> Contents:
        config = self.config
        assert config.dataset
        contents = pool.read_dataset(config.dataset)
        if contents.score_names:
            require_known_scores(config.accuracy.targets, [*contents.score_names, TOKENS])
        self._findings += contents.findings
        self._timed_tokens = contents.timed_tokens
        rules = config.preset and config.preset.rules
        if rules and contents.samples != rules.samples:
            found = f"the data set has {contents.samples:,} samples, and not {rules.samples:,}"
            require_none(config, [found])
            self._departures.append(found)
        if contents.turns and (config.scenario != "offline" or config.system.loaded_samples):
            raise BadInput(
                "All sessions are played, by system.concurrency users at a time. Use "
                "scenario=offline, without system.loaded_samples."
            )
        return contents

    def _run_sessions(
        self, runner: ScenarioRunner, pool: InferencePool, contents: Contents
    ) -> None:
        """As in MLPerf, the timed answers are the ones that are scored.

        There is no test for caching: a session may use a prefix cache, and no prompt is sent twice.
        """
        self._final = final = runner.sessions(contents, self.config.duration_s)
        self._fields["style"] = runner.outcomes[final.name].style
        if final.passed:
            self._check_accuracy(final, runner, pool)
        else:
            self._findings.append(error("scenario", f"In {final.name}, {final.problem}."))

    def _check_speculation(self, pool: InferencePool, served: System) -> None:
        config = self.config
        rules = config.preset and config.preset.rules
        is_forbidden = rules and config.scenario not in rules.speculative_decoding
        if is_forbidden and served.is_server and (evidence := pool.find_speculation(served)):
            message = (
                f"The server uses speculative decoding: {evidence}. MLPerf's closed division "
                f"forbids that in the {config.scenario} scenario of this benchmark."
            )
            level = error if config.division in ("closed", "network") else warning
            self._findings.append(level("speculative_decoding", message))
            self._departures.append("the server uses speculative decoding")

    def _check_accuracy(self, run: TestRun, runner: ScenarioRunner, pool: InferencePool) -> Outcome:
        outcome = runner.outcomes[run.name]
        self._fields["style"], self._basis["traffic"] = outcome.style, outcome.samples_digest[:12]
        if outcome.files_digest:
            self._basis["traffic files"] = outcome.files_digest
        if run.problem:
            message = f"In the accuracy run {run.problem}."
            if outcome.style == "stream":
                message += " If the server is overloaded, lower system.concurrency."
            self._findings.append(error("failed_requests", message))
            return outcome
        answers, settings = Answers.of(outcome), self.config.accuracy
        answers.save(self.folder / ANSWERS)
        if self._reference and self._reference.data != answers.data:
            raise BadInput(
                "The reference answered other samples. Give both the same traffic and seed."
            )
        cause = "There is no reference"
        if shared := [name for name in outcome.models if name in self._reference_models]:
            cause = f"The server answered for both the system and its reference with {shared[-1]}"
            self._reference = None
        if self.config.dataset:
            check, findings = self._check_targets(answers, pool)
            lacks_reference = needs_reference(settings) and not self._reference
        else:
            check, findings = check_accuracy(answers, self._reference, outcome.labels, settings)
            lacks_reference = check.percent is None
        self._fields["accuracy"] = check
        self._findings += findings
        if lacks_reference:
            known = "targets.NAME.reference" if self.config.dataset else "reference_score"
            key = "system.reference.url" if shared else "system.reference"
            message = (
                f"{cause}, so accuracy is not checked. Set {key}, "
                f"accuracy.reference_run or accuracy.{known}."
            )
            self._findings.append(warning("no_reference", message))
        return outcome

    def _check_targets(
        self, answers: Answers, pool: InferencePool
    ) -> tuple[AccuracyCheck, list[Finding]]:
        def scores_of(answers: Answers) -> dict[str, float]:
            assert self.config.dataset
            indices = list(range(len(answers.values)))
            request = Scoring(dataset=self.config.dataset, indices=indices, outputs=answers.values)
            length = {TOKENS: fmean(answers.tokens)} if any(answers.tokens) else {}
            return length | pool.score(request)

        of_reference = scores_of(self._reference) if self._reference else {}
        return check_targets(scores_of(answers), of_reference, self.config.accuracy)

    def _test_caching(self, runner: ScenarioRunner) -> TestRun | None:
        """Test for caching. This sends one request at a time, so it also gives unloaded latency."""
        if not self.config.compliance:
            self._findings.append(warning("compliance_skipped", "No compliance test was run."))
            return None
        done = runner.run("repeats")
        outcome, system = runner.outcomes[done.name], self.config.system
        if not done.passed:
            message = f"In the test for caching, {done.problem}."
            if not outcome.unaltered:
                message += " This test alters each input slightly, so that no cache has seen it."
            self._findings.append(error("failed_requests", message))
            return done
        self._findings += (found := check_caching(outcome))
        may_cache = system.is_server or not system.target.startswith("trainbench.")
        if outcome.unaltered and may_cache and not found:
            message = (
                f"The test for caching could not use new samples, because {outcome.unaltered}. So "
                "it cannot rule out a cache that was filled before it, such as one on disk."
            )
            self._findings.append(note("unaltered_samples", message))
        return done

    def _run_scenario(
        self,
        runner: ScenarioRunner,
        pool: InferencePool,
        accuracy_run: Outcome,
        unloaded: TestRun | None,
    ) -> None:
        config, qps = self.config, accuracy_run.measurement.throughput
        timed: list[TestRun] = []  # the runs whose answers must match the accuracy run's
        if config.has_arrivals or self._probe_s < config.duration_s / 2:
            length_s = self._probe_s
            if accuracy_run.style == "stream" and slo.searches_for_qps(config):
                fastest_s = min(request.seconds for request in accuracy_run.service_times)
                length_s = max(length_s, OFFLINE_ROUNDS * fastest_s)
            timed.append(runner.estimate_throughput(qps, length_s))
            self._fields["offline_qps"] = qps = timed[0].measurement.throughput
        if self._trace:
            final = self._replay_trace(runner, qps)
        elif config.qps:
            final = runner.server(config.qps, config.duration_s, SAFE_LOAD * qps, is_user_qps=True)
        elif config.scenario == "server" or config.scenario == "interactive":
            final = self._search(runner, qps, unloaded)
        else:
            if config.scenario == "single_stream":
                # The expected QPS sets the length of the run, and Offline's is far too high. If
                # single requests were not timed, start with the shortest possible run.
                qps = 1 / config.duration_s
                if unloaded:
                    qps = 1 / (unloaded.measurement.times["latency"].mean + LOADGEN_OVERHEAD_S)
            final = runner.closed_loop(config.scenario, qps, config.duration_s)
        self._final = final
        if not final.passed:
            self._findings.append(error("scenario", f"In {final.name}, {final.problem}."))
        # A search may end with the test for caching. Its samples are its own, as a trace's may be.
        is_unloaded = unloaded and final.name == unloaded.name
        if not (is_unloaded or (self._trace and self._trace.samples)):
            timed.append(final)
            if not config.system.target.startswith("trainbench."):  # ours compute every input
                outcome = runner.outcomes[final.name]
                self._findings += check_duplicates(outcome, self._distinct_samples(outcome))
        if unloaded:  # the compliance tests are on
            for outcome in (runner.outcomes[run.name] for run in timed):
                if self._timed_tokens:
                    findings = check_timed_lengths(outcome, self._timed_tokens, config)
                else:
                    findings = check_timed_answers(outcome, accuracy_run, config, pool.score_groups)
                findings += check_timed_caching(outcome, runner.outcomes[unloaded.name])
                if findings:
                    self._findings += findings
                    break

    def _distinct_samples(self, timed: Outcome) -> int:
        """A table may repeat a row. Samples without an input get synthetic ones, which differ."""
        inputs = {str(sample.input) for sample in self._samples or () if sample.input is not None}
        count = len(inputs) or timed.sample_count
        return min(count, self.config.system.loaded_samples or count)

    def _search(
        self, runner: ScenarioRunner, offline_qps: float, unloaded: TestRun | None
    ) -> TestRun:
        limit = self.config.limit
        if unloaded and (problem := slo.violation_without_load(unloaded.measurement, limit)):
            done = unloaded.replace(problem=problem)
        else:
            # Offline caps the requests in flight, so a server may exceed its throughput. A short
            # run cannot tell that from an overload, so only a full-length search may go far above.
            ceiling = offline_qps
            if self._fields["style"] == "stream":
                ceiling *= MAX_SERVER_TO_OFFLINE if self._is_shortened else math.inf
            done = runner.search(offline_qps, ceiling, self._probe_s, self.config.duration_s)
        if not done.passed:
            self._findings.append(error("no_rate", f"No QPS was found that meets the SLO {limit}."))
        return done

    def _replay_trace(self, runner: ScenarioRunner, offline_qps: float) -> TestRun:
        assert self._trace
        limit, (arrivals, samples) = self.config.limit, self._trace
        # The Offline throughput says nothing about a trace that has its own token counts.
        safe_qps = 0 if samples else SAFE_LOAD * offline_qps
        if not self._is_shortened and limit.seconds.keys() != {"tpot"}:
            safe_qps = math.inf  # in a long trace, any backlog that matters violates the bound
        done = runner.run(
            "trace",
            lambda run: slo.slo_violation(run.measurement, limit, safe_qps),
            arrivals=arrivals,
            samples=samples or self._samples,
            min_queries=len(arrivals),
            max_failures=len(arrivals) // 2,
        )
        message = "The arrivals come from the trace and not LoadGen, so this is no MLPerf scenario."
        for length in ("prompt_tokens", "output_tokens"):
            if self._fields["style"] != "predict" and not (samples and getattr(samples[0], length)):
                message += f" The trace has no {length}, so they come from the traffic settings."
        self._findings.append(note("not_loadgen", message))
        if done.passed and (needed := slo.too_few_queries(done.measurement, limit)):
            message = (
                f"The trace has {done.measurement.requests:,} requests, and it takes {needed:,} to "
                f"show with confidence that p{limit.percentile:g} meets the SLO."
            )
            self._findings.append(warning("too_few_requests", message))
        return done

    def result(self, interruption: BaseException | None = None) -> InferenceResult:
        """Return the result so far, and write the service times and the final LoadGen logs."""
        config, runner, final = self.config, self._runner, self._final
        runs = runner.runs if runner else []
        findings, fields = list(self._findings), dict(self._fields)
        if interruption:
            findings.append(error("unfinished", str(interruption)))
        if runner and runner.service_times:
            rows = [request._asdict() for request in runner.service_times]
            write_atomically(self.folder / SERVICES, csv_text(rows))
        if self._is_shortened:
            message = f"The run was shortened from MLPerf's {OFFICIAL_DURATION_S} s."
            findings.append(warning("shortened", message))
        if runner and final:
            for name, text in runner.outcomes[final.name].logs.items():
                if name in (SUMMARY, DETAIL):
                    write_atomically(self.folder / name, text)
            findings += caveats(config, final, runs)
        fields["files"] = dict(sorted(self._files.items() & self._find_files().items()))
        if written := sorted(self._files.keys() - fields["files"].keys()):
            message = f"{', '.join(written)} changed during the tests, and is taken for an output."
            findings.append(note("files_written", message))
        fields["division"] = division_of(config, self._departures)
        if config.dataset and config.preset and config.preset.rules and self._departures:
            message = f"This is in the open division, because {'; '.join(self._departures)}."
            findings.append(note("open_division", message))
        elif config.preset and not config.dataset:
            message = f"Without dataset.path, preset={config.preset.name} gave only its SLO."
            findings.append(note("open_division", message))
        codes = {finding.code for finding in findings}
        if not final or has_error(findings):
            verdict = "invalid"
        else:
            verdict = "provisional" if codes & PROVISIONAL else "valid"
            fields |= metrics_of(config, final, fields.get("offline_qps"))
        return InferenceResult(
            name=config.name,
            scenario=config.scenario,
            verdict=verdict,
            source="trace" if self._trace else "loadgen",
            shortened=self._is_shortened,
            client_bottleneck="client_bottleneck" in codes,
            findings=findings,
            basis=self._basis,
            final=final,
            steps=runs,
            config=config,
            **fields,
        )
