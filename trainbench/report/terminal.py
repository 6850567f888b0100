"""Prints a document in the terminal."""

import os
import sys
from collections.abc import Iterator, Sequence

from rich import table as rich_table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text as RichText

from trainbench.core.findings import Finding
from trainbench.report.document import (
    Block,
    Command,
    Document,
    Facts,
    Plots,
    Table,
    Text,
    finding_text,
)
from trainbench.report.text import printable

PIPED_WIDTH = 240
COLUMN_GAP = "  "
STYLES = {
    None: "",
    "valid": "green",
    "provisional": "yellow",
    "warning": "yellow",
    "invalid": "red",
    "error": "red",
    "note": "dim",
}

Printable = RichText | rich_table.Table


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Discard further output. A closed pipe must not stop a job or change its exit code."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def console(*, stderr: bool = False) -> Console:
    """Return a console that prints text literally, so that names and logs are never markup."""
    piped = not (sys.stderr if stderr else sys.stdout).isatty()
    width = PIPED_WIDTH if piped else None
    return _Console(
        stderr=stderr, width=width, markup=False, emoji=False, highlight=False, soft_wrap=True
    )


def show(document: Document) -> None:
    """Print the sections, the findings and then the result. Details and plots are left out."""
    out = console()
    paragraphs = [
        *_sections(document, out.width),
        *_part_findings(document),
        list(_conclusion(document)),
    ]
    for index, paragraph in enumerate(filter(None, paragraphs)):
        # A job's result also begins with an empty line, which sets it off from the progress.
        if index or (document.verdict and not document.parts):
            out.print()
        for item in paragraph:
            out.print(item, soft_wrap=isinstance(item, RichText))


def print_finding(finding: Finding) -> None:
    """Print a finding on standard error, without waiting for a document."""
    console(stderr=True).print(_finding_line(finding))


def _finding_line(finding: Finding) -> RichText:
    line = _line(finding_text(finding))
    line.stylize(STYLES[finding.level], 0, len(finding.level))
    return line


def _line(text: str, style: str = "") -> RichText:
    return RichText(printable(text), style)


def _sections(document: Document, width: int) -> Iterator[list[Printable]]:
    """Yield paragraphs. A new one begins at each section, each heading and after each table."""
    printed = {
        heading: shown
        for heading, blocks in document.sections.items()
        if (shown := [block for block in blocks if block and not isinstance(block, Plots)])
    }
    for heading, blocks in printed.items():
        paragraph: list[Printable] = [_line(heading, "bold")] if len(printed) > 1 else []
        for previous, block in zip([None, *blocks], blocks, strict=False):
            is_heading = isinstance(block, Text) and block.is_heading
            if previous and (is_heading or isinstance(previous, Table)):
                yield paragraph
                paragraph = []
            paragraph += _block(block, width)
        yield paragraph


def _block(block: Block, width: int) -> Sequence[Printable]:
    match block:
        case Text(text, tone, is_heading):
            return [_line(text, f"{'bold' if is_heading else ''} {STYLES[tone]}".strip())]
        case Command(text):
            return [_line(text)]
        case Facts():
            longest = max(len(name) for name, _ in block.lines)
            return [_line(f"{name:{longest}}  {value}") for name, value in block.lines]
        case Table():
            return _aligned_rows(block, width) or [_wrapped_table(block)]
    return []


def _aligned_rows(table: Table, width: int) -> list[RichText] | None:
    """One line for each row, if they all fit. Rich's own layout takes ten times as long."""
    columns = []
    for column in table.columns:
        texts = [printable(text) for text in (column.heading, *(c.text for c in column.cells))]
        longest = max(map(cell_len, texts))
        padded = [(text, " " * (longest - cell_len(text))) for text in texts]
        columns.append([a + b if column.align == "left" else b + a for a, b in padded])
    heading, *rows = zip(*columns, strict=True)
    if cell_len(COLUMN_GAP.join(heading)) > width:
        return None
    lines = [RichText(COLUMN_GAP.join(heading), "bold")]
    for index, (row, cells) in enumerate(zip(rows, table.cells_by_row, strict=True)):
        line = RichText(style="dim" if index in table.dimmed else "")
        for text, cell in zip(row, cells, strict=True):
            line.append(COLUMN_GAP + text if line else text, STYLES[cell.tone])
        lines.append(line)
    return lines


def _wrapped_table(table: Table) -> rich_table.Table:
    columns = (
        rich_table.Column(printable(column.heading), justify=column.align, overflow="fold")
        for column in table.columns
    )
    shown = rich_table.Table(*columns, box=None, pad_edge=False)
    for index, cells in enumerate(table.cells_by_row):
        texts = (_line(cell.text, STYLES[cell.tone]) for cell in cells)
        shown.add_row(*texts, style="dim" if index in table.dimmed else None)
    return shown


def _part_findings(document: Document) -> Iterator[list[Printable]]:
    for part in document.parts:
        if part.findings and document.print_part_findings:
            lines = (RichText("  ") + _finding_line(finding) for finding in part.findings)
            yield [_line(f"{part.title} {part.subtitle}".strip(), "bold"), *lines]


def _conclusion(document: Document) -> Iterator[Printable]:
    yield from map(_finding_line, document.findings)
    width = max(map(len, ["Result", *document.key_figures]))
    for name, text in document.key_figures.items():
        yield _line(f"{name:{width}} {text}", "bold" if name == "Score" else "")
    already_said = ["", *(finding.message for finding in document.findings)]
    if not document.key_figures and document.summary not in already_said:
        yield _line(document.summary)
    if document.verdict:
        verdict, tone = document.headline
        line = _line(f"{'Result':{width}} {document.title}: ")
        line.append(printable(verdict), f"bold {STYLES[tone]}")
        if document.score and not document.key_figures:
            line.append(printable(f", {document.score}"))
        yield line
