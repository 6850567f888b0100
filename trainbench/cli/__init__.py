"""The command line. Commands import what they need when called, so that `--help` is quick."""

import sys

import typer

from trainbench.cli.audit import audit
from trainbench.cli.export import export
from trainbench.errors import InfrastructureError, TrainbenchError

app = typer.Typer(
    help="Time-to-train benchmarks, scored and checked by the MLPerf Training rules.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def _root() -> None:
    pass


app.command()(audit)
app.command()(export)


def main() -> None:
    try:
        app(prog_name="trainbench")
    except TrainbenchError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(InfrastructureError.exit_code)
