"""Finds the launchers and kinds of job that other packages register as entry points."""

from functools import cache
from importlib.metadata import entry_points


@cache
def plugins(group: str) -> dict[str, str]:
    """The `module:Class` of each entry point in the group, by name. Nothing is imported."""
    return {entry.name: entry.value for entry in entry_points(group=group)}
