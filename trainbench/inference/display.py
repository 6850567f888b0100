"""Shows the progress of an inference benchmark on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.text import Text

from trainbench.config.inference import Limit
from trainbench.inference.document import tails_line
from trainbench.inference.result import TestRun
from trainbench.report.terminal import console
from trainbench.report.text import figure, printable


class Narrator:
    """Prints a line after each test. On a terminal it also counts requests while a test runs."""

    def __init__(self) -> None:
        self._out = console(stderr=True)

    def say(self, text: str | Text) -> None:
        self._out.print(text)

    @contextmanager
    def during(self, name: str) -> Iterator[Callable[[int], None]]:
        with self._out.status(Text(name), refresh_per_second=2) as status:
            yield lambda count: status.update(Text(f"{name}: {count:,} requests"))

    def after(self, test: TestRun, limit: Limit) -> None:
        measured = test.measurement
        line = f"{test.name:<17}{measured.requests:>10,} requests in {measured.seconds:5.1f} s"
        line += f" {figure(measured.offered_qps or measured.throughput):>9}/s"
        if measured.offered_qps:
            bounded = [name for name in limit.seconds if name in measured.times]
            line += f"  {tails_line({name: measured.times[name].tail for name in bounded}, limit)}"
        if test.problem:
            line += f"  no: {test.problem}"
        self._out.print(printable(line), style="dim" if test.problem else None)
