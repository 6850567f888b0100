"""A limit on how large a config grows. A few nested references can stand for billions of values."""

import re
from typing import Any

from trainbench.core.errors import BadInput

MAX_VALUES = 20_000
CHARACTERS_PER_VALUE = 100
LIMIT = f"A config holds at most {MAX_VALUES:,} keys and values."
# The key that an interpolation names, also as the argument of a resolver such as oc.select.
REFERENCE = re.compile(r"""(?<!\\)\$\{\s*(?:oc\.(?!env)[\w.]+:\s*["']?)?(\.*)([\w.\[\]-]+)""")

Place = tuple[str, ...]


def size_of_text(text: str) -> int:
    return 1 + len(text) // CHARACTERS_PER_VALUE


def check_interpolations(tree: Any) -> None:
    """Refuse an unresolved config that would be too large once it is resolved."""
    values = dict(_values_by_place(tree, ()))
    sizes: dict[Place, int] = {}

    def size_at(place: Place) -> int:
        if place not in sizes:
            sizes[place] = 0  # ends a cycle, which OmegaConf then reports
            value = values[place]
            if isinstance(value, dict | list):
                size = 1 + sum(size_at((*place, name)) for name in _children(value))
            else:
                size = size_of_text(str(value)) + sum(map(size_at, referred_to(place)))
            if size > MAX_VALUES:
                raise BadInput(
                    f"{'.'.join(place) or 'The config'} is too large once its interpolations are "
                    f"resolved. {LIMIT}"
                )
            sizes[place] = size
        return sizes[place]

    def referred_to(place: Place) -> list[Place]:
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


def _values_by_place(value: Any, place: Place) -> list[tuple[Place, Any]]:
    found = [(place, value)]
    if isinstance(value, dict | list):
        for name, inner in _children(value).items():
            found += _values_by_place(inner, (*place, name))
    return found
