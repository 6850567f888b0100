"""Whole inference jobs: run here or under Slurm, then show and publish."""

import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from trainbench.config.schema import Config
from trainbench.core.errors import BadInput, InfrastructureError, TrainbenchError
from trainbench.core.files import write_atomically
from trainbench.inference.analysis.cost import ranked
from trainbench.inference.bench import Bench, allocation_of
from trainbench.inference.display import Narrator
from trainbench.inference.document import (
    has_curve,
    inference_document,
    plot_latency,
    ranking_document,
)
from trainbench.inference.plan import DRIVER_LOG, PLAN, PLOT, SCRIPT, Benchmark, Plan
from trainbench.inference.procedure import Procedure
from trainbench.inference.record import inference_record
from trainbench.inference.result import RESULT, InferenceResult, load_result
from trainbench.jobs.publishing import publishing, quietly
from trainbench.jobs.stopping import Stopped, stop_requests
from trainbench.launch import sbatch
from trainbench.report.terminal import show
from trainbench.series.handover import TRAINBENCH, needs_ray_job, needs_sbatch
from trainbench.tracking import record
from trainbench.tracking.store import is_writable_here, store_uri

FOLLOW_S = 1


def run_all(benchmarks: Sequence[Benchmark]) -> int:
    """The exit code. Of several benchmarks, one that fails does not stop the others."""
    procedures = [Procedure(benchmark) for benchmark in benchmarks]
    if len(benchmarks) == 1:
        return int(_run(benchmarks[0], procedures[0]).verdict == "invalid")
    results, code = [], 0
    for benchmark, procedure in zip(benchmarks, procedures, strict=True):
        try:
            results.append(_run(benchmark, procedure))
        except Stopped:
            raise
        except TrainbenchError as error:
            print(f"error: {error}", file=sys.stderr)
            code = max(code, error.exit_code)
    if results:
        print()
        is_alike = True
        try:
            results = ranked(results)
        except BadInput as problem:
            is_alike = False
            print(problem, file=sys.stderr)
        show(ranking_document(results, comparable=is_alike))
        if is_alike and (curves := list(filter(has_curve, results))):
            plot_latency(curves, benchmarks[0].folder.parent / PLOT)
    return code or int(any(result.verdict == "invalid" for result in results))


def drive(folder: Path) -> int:
    """Inside the Slurm job."""
    benchmark = Benchmark(folder, Plan.load(folder / PLAN))
    result = _measure(benchmark, Procedure(benchmark), allocation_of(benchmark.plan.config))
    if result.config.tracking and is_writable_here(store_uri()):
        with quietly(folder):
            publish(folder)
    return int(result.verdict == "invalid")


def publish(folder: Path) -> None:
    with publishing(store_uri(), folder) as (client, ids):
        ids.append(record.publish(client, inference_record(folder)))


def _run(benchmark: Benchmark, procedure: Procedure) -> InferenceResult:
    config = benchmark.plan.config
    allocation = allocation_of(config)
    if needs_ray_job(allocation, detach=False):
        raise BadInput(
            "`infer` cannot go through Ray's dashboard. Run it on a node of the cluster with "
            "launcher.address=auto, or give the ray:// address."
        )
    benchmark.create()
    Narrator().say(f"{config.name}, {config.scenario}\nFolder: {benchmark.folder}")
    try:
        if needs_sbatch(allocation):
            result = _as_job(benchmark, allocation)
        else:
            result = _measure(benchmark, procedure, allocation)
    except BadInput:
        if not (benchmark.folder / RESULT).exists():
            benchmark.discard()
        raise
    show(inference_document(result, benchmark.plan))
    if config.tracking:
        with quietly(benchmark.folder):
            publish(benchmark.folder)
    return result


def _measure(benchmark: Benchmark, procedure: Procedure, allocation: Config) -> InferenceResult:
    try:
        with (
            stop_requests(benchmark.folder / "cancel") as poll,
            Bench(benchmark, allocation) as bench,
        ):
            bench.poll = poll
            procedure.run(bench, Narrator())
    except TrainbenchError as error:
        if procedure.has_begun or not isinstance(error, BadInput):
            procedure.result(error).save(benchmark.folder / RESULT)
        raise
    (result := procedure.result()).save(benchmark.folder / RESULT)
    if has_curve(result):
        plot_latency([result], benchmark.folder / PLOT)
    return result


def _as_job(benchmark: Benchmark, allocation: Config) -> InferenceResult:
    folder, log = benchmark.folder, benchmark.folder / DRIVER_LOG
    sbatch.check_output_path(folder)
    command = shlex.join([*TRAINBENCH, "infer", "drive", str(folder)])
    allocation = allocation.replace(launcher=allocation.launcher.replace(requeue=False))
    write_atomically(folder / SCRIPT, script := sbatch.render(allocation, f"exec {command}", log))
    log.touch()
    job, said = sbatch.submit(script, folder / SCRIPT), ""
    with log.open(errors="replace") as output:
        try:
            while (state := sbatch.state_of(job, allocation)).active:
                if state.hopeless:
                    sbatch.cancel(job)
                    raise BadInput(f"Slurm can never start the job ({state.text}).")
                if state.text != said:
                    print(said := state.text, file=sys.stderr)
                print(output.read(), end="", file=sys.stderr)
                time.sleep(FOLLOW_S)
        except KeyboardInterrupt:
            raise Stopped(f"The job goes on, into {folder}. `scancel {job.id}` ends it.") from None
        print(output.read(), end="", file=sys.stderr)
    result = load_result(folder) if (folder / RESULT).exists() else None
    if not result or any(finding.code == "unfinished" for finding in result.findings):
        raise InfrastructureError(f"The benchmark did not finish ({state.text}). See {log}.")
    return result
