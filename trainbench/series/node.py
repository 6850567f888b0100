"""What the driver asks of each node."""

import os
import time
from collections.abc import Iterable

from trainbench.config.named_files import searchable_text
from trainbench.config.schema import Config
from trainbench.config.script_text import variables_among
from trainbench.core.files import fingerprint_of
from trainbench.core.models import Frozen, digest
from trainbench.core.redaction import is_secret, is_secret_name
from trainbench.data.cache import Prepared
from trainbench.data.node import clear_cache, locate
from trainbench.launch.hardware import survey_node
from trainbench.launch.rendezvous import free_port
from trainbench.launch.system import Survey
from trainbench.series.strategy import strategy_of


class Readying(Frozen):
    data: Prepared | None
    evict: bool


class Readied(Frozen):
    evicted: bool
    time_ms: int
    port: int
    data_folder: str | None


def survey(config: Config) -> Survey:
    strategy = strategy_of(config)
    found = survey_node(strategy.software(), uses_gpus=strategy.uses_gpus())
    paths = strategy.user_files().items()
    # pathlib would raise where a folder may not be entered.
    files = {name: fingerprint_of(path) for name, path in paths if os.path.isfile(path)}  # noqa: PTH113
    stated, own = config.launcher.env | config.benchmark.env, config.benchmark.user_files
    names = {*stated, *(own.variables if own else ())}
    for _, path in paths:
        names |= variables_among(os.environ, searchable_text(path))
    inherited = hashed_variables(name for name in names if stated.get(name) is None)
    return found.replace(files=files, details=found.details | inherited)


def hashed_variables(names: Iterable[str]) -> dict[str, str]:
    """Hashes of the variables that are set, as `$NAME`. Their values are never stored."""
    values = {name: os.environ.get(name) for name in sorted(names)}
    job = os.environ.get("SLURM_JOB_ID", "")  # data may be staged to a folder named after the job
    return {
        f"${name}": digest(value.replace(job, "") if "/" in value else value)[:8]
        for name, value in values.items()
        if value is not None and not (is_secret_name(name) or is_secret(name, value))
    }


def ready(request: Readying) -> Readied:
    data = request.data
    return Readied(
        time_ms=time.time_ns() // 1_000_000,
        evicted=bool(data and request.evict and clear_cache(data)),
        port=free_port(),
        data_folder=data and str(locate(data)),
    )
