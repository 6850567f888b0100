"""Shows a study's progress as plain lines."""

from trainbench.report.live import Display
from trainbench.scaling.study import Study


class StudyDisplay(Display):
    def __init__(self, study: Study) -> None:
        super().__init__()
        self._study, self._pending, self._shown = study, study.remaining(), ""

    def refresh(self) -> None:
        # Points are measured in this order, so only the first pending point can have changed.
        while self._pending:
            outcome = self._study.outcome(self._pending[0])
            if not (outcome.done or outcome.failure):
                if (
                    outcome.starts
                    and (text := _activity_at(self._study, self._pending[0])) != self._shown
                ):
                    self._shown = text
                    self._say(text)
                return
            ending = "done"
            if outcome.failure:
                ending = f"failed. {outcome.failure.message.splitlines()[0]}"
            self._say(f"{self._study.plan.points[self._pending[0]].name}: {ending}")
            del self._pending[0]


def current_activity(study: Study) -> str:
    """Say which point is being measured, and how far it is."""
    remaining = study.remaining()
    return _activity_at(study, remaining[0]) if remaining else "finishing"


def _activity_at(study: Study, point: int) -> str:
    outcome, series = study.outcome(point), study.series(point)
    what = "measuring" if study.plan.net else "profiling"
    if study.plan.has_series and (outcome.profile or outcome.remark):
        what = f"{series.progress()} done"
    return f"{study.plan.points[point].name}: {what if outcome.hosts else 'waiting for the nodes'}"
