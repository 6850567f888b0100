"""The base classes of every config and stored format, and helpers for nested mappings."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import to_jsonable_python

from trainbench.core.errors import BadInput, NewerFormat
from trainbench.core.files import write_atomically

UPGRADE = "upgrade trainbench"


class InvalidReplacement(Exception):
    """A bug: our own code gave `Frozen.replace` an unknown field or an invalid value."""


class Frozen(BaseModel):
    """An immutable model that refuses unknown fields."""

    # Validators are built on first use, so that a command pays only for the models it touches.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed.

        The new values are validated, and the checks across fields run again. Unchanged fields are
        shared with the original. The user's input must be checked before it gets here.
        """
        model, copy = type(self), self.model_copy(update=changes)
        for name in vars(copy).keys() - model.model_fields.keys():
            del vars(copy)[name]  # a cached property, which may depend on a changed field
        try:
            for name, value in changes.items():
                model.__pydantic_validator__.validate_assignment(copy, name, value)
        except (ValidationError, BadInput) as error:
            raise InvalidReplacement(f"{model.__name__}.replace({', '.join(changes)})") from error
        return copy


class Stored(Frozen):
    """A JSON file that later releases must still open."""

    newest_format: ClassVar[int] = 1
    format: int = 1

    @model_validator(mode="before")
    @classmethod
    def _refuse_newer(cls, fields: Any) -> Any:
        found = fields.get("format") if isinstance(fields, dict) else None
        if isinstance(found, int) and found > cls.newest_format:
            raise ValueError(
                f"it has format {found} and this release reads up to {cls.newest_format}; "
                + UPGRADE
            )
        return fields

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            problem = first_problem(error)
            kind = NewerFormat if problem.endswith(UPGRADE) else BadInput
            raise kind(f"Cannot read {path}: {problem}.") from error

    def save(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json(indent=2) + "\n")


def first_problem(error: ValidationError) -> str:
    """The first error as `key: what is wrong`."""
    problem = error.errors()[0]
    where = ".".join(map(str, problem["loc"]))
    what = problem["msg"].removeprefix("Value error, ")
    return f"{where}: {what}" if where else what


def digest(content: object) -> str:
    """SHA-256 of a value's JSON, whatever the order of its keys."""
    canonical = json.dumps(to_jsonable_python(content), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(canonical.encode()).hexdigest()


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values of nested mappings, each with its dotted key."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Dotted keys and their values as text, without those that are empty."""
    return ((key, str(value)) for key, value in leaves(tree, prefix) if value not in (None, []))


def deep_merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A copy of `base` with `changes` applied at every level of nesting."""
    result = base | changes
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            result[key] = deep_merge(base[key], value)
    return result
