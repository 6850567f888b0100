"""What a page is made of, and how it becomes HTML."""

import base64
import shlex
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from trainbench import __version__
from trainbench.core.command_line import without
from trainbench.core.findings import Finding
from trainbench.report.headline import qualified, undercutting
from trainbench.report.plots import Drawing
from trainbench.report.terminal import printable

PHONE_CHARACTERS = 28  # a wider row becomes a card on a narrow screen


class Plots(NamedTuple):
    drawings: Iterable[Drawing]


class Findings(NamedTuple):
    findings: Iterable[Finding]


class Facts(NamedTuple):
    facts: Mapping[str, object]


class Command(NamedTuple):
    text: str


# Text and tables are the terminal's own, so that both say the same.
Block = RenderableType | Plots | Findings | Facts | Command


@dataclass
class Page:
    title: str
    verdict: str
    tone: str  # "valid", "provisional" or "invalid"
    score: str
    summary: str
    findings: Sequence[Finding]  # any warning that undercuts the headline keeps it from green
    sections: dict[str, list[Block]] = field(default_factory=dict)

    @property
    def headline(self) -> tuple[str, str]:
        """The verdict and the tone that are shown."""
        return qualified(self.verdict, self.tone, self.findings)

    @property
    def caveats(self) -> list[Finding]:
        """The warnings that stand under the headline, unless the summary has told them."""
        return [one for one in undercutting(self.findings) if one.message not in self.summary]


def repeating(name: str, overrides: Sequence[str], folders: Sequence[Path]) -> Command:
    flags = (f"--config-dir={folder}" for folder in folders)
    return Command(shlex.join(["trainbench", name, *flags, *without(overrides, "out")]))


def render(page: Page) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    sections = {
        heading: shown for heading, blocks in page.sections.items() if (shown := _shown(blocks))
    }
    template = templates.get_template("page.html.j2")
    return template.render(page=page, sections=sections, version=__version__)


def _shown(blocks: Iterable[Block]) -> list[tuple[str, Any]]:
    return [(kind, content) for kind, content in map(_content, blocks) if content]


def _content(block: Block) -> tuple[str, Any]:
    match block:
        case Plots(drawings):
            return "plots", [(name.replace("_", " "), _image(draw)) for name, draw in drawings]
        case Findings(findings):
            return "findings", list(findings)
        case Facts(facts):
            return "facts", {name: str(value) for name, value in facts.items() if value}
        case Command(text):
            return "command", text
        case Table():
            head = [(str(column.header), column.justify) for column in block.columns]
            cells = zip(*(map(str, column.cells) for column in block.columns), strict=True)
            rows = [
                (str(row.style or ""), line) for row, line in zip(block.rows, cells, strict=True)
            ]
            width = max((sum(map(len, cells)) for _, cells in rows), default=0)
            as_cards = width > PHONE_CHARACTERS and head[0][0]  # a matrix has no first heading
            return "table", rows and {"head": head, "rows": rows, "as_cards": as_cards}
    is_heading = isinstance(block, Text) and block.style in ("bold", "yellow")
    return "heading" if is_heading else "text", str(block).strip()


def _image(draw: Any) -> str:
    """As an image of its own, in which nothing runs and no name meets the page's."""
    with tempfile.TemporaryDirectory() as scratch:
        draw(path := Path(scratch, "plot.svg"))
        return "data:image/svg+xml;base64," + base64.b64encode(path.read_bytes()).decode()
