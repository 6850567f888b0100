"""Every benchmark, with what it takes to run it here."""

from collections.abc import Sequence
from pathlib import Path

from rich.table import Column, Table

from trainbench.config.benchmark import BuiltIn, Wrapped
from trainbench.config.compose import compose
from trainbench.config.data import Data
from trainbench.config.folders import config_files
from trainbench.core.errors import BadInput
from trainbench.core.extras import extra_of, is_installed
from trainbench.core.files import expanded
from trainbench.core.importing import TARGET
from trainbench.data.cache import folder_of
from trainbench.report.terminal import console
from trainbench.report.text import printable

LEGEND = """
* Missing here. An extra is installed with `pip install '.[NAME]'` in the checkout.
  A first run fetches its data, but that of an official benchmark is yours to download:
  `trainbench data fetch benchmark=NAME` says what, and where to."""


def show_benchmarks(config_dirs: Sequence[Path]) -> None:
    folders = [expanded(folder).absolute() for folder in config_dirs]
    entries = (entry.partition("/") for entry in config_files(folders))
    titles = "Benchmark", "Rules", "Target", "Runs", "Parameters", "Data", "Extra"
    columns = (
        Column(
            title, justify="right" if title in ("Runs", "Parameters") else "left", overflow="fold"
        )
        for title in titles
    )
    table, problems = Table(*columns, box=None, pad_edge=False, collapse_padding=True), []
    for name in sorted(name for group, _, name in entries if group == "benchmark"):
        try:
            cells = _cells(compose([f"benchmark={name}"], folders).benchmark)
        except BadInput as error:
            cells = ["", "see below"]
            problems.append(f"{name}: {error}")
        table.add_row(*map(printable, [name, *cells]))
    console().print(table, soft_wrap=False)
    console().print(LEGEND)
    for problem in problems:
        console(stderr=True).print(f"warning: {printable(problem)}", style="yellow")


def _cells(benchmark: BuiltIn | Wrapped) -> list[str]:
    extra, parameters = None, None
    if isinstance(benchmark, BuiltIn):
        extra, parameters = extra_of(benchmark.workload[TARGET]), benchmark.parameters
    return [
        (benchmark.ruleset or "own").removesuffix(".0"),
        str(benchmark.target or "official"),
        str(benchmark.runs),
        _rounded(parameters) if parameters else "",
        _marked(benchmark.data.name, _is_here(benchmark.data)) if benchmark.data else "",
        _marked(extra, is_installed(extra)) if extra else "",
    ]


def _rounded(count: int) -> str:
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.1f}M"


def _marked(name: str, is_here: bool) -> str:
    return name if is_here else f"{name}*"


def _is_here(data: Data) -> bool:
    folder = folder_of(data)
    return folder.is_dir() and all(any(folder.glob(pattern)) for pattern in data.patterns)
