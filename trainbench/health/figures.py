"""The figures that an acceptance measures, and the tables of what hardware should give."""

import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from trainbench.config.folders import read_text
from trainbench.config.units import parse_rate, rate_text
from trainbench.core.errors import BadInput, did_you_mean
from trainbench.core.files import bundled
from trainbench.core.findings import Finding, warning
from trainbench.core.models import Frozen
from trainbench.health.result import Typical

TABLE_FILE = "expected.yaml"
DEVICE_TOLERANCE = {"cuda": 0.1, "cpu": 0.3}
PUBLISHED_FLOOR = 0.7  # the share of a published figure below which a cluster fails
ADAPTER_EFFICIENCY = 0.95
ADAPTER_SOURCE = "its adapters' rate, of which Azure/azurehpc-health-checks expects 95%"
FLOPS = re.compile(r"(\d+\.?\d*(?:e\+?\d+)?) *([kmgtp])flop(?:/s|s)", re.IGNORECASE)


class Figure(NamedTuple):
    title: str
    code: str  # of the finding about a node on which it is low
    # Some figures vary more than a device's compute does, so their tolerance is at least this.
    gpu_tolerance: float = 0
    cpu_tolerance: float = 0


FIGURES = {
    "matmul": Figure("matmul rate", "slow_device"),
    "memory": Figure("memory bandwidth", "slow_device"),
    "host_copy": Figure("host copy", "slow_device", 0.25),
    "in_node": Figure("all-reduce in the node", "slow_node", 0.15, 0.5),
    "storage": Figure("storage read", "slow_storage", 0.5, 0.5),
    "send": Figure("network send", "slow_link", 0.3, 0.3),
    "receive": Figure("network receive", "slow_link", 0.3, 0.3),
    "all_reduce": Figure("all-reduce of all nodes", "slow_link", 0.3, 0.5),
}


def tolerance_of(figure: str, device: str, chosen: float | None) -> float:
    """The share by which a figure may be lower than its peers'."""
    least = FIGURES[figure].gpu_tolerance if device == "cuda" else FIGURES[figure].cpu_tolerance
    return max(chosen or DEVICE_TOLERANCE[device], least)


def value_text(figure: str, value: float) -> str:
    text = rate_text(value)
    return text.replace("B/s", "FLOP/s") if figure == "matmul" else text


class Entry(Frozen):
    """One figure of a table."""

    kind: str  # a pattern with * and ?
    figure: str
    value: float
    source: str
    is_published: bool = False  # it is from the shipped table, and so not measured in our way

    def matches(self, kind: str) -> bool:
        return fnmatchcase(" ".join(kind.lower().split()), " ".join(self.kind.lower().split()))


def entry_for(entries: Iterable[Entry], kind: str, figure: str) -> Entry | None:
    """The site's entry comes before a shipped one, and a longer pattern before a shorter one."""
    matching = (one for one in entries if one.figure == figure and one.matches(kind))
    return min(
        matching, key=lambda one: (one.is_published, -len(one.kind.replace("*", ""))), default=None
    )


def unapplied(own: Sequence[Entry], typical: Sequence[Typical]) -> Iterator[Finding]:
    """Warn wherever the site's table seems to set a limit that was not applied."""
    if not own:
        return
    kinds = dict.fromkeys(one.kind for one in typical)
    # A table may also describe other clusters, so these matter only where they leave a gap.
    foreign = [entry for entry in own if not any(map(entry.matches, kinds))]
    for kind in kinds:
        matching = [entry for entry in own if entry.matches(kind)]
        stated = {entry.figure for entry in matching}
        gaps = {one.figure for one in typical if one.kind == kind} - stated
        missed = [entry for entry in foreign if entry.figure in gaps] if matching else own
        if missed:
            patterns = ", ".join(dict.fromkeys(f'"{entry.kind}"' for entry in missed))
            message = (
                f'expected= was not applied to the {_titles(missed)} of "{kind}", as it has these '
                f"only for {patterns}. Add this kind to the table."
            )
            yield warning("not_judged", message)
        unmeasured = [
            entry
            for entry in matching
            if not any(one.figure == entry.figure and entry.matches(one.kind) for one in typical)
        ]
        if unmeasured:
            message = f'expected= has the {_titles(unmeasured)} of "{kind}", which went unmeasured.'
            yield warning("not_checked", message)


