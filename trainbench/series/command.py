"""One attempt of a wrapped command. Its exit code proves nothing: its log decides."""

import math
import sys
import time

from trainbench.config.benchmark import Wrapped
from trainbench.core.errors import BadInput
from trainbench.jobs.driver import SIGNAL_LAG_S
from trainbench.launch.child import COMMAND_NOT_FOUND
from trainbench.launch.launcher import launcher_of
from trainbench.launch.nodes import Failure, TimeLimit
from trainbench.launch.protocol import Task
from trainbench.series.attempt import BEFORE_THE_STOP
from trainbench.series.node import Readied
from trainbench.series.pool import TrainingPool
from trainbench.series.receipts import CRASHED, ENDED
from trainbench.series.recorder import Recorder

LAST_BARRIER_S = 0.1  # a rank may leave this long before another has logged the stop


def run_command(
    benchmark: Wrapped, task: Task, readied: list[Readied], pool: TrainingPool, recorder: Recorder
) -> None:
    config, command = pool.config, benchmark.command
    env = task.env | {command.seed_variable: task.env["TRAINBENCH_SEED"]}
    env["NPROC_PER_NODE"] = str(config.local_ranks)
    if benchmark.global_batch_size:
        env["TRAINBENCH_GLOBAL_BATCH_SIZE"] = str(benchmark.global_batch_size)
    task = task.replace(
        command=command.run,
        workdir=str(command.workdir),
        processes=1 if command.per == "node" else config.local_ranks,
        env=env,
        node_env={"TRAINBENCH_DATA_FOLDER": _compact([node.data_folder or "" for node in readied])},
    )
    ending, started = "the command exited before it had logged the end of its run", time.monotonic()

    def is_late() -> bool:
        if recorder.is_over:
            return time.monotonic() > recorder.logged_at + command.linger_s
        return time.monotonic() > started + (command.time_limit_s or math.inf)

    try:
        per_task = command.per == "task"
        launcher_of(config).run_command(pool, task, recorder, is_late, per_task=per_task)
    except TimeLimit as error:
        if not recorder.is_over:
            ending = f"it reached the time limit of {command.time_limit_s:g} s"
        if not (recorder.started_at or recorder.is_over):
            raise Failure(f"The command had not logged run_start when {ending}.") from error
    except Failure as failure:
        if failure.code == COMMAND_NOT_FOUND and not recorder.started_at:
            raise BadInput(f"{failure} Check benchmark.command.run.") from failure
        if (failure.exited_at or math.inf) + LAST_BARRIER_S < (recorder.stopped_at or 0):
            raise Failure(f"{BEFORE_THE_STOP} {failure}") from failure
        if recorder.is_over or not recorder.started_at:
            raise
        if not recorder.has_diverged:
            if (failure.code or 0) > 0:
                recorder.add(CRASHED, time.monotonic() - recorder.started_at, readied[0].time_ms)
            raise
        # Divergence is the run's result. Trying again until it goes well would hide it.
        ending = "it diverged: its last loss or evaluation is not a finite number"
    finally:
        if not (recorder.succeeded or recorder.has_diverged):
            _refuse_if_preempted(pool, recorder)
    if not (recorder.started_at or recorder.is_over):
        raise BadInput(
            "The command exited with 0 and logged no run_start. It must print MLLOG lines, "
            "as docs/how-to/wrap-a-command.md shows."
        )
    if not recorder.is_over:
        recorder.add(ENDED, ending, readied[0].time_ms)
        recorder.is_over = True


def _refuse_if_preempted(pool: TrainingPool, recorder: Recorder) -> None:
    """A script may answer a scheduler's signal by giving up politely. The agents die of it."""
    was_over, recorder.is_over = recorder.is_over, False
    if was_over or sys.exception() is None:
        time.sleep(SIGNAL_LAG_S)
        pool.nodes().call("trainbench.launch.rendezvous:free_port")
    recorder.is_over = was_over


def _compact(values: list[str]) -> list[str]:
    return values[:1] if len(set(values)) == 1 else values
