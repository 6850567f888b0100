"""The interface between jobs and schedulers, and the local launcher that the others extend."""

import os
import pkgutil
import socket
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from trainbench.config.launcher import Resources
from trainbench.core.errors import BadInput
from trainbench.core.importing import plugins
from trainbench.core.models import Stored
from trainbench.data.cache import Prepared
from trainbench.launch.link import AGENT, Link
from trainbench.launch.nodes import Deadline, Listener
from trainbench.launch.protocol import Task

if TYPE_CHECKING:
    from trainbench.launch.pool import NodePool

TRAINBENCH = [sys.executable, "-P", "-m", "trainbench"]
DRIVER_LOG = "driver.log"
BACKGROUND = "process"  # the kind of a submission that is a background process of this machine
IN_WORKDIR = 'cd "$1" && shift && exec "$@" </dev/null 2>&1'  # Bash; $1 is the folder
# Another package registers its launcher class in this entry point group.
PLUGIN_GROUP = "trainbench.launchers"
LAUNCHERS = {
    "local": "trainbench.launch.launcher:LocalLauncher",
    "slurm": "trainbench.launch.slurm:SlurmLauncher",
    "ray": "trainbench.launch.ray:RayLauncher",
}


@dataclass(frozen=True)
class Driver:
    """What a launcher needs in order to start the driver, the process that does a job's work."""

    name: str  # what the scheduler's queue should call it
    folder: Path
    flags: Sequence[str] = ()
    independent_units: Sequence[int] = ()  # these may each get a driver of their own
    datasets: Sequence[Prepared] = ()

    @property
    def command(self) -> list[str]:
        return [*TRAINBENCH, "drive", str(self.folder), *self.flags]

    @property
    def log(self) -> Path:
        return self.folder / DRIVER_LOG


class Submission(Stored):
    """A driver that was submitted, as the folder's `job.json` records it."""

    newest_format: ClassVar[int] = 2
    format: int = 2
    kind: str  # the launcher's, or BACKGROUND
    id: str
    where: str  # the process's host, the Slurm script's path, or the Ray dashboard's address
    cluster: str | None = None  # the cluster's name, in a multi-cluster Slurm
    folder: Path | None = None  # the job folder that it was submitted for

    def __str__(self) -> str:
        return f"process {self.id}" if self.kind == BACKGROUND else f"{self.kind} job {self.id}"


class QueueState(NamedTuple):
    """What the scheduler says about a submission."""

    active: bool
    text: str
    waiting: bool = False  # it is queued, and has not started
    unknown: bool = False  # the scheduler does not answer, so the job is assumed to be active
    unschedulable: bool = False  # it is over a limit and can never start, so it is cancelled
    blocked: bool = False  # too many nodes are down; it stays queued until they are repaired
    succeeded: bool = False  # it has ended with exit code 0


