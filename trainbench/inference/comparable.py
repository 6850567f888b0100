"""Whether inference results may stand in one ranking."""

from collections.abc import Mapping, Sequence

from trainbench.core.errors import BadInput

Basis = Mapping[str, str]  # the conditions under which a figure was taken


def differences(bases: Sequence[Basis]) -> dict[str, list[str]]:
    """Each condition that is not the same for all, with the values that it takes."""
    names = dict.fromkeys(name for basis in bases for name in basis)
    values = {name: sorted({basis.get(name, "unknown") for basis in bases}) for name in names}
    return {name: found for name, found in values.items() if len(found) > 1}


def require_comparable(bases: Sequence[Basis], advice: str) -> None:
    if found := differences(bases):
        named = "; ".join(f"{name} ({' / '.join(values)})" for name, values in found.items())
        raise BadInput(f"These results cannot be compared. They differ in {named}. {advice}")
