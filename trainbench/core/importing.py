"""Objects named in configs, as `package.module.Name`."""

import pkgutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trainbench.core.errors import BadInput

TARGET = "_target_"


def make_importable(sources: Mapping[str, str], folder: Path) -> None:
    """Write the user's Python files to a scratch folder, and put that first on the path."""
    for name, text in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    sys.path.insert(0, str(folder))


@contextmanager
def hiding(module: str) -> Iterator[None]:
    """Make a module that is not yet loaded look absent."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault(module, None)
    try:
        yield
    finally:
        if modules[module] is None:
            del modules[module]


def resolve(spec: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The object that a config mapping names, and its other keys as arguments."""
    arguments = dict(spec)
    name = arguments.pop(TARGET)
    module, _, attribute = name.rpartition(".")
    try:
        return pkgutil.resolve_name(f"{module}:{attribute}"), arguments
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise BadInput(
            f"Cannot import {name}: {error}. Put its module in the config folder, or install it."
        ) from error
