"""Writes valid results, with a description of their system, as an MLPerf submission."""

import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from trainbench.audit import tree
from trainbench.audit.auditor import audit
from trainbench.audit.discovery import discover
from trainbench.config.file_kinds import is_script
from trainbench.core.errors import BadInput, TrainbenchError
from trainbench.core.files import fingerprint_of
from trainbench.jobs.kinds import TRACKING_STORES, kind_at, open_job
from trainbench.rules import official
from trainbench.rules.mllog import MAX_RECORD_BYTES, open_log, read_log, without_colour
from trainbench.rules.official import ruleset_named
from trainbench.rules.power import power_folder
from trainbench.rules.result import PROVISIONAL, Result
from trainbench.rules.run import value_of
from trainbench.rules.system import ESSENTIAL, FIELDS, check_system, gpu_model
from trainbench.series.attempt import facts_of, finished
from trainbench.series.changes import SeriesInputs
from trainbench.series.job import Series

System = dict[str, Any]  # a system description, by the official field names
NO_ACCELERATOR = "N/A"
BUILT_IN_PLATFORM = re.compile(r"(\d+)x(\d+) (cpu|cuda)")  # as built-in workloads log it
SOFTWARE_FACTS = ("kernel", "gpu_driver", "trainbench")


class NotSubmittable(TrainbenchError):
    exit_code = 1


class Entry(NamedTuple):
    """One result to export, and the paths that it gets in the package."""

    source: Path
    result: Result
    system: System

    @property
    def system_name(self) -> str:
        """The name ends in the node count, because each size counts as a separate system."""
        words = re.findall(r"[A-Za-z0-9][A-Za-z0-9.-]*", self.system["system_name"])
        return f"{'_'.join(words)[:100] or 'system'}_n{int(self.system['number_of_nodes'])}"

    @property
    def results(self) -> Path:
        return Path("results", self.system_name, self.result.benchmark)

    @property
    def implementation(self) -> Path:
        return Path("benchmarks", self.result.benchmark, "implementations", self.system_name)

    @property
    def system_file(self) -> Path:
        return Path("systems", f"{self.system_name}.json")


def export(
    folders: Sequence[Path],
    package: Path,
    *,
    ruleset: str | None = None,
    system_file: Path | None = None,
    code: Path | None = None,
) -> list[Entry]:
    """Add results to a new or existing package. Nothing is added unless all can be."""
    for folder in (*folders, code):
        if folder and not folder.is_dir():
            raise BadInput(f"{folder} is not a folder.")
    given = read_system(system_file) if system_file else {}
    entries = [
        Entry(source, result, _system_description(source, result, given))
        for source, result in list(_submittable(folders, ruleset))
    ]
    if code:
        for entry in entries:
            _refuse_changed_code(entry.source, code)
    package = package.resolve()
    _refuse_clashes(entries, package)
    # Stage on the package's file system, so that finished parts can be renamed into place.
    nearest = next(folder for folder in (package, *package.parents) if folder.exists())
    with tempfile.TemporaryDirectory(prefix=".export-", dir=nearest) as name:
        staged = Path(name)
        for entry in entries:
            _write_results(entry, staged)
            _write_implementation(entry, staged, code, package)
            _verify(entry, staged)
        for entry in entries:
            for part in (entry.system_file, entry.implementation, entry.results):
                if not (package / part).exists():  # results may share a system
                    (package / part).parent.mkdir(parents=True, exist_ok=True)
                    (staged / part).rename(package / part)
    return entries


def _submittable(folders: Sequence[Path], ruleset: str | None) -> Iterator[tuple[Path, Result]]:
    rulesets = set()
    for folder in folders:
        for result in audit(folder, ruleset):
            source = Path(os.path.abspath(folder / result.path))  # noqa: PTH100 - as audit does
            _require_valid(source, result)
            if ruleset and result.ruleset not in (None, ruleset_named(ruleset)):
                raise BadInput(f"{source} follows the ruleset {result.ruleset}. Drop --ruleset.")
            if result.ruleset:
                rulesets.add(result.ruleset)
            yield source, result
    if len(rulesets) > 1:
        listed = " and ".join(sorted(rulesets))
        raise BadInput(f"These results follow the rulesets {listed}. A package is for one round.")


def _require_valid(source: Path, result: Result) -> None:
    scored = {run.log for run in result.runs if run.in_window}
    reasons = [f for f in result.findings if f.code == "incomplete_log" and f.file in scored]
    if result.verdict == "valid" and not reasons:
        return
    if result.verdict == "provisional":
        reasons = [f for f in result.findings if f.code in PROVISIONAL] or reasons
    reasons = reasons or sorted(result.findings, key=lambda f: (f.level != "error", bool(f.file)))
    why = ""
    if reasons:
        reason = reasons[0]
        why = f" {reason.file}: {reason.message}" if reason.file else f" {reason.message}"
    state = "not fit to submit" if result.verdict == "valid" else result.verdict
    raise NotSubmittable(f"The result in {source} is {state}, so nothing was exported.{why}")


