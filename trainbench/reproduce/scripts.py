"""Finds the config script and the run script behind a published result.

A submission does not say which of its configs made which result, and often holds dozens. A config
is taken only if it gives the size and the hyperparameters that the result's logs show.
"""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from trainbench.audit.tree import read_small
from trainbench.core.errors import BadInput
from trainbench.reproduce.config_script import exported_by, name_of
from trainbench.reproduce.logs import hyperparameters_in
from trainbench.reproduce.results import PublishedResult

SLURM_SCRIPT, DOCKER_SCRIPT = "run.sub", "run_with_docker.sh"
# The starters depend on these parts of a run script: its seed, its one run, and its image and data.
EXPECTED_TEXT = {
    SLURM_SCRIPT: ("SEED_BASE", "NEXP", "CLEAR_CACHES", "${CONT}", "DATADIR", "run_and_time.sh"),
    DOCKER_SCRIPT: ("SEED=$RANDOM", "NEXP", "CLEAR_CACHES", "${CONT}", "DATADIR", "docker exec"),
}
# The files that a run script reads on the host, whatever its settings.
HELPER = re.compile(r"(?m)^(?:source \$\{RUNSUB_DIR\}/|bash )([\w./-]+\.sh)\s*$")
SKIPPED_HELPER = re.compile(r"(?m)^# *bash ([\w./-]+\.sh)\s*$")
NODES, GPUS = ("DGXNNODES", "NNODES"), ("DGXNGPU", "GPUS_PER_NODE")
DEFAULT_GPUS = 8.0  # run.sub's
MODEL_PARALLEL = (
    ("TENSOR_MODEL_PARALLEL", "TP"),
    ("PIPELINE_MODEL_PARALLEL", "PP"),
    ("CONTEXT_PARALLEL", "CP"),
)
# The variables behind each MLLOG key, as NVIDIA's and AMD's implementations name them.
VARIABLES_OF_KEY = {
    "opt_base_learning_rate": ("LR", "MAX_LR"),
    "opt_learning_rate_warmup_steps": ("WARMUP_STEPS",),
    "opt_learning_rate_training_steps": ("MAX_STEPS",),
    "max_steps": ("MAX_STEPS",),
}
ANY_GPU = re.compile(r"(?:(?<![A-Z])|(?<=DGX))(GB|GH|[ABH]|MI)(\d{3}X?)(?![A-Z\d])")


@dataclass(frozen=True)
class Scripts:
    config: Path
    run: Path
    folder: Path  # where the run script finds its other files
    env: dict[str, str]
    doubts: list[str]  # why these may not be the scripts that were run

    @property
    def needs_slurm(self) -> bool:
        return self.run.name == SLURM_SCRIPT

    @property
    def binds_cpus(self) -> bool:
        return "--cpu-bind=" in _text_of(self.run)

    @property
    def trains_in_fp4(self) -> bool:
        return self.env.get("FP4", "").lower() in ("true", "1")

    @property
    def skipped_helpers(self) -> list[str]:
        """The scripts whose call is commented out in the run script."""
        return SKIPPED_HELPER.findall(_text_of(self.run))

    @property
    def helpers_with_sudo(self) -> list[Path]:
        helpers = (self.folder / name for name in HELPER.findall(_text_of(self.run)))
        return [path for path in helpers if re.search(r"(?m)^[^#\n]*\bsudo ", _text_of(path))]


def scripts_of(result: PublishedResult, chosen: Path | None = None) -> Scripts:
    """Raises BadInput with the reason, as a clause, if the result cannot be reproduced."""
    root = result.submitter / "benchmarks" / result.folder.name
    configs = [chosen] if chosen else _configs_under(root)
    if not configs:
        raise BadInput(f"there is no config_*.sh under {root.relative_to(root.parents[2])}")
    config = _best_config(result, configs)
    folders = [folder for folder in config.parents if folder.is_relative_to(root)]
    runs = (folder / name for folder in folders for name in EXPECTED_TEXT)
    if not (run := next((run for run in runs if run.is_file()), None)):
        raise BadInput(f"{config.name} has neither {' nor '.join(EXPECTED_TEXT)} beside it")
    text = _text_of(run)
    if lacking := [part for part in EXPECTED_TEXT[run.name] if part not in text]:
        raise BadInput(f"its {run.name} is of an unknown kind: it has no {lacking[0]}")
    if run.name == DOCKER_SCRIPT and (result.hardware.nodes > 1 or run.parent != config.parent):
        raise BadInput(f"its {run.name} can start only one node, with a config in its own folder")
    folder = _folder_of(run, root)
    doubts = [*_doubts(result, config)]
    if not folder.is_relative_to(root):
        doubts.append(
            f"The submission lacks files that its {run.name} reads. They are taken from {folder}, "
            f"which has the same {run.name}."
        )
    return Scripts(config, run, folder, _env_of(config, result), doubts)


