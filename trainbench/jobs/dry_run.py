"""Saying what a series would do, without starting or writing anything."""

import shlex

from trainbench.config.benchmark import Wrapped
from trainbench.config.memory import estimate
from trainbench.config.units import size_text
from trainbench.core.command_line import without
from trainbench.data.cache import folder_of
from trainbench.jobs.job import Job
from trainbench.jobs.request import Request
from trainbench.launch import sbatch, slurm
from trainbench.report.terminal import console
from trainbench.series.handover import TRAINBENCH, needs_sbatch
from trainbench.series.job import Series
from trainbench.series.plan import Plan, make_plan
from trainbench.series.rcp_choice import choose_rcp_offline


def dry_run(request: Request) -> None:
    """Standard output gets the batch script for Slurm, and otherwise the config."""
    import yaml

    config, notes = request.config, console(stderr=True)
    describe(request)
    if not needs_sbatch(config):
        print(yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False), end="")
        return
    if config.benchmark.data and not folder_of(config.benchmark.data).is_dir():
        notes.print("warning: Run `trainbench data fetch` before you submit this.", style="yellow")
    if slurm.settings_of(config).array:
        notes.print("warning: Submitted by hand, this is one job and not an array.", style="yellow")
    print(script_for(request), end="")


def describe(request: Request) -> None:
    config, notes = request.config, console(stderr=True)
    Series(request.out).check_unused()
    rcp = choose_rcp_offline(config, request.store)
    plan = make_plan(config, overrides=request.overrides, rcp=rcp, findings=[])
    notes.print(headline(plan))
    if not isinstance(config.benchmark, Wrapped):
        notes.print(_memory_line(plan))
    for message in plan.warnings():
        notes.print(f"warning: {message}", style="yellow")


def _memory_line(plan: Plan) -> str:
    found = estimate(plan.config, plan.rcp.table.model_parameters if plan.rcp else None)
    if found is None:
        return "Memory: set benchmark.parameters to the model's size for an estimate."
    parts = ", ".join(f"{name} {size_text(size)}" for name, size in found._asdict().items() if size)
    unknown = "activations and " if found.activations is None else ""
    total = size_text(found.total)
    return f"Memory: about {total} a rank ({parts}), without {unknown}the libraries' own."


def command_for(name: str, request: Request) -> list[str]:
    """The user's own command line, as a job repeats it."""
    folders = [word for folder in request.config_dirs for word in ("--config-dir", str(folder))]
    return [*TRAINBENCH, name, *folders, *without(request.overrides, "out")]


def script_for(request: Request, name: str = "run", folder: Job | None = None) -> str:
    """A script that can be submitted by hand: it plans the work when it first runs."""
    run = [*command_for(name, request), f"out={request.out}"]
    folder = folder or Series(request.out)
    command = (
        f"if [ -e {shlex.quote(str(folder.plan_file))} ]; then\n"
        f'    [ -n "$SLURM_RESTART_COUNT" ] || rm -f {shlex.quote(str(folder.cancel_file))}\n'
        f"    exec {shlex.join([*TRAINBENCH, 'drive', str(request.out)])}\n"
        f"fi\nexec {shlex.join(run)}"
    )
    return sbatch.render(request.config, command)


def headline(plan: Plan) -> str:
    config, benchmark = plan.config, plan.config.benchmark
    goal = f"to {benchmark.target}" if benchmark.target else f"under ruleset {benchmark.ruleset}"
    if plan.rcp:
        version = f"v{plan.rcp.version} " if plan.rcp.version else ""
        goal += f", RCP table {version}({plan.rcp.origin}, {plan.rcp.digest[:12]})"
    if isinstance(benchmark, Wrapped):
        how = f"per {benchmark.command.per}: {shlex.join(benchmark.command.run)}"
    else:
        micro, accumulation = config.batches()
        copies = "ranks" if config.replicas == config.ranks else "tensor-parallel groups"
        how = (
            f"ZeRO-{benchmark.deepspeed.zero} in {benchmark.deepspeed.precision}, global batch "
            f"{benchmark.global_batch_size} = {config.replicas} {copies} x {micro}"
            + f" x {accumulation} accumulation steps"
            * (accumulation > 1)
        )
    return (
        f"{benchmark.name}: {len(plan.seeds)} run{'s' * (len(plan.seeds) > 1)} {goal}\n"
        f"{config.nodes} x {config.local_ranks} ranks on {config.device}, {how}"
    )
