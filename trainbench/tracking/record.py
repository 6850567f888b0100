"""The record that a job makes of its result, and how it is published as a tree of MLflow runs.

Runs are found again by their tags and only what is missing is written, so it is always safe to
publish again.
"""

import math
import re
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic import ConfigDict

from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, disturbances, has_error
from trainbench.core.models import Frozen, digest, flattened
from trainbench.core.redaction import redact
from trainbench.tracking.labels import NAME, Labels
from trainbench.tracking.store import (
    DESCRIPTION_TAG,
    MAX_KEY_LENGTH,
    MAX_VALUE_LENGTH,
    experiment_id,
    open_store,
    runs_in,
)

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric as MlflowMetric
    from mlflow.entities import Run

JOB_TAG = "trainbench.id"  # on the run of a job and on the runs of its parts
PART_TAG = "trainbench.log"  # which part of the job a child run is
CONTENT_TAG = "trainbench.done"  # a hash of the record that the run was written from
PARENT_TAG = "mlflow.parentRunId"
FIGURE_TAGS = "trainbench.figure."  # followed by a number; each holds a TrackedFigure
OVERLOADED = "overloaded"  # why a figure has no value, though nothing went wrong with its job
RUN_NAME_TAG = "mlflow.runName"
SHORT_VERDICTS = dict.fromkeys(["complete", "throughput", "throughput only"], "ok")  # in run names
MLFLOW_STATUS = {"finished": "FINISHED", "failed": "FAILED", "unfinished": "KILLED"}

Status = Literal["finished", "failed", "unfinished"]


class Metric(NamedTuple):
    """One point of a curve. It is left out if its value is None."""

    key: str
    value: float | None
    step: int = 0
    time_ms: int | None = None  # by default, when the work ended


class Timeline(NamedTuple):
    """When the work started and ended, and the curves that were measured along the way."""

    start_ms: int | None = None  # None stands for the time of publishing
    end_ms: int | None = None
    curves: Sequence[Metric] = ()


class TrackedFigure(Frozen):
    """A figure that `history` follows over time, and by which `compare @last` finds a baseline."""

    model_config = ConfigDict(extra="ignore")  # a later release may share the store

    identity: str  # only figures with the same one can be compared
    format_1_identity: str | None = None  # that of the same series, had 0.2.0 planned it
    title: str
    measure: str
    unit: str  # higher is better if it ends in "/s", and otherwise lower is
    value: float | None = None
    left_out: str | None = None  # "invalid", OVERLOADED, or the codes that make it unsound

    @property
    def why_unusable(self) -> str | None:
        return self.left_out or (None if (self.value or 0) > 0 else "no score")

    def is_like(self, other: "TrackedFigure") -> bool:
        ours, theirs = ((one.identity, one.format_1_identity) for one in (self, other))
        return self.identity in theirs or other.identity in ours


@dataclass(frozen=True)
class Record:
    """A job, or a part of one, as one MLflow run.

    A child that has a `folder` is a job itself: it has the same MLflow run whether it is published
    alone or under a parent. Any other child is a part of its parent. It goes into the parent's
    experiment, and its id only has to differ from those of its siblings.
    """

    id: str
    name: str
    experiment: str = "trainbench"
    # A JSON file in the folder must contain the id, so that a copy can be told from a moved folder.
    folder: Path | None = None
    status: Status = "finished"
    # The verdict and the score. By default, publishing takes them from the job's document.
    outcome: str = ""
    description: str | None = None  # Markdown
    # Nested mappings become dotted keys. MLflow keeps the first value that a parameter was given.
    parameters: Mapping[str, Any] = field(default_factory=dict)
    tags: Mapping[str, Any] = field(default_factory=dict)
    # MLflow cannot delete a metric, so these are held back while the status is "unfinished".
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    figures: Sequence[TrackedFigure] = ()
    # Give a function if the timeline is slow to read. It is not called for an unchanged record.
    timeline: Timeline | Callable[[], Timeline] = field(default_factory=Timeline)
    # These are uploaded again only if their size changes, so put a result file in `texts` instead.
    files: Sequence[Path] = ()
    texts: Mapping[str, str] = field(default_factory=dict)
    children: Sequence["Record"] = ()
    # Set on a part whose metrics can never change. If other values have been published for it,
    # they came from another copy of the folder.
    is_immutable: bool = False

    def labelled(self, labels: Labels) -> "Record":
        return replace(self, name=labels.name or self.name, tags=labels.mlflow_tags | {**self.tags})

    @property
    def run_name(self) -> str:
        """The outcome comes first, since MLflow's run list shows no tags or metrics by default."""
        return " | ".join(filter(None, [self.outcome, self.name]))[:MAX_KEY_LENGTH]


