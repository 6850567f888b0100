"""The commands that reproduce a published result."""

from pathlib import Path
from typing import Annotated

import typer

from trainbench.cli.options import (
    ConfigDirs,
    Detach,
    DryRun,
    Json,
    Overrides,
    Ruleset,
    print_json,
)
from trainbench.cli.start import start_job


def reproduce(
    checkout: Annotated[
        Path, typer.Argument(metavar="CHECKOUT", help="An MLPerf Training results repository.")
    ],
    overrides: Overrides = None,
    gpu: Annotated[
        str | None, typer.Option(help="Your GPU's model, if the launcher does not show it.")
    ] = None,
    system: Annotated[
        str | None, typer.Option(help="Take this result, SUBMITTER/SYSTEM, and not the closest.")
    ] = None,
    config_script: Annotated[
        Path | None, typer.Option(help="Its config script's path in CHECKOUT, if several fit.")
    ] = None,
    image: Annotated[str | None, typer.Option(help="The submitter's container image.")] = None,
    data: Annotated[Path | None, typer.Option(help="The data's folder on the nodes.")] = None,
    model: Annotated[
        Path | None, typer.Option(help="The checkpoint's or tokenizer's folder, if one is needed.")
    ] = None,
    to: Annotated[
        Path | None, typer.Option(help="The config folder to write [default: reproduce_BENCHMARK]")
    ] = None,
    ruleset: Ruleset = None,
    config_dir: ConfigDirs = None,
    json: Json = False,
) -> None:
    """Find the published result closest to your hardware, and wrap its scripts as a benchmark.

    benchmark= is llama31_8b, the default, or llama2_70b_lora. launcher=, nodes= and procs_per_node=
    describe your hardware. Without --image and --data, nothing is written.

    Example: trainbench reproduce training_results_v5.1 --gpu B200 nodes=1 procs_per_node=8
    """
    from trainbench.core.command_line import given, without
    from trainbench.jobs.plan import Request
    from trainbench.report.terminal import show
    from trainbench.reproduce.benchmark_file import BENCHMARKS, Inputs
    from trainbench.reproduce.choice import Wish, choose

    inputs, words = Inputs(image, data, model), overrides or []
    benchmark = given(words, "benchmark") or BENCHMARKS[0]
    wish = Wish(checkout, benchmark, inputs, gpu, system, config_script, ruleset, to)
    choice = choose(Request.of("reproduce", without(words, "benchmark"), config_dir), wish)
    if json:
        print_json(choice)
    else:
        show(choice.document())


def short_run(
    overrides: Overrides = None,
    config_dir: ConfigDirs = None,
    dry_run: DryRun = False,
    detach: Detach = False,
    json: Json = False,
) -> None:
    """Start one run of a benchmark from `reproduce`, and compare its speed with the published logs.

    It takes the keys of `run`, and stops at evaluations=N or after minutes=M, by default after a
    fifth of the run. acceptance=DIR names the `accept` whose findings to show.

    Example: trainbench short-run --config-dir reproduce_llama31_8b benchmark=llama31_8b
    launcher=slurm
    """
    from trainbench.reproduce.short_run import ShortRun

    start_job(ShortRun.draft, "short-run", overrides, config_dir, dry_run, detach, json)