def _titles(entries: Iterable[Entry]) -> str:
    return ", ".join(dict.fromkeys(FIGURES[entry.figure].title for entry in entries))


def expected_entries(sites: Path | None) -> list[Entry]:
    """The site's entries and then the shipped ones. `sites` is a file or an acceptance's folder."""
    shipped = [one.replace(is_published=True) for one in read_table(bundled("conf") / TABLE_FILE)]
    if not sites:
        return shipped
    table = sites / TABLE_FILE if sites.is_dir() else sites
    if sites.is_dir() and not table.exists():
        raise BadInput(f"{sites} has no {TABLE_FILE}. An acceptance writes it once it is finished.")
    return [*read_table(table), *shipped]


def read_table(path: Path) -> list[Entry]:
    try:
        # The nodes are read, and not their values, so that a repeated key is not lost.
        root = yaml.compose(read_text(path), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).split())
        hint = "Put a kind that starts with * in quotes. " if "alias" in problem else ""
        raise BadInput(f"{path} is not valid YAML: {hint}{problem}") from error
    entries = []
    for kind, figures in _items(root, path, "kinds of node to their figures"):
        stated = dict(_items(figures, path, "figures to their values"))
        source = stated.pop("source", None)
        if not stated:
            raise BadInput(f"{path}, line {figures.start_mark.line + 1}: {kind} has no figure.")
        origin = source.value if isinstance(source, yaml.ScalarNode) else path.name
        for figure, node in stated.items():
            try:
                value = _value_of(figure, node.value)
            except ValueError as error:
                end = "" if str(error).endswith("?") else "."
                raise BadInput(f"{path}, line {node.start_mark.line + 1}: {error}{end}") from error
            entries.append(Entry(kind=kind, figure=figure, value=value, source=origin))
    return entries


def _items(node: yaml.Node | None, path: Path, what: str) -> list[tuple[str, Any]]:
    where = f"{path}, line {node.start_mark.line + 1 if node else 1}"
    is_mapping = isinstance(node, yaml.MappingNode)
    pairs = node.value if node and is_mapping else []
    if not pairs or not all(isinstance(key, yaml.ScalarNode) for key, _ in pairs):
        raise BadInput(f"{where}: expected a mapping of {what}. See docs/reference/acceptance.md.")
    keys = [key.value.strip() for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise BadInput(f"{where}: duplicate key {max(set(keys), key=keys.count)}. Keep one.")
    return [(key, value) for key, (_, value) in zip(keys, pairs, strict=True)]


def _value_of(figure: str, text: object) -> float:
    if figure not in FIGURES:
        hint = did_you_mean(figure, FIGURES) or f" They are {', '.join(FIGURES)}"
        raise ValueError(f"{figure} is not one of the figures.{hint}")
    if not isinstance(text, str):
        raise ValueError(f"{figure} takes one value with its unit")
    if "," in text:
        raise ValueError(f"{text!r} has a comma. Write numbers as 1745 or 2.9")
    if figure != "matmul":
        value: float = parse_rate(text)
    elif found := FLOPS.fullmatch(text.strip()):
        value = float(found[1]) * 1000 ** " kmgtp".index(found[2].lower())
    else:
        raise ValueError(f"{text!r} needs a clear unit, as in 700 TFLOP/s")
    if not 0 < value < float("inf"):
        raise ValueError(f"{figure} must be above 0")
    return value


def table_text(typical: Iterable[Typical], source: str) -> str:
    """A table of what was measured, for later acceptances. Figures that failed are left out."""
    table: dict[str, dict[str, str]] = {}
    for one in typical:
        if not one.is_too_slow:
            figures = table.setdefault(escape(one.kind), {"source": source})
            figures[one.figure] = value_text(one.figure, one.value)
    return yaml.safe_dump(table, sort_keys=False)
