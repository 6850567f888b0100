"""Trying everything that a series will need, in less time than the series would take."""

import shlex
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.core.redaction import redact
from trainbench.data.cache import Prepared, fetch
from trainbench.jobs.dry_run import command_for
from trainbench.jobs.request import Request
from trainbench.launch import ray, sbatch, slurm
from trainbench.report.terminal import console
from trainbench.series.handover import needs_ray_job, needs_sbatch
from trainbench.series.health import Check, check_nodes, checked
from trainbench.series.pool import NodePool
from trainbench.tracking.rcps import RcpStore
from trainbench.tracking.store import open_store

JOB_MINUTES = "10"
LOOK_S = 1
FINISHED = "All checks were made."


def doctor(request: Request, *, nodes_only: bool = False) -> int:
    """Prints a line per check, and returns the exit code."""
    out, worst = console(), 0
    for check in _checks(request, nodes_only):
        out.print(
            f"{'FAIL' if check.exit_code else 'ok':4}  {check.name}: {check.text}",
            style="red" if check.exit_code else None,
        )
        worst = max(worst, check.exit_code)
    if nodes_only:
        out.print(FINISHED)
    return worst


def _checks(request: Request, nodes_only: bool) -> Iterator[Check]:
    config, prepared = request.config, list[Prepared]()

    def data() -> str:
        assert config.benchmark.data
        prepared.append(fetch(config.benchmark.data, request.sources))
        return f"intact in {prepared[0].folder}"

    if config.benchmark.data and ((check := checked("data", data)).exit_code or not nodes_only):
        yield check
    if request.store and not nodes_only:
        yield checked("store", lambda: _store(str(request.store)))
    if needs_sbatch(config):
        yield from _in_a_short_job(request)
    elif needs_ray_job(config, detach=False):
        yield checked("nodes", lambda: _ray_nodes(request))
    else:
        with NodePool(config, request.sources) as pool:
            yield from check_nodes(pool, next(iter(prepared), None))


def _store(uri: str) -> str:
    with open_store(uri) as client:
        RcpStore(client)
    return f"{redact(uri, [])} answers"


def _ray_nodes(request: Request) -> str:
    config = request.config
    gpus = config.local_ranks if config.device == "cuda" else 0
    fitting = sum(count >= gpus for count in ray.probe(config).gpus)
    if fitting < config.nodes:
        raise InfrastructureError(f"{fitting} live nodes fit, and the series needs {config.nodes}.")
    return f"{fitting} fit. A dashboard shows no more: run doctor on the head for the other checks"


def _in_a_short_job(request: Request) -> Iterator[Check]:
    """The nodes are checked by this same command, in a job whose short limit lets it start soon."""
    config = request.config
    config = config.replace(
        launcher=slurm.settings_of(config).replace(time=JOB_MINUTES, requeue=False)
    )
    command = "exec " + shlex.join([*command_for("doctor", request), "--nodes-only"])
    # In the working directory, since the nodes must be able to write there.
    with tempfile.TemporaryDirectory(prefix=".trainbench-doctor-", dir=Path.cwd()) as scratch:
        script, output = Path(scratch, "job.sbatch"), Path(scratch, "output")
        script.write_text(sbatch.render(config, command, output))
        yield (queued := checked("queue", lambda: _wait_for(script, request)))
        lines = output.read_text(errors="replace").splitlines() if output.exists() else []
    reported = [line.split(None, 1) for line in lines if line.startswith(("ok    ", "FAIL  "))]
    for outcome, rest in reported:
        name, _, text = rest.partition(": ")
        yield Check(name, text, 0 if outcome == "ok" else InfrastructureError.exit_code)
    if not queued.exit_code and FINISHED not in lines:
        text = "the job ended early. " + " ".join(lines[-5:])
        yield Check("nodes", redact(text), InfrastructureError.exit_code)


def _wait_for(script: Path, request: Request) -> str:
    job, said = sbatch.submit(script.read_text(), script), ""
    try:
        while (state := sbatch.state_of(job, request.config)).active:
            if state.hopeless or state.blocked or state.unknown:
                raise (BadInput if state.hopeless else InfrastructureError)(f"The {state.text}.")
            if state.text != said:
                console(stderr=True).print(f"      {(said := state.text)}")
            time.sleep(LOOK_S)
    except BaseException:
        sbatch.cancel(job)
        raise
    return f"Slurm ran job {job.id}"
