"""Checks that results were measured under the same conditions, and so can be compared."""

from collections.abc import Mapping, Sequence

from trainbench.core.errors import BadInput


def differences(results: Sequence[Mapping[str, str]]) -> dict[str, list[str]]:
    """Return each condition in which the results differ, with the values that it has."""
    names = dict.fromkeys(name for one in results for name in one)
    values = {name: sorted({one.get(name, "unknown") for one in results}) for name in names}
    return {name: found for name, found in values.items() if len(found) > 1}


def require_comparable(results: Sequence[Mapping[str, str]], advice: str) -> None:
    if found := differences(results):
        named = "; ".join(f"{name} ({' / '.join(values)})" for name, values in found.items())
        raise BadInput(f"These results cannot be compared. They differ in {named}. {advice}")
