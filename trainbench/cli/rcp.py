"""The `rcp` commands."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from trainbench.cli.options import (
    CommandWithKeys,
    ConfigDirs,
    Detach,
    DryRun,
    Json,
    Overrides,
    Ruleset,
    print_json,
    reserving_stdout,
)
from trainbench.cli.start import start_job

app = typer.Typer(help="Reference convergence point (RCP) tables.", no_args_is_help=True)


@app.command("list")
def list_(json: Json = False) -> None:
    """List every table in the store.

    Example: trainbench rcp list
    """
    from trainbench.report import terminal
    from trainbench.series.rcp_document import rcp_list_document
    from trainbench.series.rcp_tables import stored_tables

    if json:
        print_json(stored_tables())
    else:
        terminal.show(rcp_list_document(stored_tables()))


@app.command()
def show(
    name: Annotated[str, typer.Argument(help="A benchmark, or a table's hash.")] = "llama_tiny",
    version: Annotated[int | None, typer.Option(help="An older version.")] = None,
    ruleset: Ruleset = None,
    json: Annotated[bool, typer.Option("--json", help="Print the table's file.")] = False,
) -> None:
    """Show one table: means, limits, how often honest series fail, and what was pruned.

    Example: trainbench rcp show llama31_8b --ruleset 5.1.0
    """
    from trainbench.report import terminal
    from trainbench.series.rcp_document import rcp_table_document
    from trainbench.series.rcp_tables import find_table

    found = find_table(name.removeprefix("benchmark="), version, ruleset)
    if json:
        print(found.table.model_dump_json(indent=2))
    else:
        terminal.show(rcp_table_document(found))


@app.command(cls=CommandWithKeys)
def generate(
    overrides: Overrides = None,
    config_dir: ConfigDirs = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Drop the table's runs at these batch sizes.")
    ] = False,
    dry_run: DryRun = False,
    detach: Detach = False,
    json: Json = False,
) -> None:
    """Make reference runs, and add them to the benchmark's table as a new version.

    `trainbench resume`, or the same command with the same out=, continues it.

    Example: trainbench rcp generate benchmark.global_batch_size=16,32,64
    """
    from trainbench.series.rcp_generation import RcpGeneration

    draft = partial(RcpGeneration.draft, replaces=replace)
    start_job(draft, "rcp generate", overrides, config_dir, dry_run, detach, json)


@app.command("import")
def import_(
    file: Annotated[
        Path, typer.Argument(help="A table in trainbench's format, or in the official checker's.")
    ],
    overrides: Overrides = None,
    config_dir: ConfigDirs = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Make the file the whole table.")
    ] = False,
    json: Json = False,
) -> None:
    """Add a file's runs to the stored table. A file in the official format needs benchmark=.

    Example: trainbench rcp import results/reference/rcp.json
    """
    from trainbench.report import terminal
    from trainbench.series.rcp_document import rcp_table_document
    from trainbench.series.rcp_tables import import_table

    with reserving_stdout(json):
        table = import_table(file, overrides or [], config_dir or [], replace=replace)
    if json:
        print_json(table)
    else:
        terminal.show(rcp_table_document(table))
