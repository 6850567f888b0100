"""Base classes of every config and stored format."""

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


class Frozen(BaseModel):
    # Validators are built on first use, so that a command pays only for the models it touches.
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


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
