"""Runs a wrapped command once. Its log, and not its exit code, decides how the run ended."""

import math
import os
import sys
import time
from typing import NamedTuple

from trainbench.config.benchmark import Wrapped
from trainbench.core.errors import BadInput
from trainbench.jobs.driver import SIGNAL_LAG_S
from trainbench.launch.child import COMMAND_NOT_FOUND
from trainbench.launch.launcher import launcher_of
from trainbench.launch.nodes import Deadline, Failure, Stuck, TimeLimit
from trainbench.launch.protocol import Task
from trainbench.launch.watchdog import INIT_DEADLINE, init_deadline_s
from trainbench.series.attempt import EARLY_FAILURE_MESSAGE
from trainbench.series.node import PreparedNode
from trainbench.series.pool import TrainingPool
from trainbench.series.published_settings import (
    FORWARDED_VARIABLE,
    forwarded_variables,
    withheld_variables,
)
from trainbench.series.recorder import Recorder
from trainbench.series.timestamps import CRASHED_KEY, ENDED_KEY, EXITED_KEY

LAST_BARRIER_S = 0.1  # a rank may exit this long before another has logged run_stop
SHORT_RUN_END = "it was a short run"


class Launch(NamedTuple):
    """A timed run whose nodes are ready, and whose ranks are about to start."""

    pool: TrainingPool
    task: Task
    recorder: Recorder
    nodes: list[PreparedNode]
    asked_at: float  # when the nodes were asked for their time, by the driver's monotonic clock

    def node_times(self, node: int) -> tuple[int, int]:
        """The time of the launch and the present time, in milliseconds by that node's clock."""
        launched = self.nodes[node].time_ms
        return launched, launched + math.ceil(1000 * (time.monotonic() - self.asked_at))


def run_command(benchmark: Wrapped, launch: Launch) -> None:
    pool, task, recorder, nodes, _ = launch
    config, command = pool.config, benchmark.command
    processes = 1 if command.per in ("node", "job") else config.local_ranks
    recorder.node_clock = lambda rank: launch.node_times(rank // processes)
    env = task.env | {command.seed_variable: task.env["TRAINBENCH_SEED"]}
    env["NPROC_PER_NODE"] = str(config.local_ranks)
    if benchmark.global_batch_size:
        env["TRAINBENCH_GLOBAL_BATCH_SIZE"] = str(benchmark.global_batch_size)
    if benchmark.published:
        env[FORWARDED_VARIABLE] = ",".join(forwarded_variables(config))
    task = task.replace(
        command=command.run,
        workdir=str(command.workdir),
        processes=processes,
        env=env,
        node_env={
            "TRAINBENCH_DATA_FOLDER": _single_if_equal([node.data_folder or "" for node in nodes])
        },
    )
    init_s = init_deadline_s(config.launcher.start_s, config.launcher.stall_s)
    end_reason, started = (
        "the command exited before it had logged the end of its run",
        time.monotonic(),
    )

    def is_late() -> bool:
        if recorder.is_over:
            return time.monotonic() > recorder.logged_at + command.linger_s
        if recorder.has_enough():
            return True
        # A command that has logged nothing may be one that prints its whole log at the end.
        is_initialising = recorder.logged_at > started and not recorder.started_at
        if is_initialising and time.monotonic() > started + init_s:
            raise Stuck(f"run_start was not logged within {init_s:g} s ({INIT_DEADLINE})")
        return time.monotonic() > started + (command.time_limit_s or math.inf)

    try:
        _start(command.per, pool, task, recorder, is_late)
        _record_first_exit(launch)
    except TimeLimit as error:
        if recorder.has_enough():
            end_reason = SHORT_RUN_END
        elif not recorder.is_over:
            end_reason = f"it reached the time limit of {command.time_limit_s:g} s"
        if not (recorder.started_at or recorder.is_over):
            raise Failure(f"The command had not logged run_start when {end_reason}.") from error
    except Failure as failure:
        if failure.code == COMMAND_NOT_FOUND and not recorder.started_at:
            raise BadInput(f"{failure} Check benchmark.command.run.") from failure
        if (failure.exited_at or math.inf) + LAST_BARRIER_S < (recorder.stopped_at or 0):
            raise Failure(f"{EARLY_FAILURE_MESSAGE} {failure}") from failure
        if recorder.is_over or not recorder.started_at:
            raise
        if not recorder.has_diverged:
            if (failure.code or 0) > 0:
                recorder.add(CRASHED_KEY, time.monotonic() - recorder.started_at, nodes[0].time_ms)
            raise
        # Divergence is the run's result. Trying again until it goes well would hide it.
        end_reason = "it diverged: its last loss or evaluation is not a finite number"
    finally:
        if not (recorder.succeeded or recorder.has_diverged):
            _fail_if_preempted(pool, recorder)
    if not (recorder.started_at or recorder.is_over):
        raise BadInput(
            "The command exited with 0 and logged no run_start. It must print MLLOG lines, "
            "as docs/how-to/wrap-a-command.md shows."
        )
    if not recorder.is_over:
        recorder.add(ENDED_KEY, end_reason, nodes[0].time_ms)
        recorder.is_over = True


def _start(per: str, pool: TrainingPool, task: Task, recorder: Recorder, is_late: Deadline) -> None:
    launcher = launcher_of(pool.config)
    if per == "job":
        withheld = withheld_variables(pool.config, os.environ)
        launcher.run_script(pool, task, recorder, is_late, withheld)
        return
    # Bind only a command with one rank per GPU. Any other may start and bind its own ranks.
    is_one_per_gpu = per == "rank" and task.processes == pool.surveys()[0].gpus
    task, listener = pool.prepare_ranks(task, recorder, binds=is_one_per_gpu)
    launcher.run_command(pool, task, listener, is_late, per_task=per == "task")


def _record_first_exit(launch: Launch) -> None:
    """Log the process that exited first, if it did so before run_stop arrived."""
    stopped_at, exit_times = launch.recorder.stopped_at or 0, launch.pool.nodes().exit_times
    exits = [(at, rank) for rank, at in exit_times.items() if at < stopped_at]
    if exits:
        at, rank = min(exits)
        launch.recorder.add(EXITED_KEY, at - launch.asked_at, launch.nodes[0].time_ms, process=rank)


def _fail_if_preempted(pool: TrainingPool, recorder: Recorder) -> None:
    """Fail the attempt if the job was preempted, even if the script logged an orderly stop.

    The scheduler's signal also kills the agents, so this checks whether they still answer.
    """
    # If the call below raises, `is_over` stays False, so the attempt is not saved as finished.
    was_over, recorder.is_over = recorder.is_over, False
    if was_over or sys.exception() is None:
        time.sleep(SIGNAL_LAG_S)
        pool.nodes().call("trainbench.launch.rendezvous:free_port")  # any cheap call would do
    recorder.is_over = was_over


def _single_if_equal(values: list[str]) -> list[str]:
    """Shorten a list of equal values to one, which `Task.node_env` gives to every node."""
    return values[:1] if len(set(values)) == 1 else values
