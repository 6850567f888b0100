"""One attempt at a run of a series: check the nodes, run it, and record how it ended."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from trainbench.config.benchmark import RUN_VARIABLE
from trainbench.config.file_kinds import is_script, is_script_or_settings
from trainbench.config.identity import differences
from trainbench.core.errors import BadInput, InfrastructureError, Stopped, TrainbenchError
from trainbench.core.findings import Finding
from trainbench.core.locks import owning
from trainbench.data.cache import Prepared
from trainbench.jobs.driver import stop_that_caused
from trainbench.launch.nodes import Failure
from trainbench.launch.protocol import Rendezvous, Task
from trainbench.network.probe import check_network
from trainbench.series import file_watch
from trainbench.series.attempt import Attempt, Outcome, Reads, finished
from trainbench.series.carried_state import (
    Period,
    cached_files,
    carried_files,
    meets_target_at_once,
)
from trainbench.series.changes import ACCEPT, FileChanges, SeriesInputs, refuse_changes
from trainbench.series.chosen_settings import choose
from trainbench.series.command import Launch
from trainbench.series.file_watch import NodeReport, WatchRequest
from trainbench.series.metering import metering
from trainbench.series.node import PreparedNode, PrepareRequest
from trainbench.series.plan import Plan
from trainbench.series.pool import TrainingPool
from trainbench.series.power_logs import measuring_power
from trainbench.series.published_settings import withheld_variables
from trainbench.series.recorder import Recorder
from trainbench.series.timestamps import start_on_node_ms

if TYPE_CHECKING:
    from trainbench.series.job import Series

UNKNOWN = "changed during the run"  # stands for the fingerprint of a file that was overwritten


def attempt_run(series: "Series", run: int) -> None:
    pool, records = series.pool, series.records
    attempt = records.new_attempt(run)
    outcome: Outcome = "failed"
    reason = recorder = watch = None
    meter_findings: list[Finding] = []
    try:
        resuming = not pool.has_run
        pool.survey_again()
        system, files, details = pool.system(), pool.user_files(), pool.surveys()[0].details
        if series.plan.data:
            pool.provide(series.plan.data)
        check_network(pool)
        attempt = attempt.replace(
            hosts=pool.nodes().hosts(), system=system, files=files, details=details
        )
        watch = InputWatch(pool, series.attempts(), series.plan.data)
        with owning(series.path / ".lock.system"):  # the tasks of an array may start together
            if not series.accepts_changes:
                _refuse_changes(series, attempt, watch, resuming=resuming)
            if series.plan.chooses_settings:
                choose(series, pool.surveys())
            records.save(attempt)
        plan = series.plan.replace(config=series.config_as_run())
        pool.has_run = True
        with (
            Recorder(records.folder_of(attempt)) as recorder,
            measuring_power(series, attempt, recorder, meter_findings),
            watch.watching(),
        ):
            timed_run(plan, run, pool, recorder, records.monitoring_file(attempt))
        if not recorder.is_over:
            raise InfrastructureError("The ranks exited without logging run_stop.")
    except (TrainbenchError, OSError) as error:
        cause = stop_that_caused(error, pool) or error
        outcome, reason = "interrupted" if isinstance(cause, Stopped) else "failed", str(cause)
        if recorder is None and not isinstance(error, InfrastructureError):
            reason = None  # nothing was tried, so no attempt is recorded
        if cause is error:
            raise
        raise cause from error
    finally:
        if watch and watch.reads:
            attempt = attempt.replace(reads=watch.reads)
            left_behind = _files_left_behind(series, attempt, watch.modified_at)
            attempt = attempt.replace(reads=watch.reads.replace(**left_behind))
        if recorder:  # the binding and NCCL's transport are known only now
            attempt = attempt.replace(system=pool.system(), findings=meter_findings)
        if recorder and recorder.is_over:
            records.save(attempt.replace(outcome="finished", reason=reason))
        elif reason:
            records.save(attempt.replace(outcome=outcome, reason=reason))


def _files_left_behind(
    series: "Series", current: Attempt, modified: dict[str, float]
) -> dict[str, list[str]]:
    benchmark, plan = series.config.benchmark, series.plan
    periods: list[Period] = []
    seems_trained = False
    for attempt in (current, *(other for other in series.attempts() if other.name != current.name)):
        with suppress(OSError, BadInput):  # a damaged log must not cost the run that has just ended
            log = series.attempt_log(attempt)
            if start_ms := start_on_node_ms(log):
                ended = attempt.reads.ended if attempt.reads else None
                periods.append((start_ms / 1000, ended or log.events[-1].time_ms / 1000))
            if attempt is current and not (plan.rcp and plan.rules.rcp_applies):
                seems_trained = meets_target_at_once(benchmark, log)
    return {
        "carried": carried_files(benchmark, modified, periods, seems_trained=seems_trained),
        "cached": cached_files(benchmark, modified, periods),
    }


def _refuse_changes(
    series: "Series", attempt: Attempt, watch: "InputWatch", *, resuming: bool
) -> None:
    if resuming and series.records.is_unrecorded():
        raise BadInput(
            f"The records of the finished runs are missing from {series.path / 'attempts'}, so it "
            f"is not known whether they ran on this system. Restore them, or {ACCEPT}."
        )
    input_changes = watch.changes(resuming=resuming)
    refuse_changes(series.plan, series.attempts(), attempt, input_changes, resuming=resuming)


def timed_run(
    plan: Plan, run: int, pool: TrainingPool, recorder: Recorder, monitoring_file: Path
) -> None:
    """Run the hooks, clear the page cache, and start the ranks."""
    spec, settings = plan.spec_of(run), plan.config.launcher
    env = {
        RUN_VARIABLE: spec.model_dump_json(),
        "TRAINBENCH_RUN_INDEX": str(run),
        "TRAINBENCH_SEED": str(spec.seed),
        **plan.config.submission.variables(),
    }
    with pool.between_hooks(env, recorder), metering(pool, recorder, monitoring_file) as ranks:
        method = "fadvise" if plan.data else "none"
        if settings.clear_cache:
            method = "command"
            pool.shell([settings.clear_cache], env, recorder)
        request = PrepareRequest(data=plan.data, evict=not settings.clear_cache)
        asked_at = time.monotonic()
        answers = pool.nodes().call("trainbench.series.node:prepare_run", request)
        nodes = [PreparedNode(**answer) for answer in answers]
        cleared = bool(settings.clear_cache) or all(node.evicted for node in nodes)
        recorder.add(
            "cache_clear", cleared, nodes[0].time_ms, method=method, series=plan.id, run=run
        )
        task = Task(
            processes=plan.config.local_ranks,
            prefix=settings.bind,
            env=env,
            rendezvous=Rendezvous(address=pool.address(), port=nodes[0].port),
        )
        ranks += pool.adapter.run(plan, Launch(pool, task, recorder, nodes, asked_at))


class InputWatch:
    """Has the nodes watch one attempt, and keeps what they saw in `reads`."""

    def __init__(self, pool: TrainingPool, earlier: list[Attempt], data: Prepared | None) -> None:
        self.reads: Reads | None = None
        # The modification times of the files that the attempt read before it wrote them.
        self.modified_at: dict[str, float] = {}
        self._pool, self._earlier = pool, SeriesInputs(earlier)
        self._series_started = min(
            (run.started.timestamp() for run in finished(earlier)), default=0
        )
        self._data_folder = data.folder if data else None
        self._expected = self._earlier.of_every_run()
        self._before = self.fingerprints(self._expected)

    def fingerprints(self, names: Iterable[str]) -> dict[str, str]:
        """The files' current fingerprints, each from the first node that has the file."""
        request = self._request()
        if not (request and (names := sorted(names))):
            return {}
        function = f"{file_watch.__name__}:fingerprints"
        answers = self._pool.nodes().call(function, request.replace(names=names))
        return {name: found[name] for found in reversed(answers) for name in found}

    def _variables(self, names: Iterable[str]) -> dict[str, dict[str, str]]:
        """The shell's variables on the first node, by the file that mentions them."""
        request = self._request()
        if not (request and (names := sorted(names))):
            return {}
        function = f"{file_watch.__name__}:variables"
        return dict(self._pool.nodes().call(function, request.replace(names=names))[0])

    def changes(self, *, resuming: bool) -> FileChanges:
        """The edited and the missing files that must keep this attempt from starting."""
        # One run is too little evidence to stop a running job. The result still shows the change.
        if not resuming and len(self._earlier.runs) < 2:
            return FileChanges(set(), set(), set())
        edited = {name for name, now in self._before.items() if now != self._expected[name]}
        if not resuming:  # between two runs, the command itself may have changed other files
            edited = {name for name in edited if is_script(Path(name))}
        variables = set[str]()
        if resuming and self._earlier.runs:
            unchanged = self._before.keys() - edited
            before, now = self._earlier.runs[-1].variables, self._variables(unchanged)
            for name in unchanged:
                variables |= {
                    change.key for change in differences(before.get(name, {}), now.get(name, {}))
                }
        return FileChanges(edited, self._expected.keys() - self._before.keys(), variables)

    @contextmanager
    def watching(self) -> Iterator[None]:
        request, nodes = self._request(), self._pool.nodes()
        if not request:
            yield
            return
        nodes.call(f"{file_watch.__name__}:start", request)
        try:
            yield
        except Failure:
            with suppress(Failure):  # a failed attempt may leave a cache that later ones read
                if nodes.last_task_ended_everywhere:
                    self._collect()
            raise
        self._collect()

    def _request(self) -> WatchRequest | None:
        """Return None if nothing is watched, as for built-in workloads and plans of format 1."""
        benchmark = self._pool.config.benchmark
        if not benchmark.user_files:
            return None
        env = self._pool.config.launcher.env | benchmark.env
        stated = {name for name in env if env[name] is not None}
        return WatchRequest(
            not_inherited=stated | withheld_variables(self._pool.config, os.environ),
            user_files=benchmark.user_files,
            outputs=benchmark.output_patterns,
            data_folder=self._data_folder,
            series_started=self._series_started,
        )

    def _collect(self) -> None:
        answers = self._pool.nodes().call(f"{file_watch.__name__}:stop")
        reports = [NodeReport.model_validate(answer) for answer in answers]
        read = {name: report.read[name] for report in reversed(reports) for name in report.read}
        written = {name for report in reports for name in report.written}
        written_first = {name for report in reports for name in report.written_first}
        recent = {name for report in reports for name in report.recent}
        known = self._earlier.latest().keys()
        generated = written_first - known
        # The user may yet edit generated settings, so they stay inputs for the runs that follow.
        outputs = {name for name in generated if not is_script_or_settings(Path(name))}
        outputs |= {name for report in reports for name in report.outputs}
        for name in (read.keys() & written) - written_first:
            read[name] = self._before.get(name, UNKNOWN)
        user_files = self._pool.config.benchmark.user_files
        assert user_files
        # New data files are not counted as added, since each seed may generate its own.
        added = {
            name
            for name in recent - known
            if is_script_or_settings(Path(name)) or Path(name).name in user_files.wanted
        }
        made = {name for report in reports for name in report.made}
        modified = {name: at for report in reports for name, at in report.modified.items()}
        self.modified_at = {name: modified[name] for name in modified.keys() - made}
        rewritten = {name for report in reports for name in report.rewritten} - made
        self.reads = Reads(
            files={name: read[name] for name in sorted(read.keys() - generated)},
            written=sorted(written - outputs),
            outputs=sorted(outputs),
            added=sorted(added),
            missing=sorted(self._expected.keys() - self._before.keys()),
            is_complete=all(report.is_complete for report in reports),
            variables=reports[0].variables,
            environment=reports[0].environment,
            reads_any_variable=reports[0].reads_any_variable,
            rewritten=sorted(rewritten),
            ended=max(report.ended for report in reports),
        )
