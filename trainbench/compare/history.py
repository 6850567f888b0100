"""`history`: the published results as one trend for each identity, with what changed at a shift."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import islice, takewhile
from typing import TYPE_CHECKING, NamedTuple

from pydantic import Field

from trainbench.compare.compared_result import named_once, settings_of
from trainbench.compare.shifts import analyse
from trainbench.compare.tracked import FigureReader
from trainbench.core.command_line import given, without
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, has_error, note, warning
from trainbench.core.models import Frozen, Stored
from trainbench.core.redaction import redact
from trainbench.report.text import plural
from trainbench.tracking.labels import Commit, Labels, is_label
from trainbench.tracking.record import OVERLOADED, TrackedFigure, findings_of_tag
from trainbench.tracking.results import (
    PAGE_SIZE,
    Published,
    experiments_by_name,
    published_results,
    values_in_use,
)
from trainbench.tracking.store import exists, open_store, store_uri

if TYPE_CHECKING:
    from mlflow import MlflowClient

MAX_RESULTS = 2000
SYSTEM_TAGS = ("system.", "node.")
# A result that is left out for one of these reasons has failed. Any other is only in doubt.
FAILURES = {"invalid", "failed", "unfinished", "no score", OVERLOADED}


class Entry(Frozen):
    """One result of a trend."""

    run_id: str
    started: datetime
    name: str | None
    commit: Commit | None
    tags: dict[str, str]
    value: float | None
    score_seconds: float | None  # the time to train, if it is a series
    left_out: str | None  # why it does not count, such as "invalid", "outlier" or a finding's code
    level: float | None = None  # the trend's fitted value at this result


class Difference(Frozen):
    what: str
    before: str | None
    after: str | None


class Shift(Frozen):
    """A lasting change. A sudden one lies just before `first`; a creep goes on until `last`."""

    is_creep: bool
    first: int  # the indices are into the trend's results
    last: int
    earliest: int  # within the noise, a sudden shift may lie before any of `earliest` to `latest`
    latest: int
    started: datetime  # of the result `first`
    before: float
    after: float
    slowdown: float  # as a fraction of the time, so it is negative for a speed-up
    changes: list[Difference]
    may_be_other_work: bool  # by the tests of `compare`; then it is not known to be a slow-down
    between_runs: tuple[str, str]  # the results whose changes are listed


class Trend(Frozen):
    identity: str
    title: str
    measure: str
    unit: str
    noise: float | None  # the relative standard deviation, or None if there are too few results
    shifts: list[Shift]
    results: list[Entry]  # oldest first


class History(Stored):
    store: str
    trends: list[Trend]  # the one with the newest result first
    findings: list[Finding] = Field(default_factory=list)


class Measured(NamedTuple):
    result: Published
    figure: TrackedFigure


def history(filters: Sequence[str], *, last: int) -> History:
    """The trends among the `last` results that match every filter.

    A filter is a benchmark's name, `name=`, `tags.KEY=` or `experiment=`.
    """
    if not 1 <= last <= MAX_RESULTS:
        raise BadInput(f"--last takes a number of results from 1 to {MAX_RESULTS:,}.")
    tags, uri = _tags_to_match(filters), store_uri()
    if not exists(uri):
        raise BadInput(f"There is no store at {uri}. Set MLFLOW_TRACKING_URI, or run a job first.")
    with open_store(uri) as client:
        experiment, reader = given(filters, "experiment"), FigureReader(client)
        found = published_results(client, tags, experiment=experiment, only_finished=False)
        results = list(islice(found, last))
        measured = [
            Measured(result, figure)
            for result in reversed(results)
            for figure in reader.figures_of(result)
        ]
        findings = [] if results else list(_why_no_match(client, tags, experiment))
    # A load that has overloaded the system every night has no trend.
    coped = {one.figure.identity for one in measured if one.figure.left_out != OVERLOADED}
    measured = [one for one in measured if one.figure.identity in coped]
    trends = [trend_of(line) for line in _by_identity(measured)]
    trends.sort(key=lambda trend: trend.results[-1].started, reverse=True)
    findings += _what_trends_omit(results, measured)
    if len(results) == last:
        message = f"Only the latest {last:,} results were read. Name a benchmark, or use --last."
        findings.append(note("latest_only", message))
    return History(store=redact(uri, []), trends=trends, findings=findings)


def _why_no_match(
    client: "MlflowClient", tags: Mapping[str, str], experiment: str | None
) -> Iterator[Finding]:
    """Show what the store has instead, which reveals a filter that is misspelt."""
    if experiment and experiment not in (names := experiments_by_name(client)):
        yield note("no_match", f"The store's experiments are {', '.join(sorted(names))}.")
    elif others := list(islice(published_results(client, {}, experiment=experiment), PAGE_SIZE)):
        yield note("no_match", f"The store has other results. {values_in_use(tags, others)}")


def _what_trends_omit(
    results: Sequence[Published], measured: Sequence[Measured]
) -> Iterator[Finding]:
    """Report the benchmarks whose latest results do not count, and jobs that have no trend.

    This goes by benchmark and not by trend, since a job that fails may lose its identity.
    """
    reasons: dict[str, str | None] = {}  # by run, for those that have figures
    for result, figure in measured:
        reasons[result.run_id] = reasons.get(result.run_id) or _why_left_out(result, figure)
    by_benchmark: dict[str, list[Published]] = {}
    for result in results:
        by_benchmark.setdefault(_benchmark_of(result), []).append(result)

    def why(result: Published) -> str | None:
        without_figures = "no score" if result.status == "finished" else result.status
        # A sweep has no figure for a point that failed, but it has an error.
        is_failed = has_error(findings_of_tag(result.tags.get("findings", "")))
        return reasons.get(result.run_id, without_figures) or ("failed" if is_failed else None)

    unfollowed = []
    for name, newest_first in by_benchmark.items():
        if not any(result.run_id in reasons for result in newest_first):
            unfollowed += [result.tags["kind"] for result in newest_first]
        elif latest := list(takewhile(why, newest_first)):
            causes = dict.fromkeys(filter(None, map(why, latest)))
            which = f"{len(latest)} results of {name} are" if latest[1:] else f"result of {name} is"
            yield warning(
                "latest_failed" if FAILURES & causes.keys() else "latest_left_out",
                f"The latest {which} not sound: {', '.join(causes)}. The newest is run "
                f"{latest[0].run_id[:8]} of {latest[0].started.astimezone():%Y-%m-%d}.",
            )
    if unfollowed:
        yield note(
            "not_followed",
            f"No figure to follow was found in {plural(len(unfollowed), 'result')} of the kind "
            f"{' or '.join(sorted(set(unfollowed)))}.",
        )


def _benchmark_of(result: Published) -> str:
    kind, name = result.tags["kind"], result.tags.get("benchmark", "")
    if kind != "series":
        return f"{name} ({kind})" if name else kind
    ranks = result.parameters.get("ranks")
    return f"{name} on {plural(int(ranks), 'rank')}" if ranks else name


def _tags_to_match(filters: Sequence[str]) -> dict[str, str]:
    others = [word for word in without(filters, "experiment") if not is_label(word)]
    names = [word.removeprefix("benchmark=") for word in others]
    if len(names) > 1 or any("=" in name for name in names):
        raise BadInput("history takes one benchmark's name, name=, tags.KEY= and experiment=.")
    return Labels.from_overrides(filters).mlflow_tags | ({"benchmark": names[0]} if names else {})


def _by_identity(measured: Sequence[Measured]) -> Iterable[list[Measured]]:
    """Group the figures. A series of 0.2.0 joins the first later trend that it is like."""
    successors: dict[str | None, str] = {}
    for _, figure in measured:
        if figure.identity != figure.format_1_identity:
            successors.setdefault(figure.format_1_identity, figure.identity)
    identified = [
        (successors.get(one.figure.identity, one.figure.identity), one) for one in measured
    ]
    latest_measure = {key: one.figure.measure for key, one in identified if one.figure.value}
    lines: dict[tuple[str, str | None], dict[int, Measured]] = {}
    for identity, one in identified:
        # A result without a value has no measure of its own, and stays with the latest that has.
        measure = one.figure.measure if one.figure.value else latest_measure.get(identity)
        line = lines.setdefault((identity, measure), {})
        line[one.result.start_ms] = one  # the copy of a job has the same start, and counts once
    return (list(line.values()) for line in lines.values())


def trend_of(line: Sequence[Measured]) -> Trend:
    """Analyse the results of one identity, oldest first."""
    newest = next((one for one in reversed(line) if one.figure.value), line[-1]).figure
    entries = list(map(_entry, line))
    usable = [index for index, entry in enumerate(entries) if not entry.left_out]
    found = analyse([entries[index].value or 0 for index in usable])
    for place, index in enumerate(usable):
        left_out = "outlier" if place in found.outliers else None
        entries[index] = entries[index].replace(left_out=left_out, level=found.fitted.get(place))

    def shift(first: int, last: int, span: tuple[int, int], before: float, after: float) -> Shift:
        """`span` has the last result that surely lies before the change, and the first after."""
        start, end = (line[usable[place]].result for place in span)
        is_creep = first != last
        logged, may_be_other_work = _changes_of_work(start, end)
        return Shift(
            is_creep=is_creep,
            first=usable[first],
            last=usable[last],
            earliest=usable[first if is_creep else span[0] + 1],
            latest=usable[span[1]],
            started=entries[usable[first]].started,
            before=before,
            after=after,
            slowdown=(before / after if newest.unit.endswith("/s") else after / before) - 1,
            changes=[*logged, *_changes(start, end)],
            may_be_other_work=may_be_other_work,
            between_runs=(start.run_id, end.run_id),
        )

    shifts = [
        shift(s.first, s.first, (s.earliest - 1, s.latest), s.before, s.after) for s in found.steps
    ]
    shifts += [shift(s.first, s.last, (s.first, s.last), s.before, s.after) for s in found.slopes]
    return Trend(
        identity=newest.identity,
        title=newest.title,
        measure=newest.measure,
        unit=newest.unit,
        noise=found.noise,
        shifts=sorted(shifts, key=lambda shift: (shift.first, shift.is_creep)),
        results=entries,
    )


def _why_left_out(result: Published, figure: TrackedFigure) -> str | None:
    return figure.why_unusable if result.status == "finished" else result.status


def _entry(measured: Measured) -> Entry:
    result, figure = measured
    return Entry(
        run_id=result.run_id,
        started=result.started,
        name=result.labels.name,
        commit=result.labels.commit,
        tags=result.labels.tags,
        value=figure.value,
        score_seconds=result.metrics.get("score_seconds"),
        left_out=_why_left_out(result, figure),
    )


def _changes(before: Published, after: Published) -> list[Difference]:
    old, new = _facts(before), _facts(after)
    names = dict.fromkeys([*old, *new])
    if bool(before.figures) != bool(after.figures):  # 0.2.0 recorded other facts than we do
        names = dict.fromkeys(name for name in old if name in new)
    changed = named_once([name for name in names if old.get(name) != new.get(name)])
    return [Difference(what=name, before=old.get(name), after=new.get(name)) for name in changed]


def _changes_of_work(before: Published, after: Published) -> tuple[list[Difference], bool]:
    """What two series of the user's own code logged or read differently, and if that matters.

    This downloads their results, so it is done only at a shift.
    """
    if not (after.tags["kind"] == "series" and "benchmark.revision" in after.parameters):
        return [], False
    from trainbench.compare.loading import members_of
    from trainbench.compare.same_work import unlisted_changes, why_unlike

    try:
        a, b = (members_of(result.run_id, None).all_sides[0] for result in (before, after))
    except BadInput:  # the store's files are on another machine
        return [], False
    found = unlisted_changes(a, b)
    changes = [Difference(what=key, before=old, after=new) for key, old, new in found]
    return changes, bool(why_unlike(a, b))


def _facts(result: Published) -> dict[str, str]:
    """The system with its software, then the settings, and then the commit and the tags."""
    tags = sorted(result.tags.items())
    system = {
        # MLflow's keys cannot hold the $ that marks a variable, and have _ in its place.
        re.sub("^_", "$", key.partition(".")[2]): text
        for key, text in tags
        if key.startswith(SYSTEM_TAGS)
    }
    return system | settings_of(dict(sorted(result.parameters.items()))) | result.labels.facts
