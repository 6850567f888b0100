"""Describes the trends of `history` as a document."""

from collections.abc import Iterator
from datetime import datetime
from functools import partial
from pathlib import Path

from trainbench.compare.changes_table import change_row
from trainbench.compare.history import Entry, History, Shift, Trend
from trainbench.compare.shifts import MIN_LEVEL, MIN_RESULTS
from trainbench.report.document import Block, Document, Plots, Row, Table, Text, Tone, cell
from trainbench.report.plots import plot
from trainbench.report.text import measured_text, plural, seconds_text

BARS = "▁▂▃▄▅▆▇█"
MAX_BARS = 72
MAX_DETAILED = 12  # with more trends than this, the older ones get only a row of the overview
LATEST_ROWS = 5
MAX_CHANGES = 20
TONES: dict[str, Tone] = {
    "steady": "valid",
    "shifted": "warning",
    "unconfirmed": "warning",
    "failing": "invalid",
}


def history_document(found: History) -> Document:
    trends, detailed = found.trends, found.trends[:MAX_DETAILED]
    sections: dict[str, list[Block]] = {}
    if len(trends) > 1:
        sections["Trends"] = [Table([_overview_row(trend) for trend in trends])]
    sections["Results"] = [block for trend in detailed for block in _blocks(trend)]
    verdict, summary = _verdict(found)
    return Document(
        "History",
        verdict,
        TONES.get(verdict, "note"),
        summary=summary,
        findings=found.findings,
        sections=sections,
        csv_rows=lambda: [row for trend in trends for row in _csv_rows(trend)],
    )


def _verdict(found: History) -> tuple[str, str]:
    """A trend says nothing about the latest results if it leaves them out."""
    verdict, summary = _verdict_of_trends(found)
    codes = {finding.code for finding in found.findings}
    if "latest_failed" in codes:
        return "failing", f"The latest result failed or is unfinished. Of the others: {summary}"
    if "latest_left_out" in codes and verdict == "steady":
        return "unconfirmed", f"The latest result does not count. Of the others: {summary}"
    return verdict, summary


def _verdict_of_trends(found: History) -> tuple[str, str]:
    if not found.trends:
        return "no results", f"{found.store} has no result that matches and has a trend."
    judged = [trend for trend in found.trends if trend.noise]
    shifts = [(trend, shift) for trend in judged for shift in trend.shifts]
    if shifts:
        trend, shift = max(shifts, key=lambda pair: pair[1].started)
        count = f"{plural(len(shifts), 'shift')} in {plural(len(judged), 'trend')}"
        return "shifted", f"{count}. The latest is in {trend.title}: {_shift_text(trend, shift)}"
    if not judged:
        return "too few results", f"Finding a shift takes {MIN_RESULTS} results in one trend."
    if any(map(_ends_in_outlier, judged)):
        return "unconfirmed", "The latest result is far from the earlier ones."
    return "steady", f"No shift was found in {plural(len(judged), 'trend')}."


def _ends_in_outlier(trend: Trend) -> bool:
    counted = [entry for entry in trend.results if entry.left_out in (None, "outlier")]
    return bool(counted and counted[-1].left_out)


def _overview_row(trend: Trend) -> Row:
    latest = trend.results[-1]
    return {
        "Trend": trend.title,
        "Id": trend.identity[:8],
        "Results": len(trend.results),
        "Latest": _time(latest.started),
        "Value": _value(trend, latest.value),
        "Shifts": len(trend.shifts) if trend.noise else None,
    }


def _blocks(trend: Trend) -> Iterator[Block]:
    results = trend.results
    yield Text(f"{trend.title} [{trend.identity[:8]}]", is_heading=True)
    dates = f"{_day(results[0].started)} to {_day(results[-1].started)}"
    about = f"The {trend.measure} of {plural(len(results), 'result')}, {dates}."
    if trend.noise:
        about += f" It varies by {trend.noise:.1%} from one to the next."
    if left_out := [entry.left_out for entry in results if entry.left_out]:
        about += f" {len(left_out)} left out: {', '.join(dict.fromkeys(left_out))}."
    yield Text(about)
    yield Text(_bars(trend))
    yield Plots([(trend.title, partial(_draw, trend))])
    for shift in trend.shifts:
        is_gain = shift.slowdown < 0 and not shift.may_be_other_work
        yield Text(_shift_text(trend, shift), "valid" if is_gain else "warning")
        rows = [change_row(c.what, {"Before": c.before, "After": c.after}) for c in shift.changes]
        if len(rows) > MAX_CHANGES:
            rows[MAX_CHANGES:] = [{"Changed": f"{len(rows) - MAX_CHANGES} more; see --json"}]
        yield Table(rows) if rows else Text("Nothing that is recorded changed then.")
    if _ends_in_outlier(trend):
        message = f"The latest result is far off. It is a shift if {MIN_LEVEL} in a row agree."
        yield Text(message, "warning")
    shown = set(range(len(results))[-LATEST_ROWS:])
    for shift in trend.shifts:
        shown |= {shift.earliest - 1, shift.first, shift.last} - {-1}
    if len(shown) < len(results):
        which = f"the latest {LATEST_ROWS}" + (" and those at a shift" if trend.shifts else "")
        yield Text(f"Of {len(results):,} results, these are {which}. --to FILE.csv lists them all.")
    yield Table([_result_row(trend, results[index]) for index in sorted(shown)])


