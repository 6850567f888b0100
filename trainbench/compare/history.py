"""`history`: the published results as one trend for each identity, with what changed at a shift."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from pydantic import Field

from trainbench.compare.compared_result import settings_of
from trainbench.compare.shifts import analyse
from trainbench.compare.tracked import FigureReader
from trainbench.core.command_line import given, without
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, note
from trainbench.core.models import Frozen, Stored
from trainbench.core.redaction import redact
from trainbench.tracking.labels import Commit, Labels, is_label
from trainbench.tracking.record import TrackedFigure
from trainbench.tracking.results import Published, published_results
from trainbench.tracking.store import exists, open_store, store_uri

MAX_RESULTS = 2000
SYSTEM_TAGS = ("system.", "node.")


class Entry(Frozen):
    """One result of a trend."""

    run_id: str
    started: datetime
    name: str | None
    commit: Commit | None
    tags: dict[str, str]
    value: float | None
    score_seconds: float | None  # the time to train, if it is a series
    left_out: str | None  # why it does not count: "invalid", "outlier" or a disturbance's code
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
        found = published_results(client, tags, experiment=given(filters, "experiment"))
        results, reader = list(islice(found, last)), FigureReader(client)
        measured = [
            Measured(result, figure)
            for result in reversed(results)
            for figure in reader.figures_of(result)
        ]
    trends = [trend_of(line) for line in _by_identity(measured)]
    trends.sort(key=lambda trend: trend.results[-1].started, reverse=True)
    findings = []
    if len(results) == last:
        message = f"Only the latest {last:,} results were read. Name a benchmark, or use --last."
        findings.append(note("latest_only", message))
    return History(store=redact(uri, []), trends=trends, findings=findings)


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
            changes=_changes(start, end),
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
        left_out=figure.why_unusable,
    )


def _changes(before: Published, after: Published) -> list[Difference]:
    old, new = _facts(before), _facts(after)
    names = dict.fromkeys([*old, *new])
    if bool(before.figures) != bool(after.figures):  # 0.2.0 recorded other facts than we do
        names = dict.fromkeys(name for name in old if name in new)
    return [
        Difference(what=name, before=old.get(name), after=new.get(name))
        for name in names
        if old.get(name) != new.get(name)
    ]


def _facts(result: Published) -> dict[str, str]:
    """The system with its software, then the settings, and then the commit and the tags."""
    tags = sorted(result.tags.items())
    system = {key.partition(".")[2]: text for key, text in tags if key.startswith(SYSTEM_TAGS)}
    return system | settings_of(dict(sorted(result.parameters.items()))) | result.labels.facts
