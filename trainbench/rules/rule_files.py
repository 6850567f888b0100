"""The compliance rule files of the installed mlperf-logging, each compiled once.

A rule file holds Python snippets. They see the log line as `ll`, its value and metadata as `v`,
and the file's own state as `s`. The snippets are trusted; what a log says is only ever their data.
"""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import yaml

from trainbench.rules.official import CHECKERS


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


@dataclass(frozen=True)
class Rule:
    """What a file asks of one key."""

    occurrence: str
    before: list[Snippet]
    checks: list[Snippet]
    after: list[Snippet]
    first_checks: list[Snippet]
    targets: list[Snippet]  # some line must pass


@dataclass(frozen=True)
class RuleFile:
    begin: list[Snippet]
    rules: dict[str, Rule]
    end: Rule


@cache
def installed() -> dict[str, Path]:
    """By the names under which the files call for each other. Nothing else can be loaded."""
    paths = CHECKERS.glob("compliance_checker/training_*/*.yaml")
    return {f"{path.parent.name}/{path.name}": path for path in paths}


@cache
def ruled_keys() -> frozenset[str]:
    """Every key that some round has a rule for."""
    texts = (path.read_text(encoding="utf-8") for path in installed().values())
    return frozenset(key for text in texts for key in re.findall(r"NAME:\W*(\w+)", text))


@cache
def load(name: str) -> RuleFile:
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    blocks = yaml.load(installed()[name].read_bytes(), loader) or []

    def of_kind(kind: str) -> list[dict[str, Any]]:
        return [block[kind] for block in blocks if kind in block]

    return RuleFile(
        begin=_compiled([block["CODE"] for block in of_kind("BEGIN")], "exec"),
        rules={block["NAME"]: _rule(block) for block in of_kind("KEY")},
        end=_rule(next(iter(of_kind("END")), {})),
    )


def _rule(block: dict[str, Any]) -> Rule:
    return Rule(
        occurrence=block.get("REQ", ""),
        before=_compiled(block.get("PRE", []), "exec"),
        checks=_compiled(block.get("CHECK", []), "eval"),
        after=_compiled(block.get("POST", []), "exec"),
        first_checks=_compiled(block.get("FIRST_CHECK", []), "eval"),
        targets=_compiled(block.get("ATLEAST_ONE_CHECK", []), "eval"),
    )


def _compiled(sources: str | list[str], mode: str) -> list[Snippet]:
    stripped = [source.strip() for source in ([sources] if isinstance(sources, str) else sources)]
    return [Snippet(source, compile(source, "<rule>", mode)) for source in stripped]


def quality_keys(benchmark: str, ruleset: str, division: str) -> set[str]:
    """The keys for which a division's rule file wants some logged value to meet a condition."""
    name = f"training_{ruleset}/{division}_{benchmark}.yaml"
    rules = load(name).rules if name in installed() else {}
    return {key for key, rule in rules.items() if rule.targets}


def target_of(
    benchmark: str, ruleset: str | None, division: str = "closed"
) -> tuple[str, float] | None:
    """As in ("<", 3.3). The files know it only as a condition on the logged value."""
    name = f"training_{ruleset}/{division}_{benchmark}.yaml"
    rule = load(name).rules.get("eval_accuracy") if name in installed() else None
    found = re.search(
        r"([<>])=? *([\d.]+)", rule.targets[0].source if rule and rule.targets else ""
    )
    return (found[1], float(found[2])) if found else None
