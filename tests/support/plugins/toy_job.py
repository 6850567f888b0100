"""A whole kind of job in one file. Its only other mention is its entry point."""

import time
from statistics import fmean

from trainbench.config.compose import compose_job
from trainbench.config.launcher import JobConfig
from trainbench.core.files import out_folder, write_atomically
from trainbench.core.models import Stored
from trainbench.jobs.job import Job
from trainbench.jobs.plan import JobPlan
from trainbench.report.document import Document, Table
from trainbench.tracking.record import Record


class PingConfig(JobConfig):
    rounds: int = 2


class PingPlan(JobPlan):
    config: PingConfig


class PingResult(Stored):
    seconds: list[float]


class Ping(Job):
    """Time a round trip from the driver to every node."""

    kind, unit = "ping", "round"
    plan_name, plan_type = "ping.json", PingPlan
    own_files = ("result.json", "round_*.txt")

    @classmethod
    def draft(cls, request):
        config = compose_job(request.overrides, request.config_dirs, PingConfig).placed(gpus=0)
        plan = PingPlan(config=config, **request.origin(tracking=config.tracking))
        return cls(out_folder(config.out, "ping"), plan)

    @property
    def total(self):
        return self.plan.config.rounds

    def remaining(self):
        return [n for n in range(self.total) if not (self.path / f"round_{n}.txt").exists()]

    def run_unit(self, unit):
        with self.pool.between_hooks():
            started = time.monotonic()
            self.pool.nodes().call("os:getpid")
            write_atomically(self.path / f"round_{unit}.txt", str(time.monotonic() - started))

    def result(self):
        files = sorted(self.path.glob("round_*.txt"))
        return PingResult(seconds=[float(file.read_text()) for file in files])

    def document(self):
        rows = [{"Round": n, "Seconds": time} for n, time in enumerate(self.result().seconds)]
        verdict = "unfinished" if self.remaining() else "pass"
        return Document("Ping", verdict, sections={"Rounds": [Table(rows)]})

    def record(self):
        metrics = {"seconds": fmean(self.result().seconds)}
        return Record(self.plan.id, self.path.name, folder=self.path, metrics=metrics)
