"""Validation errors as one message in the user's terms."""

from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from trainbench.core.errors import did_you_mean

SHOWN = 5


def describe(error: ValidationError, model: type[BaseModel], page: str) -> str:
    # A misspelt key also leaves the right one missing, so it comes first.
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    return " ".join(_describe(problem, model, page) for problem in problems[:SHOWN])


def _describe(problem: Any, model: type[BaseModel], page: str) -> str:
    path, kind = [str(part) for part in problem["loc"]], ""
    if path[:1] == ["launcher"] and len(path) > 1:
        kind = f" for the {path.pop(1)} launcher"
    if path[:1] == ["benchmark"] and len(path) > 1 and path.pop(1) == "command":
        kind = " for a benchmark that wraps a command"
    key = ".".join(path)
    if problem["type"] == "extra_forbidden":
        value = problem["input"]
        while isinstance(value, dict) and value:
            inner, value = next(iter(value.items()))
            key += f".{inner}"
        known = sorted(set(_keys(model)) - {key})
        moved = [name for name in known if name.endswith(f".{key}")]
        hint = f" Did you mean {moved[0]}?" if moved else did_you_mean(key, known)
        return f"Unknown key {key}{kind}.{hint or f' docs/{page}.md lists the keys.'}"
    if problem["type"] == "missing":
        return f"{key} is missing. Add it to the config file."
    if problem["type"].startswith("union_tag"):
        return "The launcher's file needs a kind. Start it with `defaults: [slurm]`, ray or local."
    if problem["type"] == "value_error":
        return f"{key or 'config'}: {problem['ctx']['error']}."
    wanted = problem["msg"].replace("Input should", "it should", 1)
    return f"{key} is {repr(problem['input'])[:80]}, but {wanted[0].lower()}{wanted[1:]}."


def _keys(annotation: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from _keys(field.annotation, f"{prefix}{name}.")
    for argument in get_args(annotation):
        yield from _keys(argument, prefix)
