"""The `data` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainbench.cli.options import ConfigDirs, Json, Overrides, print_json
from trainbench.core.errors import BadInput

if TYPE_CHECKING:
    from trainbench.config.data import Data

app = typer.Typer(help="The data set of a benchmark.", no_args_is_help=True)
Origin = Annotated[
    Path | None, typer.Option("--from", help="Take the source files from this folder.")
]


def _data_of(overrides: Overrides, config_dir: ConfigDirs) -> "Data":
    from trainbench.config.compose import compose

    benchmark = compose(overrides or [], config_dir or []).benchmark
    if benchmark.data is None:
        raise BadInput(f"{benchmark.name} names no data set: its command finds its own.")
    return benchmark.data


@app.command()
def fetch(
    overrides: Overrides = None,
    config_dir: ConfigDirs = None,
    origin: Origin = None,
    json: Json = False,
) -> None:
    """Download and prepare the data, or repair it.

    Example: trainbench data fetch benchmark=llama_tiny --from usb/
    """
    from trainbench.config.folders import python_sources
    from trainbench.data import cache

    data = _data_of(overrides, config_dir)
    prepared = cache.fetch(data, python_sources(config_dir or []), origin, repair=True)
    if json:
        print_json(prepared)
    else:
        print(f"{data.name} is ready in {prepared.folder}")


@app.command()
def verify(overrides: Overrides = None, config_dir: ConfigDirs = None, json: Json = False) -> None:
    """Check every prepared file against its SHA-256.

    Example: trainbench data verify benchmark=llama_tiny
    """
    from trainbench.data import cache

    data = _data_of(overrides, config_dir)
    prepared = cache.verify(data)
    if json:
        print_json(prepared)
    elif prepared.supplied:
        count = sum(part.count for part in prepared.supplied.parts.values())
        print(f"{data.name} is in {prepared.folder}: {count:,} files. Their content is not pinned.")
    else:
        size = sum(file.size for file in prepared.files.values())
        print(f"{data.name} is intact: {size:,} bytes in {prepared.folder}")