def outcome_text(verdict: str, score: str, findings: Sequence[Finding]) -> str:
    """Return text such as "valid, 2.81 s". The run list shows about 20 characters by default."""
    if disturbances(findings) and not has_error(findings):
        verdict = "disturbed"
    return ", ".join(filter(None, [SHORT_VERDICTS.get(verdict, verdict), score]))


def findings_tag(findings: Iterable[Finding]) -> str:
    lines = [f"- {finding.level} `{finding.code}`: {finding.message}" for finding in findings]
    return "\n".join(lines) or "none"


def findings_of_tag(text: str) -> list[Finding]:
    lines = re.findall(r"^- (error|warning|note) `(\w+)`: (.*)", text, re.MULTILINE)
    return [Finding(level=level, code=code, message=message) for level, code, message in lines]


def publish(client: "MlflowClient", record: Record) -> str:
    """Write whatever the tracking store lacks of the record, and return the id of its run."""
    return _JobRuns(client, record).write(record, part=None, parent=None)


def attach(client: "MlflowClient", record: Record, name: str, text: str) -> str | None:
    """Add a file to the record's run and return the run's id, or None if it is not published."""
    run = _JobRuns(client, record).runs.get(None)
    if run is None:
        return None
    client.log_text(run.info.run_id, text, name)
    return str(run.info.run_id)


@contextmanager
def fetched(uri: str, run_id: str, names: Collection[str]) -> Iterator[tuple[Path, dict[str, str]]]:
    """Yield a temporary folder with those of the named files that the run has, and its tags."""
    with tempfile.TemporaryDirectory() as folder:
        with open_store(uri) as client:
            from mlflow.exceptions import MlflowException

            try:
                tags = client.get_run(run_id).data.tags
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
                raise BadInput(
                    f"{redact(uri, [])} has no run {run_id}. Set MLFLOW_TRACKING_URI to its store."
                ) from error
            for file in client.list_artifacts(run_id):
                if file.path in names:
                    client.download_artifacts(run_id, file.path, folder)
        yield Path(folder), tags


