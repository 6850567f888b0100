"""Keeps a reproduction to the settings of its published result, and says where it departs.

The training inside a submitter's image reads hundreds of variables that no script names. So the
lists below name the harmless variables, and every other one is taken to change the work.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from trainbench.config.benchmark import Wrapped
from trainbench.config.published import Published
from trainbench.config.schema import Config
from trainbench.config.variables import OF_THE_SYSTEM
from trainbench.core.findings import Finding, warning
from trainbench.core.redaction import is_secret_name
from trainbench.rules.mllog import Log

# The starters pass the variables that this one names into the container.
FORWARDED_VARIABLE = "TRAINBENCH_CONTAINER_ENV"
# These hold the host's paths, which must not replace the image's.
OF_THE_HOST = r"PATH|LD_LIBRARY_PATH|HOME|TMPDIR"
# The login, Slurm, the container runtime, and the names of the site's GPUs and network devices.
OF_THE_SITE = (
    rf"{OF_THE_HOST}|USER|LOGNAME|SHELL|TERM|TZ|LANG|KRB5CCNAME|SSL_CERT_(FILE|DIR)|(?i:\w+_proxy)"
    r"|(LC|XDG|TRAINBENCH|SLURMD?|_SLURM|SRUN|SPANK|PMIX?|OMPI|ENROOT|PYXIS|DOCKER|FI|OFI_NCCL)_\w+"
    r"|\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|NVIDIA_(DRIVER_CAPABILITIES|IMEX_CHANNELS)"
    r"|(NCCL|GLOO)_SOCKET_IFNAME|NCCL_(IB_(HCA|GID_INDEX|SL|TC)|TOPO_FILE)|UCX_NET_DEVICES"
)
# A site may need these, but the submitters' configs set them too, so they are not inherited.
OF_THE_NETWORK = r"(NCCL|RCCL|UCX|UCC|SHARP_COLL)_\w+"
# `reproduce` sets these itself, for the run script alone.
SET_BY_REPRODUCE = r"CONT|DATADIR|MODEL|CLEAR_CACHES|CHECK_COMPLIANCE|HANG_MONITOR_TIMEOUT"
JOB_SIZE = ("DGXNNODES", "DGXNGPU")
# The submitters' own variables for the job, its checks and its labels, and for speed alone.
LEAVES_THE_WORK = (
    r"WALLTIME(_RUNANDTIME|_MINUTES)?|SEGMENT|MASTER_PORT|USE_IPOIB|CONT_NAME|SLOW_DATADIR"
    r"|EXTRA_MOUNTS|VERIFY_MOUNTS|MLPERF_(SUBMISSION_\w+|(SYSTEM|CLUSTER)_NAME)|SBATCH_\w+"
    r"|VBOOST_VALUE|POWER_CAP|BINDCMD|NUM_WORKERS|BUCKET_SIZE|\w+_CUDA_GRAPH|(\w+_)?OVERLAP(_\w+)?"
)
NUMBER_FORMAT = r"FP[48]"  # Transformer Engine's variables also choose how numbers are rounded
MAX_NAMED = 8


class Change(NamedTuple):
    what: str
    here: str
    published: str
    changes_work: bool

    def __str__(self) -> str:
        return f"{self.what} ({self.here}; published: {self.published})"


def published_of(config: Config) -> Published | None:
    return config.benchmark.published if isinstance(config.benchmark, Wrapped) else None


def segment_of(env: Mapping[str, str | None], nodes: int) -> int | None:
    """How many nodes the config wants in each NVLink domain, if that divides the job."""
    text = env.get("SEGMENT") or ""
    size = int(text) if text.isdecimal() else 0
    return size if size > 1 and nodes % size == 0 else None


def withheld_variables(config: Config, in_shell: Iterable[str]) -> set[str]:
    """Those of the shell's variables that a submission's scripts must not inherit."""
    benchmark = config.benchmark
    if not (
        isinstance(benchmark, Wrapped) and benchmark.published and benchmark.command.per == "job"
    ):
        return set()
    stated = _stated(config)
    return {name for name in in_shell if not (name in stated or re.fullmatch(OF_THE_SITE, name))}


def forwarded_variables(config: Config) -> list[str]:
    """The user's own variables, which the scripts would not all pass into the container."""
    names = (change.what for change in changed_settings(config))
    return [name for name in names if not re.fullmatch(OF_THE_HOST, name)]


