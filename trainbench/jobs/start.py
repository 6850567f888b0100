"""A new series: plan it, then carry it on like any other."""

from contextlib import nullcontext

from trainbench.config.launcher import Local
from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.core.redaction import redact
from trainbench.data.cache import fetch
from trainbench.jobs.carry_on import carry_on
from trainbench.jobs.dry_run import headline, script_for
from trainbench.jobs.request import Request, refuse_cpus_by_oversight
from trainbench.launch import sbatch
from trainbench.report.terminal import console
from trainbench.series.handover import is_handed_over, needs_sbatch
from trainbench.series.job import Series
from trainbench.series.plan import Plan, make_plan
from trainbench.series.pool import NodePool
from trainbench.series.preflight import stand_in
from trainbench.series.rcp_choice import choose_rcp


def start(request: Request, *, detach: bool = False, is_reference: bool = False) -> Series:
    config, folder = request.config, Series(request.out)
    folder.check_unused()
    if needs_sbatch(config):
        sbatch.check_output_path(folder.path)
        sbatch.submit(script_for(request))
    elsewhere = is_handed_over(config, detach)
    pool = stand_in(config, request.sources) if elsewhere else NodePool(config, request.sources)
    with pool or nullcontext():
        if pool and isinstance(pool.config.launcher, Local):
            pool.nodes()  # the agent imports torch while this process opens the store
        plan = _plan(request, is_reference)
        if pool:
            _check(pool)
        folder.create(plan)
        out = console(stderr=True)
        out.print(f"{headline(plan)}\nFolder: {folder.path}")
        for message in plan.warnings():
            out.print(f"warning: {message}", style="yellow")
        if pool and elsewhere:
            pool.close()
        try:
            carry_on(folder, None if elsewhere else pool, detach=detach)
        except BadInput:
            folder.discard_if_untried()  # so that the corrected command can use the same out=
            raise
    return folder


def _plan(request: Request, is_reference: bool) -> Plan:
    config, store = request.config, request.store
    data = config.benchmark.data and fetch(config.benchmark.data, request.sources)
    refuse_cpus_by_oversight(config, request.overrides)
    rcp, findings = (None, []) if is_reference else choose_rcp(config, store)
    return make_plan(
        config,
        overrides=request.overrides,
        config_dirs=request.config_dirs,
        is_reference=is_reference,
        rcp=rcp,
        data=data,
        sources=request.sources,
        store=store and redact(store, []),
        findings=findings,
    )


def _check(pool: NodePool) -> None:
    try:
        pool.surveys()
    except InfrastructureError as error:
        raise InfrastructureError(f"The nodes could not be started. {error}") from error
