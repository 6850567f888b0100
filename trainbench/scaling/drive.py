"""The driver of a study: measures whatever points are not yet done."""

from collections.abc import Callable
from functools import partial

from trainbench.config.benchmark import Wrapped
from trainbench.config.study import Net, Scale
from trainbench.core.errors import BadInput, InfrastructureError, TrainbenchError
from trainbench.core.locks import owning
from trainbench.jobs.stopping import Stopped
from trainbench.launch.nodes import Failure as TaskFailure
from trainbench.network.spec import Row
from trainbench.scaling.plan import Failure
from trainbench.scaling.profile import PROFILE, Profile, ProfileSpec
from trainbench.scaling.study import Study
from trainbench.series import probe
from trainbench.series.changes import ACCEPT, changed_files, written_files
from trainbench.series.drive import do_runs, driving, stop_behind
from trainbench.series.gate import check_network
from trainbench.series.inputs import InputWatch, SeriesInputs
from trainbench.series.pool import NodePool
from trainbench.series.timed_run import between_hooks


def drive_study(study: Study, *, accept_changes: bool = False) -> None:
    plan = study.plan
    pool = NodePool(study.config, plan.sources, trains=plan.scale is not None)
    with driving(study, pool):
        for point in study.remaining():
            pool.turn_to(plan.points[point].config)
            study.note(point, starts=study.outcome(point).starts + 1)
            try:
                _measure(study, point, pool, accept_changes)
                study.note(point, done=True)
            except Stopped:
                raise
            except TrainbenchError as error:
                pool.close()
                study.note(point, failure=Failure(message=str(error), exit_code=error.exit_code))
        study.save_result()


def _measure(study: Study, point: int, pool: NodePool, accept_changes: bool) -> None:
    plan, outcome = study.plan, study.outcome(point)
    if plan.scale:
        _with_retries(partial(_check_files, study, point, pool, accept_changes), pool)
    if plan.net:
        _with_retries(partial(_sweep, study, point, pool, plan.net), pool)
    elif plan.scale and not (outcome.profile or outcome.remark):
        _with_retries(partial(_profile, study, point, pool, plan.scale), pool)
    if plan.has_series:
        series = study.series(point)
        with owning(series.lock(), series.busy_message):
            do_runs(series, pool, accept_changes=accept_changes)
        read = SeriesInputs(series.attempts()).of_every_run()
        study.note(point, files=read | study.outcome(point).files)


def _check_files(study: Study, point: int, pool: NodePool, accept_changes: bool) -> None:
    """A script that is edited between two points would pass for a speed-up."""
    outputs = {
        name for one in study.all_series() for name in written_files(one.plan, one.attempts())
    }
    files = {name: found for name, found in pool.user_files().items() if name not in outputs}
    others = [one.files for index, one in enumerate(study.outcomes()) if index != point]
    seen = {name for other in others for name in other} - files.keys() - outputs
    files |= InputWatch(pool, [], None).fingerprints(seen)
    files |= {key: text for key, text in pool.surveys()[0].details.items() if key.startswith("$")}
    edited = sorted({name for other in others for name in changed_files(other, files)})
    if edited and not accept_changes:
        raise BadInput(
            f"{', '.join(edited)} changed since the other points were measured. Restore it, or "
            f"{ACCEPT}."
        )
    study.note(point, files=files)


def _with_retries(work: Callable[[], None], pool: NodePool) -> None:
    for left in range(pool.config.launcher.retries, -1, -1):
        try:
            return work()
        except InfrastructureError as error:
            cause = stop_behind(error, pool)
            pool.close()
            if isinstance(cause, Stopped) or not left:
                raise cause from None
    return None


def _sweep(study: Study, point: int, pool: NodePool, net: Net) -> None:
    rows: list[Row] = []
    study.note(point, system=pool.system(), hosts=pool.nodes().hosts(), rows=rows, links=[])
    configs = [one.config for one in study.plan.points]
    try:
        with between_hooks(pool):
            probe.sweep(pool, net, rows.append)
            # Smaller points use some of the same nodes, so their pairs would say nothing new.
            if net.pairs and pool.config.nodes == max(config.nodes for config in configs):
                study.note(point, rows=rows, links=probe.pairwise(pool, net))
    finally:
        study.note(point, rows=rows)


def _profile(study: Study, point: int, pool: NodePool, scale: Scale) -> None:
    config, data = pool.config, study.plan.points[point].data
    study.note(point, system=pool.system(), hosts=pool.nodes().hosts())
    check_network(pool)
    with between_hooks(pool):
        if isinstance(config.benchmark, Wrapped):
            return _beside_command(study, point, pool)
        assert data
        pool.provide(data)
        rows = probe.sweep(pool, probe.BRIEF) if config.ranks > 1 else []
        found = pool.on_ranks(
            PROFILE, ProfileSpec(config=config, data=data, seconds=scale.profile_s)
        )
    return study.note(point, rows=rows, profile=Profile.model_validate(found[0]))


def _beside_command(study: Study, point: int, pool: NodePool) -> None:
    remark = "A wrapped command cannot be profiled, so its training time is not split."
    rows = []
    try:
        rows = probe.sweep(pool, probe.BRIEF) if pool.config.ranks > 1 else []
    except TaskFailure as error:  # its nodes need not have torch outside its container
        remark += f" The network was not measured: {str(error).splitlines()[-1].strip()}"
    study.note(point, rows=rows, remark=remark)
