"""Shows the progress of `bench`: a line for each launch."""

from trainbench.report.live import Display
from trainbench.report.text import seconds_text
from trainbench.scaling.bench.job import Bench
from trainbench.scaling.bench.plan import Measurement, values_of
from trainbench.scaling.plan import name_of


class BenchDisplay(Display):
    def __init__(self, job: Bench) -> None:
        super().__init__()
        self._job, self._points = job, range(len(job.plan.points))
        self._versions = [self._version(point) for point in self._points]
        self._shown = [self._lines(point) for point in self._points]

    def refresh(self) -> None:
        for point in self._points:
            # Read only the files that have changed, as this shares its cores with local ranks.
            if (version := self._version(point)) != self._versions[point]:
                lines, shown = self._lines(point), self._shown[point]
                # The launches of a tuned winner are dropped if a later one runs out of memory.
                for index, line in enumerate(lines):
                    if shown[index : index + 1] != [line]:
                        self._say(line)
                self._versions[point], self._shown[point] = version, lines

    def _version(self, point: int) -> int:
        path = self._job.point_file(point)
        return path.stat().st_size if path.exists() else 0

    def _lines(self, point: int) -> list[str]:
        found, values = self._job.measurements(point), self._job.plan.points[point].values

        def line(what: str, one: Measurement) -> str:
            ending = "OOM" if one.is_oom else "failed"
            if one.launch:
                ending = f"{seconds_text(one.launch.step_seconds)} a step"
            name = name_of(values | values_of(one.settings))
            return f"{what}{' of ' + name if name else ''}: {ending}"

        lines = [line("Trial", trial) for trial in found.trials]
        lines += [line(f"Launch {number}", one) for number, one in enumerate(found.repeats, 1)]
        if found.failure:
            name = self._job.plan.points[point].name
            lines.append(f"{name}: failed. {found.failure.message.splitlines()[0]}")
        return lines
