"""Arguments and options that several commands share."""

import sys
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

if TYPE_CHECKING:
    from trainbench.report.document import Document

Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Hydra overrides, such as nodes=2.", show_default=False
    ),
]
ConfigDirs = Annotated[
    list[Path] | None,
    typer.Option(
        "--config-dir",
        envvar="TRAINBENCH_CONFIG",
        show_default=False,
        help="A folder with your own benchmark/ or launcher/ files and Python modules.",
    ),
]
JobDir = Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a job of any kind.")]
Detach = Annotated[bool, typer.Option("--detach", help="Start the job and return at once.")]
DryRun = Annotated[
    bool,
    typer.Option("--dry-run", help="Describe the job, print its config or batch script, and stop."),
]
AcceptChanges = Annotated[
    bool,
    typer.Option(
        "--accept-changes", help="Go on although software or hardware changed, and disclose it."
    ),
]
Ruleset = Annotated[
    str | None,
    typer.Option(
        help="The MLPerf round, such as 5.1.0. Needed unless only one round has these benchmarks."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON value instead of text.")]
ReportFile = Annotated[
    Path | None,
    typer.Option("--to", help="Also write this file: .html, .md, .csv or .xml (JUnit)."),
]


def write_keys(command: str, formatter: Any) -> None:
    """Add a command's main config keys to its help. The models load only when help is shown."""
    from trainbench.config.keys import keys_in_help

    rows = [
        (f"{key.name}={key.default.removesuffix('required')}", key.description.replace("`", ""))
        for key in keys_in_help(command)
    ]
    with formatter.section("Main keys, with their defaults"):
        formatter.write_dl(rows)
    formatter.write_paragraph()
    formatter.write_text("Config files may change these defaults. All keys: docs/reference/keys.md")


class CommandWithKeys(TyperCommand):
    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        is_infer_run = (ctx.parent.info_name, ctx.info_name) == ("infer", "run")
        write_keys("infer" if is_infer_run else ctx.info_name, formatter)


def reserving_stdout(for_json: bool) -> AbstractContextManager[Any]:
    """With --json, send all other output to standard error."""
    return redirect_stdout(sys.stderr) if for_json else nullcontext()


def print_result(result: object, document: "Document", to: Path | None, json: bool) -> None:
    """Print the result as JSON or for people, and write its document to a file if one is named."""
    from trainbench.report.terminal import show

    if to:  # first, so that a closed pipe cannot lose the file
        from trainbench.jobs.publishing import write_report

        write_report(document, to)
    if json:
        print_json(result)
    else:
        show(document)


def print_json(value: object) -> None:
    from pydantic_core import to_json

    print(to_json(value, indent=2, inf_nan_mode="null").decode())
