"""The command line. Commands import what they need when called, so that `--help` is quick."""

import atexit
import gc
import logging
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from trainbench.cli import data, history, infer, jobs, predict, rcp, reproduce, results, start
from trainbench.cli.options import CommandWithKeys
from trainbench.cli.streams import show_debug_log, survive_closed_terminal
from trainbench.core.errors import InfrastructureError, TrainbenchError

GC_THRESHOLD = 100_000
DEBUG_HELP = "Log what trainbench does, and the traceback behind any error."


class WithPlugins(TyperGroup):
    """Looks an unknown command up among the kinds of job that other packages register."""

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if command := super().get_command(ctx, cmd_name):
            return command
        from trainbench.jobs.kinds import plugin_kind

        if not (kind := plugin_kind(cmd_name)):
            return None
        plugin = typer.Typer(add_completion=False, rich_markup_mode=None)
        plugin.command(cmd_name, help=kind.__doc__)(start.plugin_command(kind.draft, cmd_name))
        return typer.main.get_command(plugin)


app = typer.Typer(
    cls=WithPlugins,
    help="Time-to-train benchmarks, scored and checked by the MLPerf Training rules.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def options(
    debug: Annotated[
        bool, typer.Option("--debug", envvar="TRAINBENCH_DEBUG", help=DEBUG_HELP)
    ] = False,
) -> None:
    if debug:
        os.environ["TRAINBENCH_DEBUG"] = "1"  # so that a submitted driver logs too
        show_debug_log()


WITH_KEYS = (
    *(start.run, start.bench, start.doctor, start.accept),
    *(start.net, start.scale, predict.predict),
)
for command in (
    *(start.run, jobs.resume, jobs.status, jobs.cancel, jobs.publish),
    *(start.bench, start.doctor, start.accept, start.net, start.scale, predict.predict),
    *(results.audit, results.export, results.compare, history.history, jobs.report),
    *(reproduce.reproduce, reproduce.short_run),
):
    takes_keys = command in WITH_KEYS
    app.command(cls=CommandWithKeys if takes_keys else None)(command)
app.command("list")(start.list_benchmarks)
app.command(hidden=True)(jobs.drive)
app.add_typer(rcp.app, name="rcp")
app.add_typer(data.app, name="data")
app.add_typer(infer.app, name="infer")


def main() -> None:
    # Imports make many long-lived objects, and collecting among them slows every command.
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # this skips a last garbage collection when Python exits
    survive_closed_terminal()
    try:
        app(prog_name="trainbench")
    except (TrainbenchError, OSError) as error:
        logging.getLogger(__name__).debug("The command failed.", exc_info=True)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(getattr(error, "exit_code", InfrastructureError.exit_code))
