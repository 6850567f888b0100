"""The figures that a result publishes for `history` and `compare @last`, with their identities.

An identity covers the work, the number of ranks and the batch size. The system and the other
settings are left out, because their effect is what a trend should show.
"""

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from trainbench.compare.compared_result import Figure
from trainbench.compare.gate import UNSOUND
from trainbench.compare.members import Members
from trainbench.compare.pair import TIME_TO_TRAIN, time_per_sample_of
from trainbench.config.identity import identity_of
from trainbench.core.findings import DISTURBED, Finding
from trainbench.core.models import digest
from trainbench.report.text import plural
from trainbench.rules.result import Result
from trainbench.series.plan import Plan
from trainbench.tracking.record import TrackedFigure, findings_of_tag
from trainbench.tracking.results import Published

if TYPE_CHECKING:
    from mlflow import MlflowClient


SIZE_KEYS = ("nodes", "procs_per_node", "device")
# These parameters often differ between the series of one benchmark, and change no identity.
PARAMETERS_OF_ONE_JOB = ("out", "seed", "launcher.")


def series_figure(plan: Plan, result: Result) -> TrackedFigure:
    """The time per sample, which the gate tests too, or the time to train if none is logged."""
    batch_sizes = sorted({run.global_batch_size for run in result.runs if run.global_batch_size})
    figure = _identified(plan, batch_sizes, result.sizes)
    per_sample = time_per_sample_of(result)
    figure = _with_time(figure, per_sample, result.raw_score_seconds)
    return figure.replace(left_out=_why_left_out(result.verdict, result.findings))


def _identified(plan: Plan, batch_sizes: list[int], sizes: Mapping[str, float]) -> TrackedFigure:
    """A series' figure without its value. `batch_sizes` and `sizes` are what its runs logged."""
    config, benchmark, identity = plan.config, plan.config.benchmark, identity_of(plan.config)
    batch_size = benchmark.global_batch_size
    size = [benchmark.name, benchmark.division, config.nodes, config.ranks, config.device]
    # The subject of an official benchmark is only its round, which outlasts a change to our
    # definition of it. Only a wrapped command has no such definition.
    is_ours = benchmark.ruleset and benchmark.kind == "workload"
    format_1 = _hash([size, batch_size, identity.task if is_ours else identity.format_1_subject])
    supplied = plan.data.supplied if plan.data else None
    newest = _hash([size, batch_size or batch_sizes, identity.task, sizes, supplied])
    title = f"{benchmark.name} on {config.nodes} x {plural(config.local_ranks, 'rank')}"
    return TrackedFigure(
        identity=newest if plan.format > 1 else format_1,
        format_1_identity=format_1,
        title=f"{title} ({config.device})" + (f", batch size {batch_size}" if batch_size else ""),
        measure=TIME_TO_TRAIN,
        unit="s",
    )


def _with_time(
    figure: TrackedFigure, per_sample: float | None, to_train: float | None
) -> TrackedFigure:
    if per_sample:
        return figure.replace(measure="time per sample", value=per_sample)
    return figure.replace(value=to_train)


def figures_of_members(title: str, members: Members, system: str = "") -> list[TrackedFigure]:
    """A figure for each member of one job. `system` names what an inference benchmark tests."""
    figures = []
    for name, (side, *_) in members.sides.items():
        if side.figure:
            size = {key: side.facts[key] for key in SIZE_KEYS if key in side.facts}
            figures.append(tracked(title, side.figure, [name, size, system]))
    return figures


def tracked(title: str, figure: Figure, conditions: object = None) -> TrackedFigure:
    """`conditions` is whatever belongs to the identity besides the figure's own work."""
    return TrackedFigure(
        identity=_hash([title, figure.title, figure.work, figure.model, conditions]),
        title=title if figure.title == figure.measure else f"{title}, {figure.title}",
        measure=figure.measure,
        unit=figure.unit,
        value=figure.value,
        left_out=_why_left_out(figure.verdict, figure.findings),
    )


def _why_left_out(verdict: str, findings: Iterable[Finding]) -> str | None:
    if verdict == "invalid":
        return verdict
    codes = dict.fromkeys(found.code for found in findings if found.level != "note")
    return ", ".join(code for code in codes if code in UNSOUND or code in DISTURBED) or None


def _hash(content: object) -> str:
    return digest(content)[:16]


class FigureReader:
    """Reads the figures of published results, including the series that 0.2.0 published.

    Those have no figures of their own. Their identity comes from `plan.json`, which is downloaded
    once for all series with the same parameters.
    """

    def __init__(self, client: "MlflowClient") -> None:
        self._client = client
        self._by_parameters: dict[str, TrackedFigure | None] = {}

    def figures_of(self, result: Published) -> list[TrackedFigure]:
        if (figures := result.figures) or result.tags["kind"] != "series":
            return figures
        parameters = result.parameters.items()
        key = digest({k: v for k, v in parameters if not k.startswith(PARAMETERS_OF_ONE_JOB)})
        if not self._by_parameters.get(key):
            self._by_parameters[key] = self._from_plan(result.run_id)
        if not (figure := self._by_parameters[key]):
            return []
        rate = result.metrics.get("samples_per_s")
        figure = _with_time(figure, rate and 1 / rate, result.metrics.get("raw_score_seconds"))
        findings = findings_of_tag(result.tags.get("findings", ""))
        return [figure.replace(left_out=_why_left_out(result.tags.get("verdict", ""), findings))]

    def _from_plan(self, run_id: str) -> TrackedFigure | None:
        if "plan.json" not in (file.path for file in self._client.list_artifacts(run_id)):
            return None
        with tempfile.TemporaryDirectory() as folder:
            file = self._client.download_artifacts(run_id, "plan.json", folder)
            return _identified(Plan.load(Path(file)), [], {})
