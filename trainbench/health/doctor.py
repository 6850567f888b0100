"""`doctor`: tries everything that a series will need, in less time than the series would take."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

from pydantic import Field

from trainbench.config.launcher import Resources
from trainbench.config.schema import Config
from trainbench.config.study import Sweep
from trainbench.core.errors import InfrastructureError, TrainbenchError
from trainbench.core.findings import Finding, gravest
from trainbench.core.models import Frozen, Stored
from trainbench.core.redaction import redact
from trainbench.data.cache import Prepared, fetch
from trainbench.jobs import lifecycle
from trainbench.jobs.job import Job
from trainbench.jobs.plan import JobPlan, Request
from trainbench.launch.launcher import launcher_of
from trainbench.launch.node_report import adapter_findings, binding_findings
from trainbench.network.probe import sweep
from trainbench.report.document import Document, Facts
from trainbench.report.terminal import console
from trainbench.series.pool import TrainingPool
from trainbench.tracking.record import Record
from trainbench.tracking.store import open_store, store_uri

SHOWN_HOSTS = 8
MAX_STALL_S = 120  # every check is short, so one that makes no progress for this long has hung


class Check(Frozen):
    name: str
    text: str
    exit_code: int = 0
    findings: list[Finding] = Field(default_factory=list)


def checks(request: Request) -> Iterator[Check]:
    from trainbench.series.planning import checked_config

    config, fetched = checked_config(request), list[Prepared]()
    # A queued doctor asks for as much time as these timeouts can take.
    stall_s = min(config.launcher.stall_s, MAX_STALL_S)
    config = config.replace(launcher=config.launcher.replace(stall_s=stall_s, retries=0))

    def fetch_data() -> str:
        assert config.benchmark.data
        fetched.append(fetch(config.benchmark.data, request.sources))
        return f"intact in {fetched[0].folder}"

    if config.benchmark.data:
        yield _run_check("data", fetch_data)
    if config.tracking:
        yield _run_check("store", _check_store)
    data = next(iter(fetched), None)
    if launcher_of(config).must_submit:
        yield from _in_a_short_job(NodeCheckPlan(config=config, sources=request.sources, data=data))
    else:
        with TrainingPool(config, request.sources) as pool:
            yield from check_nodes(pool, data)


def _run_check(name: str, check: Callable[[], str]) -> Check:
    try:
        return Check(name=name, text=check())
    except TrainbenchError as error:
        return Check(name=name, text=str(error), exit_code=error.exit_code)


def _check_store() -> str:
    from trainbench.tracking.rcps import RcpStore

    with open_store(store_uri()) as client:
        RcpStore(client)
    return f"{redact(store_uri(), [])} answers"


def check_nodes(pool: TrainingPool, data: Prepared | None) -> Iterator[Check]:
    basics: dict[str, Callable[[], str]] = {
        "nodes": lambda: _hosts(pool),
        "software": lambda: _listed(pool.surveys()[0].system.software) + ", alike on all nodes",
        "devices": lambda: _devices(pool),
        "network": lambda: _network(pool),
    }
    for name, check in basics.items():
        yield (outcome := _run_check(name, check))
        if outcome.exit_code:  # every later check depends on these
            return
    yield _adapters(pool)
    if data:
        yield _run_check("data on nodes", lambda: _data(pool, data))
    if pool.adapter.runs_our_loop:  # the nodes of a wrapped command may lack torch
        yield _run_check("all-reduce", lambda: _all_reduce(pool))
        yield from _ranks(pool)


def _listed(facts: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in facts.items())


def _hosts(pool: TrainingPool) -> str:
    hosts = pool.nodes().hosts()
    more = f" and {len(hosts) - SHOWN_HOSTS} more" if len(hosts) > SHOWN_HOSTS else ""
    return ", ".join(hosts[:SHOWN_HOSTS]) + more


def _devices(pool: TrainingPool) -> str:
    kinds = {
        _listed(survey.system.hardware) + (f", {survey.gpus} GPUs in use" if survey.gpus else "")
        for survey in pool.surveys()
    }
    ranks = f"{pool.config.local_ranks} ranks per node on {pool.config.device}"
    return f"{ranks}: {'; '.join(sorted(kinds))}"


def _adapters(pool: TrainingPool) -> Check:
    surveys = pool.surveys()
    if findings := adapter_findings(surveys, pool.nodes().hosts()):
        # Only a job on several nodes of GPUs needs its adapters.
        matters = len(surveys) > 1 and any(survey.placements for survey in surveys)
        return Check(
            name="adapters",
            text=" ".join(finding.message for finding in findings),
            exit_code=InfrastructureError.exit_code if matters else 0,
            findings=findings,
        )
    active = (adapter for survey in surveys for adapter in survey.adapters if adapter.is_active)
    kinds = Counter(f"{adapter.gbit_per_s:g} Gb/s {adapter.link_layer}" for adapter in active)
    text = ", ".join(f"{count:,} x {kind}" for kind, count in kinds.items())
    return Check(name="adapters", text=f"{text} in all" if text else "no RDMA port is active")


def _ranks(pool: TrainingPool) -> Iterator[Check]:
    """How the ranks of the all-reduce were bound, and which network NCCL chose for them."""
    facts = pool.system().summary()
    if pool.config.device == "cuda":
        surveys, hosts = pool.surveys(), pool.nodes().hosts()
        findings = list(binding_findings(surveys, hosts))
        cpus = " | ".join(filter(None, (placement.cpus for placement in surveys[0].placements)))
        text = (
            f"the ranks on {hosts[0]} have CPUs {cpus}" if cpus else "no GPU's NUMA node is known"
        )
        if pool.config.launcher.bind:
            findings, text = [], "by launcher.bind"
        yield Check(name="binding", text=gravest(findings) or text, findings=findings)
    if "transport" in facts:
        names = ("transport", "transport devices", "transport library")
        text = ", ".join(filter(None, map(facts.get, names)))
        if domain := facts.get("NVLink domain"):
            text += f"; NVLink joins {domain}"
        yield Check(name="transport", text=text)


def _network(pool: TrainingPool) -> str:
    interfaces = ", ".join(" ".join(pair) for pair in pool.surveys()[0].interfaces) or "loopback"
    return f"rendezvous at {pool.address()}; the first node has {interfaces}"


def _data(pool: TrainingPool, data: Prepared) -> str:
    pool.provide(data)
    return "intact on every node"


def _all_reduce(pool: TrainingPool) -> str:
    (row,) = sweep(pool, Sweep(collectives=["all_reduce"], sizes=[2**20], budget_s=0.05))
    if row.wrong:
        raise InfrastructureError(f"{row.wrong} values were wrong.")
    return f"correct on {row.ranks} ranks; 1 MiB took {1000 * row.seconds:.1f} ms"


class NodeCheckPlan(JobPlan):
    config: Config
    data: Prepared | None


class NodeChecks(Stored):
    checks: list[Check]


class NodeCheck(Job[NodeCheckPlan]):
    """Runs the node checks as a queued job, where this process cannot reach the nodes itself."""

    kind = "doctor"
    unit = "check"  # what messages call a unit of this job
    total = 1
    plan_name, plan_type = "doctor.json", NodeCheckPlan

    @property
    def resources(self) -> Resources:
        return launcher_of(self.plan.config).for_short_job()

    @property
    def datasets(self) -> list[Prepared]:
        return [self.plan.data] if self.plan.data else []

    @cached_property
    def pool(self) -> TrainingPool:
        return TrainingPool(self.plan.config, self.plan.sources)

    def remaining(self) -> list[int]:
        return [] if (self.path / "result.json").exists() else [0]

    def run_unit(self, unit: int) -> None:
        self.pool.job_folder = None  # this job's folder is deleted before anyone could read it
        found = list(check_nodes(self.pool, self.plan.data))
        NodeChecks(checks=found).save(self.path / "result.json")

    def result(self) -> NodeChecks:
        return NodeChecks.load(self.path / "result.json")

    def document(self) -> Document:
        facts = Facts({check.name: check.text for check in self.result().checks})
        return Document("doctor", "fail" if self.exit_code() else "pass", sections={"": [facts]})

    def record(self) -> Record:
        return Record(self.plan.id, "doctor")

    def exit_code(self) -> int:
        return max(check.exit_code for check in self.result().checks)


def _in_a_short_job(plan: NodeCheckPlan) -> Iterator[Check]:
    # The folder is in the working directory, because the nodes must be able to write there.
    with tempfile.TemporaryDirectory(prefix=".trainbench-doctor-", dir=Path.cwd()) as scratch:
        job = NodeCheck(Path(scratch), plan).create()
        yield (queue := _run_check("queue", lambda: _submit_and_wait(job)))
        if not queue.exit_code:
            yield from job.result().checks


def _submit_and_wait(job: NodeCheck) -> str:
    job.launcher.check(job.driver())
    submission = lifecycle.submit(job)
    try:
        lifecycle.follow(job, afterwards="Its job is cancelled.")
    except BaseException:
        # Its folder is about to be deleted, so the job must not stay in the queue.
        job.cancel_file.touch()
        launcher = launcher_of(job.resources, submission)
        launcher.cancel(submission)
        if launcher.sync(submission, job.path).unknown:
            console(stderr=True).print(f"warning: The {submission} may still be queued. Cancel it.")
        raise
    return f"{submission} ran"
