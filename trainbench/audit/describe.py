"""Puts together the system description of an exported result."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from trainbench.audit import tree
from trainbench.config.benchmark import BuiltIn
from trainbench.core.errors import BadInput
from trainbench.rules import official
from trainbench.rules.mllog import read_log
from trainbench.rules.result import Result
from trainbench.rules.run import value_of
from trainbench.rules.system import ESSENTIAL, FIELDS, check_system, gpu_model
from trainbench.series.attempt import facts_of
from trainbench.series.job import Series

System = dict[str, Any]

# The official fields that a series' attempts record, and under which names.
RECORDED = {
    "host_processor_model_name": "cpu",
    "host_memory_capacity": "memory",
    "accelerator_model_name": "gpu",
    "accelerator_memory_capacity": "gpu_memory",
    "operating_system": "os",
}
NO_ACCELERATOR = "N/A"
OUR_PLATFORM = re.compile(r"(\d+)x(\d+) (cpu|cuda)")  # as built-in workloads log it
STACK = ("kernel", "gpu_driver", "trainbench")


def read_system(path: Path) -> System:
    """The user's JSON or YAML. Numbers stay text, as the official tools want them."""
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


def describe(folder: Path, result: Result, given: System) -> System:
    """What is known of the system, corrected and completed by what the user has given."""
    known = _detected(folder) | ({"division": result.division} if result.division else {})
    system = known | {field: x for field, x in given.items() if x != "" or field not in known}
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
    problems = problems or list(_contradictions(system, _measured(folder, result)))
    if problems:
        raise BadInput(f"In the system description, {' '.join(problems)} Correct it with --system.")
    return system


def _measured(folder: Path, result: Result) -> System:
    """What the runs themselves recorded of their machine."""
    if (folder / "plan.json").is_file():
        return _recorded_by_series(Series(folder))
    log = read_log(folder / result.runs[0].log, {"submission_org", "submission_platform"})
    ours = OUR_PLATFORM.fullmatch(str(value_of(log, "submission_platform")))
    if not ours or value_of(log, "submission_org") != "trainbench":
        return {}
    return {
        "number_of_nodes": ours[1],
        "accelerators_per_node": ours[2] if ours[3] == "cuda" else 0,
    }


def _contradictions(system: System, measured: System) -> Iterator[str]:
    """A description may word the hardware better, but not name other hardware."""
    for field in ("number_of_nodes", "accelerators_per_node", "accelerator_model_name"):
        given, recorded = str(system[field]).strip(), str(measured.get(field, "")).strip()
        if field.endswith("name"):
            is_none = recorded == NO_ACCELERATOR and not re.search(r"\d", given)
            agrees = is_none or gpu_model(given) == gpu_model(recorded)
        else:
            agrees = given == recorded
        if recorded and not agrees:
            yield f"{field} is {given}, and the runs recorded {recorded}."


def name_of(system: System) -> str:
    """Each size of a machine is a system of its own."""
    words = re.findall(r"[A-Za-z0-9][A-Za-z0-9.-]*", system["system_name"])
    return f"{'_'.join(words)[:100] or 'system'}_n{int(system['number_of_nodes'])}"


def _detected(folder: Path) -> System:
    """From the record of the runs, never from the machine that happens to export them."""
    if (folder / "plan.json").is_file():
        return _recorded_by_series(Series(folder))
    described = tree.system_file_of(folder)
    return read_system(described) if described else {}


def _recorded_by_series(folder: Series) -> System:
    config = folder.plan.config
    recorded = facts_of(folder.attempts())
    system: System = {field: recorded[key] for field, key in RECORDED.items() if key in recorded}
    system |= {"division": config.benchmark.division, "number_of_nodes": str(config.nodes)}
    if "gpu" not in recorded and config.device == "cpu":
        system["accelerators_per_node"] = "0"
        system["accelerator_model_name"] = system["accelerator_memory_capacity"] = NO_ACCELERATOR
    elif config.device == "cuda" and config.procs_per_node:
        system["accelerators_per_node"] = str(config.procs_per_node)
    # A user's command may run in a container, of whose software the node knows nothing.
    if isinstance(config.benchmark, BuiltIn) and {"torch", "deepspeed"} <= recorded.keys():
        system["framework"] = f"PyTorch {recorded['torch']}, DeepSpeed {recorded['deepspeed']}"
    if stack := {key: recorded[key] for key in STACK if key in recorded}:
        system["other_software_stack"] = stack
    return system
