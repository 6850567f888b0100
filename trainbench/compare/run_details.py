"""What `compare` needs from a series' logs and attempts. It is published with the result."""

from typing import Self

from pydantic import ConfigDict, Field

from trainbench.core.models import Stored
from trainbench.rules.run import Evaluation, first, quality_curve
from trainbench.series.head_start import measured
from trainbench.series.job import Series

DETAILS_FILE = "run_details.json"  # a file of a series' MLflow run


class RunDetails(Stored):
    model_config = ConfigDict(ser_json_inf_nan="constants")  # a diverged run logs NaN

    curves: list[list[Evaluation]] = Field(default_factory=list)  # after each run began to train
    starts: list[float] = Field(default_factory=list)  # each run's quality at 0 samples, if logged
    init_seconds: list[float] = Field(default_factory=list)  # from init_start to run_start
    failed_attempts: int = 0  # without those that were pre-empted or cancelled

    @classmethod
    def of(cls, series: Series) -> Self:
        logs, target = series.logs().values(), series.config.benchmark.target
        curves = list(map(quality_curve, logs))
        firsts = (point for curve in curves for point in measured(curve, target)[:1])
        trained = ([point for point in curve if point.samples] for curve in curves)
        inits = ((first(log, "init_start"), first(log, "run_start")) for log in logs)
        return cls(
            curves=list(filter(None, trained)),
            starts=[point.quality for point in firsts if not point.samples],
            init_seconds=[
                (end.time_ms - start.time_ms) / 1000 for start, end in inits if start and end
            ],
            failed_attempts=sum(attempt.outcome == "failed" for attempt in series.attempts()),
        )
