"""Pins the user's code and files behind a workload, a preparation or a command.

Their `revision` is a hash of their content. It does not depend on where a file lies or on what a
Python module is called. A bundled workload has a revision only if it trains differently than it did
in release 0.2.0.
"""

import ast
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trainbench.config.benchmark import BuiltIn, Wrapped
from trainbench.config.named_files import named_files
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput
from trainbench.core.importing import TARGET
from trainbench.core.models import digest, leaves

# The folders of an absolute path, which are left out so that a project can move.
FOLDERS_OF_A_PATH = re.compile(r"(?<![\w./:}])~?/(?:[^\s/'\"=]+/)+")
# The changes in how bundled workloads train. A key says what a change applies to: a workload class,
# a workload option that is set, or an official benchmark. Its value becomes part of the revision,
# which keeps old results and RCP tables apart from new ones. Never edit or remove an entry.
CHANGES = {
    "Flux": "reference-order-and-evaluation",
    "rgat": "exchanged-features",
    "GptOss": "reference-network",
    "train_files": "shuffled-documents",
}
# A user's workload that imports one of these modules changes along with the class in it.
CHANGED_CLASSES = {
    "trainbench.workloads.deepseek": "DeepSeek",
    "trainbench.workloads.flux": "Flux",
    "trainbench.workloads.gpt_oss": "GptOss",
    "trainbench.workloads.language": "Pretraining",
    "trainbench.workloads.llama": "Llama",
    "trainbench.workloads.rgat": "Rgat",
}


def with_revisions(config: Config, sources: Mapping[str, str], folders: Sequence[Path]) -> Config:
    """Add the revisions that the user has not stated. `sources` are the folders' Python files."""
    benchmark, data = config.benchmark, config.benchmark.data
    folders = [Path(os.path.normpath(folder.absolute())) for folder in folders]
    if data:
        data = data.replace(**_pins_of_object(data.prepare, data.revision, sources, folders))
    if isinstance(benchmark, Wrapped):
        pins = _pins_of_command(benchmark, config.launcher.env, folders)
    else:
        pins = _pins_of_object(benchmark.workload, benchmark.revision, sources, folders)
        if missing := _changes_not_in_revision(benchmark, sources):
            revision = "+".join(filter(None, [pins.get("revision", benchmark.revision), *missing]))
            # RCP tables of release 0.2.0 are matched by format_1_revision, so change that too.
            files = pins["user_files"] and pins["user_files"].replace(format_1_revision=revision)
            pins = {"revision": revision, "user_files": files}
    return config.replace(benchmark=benchmark.replace(data=data, **pins))


def refuse_outdated(benchmark: BuiltIn, sources: Mapping[str, str] | None = None) -> None:
    """Refuse to run a stored plan if its workload now trains differently."""
    if missing := _changes_not_in_revision(benchmark, sources or {}):
        raise BadInput(
            f"{benchmark.name} has changed since this job was planned ({', '.join(missing)}), so "
            "new runs would not belong with it. Finish it with the release of trainbench that "
            "planned it, or start again with another out=."
        )


def _changes_not_in_revision(benchmark: BuiltIn, sources: Mapping[str, str]) -> list[str]:
    target = benchmark.workload_class
    if target.startswith("trainbench."):
        used = {target.rpartition(".")[2]}
    else:
        trees = modules_behind(target, sources).values()
        imported = (name for tree in trees for name in _imports(tree))
        used = {CHANGED_CLASSES[name] for name in imported if name in CHANGED_CLASSES}
    if not used:
        return []
    used |= {key for key, value in benchmark.workload.items() if value}
    if benchmark.ruleset:
        used.add(benchmark.name)
    known = (benchmark.revision or "").split("+")
    return [change for key, change in CHANGES.items() if key in used and change not in known]


def _pins_of_object(
    spec: dict[str, Any] | None, stated: str | None, sources: Mapping[str, str], folders: list[Path]
) -> dict[str, Any]:
    # Bundled classes read only their data set, so they have no files to pin.
    if not spec or spec[TARGET].startswith("trainbench."):
        return {"user_files": None}
    modules = modules_behind(spec[TARGET], sources)
    code = {name: ast.unparse(tree) for name, tree in modules.items()}
    options = [value for key, value in leaves(spec) if key != TARGET]
    texts = [text for one in options for text in _as_list(one) if isinstance(text, str)]
    found = named_files(texts, folders, Path.cwd(), frozen_code=code.values())
    own = {_package_of(name) for name in sources} | {"trainbench"}
    portable_code = (_without_module_paths(tree, own) for tree in modules.values())
    content = [sorted(filter(None, portable_code)), _by_name(found.files)]
    return {
        "revision": stated or (digest(content)[:16] if any(content) else None),
        "user_files": found.replace(
            revision_is_stated=bool(stated),
            has_code=bool(code),
            format_1_revision=stated or (digest(code)[:16] if code else None),
        ),
    }


def _pins_of_command(
    benchmark: Wrapped, launcher_env: Mapping[str, str | None], folders: list[Path]
) -> dict[str, Any]:
    command = benchmark.command
    env = dict.fromkeys(re.findall(r"\$\{?(\w+)", " ".join(command.run)))
    env |= {**launcher_env, **command.env}
    values = {name: os.environ.get(name, "") if v is None else v for name, v in env.items()}
    importable = filter(None, values.get("PYTHONPATH", "").split(os.pathsep))
    folders = [command.workdir, *folders, *(command.workdir / one for one in importable)]
    folders = [Path(os.path.normpath(folder)) for folder in folders]
    texts = [*command.run, *(f"{name}={value}" for name, value in values.items())]
    found = named_files(texts, folders, command.workdir, outputs=benchmark.output_patterns)
    words = without_folders(command.run)
    return {
        "revision": benchmark.revision or digest([words, _by_name(found.files)])[:16],
        "user_files": found.replace(revision_is_stated=bool(benchmark.revision)),
    }


def without_folders(words: Sequence[str]) -> list[str]:
    return [FOLDERS_OF_A_PATH.sub("", word) for word in words]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _by_name(files: Mapping[Path, str]) -> list[tuple[str, str]]:
    return sorted((path.name, fingerprint) for path, fingerprint in files.items())


def _package_of(file: str) -> str:
    return file.removesuffix(".py").partition("/")[0]


def modules_behind(target: str, sources: Mapping[str, str]) -> dict[str, ast.Module]:
    """The module that `target` names and the user's modules that it imports, by file."""
    packages, trees = [target.partition(".")[0]], {}
    for package in packages:  # the list grows as imports are found
        for name, text in sources.items():
            if _package_of(name) == package:
                try:
                    trees[name] = ast.parse(text)
                except SyntaxError as error:
                    raise BadInput(f"{name}, line {error.lineno}: {error.msg}.") from error
                imported = {module.partition(".")[0] for module in _imports(trees[name])}
                packages += sorted(imported - set(packages))
    return trees


def _imports(tree: ast.AST) -> Iterator[str]:
    """The dotted name of everything that is imported, and may be a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def _without_module_paths(tree: ast.Module, own: set[str]) -> str:
    """The code without its comments, and without the paths of the modules that may move."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (
            node.level or str(node.module).partition(".")[0] in own
        ):
            node.module, node.level = None, 1
    return ast.unparse(tree)
