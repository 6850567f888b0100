"""Measures one point of a study: its network, its step profile and its series."""

from base64 import b64decode

from trainbench.config.study import Net, Scale
from trainbench.core.errors import BadInput
from trainbench.core.files import write_atomically
from trainbench.core.locks import owning
from trainbench.jobs.driver import run_units
from trainbench.launch.nodes import Failure, TcpFallback
from trainbench.network import probe
from trainbench.network.spec import Row
from trainbench.scaling.profile import PROFILE, TRACE_FILE, Profiled, ProfileSpec
from trainbench.scaling.study import Study
from trainbench.series.changes import ACCEPT, SeriesInputs, changed_files, written_files
from trainbench.series.pool import TrainingPool
from trainbench.series.run_attempt import InputWatch


def measure_point(study: Study, point: int) -> None:
    plan, pool, outcome = study.plan, study.pool, study.outcome(point)
    if plan.net:
        _sweep(study, point, plan.net)
        return
    assert plan.scale and isinstance(pool, TrainingPool)
    _check_files(study, point, pool)
    if not (outcome.profile or outcome.remark):
        _profile(study, point, pool, plan.scale)
    if plan.has_series:
        series = study.series(point)
        series.pool, series.accepts_changes = pool, study.accepts_changes
        with owning(series.lock(), series.busy_message):
            run_units(series, series.remaining())
        inputs = SeriesInputs(series.attempts()).of_every_run()
        study.update(point, files=inputs | study.outcome(point).files)


def _sweep(study: Study, point: int, net: Net) -> None:
    pool, rows = study.pool, list[Row]()
    study.update(point, system=pool.system(), hosts=pool.nodes().hosts(), rows=rows, links=[])
    try:
        with pool.between_hooks():
            probe.sweep(pool, net, rows.append)
            # Record NCCL's transport now, because the later tests change its settings.
            study.update(point, rows=rows, system=pool.system())
            study.update(point, fabric_rows=probe.sweep_fabric(pool, net.iterations))
            # Time pairs of nodes only at the largest point, whose nodes include all the others'.
            if net.pairs and pool.resources.nodes == study.resources.nodes:
                _, links, adapters, findings = probe.pairwise(pool, net)
                study.update(point, links=links, adapters=adapters, findings=findings)
    finally:
        study.update(point, rows=rows)


def _check_files(study: Study, point: int, pool: TrainingPool) -> None:
    """Refuse a script that was edited between two points, which could pass for a speed-up."""
    outputs = {
        name
        for series in study.all_series()
        for name in written_files(series.plan, series.attempts())
    }
    files = {name: found for name, found in pool.user_files().items() if name not in outputs}
    files_by_other_point = [
        outcome.files for index, outcome in enumerate(study.outcomes()) if index != point
    ]
    only_at_other_points = (
        {name for other in files_by_other_point for name in other} - files.keys() - outputs
    )
    files |= InputWatch(pool, [], None).fingerprints(only_at_other_points)
    # Keys that start with $ are the environment variables that a wrapped command inherits.
    files |= {key: text for key, text in pool.surveys()[0].details.items() if key.startswith("$")}
    edited = sorted(
        {name for other in files_by_other_point for name in changed_files(other, files)}
    )
    if edited and not study.accepts_changes:
        raise BadInput(
            f"{', '.join(edited)} changed since the other points were measured. Restore it, or "
            f"{ACCEPT}."
        )
    study.update(point, files=files)


def _profile(study: Study, point: int, pool: TrainingPool, scale: Scale) -> None:
    config, data = pool.config, study.plan.points[point].data
    study.update(point, system=pool.system(), hosts=pool.nodes().hosts())
    probe.check_network(pool)
    with pool.between_hooks():
        if not pool.adapter.runs_our_loop:
            _measure_network_only(study, point)
            return
        assert data
        pool.provide(data)
        rows = probe.sweep_fabric(pool)
        found = pool.on_ranks(
            PROFILE, ProfileSpec(config=config, data=data, seconds=scale.profile_s)
        )
    profiled = Profiled.model_validate(next(filter(None, found)))
    write_atomically(study.point_folder(point) / TRACE_FILE, b64decode(profiled.trace))
    study.update(point, rows=rows, profile=profiled.profile, system=pool.system())


def _measure_network_only(study: Study, point: int) -> None:
    remark = "A wrapped command cannot be profiled, so its training time is not split."
    # Torch, or NCCL's network plugin, may be installed only inside the command's container.
    try:
        rows = probe.sweep_fabric(study.pool)
    except TcpFallback:
        remark += " The network was not measured: outside the command, NCCL fell back to TCP."
    except Failure as error:
        remark += f" The network was not measured: {str(error).splitlines()[-1].strip()}"
    else:
        study.update(point, rows=rows, system=study.pool.system())
    study.update(point, remark=remark)
