"""`list`: every benchmark, with what it takes to run it on this machine."""

from collections.abc import Sequence
from pathlib import Path

from trainbench.config.compose import compose
from trainbench.config.data import Data
from trainbench.config.folders import config_files
from trainbench.core.errors import BadInput
from trainbench.core.findings import warning
from trainbench.core.importing import extra_of, is_installed
from trainbench.core.models import Frozen
from trainbench.data.cache import folder_of
from trainbench.report.document import Block, Document, Row, Table, Text

LEGEND = (
    "* Missing here. Install an extra with `pip install '.[NAME]'` in the checkout.",
    "A first run fetches its data, but you must download that of an official benchmark yourself. "
    "`trainbench data fetch benchmark=NAME` says what to download, and where to put it.",
)


class Entry(Frozen):
    name: str
    ruleset: str | None = None
    target: str | None = None
    runs: int | None = None
    parameters: int | None = None
    data: str | None = None
    extra: str | None = None  # the optional dependencies that it needs
    has_data: bool = True
    has_extra: bool = True
    problem: str | None = None  # why its config cannot be composed


def catalog(config_dirs: Sequence[Path]) -> list[Entry]:
    entries = (entry.partition("/") for entry in config_files(config_dirs))
    names = sorted(name for group, _, name in entries if group == "benchmark")
    return [_entry(name, config_dirs) for name in names]


def _entry(name: str, config_dirs: Sequence[Path]) -> Entry:
    try:
        benchmark = compose([f"benchmark={name}"], config_dirs).benchmark
    except BadInput as error:
        return Entry(name=name, problem=str(error))
    extra = extra_of(benchmark.workload_class) if benchmark.workload_class else None
    return Entry(
        name=name,
        ruleset=benchmark.ruleset,
        target=str(benchmark.target) if benchmark.target else None,
        runs=benchmark.runs,
        parameters=benchmark.parameters,
        data=benchmark.data.name if benchmark.data else None,
        extra=extra,
        has_data=not benchmark.data or _is_here(benchmark.data),
        has_extra=not extra or is_installed(extra),
    )


def _is_here(data: Data) -> bool:
    folder = folder_of(data)
    return folder.is_dir() and all(any(folder.glob(pattern)) for pattern in data.patterns)


def catalog_document(entries: Sequence[Entry]) -> Document:
    findings = [warning("config", entry.problem, entry.name) for entry in entries if entry.problem]
    blocks: list[Block] = [Table(list(map(_row, entries))), *map(Text, LEGEND)]
    return Document("Benchmarks", findings=findings, sections={"Benchmarks": blocks})


def _row(entry: Entry) -> Row:
    if entry.problem:
        blank = dict.fromkeys(["Rules", "Target", "Runs", "Parameters", "Data", "Extra"], "")
        return {"Benchmark": entry.name} | blank | {"Target": "see below"}
    return {
        "Benchmark": entry.name,
        "Rules": (entry.ruleset or "own").removesuffix(".0"),
        "Target": entry.target or "official",
        "Runs": entry.runs,
        "Parameters": _rounded(entry.parameters) if entry.parameters else "",
        "Data": (entry.data or "") + ("" if entry.has_data else "*"),
        "Extra": (entry.extra or "") + ("" if entry.has_extra else "*"),
    }


def _rounded(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.1f}M"
