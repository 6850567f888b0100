"""The overrides of a study: its own options, its axes, and what all points share."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from trainbench.config.overrides import VERBATIM_KEYS, items_of
from trainbench.config.secrets import refuse_secrets_in_overrides
from trainbench.config.text import holds_text
from trainbench.core.command_line import split
from trainbench.core.errors import BadInput

MAX_POINTS = 1000
# A comma in the launcher's other keys is text, as in a list of hosts.
LAUNCHER_AXES = re.compile(r"launcher\.(env\..+|interface)")
FIXED = ("benchmark", "launcher", "device", "tracking")


class Axes(NamedTuple):
    options: dict[str, str]  # the keys under the command's own name
    shared: list[str]
    values: dict[str, list[str]]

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
        elif values := _listed(key, value):
            axes.values[key] = values
        else:
            axes.shared.append(override)
    if fixed := next((key for key in FIXED if key in axes.values), None):
        raise BadInput(f"A study has one {fixed}. Run one study for each.")
    if math.prod(map(len, axes.values.values())) > MAX_POINTS:
        raise BadInput(f"The axes give more than {MAX_POINTS:,} points. Split the study.")
    return axes


def _listed(key: str, value: str) -> list[str]:
    if VERBATIM_KEYS.fullmatch(key) and not LAUNCHER_AXES.fullmatch(key):
        return []
    if holds_text(key) and not value.startswith("range("):
        # Hydra would turn 1.10 into 1.1.
        choice = re.fullmatch(r"choice\((.+)\)", value)
        items = items_of(choice[1] if choice else value)
        return list(dict.fromkeys(items)) if choice or len(items) > 1 else []
    try:
        parsed = OverridesParser.create().parse_override(f"{key}={value}")
        if not parsed.is_sweep_override():
            return []
        values = list(dict.fromkeys(islice(parsed.sweep_string_iterator(), MAX_POINTS + 1)))
    except (HydraException, RecursionError):
        return []  # composing says what is wrong with it
    if not values:
        raise BadInput(f"{key}={value} has no values.")
    return values
