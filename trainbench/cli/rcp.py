from pathlib import Path
from typing import Annotated

import typer

from trainbench.cli.audit import Ruleset
from trainbench.cli.options import ConfigDirs, Overrides

app = typer.Typer(help="Reference convergence point (RCP) tables.", no_args_is_help=True)


@app.command("list")
def list_() -> None:
    """List every table in the store.

    Example: trainbench rcp list
    """
    from trainbench.jobs.rcp_tables import stored_tables
    from trainbench.report import terminal
    from trainbench.series.rcp_document import rcp_list_document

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
    from trainbench.jobs.rcp_tables import find_table
    from trainbench.report import terminal
    from trainbench.series.rcp_document import rcp_table_document

    found = find_table(name.removeprefix("benchmark="), version, ruleset)
    if json:
        print(found.table.model_dump_json(indent=2))
    else:
        terminal.show(rcp_table_document(found))


@app.command()
def generate(
    overrides: Overrides = None,
    config_dir: ConfigDirs = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Drop the table's runs at these batch sizes.")
    ] = False,
) -> None:
    """Make reference runs, and add them to the benchmark's table as a new version.

    With the same out= it carries on where it stopped.

    Example: trainbench rcp generate benchmark.global_batch_size=16,32,64
    """
    from trainbench.jobs.rcp_tables import generate_table
    from trainbench.report import terminal
    from trainbench.series.rcp_document import rcp_table_document

    terminal.show(
        rcp_table_document(generate_table(overrides or [], config_dir or [], replace=replace))
    )


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(help="Ours, or in the official checker's format.")],
    overrides: Overrides = None,
    config_dir: ConfigDirs = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Make the file the whole table.")
    ] = False,
) -> None:
    """Add a file's runs to the stored table. A file in the official format needs benchmark=.

    Example: trainbench rcp import results/reference/rcp.json
    """
    from trainbench.jobs.rcp_tables import import_table
    from trainbench.report import terminal
    from trainbench.series.rcp_document import rcp_table_document

    terminal.show(
        rcp_table_document(import_table(file, overrides or [], config_dir or [], replace=replace))
    )
