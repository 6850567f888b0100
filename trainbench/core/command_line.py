"""Reading and filtering overrides as the user typed them, without loading Hydra."""

from collections.abc import Iterable


def split(override: str) -> tuple[str, str]:
    """Split an override into key and value. Hydra's + and ++ make no difference here."""
    key, _, value = override.lstrip("+").partition("=")
    return key, value


def given(overrides: Iterable[str], key: str) -> str | None:
    """The key's last value."""
    return dict(map(split, overrides)).get(key)


def without(overrides: Iterable[str], *keys: str) -> list[str]:
    return [override for override in overrides if split(override)[0] not in keys]
