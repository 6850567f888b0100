"""Applying MLPerf's rules to the config of an official benchmark, built in or wrapped."""

from collections.abc import Mapping
from typing import Any

from trainbench.core.errors import BadInput
from trainbench.rules import official
from trainbench.rules.compliance import check_hyperparameters, not_in_ruleset, reaches_target
from trainbench.rules.mllog import Event
from trainbench.rules.official import target_of

WITHOUT_RULESET = "To run it to a target of your own, pass benchmark.ruleset=null."


def follow_ruleset(benchmark: dict[str, Any]) -> None:
    """Check the ruleset and the benchmark's name, and set the number of runs that it asks for."""
    ruleset = benchmark["ruleset"] = official.ruleset_named(str(benchmark["ruleset"]))
    name = str(benchmark.get("name"))
    if ruleset not in official.rulesets_with(name):
        raise BadInput(f"{not_in_ruleset(name, ruleset)} Set benchmark.name to the official name.")
    runs = official.rules_of(name).runs
    if benchmark.setdefault("runs", runs) != runs:
        raise BadInput(f"The rules score {runs} runs of {name}. For more or fewer, pass runs=.")


def check_values(name: str, ruleset: str, division: str, known: Mapping[str, Any]) -> None:
    """Refuse hyperparameters that would fail the compliance check. `known` has MLLOG keys."""
    if broken := check_hyperparameters(name, ruleset, known, division):
        messages = " ".join(finding.message for finding in broken)
        raise BadInput(f"The {division} division of {name} would refuse these runs. {messages}")


def meets_target(name: str, ruleset: str, quality: float, division: str = "closed") -> bool:
    return reaches_target([Event("eval_accuracy", quality, {}, 0, 0)], name, ruleset, division)


def check_open_target(name: str, ruleset: str, quality: float) -> None:
    """Refuse a target that is too easy for the rule file of the open division."""
    condition = target_of(name, ruleset, "open")
    if condition and not meets_target(name, ruleset, quality, "open"):
        raise BadInput(
            f"No run of {name} that stops at {quality:g} can be valid in the open division: its "
            f"rule file wants eval_accuracy {condition[0]} {condition[1]:g}. {WITHOUT_RULESET}"
        )
