"""Finds how many of the latest results share one system and the same settings.

Only those are pooled. After an upgrade, the slower nights before it would hide a regression.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from trainbench.compare.members import Members
from trainbench.compare.pair import changes_between
from trainbench.compare.same_work import unlisted_changes
from trainbench.config.file_kinds import is_script
from trainbench.config.identity import INCIDENTAL, is_under
from trainbench.config.variables import PER_JOB
from trainbench.jobs.plan import AMENDABLE
from trainbench.tracking.labels import TAGS

# These are expected to differ from night to night, or cannot change a measurement.
OF_ONE_NIGHT = (
    *("host", "hosts", "commit", "tags", "trainbench", "price", "submission"),
    *(f"benchmark.{key}" for key in INCIDENTAL),
    *(f"launcher.{key}" for key in AMENDABLE if key not in ("partition", "constraint")),
)


def unbroken_run(
    nights: Sequence[Members], tags: Sequence[Mapping[str, str]]
) -> tuple[int, list[str]]:
    """How many nights, newest first, match the newest, and in what the next one differs."""
    # A tag that never repeats a value, such as a build number, does not name a system.
    counts = Counter(tag for of_night in tags for tag in of_night.items())
    lasting = {key for (key, _), count in counts.items() if count > 1}
    for index, night in enumerate(nights[1:], start=1):
        shared = sorted(lasting & tags[0].keys() & tags[index].keys())
        names = _differences(night, nights[0])
        names += [TAGS + key for key in shared if tags[index][key] != tags[0][key]]
        if names:
            return index, names
    return len(nights), []


def _differences(older: Members, newest: Members) -> list[str]:
    names = set()
    for member, (side, *_) in newest.sides.items():
        for other in older.sides.get(member, []):
            names |= {change.what for change in changes_between(other, side)}
            # A CI service sets new variables each night, so only those that the code names count.
            names |= {key for key, *_ in unlisted_changes(other, side) if key[0] != "$"}
    return sorted(filter(_is_part_of_setup, names))


def _is_part_of_setup(name: str) -> bool:
    """Scripts are not, since edits to the user's code are what many nightly jobs test."""
    variable = name.rpartition(".")[2].removeprefix("$")
    return not (
        is_under(name, OF_ONE_NIGHT) or PER_JOB.fullmatch(variable) or is_script(Path(name))
    )
