"""The `infer` commands."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from trainbench.cli.options import (
    CommandWithKeys,
    ConfigDirs,
    Detach,
    DryRun,
    Json,
    Overrides,
    write_keys,
)
from trainbench.cli.start import start_job

Csv = Annotated[bool, typer.Option("--csv", help="Print CSV.")]


class RunByDefault(TyperGroup):
    """Inserts the subcommand `run` if the arguments name no other."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        names_subcommand = (
            args and "=" not in args[0] and (args[0] == "--help" or args[0][:1] != "-")
        )
        return super().parse_args(ctx, args if names_subcommand else ["run", *args])

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        write_keys("infer", formatter)


app = typer.Typer(
    cls=RunByDefault,
    help="Inference benchmarks. `infer [KEY=VALUE]...` is short for `infer run`.\n\n"
    "Example: trainbench infer system=language limit.ttft_ms=500 price.hourly=2.5",
)


@app.command(cls=CommandWithKeys)
def run(
    overrides: Overrides = None,
    config_dir: ConfigDirs = None,
    dry_run: DryRun = False,
    detach: Detach = False,
    json: Json = False,
) -> None:
    """Check a system's accuracy, then measure it in one of MLPerf's scenarios.

    Example: trainbench infer scenario=offline duration_s=10
    """
    from trainbench.inference.job import InferenceJob

    start_job(InferenceJob.draft, "infer", overrides, config_dir, dry_run, detach, json)


@app.command(cls=CommandWithKeys)
def quick(
    overrides: Overrides = None,
    config_dir: ConfigDirs = None,
    dry_run: DryRun = False,
    detach: Detach = False,
    json: Json = False,
) -> None:
    """Measure latency and throughput at fixed loads, for seconds each. It is no MLPerf scenario.

    Example: trainbench infer quick system=endpoint system.url=http://gpu1:8000/v1
    concurrency=1,8,32
    """
    from trainbench.inference.quick.job import QuickSweep

    start_job(QuickSweep.draft, "infer", overrides, config_dir, dry_run, detach, json)


@app.command()
def rank(
    words: Annotated[list[str], typer.Argument(metavar="DIR... [KEY=VALUE]...")],
    prices: Annotated[Path | None, typer.Option(help="A table of name and hourly.")] = None,
    plot: Annotated[Path | None, typer.Option(help="An SVG or PNG of latency by rate.")] = None,
    csv: Csv = False,
    json: Json = False,
) -> None:
    """Rank finished benchmarks by the cost of a request within their SLO.

    It also reads the results of MLCommons' endpoints tool, which take limit.* and filters.

    Example: trainbench infer rank results/a results/b --prices prices.csv price.target_qps=500
    """
    from trainbench.inference import questions

    overrides = [word for word in words if "=" in word and not Path(word).is_dir()]
    folders = [Path(word) for word in words if word not in overrides]
    questions.rank(folders, overrides, prices, plot, as_csv=csv, as_json=json)


@app.command("what-if")
def what_if(
    source: Annotated[Path, typer.Argument(help="A benchmark's folder, or service times.")],
    overrides: Overrides = None,
    json: Json = False,
) -> None:
    """Predict the rate for another SLO or replica count, by simulation.

    Example: trainbench infer what-if results/a limit.latency_ms=100 replicas=4
    """
    from trainbench.inference import questions

    questions.what_if(source, overrides or [], as_json=json)


@app.command()
def published(
    path: Annotated[Path, typer.Argument(help="A results table, or LoadGen's logs.")],
    filters: Annotated[list[str] | None, typer.Argument(metavar="[COLUMN=VALUE]...")] = None,
    csv: Csv = False,
    json: Json = False,
) -> None:
    """Rank the comparable rows of an MLPerf results table, or list what LoadGen's logs say.

    Example: trainbench infer published summary_results.json model=llama2-70b-99 scenario=server
    division=closed availability=available
    """
    from trainbench.inference import questions

    raise typer.Exit(questions.published(path, filters or [], as_csv=csv, as_json=json))
