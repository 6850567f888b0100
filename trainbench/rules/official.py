"""Everything that trainbench takes from the installed mlperf-logging package.

That is its list of benchmarks, its RCP tables and its compliance rule files. The package documents
no API for the last two, so tests/unit/test_compliance.py fails if their layout changes.

A rule file contains Python snippets. They see the log line as `ll`, its value and metadata as `v`,
and the file's own state as `s`. The snippets are trusted, and text from a log is never executed.
"""

import json
import math
import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import yaml
from mlperf_logging.benchmark_meta import get_allowed_benchmarks, get_result_file_counts

from trainbench.core.errors import BadInput
from trainbench.rules.rcp import Rules
from trainbench.rules.rcp_table import RcpPoint, RcpTable

CHECKERS = Path(str(files("mlperf_logging")))
LLAMA31_405B_ALLOWANCE = 46_080  # its RCP limit is this many sequences (one evaluation) lower
MAX_EPOCHS = 100  # official tables name no unit, so counts up to this are taken for epochs
COUNT_FIELDS = ("Epochs to converge", "samples to converge")


def checker_version() -> str:
    from importlib.metadata import version  # slow to import

    return version("mlperf-logging")


def subject_of(ruleset: str) -> str:
    """Return the key under which a ruleset's RCP tables are stored."""
    return f"mlperf-{ruleset}"


def is_official_subject(subject: str) -> bool:
    return subject.startswith(subject_of(""))


def rules_of(benchmark: str, *, closed: bool = True) -> Rules:
    return Rules(
        runs=get_result_file_counts("training")[benchmark],
        drop=4 if benchmark == "unet3d" else 1,
        rcp_applies=closed and benchmark != "minigo",
        rcp_allowance=LLAMA31_405B_ALLOWANCE if benchmark == "llama31_405b" else 0,
        # The checker counts a failed run as 1e9, which only for gpt3 is less than a real count.
        unconverged_samples=1e9 if benchmark == "gpt3" else math.inf,
        only_converged_runs_are_timed=False,
    )


@cache
def rulesets() -> list[str]:
    """List the rulesets, oldest first. Rounds before 1.0 had no RCPs, and are left out."""
    return sorted({ruleset for ruleset, _ in table_files()}, key=version_of)


def version_of(ruleset: str) -> tuple[int, ...]:
    return tuple(map(int, ruleset.split(".")))


def ruleset_named(name: str) -> str:
    """Return a ruleset's full name, such as 5.1.0 for 5.1 or v5.1."""
    version = name.strip().lower().removeprefix("v")
    for ruleset in rulesets():
        if ruleset in (version, f"{version}.0"):
            return ruleset
    why = " Rounds before 1.0 had no RCPs, and cannot be audited." if version[:2] == "0." else ""
    raise BadInput(f"There is no ruleset {name!r}.{why} Choose one of {', '.join(rulesets())}.")


def rulesets_with(benchmark: str) -> list[str]:
    """List the rulesets that contain a benchmark. An unofficial benchmark is in none."""
    return [name for name in rulesets() if benchmark in get_allowed_benchmarks("training", name)]


@cache
def table_files() -> dict[tuple[str, str], Path]:
    """Map each ruleset and benchmark to the file of its RCP table."""
    return {
        (path.parent.name.removeprefix("training_"), path.stem.removeprefix("rcps_")): path
        for path in sorted(CHECKERS.glob("rcp_checker/training_*/rcps_*.json"))
    }


@cache
def table_of(ruleset: str, benchmark: str) -> RcpTable | None:
    path = table_files().get((ruleset, benchmark))
    if path is None:
        return None
    points = points_from(json.loads(path.read_bytes()))
    return RcpTable(benchmark=benchmark, subject=subject_of(ruleset), points=points)


