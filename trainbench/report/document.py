"""The document model: one description of a result, from which every output format is rendered.

A title, a verdict and a table make a whole document:

    rows = [{"Host": "n1", "GB/s": 23.4}, {"Host": "n2", "GB/s": 23.1}]
    Document("Disk speed", "pass", sections={"Hosts": [Table(rows)]})

All text in a document is plain text. Each renderer escapes it for its own format.
"""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from trainbench.core.command_line import without
from trainbench.core.findings import Finding, has_error
from trainbench.core.statistics import Estimate
from trainbench.report.text import figure

# "warning" is a result that stands with a caveat. "provisional" is unfinished or unproven.
Tone = Literal["valid", "warning", "provisional", "invalid", "note"]
TONES: dict[str, Tone] = {
    "": "note",
    **dict.fromkeys(["valid", "pass", "complete"], "valid"),
    **dict.fromkeys(["invalid", "fail", "failed", "regression", "unreadable"], "invalid"),
}
# A headline stays green with these warnings. Any other code, even a new one, turns it yellow.
HARMLESS_WARNINGS = {
    "after_run",  # something failed after the clock had stopped
    "layout",  # the names of a submission's folders and files
    "system",  # the spelling in a submission's system description
}

# The start of a cell that is aligned as a number, such as "1,024", "-3%", "2.5 s", "-" or "(n/a)".
NUMERIC = re.compile(r"[-+]?[\d,.]*(e[-+]\d+)?([ %*]|$)|\(")

Row = Mapping[str, object]
Drawing = tuple[str, Callable[[Path], None]]  # a plot's name, and a function that draws its file


class Cell(NamedTuple):
    """A table cell with its own formatting. CSV gets `value`, where there is one."""

    text: str
    value: object = None
    tone: Tone | None = None


def cell(value: float | None, text: Callable[[float], str]) -> Cell | None:
    """Return a cell that is shown as `text(value)` and keeps its full precision in CSV."""
    return None if value is None else Cell(text(value), value)


def as_cell(value: object) -> Cell:
    match value:
        case Cell():
            return value
        case bool():
            return Cell("yes" if value else "no")
        case int() | float() | None:
            return Cell(figure(value))
    return Cell(str(value))


class Column(NamedTuple):
    heading: str
    cells: list[Cell]
    align: Literal["left", "right"]


@dataclass(frozen=True)
class Table:
    """Rows that map headings to text, numbers, `Cell`s, or None for a missing value."""

    rows: Sequence[Row]
    dimmed: Collection[int] = ()  # the indices of rows that matter less

    @cached_property
    def columns(self) -> list[Column]:
        """The columns that are not empty. Columns of numbers are aligned to the right."""
        columns = []
        for key in dict.fromkeys(key for row in self.rows for key in row):
            values = [row.get(key) for row in self.rows]
            if any(value not in (None, "") for value in values):
                cells = [as_cell(value) for value in values]
                is_numeric = all(NUMERIC.match(entry.text) for entry in cells)
                align: Literal["left", "right"] = "right" if is_numeric and key else "left"
                columns.append(Column(key.replace("_", " "), cells, align))
        return columns

    @property
    def cells_by_row(self) -> list[tuple[Cell, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))

    def __bool__(self) -> bool:
        return bool(self.columns)


@dataclass(frozen=True)
class Text:
    """A paragraph, or a subheading within a section."""

    text: str
    tone: Tone | None = None
    is_heading: bool = False

    def __bool__(self) -> bool:
        return bool(self.text)


@dataclass(frozen=True)
class Facts:
    """Named values, one on each line. Empty values are left out."""

    facts: Mapping[str, object]

    @property
    def lines(self) -> list[tuple[str, str]]:
        """Config keys such as `gpu.driver_version` become labels such as "gpu: driver version"."""
        return [
            (name.replace("_", " ").replace(".", ": ") if name.islower() else name, str(value))
            for name, value in self.facts.items()
            if value not in (None, "")
        ]

    def __bool__(self) -> bool:
        return bool(self.lines)


@dataclass(frozen=True)
class Plots:
    """Plots, which are drawn only for a format that shows them."""

    drawings: Sequence[Drawing]

    def __bool__(self) -> bool:
        return bool(self.drawings)


