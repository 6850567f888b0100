"""What the driver asks of each node."""

import hashlib
import importlib.util
import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from trainbench.config.benchmark import BuiltIn, Wrapped
from trainbench.config.identity import file_name, pinned_files
from trainbench.config.schema import Config
from trainbench.core.files import fingerprint_of, sha256_of
from trainbench.core.importing import TARGET
from trainbench.core.models import Frozen, digest
from trainbench.core.redaction import is_secret, is_secret_name
from trainbench.data.cache import Prepared
from trainbench.data.node import clear_cache, locate
from trainbench.launch.hardware import (
    Survey,
    count_gpus,
    library_versions,
    survey_node,
)
from trainbench.launch.protocol import SCRATCH
from trainbench.launch.rendezvous import free_port
from trainbench.series.plan import code_digest


class Readying(Frozen):
    data: Prepared | None
    evict: bool


class Readied(Frozen):
    evicted: bool
    time_ms: int
    port: int
    data_folder: str | None


def survey(config: Config) -> Survey:
    benchmark, uses_gpus = config.benchmark, config.device == "cuda"
    if isinstance(benchmark, Wrapped):
        # A command sees whatever GPUs its nodes have.
        found = survey_node(_of_command(benchmark), uses_gpus=uses_gpus or count_gpus() > 0)
    else:
        found = survey_node(_of_workload(benchmark), uses_gpus=uses_gpus)
    details = found.details | _inherited_variables(config)
    return found.replace(files=_user_files(benchmark), details=details)


def _of_workload(benchmark: BuiltIn) -> dict[str, str]:
    software = {"code": code_digest()} | library_versions()
    with suppress(ImportError, ValueError):
        module = importlib.util.find_spec(benchmark.workload[TARGET].rpartition(".")[0])
        if module and module.origin:
            software["workload"] = sha256_of(Path(module.origin))[:16]
    return software


def _of_command(benchmark: Wrapped) -> dict[str, str]:
    """A script on the PATH, such as torchrun, counts as the node's software."""
    software = {}
    words = re.findall(r"[\w.-]+", " ".join(benchmark.command.run))
    for word in words if benchmark.user_files else ():  # attempts of format 1 recorded none
        if program := shutil.which(word):
            with suppress(OSError), Path(program).open("rb") as file:
                if file.readline(256).startswith(b"#!"):  # that line differs between installations
                    software[word] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return software


def _inherited_variables(config: Config) -> dict[str, str]:
    """Hashes of what the user's code reads from the shell, whose values are never stored."""
    benchmark = config.benchmark
    stated = config.launcher.env | (benchmark.command.env if isinstance(benchmark, Wrapped) else {})
    names = [*stated, *(benchmark.user_files.variables if benchmark.user_files else ())]
    values = {name: os.environ.get(name) for name in names if stated.get(name) is None}
    job = os.environ.get("SLURM_JOB_ID", "")  # data may be staged to a folder named after the job
    return {
        f"${name}": digest(value.replace(job, "") if "/" in value else value)[:8]
        for name, value in values.items()
        if value is not None and not (is_secret_name(name) or is_secret(name, value))
    }


def _user_files(benchmark: BuiltIn | Wrapped) -> dict[str, str]:
    """Their fingerprints, as this node will find them."""
    paths = {file_name(path, benchmark): path for path in pinned_files(benchmark)}
    if isinstance(benchmark, Wrapped):
        command = benchmark.command
        # The scripts that it names outright may lie only on the nodes, where no plan has seen them.
        words = (word for word in command.run if word.endswith((".py", ".sh", ".sub")))
        named = {word: command.workdir / word for word in words}
        paths |= {word: path for word, path in named.items() if path not in paths.values()}
        if not command.workdir.is_dir():  # it starts among the frozen Python files instead
            paths = {name: Path(os.environ[SCRATCH], name) for name in paths}
    return {name: fingerprint_of(path) for name, path in paths.items() if os.path.isfile(path)}  # noqa: PTH113


def ready(request: Readying) -> Readied:
    data = request.data
    return Readied(
        time_ms=time.time_ns() // 1_000_000,
        evicted=bool(data and request.evict and clear_cache(data)),
        port=free_port(),
        data_folder=data and str(locate(data)),
    )