def unused_variable_findings(config: Config, in_shell: Iterable[str]) -> Iterator[Finding]:
    """Name the variables that the user may believe to be in effect, though they are not."""
    withheld = sorted(withheld_variables(config, in_shell))
    if names := [name for name in withheld if re.fullmatch(OF_THE_NETWORK, name)]:
        yield warning(
            "unused_variable",
            f"The scripts did not get {_listed(names)} from your shell. If your site needs one, "
            f"pass it on, as in +launcher.env.{names[0]}=null.",
        )
    stated, of_launcher = _stated(config), config.launcher.env
    names = [name for name in of_launcher if of_launcher[name] != stated[name]]
    if names and published_of(config):
        yield warning(
            "unused_variable",
            f"launcher.env has no effect on {_listed(names)}, which the benchmark sets too. To "
            f"change one, use benchmark.command.env.{names[0]}=.",
        )


def changed_settings(config: Config, logs: Iterable[Log] = ()) -> list[Change]:
    """The logged hyperparameters and the variables that differ from the published ones."""
    if not (published := published_of(config)):
        return []
    logged = (change for log in logs for change in _changed_in_log(published, log))
    return [*dict.fromkeys(logged), *_changed_variables(published, _stated(config))]


def other_work_message(changes: list[Change]) -> str | None:
    work = [change for change in changes if change.changes_work]
    return f"This is not the published runs' work. It differs in {_listed(work)}." if work else None


def tuning_findings(changes: list[Change]) -> Iterator[Finding]:
    if tuning := [change for change in changes if not change.changes_work]:
        yield warning("other_settings", f"Unlike in the published runs: {_listed(tuning)}.")


def _stated(config: Config) -> dict[str, str | None]:
    return config.launcher.env | config.benchmark.env


def _changed_in_log(published: Published, log: Log) -> Iterator[Change]:
    logged = {event.key: event.value for event in log.events if event.key in published.logged}
    for key, ours in logged.items():
        theirs = published.logged[key]
        if isinstance(ours, int | float) and isinstance(theirs, int | float):
            is_same = math.isclose(ours, theirs, rel_tol=1e-6)  # either may be in single precision
        else:
            is_same = ours == theirs
        if not is_same:
            # Accumulation only divides the global batch, which is compared too.
            yield Change(key, str(ours), str(theirs), key != "gradient_accumulation_steps")


def _changed_variables(published: Published, stated: dict[str, str | None]) -> Iterator[Change]:
    ours = {name: "from your shell" if text is None else text for name, text in stated.items()}
    # Not every config states the job's size under the names that `reproduce` gives it.
    for name in sorted(published.env.keys() | (ours.keys() - set(JOB_SIZE))):
        here, theirs = ours.get(name, "not set"), published.env.get(name, "not set")
        if here != theirs and not re.fullmatch(SET_BY_REPRODUCE, name):
            yield Change(name, here or "empty", theirs or "empty", _changes_work(name))


def _changes_work(name: str) -> bool:
    if re.search(NUMBER_FORMAT, name):
        return True
    is_harmless = any(
        re.fullmatch(kind, name) for kind in (OF_THE_SITE, OF_THE_SYSTEM, LEAVES_THE_WORK)
    )
    return not (is_harmless or is_secret_name(name))


def _listed(items: list[str] | list[Change]) -> str:
    more = f" and {len(items) - MAX_NAMED} more" if len(items) > MAX_NAMED else ""
    return ", ".join(map(str, items[:MAX_NAMED])) + more
