"""The `predict` command."""

from pathlib import Path
from typing import Annotated

import typer

from trainbench.cli.options import ConfigDirs, Json, print_json
from trainbench.core.errors import BadInput


def predict(
    first_paths: Annotated[
        list[Path],
        typer.Option(
            "--from",
            metavar="PATH...",
            help="Results of scale, bench or net, nccl-tests' output, or a CSV of step times.",
        ),
    ],
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="What to predict.", show_default=False),
    ] = None,
    config_dir: ConfigDirs = None,
    to: Annotated[
        Path | None, typer.Option(help="Also write a report with plots: .html, .md or .csv.")
    ] = None,
    json: Json = False,
) -> None:
    """Predict step time, time to train and cost at sizes that were not measured.

    Example: trainbench predict --from results/slow nodes=16,64 bandwidth=8x400Gbit
    """
    from trainbench.config.compose import validated
    from trainbench.config.predict import Question
    from trainbench.report.terminal import print_finding, show
    from trainbench.scaling.predict.answers import answer_question, answer_rows
    from trainbench.scaling.predict.document import answers_document
    from trainbench.scaling.predict.sources import read_sources
    from trainbench.scaling.predict.text import advice_text

    # `--from a b` gives only its first path to --from. The others arrive as words.
    keys = [word for word in words or [] if "=" in word and not Path(word).exists()]
    paths = [*first_paths, *(Path(word) for word in words or [] if word not in keys)]
    if empty := [word for word in keys if word.endswith("=")]:
        raise BadInput(f"{empty[0]} has no value.")
    question = validated(Question, dict(word.split("=", 1) for word in keys))
    sources = read_sources(paths)
    # For a table alone, JSON has one object for each row without a time, even if there is none.
    asks_for_rows = bool(sources.asked) or (json and sources.has_only_tables and not keys)
    if asks_for_rows:
        result = answer_rows(sources, question)
    else:
        result = answer_question(sources, question, config_dir or [])
    if to:
        from trainbench.jobs.publishing import write_report

        write_report(answers_document(result), to)
    if not json:
        show(answers_document(result))
    elif asks_for_rows:
        for finding in result.findings:
            print_finding(finding)
        if result.measure_next:
            typer.echo(advice_text(result.measure_next), err=True)
        print_json(result.answers)
    else:
        print_json(result)
