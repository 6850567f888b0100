"""The commands that start a training or network job, and those that help to choose one."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainbench.cli.jobs import conclude
from trainbench.cli.options import (
    ConfigDirs,
    Detach,
    DryRun,
    Json,
    Overrides,
    Ruleset,
    print_json,
    reserving_stdout,
)
from trainbench.core.errors import BadInput

if TYPE_CHECKING:
    from trainbench.jobs.job import Job
    from trainbench.jobs.plan import Request

Draft = Callable[["Request"], "Job[Any]"]


def start_job(
    draft: Draft,
    command: str,
    overrides: list[str] | None,
    config_dirs: list[Path] | None,
    dry_run: bool,
    detach: bool,
    json: bool,
) -> None:
    """Plan a job with `draft`, then start it and print its result, or only describe it."""
    from trainbench.jobs import lifecycle
    from trainbench.jobs.plan import Request

    with reserving_stdout(json):
        job = draft(Request.of(command, overrides, config_dirs, dry_run=dry_run))
    if dry_run:
        _print_dry_run(job, json)
        return
    with reserving_stdout(json):
        lifecycle.start(job, detach=detach)
    conclude(job, json)


def _print_dry_run(job: "Job[Any]", json: bool) -> None:
    import yaml

    from trainbench.jobs import lifecycle

    script, configs = lifecycle.dry_run(job), job.resolved_configs()
    if json:
        about = {"kind": job.kind, "state": "planned", "folder": job.path, "total": job.total}
        print_json(about | {"warnings": job.warnings(), "configs": configs, "script": script})
    elif script:
        print(script, end="")
    elif configs:
        print(yaml.safe_dump_all(configs, sort_keys=False, explicit_start=len(configs) > 1), end="")


def plugin_command(draft: Draft, name: str) -> Callable[..., None]:
    """Build the command that starts a kind of job which another package has registered."""

    def command(
        overrides: Overrides = None,
        config_dir: ConfigDirs = None,
        dry_run: DryRun = False,
        detach: Detach = False,
        json: Json = False,
    ) -> None:
        start_job(draft, name, overrides, config_dir, dry_run, detach, json)

    return command


def run(
    overrides: Overrides = None,
    config_dir: ConfigDirs = None,
    dry_run: DryRun = False,
    detach: Detach = False,
    json: Json = False,
) -> None:
    """Run one series, then score, check and publish it. benchmark=a,b,c runs a suite.

    Example: trainbench run benchmark=llama_tiny launcher=slurm nodes=2
    """
    from trainbench.series.job import Series
    from trainbench.series.suite import Suite, benchmarks_in

    kind = Suite if benchmarks_in(overrides or []) else Series
    start_job(kind.draft, "run", overrides, config_dir, dry_run, detach, json)


def bench(
    overrides: Overrides = None,
    config_dir: ConfigDirs = None,
    dry_run: DryRun = False,
    detach: Detach = False,
    json: Json = False,
) -> None:
    """Measure a model's tokens/s, MFU and memory on synthetic batches. Lists are axes.

    Example: trainbench bench benchmark=llama_tiny micro_batch=4,16
    """
    from trainbench.scaling.bench.job import Bench

    start_job(Bench.draft, "bench", overrides, config_dir, dry_run, detach, json)


def net(
    overrides: Overrides = None,
    config_dir: ConfigDirs = None,
    outputs: Annotated[
        list[Path] | None,
        typer.Option(
            "--from",
            help="Read this file or folder of nccl-tests' output, and run nothing.",
            metavar="PATH",
        ),
    ] = None,
    dry_run: DryRun = False,
    detach: Detach = False,
    json: Json = False,
) -> None:
    """Time collectives over sizes and node counts, and find slow nodes and links.

    Example: trainbench net launcher=slurm nodes=2,4,8
    """
    draft = _study_draft(outputs, None, dry_run_or_detach=dry_run or detach)
    start_job(draft, "net", overrides, config_dir, dry_run, detach, json)


def scale(
    overrides: Overrides = None,
    config_dir: ConfigDirs = None,
    results: Annotated[
        list[Path] | None,
        typer.Option(
            "--from",
            help="Use these studies, series or published logs, and run nothing.",
            metavar="DIR",
        ),
    ] = None,
    ruleset: Ruleset = None,
    dry_run: DryRun = False,
    detach: Detach = False,
    json: Json = False,
) -> None:
    """Train at several sizes, say where the lost time goes, and predict larger ones.

    Example: trainbench scale launcher=slurm nodes=1,2,4
    """
    draft = _study_draft(results, ruleset, dry_run_or_detach=dry_run or detach)
    start_job(draft, "scale", overrides, config_dir, dry_run, detach, json)


def _study_draft(
    paths: list[Path] | None, ruleset: str | None, *, dry_run_or_detach: bool
) -> Draft:
    from trainbench.scaling.planning import derive
    from trainbench.scaling.study import Study

    if paths and dry_run_or_detach:
        raise BadInput("With --from nothing is run, so drop --dry-run and --detach.")
    if ruleset and not paths:
        raise BadInput("--ruleset is for the logs of --from. A run takes benchmark.ruleset=.")
    return partial(derive, paths=paths, ruleset=ruleset) if paths else Study.draft


def doctor(overrides: Overrides = None, config_dir: ConfigDirs = None, json: Json = False) -> None:
    """Check data, tracking store, nodes, versions, devices and network before a series queues.

    Example: trainbench doctor launcher=slurm nodes=2
    """
    from trainbench.health.doctor import checks
    from trainbench.jobs.plan import Request
    from trainbench.report.terminal import console

    done = []
    with reserving_stdout(json):
        for check in checks(Request.of("doctor", overrides, config_dir)):
            passed = ("warn", "yellow") if check.findings else ("ok", None)
            outcome, style = ("FAIL", "red") if check.exit_code else passed
            console().print(f"{outcome:4}  {check.name}: {check.text}", style=style)
            done.append(check)
    if json:
        print_json(done)
    raise typer.Exit(max(check.exit_code for check in done))


def accept(
    overrides: Overrides = None,
    config_dir: ConfigDirs = None,
    dry_run: DryRun = False,
    detach: Detach = False,
    json: Json = False,
) -> None:
    """Check whether a cluster is healthy, and name the nodes to drain. Exits with 1 if it fails.

    Example: trainbench accept launcher=slurm nodes=4
    """
    from trainbench.health.job import Accept

    start_job(Accept.draft, "accept", overrides, config_dir, dry_run, detach, json)


def list_benchmarks(config_dir: ConfigDirs = None, json: Json = False) -> None:
    """Show every benchmark with its target, runs, data and what it needs.

    Example: trainbench list
    """
    from trainbench.jobs.plan import Request
    from trainbench.report.terminal import show
    from trainbench.series.catalog import catalog, catalog_document

    entries = catalog(Request.of("list", [], config_dir).config_dirs)
    if json:
        print_json(entries)
    else:
        show(catalog_document(entries))