def _refuse_changed_code(source: Path, code: Path) -> None:
    series = Series(source)
    attempts = finished(series.attempts()) if kind_at(series.path) is Series else []
    fingerprints = attempts[-1].files | SeriesInputs(attempts).of_every_run() if attempts else {}
    for name, fingerprint in fingerprints.items():
        path = code / name
        if is_script(path) and path.is_file() and fingerprint_of(path) != fingerprint:
            raise BadInput(f"{path} is not the {name} that {source} ran. Give --code as it was.")


def _refuse_clashes(entries: list[Entry], package: Path) -> None:
    if blocker := next((p for p in (package, *package.parents) if p.is_file()), None):
        raise BadInput(f"{blocker} is a file. Give a folder to --to.")
    for index, entry in enumerate(entries):
        for part in (entry.results, entry.implementation):
            if (package / part).exists():
                raise BadInput(f"{package / part} exists. Remove it, or export to another folder.")
        path = package / entry.system_file
        if path.exists() and read_system(path) != entry.system:
            raise BadInput(f"{path} describes another system. Give this one another system_name.")
        for other in entries[:index]:
            same_name = other.system_file == entry.system_file
            if other.results == entry.results or (same_name and other.system != entry.system):
                raise BadInput(
                    f"{other.source} and {entry.source} would both be {entry.system_name}. "
                    "Export them one at a time, each with a system_name of its own."
                )


def _write_results(entry: Entry, staged: Path) -> None:
    folder = staged / entry.results
    series = Series(entry.source)
    log_paths = series.log_paths() if kind_at(series.path) is Series else {}
    for index, run in enumerate(run for run in entry.result.runs if run.in_window):
        name = f"result_{index}.txt"
        _copy_log(log_paths.get(run.log, entry.source / run.log), folder / name)
        for power_log in power_folder(entry.source, run.log).glob("*.txt*"):
            _copy_log(power_log, power_folder(folder, name) / power_log.name.removesuffix(".gz"))
    _write_json(folder / "scaling.json", {"scaling_factor": entry.result.rcp.factor})
    _write_json(staged / entry.system_file, entry.system)


def _copy_log(source: Path, target: Path) -> None:
    """Copy a log without gzip and without colour codes, which the official parser cannot read."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with open_log(source) as original, target.open("wb") as copy:
        for line in iter(partial(original.readline, MAX_RECORD_BYTES), b""):
            copy.write(without_colour(line) if b"MLLOG" in line else line)


def _write_json(path: Path, content: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=4) + "\n")


def _is_not_code(path: Path, package: Path) -> bool:
    """Whether a file or folder under `--code` is hidden, a cache, or output of trainbench."""
    if path.name.startswith((".", "mlflow.db")) or path.name in ("__pycache__", *TRACKING_STORES):
        return True
    if path == package or _is_job(path):
        return True
    # Only its content tells the default output folder from a user's package of the same name.
    if path.name != "results" or not path.is_dir():
        return False
    return (path / "mlflow.db").exists() or any(map(_is_job, path.iterdir())) or any(discover(path))


def _is_job(folder: Path) -> bool:
    """Whether the folder has a valid plan, and not just a user's file named like sweep.json."""
    try:
        return bool(open_job(folder).plan)
    except (BadInput, OSError):
        return False


def _write_implementation(entry: Entry, staged: Path, code: Path | None, package: Path) -> None:
    def unwanted(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if _is_not_code(Path(parent, name), package)]

    folder, system = staged / entry.implementation, entry.system
    folder.mkdir(parents=True)
    if code:
        shutil.copytree(code.resolve(), folder, symlinks=True, ignore=unwanted, dirs_exist_ok=True)
    if not os.path.lexists(folder / "README.md"):
        (folder / "README.md").write_text(
            f"# {entry.result.benchmark} on {system['system_name']}\n\n"
            f"- Framework: {system['framework']}\n"
            f"- System: `{entry.system_file}`\n"
            f"- Logs: `{entry.results}`\n",
            encoding="utf-8",
        )


def _verify(entry: Entry, staged: Path) -> None:
    """Audit the exported copy as a reviewer would, without the series' plan or options."""
    if entry.result.ruleset is None:
        return
    (copy,) = audit(staged / entry.results, entry.result.ruleset)
    _require_valid(entry.source, copy)
    if not math.isclose(copy.score_seconds or 0, entry.result.score_seconds or 0):
        raise NotSubmittable(
            f"{entry.source} scores {entry.result.score_seconds} s, and {copy.score_seconds} s "
            "as the official tools read its logs with their RCP table. If only the table differs, "
            "export the logs from a plain folder."
        )


