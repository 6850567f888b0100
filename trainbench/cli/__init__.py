"""The command line. Commands import what they need when called, so that `--help` is quick."""

import logging
import os
import sys
from typing import Annotated

import typer

from trainbench.cli import data, infer, rcp
from trainbench.cli.audit import audit
from trainbench.cli.cancel import cancel
from trainbench.cli.catalogue import list_benchmarks
from trainbench.cli.compare import compare
from trainbench.cli.doctor import doctor
from trainbench.cli.drive import drive
from trainbench.cli.export import export
from trainbench.cli.net import net
from trainbench.cli.publish import publish
from trainbench.cli.report import report
from trainbench.cli.resume import resume
from trainbench.cli.run import run
from trainbench.cli.scale import scale
from trainbench.cli.status import status
from trainbench.cli.streams import outlive_the_terminal, show_debug_log
from trainbench.core.errors import InfrastructureError, TrainbenchError

app = typer.Typer(
    help="Time-to-train benchmarks, scored and checked by the MLPerf Training rules.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
DEBUG_HELP = "Log what trainbench does, and the traceback behind any error."


@app.callback()
def options(
    debug: Annotated[
        bool, typer.Option("--debug", envvar="TRAINBENCH_DEBUG", help=DEBUG_HELP)
    ] = False,
) -> None:
    if debug:
        os.environ["TRAINBENCH_DEBUG"] = "1"  # for the driver of a batch job or a detached one
        show_debug_log()


for command in (
    run,
    resume,
    status,
    cancel,
    publish,
    doctor,
    net,
    scale,
    audit,
    export,
    compare,
    report,
):
    app.command()(command)
app.command("list")(list_benchmarks)
app.command(hidden=True)(drive)
app.add_typer(rcp.app, name="rcp")
app.add_typer(data.app, name="data")
app.add_typer(infer.app, name="infer")


def main() -> None:
    outlive_the_terminal()
    try:
        app(prog_name="trainbench")
    except (TrainbenchError, OSError) as error:
        logging.getLogger(__name__).debug("The command failed.", exc_info=True)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(getattr(error, "exit_code", InfrastructureError.exit_code))
