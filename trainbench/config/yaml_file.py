"""A config file, rewritten so that Hydra reads it as its author means it."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import yaml

from trainbench.config.folders import read_text
from trainbench.config.size import LIMIT, MAX_VALUES, size_of_text
from trainbench.config.text import SHELL_KEYS, holds_text, without_interpolation
from trainbench.core.errors import BadInput

MAX_DEPTH = 32
# Where a group's files are placed in the config, if not under the group's name.
PACKAGES = {"data": "benchmark.data"}
# As null, one of these with nothing under it would erase what it inherits.
SECTIONS = ("benchmark.deepspeed", "system.traffic", "system.limits")
NULLS = ("null", "~", "")
OCTAL_OR_BASE_60 = re.compile(r"0\d+|\d+(:\d+)+")  # YAML 1.1 reads 010 as 8, and 1:30 as 90
HEADER = re.compile(r"(\s*#\s*@.*)*")  # leading comments such as `# @package`, which Hydra reads


def read_yaml(path: Path, group: str) -> str:
    """YAML without aliases, in which every value that is text stands in quotes."""
    text = read_text(path)
    header = match[0] if (match := HEADER.match(text)) else ""
    try:
        events = iter(_without_aliases(yaml.parse(text), path))
        rewritten = [
            event
            for first in events
            for event in _rewritten(first, events, _package(header, group), path)
        ]
    except yaml.MarkedYAMLError as error:
        # Without the line's own text, which may hold a secret.
        marked = (error.context, error.context_mark), (error.problem, error.problem_mark)
        problems = (f"{what} at line {mark.line + 1}" for what, mark in marked if what and mark)
        raise BadInput(f"{path} is not valid YAML: {', '.join(problems)}.") from None
    except yaml.YAMLError as error:
        raise BadInput(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from None
    if sum(isinstance(event, yaml.DocumentStartEvent) for event in rewritten) > 1:
        raise BadInput(f"{path} holds several YAML documents. Remove the --- between them.")
    return f"{header}\n{yaml.emit(rewritten)}"


def _package(header: str, group: str) -> str:
    stated = re.search(r"#\s*@package\s+(\S+)", header)
    if not stated or stated[1] == "_group_":
        return PACKAGES.get(group, group)
    return stated[1].removeprefix("_global_").lstrip(".")


def _without_aliases(events: Iterable[yaml.Event], path: Path) -> list[yaml.Event]:
    """Each alias is replaced by a copy, since its value may be text here and a number there."""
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
        size += sum(size_of_text(getattr(one, "value", "")) for one in added)
        if len(starts) > MAX_DEPTH:
            raise BadInput(f"{path} has over {MAX_DEPTH} levels.")
        if size > MAX_VALUES:
            raise BadInput(f"{path} is too large once its aliases are expanded. {LIMIT}")
    return expanded


def _rewritten(
    first: yaml.Event, rest: Iterator[yaml.Event], key: str, path: Path, *, in_list: bool = False
) -> Iterator[yaml.Event]:
    """The events of the value that starts with `first`. The result is in block style."""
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
    elif key in SECTIONS and not first.value and not first.style:
        yield from (yaml.MappingStartEvent(None, None, True), yaml.MappingEndEvent())
    elif SHELL_KEYS.fullmatch(key) and "${" in first.value:
        yield _quoted(without_interpolation(first.value))
    else:
        is_text = holds_text(key) and (in_list or first.value not in NULLS)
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
        yield _scalar(name, is_text=holds_text(key))  # a variable may be named NO or ON
        yield from _rewritten(next(events), events, f"{key}.{name.value}".lstrip("."), path)
    yield name


def _scalar(event: yaml.ScalarEvent, *, is_text: bool) -> yaml.ScalarEvent:
    if not event.tag and (event.style or is_text or OCTAL_OR_BASE_60.fullmatch(event.value)):
        return _quoted(event.value)
    return yaml.ScalarEvent(None, event.tag, event.implicit, event.value)


def _quoted(text: str) -> yaml.ScalarEvent:
    return yaml.ScalarEvent(None, None, (False, True), text, style='"')
