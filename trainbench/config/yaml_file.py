"""Preparing a YAML config for Hydra, so that text stays text and its size stays bounded.

Left alone, YAML reads `1.10` as a number and `NO` as false, OmegaConf reads a shell's `${NAME}` as
an interpolation, and a few nested aliases or interpolations can expand to billions of values.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import yaml
from pydantic import BaseModel

from trainbench.config.folders import read_text
from trainbench.config.inference import Inference
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput

MAX_DEPTH = 32
# Where a group's files are placed in the config, if not under the group's name.
PACKAGES = {"data": "benchmark.data"}
# If one of these is empty it becomes {}, because YAML's null would erase the inherited keys.
INHERITED_SECTIONS = ("benchmark.deepspeed", "system.traffic", "system.limits")
NULLS = ("null", "~", "")
OCTAL_OR_BASE_60 = re.compile(r"0\d+|\d+(:\d+)+")  # YAML 1.1 reads 010 as 8, and 1:30 as 90
HEADER = re.compile(r"(\s*#\s*@.*)*")  # leading comments such as `# @package`, which Hydra reads

# In the values of these keys, ${NAME} is a shell variable and not an interpolation.
SHELL_KEYS = re.compile(
    r"launcher\.(setup|before_run|after_run|clear_cache|power\.(start|stop))|system\.serve"
    r"|benchmark\.(command\.run|hyperparameters\..+)"
)
# Text keys that the models do not declare, such as the options of an inference system.
UNDECLARED_TEXT_KEYS = re.compile(
    r"system\.(reference\.)?(model|url|serve|api_key_env)|system\.traffic\.(data|trace)"
    r"|system\.accuracy\.reference_run|benchmark\.command"
)
# These text keys sound like switches. `save: false` must be an error, not a folder named false.
SWITCH_LIKE_KEYS = {"benchmark.save", "launcher.clear_cache"}

MAX_VALUES = 20_000
CHARACTERS_PER_VALUE = 100
SIZE_LIMIT = f"A config may have at most {MAX_VALUES:,} keys and values."
# The key that an interpolation names, also as the argument of a resolver such as oc.select.
REFERENCE = re.compile(r"""(?<!\\)\$\{\s*(?:oc\.(?!env)[\w.]+:\s*["']?)?(\.*)([\w.\[\]-]+)""")

KeyPath = tuple[str, ...]  # the keys that lead to a value


def read_yaml(path: Path, group: str) -> str:
    """The file as YAML in which aliases are expanded and every text value is quoted."""
    text = read_text(path)
    header = match[0] if (match := HEADER.match(text)) else ""
    try:
        events, package = iter(_without_aliases(yaml.parse(text), path)), _package(header, group)
        rewritten = [new for first in events for new in _rewritten(first, events, package, path)]
    except yaml.MarkedYAMLError as error:
        # The message and its cause leave out the text of the line, which may contain a secret.
        marked = (error.context, error.context_mark), (error.problem, error.problem_mark)
        problems = (f"{what} at line {mark.line + 1}" for what, mark in marked if what and mark)
        raise BadInput(f"{path} is not valid YAML: {', '.join(problems)}.") from None
    except yaml.YAMLError as error:
        raise BadInput(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from None
    if sum(isinstance(event, yaml.DocumentStartEvent) for event in rewritten) > 1:
        raise BadInput(f"{path} contains several YAML documents. Remove the --- between them.")
    return f"{header}\n{yaml.emit(rewritten)}"


def _package(header: str, group: str) -> str:
    stated = re.search(r"#\s*@package\s+(\S+)", header)
    if not stated or stated[1] == "_group_":
        return PACKAGES.get(group, group)
    return stated[1].removeprefix("_global_").lstrip(".")


def _without_aliases(events: Iterable[yaml.Event], path: Path) -> list[yaml.Event]:
    """Copy the value of each alias, since it may be text at one key and a number at another."""
    expanded: list[yaml.Event] = []
    anchors: dict[str | None, slice] = {}
    starts, size = [], 0
    for event in events:
        if not isinstance(event, yaml.AliasEvent):
            added = [event]
        elif event.anchor in anchors:
            added = expanded[anchors[event.anchor]]
        else:
            raise BadInput(f"{path} uses the alias *{event.anchor} before its value is complete.")
        if isinstance(event, yaml.CollectionStartEvent | yaml.ScalarEvent):
            starts.append((event.anchor, len(expanded)))
        expanded += added
        if isinstance(event, yaml.CollectionEndEvent | yaml.ScalarEvent):
            anchor, start = starts.pop()
            anchors[anchor] = slice(start, len(expanded))
        size += sum(_size_of_text(getattr(item, "value", "")) for item in added)
        if len(starts) > MAX_DEPTH:
            raise BadInput(f"{path} has over {MAX_DEPTH} levels.")
        if size > MAX_VALUES:
            raise BadInput(f"{path} is too large once its aliases are expanded. {SIZE_LIMIT}")
    return expanded


def _rewritten(
    first: yaml.Event, rest: Iterator[yaml.Event], key: str, path: Path, *, in_list: bool = False
) -> Iterator[yaml.Event]:
    """The parser events of the value that starts with `first`, in block style with text quoted."""
    if isinstance(first, yaml.SequenceStartEvent):
        yield yaml.SequenceStartEvent(None, first.tag, first.implicit)
        while not isinstance(item := next(rest), yaml.SequenceEndEvent):
            yield from _rewritten(item, rest, key, path, in_list=True)
        yield item
    elif isinstance(first, yaml.MappingStartEvent):
        yield yaml.MappingStartEvent(None, first.tag, first.implicit)
        yield from _entries(rest, key, path)
    elif not isinstance(first, yaml.ScalarEvent):
        yield first
    elif key in INHERITED_SECTIONS and not first.value and not first.style:
        yield from (yaml.MappingStartEvent(None, None, True), yaml.MappingEndEvent())
    elif SHELL_KEYS.fullmatch(key) and "${" in first.value:
        yield _quoted(without_interpolation(first.value))
    else:
        is_text = is_text_key(key) and (in_list or first.value not in NULLS)
        yield _scalar(first, is_text=is_text)


def _entries(events: Iterator[yaml.Event], key: str, path: Path) -> Iterator[yaml.Event]:
    seen = set()
    while not isinstance(name := next(events), yaml.MappingEndEvent):
        where = f"{path}, line {name.start_mark.line + 1 if name.start_mark else 1}"
        if not isinstance(name, yaml.ScalarEvent):
            raise BadInput(f"{where}: a key must be a name. Put text with braces in quotes.")
        if name.value == "<<":  # merges other mappings into this one
            yield _scalar(name, is_text=False)
            yield from _rewritten(next(events), events, key, path)
            continue
        if name.value in seen:
            raise BadInput(f"{where}: duplicate key {name.value}. Keep one.")
        seen.add(name.value)
        yield _scalar(name, is_text=is_text_key(key))  # a variable may be named NO or ON
        yield from _rewritten(next(events), events, f"{key}.{name.value}".lstrip("."), path)
    yield name


def _scalar(event: yaml.ScalarEvent, *, is_text: bool) -> yaml.ScalarEvent:
    if not event.tag and (event.style or is_text or OCTAL_OR_BASE_60.fullmatch(event.value)):
        return _quoted(event.value)
    return yaml.ScalarEvent(None, event.tag, event.implicit, event.value)


def _quoted(text: str) -> yaml.ScalarEvent:
    return yaml.ScalarEvent(None, None, (False, True), text, style='"')


def is_text_key(key: str) -> bool:
    """Whether the key's value, or each item of it, is text. Keys have no list indices."""
    declared = _declared_text_keys()
    return (
        key in declared
        or key.rpartition(".")[0] in declared  # an entry of a mapping such as launcher.env
        or bool(UNDECLARED_TEXT_KEYS.fullmatch(key))
    )


def without_interpolation(text: str) -> str:
    """The text, escaped so that OmegaConf does not read ${...} in it as an interpolation."""
    # Backslashes are special only in front of ${, so only those are doubled.
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text)


@cache
def _declared_text_keys() -> set[str]:
    types = defaultdict(set)
    for key, kind in (*_types_by_key(Config), *_types_by_key(Inference)):
        types[key].add(kind)
    # An optional section, such as `dataset`, has only NoneType here, and its keys are not text.
    kinds = {key: found - {NoneType} for key, found in types.items()}
    text_keys = {key for key, found in kinds.items() if found and found <= {str, Path}}
    return text_keys - SWITCH_LIKE_KEYS


def _types_by_key(annotation: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        yield from _types_by_key(arguments[0], key)
    elif origin in (dict, list, tuple, Union, UnionType):
        for argument in arguments:
            yield from _types_by_key(argument, key)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield from _types_by_key(field.annotation, f"{key}.{name}".lstrip("."))
    else:
        yield key, annotation


def _size_of_text(text: str) -> int:
    """Long text counts as several values."""
    return 1 + len(text) // CHARACTERS_PER_VALUE


def check_interpolations(tree: Any) -> None:
    """Refuse an unresolved config that would be too large once it is resolved."""
    values = dict(_values_by_key_path(tree, ()))
    sizes: dict[KeyPath, int] = {}

    def size_at(place: KeyPath) -> int:
        if place not in sizes:
            sizes[place] = 0  # stops the recursion in a cycle, which OmegaConf reports later
            value = values[place]
            if isinstance(value, dict | list):
                size = 1 + sum(size_at((*place, name)) for name in _children(value))
            else:
                size = _size_of_text(str(value)) + sum(map(size_at, referred_to(place)))
            if size > MAX_VALUES:
                raise BadInput(
                    f"{'.'.join(place) or 'The config'} is too large once its interpolations are "
                    f"resolved. {SIZE_LIMIT}"
                )
            sizes[place] = size
        return sizes[place]

    def referred_to(place: KeyPath) -> list[KeyPath]:
        targets = []
        for dots, key in REFERENCE.findall(str(values[place])):
            target = (*place[: -len(dots)], *re.findall(r"[\w-]+", key))
            while target not in values:  # the rest of the key is behind another interpolation
                target = target[:-1]
            targets.append(target)
        return targets

    try:
        size_at(())
    except RecursionError as error:
        raise BadInput("The config has too long a chain of interpolations.") from error


def _children(value: dict[Any, Any] | list[Any]) -> dict[str, Any]:
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {str(name): inner for name, inner in items}


def _values_by_key_path(value: Any, place: KeyPath) -> list[tuple[KeyPath, Any]]:
    found = [(place, value)]
    if isinstance(value, dict | list):
        for name, inner in _children(value).items():
            found += _values_by_key_path(inner, (*place, name))
    return found
