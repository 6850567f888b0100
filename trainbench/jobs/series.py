"""A series, as a kind of work."""

from trainbench.config.benchmark import BuiltIn
from trainbench.jobs.publishing import publish_series, quietly
from trainbench.report import terminal
from trainbench.series import drive as driver
from trainbench.series.display import Observer, SeriesDisplay, current_line, overall_line
from trainbench.series.document import series_document
from trainbench.series.job import Series
from trainbench.series.pool import NodePool

opened, display, publish = Series, SeriesDisplay, publish_series


def drive(folder: Series, pool: NodePool | None, only: int | None, accept_changes: bool) -> None:
    pool = pool or NodePool(folder.config, folder.plan.sources)
    driver.drive(folder, pool, only=only, accept_changes=accept_changes)


def finish(folder: Series) -> None:
    if folder.config.tracking:
        with quietly(folder.path):
            publish_series(folder)


def show(folder: Series) -> int:
    result = folder.result()
    terminal.show(series_document(folder, result))
    return int(result.verdict == "invalid")


def under_way(folder: Series) -> list[str]:
    progress = Observer(folder).look()
    return [overall_line(progress), current_line(progress, folder.config.benchmark.target)]


def advice(folder: Series) -> str:
    if isinstance(benchmark := folder.config.benchmark, BuiltIn) and benchmark.revision:
        return " It uses your code as it was; to run changed code, start anew with another out=."
    return ""
