"""The identity of a result: what was measured, and how it was trained.

RCP tables, the closed division, `resume`, `compare` and `export` all ask this one object. Its other
half is known only once a run starts, and so is each attempt's `System`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trainbench.config.benchmark import BuiltIn, Wrapped
from trainbench.config.data import portable
from trainbench.config.schema import Config
from trainbench.core.models import digest, leaves
from trainbench.rules.official import subject_of

Facts = dict[str, Any]  # by dotted key

# The keys of a benchmark that say what is measured. Any other key is part of the recipe, ...
TASK = ("workload", "data", "target", "eval_every", "eval_epochs", "revision", "ruleset")
# ... except these, which cannot change the work: labels, places, checks and the number of runs.
INCIDENTAL = (
    *("name", "runs", "save", "parameters", "samples", "user_files", "target.metric"),
    *("deepspeed.file", "command.env_file", "command.workdir", "command.linger_s"),
    *("command.outputs", "hyperparameters"),
)
# The launcher's keys that reach the ranks. The others say how the job is scheduled and watched.
OF_THE_RANKS = {
    *("env", "bind", "before_run", "after_run", "clear_cache", "interface"),
    *("setup", "container", "python", "srun"),
}
# What to leave out of a config's dump that people read: the list may name thousands of files.
FOUND_FILES: Any = {"benchmark": {"user_files": True, "data": {"user_files"}}}


class Difference(NamedTuple):
    key: str
    ours: Any
    theirs: Any

    def __str__(self) -> str:
        ours, theirs = ("not set" if value is None else value for value in self[1:])
        return f"{self.key} is {ours} against {theirs}"


@dataclass(frozen=True)
class Identity:
    task: Facts  # the model, the data, the target, the evaluation and the user's revision
    recipe: Facts  # the batch size, the optimiser, DeepSpeed's settings or the command, the ranks
    files: dict[str, str]  # the fingerprints behind the revision, by the file's name
    subject: str  # names the task in RCP tables
    format_1_subject: str  # names it in the tables that 0.2.0 stored

    def has_subject(self, subject: str) -> bool:
        return subject in (self.subject, self.format_1_subject)


def identity_of(config: Config) -> Identity:
    benchmark = config.benchmark
    tree = benchmark.model_dump(mode="json") | {"data": None}
    if isinstance(benchmark, BuiltIn):
        tree["workload"] = portable(benchmark.workload, benchmark.user_files)
    if benchmark.data:
        tree["data"] = benchmark.data.content
    facts = {key: value for key, value in leaves(tree) if not is_under(key, INCIDENTAL)}
    task = {f"benchmark.{key}": value for key, value in facts.items() if is_under(key, TASK)}
    recipe = {f"benchmark.{key}": value for key, value in facts.items() if not is_under(key, TASK)}
    recipe |= config.model_dump(include={"nodes", "procs_per_node", "device"})
    recipe |= dict(leaves(config.launcher.model_dump(include=OF_THE_RANKS), "launcher."))
    if isinstance(benchmark, Wrapped) and not benchmark.ruleset:
        task["benchmark.name"] = benchmark.name  # with the revision, it stands for the model
    elif isinstance(benchmark, Wrapped) and benchmark.division == "closed":
        # The rules pin the model, and leave its implementation to the submitter.
        recipe["benchmark.revision"] = task.pop("benchmark.revision")
    subjects = _subject(benchmark), _format_1_subject(benchmark)
    return Identity(task, recipe, fingerprints_by_name(benchmark), *subjects)


def files_hint(identity: Identity) -> str:
    """A sentence to append where no RCP table fits, since any of the user's files may be why."""
    names = ", ".join(list(identity.files)[:10]) + (" and more" if len(identity.files) > 10 else "")
    hint = (
        f" A table also belongs to the content of {names}. List any that a command writes in "
        "benchmark.command.outputs, or state benchmark.revision."
    )
    return hint if names else ""


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[Difference]:
    keys = (key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key))
    return [Difference(key, ours.get(key), theirs.get(key)) for key in keys]


def is_under(key: str, sections: Iterable[str]) -> bool:
    """Whether a dotted key is one of the sections, or lies inside one."""
    return f"{key}.".startswith(tuple(f"{section}." for section in sections))


def pinned_files(benchmark: BuiltIn | Wrapped) -> dict[Path, str]:
    """The user's files that each run reads from disk, as they were when the series was planned."""
    return benchmark.user_files.files if benchmark.user_files else {}


def fingerprints_by_name(benchmark: BuiltIn | Wrapped) -> dict[str, str]:
    return {file_name(path, benchmark): found for path, found in pinned_files(benchmark).items()}


def file_name(path: Path, benchmark: BuiltIn | Wrapped) -> str:
    """Short, and the same wherever the config folder lies."""
    if isinstance(benchmark, Wrapped) and path.is_relative_to(benchmark.command.workdir):
        return str(path.relative_to(benchmark.command.workdir))
    namesakes = sum(other.name == path.name for other in pinned_files(benchmark))
    return path.name if namesakes == 1 else str(path)


def _subject(benchmark: BuiltIn | Wrapped) -> str:
    data = benchmark.data.digest if benchmark.data else None
    if isinstance(benchmark, Wrapped):
        return _hashed(benchmark, benchmark.name, data, benchmark.revision)
    workload = portable(benchmark.workload, benchmark.user_files)
    return _hashed(benchmark, workload, data, benchmark.revision)


def _format_1_subject(benchmark: BuiltIn | Wrapped) -> str:
    """It depends on the paths of the user's modules, and on none of the user's other files."""
    data, own = benchmark.data.format_1_digest if benchmark.data else None, benchmark.user_files
    if isinstance(benchmark, Wrapped):
        return _hashed(benchmark, benchmark.name, data, None)
    if own:
        return _hashed(benchmark, benchmark.workload, data, own.format_1_revision)
    return _hashed(benchmark, portable(benchmark.workload, None), data, benchmark.revision)


def _hashed(benchmark: BuiltIn | Wrapped, model: Any, data: str | None, revision: Any) -> str:
    """Stored tables are found by this hash, so its layout must never change."""
    if benchmark.ruleset or not benchmark.target:
        return subject_of(str(benchmark.ruleset))
    target: list[Any] = [benchmark.target.value, benchmark.target.direction]
    if isinstance(benchmark, BuiltIn):
        target.append(benchmark.eval_every or [benchmark.eval_epochs])
    return digest([model, data, target, *filter(None, [revision])])[:16]
