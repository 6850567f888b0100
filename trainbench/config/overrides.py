"""Command-line overrides, sorted into what Hydra composes and what is plain text."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from trainbench.config.folders import CHOICES
from trainbench.errors import BadInput, did_you_mean

# Hydra's grammar would turn 007 into 7 and n1,n2 into a sweep, and refuse most punctuation.
TEXT_KEYS = re.compile(
    r"out|rcp|experiment|launcher\..+|benchmark\.(deepspeed\.file|command\..+|ruleset)"
    r"|benchmark\.(save|revision|data\.folder)"
    r"|name|system\.(model|url|serve|api_key_env|reference\.(model|url))|traffic\.(data|trace)"
    r"|accuracy\.reference_run"
)
# The schema cannot tell a misspelt workload option, so only those in the file may be overridden.
CLOSED_KEYS = re.compile(r"benchmark\.(workload|data\.prepare)\..+")


@dataclass
class Overrides:
    choices: dict[str, str] = field(default_factory=dict)
    for_hydra: list[str] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)
    keys: set[str] = field(default_factory=set)


def sort_overrides(
    overrides: Sequence[str], available: Collection[str], groups: Collection[str] = CHOICES
) -> Overrides:
    found = Overrides()
    for override in overrides:
        key, equals, value = override.lstrip("+").partition("=")
        found.keys.add(key)
        if override.encode(errors="ignore").decode() != override:
            raise BadInput(f"The override {override!a} is not UTF-8 text.")
        if key.startswith("~"):
            found.for_hydra.append(override)
        elif not equals or not value or key.startswith("hydra"):
            raise BadInput(f"Cannot use `{override}`. Overrides look like runs=5.")
        elif key in groups:
            found.choices[key] = _chosen(key, value, available)
        elif TEXT_KEYS.fullmatch(key) and value[0] not in "[{'\"" and value != "null":
            found.texts[key] = value
        else:
            _refuse_sweep(key, value)
            found.for_hydra.append(f"{'' if CLOSED_KEYS.fullmatch(key) else '++'}{key}={value}")
    return found


def _chosen(group: str, name: str, available: Collection[str]) -> str:
    names = sorted(entry.partition("/")[2] for entry in available if entry.startswith(f"{group}/"))
    if name not in names:
        raise BadInput(
            f"There is no {group} named {name}.{did_you_mean(name, names)} Choose from "
            f"{', '.join(names)}, or add {group}/{name}.yaml to a folder given as --config-dir."
        )
    return name


def _refuse_sweep(key: str, value: str) -> None:
    try:
        parsed = OverridesParser.create().parse_override(f"{key}={value}")
    except (HydraException, RecursionError):
        raise BadInput(
            f"Cannot parse the override {key}={value[:200]}. Put text with punctuation in quotes "
            f"that survive the shell, as in \"{key}='...'\"."
        ) from None
    if parsed.is_sweep_override():
        raise BadInput(f"{key}={value} lists several values, and a series takes one.")