class _JobRuns:
    """The MLflow runs of one job, by the key of their part. The job's own run has the key None."""

    def __init__(self, client: "MlflowClient", job: Record) -> None:
        self.client = client
        self.experiment = experiment_id(client, job.experiment)
        self.job_id, self.runs = job.id, self._search(job.id)
        if job.folder and None in self.runs:
            # A copy of a folder has the original's id in its plan, but gets runs of its own.
            copy_id = digest([job.id, job.folder.resolve()])[:32]
            runs_of_copy = self._search(copy_id)
            if runs_of_copy or self._has_original_elsewhere(job.folder) or self._contradicts(job):
                self.job_id, self.runs = copy_id, runs_of_copy

    def _search(self, job_id: str) -> dict[str | None, "Run"]:
        runs = runs_in(self.client, self.experiment, f"tags.`{JOB_TAG}` = '{job_id}'")
        return {run.data.tags.get(PART_TAG): run for run in runs}

    def _has_original_elsewhere(self, folder: Path) -> bool:
        """Whether the job was published from another folder, and is still there."""
        published = self.runs[None].data.tags.get("folder")
        with suppress(OSError):
            if published and not folder.samefile(published):
                files = Path(published).glob("*.json")
                return any(self.job_id in file.read_text(errors="replace") for file in files)
        return False

    def _contradicts(self, job: Record) -> bool:
        """Whether a published part is missing from this job, or has other measurements in it."""
        parts = dict(_parts_of(job))
        for key, run in self.runs.items():
            if key is None:
                continue
            if key not in parts:
                return True
            if parts[key].is_immutable:
                for name, value in parts[key].metrics.items():
                    if run.data.metrics.get(name) not in (None, value):
                        return True
        return False

    def write(self, record: Record, part: str | None, parent: str | None) -> str:
        """Bring the run of the record and those of its children up to date."""
        client, run, content = self.client, self.runs.get(part), _content_hash(record)
        status = MLFLOW_STATUS[record.status]
        if run and parent and run.data.tags.get(PARENT_TAG) != parent:
            # The former parent has been deleted, or the job was first published without one.
            client.set_tag(run.info.run_id, PARENT_TAG, parent, synchronous=True)
        if run and (run.data.tags.get(CONTENT_TAG), run.info.status) == (content, status):
            self._write_children(record, part, run.info.run_id)
            return str(run.info.run_id)

        timeline = record.timeline() if callable(record.timeline) else record.timeline
        if run is None:
            # A new run is RUNNING until it is complete, so it can have its hash from the start.
            tags = {JOB_TAG: self.job_id, PART_TAG: part, PARENT_TAG: parent, CONTENT_TAG: content}
            run = client.create_run(
                self.experiment, timeline.start_ms, _as_text(tags), record.run_name
            )
        run_id = str(run.info.run_id)
        self._write_children(record, part, run_id)
        self._write_content(run, record, timeline)
        client.set_terminated(run_id, status, timeline.end_ms)
        if run.data.tags.get(CONTENT_TAG) != content:
            client.set_tag(run_id, CONTENT_TAG, content, synchronous=True)
        return run_id

    def _write_children(self, record: Record, part: str | None, run_id: str) -> None:
        for child in record.children:
            if child.folder:
                _JobRuns(self.client, child).write(child, part=None, parent=run_id)
            else:
                self.write(child, _part_key(part, child), parent=run_id)

    def _write_content(self, run: "Run", record: Record, timeline: Timeline) -> None:
        from mlflow.entities import Param, RunTag

        metrics = list(timeline.curves)
        if record.status != "unfinished":
            metrics += [Metric(key, value) for key, value in record.metrics.items()]
        end_ms = timeline.end_ms or int(time.time() * 1000)
        parameters = _as_text(record.parameters).items()
        self.client.log_batch(
            run.info.run_id,
            list(self._new_metrics(run, metrics, end_ms)),
            [Param(key, text) for key, text in parameters if key not in run.data.params],
            [RunTag(key, text) for key, text in _tags_of(record).items()],
            synchronous=True,
        )
        for path in record.files:
            self.client.log_artifact(run.info.run_id, str(path))
        for name, text in record.texts.items():
            self.client.log_text(run.info.run_id, text, name)

    def _new_metrics(
        self, run: "Run", metrics: Sequence[Metric], end_ms: int
    ) -> Iterator["MlflowMetric"]:
        """The metrics that the run does not have yet, with keys and values that MLflow accepts."""
        from mlflow.entities import Metric as MlflowMetric

        stored = {}  # The values are kept as text, because NaN does not equal itself.
        for key in run.data.metrics:
            history = self.client.get_metric_history(run.info.run_id, key)
            for point in sorted(history, key=lambda point: point.timestamp):
                stored[key, point.step] = str(float(point.value))
        for metric in metrics:
            if metric.value is None:
                continue
            key = _valid_key(metric.key)
            # MLflow would store an infinity as the largest float, which looks like a measurement.
            value = float(metric.value) if math.isfinite(metric.value) else math.nan
            if stored.get((key, metric.step)) != str(value):
                yield MlflowMetric(key, value, metric.time_ms or end_ms, metric.step)


def _parts_of(record: Record, key: str | None = None) -> Iterator[tuple[str, Record]]:
    for child in record.children:
        if not child.folder:
            yield _part_key(key, child), child
            yield from _parts_of(child, _part_key(key, child))


def _part_key(parent_key: str | None, part: Record) -> str:
    return f"{parent_key}/{part.id}" if parent_key else part.id


def _content_hash(record: Record) -> str:
    """Times are left out, because a job may take them from files that it rewrites unchanged."""
    curves = () if callable(record.timeline) else record.timeline.curves
    return digest(
        [
            record.status,
            _as_text(record.parameters),
            _tags_of(record),
            _as_text(record.metrics),
            [(point.key, str(point.value), point.step) for point in curves],
            [(path.name, path.stat().st_size) for path in record.files],
            dict(record.texts),
        ]
    )


def _tags_of(record: Record) -> dict[str, str]:
    folder = record.folder.absolute() if record.folder else None
    names = {NAME: record.name, RUN_NAME_TAG: record.run_name} if record.outcome else {}
    figures = {
        f"{FIGURE_TAGS}{index}": figure.model_dump_json(exclude_none=True)
        for index, figure in enumerate(record.figures)
    }
    about = {"folder": folder, DESCRIPTION_TAG: record.description}
    return _as_text({**about, **record.tags, **names, **figures})


def _as_text(tree: Mapping[str, Any]) -> dict[str, str]:
    return {_valid_key(key): text[:MAX_VALUE_LENGTH] for key, text in flattened(tree)}


def _valid_key(name: str) -> str:
    return re.sub(r"[^\w. -]", "_", name)[:MAX_KEY_LENGTH]
