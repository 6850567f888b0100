"""Importing by name: the objects in configs, plug-ins, and the optional model libraries."""

import inspect
import pkgutil
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainbench.core.errors import BadInput, did_you_mean

TARGET = "_target_"
# The packages of each pip extra, which is named after the module in `workloads` that needs them.
EXTRAS = {
    "dlrm": ["torchmetrics"],
    "flux": ["diffusers", "pyarrow"],
    "lora": ["peft", "pyarrow"],
    "retinanet": ["torchvision", "pycocotools", "PIL"],
    "rgat": ["torch_geometric"],
}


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


def construct(
    target: str,
    options: Mapping[str, Any],
    section: str,
    offered: Mapping[str, Any] | None = None,
    other_keys: Collection[str] = (),
) -> Any:
    """Call what a config's section names, with its keys and those `offered` that it asks for."""
    factory, _ = resolve({TARGET: target})
    parameters = inspect.signature(factory).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if not takes_any and (unknown := options.keys() - parameters.keys()):
        hint = did_you_mean(name := min(unknown), [*parameters, *other_keys])
        raise BadInput(f"Unknown key {section}.{name}: {target} does not take it.{hint}")
    wanted = {name: value for name, value in (offered or {}).items() if name in parameters}
    return factory(**wanted | dict(options))


@cache
def plugins(group: str) -> dict[str, str]:
    """The `module:Class` of each entry point in the group, by name. Nothing is imported."""
    return {entry.name: entry.value for entry in entry_points(group=group)}


def extra_of(workload: str) -> str | None:
    """The extra that a workload needs, given the workload's dotted name."""
    module = workload.removeprefix("trainbench.workloads.").partition(".")[0]
    return module if module in EXTRAS and workload.startswith("trainbench.") else None


def install_command(extra: str) -> str:
    return f"pip install '.[{extra}]'"


def is_installed(extra: str) -> bool:
    return all(find_spec(package) for package in EXTRAS[extra])


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Wrap the imports of an extra's packages, so that a failure says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise BadInput(
            f"This benchmark needs the package {error.name}. In the checkout, run: "
            f"{install_command(extra)}"
        ) from error
    except (ImportError, RuntimeError) as error:
        raise BadInput(
            f"The packages of the extra {extra} are installed, but do not import: {error}. "
            "Install builds of them that match this torch."
        ) from error
