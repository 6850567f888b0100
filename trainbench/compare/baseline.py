"""Finds the baseline that `@last`, `@last:N` or `@tags.KEY=VALUE` names in the tracking store."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from trainbench.compare.loading import RUN_ID, members_of
from trainbench.compare.members import Members
from trainbench.compare.pooling import MIN_POOLED
from trainbench.compare.tracked import FigureReader
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, note, warning
from trainbench.core.redaction import redact
from trainbench.jobs.kinds import kind_at
from trainbench.report.text import plural
from trainbench.series.suite import Suite
from trainbench.tracking.labels import Labels, is_label
from trainbench.tracking.record import JOB_TAG, Record, TrackedFigure
from trainbench.tracking.results import Published, published_results
from trainbench.tracking.store import exists, open_store, store_uri

if TYPE_CHECKING:
    from mlflow import MlflowClient

MAX_POOLED = 50
MAX_SEARCHED = 1000  # earlier results of the same benchmark
LAST = re.compile(r"last(?::([0-9]{1,9}))?")
SEPARATOR = re.compile(r",(?=name=|tags\.)")  # any other comma is part of a value


class Selector(NamedTuple):
    results: int  # how many to pool
    labels: Labels

    @classmethod
    def parse(cls, text: str) -> Self:
        words = SEPARATOR.split(text.removeprefix("@"))
        last = LAST.fullmatch(words[0])
        filters = words[1:] if last else words
        if not all(map(is_label, filters)):
            raise BadInput(
                f"{redact(text)} names no baseline. Write @last, @last:5, @tags.KEY=VALUE, or "
                "several parts as in @last:5,tags.branch=main."
            )
        count = int(last[1] or 1) if last else 1
        if count != 1 and not MIN_POOLED <= count <= MAX_POOLED:
            raise BadInput(f"A pooled baseline has {MIN_POOLED} to {MAX_POOLED} results.")
        return cls(count, Labels.from_overrides(filters))


class Target(NamedTuple):
    """A job of B, for which a baseline is wanted."""

    name: str
    job_id: str
    start_ms: int | None
    tags: dict[str, str]  # the kind and the benchmark, which its baseline must share
    figures: Sequence[TrackedFigure]


@dataclass
class Search:
    """The outcome of the search for one job's baseline."""

    chosen: list[Published] = field(default_factory=list)  # newest first
    left_out: list[str] = field(default_factory=list)  # why results of its identity were skipped
    others: int = 0  # results of the same benchmark with another identity


def baseline_of(text: str, b: str | Path, b_members: Members) -> Members:
    """A, in which each member has the chosen earlier results, newest first."""
    selector, uri = Selector.parse(text), store_uri()
    targets = _targets_in(Path(b)) if Path(b).exists() else []
    searches = [Search() for _ in targets]
    if exists(uri):
        with open_store(uri) as client:
            targets = targets or [_target_of_run(client, str(b))]
            searches = [_search(client, target, selector) for target in targets]
    baseline = Members(b_members.kind, is_from_store=True)
    for target, search in zip(targets, searches, strict=True):
        baseline.findings += _findings(target, search, selector, uri)
        for result in search.chosen if len(search.chosen) >= MIN_POOLED else search.chosen[:1]:
            baseline.run_ids.append(result.run_id)
            for name, sides in members_of(result.run_id, None).sides.items():
                # An earlier sweep may have had more points than B was asked for.
                if name in b_members.sides or b_members.has_failed(name):
                    baseline.sides.setdefault(name, []).extend(sides)
    return baseline


def _targets_in(path: Path) -> list[Target]:
    if not (kind := kind_at(path)):
        raise BadInput(f"{path} is not the folder of a job, so the store has no baseline for it.")
    job = kind(path)
    jobs = job.existing_members() if isinstance(job, Suite) else [job]
    targets = [_target_of_record(each.record()) for each in jobs if each.has_result()]
    if not any(target.figures for target in targets):
        raise BadInput(
            f"{path} has no figure by which to find a baseline. That needs a result of a series, "
            "a suite, `bench`, `net` or one inference benchmark."
        )
    return targets


def _target_of_record(record: Record) -> Target:
    timeline = record.timeline() if callable(record.timeline) else record.timeline
    tags = {key: record.tags[key] for key in ("kind", "benchmark") if key in record.tags}
    return Target(record.name, record.id, timeline.start_ms, tags, record.figures)


def _target_of_run(client: "MlflowClient", given: str) -> Target:
    run_id = RUN_ID.fullmatch(given)
    assert run_id  # B has been read already
    run = Published.of(client.get_run(run_id[1]))
    tags = {key: run.tags[key] for key in ("kind", "benchmark") if key in run.tags}
    if not (figures := FigureReader(client).figures_of(run)):
        raise BadInput(f"The MLflow run {run.run_id} has no figure by which to find a baseline.")
    return Target(str(run.labels.name), run.tags[JOB_TAG], run.start_ms, tags, figures)


def _search(client: "MlflowClient", target: Target, selector: Selector) -> Search:
    found, reader = Search(), FigureReader(client)
    tags = selector.labels.mlflow_tags | target.tags
    earlier = published_results(client, tags, before_ms=target.start_ms)
    for result in islice(earlier, MAX_SEARCHED):
        # The copy of a job's folder is published as a run of its own, with the same start.
        is_copy = any(result.start_ms == chosen.start_ms for chosen in found.chosen)
        if is_copy or result.tags.get(JOB_TAG) == target.job_id:
            continue
        theirs = reader.figures_of(result)
        matches = [next(filter(ours.is_like, theirs), None) for ours in target.figures]
        if not (matches and all(matches)):
            found.others += 1
        elif reasons := [match.why_unusable for match in matches if match and match.why_unusable]:
            found.left_out.append(f"run {result.run_id[:8]} ({reasons[0]})")
        else:
            found.chosen.append(result)
            if len(found.chosen) == selector.results:
                break
    return found


def _findings(target: Target, search: Search, selector: Selector, uri: str) -> list[Finding]:
    findings, count = [], len(search.chosen)
    if search.left_out:
        more = " and more" if search.left_out[MIN_POOLED:] else ""
        skipped = ", ".join(search.left_out[:MIN_POOLED]) + more
        findings.append(note("left_out", f"The baseline leaves out {skipped}."))
    if not count:
        findings.append(warning("no_baseline", _why_none(target, search, selector, uri)))
    elif count < selector.results:
        message = f"The store has only {plural(count, 'earlier result')} to pool for {target.name}."
        if count < MIN_POOLED:
            message += (
                f" The variation between nights needs {MIN_POOLED}, so the interval leaves it out, "
                "and the baseline is the latest result alone."
            )
        findings.append(note("few_results", message))
    return findings


def _why_none(target: Target, search: Search, selector: Selector, uri: str) -> str:
    labels = " and ".join(selector.labels.overrides)
    message = f"{redact(uri, [])} has no earlier result {f'with {labels} ' if labels else ''}"
    message += f"that can be the baseline of {target.name}."
    if search.others:
        return (
            f"{message} It has {plural(search.others, 'result')} with another identity: another "
            "model, data, target, user's file, number of ranks or batch size. To gate edits to "
            "your own code, state benchmark.revision."
        )
    return f"{message} That is expected on the first night. Otherwise, check MLFLOW_TRACKING_URI."