def _folder_of(run: Path, root: Path) -> Path:
    """The folder with the files that the run script reads."""
    text, folders = _text_of(run), [run.parent]
    if run.name == SLURM_SCRIPT:
        # A system's own run.sub may lie in a subfolder. Others publish NVIDIA's without its files.
        folders += [folder for folder in run.parents if folder.is_relative_to(root)]
        copies = sorted(root.parents[2].glob(f"*/benchmarks/{root.name}/*/*/{run.name}"))
        folders += [copy.parent for copy in copies if _text_of(copy) == text]
    helpers = HELPER.findall(text)
    for folder in folders:
        if all((folder / name).is_file() for name in helpers):
            return folder
    missing = next(name for name in helpers if not (run.parent / name).is_file())
    raise BadInput(
        f"its {run.name} needs {missing}, which is not beside it; if your checkout is partial, "
        f"fetch all of {run.parent.relative_to(root.parents[2])}"
    )


def settings_of(env: Mapping[str, str]) -> dict[str, float]:
    """The size and the hyperparameters that a config's variables give, by their MLLOG keys."""

    def number(*names: str) -> float | None:
        with suppress(ValueError, StopIteration):
            return float(next(env[name] for name in names if name in env))
        return None

    nodes, gpus = number(*NODES), number(*GPUS) or DEFAULT_GPUS
    replicas = (nodes or 0) * gpus / math.prod(number(*n) or 1 for n in MODEL_PARALLEL)
    settings = {
        "nodes": nodes,
        "gpus_per_node": gpus,
        "global_batch_size": number("GBS") or (number("MINIBS") or 0) * replicas or None,
    } | {key: number(*names) for key, names in VARIABLES_OF_KEY.items()}
    return {key: value for key, value in settings.items() if value is not None}


def _configs_under(root: Path) -> list[Path]:
    configs = sorted(root.rglob("config_*.sh"))
    return [config for config in configs if not re.search("common|mounts", config.name)]


def _best_config(result: PublishedResult, configs: list[Path]) -> Path:
    """Of the configs that fit the logs, the one whose name is the best evidence."""
    problems = {config: _misfit(result, config) for config in configs}
    fitting = [config for config in configs if not problems[config]]
    if not fitting:
        likeliest = max(configs, key=lambda config: _evidence(result, config))
        if len(configs) > 1 and not any(_evidence(result, likeliest)):
            raise BadInput(f"none of its {len(configs)} config scripts fits its logs")
        raise BadInput(f"no config script fits its logs: {problems[likeliest]}")
    strongest = max(_evidence(result, config) for config in fitting)
    best = [config for config in fitting if _evidence(result, config) == strongest]
    if len(configs) > 1 and not any(strongest):
        best = [config for config in best if not ANY_GPU.search(config.name)]
        if not best:
            raise BadInput(f"{fitting[0].name} fits its logs, but is meant for other GPUs")
    first = _env_of(best[0], result) | {"DGXSYSTEM": ""}
    for other in best[1:]:
        if _env_of(other, result) | {"DGXSYSTEM": ""} != first:
            names = (
                str(config.relative_to(result.submitter.parent)) for config in (best[0], other)
            )
            raise BadInput(f"both {' and '.join(names)} fit its logs; choose with --config-script")
    return best[0]


def _evidence(result: PublishedResult, config: Path) -> tuple[bool, bool, bool]:
    """Whether the config is named after the system, by the logs, and after the GPU."""
    names = [*config.relative_to(result.submitter).parts[:-1], name_of(config)]
    return (
        any(name == result.system or name.startswith(f"{result.system}_") for name in names),
        result.launch is not None and name_of(config) == result.launch[1],
        result.hardware.gpu in map("".join, ANY_GPU.findall(config.name)),
    )


def _misfit(result: PublishedResult, config: Path) -> str | None:
    logged = hyperparameters_in(result.logs[0]) | result.hardware._asdict()
    try:
        settings = settings_of(_env_of(config, result))
    except BadInput as problem:
        return str(problem)
    if unset := {"nodes", "global_batch_size"} - settings.keys():
        return f"{config.name} does not set {min(unset)}"
    for key, value in settings.items():
        shown = logged.get(key)
        # A log may hold a learning rate in single precision.
        if isinstance(shown, int | float) and not math.isclose(shown, value, rel_tol=1e-6):
            return f"{config.name} gives {key} {value:g}, and the result has {shown:g}"
    return None


def _doubts(result: PublishedResult, config: Path) -> Iterator[str]:
    if result.launch and (logged := result.launch[1]) != name_of(config):
        yield f"The logs name config_{logged}.sh. {config.name} fits them, but may differ from it."
    elif not any(_evidence(result, config)[:2]):
        yield f"The logs name no config script. {config.name} fits them and their GPU best."


def _env_of(config: Path, result: PublishedResult) -> dict[str, str]:
    return _cached_env(config, result.submitter)


_cached_env = cache(exported_by)  # a submitter's results share their configs


def _text_of(script: Path) -> str:
    try:
        return read_small(script).decode(errors="replace")
    except (OSError, ValueError) as error:
        raise BadInput(f"{script.name} cannot be read: {error}") from error
