"""An RCP table from series of reference runs."""

from collections.abc import Iterable, Sequence
from typing import Any

from trainbench.config.benchmark import BuiltIn, Wrapped
from trainbench.core.errors import BadInput
from trainbench.rules.mllog import Log
from trainbench.rules.rcp_table import INTERVAL_KEY, RcpPoint, RcpTable
from trainbench.rules.run import quality_curve, value_of
from trainbench.series.attempt import systems_of
from trainbench.series.changes import edited_since_planning
from trainbench.series.job import Series

# These variables choose devices and tune communication, so they do not change what a run learns.
SYSTEM_VARIABLES = ("CUDA_VISIBLE_DEVICES", "NCCL_", "OMP_")
DOUBTS = (
    "timestamps",
    "resumed",
    "maybe_resumed",
    "files_changed",
    "files_missing",
    "variables_changed",
    "mixed_models",
    "plan_changed",
    "unrecorded",
    "log_lost",
)


def table_from(folders: Sequence[Series], subject: str) -> RcpTable:
    """One point per series."""
    benchmark = folders[0].plan.config.benchmark
    return RcpTable(
        benchmark=benchmark.name,
        subject=subject,
        model_parameters=value_of(next(iter(folders[0].logs().values())), "model_parameters"),
        points=[_point_from(folder) for folder in folders],
    )


def recipe_of(benchmark: BuiltIn | Wrapped) -> dict[str, Any]:
    """The settings that change how many samples a run takes, and that a table leaves free."""
    if isinstance(benchmark, Wrapped):
        command = benchmark.command
        env = {k: v for k, v in command.env.items() if not k.startswith(SYSTEM_VARIABLES)}
        return {"command": command.run, "env": env, "hyperparameters": benchmark.hyperparameters}
    stated = {"eval_every", "eval_epochs", "optimizer"}
    recipe = benchmark.model_dump(mode="json", include=stated, exclude_none=True)
    return recipe | {"precision": benchmark.deepspeed.precision}


def _point_from(folder: Series) -> RcpPoint:
    plan, result = folder.plan, folder.result()
    runs, edited = result.runs, edited_since_planning(plan, folder.attempts())
    doubts = [f"{name} was edited after they were planned." for name in edited]
    doubts += [one.message for one in result.findings if one.code in DOUBTS]
    if doubts:
        raise BadInput(
            f"The runs in {folder.path} cannot make a table: {doubts[0]} Use a new out=."
        )
    config, benchmark = plan.config, plan.config.benchmark
    counts = [run.samples for run in runs if run.converged and run.compliant and run.samples]
    if len(counts) < len(plan.seeds):
        raise BadInput(
            f"A run in {folder.path} did not converge, and a table of the others alone would be "
            "too fast. Raise benchmark.max_steps or tune the optimiser, and use a new out=."
        )
    logged_seeds = [run.seed for run in runs if run.seed is not None]
    if len(set(logged_seeds)) < len(logged_seeds):
        raise BadInput(
            f"Runs in {folder.path} log the same seed, so they are one run repeated. Make the "
            "command use the seed that it is given, and use a new out=."
        )
    sizes = {run.global_batch_size for run in runs}
    if len(sizes) > 1 or not (batch_size := sizes.pop()):
        raise BadInput(f"The runs in {folder.path} must all log one global_batch_size.")
    if benchmark.global_batch_size not in (None, batch_size):
        raise BadInput(
            f"The runs in {folder.path} log the global batch size {batch_size}, and were told "
            f"{benchmark.global_batch_size}. Make the command use $TRAINBENCH_GLOBAL_BATCH_SIZE."
        )
    system = systems_of(folder.attempts())[0]
    provenance = {
        "date": plan.created.date().isoformat(),
        "target": str(benchmark.target or benchmark.ruleset),
        **recipe_of(benchmark),
        "ranks": f"{config.nodes} x {config.local_ranks} on {config.device}",
        "system": system.software | system.hardware,
        "revision": benchmark.revision,
        "seeds": plan.seeds,
        "fixed_seed": config.seed,
    }
    if (inputs := result.inputs) and inputs.of_every_run:
        provenance["files"] = {name: inputs.files[name] for name in inputs.of_every_run}
    if isinstance(benchmark, BuiltIn):
        provenance["zero"] = benchmark.deepspeed.zero
    # An official benchmark gets no allowance that the official checker would not give it.
    if not benchmark.ruleset and (interval := _eval_interval(folder.logs().values())):
        provenance[INTERVAL_KEY] = interval
    return RcpPoint(batch_size=batch_size, counts=counts, provenance=provenance)


def _eval_interval(logs: Iterable[Log]) -> float:
    """The most samples between a run's last two evaluations, or 0 if every run had only one."""
    evaluated = (sorted({e.samples for e in quality_curve(log) if e.samples > 0}) for log in logs)
    return max((counts[-1] - counts[-2] for counts in evaluated if len(counts) > 1), default=0)
