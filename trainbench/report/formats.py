"""Renders a document as a file: HTML, Markdown, CSV or JUnit XML."""

import base64
import csv
import html
import io
import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from trainbench import __version__
from trainbench.report.document import (
    Block,
    Cell,
    Command,
    Document,
    Facts,
    Row,
    Sections,
    Table,
    Text,
    Tone,
    caveats,
    finding_text,
    location,
)
from trainbench.report.text import printable

FOOTER = f"Made by trainbench {__version__}. These are not official MLPerf results."
PHONE_CHARACTERS = 28  # a wider table row becomes a card on a narrow screen
FORMULA_STARTS = ("=", "+", "-", "@")
MARKDOWN_SYNTAX = re.compile(
    r"""
    [\\`*\[\]|~$\#]
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore within a word is no emphasis
    | ^[-+](?=[-\s]|$)            # a bullet or a rule
    """,
    re.VERBOSE,
)
LIST_NUMBER = re.compile(r"^(\d+)([.)](?:\s|$))")


def _file_sections(document: Document) -> list[tuple[str, list[Block] | None]]:
    """Return the sections of a file in order. None marks the place of the findings."""
    figures = _non_empty({"Key figures": [Facts(document.key_figures)]})
    findings = [("Findings", None)] if document.all_findings else []
    sections, details = _non_empty(document.sections), _non_empty(document.details())
    if document.parts:  # the table of results goes first, since their findings can be long
        return [*figures, *sections, *findings, *details]
    return [*figures, *findings, *sections, *details]


def _non_empty(sections: Sections) -> list[tuple[str, list[Block]]]:
    return [(name, list(filter(None, blocks))) for name, blocks in sections.items() if any(blocks)]


def to_html(document: Document) -> str:
    """Return one self-contained page, which needs no network and runs no script."""
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,  # skips Markup
        trim_blocks=True,
        lstrip_blocks=True,
    )
    warnings = caveats(document.all_findings)
    return templates.get_template("page.html.j2").render(
        document=document,
        warnings=[warning for warning in warnings if warning.message not in document.summary],
        sections=_file_sections(document),
        footer=FOOTER,
        location=location,
        image_url=_image_url,
        needs_cards=_needs_cards,
    )


def _image_url(draw: Callable[[Path], None]) -> str:
    """Embed the SVG as an image, so that it can run no script and its ids clash with no others."""
    with tempfile.TemporaryDirectory() as scratch:
        draw(path := Path(scratch, "plot.svg"))
        return "data:image/svg+xml;base64," + base64.b64encode(path.read_bytes()).decode()


def _needs_cards(table: Table) -> bool:
    is_matrix = not table.columns[0].heading
    width = max(sum(len(cell.text) for cell in cells) for cells in table.cells_by_row)
    return width > PHONE_CHARACTERS and not is_matrix


def to_markdown(document: Document) -> str:
    """Return GitHub's flavour of Markdown. Plots are left out, as it cannot embed them."""
    headline = filter(None, [document.headline.verdict, document.score])
    paragraphs = [
        f"# {_escaped(f'{document.title} {document.subtitle}')}",
        ", ".join(f"**{_escaped(text)}**" for text in headline),
        _escaped(document.summary),
    ]
    for heading, blocks in _file_sections(document):
        if blocks is None:
            content = [_bullets(map(finding_text, document.all_findings))]
        else:
            content = [_markdown_block(block) for block in blocks]
        if any(content):
            paragraphs += [f"## {_escaped(heading)}", *content]
    return "\n\n".join(filter(None, [*paragraphs, FOOTER])) + "\n"


def _markdown_block(block: Block) -> str:
    match block:
        case Text(text, is_heading=is_heading):
            return f"### {_escaped(text)}" if is_heading else _escaped(text)
        case Facts():
            return _bullets(f"{name}: {value}" for name, value in block.lines)
        case Command(text):
            fence = "```" + max(re.findall("`+", text), key=len, default="")
            return f"{fence}sh\n{printable(text)}\n{fence}"
        case Table():
            lines = [
                [_escaped(column.heading) for column in block.columns],
                ["---:" if column.align == "right" else "---" for column in block.columns],
                *([_escaped(cell.text) for cell in cells] for cells in block.cells_by_row),
            ]
            return "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return ""


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {_escaped(line)}" for line in lines)


def _escaped(text: str) -> str:
    text = MARKDOWN_SYNTAX.sub(r"\\\g<0>", printable(text).strip())
    return html.escape(LIST_NUMBER.sub(r"\1\\\2", text), quote=False)


def to_csv(document: Document) -> str:
    """Return the document's `csv_rows`, or else its tables, or else its headline as one row."""
    if document.csv_rows:
        return csv_text(document.csv_rows())
    tables = [
        (heading, block)
        for heading, blocks in _file_sections(document)
        for block in blocks or ()
        if isinstance(block, Table)
    ]
    if len(tables) == 1:
        return csv_text(tables[0][1].rows)
    if tables:
        return csv_text([{"section": name, **row} for name, table in tables for row in table.rows])
    row = {"title": document.title, "verdict": document.headline.verdict, "score": document.score}
    return csv_text([{**row, **document.key_figures}])


def csv_text(rows: Sequence[Row]) -> str:
    """Return CSV with a column for every key, in the order in which the keys first appear."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_csv_value, keys))
    writer.writerows([_csv_value(row.get(key)) for key in keys] for row in rows)
    return text.getvalue()


def _csv_value(value: object) -> object:
    """Keep numbers exact, and quote text that a spreadsheet would run as a formula."""
    if isinstance(value, Cell):
        value = value.text if value.value is None else value.value
    if value is None or isinstance(value, int | float):
        return value
    text = printable(str(value))
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text


def to_junit(document: Document) -> str:
    """Return JUnit XML with a test case for the verdict, for each part and for each error.

    Only a green headline passes. A result that stands with a caveat is marked as skipped, and an
    invalid or provisional result fails.
    """
    from xml.etree import ElementTree as ET

    title, root = printable(document.title), ET.Element("testsuites")
    suite = ET.SubElement(root, "testsuite")

    def add_case(name: str, tone: Tone, message: str, lines: list[str]) -> None:
        case = ET.SubElement(suite, "testcase", classname=title, name=printable(name))
        if tone == "valid":
            body = ET.SubElement(case, "system-out")
        else:
            outcome = "skipped" if tone in ("warning", "note") else "failure"
            body = ET.SubElement(case, outcome, message=printable(message))
        body.text = "\n".join(printable(line) for line in lines if line)

    for name, result in [("verdict", document), *((part.title, part) for part in document.parts)]:
        verdict, tone = result.headline
        lines = [result.score, result.summary, *map(finding_text, result.all_findings)]
        lines += [f"{label}: {text}" for label, text in result.key_figures.items()]
        add_case(name, tone, verdict or "no verdict", lines)
    errors = [finding for finding in document.all_findings if finding.level == "error"]
    for number, error in enumerate(errors, start=1):  # CI systems merge cases that share a name
        add_case(f"error {number}: {error.code}", "invalid", error.message, [finding_text(error)])
    root.attrib = suite.attrib = {
        "name": title,
        "tests": str(len(suite)),
        "failures": str(len(suite.findall("testcase/failure"))),
        "errors": "0",
        "skipped": str(len(suite.findall("testcase/skipped"))),
    }
    ET.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ET.tostring(root, encoding="unicode")}\n'


FORMATS: dict[str, Callable[[Document], str]] = {
    ".html": to_html,
    ".md": to_markdown,
    ".csv": to_csv,
    ".xml": to_junit,
}
