"""The identity of a result: what was measured, and how it was trained.

RCP tables, the closed division, `resume`, `compare` and `export` all use it. The system that a
result was measured on is its third part. That is known only once a run starts, so it is not in
`Identity`: each attempt records it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainbench.config.benchmark import Benchmark
from trainbench.config.schema import Config
from trainbench.core.models import digest, leaves
from trainbench.rules.official import subject_of

Facts = dict[str, Any]  # values by their dotted key

# These keys of a benchmark cannot change the work: labels, places, checks and the number of runs.
INCIDENTAL = (
    *("name", "runs", "save", "parameters", "samples", "user_files", "target.metric"),
    *("deepspeed.file", "command.env_file", "command.workdir", "command.linger_s"),
    *("command.outputs", "command.caches", "hyperparameters", "published"),
)
# These keys of a launcher affect the ranks. The others say how the job is scheduled and watched.
LAUNCHER_KEYS = {
    *("env", "bind", "before_run", "after_run", "clear_cache", "interface"),
    *("setup", "container", "python", "srun"),
}
# Exclude these when a config is shown to people, since they may list thousands of files.
FOUND_FILES: Any = {"benchmark": {"user_files": True, "data": {"user_files"}}}
SHOWN_FILES = 10


class Difference(NamedTuple):
    key: str
    ours: Any
    theirs: Any

    def __str__(self) -> str:
        ours, theirs = ("not set" if value is None else value for value in (self.ours, self.theirs))
        return f"{self.key} is {ours} against {theirs}"


@dataclass(frozen=True)
class Identity:
    task: Facts  # the model, the data, the target, the evaluation and the user's revision
    recipe: Facts  # the batch size, the optimiser, DeepSpeed's settings or the command, the ranks
    files: dict[str, str]  # the fingerprint of each file behind the revision, by its name
    subject: str  # the hash of the task, by which RCP tables are found
    format_1_subject: str  # the same for the tables that release 0.2.0 stored

    def has_subject(self, subject: str) -> bool:
        return subject in (self.subject, self.format_1_subject)


def identity_of(config: Config) -> Identity:
    benchmark, data = config.benchmark, config.benchmark.data
    tree = benchmark.model_dump(mode="json") | {"data": data.content if data else None}
    if "workload" in tree:
        tree["workload"] = benchmark.model_id
    task: Facts = {}
    recipe: Facts = {}
    for key, value in leaves(tree):
        if key in benchmark.task_keys or not is_under(key, INCIDENTAL):
            part = task if is_under(key, benchmark.task_keys) else recipe
            part[f"benchmark.{key}"] = value
    recipe |= config.model_dump(include={"nodes", "procs_per_node", "device"})
    recipe |= dict(leaves(config.launcher.model_dump(include=LAUNCHER_KEYS), "launcher."))
    digests = (data.digest, data.format_1_digest) if data else (None, None)
    subject = _subject(benchmark, benchmark.model_id, benchmark.revision, digests[0])
    format_1_subject = _subject(benchmark, *benchmark.format_1_model_id, digests[1])
    return Identity(task, recipe, benchmark.fingerprints_by_name(), subject, format_1_subject)


def _subject(benchmark: Benchmark, model: Any, revision: str | None, data: str | None) -> str:
    """Stored tables are found by this hash, so its layout must never change."""
    if benchmark.ruleset or not benchmark.target:
        return subject_of(str(benchmark.ruleset))
    target = [benchmark.target.value, benchmark.target.direction, *benchmark.evaluation_id]
    parts = [model, data, target, revision] if revision else [model, data, target]
    return digest(parts)[:16]


def files_hint(identity: Identity) -> str:
    """A sentence to append when no RCP table fits, because an edited file may be the reason."""
    if not identity.files:
        return ""
    names = ", ".join(list(identity.files)[:SHOWN_FILES])
    if len(identity.files) > SHOWN_FILES:
        names += " and more"
    return (
        f" A table also belongs to the content of {names}. List any that a command writes in "
        "benchmark.command.outputs, or state benchmark.revision."
    )


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[Difference]:
    keys = (key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key))
    return [Difference(key, ours.get(key), theirs.get(key)) for key in keys]


def is_under(key: str, sections: Iterable[str]) -> bool:
    """Whether a dotted key is one of the sections, or lies inside one."""
    return f"{key}.".startswith(tuple(f"{section}." for section in sections))