class Launcher:
    """Everything about one scheduler. The defaults use this machine and a background process.

    A new launcher overrides `connect`, and if it has a queue also `must_submit`, `submit`,
    `state` and `cancel`.
    """

    is_local: ClassVar[bool] = False

    def __init__(self, resources: Resources) -> None:
        self.resources = resources.resources

    # Nodes

    def count_gpus(self, *, ask: bool) -> int:
        """The GPUs per node, as far as known before queueing. If `ask`, query the scheduler."""
        from trainbench.launch.hardware import count_gpus  # NVML is slow to import

        with suppress(PackageNotFoundError):
            if version("torch").endswith("+cpu"):
                return 0
        return count_gpus()

    def gpu_type(self) -> tuple[str | None, int]:
        """The name of the nodes' GPUs and their number per node, as far as known without a job."""
        return None, 0

    def warnings(self) -> list[str]:
        """What the user should know about the nodes before a job starts on them."""
        return []

    def connect(self, env: Mapping[str, str]) -> Link:
        """Start one agent on each node, with these variables added to its environment."""
        return Link([sys.executable, *AGENT, "0"], {**os.environ, **env}, name="the agent")

    @property
    def shares_software(self) -> bool:
        """Whether the nodes are expected to have the same Python packages as this machine."""
        return True

    def outside_container(self) -> Self:
        """This launcher with its agents on the bare nodes, for a container without trainbench."""
        return self

    def run_command(
        self, pool: "NodePool", task: Task, listener: Listener, is_late: Deadline, *, per_task: bool
    ) -> None:
        """Run a user's command on the nodes, in the launcher's container if it has one."""
        pool.nodes().run(task, listener, is_late)

    def run_script(
        self,
        pool: "NodePool",
        task: Task,
        listener: Listener,
        is_late: Deadline,
        withheld: Collection[str],
    ) -> None:
        """Run a user's command once, as a batch script that starts its own ranks on all nodes.

        It inherits our variables, except those that are `withheld`.
        """
        from trainbench.launch.step import run_step  # psutil is slow to import

        if (here := socket.gethostname()) not in pool.nodes().hosts():
            raise BadInput(
                f"A command with per=job runs where the driver does, and {here} is not one of the "
                "job's nodes. Run trainbench outside the allocation, so that it submits a job."
            )
        ours = self.script_environment()
        inherited = {name: ours[name] for name in ours if name not in withheld}
        command = ["bash", "-c", IN_WORKDIR, "trainbench", str(task.workdir), *task.command]
        env = task.env | {name: values[0] for name, values in task.node_env.items()}

        def start(variables: Mapping[str, str]) -> Link:
            return Link(command, {**inherited, **variables}, name="The command")

        run_step(pool, start, pool.environment() | env, listener, is_late, is_script=True)

    def script_environment(self) -> dict[str, str]:
        """The variables that `run_script` lets its command inherit."""
        return dict(os.environ)

    # The queue

    @property
    def must_submit(self) -> bool:
        """Whether this process cannot reach the nodes itself, so that a driver is submitted."""
        return False

    @property
    def isolates_jobs(self) -> bool:
        """Whether jobs that are submitted together are kept from sharing a node."""
        return False

    @property
    def splits_jobs(self) -> bool:
        """Whether the user has asked for a driver per unit of work."""
        return False

    def for_short_job(self) -> Resources:
        """These resources for a job of a few minutes, which the scheduler may start sooner."""
        return self.resources

    def with_job_defaults(self, minutes: int, segment: int | None) -> Resources:
        """These resources with a time limit, and with `segment` nodes to each NVLink domain.

        Whatever the user has asked for is kept.
        """
        return self.resources

    def surviving_failures(self, hosts: Sequence[str]) -> Resources:
        """These resources for a job that goes on when a node fails, on just `hosts` if given."""
        return self.resources.replace(nodes=len(hosts) or self.resources.nodes)

    def allocated_hosts(self) -> list[str]:
        """The nodes that `connect` is going to use, if the scheduler has already chosen them."""
        return []

    def failed_hosts(self, hosts: Sequence[str], message: str = "") -> list[str]:
        """Those of the hosts that are down, by the scheduler's state or by its error `message`."""
        return []

    def script(self, name: str, shell_command: str) -> str | None:
        """A batch script that the user could submit by hand, if the scheduler takes scripts."""
        return None

    def check(self, driver: Driver) -> None:
        """Raise an error now if the scheduler would refuse this driver."""

    def unconfirmed_submission(self, driver: Driver) -> Submission | None:
        """A record by which `state` and `cancel` find the driver if `submit` gets no answer."""
        return None

    def submit(self, driver: Driver) -> Submission:
        with driver.log.open("ab") as log:
            process = subprocess.Popen(
                driver.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return Submission(kind=BACKGROUND, id=str(process.pid), where=socket.gethostname())

    def state(self, submission: Submission) -> QueueState:
        alive = False
        with suppress(OSError):  # check the command line, since the process id may have been reused
            words = Path("/proc", submission.id, "cmdline").read_bytes().split(b"\0")
            alive = submission.where == socket.gethostname() and b"drive" in words
        ending = "is running" if alive else "has ended"
        return QueueState(active=alive, text=f"{submission} on {submission.where} {ending}")

    def sync(self, submission: Submission, folder: Path) -> QueueState:
        """Bring the job folder up to date with what the driver has written, and give its state."""
        return self.state(submission)

    def cancel(self, submission: Submission) -> None:
        """Tell the scheduler to end the job. A background driver polls for a cancel file."""

    # Inside a submitted driver

    @property
    def drives_a_copy(self) -> bool:
        """Whether this process works in a copy of the job folder, which `sync` reads back."""
        return False

    def hosting(self, driver: Driver) -> AbstractContextManager[None]:
        """The context in which a submitted driver does its work."""
        return nullcontext()

    def requeue(self, may_restart: Callable[[int], bool]) -> None:
        """Queue this driver again at its time limit, if `may_restart(restarts so far)` allows."""


class LocalLauncher(Launcher):
    is_local = True

    def count_gpus(self, *, ask: bool) -> int:
        if (nodes := self.resources.nodes) > 1:
            raise BadInput(
                f"launcher=local has one node, and nodes is {nodes}. Use procs_per_node for "
                "more ranks, or launcher=slurm or launcher=ray for more nodes."
            )
        return super().count_gpus(ask=ask)

    def gpu_type(self) -> tuple[str | None, int]:
        from trainbench.launch.hardware import visible_gpus  # NVML is slow to import

        gpus = visible_gpus()
        return gpus[0].name if gpus else None, len(gpus)


def launcher_of(resources: Resources, submission: Submission | None = None) -> Launcher:
    """The launcher of these resources or, if given, the one that owns the submission."""
    kind = resources.launcher.kind
    if submission and submission.kind == BACKGROUND:
        kind = "local"
    if not (target := LAUNCHERS.get(kind) or plugins(PLUGIN_GROUP).get(kind)):
        known = ", ".join([*LAUNCHERS, *plugins(PLUGIN_GROUP)])
        raise BadInput(f"The launcher's kind is {kind}, and the installed kinds are {known}.")
    launcher: Launcher = pkgutil.resolve_name(target)(resources)
    return launcher