def points_from(records: dict[str, dict[str, Any]]) -> list[RcpPoint]:
    """Convert the contents of an RCP file in the official checker's format."""
    return [
        RcpPoint(
            batch_size=record["BS"],
            counts=next((record[name] for name in COUNT_FIELDS if name in record), []),
            provenance={k: v for k, v in record.items() if k not in ("BS", *COUNT_FIELDS)},
        )
        for record in records.values()
    ]


class Snippet(NamedTuple):
    source: str
    code: CodeType


@dataclass(slots=True)
class Line:
    """An event in the shape that the snippets expect."""

    key: str
    value: dict[str, Any]
    timestamp: float = 0
    lineno: int = 0
    full_string: str = ""


class Rule:
    """What a rule file demands of the log lines with one key."""

    def __init__(self, block: dict[str, Any]) -> None:
        self.occurrence: str = block.get("REQ", "")  # such as EXACTLY_ONE
        self.before = _compiled(block.get("PRE", []), "exec")
        self.checks = _compiled(block.get("CHECK", []), "eval")
        self.after = _compiled(block.get("POST", []), "exec")
        self.first_checks = _compiled(block.get("FIRST_CHECK", []), "eval")
        # At least one line must pass one of these.
        self.targets = _compiled(block.get("ATLEAST_ONE_CHECK", []), "eval")


class RuleFile:
    def __init__(self, blocks: list[dict[str, Any]]) -> None:
        self.begin = _compiled([b["BEGIN"]["CODE"] for b in blocks if "BEGIN" in b], "exec")
        self.rules = {b["KEY"]["NAME"]: Rule(b["KEY"]) for b in blocks if "KEY" in b}
        self.end = Rule(next((b["END"] for b in blocks if "END" in b), {}))


@cache
def rule_file_paths() -> dict[str, Path]:
    """Map the names by which rule files include each other to paths. No other file is loaded."""
    paths = CHECKERS.glob("compliance_checker/training_*/*.yaml")
    return {f"{path.parent.name}/{path.name}": path for path in paths}


@cache
def ruled_keys() -> frozenset[str]:
    """Return every MLLOG key for which some round has a rule."""
    texts = (path.read_text(encoding="utf-8") for path in rule_file_paths().values())
    return frozenset(key for text in texts for key in re.findall(r"NAME:\W*(\w+)", text))


@cache
def rule_file(name: str) -> RuleFile:
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    return RuleFile(yaml.load(rule_file_paths()[name].read_bytes(), loader) or [])


def _compiled(sources: str | list[str], mode: str) -> list[Snippet]:
    stripped = [source.strip() for source in ([sources] if isinstance(sources, str) else sources)]
    return [Snippet(source, compile(source, "<rule>", mode)) for source in stripped]


def division_rules(benchmark: str, ruleset: str | None, division: str) -> RuleFile:
    """Return a benchmark's rule file for a division, or an empty one if there is no such file."""
    name = f"training_{ruleset}/{division}_{benchmark}.yaml"
    return rule_file(name) if name in rule_file_paths() else RuleFile([])


def quality_keys(benchmark: str, ruleset: str, division: str) -> set[str]:
    """Return the MLLOG keys that have a quality target in a division's rule file."""
    rules = division_rules(benchmark, ruleset, division).rules
    return {key for key, rule in rules.items() if rule.targets}


def target_of(
    benchmark: str, ruleset: str | None, division: str = "closed"
) -> tuple[str, float] | None:
    """Extract the quality target, such as ("<", 3.3), from the condition in the rule file."""
    file = division_rules(benchmark, ruleset, division)
    rule = file.rules.get("eval_accuracy")
    if not (rule and rule.targets):
        return None
    condition = rule.targets[0].source
    # Some files keep the number in their state, as 'target_accuracy': 0.75.
    for snippet in file.begin:
        for name, value in re.findall(r"'(\w+)': *([\d.]+)", snippet.source):
            condition = condition.replace(f"s['{name}']", value)
    found = re.search(r"([<>])=? *([\d.]+)", condition)
    return (found[1], float(found[2])) if found else None
