"""Turns a request into the plan of a series, refusing whatever can be known to fail."""

import importlib.util
import math
from collections.abc import Mapping, Sequence

from trainbench.config.benchmark import Wrapped
from trainbench.config.compose import compose
from trainbench.config.launcher import Local
from trainbench.config.schema import Config
from trainbench.core.command_line import given
from trainbench.core.errors import BadInput
from trainbench.data.cache import Prepared, fetch
from trainbench.jobs.plan import Request
from trainbench.launch.launcher import launcher_of
from trainbench.launch.protocol import Setup
from trainbench.report.text import plural
from trainbench.series.adapter import adapter_of
from trainbench.series.plan import Plan, make_plan
from trainbench.series.pool import TrainingPool
from trainbench.series.published_settings import (
    changed_settings,
    other_work_message,
    published_of,
    segment_of,
)
from trainbench.series.rcp_choice import choose_rcp, choose_rcp_offline
from trainbench.tracking.store import store_uri

START_MINUTES = 20  # for a submitter's scripts to import the image, test NCCL and initialise


def checked_config(request: Request) -> Config:
    """Compose the request's config, place its ranks, and check it."""
    config = compose(request.overrides, request.config_dirs)
    config = config.placed(launcher_of(config).count_gpus(ask=not request.dry_run))
    adapter_of(config).check_config()
    return config


def with_job_defaults(config: Config, runs: int) -> Config:
    """Give a reproduction a time limit and a placement, as its submitter gave sbatch."""
    if not (published := published_of(config)):
        return config
    launcher, minutes = launcher_of(config), published.score_seconds / 60
    # WALLTIME allows for one slow run, so only the last run gets it. It may be UNLIMITED.
    walltime = config.benchmark.env.get("WALLTIME") or ""
    last_run = max(int(walltime) if walltime.isdecimal() else 0, START_MINUTES + 2 * minutes)
    limit = last_run + (0 if launcher.splits_jobs else runs - 1) * (START_MINUTES + minutes)
    segment = segment_of(config.benchmark.env, config.nodes)
    return config.replace(launcher=launcher.with_job_defaults(math.ceil(limit), segment).launcher)


def draft_plan(request: Request, config: Config, *, is_reference: bool = False) -> Plan:
    """A plan without its data and RCP table. A dry run shows the table that is cached here."""
    config = with_job_defaults(config, config.runs or config.benchmark.runs)
    workdir = config.benchmark.command.workdir if isinstance(config.benchmark, Wrapped) else None
    origin, rcp = request.origin(tracking=config.tracking, workdir=workdir), None
    if request.dry_run and not is_reference:
        rcp = choose_rcp_offline(config, store_uri() if config.tracking else None)
    plan = make_plan(
        config, findings=[], is_reference=is_reference, rcp=rcp, sources=request.sources, **origin
    )
    # The tasks of a job array could not start again together if the choice ran out of memory.
    if config.origins and not (is_reference or getattr(config.launcher, "array", False)):
        from trainbench.config.speed import can_choose

        return plan.replace(chooses_settings=can_choose(config))
    return plan


def with_data_and_rcp(draft: Plan) -> Plan:
    """Fetch the draft's data, and pin the RCP table that its runs will be checked against."""
    config = draft.config
    data = checked_data(config, draft.sources) if config.benchmark.data else None
    refuse_accidental_cpus(config, draft.overrides)
    if draft.is_reference:
        return draft.replace(data=data)
    rcp, findings = choose_rcp(config, store_uri() if config.tracking else None)
    return draft.replace(data=data, rcp=rcp, findings=[*findings, *draft.findings])


def checked_data(config: Config, sources: Mapping[str, str]) -> Prepared:
    """Fetch the data. If the user supplies it, the workload checks it here, where that can run."""
    assert config.benchmark.data
    data = fetch(config.benchmark.data, sources)
    if data.supplied and (pool := stand_in_pool(config, sources)):
        with pool:
            pool.check_files(data)
    return data


def refuse_accidental_cpus(config: Config, overrides: Sequence[str]) -> None:
    is_full_size = config.benchmark.ruleset and adapter_of(config).runs_our_loop
    is_intended = given(overrides, "device") == "cpu" or launcher_of(config).is_local
    if is_full_size and config.device == "cpu" and not is_intended:
        raise BadInput(
            f"{config.benchmark.name} would run on CPUs, as no GPUs were found. Choose nodes "
            "that have some, set launcher.gpus_per_node, or pass device=cpu if that is meant."
        )


def stand_in_pool(config: Config, sources: Mapping[str, str]) -> TrainingPool | None:
    """One local process that checks the workload, if this machine has the nodes' software."""
    launcher = launcher_of(config)
    if not (adapter_of(config).runs_our_loop and launcher.shares_software):
        return None
    if not importlib.util.find_spec("deepspeed"):
        return None
    if not (launcher.is_local and config.device == "cpu"):
        # This machine's processor says nothing about the precisions that the nodes support.
        settings = config.built_in.deepspeed.replace(precision="fp32")
        config = config.replace(benchmark=config.built_in.replace(deepspeed=settings))
    return StandInPool(config.replace(launcher=Local(kind="local"), device="cpu"), sources)


class StandInPool(TrainingPool):
    """One local agent, which checks a config that is meant for any number of nodes."""

    def setup(self) -> Setup:
        return super().setup().replace(nodes=1)


def heading_of(plan: Plan) -> str:
    config, benchmark = plan.config, plan.config.benchmark
    goal = f"to {benchmark.target}" if benchmark.target else f"under ruleset {benchmark.ruleset}"
    if plan.rcp:
        version = f"v{plan.rcp.version} " if plan.rcp.version else ""
        goal += f", RCP table {version}({plan.rcp.origin}, {plan.rcp.digest[:12]})"
    runs = plural(len(plan.seeds), "run")
    size = f"{config.nodes} x {config.local_ranks} ranks on {config.device}"
    lines = [f"{benchmark.name}: {runs} {goal}", f"{size}, {adapter_of(config).describe()}"]
    if config.origins:
        from trainbench.config.recipe import describe_recipe

        lines += describe_recipe(config)
    if other_work := other_work_message(changed_settings(config)):
        lines.append(f"{other_work} The result will be provisional.")
    return "\n".join(lines)
