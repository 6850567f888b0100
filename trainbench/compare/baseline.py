"""Finds the baseline that `@last`, `@last:N` or `@tags.KEY=VALUE` names in the tracking store."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from trainbench.compare.loading import RUN_ID, members_of
from trainbench.compare.members import Members
from trainbench.compare.pooling import MIN_POOLED
from trainbench.compare.setups import unbroken_run
from trainbench.compare.tracked import FigureReader
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, error, note, warning
from trainbench.core.redaction import redact
from trainbench.jobs.kinds import kind_at
from trainbench.report.text import plural
from trainbench.series.suite import Suite
from trainbench.tracking.labels import Labels, is_label
from trainbench.tracking.record import JOB_TAG, OVERLOADED, Record, TrackedFigure
from trainbench.tracking.results import Published, published_results, values_in_use
from trainbench.tracking.store import exists, open_store, store_uri

if TYPE_CHECKING:
    from mlflow import MlflowClient

MAX_POOLED = 50
MAX_NAMED = 5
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
    # If no result matches the selector's name and tags, the latest that would do without them.
    unfiltered: list[Published] = field(default_factory=list)


def baseline_of(text: str, b: str | Path, b_members: Members) -> Members:
    """A, in which each member has the chosen earlier results, newest first."""
    selector, uri = Selector.parse(text), store_uri()
    baseline = Members(b_members.kind, is_from_store=True)
    targets = _targets_in(Path(b), baseline.findings) if Path(b).exists() else []
    searches = [Search() for _ in targets]
    if exists(uri):
        with open_store(uri) as client:
            targets = targets or [_target_of_run(client, str(b))]
            searches = [_search(client, target, selector) for target in targets]
    for target, search in zip(targets, searches, strict=True):
        nights = [members_of(result.run_id, None) for result in search.chosen]
        count, changed = unbroken_run(nights, [result.labels.tags for result in search.chosen])
        baseline.findings += _findings(target, search, selector, uri, count, changed)
        for index in range(count if count >= MIN_POOLED else min(count, 1)):
            baseline.run_ids.append(search.chosen[index].run_id)
            for name, sides in nights[index].sides.items():
                # An earlier sweep may have had more points than B was asked for.
                if name in b_members.sides or b_members.has_failed(name):
                    baseline.sides.setdefault(name, []).extend(sides)
    return baseline


def _targets_in(path: Path, findings: list[Finding]) -> list[Target]:
    if not (kind := kind_at(path)):
        raise BadInput(f"{path} is not the folder of a job, so the store has no baseline for it.")
    job = kind(path)
    jobs = job.existing_members() if isinstance(job, Suite) else [job]
    jobs = [each for each in jobs if each.has_result()]
    if isinstance(job, Suite):
        # A benchmark that never ran has no identity to search by, and must not pass unnoticed.
        lacking = sorted({*job.member_names()} - {each.path.name for each in jobs})
        findings += [error("missing", f"B has no result of {name}.") for name in lacking]
    targets = [_target_of_record(each.record()) for each in jobs]
    if not any(target.figures for target in targets):
        raise BadInput(
            f"{path} has no figure by which to find a baseline. That needs a result of a series, "
            "a suite, `bench`, `net`, a quick sweep or one inference benchmark."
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
        reasons = [match.why_unusable for match in matches if match]
        if not (matches and all(matches)):
            found.others += 1
        elif reason := _why_no_baseline(reasons):
            found.left_out.append(f"run {result.run_id[:8]} ({reason})")
        else:
            found.chosen.append(result)
            if len(found.chosen) == selector.results:
                break
    if selector.labels.overrides and not (found.chosen or found.left_out):
        found.unfiltered = _search(client, target, Selector(MAX_NAMED, Labels())).chosen
    return found


def _why_no_baseline(reasons: Sequence[str | None]) -> str | None:
    """`reasons` has one entry for each figure. A sweep may end in overload and still be sound."""
    faults = (reason for reason in reasons if reason and reason != OVERLOADED)
    return next(faults, OVERLOADED if all(reasons) else None)


def _findings(
    target: Target, search: Search, selector: Selector, uri: str, count: int, changed: Sequence[str]
) -> Iterator[Finding]:
    """`count` of the chosen results match the newest, and the next one differs in `changed`."""
    if search.left_out:
        yield note("left_out", f"The baseline leaves out {_listed(search.left_out)}.")
    if not count:
        yield warning("no_baseline", _why_none(target, search, selector, uri))
    elif count < selector.results:
        message = f"The store has only {plural(count, 'earlier result')} to pool for {target.name}."
        if changed:
            message = (
                f"The pool for {target.name} ends after {plural(count, 'result')}, because run "
                f"{search.chosen[count].run_id[:8]} differs from the latest in {_listed(changed)}."
            )
        if count < MIN_POOLED:
            message += (
                f" The variation between nights needs {MIN_POOLED}, so the interval leaves it out, "
                "and the baseline is the latest result alone."
            )
        yield note("few_results", message)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:MAX_NAMED]) + (" and more" if names[MAX_NAMED:] else "")


def _why_none(target: Target, search: Search, selector: Selector, uri: str) -> str:
    labels = " and ".join(selector.labels.overrides)
    message = f"{redact(uri, [])} has no earlier result {f'with {labels} ' if labels else ''}"
    message += f"that can be the baseline of {target.name}."
    if search.left_out:
        return f"{message} None of those of the same work and size is a sound measurement."
    if search.unfiltered:
        in_use = values_in_use(selector.labels.mlflow_tags, search.unfiltered)
        return f"{message} Without that filter it has some, so check its spelling. {in_use}"
    if not any(figure.value for figure in target.figures):
        return f"{message} B has no score, so its work may not be known."
    if search.others:
        return (
            f"{message} It has {plural(search.others, 'result')} of other work or size: another "
            "model, data, target, user's file, number of ranks, batch size or load. To gate edits "
            "to your own code, state benchmark.revision."
        )
    return f"{message} That is expected on the first night. Otherwise, check MLFLOW_TRACKING_URI."
