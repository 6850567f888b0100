"""Command-line overrides, rewritten so that Hydra leaves text as it was typed."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from trainbench.config.folders import CHOICES
from trainbench.config.secrets import refuse_secrets_in_overrides
from trainbench.config.text import SHELL_KEYS, holds_text, without_interpolation
from trainbench.core.errors import BadInput, did_you_mean

# Their values are taken as they stand: n1,n2 is not a sweep, and any punctuation is allowed.
VERBATIM_KEYS = re.compile(
    r"out|rcp|experiment|launcher\..+|benchmark\.(deepspeed\.file|command\..+|ruleset)"
    r"|benchmark\.(save|revision|data\.folder)"
    r"|name|system\.(model|url|serve|api_key_env|reference\.(model|url))|traffic\.(data|trace)"
    r"|accuracy\.reference_run"
)
# The schema cannot tell a misspelt workload option, so only those in the file may be overridden.
CLOSED_KEYS = re.compile(r"benchmark\.(workload|data\.prepare)\..+")
VARIABLE_KEYS = re.compile(r"(launcher|benchmark\.command)\.env\..+")
HYDRA_KEY = re.compile(r"[A-Za-z_][\w-]*(\.([A-Za-z_][\w-]*|0|[1-9]\d*))*", re.ASCII)
HYDRA_PUNCTUATION = r"[][(){}:=,\\ \t]"  # a backslash escapes these outside quotes
# Quoted text at the start of an item, an escaped character, a bracket or a comma.
SYNTAX = re.compile(r"""(?<![^\s,:(\[{])(["'])(?:\\.|(?!\1)[^\\])*\1|\\.|[][(){},]""", re.DOTALL)
MAX_NESTING = 8  # no key that holds text lies deeper


@dataclass
class Overrides:
    choices: dict[str, str] = field(default_factory=dict)
    for_hydra: list[str] = field(default_factory=list)
    keys: set[str] = field(default_factory=set)


def sort_overrides(
    overrides: Sequence[str], available: Collection[str], groups: Collection[str] = CHOICES
) -> Overrides:
    refuse_secrets_in_overrides(overrides)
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
        elif _is_verbatim(key, value):
            found.for_hydra.append(_text_override(key, value))
        else:
            setting = f"{key}={_parsable(key, value)}"
            found.for_hydra.append(setting if CLOSED_KEYS.fullmatch(key) else f"++{setting}")
    return found


def items_of(text: str) -> list[str]:
    """Split at the commas that are outside quotes and brackets."""
    items, start, depth = [], 0, 0
    for match in SYNTAX.finditer(text):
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
    syntax = "'\"" if VARIABLE_KEYS.fullmatch(key) else "'\"[{"
    return bool(VERBATIM_KEYS.fullmatch(key)) and value[0] not in syntax and value != "null"


def _text_override(key: str, text: str) -> str:
    value = _quoted(without_interpolation(text))
    if HYDRA_KEY.fullmatch(key):
        return f"++{key}={value}"
    # Hydra takes a name such as Ray's accelerator_type:H100 only inside a mapping.
    section, _, name = key.rpartition(".")
    escaped = re.sub(HYDRA_PUNCTUATION, r"\\\g<0>", name)
    return f"++{section}={{{escaped}:{value}}}"


def _with_text_quoted(key: str, value: str, nesting: int = 0, *, in_list: bool = False) -> str:
    """A value in Hydra's grammar, in which 1.10 and 1e3 stay text wherever the key holds text."""
    if not value or nesting > MAX_NESTING:
        return value
    if value[0] + value[-1] == "[]":
        items = items_of(value[1:-1])
        return f"[{','.join(_with_text_quoted(key, i, nesting + 1, in_list=True) for i in items)}]"
    if value[0] + value[-1] == "{}":
        entries = (
            name + colon + _with_text_quoted(f"{key}.{name.strip()}", inner.strip(), nesting + 1)
            for name, colon, inner in (item.partition(":") for item in items_of(value[1:-1]))
        )
        return f"{{{','.join(entries)}}}"
    if holds_text(key) and value[0] not in "'\"[{" and (in_list or value != "null"):
        value = _quoted(re.sub(rf"\\({HYDRA_PUNCTUATION})", r"\1", value))
    if SHELL_KEYS.fullmatch(key) and "${" in value:
        return without_interpolation(value if value[0] in "'\"" else _quoted(value))
    return value


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _chosen(group: str, name: str, available: Collection[str]) -> str:
    names = sorted(entry.partition("/")[2] for entry in available if entry.startswith(f"{group}/"))
    if name not in names:
        raise BadInput(
            f"There is no {group} named {name}.{did_you_mean(name, names)} Choose from "
            f"{', '.join(names)}, or add {group}/{name}.yaml to a folder given as --config-dir."
        )
    return name


def _parsable(key: str, value: str) -> str:
    """The value as Hydra is to get it, checked to be one value in its grammar."""
    rewritten = ",".join(_with_text_quoted(key, item) for item in items_of(value))
    try:
        parsed = OverridesParser.create().parse_override(f"{key}={rewritten}")
    except (HydraException, RecursionError):
        raise BadInput(
            f"Cannot parse the override {key}={value[:200]}. Put text with punctuation in quotes "
            f"that survive the shell, as in \"{key}='...'\"."
        ) from None
    if parsed.is_sweep_override():
        raise BadInput(f"{key}={value} lists several values, and a series takes one.")
    return rewritten
