"""The `accept` job. Its one unit makes a cycle of all checks or, in a burn-in, many cycles.

accept_plan.json   the plan, frozen before the nodes start
progress.json      the nodes, and the faults that have been found so far
cycles/N.json      what each finished cycle measured
accept.json        the result, derived from the above, with report.html and expected.yaml
"""

from functools import cached_property
from pathlib import Path

from trainbench.config.launcher import Resources
from trainbench.config.schema import Config
from trainbench.core.errors import InfrastructureError
from trainbench.core.files import REPORT, write_atomically
from trainbench.health.figures import TABLE_FILE, table_text, value_text
from trainbench.health.fleet import PROGRESS_FILE, AcceptancePool, Fleet, Journal, on_nodes
from trainbench.health.plan import AcceptPlan, draft_plan
from trainbench.health.result import Acceptance, Cycle, Progress
from trainbench.health.verdict import acceptance_of
from trainbench.jobs.job import Job
from trainbench.jobs.plan import Request
from trainbench.launch.launcher import launcher_of
from trainbench.report.document import Document
from trainbench.report.live import Display
from trainbench.report.text import duration, plural
from trainbench.tracking.record import Record, findings_tag


class Accept(Job[AcceptPlan]):
    kind, unit = "accept", "check"
    total = 1
    plan_name, plan_type = "accept_plan.json", AcceptPlan
    own_files = ("cycles", PROGRESS_FILE, Acceptance.file_name, TABLE_FILE, REPORT)

    @classmethod
    def draft(cls, request: Request) -> "Accept":
        return cls(*draft_plan(request))

    def heading(self) -> str:
        config, seconds = self.plan.config, self.plan.options.duration
        burn_in = f", as a burn-in of {duration(seconds)}" if seconds else ""
        ranks = plural(config.local_ranks, "rank")
        return f"accept: {plural(config.nodes, 'node')} with {ranks} on {config.device}{burn_in}"

    def estimates(self) -> list[str]:
        return [
            f'Expected of "{one.kind}": {one.figure} {value_text(one.figure, one.value)}'
            for one in self.plan.site_entries
        ]

    @property
    def state(self) -> Progress:
        return Progress() if self.draft_plan else Journal(self.path).progress

    @property
    def resources(self) -> Resources:
        """Once the nodes are known, a resumed job asks for those of them that still work."""
        asked = self.amendment().applied_to(self.plan.config.resources)
        return launcher_of(asked).surviving_failures(self.state.remaining_hosts)

    @cached_property
    def pool(self) -> AcceptancePool:
        return AcceptancePool(self._allocation, self.plan.sources)

    def _allocation(self) -> Config:
        resources = self.resources
        # The cycle applies these settings itself, so that its short training does not do so again.
        launcher = resources.launcher.replace(before_run=[], after_run=[], min_busbw=None)
        return on_nodes(self.plan.config, resources.nodes).replace(launcher=launcher)

    # The work

    def remaining(self) -> list[int]:
        state = self.state
        is_long_enough = state.cycles and state.seconds >= (self.plan.options.duration or 0)
        return [] if is_long_enough or (state.hosts and not state.remaining_hosts) else [0]

    def run_unit(self, unit: int) -> None:
        while self.remaining():
            try:
                self._run_cycle()
            except InfrastructureError as error:
                if not self.gives_up_failed_nodes(str(error)):
                    raise
                self.pool.close()

    def _run_cycle(self) -> None:
        from trainbench.health.cycle import CycleRun

        journal = Journal(self.path)
        if not journal.progress.hosts:
            journal.update(hosts=self.launcher.allocated_hosts())
        number, seconds = journal.progress.cycles, journal.progress.seconds
        at_first = Cycle.load(self._cycle_file(0)).typical if number else []
        fleet = Fleet(self.pool, journal)
        cycle = CycleRun(self.plan, fleet, at_first).run()
        self._cycle_file(number).parent.mkdir(exist_ok=True)
        cycle.save(self._cycle_file(number))
        journal.update(cycles=number + 1, seconds=seconds + cycle.seconds, stage="")

    def _cycle_file(self, number: int) -> Path:
        return self.path / "cycles" / f"{number}.json"

    def gives_up_failed_nodes(self, message: str) -> bool:
        journal = Journal(self.path)
        hosts = journal.progress.remaining_hosts
        failed = self.launcher.failed_hosts(hosts, message) if hosts else []
        journal.lose(dict.fromkeys(failed, "went down, as the scheduler reports"))
        return bool(failed)

    def reopen(self) -> None:
        if self.remaining():
            self.gives_up_failed_nodes("")

    def unit_name(self, unit: int) -> str:
        return "The acceptance"

    # Progress

    def progress(self) -> str:
        state, seconds = self.state, self.plan.options.duration
        if not seconds:
            return f"{state.cycles} of 1 cycles of checks"
        return f"{plural(state.cycles, 'cycle')} ({duration(state.seconds)} of {duration(seconds)})"

    def activity(self) -> tuple[str, str]:
        return f"{self.progress()} done", f"Under way: {self.state.stage or 'the start'}"

    def display(self) -> Display:
        return _StageLines(self)

    # The result

    def has_result(self) -> bool:
        return bool(self.state.cycles or self.state.faults)

    def result(self) -> Acceptance:
        state = self.state
        cycles = (Cycle.load(self._cycle_file(number)) for number in range(state.cycles))
        return acceptance_of(self.plan, state, cycles, is_complete=not self.remaining())

    def save_result(self) -> Acceptance:
        result = self.result()
        result.save(self.path / result.file_name)
        return result

    def finish(self) -> None:
        result = self.save_result()
        source = f"the acceptance of {result.created:%Y-%m-%d}"
        write_atomically(self.path / TABLE_FILE, table_text(result.typical, source))
        # Plots are slow to draw, and both the driver and the process that follows it get here.
        report, progress = self.path / REPORT, self.path / PROGRESS_FILE
        if not report.exists() or report.stat().st_mtime < progress.stat().st_mtime:
            from trainbench.report.formats import to_html

            write_atomically(report, to_html(self.document()))

    def document(self) -> Document:
        from trainbench.health.document import acceptance_document

        return acceptance_document(self.result(), self.plan)

    def record(self) -> Record:
        result, config = self.result(), self.plan.config
        # If there are several kinds of node, the commonest comes last and overwrites the others.
        commonest = sorted(result.typical, key=lambda one: one.peers)
        metrics: dict[str, float | None] = {
            f"{one.figure}_{'flops' if one.figure == 'matmul' else 'bytes'}_per_s": one.value
            for one in commonest
        }
        if result.training:
            metrics["device_tokens_per_s"] = result.training.tokens_per_s_per_device
        return Record(
            result.id,
            self.path.name,
            config.experiment,
            folder=self.path,
            status="finished" if result.complete else "unfinished",
            description="An acceptance. The metrics are those of a typical node.",
            parameters={"device": config.device, "procs_per_node": config.local_ranks},
            tags={
                "kind": self.kind,
                "verdict": result.verdict,
                "nodes": len(result.hosts),
                "exclude": " ".join(result.exclude),
                "findings": findings_tag(result.findings),
                "system": result.system,
            },
            metrics=metrics,
            files=[file for name in (REPORT, TABLE_FILE) if (file := self.path / name).exists()],
            texts={result.file_name: result.model_dump_json(indent=2)},
        )

    def exit_code(self) -> int:
        return int(self.result().verdict == "fail")


class _StageLines(Display):
    """Prints each new fault and each stage of the first cycle, and then a line for each cycle."""

    def __init__(self, job: Accept) -> None:
        super().__init__()
        self._job, self._line, self._faults = job, "", len(job.state.faults)

    def refresh(self) -> None:
        state = self._job.state
        for fault in state.faults[self._faults :]:
            self._say(f"{fault.host}: {fault.evidence}")
        self._faults = len(state.faults)
        is_burn_in = state.cycles and self._job.plan.options.duration
        line = f"{self._job.progress()} done" if is_burn_in else f"Under way: {state.stage}"
        if state.stage and line != self._line:
            self._line = line
            self._say(line)
