"""The functions that the driver calls on each node before a run."""

import os
import re
import time
from collections.abc import Iterable
from itertools import filterfalse

from trainbench.config.named_files import searchable_text
from trainbench.config.schema import Config
from trainbench.config.script_text import ANY_VARIABLE, variables_among
from trainbench.config.variables import PER_JOB
from trainbench.core.files import fingerprint_of
from trainbench.core.models import Frozen, digest
from trainbench.core.redaction import is_secret, is_secret_name
from trainbench.data.cache import Prepared
from trainbench.data.node import clear_cache, locate
from trainbench.launch.nccl import sets_up_own_log
from trainbench.launch.rendezvous import free_port
from trainbench.launch.survey import survey_node
from trainbench.launch.topology import Survey
from trainbench.series.adapter import adapter_of
from trainbench.series.published_settings import withheld_variables

DISTINCTIVE_DIGITS = 5  # a shorter job id may occur in a path by chance, as 2 does in /data/v2


class PrepareRequest(Frozen):
    data: Prepared | None
    evict: bool  # whether to drop the data from the page cache


class PreparedNode(Frozen):
    evicted: bool
    time_ms: int
    port: int
    data_folder: str | None


def survey(config: Config) -> Survey:
    adapter = adapter_of(config)
    found = survey_node(adapter.software(), config.local_ranks, uses_gpus=adapter.uses_gpus())
    paths = adapter.user_files().items()
    # Unlike Path.is_file, os.path.isfile does not raise if access to a folder is denied.
    files = {name: fingerprint_of(path) for name, path in paths if os.path.isfile(path)}  # noqa: PTH113
    configured, user_files = config.launcher.env | config.benchmark.env, config.benchmark.user_files
    patterns = set(user_files.variables if user_files else ()) - {ANY_VARIABLE}
    prefixes = tuple(pattern[:-1] for pattern in patterns if pattern.endswith("*"))
    prefixed = (name for name in os.environ if name.startswith(prefixes))
    names = {*configured, *patterns, *filterfalse(PER_JOB.fullmatch, prefixed)}
    sets_up_nccl_log = sets_up_own_log(adapter.command_line())
    for text in (searchable_text(path) for _, path in paths):
        names |= variables_among(os.environ, text)
        sets_up_nccl_log |= sets_up_own_log(text)
    withheld = withheld_variables(config, os.environ)  # the agent has these, and the command not
    inherited = hashed_variables(name for name in names - withheld if configured.get(name) is None)
    details, settings = (
        {key: text for key, text in facts.items() if not (key.isupper() and key in withheld)}
        for facts in (found.details, found.system.settings)
    )
    return found.replace(
        system=found.system.replace(settings=settings),
        files=files,
        details=details | inherited,
        command_sets_up_nccl_log=sets_up_nccl_log,
    )


def hashed_variables(names: Iterable[str]) -> dict[str, str]:
    """Hashes of the variables that are set, as `$NAME`. Their values are never stored."""
    values = {name: os.environ.get(name) for name in sorted(names)}
    return {
        f"${name}": digest(_without_job_id(value))[:8]
        for name, value in values.items()
        if value is not None and not (is_secret_name(name) or is_secret(name, value))
    }


def _without_job_id(value: str) -> str:
    """Data may be staged to a folder that is named after the Slurm job, as /scratch/job_57 is."""
    job = os.environ.get("SLURM_JOB_ID")
    if not job or "/" not in value:
        return value
    if len(job) >= DISTINCTIVE_DIGITS:
        return value.replace(job, "")
    return re.sub(rf"(/|job[_.-]?){re.escape(job)}(?=/|$)", r"\1", value)


def prepare_run(request: PrepareRequest) -> PreparedNode:
    """Clear the page cache, and report the time, a free port and the data's folder."""
    data = request.data
    return PreparedNode(
        time_ms=time.time_ns() // 1_000_000,
        evicted=bool(data and request.evict and clear_cache(data)),
        port=free_port(),
        data_folder=str(locate(data)) if data else None,
    )
