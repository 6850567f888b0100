"""Parsing command-line overrides for Hydra, and finding the axes of a study among them."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, product
from typing import NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from trainbench.config.folders import CHOICES
from trainbench.config.secrets import refuse_secrets_in_overrides
from trainbench.config.yaml_file import SHELL_KEYS, is_text_key, without_interpolation
from trainbench.core.command_line import split
from trainbench.core.errors import BadInput, did_you_mean

# The values of these keys are taken as typed: n1,n2 is not a sweep, and any punctuation is allowed.
VERBATIM_KEYS = re.compile(
    r"out|rcp|experiment|launcher\..+|benchmark\.(deepspeed\.file|command\..+|ruleset)"
    r"|benchmark\.(save|revision|data\.folder|model|text|tokenizer)"
    r"|name|system\.(model|url|serve|api_key_env|reference\.(model|url))|traffic\.(data|trace)"
    r"|accuracy\.reference_run|dataset\.path|submission\..+"
)
# Validation cannot spot a misspelt option here, so an override must name a key that the file has.
EXISTING_KEYS_ONLY = re.compile(r"benchmark\.(workload|data\.prepare)\..+")
VARIABLE_KEYS = re.compile(r"(launcher|benchmark\.command)\.env\..+")
HYDRA_KEY = re.compile(r"[A-Za-z_][\w-]*(\.([A-Za-z_][\w-]*|0|[1-9]\d*))*", re.ASCII)
HYDRA_PUNCTUATION = r"[][(){}:=,\\ \t]"  # a backslash escapes these outside quotes
# Quoted text at the start of an item, an escaped character, a bracket or a comma.
LIST_TOKEN = re.compile(
    r"""(?<![^\s,:(\[{])(["'])(?:\\.|(?!\1)[^\\])*\1|\\.|[][(){},]""", re.DOTALL
)
MAX_NESTING = 8  # no text key is nested deeper than this

SHORT_KEYS = {"precision": "benchmark.deepspeed.precision"}  # for commands that take a benchmark

MAX_POINTS = 1000
# Only these launcher keys can be axes. In the others a comma is text, as in a list of hosts.
LAUNCHER_AXES = re.compile(r"launcher\.(env\..+|interface)")
NEVER_AXES = ("benchmark", "launcher", "device", "tracking")


@dataclass
class Overrides:
    choices: dict[str, str] = field(default_factory=dict)  # the chosen file of each config group
    for_hydra: list[str] = field(default_factory=list)  # the other overrides, in Hydra's syntax
    keys: set[str] = field(default_factory=set)  # every key that was given


def parse_overrides(
    overrides: Sequence[str], available: Collection[str], groups: Collection[str] = CHOICES
) -> Overrides:
    refuse_secrets_in_overrides(overrides)
    found = Overrides()
    for override in overrides:
        key, equals, value = override.lstrip("+").partition("=")
        if "benchmark" in groups:
            key = SHORT_KEYS.get(key, key)
        found.keys.add(key)
        if override.encode(errors="ignore").decode() != override:
            raise BadInput(f"The override {override!a} is not UTF-8 text.")
        if key.startswith("~"):
            found.for_hydra.append(override)
        elif not equals or not value or key.startswith("hydra"):
            raise BadInput(f"Cannot use `{override}`. Overrides look like runs=5.")
        elif key in groups:
            found.choices[key] = _chosen(key, value, available)
        elif _is_verbatim(key, value):
            found.for_hydra.append(_text_override(key, value))
        else:
            setting = f"{key}={_single_value(key, value)}"
            found.for_hydra.append(setting if EXISTING_KEYS_ONLY.fullmatch(key) else f"++{setting}")
    return found


def split_items(text: str) -> list[str]:
    """Split at the commas that are outside quotes and brackets."""
    items, start, depth = [], 0, 0
    for match in LIST_TOKEN.finditer(text):
        if match[0] in ("(", "[", "{"):
            depth += 1
        elif match[0] in (")", "]", "}"):
            depth = max(depth - 1, 0)
        elif match[0] == "," and not depth:
            items.append(text[start : match.start()].strip())
            start = match.end()
    return [*items, text[start:].strip()]


def _is_verbatim(key: str, value: str) -> bool:
    # A variable cannot be a list or a mapping, so there a bracket is text, as in JSON.
    hydra_openers = "'\"" if VARIABLE_KEYS.fullmatch(key) else "'\"[{"
    return bool(VERBATIM_KEYS.fullmatch(key)) and value[0] not in hydra_openers and value != "null"


def _text_override(key: str, text: str) -> str:
    value = quoted(without_interpolation(text))
    if HYDRA_KEY.fullmatch(key):
        return f"++{key}={value}"
    # Hydra takes a name such as Ray's accelerator_type:H100 only inside a mapping.
    section, _, name = key.rpartition(".")
    escaped = re.sub(HYDRA_PUNCTUATION, r"\\\g<0>", name)
    return f"++{section}={{{escaped}:{value}}}"


def _with_text_quoted(key: str, value: str, nesting: int = 0, *, in_list: bool = False) -> str:
    """The value in Hydra's syntax. Items such as 1.10 and 1e3 are quoted if the key takes text."""
    if not value or nesting > MAX_NESTING:
        return value
    if value[0] + value[-1] == "[]":
        items = split_items(value[1:-1])
        return f"[{','.join(_with_text_quoted(key, i, nesting + 1, in_list=True) for i in items)}]"
    if value[0] + value[-1] == "{}":
        entries = (
            name + colon + _with_text_quoted(f"{key}.{name.strip()}", inner.strip(), nesting + 1)
            for name, colon, inner in (item.partition(":") for item in split_items(value[1:-1]))
        )
        return f"{{{','.join(entries)}}}"
    if is_text_key(key) and value[0] not in "'\"[{" and (in_list or value != "null"):
        value = quoted(re.sub(rf"\\({HYDRA_PUNCTUATION})", r"\1", value))
    if SHELL_KEYS.fullmatch(key) and "${" in value:
        return without_interpolation(value if value[0] in "'\"" else quoted(value))
    return value


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _chosen(group: str, name: str, available: Collection[str]) -> str:
    names = sorted(entry.partition("/")[2] for entry in available if entry.startswith(f"{group}/"))
    if name not in names:
        raise BadInput(
            f"There is no {group} named {name}.{did_you_mean(name, names)} Choose from "
            f"{', '.join(names)}, or add {group}/{name}.yaml to a folder given as --config-dir."
        )
    return name


def _single_value(key: str, value: str) -> str:
    """The value in Hydra's syntax, after checking that Hydra reads it as a single value."""
    rewritten = ",".join(_with_text_quoted(key, item) for item in split_items(value))
    try:
        parsed = OverridesParser.create().parse_override(f"{key}={rewritten}")
    except (HydraException, RecursionError) as error:
        raise BadInput(
            f"Cannot parse the override {key}={value[:200]}. Put text with punctuation in quotes "
            f"that survive the shell, as in \"{key}='...'\"."
        ) from error
    if parsed.is_sweep_override():
        raise BadInput(f"{key}={value} lists several values, and a series takes one.")
    return rewritten


class Axes(NamedTuple):
    """The overrides of a study. A key that lists several values is an axis."""

    options: dict[str, str]  # the keys under the command's name, such as net.sizes
    shared: list[str]  # the overrides that apply to every point
    values: dict[str, list[str]]  # the values of each axis

    def points(self) -> Iterator[dict[str, str]]:
        for chosen in product(*self.values.values()):
            yield dict(zip(self.values, chosen, strict=True))

    def overrides(self, point: dict[str, str]) -> list[str]:
        return [*self.shared, *map("=".join, point.items())]


def axes_of(overrides: Sequence[str], command: str) -> Axes:
    refuse_secrets_in_overrides(overrides)
    axes = Axes({}, [], {})
    # As in Hydra, the last mention of a key wins.
    for key, override in {split(word)[0]: word for word in overrides}.items():
        value = split(override)[1]
        if key.startswith(f"{command}."):
            axes.options[key.removeprefix(f"{command}.")] = value
        elif values := _axis_values(key, value):
            axes.values[key] = values
        else:
            axes.shared.append(override)
    if fixed := next((key for key in NEVER_AXES if key in axes.values), None):
        raise BadInput(f"A study has one {fixed}. Run one study for each.")
    if math.prod(map(len, axes.values.values())) > MAX_POINTS:
        raise BadInput(f"The axes give more than {MAX_POINTS:,} points. Split the study.")
    return axes


def _axis_values(key: str, value: str) -> list[str]:
    """The values that an override lists, or none if it is not an axis."""
    if VERBATIM_KEYS.fullmatch(key) and not LAUNCHER_AXES.fullmatch(key):
        return []
    if is_text_key(key) and not value.startswith("range("):
        # Hydra would turn 1.10 into 1.1.
        choice = re.fullmatch(r"choice\((.+)\)", value)
        items = split_items(choice[1] if choice else value)
        return list(dict.fromkeys(items)) if choice or len(items) > 1 else []
    try:
        parsed = OverridesParser.create().parse_override(f"{key}={value}")
        if not parsed.is_sweep_override():
            return []
        values = list(dict.fromkeys(islice(parsed.sweep_string_iterator(), MAX_POINTS + 1)))
    except (HydraException, RecursionError):
        return []  # the error is reported when the config is composed
    if not values:
        raise BadInput(f"{key}={value} has no values.")
    return values
