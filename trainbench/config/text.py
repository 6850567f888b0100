"""Which keys hold text. YAML and Hydra must not read their values as numbers or booleans."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel

from trainbench.config.inference import Inference
from trainbench.config.schema import Config

# In these, ${NAME} is a variable of the shell and not an interpolation.
SHELL_KEYS = re.compile(
    r"launcher\.(setup|before_run|after_run|clear_cache)|system\.serve"
    r"|benchmark\.(command\.run|hyperparameters\..+)"
)
# Text that the models do not declare: a system's own options, and what its file holds for others.
UNDECLARED_TEXT_KEYS = re.compile(
    r"system\.(reference\.)?(model|url|serve|api_key_env)|system\.traffic\.(data|trace)"
    r"|system\.accuracy\.reference_run|benchmark\.command"
)
# These read like switches, so `save: false` must be an error and not a folder named false.
NOT_SWITCHES = {"benchmark.save", "launcher.clear_cache"}


def holds_text(key: str) -> bool:
    """Whether the key's value, or each item of it, is text. Keys have no list indices."""
    declared = _declared_text_keys()
    return (
        key in declared
        or key.rpartition(".")[0] in declared  # an entry of a mapping such as launcher.env
        or bool(UNDECLARED_TEXT_KEYS.fullmatch(key))
    )


def without_interpolation(text: str) -> str:
    """Escaped so that OmegaConf resolves it to the text itself."""
    return re.sub(r"(\\+)(\$\{)?|(\$\{)", _escaped, text)


def _escaped(match: re.Match[str]) -> str:
    return (match[1] or "") * 2 + r"\${" if match[0].endswith("{") else match[0]


@cache
def _declared_text_keys() -> set[str]:
    types = defaultdict(set)
    for key, kind in (*_types_by_key(Config), *_types_by_key(Inference)):
        types[key].add(kind)
    return {key for key, kinds in types.items() if kinds <= {str, Path, NoneType}} - NOT_SWITCHES


def _types_by_key(annotation: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        yield from _types_by_key(arguments[0], key)
    elif origin in (dict, list, tuple, Union, UnionType):
        for argument in arguments:
            yield from _types_by_key(argument, key)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield from _types_by_key(field.annotation, f"{key}.{name}".lstrip("."))
    else:
        yield key, annotation