def _size_text(shift: Shift) -> str:
    if shift.may_be_other_work:
        return f"{abs(shift.slowdown):.1%} {'longer' if shift.slowdown > 0 else 'shorter'}"
    return f"{abs(shift.slowdown):.1%} {'slower' if shift.slowdown > 0 else 'faster'}"


def _shift_text(trend: Trend, shift: Shift) -> str:
    subject, size = f"The {trend.measure}" if shift.may_be_other_work else "It", _size_text(shift)
    values = f"from {_value(trend, shift.before)} to {_value(trend, shift.after)}"
    first, earliest, latest = (
        _day(trend.results[index].started) for index in (shift.first, shift.earliest, shift.latest)
    )
    if shift.is_creep:
        text = f"{subject} crept {size} between {first} and {latest}, {values}."
    else:
        run = trend.results[shift.first].run_id[:8]
        text = f"{subject} became {size} on {first} (run {run}), {values}."
        if earliest != latest:
            text += f" The noise allows any day from {earliest} to {latest}."
    if shift.may_be_other_work:
        text += (
            " But the work may have changed then, and not the speed. To see why, run "
            f"`trainbench compare {' '.join(shift.between_runs)}`."
        )
    return text


def _bars(trend: Trend) -> str:
    """A bar for each of the latest results, a dot for one that is left out, and | at a shift."""
    shown = list(enumerate(trend.results))[-MAX_BARS:]
    values = [entry.value for _, entry in shown if entry.value and not entry.left_out]
    if len(values) < 2:
        return ""
    low, high = min(values), max(values)
    shifted = {shift.first for shift in trend.shifts if not shift.is_creep}

    def bar(entry: Entry) -> str:
        if entry.left_out or not entry.value:
            return "·"
        return BARS[round((entry.value - low) / (high - low or 1) * (len(BARS) - 1))]

    bars = "".join(("|" if index in shifted else "") + bar(entry) for index, entry in shown)
    return f"{bars}  {_value(trend, low)} to {_value(trend, high)}"


def _result_row(trend: Trend, entry: Entry) -> Row:
    return {
        "Started": _time(entry.started),
        "Name": entry.name,
        "Time to train": cell(entry.score_seconds, seconds_text),
        _heading(trend): _value(trend, entry.value),
        "Commit": entry.commit,
        "Run": entry.run_id,
        "Left out": entry.left_out,
    }


def _draw(trend: Trend, path: Path) -> None:
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter, date2num
    from matplotlib.ticker import FuncFormatter

    def days(entries: list[Entry]) -> list[float]:
        return [date2num(e.started.astimezone().replace(tzinfo=None)) for e in entries]  # type: ignore[no-untyped-call]

    counted = [entry for entry in trend.results if not entry.left_out]
    left_out = [entry for entry in trend.results if entry.left_out and entry.value]
    fitted = [entry for entry in counted if entry.level]
    with plot(path, trend.title, "", _heading(trend), size=(9, 3.6)) as axes:
        for entries, style, label in ((counted, "o", "Result"), (left_out, "x", "Left out")):
            if entries:
                axes.plot(days(entries), [e.value or 0 for e in entries], style, label=label)
        if fitted:
            axes.plot(days(fitted), [e.level or 0 for e in fitted], color="#444444", label="Level")
        for shift in trend.shifts:
            start, end = days([trend.results[shift.first], trend.results[shift.last]])
            axes.axvspan(start, end, color="#c85200", alpha=0.1 if shift.is_creep else 1)
            text = f" {_size_text(shift)}" + (", other work?" if shift.may_be_other_work else "")
            axes.text(start, 0.98, text, transform=axes.get_xaxis_transform(), va="top")
        axes.margins(y=0.15)
        axes.xaxis.set_major_locator(dates := AutoDateLocator())  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_formatter(ConciseDateFormatter(dates))  # type: ignore[no-untyped-call]
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: _value(trend, value)))


def _csv_rows(trend: Trend) -> Iterator[Row]:
    shifts = {shift.first: shift.slowdown for shift in trend.shifts}
    for index, entry in enumerate(trend.results):
        yield {
            **trend.model_dump(include={"identity", "title", "measure", "unit"}),
            **entry.model_dump(mode="json", exclude={"commit", "tags"}),
            "shift": shifts.get(index),
            "commit": entry.commit.hash if entry.commit else None,
            "dirty": entry.commit.is_dirty if entry.commit else None,
            **{f"tags.{key}": value for key, value in entry.tags.items()},
        }


def _heading(trend: Trend) -> str:
    return trend.measure[:1].upper() + trend.measure[1:]


def _value(trend: Trend, value: float | None) -> str:
    return measured_text(value, trend.unit)


def _day(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d}"


def _time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"
