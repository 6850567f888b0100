"""A fingerprint of the user's code behind a workload or a preparation."""

import ast
from collections.abc import Iterator, Mapping
from typing import Any

from trainbench.errors import BadInput
from trainbench.importing import TARGET
from trainbench.models import digest


def revision_of(spec: Any, sources: Mapping[str, str]) -> str | None:
    """Of the module that a spec names and the user's modules that it imports, comments aside."""
    if not isinstance(spec, dict):
        return None
    modules, code = [str(spec.get(TARGET)).partition(".")[0]], {}
    for module in modules:
        for name, text in sources.items():
            if name.removesuffix(".py").partition("/")[0] == module:
                try:
                    tree = ast.parse(text)
                except SyntaxError as error:
                    raise BadInput(f"{name}, line {error.lineno}: {error.msg}.") from None
                code[name] = ast.unparse(tree)
                modules += sorted(set(_imports(tree)) - set(modules))
    return digest(code)[:16] if code else None


def _imports(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]