@dataclass(frozen=True)
class Command:
    """A shell command that the reader can copy."""

    text: str


Block = Text | Table | Facts | Plots | Command
Sections = Mapping[str, Sequence[Block]]  # by heading; empty blocks and sections are left out


class Headline(NamedTuple):
    verdict: str
    tone: Tone

    @property
    def cell(self) -> Cell:
        return Cell(self.verdict, tone=self.tone)


@dataclass(frozen=True)
class Document:
    title: str
    verdict: str = ""  # empty for a listing that judges nothing
    tone: Tone | None = None  # by default from `TONES`; an unknown verdict is provisional
    subtitle: str = ""  # continues the title in files, as in "on 8 ranks"
    score: str = ""  # the main figure, with its unit
    summary: str = ""  # a sentence or two that explain the score or the verdict
    # The closing lines of the terminal output. Where given, they replace the score and summary.
    key_figures: Mapping[str, str] = field(default_factory=dict)
    findings: Sequence[Finding] = ()
    sections: Sections = field(default_factory=dict)
    # Further sections for files. It is a function, so that terminal output need not compute them.
    details: Callable[[], Sections] = dict
    # The results that this document sums up, such as a suite's series. Each is a JUnit test case.
    parts: Sequence["Document"] = ()
    print_part_findings: bool = False  # in the terminal; files always list them
    csv_rows: Callable[[], Sequence[Row]] | None = None  # by default, CSV has the tables' rows

    @property
    def plain_tone(self) -> Tone:
        """The tone of the verdict alone, whatever the findings are."""
        return self.tone or TONES.get(self.verdict, "provisional")

    @property
    def headline(self) -> Headline:
        """The verdict and tone to show. An error or a caveat keeps it from being green."""
        if self.plain_tone == "valid":
            findings = self.all_findings
            if has_error(findings):
                return Headline(f"{self.verdict} with errors", "invalid")
            if caveats(findings):
                return Headline(f"{self.verdict} with warnings", "warning")
        return Headline(self.verdict, self.plain_tone)

    @cached_property
    def all_findings(self) -> list[Finding]:
        """The document's own findings, then its parts' errors and warnings under their titles."""
        of_parts = [
            finding.replace(file=f"{part.title}/{finding.file}" if finding.file else part.title)
            for level in ("error", "warning")
            for part in self.parts
            for finding in part.all_findings
            if finding.level == level
        ]
        return [*self.findings, *of_parts]


def caveats(findings: Iterable[Finding]) -> list[Finding]:
    """Return the warnings that keep a headline from being green."""
    warnings = (finding for finding in findings if finding.level == "warning")
    return [finding for finding in warnings if finding.code not in HARMLESS_WARNINGS]


def location(finding: Finding) -> str:
    """Return "file:line", or as much of it as the finding has."""
    return ":".join(str(part) for part in (finding.file, finding.line) if part)


def finding_text(finding: Finding) -> str:
    parts = (f"{finding.level} {finding.code}", location(finding), finding.message)
    return ": ".join(part for part in parts if part)


def summary_of(title: str, parts: Sequence[Document]) -> Document:
    """Return a document that counts the valid parts, and has the verdict of the worst part."""
    tones = Counter(part.plain_tone for part in parts)
    score = f"{tones['valid']} of {len(parts)} results valid"
    worst_first: list[Tone] = ["invalid", "provisional", "warning"]
    for tone in worst_first:
        if tones[tone]:
            verdict = f"{tones[tone]} {'with a caveat' if tone == 'warning' else tone}"
            return Document(title, verdict, tone, score=score, parts=parts)
    return Document(title, "valid" if parts else "no results", score=score, parts=parts)


def interval_columns(name: str, estimate: Estimate | None) -> dict[str, object]:
    """Return the CSV columns NAME, NAME_low and NAME_high."""
    values = (estimate.value, estimate.low, estimate.high) if estimate else (None, None, None)
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


def rerun_command(name: str, overrides: Sequence[str], config_dirs: Sequence[Path]) -> Command:
    """Return the `trainbench` command that repeats a job in a new folder."""
    flags = (f"--config-dir={folder}" for folder in config_dirs)
    return Command(shlex.join(["trainbench", name, *flags, *without(overrides, "out")]))