def read_system(path: Path) -> System:
    """Read a system description in JSON or YAML. Numbers stay text, as the official tools want."""
    try:
        content = tree.read_small(path)
        if path.suffix.lower() == ".json":
            given = json.loads(content, parse_int=str, parse_float=str, parse_constant=str)
        else:
            given = yaml.load(content, yaml.BaseLoader)
    except RecursionError as error:
        raise BadInput(f"Cannot read {path}: it is nested too deeply.") from error
    except (OSError, ValueError, yaml.YAMLError) as problem:
        raise BadInput(f"Cannot read {path}: {' '.join(str(problem).split())}.") from problem
    if not isinstance(given, dict):
        raise BadInput(f"{path} must map fields to values, such as `submitter: Example`.")
    for field, value in given.items():
        parts = value.values() if isinstance(value, dict) else [value]
        if any(isinstance(part, dict | list) for part in parts):
            raise BadInput(f"In {path}, {field} must be text, or a mapping of names to texts.")
    return {field: "" if value is None else value for field, value in given.items()}


def _system_description(folder: Path, result: Result, given: System) -> System:
    """Describe the system from what the runs recorded, overridden by what the user has given."""
    known = _detected(folder) | ({"division": result.division} if result.division else {})
    system = known | {
        field: value for field, value in given.items() if value != "" or field not in known
    }
    missing = [field for field in ESSENTIAL if field not in system]
    missing += [field for field in ("submitter", "system_name") if system.get(field) == ""]
    if missing:
        raise BadInput(
            f"These facts about the system of {folder} cannot be detected: {', '.join(missing)}. "
            "Give them in a JSON or YAML file, with --system FILE."
        )
    system = dict.fromkeys(FIELDS, "") | system
    findings = check_system(system, result.ruleset or official.rulesets()[-1], "")
    problems = [finding.message for finding in findings]
    if not problems and result.division not in (None, system["division"]):
        problems = [f"division is {system['division']}, and the runs are {result.division}."]
    problems = problems or list(_contradictions(system, _recorded_hardware(folder, result)))
    if problems:
        raise BadInput(f"In the system description, {' '.join(problems)} Correct it with --system.")
    return system


def _recorded_hardware(folder: Path, result: Result) -> System:
    """Return what the runs recorded about their hardware."""
    if kind_at(folder) is Series:
        return _recorded_by_series(Series(folder))
    log = read_log(folder / result.runs[0].log, {"submission_org", "submission_platform"})
    platform = BUILT_IN_PLATFORM.fullmatch(str(value_of(log, "submission_platform")))
    if not platform or value_of(log, "submission_org") != "trainbench":
        return {}
    nodes, ranks, device = platform.groups()
    return {"number_of_nodes": nodes, "accelerators_per_node": ranks if device == "cuda" else 0}


def _contradictions(system: System, measured: System) -> Iterator[str]:
    """Name the fields in which a description contradicts the recorded hardware."""
    for field in ("number_of_nodes", "accelerators_per_node", "accelerator_model_name"):
        given, recorded = str(system[field]).strip(), str(measured.get(field, "")).strip()
        if field.endswith("name"):
            both_say_no_gpu = recorded == NO_ACCELERATOR and not re.search(r"\d", given)
            agrees = both_say_no_gpu or gpu_model(given) == gpu_model(recorded)
        else:
            agrees = given == recorded
        if recorded and not agrees:
            yield f"{field} is {given}, and the runs recorded {recorded}."


def _detected(folder: Path) -> System:
    """Return the fields that the results record. The exporting machine is never inspected."""
    if kind_at(folder) is Series:
        return _recorded_by_series(Series(folder))
    described = tree.system_file_of(folder)
    return read_system(described) if described else {}


def _recorded_by_series(series: Series) -> System:
    config = series.plan.config
    recorded = facts_of(series.attempts())
    system: System = {
        field: recorded[key] for field, key in tree.SERIES_KEY_OF_FIELD.items() if key in recorded
    }
    system |= {"division": config.benchmark.division, "number_of_nodes": str(config.nodes)}
    if "gpu" not in recorded and config.device == "cpu":
        system["accelerators_per_node"] = "0"
        system["accelerator_model_name"] = system["accelerator_memory_capacity"] = NO_ACCELERATOR
    elif config.device == "cuda" and config.procs_per_node:
        system["accelerators_per_node"] = str(config.procs_per_node)
    # A wrapped command may run in a container, whose versions differ from the node's.
    if config.benchmark.workload_class and {"torch", "deepspeed"} <= recorded.keys():
        system["framework"] = f"PyTorch {recorded['torch']}, DeepSpeed {recorded['deepspeed']}"
    if stack := {key: recorded[key] for key in SOFTWARE_FACTS if key in recorded}:
        system["other_software_stack"] = stack
    return system
