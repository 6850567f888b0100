"""The driver of a study: measures whatever points are not yet done."""

from collections.abc import Callable
from functools import partial

from trainbench.config.benchmark import Wrapped
from trainbench.config.net import Net
from trainbench.config.scale import Scale
from trainbench.errors import BadInput, InfrastructureError, TrainbenchError
from trainbench.fabric.spec import Row
from trainbench.launch.nodes import Failure as TaskFailure
from trainbench.scaling.plan import Failure
from trainbench.scaling.profile import PROFILE, Profile, ProfileJob
from trainbench.scaling.study import Study
from trainbench.series import probe
from trainbench.series.changes import ACCEPT, changed_files, written_files
from trainbench.series.crew import Crew
from trainbench.series.drive import do_runs, driving, stop_behind
from trainbench.series.gate import check_network
from trainbench.series.locks import owning
from trainbench.series.stopping import Stopped
from trainbench.series.timed_run import between_hooks


def drive_study(study: Study, *, accept_changes: bool = False) -> None:
    plan = study.plan
    crew = Crew(study.config, plan.sources, trains=plan.scale is not None)
    with driving(study, crew):
        for point in study.remaining():
            crew.turn_to(plan.points[point].config)
            study.note(point, starts=study.outcome(point).starts + 1)
            try:
                _measure(study, point, crew, accept_changes)
                study.note(point, done=True)
            except Stopped:
                raise
            except TrainbenchError as error:
                crew.dismiss()
                study.note(point, failure=Failure(message=str(error), exit_code=error.exit_code))
        study.save_result()


def _measure(study: Study, point: int, crew: Crew, accept_changes: bool) -> None:
    plan, outcome = study.plan, study.outcome(point)
    if plan.scale:
        _with_retries(partial(_check_files, study, point, crew, accept_changes), crew)
    if plan.net:
        _with_retries(partial(_sweep, study, point, crew, plan.net), crew)
    elif plan.scale and not (outcome.profile or outcome.remark):
        _with_retries(partial(_profile, study, point, crew, plan.scale), crew)
    if plan.has_series:
        series = study.series(point)
        with owning(series.lock(), series.busy_message):
            do_runs(series, crew, accept_changes=accept_changes)


def _check_files(study: Study, point: int, crew: Crew, accept_changes: bool) -> None:
    """A script that is edited between two points would pass for a speed-up."""
    outputs = {
        name for one in study.all_series() for name in written_files(one.plan, one.attempts())
    }
    files = {name: found for name, found in crew.user_files().items() if name not in outputs}
    others = [one.files for index, one in enumerate(study.outcomes()) if index != point]
    edited = sorted({name for other in others for name in changed_files(other, files)})
    if edited and not accept_changes:
        raise BadInput(
            f"{', '.join(edited)} changed since the other points were measured. Restore it, or "
            f"{ACCEPT}."
        )
    study.note(point, files=files)


def _with_retries(work: Callable[[], None], crew: Crew) -> None:
    for left in range(crew.config.launcher.retries, -1, -1):
        try:
            return work()
        except InfrastructureError as error:
            cause = stop_behind(error, crew)
            crew.dismiss()
            if isinstance(cause, Stopped) or not left:
                raise cause from None
    return None


def _sweep(study: Study, point: int, crew: Crew, net: Net) -> None:
    rows: list[Row] = []
    study.note(point, system=crew.system(), hosts=crew.nodes().hosts(), rows=rows, links=[])
    configs = [one.config for one in study.plan.points]
    try:
        with between_hooks(crew):
            probe.sweep(crew, net, rows.append)
            # Smaller points use some of the same nodes, so their pairs would say nothing new.
            if net.pairs and crew.config.nodes == max(config.nodes for config in configs):
                study.note(point, rows=rows, links=probe.pairwise(crew, net))
    finally:
        study.note(point, rows=rows)


def _profile(study: Study, point: int, crew: Crew, scale: Scale) -> None:
    config, data = crew.config, study.plan.points[point].data
    study.note(point, system=crew.system(), hosts=crew.nodes().hosts())
    check_network(crew)
    with between_hooks(crew):
        if isinstance(config.benchmark, Wrapped):
            return _beside_command(study, point, crew)
        assert data
        crew.provide(data)
        rows = probe.sweep(crew, probe.BRIEF) if config.ranks > 1 else []
        found = crew.on_ranks(
            PROFILE, ProfileJob(config=config, data=data, seconds=scale.profile_s)
        )
    return study.note(point, rows=rows, profile=Profile.model_validate(found[0]))


def _beside_command(study: Study, point: int, crew: Crew) -> None:
    remark = "A wrapped command cannot be profiled, so its training time is not split."
    rows = []
    try:
        rows = probe.sweep(crew, probe.BRIEF) if crew.config.ranks > 1 else []
    except TaskFailure as error:  # its nodes need not have torch outside its container
        remark += f" The network was not measured: {str(error).splitlines()[-1].strip()}"
    study.note(point, rows=rows, remark=remark)
