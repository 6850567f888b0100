"""The command that shows published results over time."""

from typing import Annotated

import typer

from trainbench.cli.options import Json, ReportFile, print_result


def history(
    filters: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[BENCHMARK] [KEY=VALUE]...",
            help="Only results of this benchmark, or with this name=, tags.KEY= or experiment=.",
            show_default=False,
        ),
    ] = None,
    last: Annotated[int, typer.Option(help="How many of the latest results to read.")] = 200,
    to: ReportFile = None,
    json: Json = False,
) -> None:
    """Show the results in MLflow over time, where they shifted, and what changed then.

    Example: trainbench history llama_tiny --to trend.html
    """
    from trainbench.compare.history import history as read_history
    from trainbench.compare.history_document import history_document

    found = read_history(filters or [], last=last)
    print_result(found, history_document(found), to, json)
