"""Describes the system of an exported result, from what its runs recorded and what is given."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from trainbench.audit import tree
from trainbench.core.errors import BadInput
from trainbench.jobs.kinds import kind_at
from trainbench.rules import official
from trainbench.rules.mllog import read_log
from trainbench.rules.result import Result
from trainbench.rules.run import value_of
from trainbench.rules.system import ESSENTIAL, FIELDS, check_system, gpu_model
from trainbench.series.attempt import facts_of
from trainbench.series.job import Series

System = dict[str, Any]  # a system description, by the official field names
NO_ACCELERATOR = "N/A"
BUILT_IN_PLATFORM = re.compile(r"(\d+)x(\d+) (cpu|cuda)")  # as built-in workloads log it
SOFTWARE_FACTS = ("kernel", "gpu_driver", "trainbench")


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


def describe_system(folder: Path, result: Result, given: System) -> System:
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
    log = read_log(folder / result.runs[0].log, {"submission_platform"})
    platform = BUILT_IN_PLATFORM.fullmatch(str(value_of(log, "submission_platform")))
    if not platform:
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
    named = {"submitter": config.submission.org, "system_name": config.submission.platform}
    system |= {field: name for field, name in named.items() if name}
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
