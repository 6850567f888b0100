from typing import Annotated

import typer

from trainbench.cli.audit import Ruleset
from trainbench.core.errors import BadInput

WHAT = "any job's folder, a folder of repeats, published logs, or an MLflow run's id"


def compare(
    a: Annotated[str, typer.Argument(help=f"The baseline: {WHAT}.")],
    b: Annotated[str, typer.Argument(help="The same, or a whole published round.")],
    tolerance: Annotated[
        str | None,
        typer.Option(help="Such as 3%. Exit with 1 unless the runs show that B is within it."),
    ] = None,
    ruleset: Ruleset = None,
    json: Annotated[bool, typer.Option("--json", help="Print the comparison as JSON.")] = False,
) -> None:
    """Say how much slower or faster B is than A, how surely, and what changed.

    Example: trainbench compare results/before results/after --tolerance 3%
    """
    from trainbench.compare import comparison as comparing
    from trainbench.compare.document import comparison_document
    from trainbench.report.terminal import show

    fraction = None if tolerance is None else _fraction(tolerance)
    found = comparing.compare(a, b, tolerance=fraction, ruleset=ruleset)
    if json:
        print(found.model_dump_json(indent=2))
    else:
        show(comparison_document(found))
    raise typer.Exit(found.exit_code)


def _fraction(text: str) -> float:
    try:
        amount = float(text.strip().removesuffix("%"))
    except ValueError as error:
        raise BadInput(f"--tolerance {text} is not a percentage, such as 3%.") from error
    return amount / 100 if text.strip().endswith("%") else amount
