"""The reference of config keys, made from the models' fields, for the manual and for `--help`.

Update the manual's page with: python -m trainbench.config.keys > docs/reference/keys.md
"""

import fnmatch
import inspect
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import PydanticUndefined, to_jsonable_python

from trainbench.config import (
    accept,
    bench,
    benchmark,
    data,
    engine,
    inference,
    launcher,
    predict,
    schema,
    study,
    units,
)
from trainbench.config.compose import compose, compose_inference
from trainbench.config.folders import config_files
from trainbench.config.model import WORKLOAD, ModelKeys
from trainbench.config.optimizer import Optimizer
from trainbench.core.importing import TARGET, resolve

INTRODUCTION = """\
# Keys

<!-- Made by `python -m trainbench.config.keys > docs/reference/keys.md`. Edit the models. -->

Set a key on the command line as `KEY=VALUE`, or in a [config file](config.md). The bundled files
set many keys, so a default here applies only if the chosen files do not set that key.
"""
# Each model's heading, and the prefix of its keys. Other models are listed within their parent.
SECTIONS: dict[type, tuple[str, str]] = {
    launcher.JobConfig: ("Nodes and results", ""),
    schema.Config: ("A series", ""),
    benchmark.BaseBenchmark: ("Every benchmark", "benchmark."),
    benchmark.BuiltIn: ("A benchmark with a workload", "benchmark."),
    ModelKeys: ("A benchmark with a Transformers model", "benchmark."),
    Optimizer: ("Optimiser", "benchmark.optimizer."),
    engine.DeepSpeed: ("DeepSpeed", "benchmark.deepspeed."),
    benchmark.Wrapped: ("A benchmark that wraps a command", "benchmark."),
    benchmark.Target: ("Target", "benchmark.target."),
    data.Data: ("Data", "benchmark.data."),
    launcher.BaseLauncher: ("Every launcher", "launcher."),
    launcher.Slurm: ("Slurm", "launcher."),
    launcher.Ray: ("Ray", "launcher."),
    bench.ShortKeys: ("`bench`: what is measured", ""),
    bench.Procedure: ("`bench`: how it is measured", ""),
    accept.AcceptOptions: ("`accept`", ""),
    study.Net: ("`net`", "net."),
    study.Scale: ("`scale`", "scale."),
    inference.Inference: ("`infer`", ""),
    inference.System: ("Every inference system", "system."),
    inference.Limit: ("The SLO", "limit."),
    inference.Price: ("Prices", "price."),
    inference.Loads: ("`infer quick`", ""),
    inference.WhatIf: ("`infer what-if`", ""),
    predict.Question: ("`predict`", ""),
}
# Hydra's config groups, which choose a file and are not fields of a model.
GROUPS = {
    "benchmark": ("llama_tiny", "A file in `benchmark/`, or a list of them for a suite."),
    "deepspeed": ("", "`zero0` to `zero3`, which set the ZeRO stage."),
    "launcher": ("local", "Or `slurm`, `pyxis`, `apptainer`, `ray`, `ray_on_slurm`, `kuberay`."),
    "system": ("embedding", "Or `language`, `vision`, `speech`, `endpoint`, or a file of yours."),
    "preset": ("", "An inference benchmark, such as `llama3.1-8b`; see presets.md."),
}
# Every command that starts a job takes these, although they are no part of its config.
LABELS = {
    "name": "The job's name in MLflow and in `history`, by default that of its folder.",
    "tags.KEY": "A tag by which to find the job, such as `tags.branch=main`.",
}
HELP_PATTERNS = {
    "run": "benchmark deepspeed runs seed rcp benchmark.global_batch_size nodes procs_per_node out",
    "generate": "benchmark benchmark.global_batch_size runs nodes procs_per_node out",
    "bench": "model benchmark seq_len micro_batch steps repeats tune deepspeed "
    "benchmark.global_batch_size nodes procs_per_node out",
    "net": "net.* nodes procs_per_node out",
    "scale": "scale.* benchmark deepspeed benchmark.global_batch_size nodes procs_per_node out",
    "doctor": "benchmark nodes procs_per_node",
    "accept": "duration expected storage tolerance benchmark nodes procs_per_node out",
    "infer": "system preset dataset.path scenario limit.* qps duration_s traffic.data "
    "traffic.trace system.serve system.max_batch price.hourly out",
    "quick": "concurrency qps duration_s system system.serve preset limit.* traffic.data "
    "traffic.prompt_tokens traffic.output_tokens price.hourly out",
}
COMMON_PATTERNS = "device tracking launcher launcher.partition launcher.gpus_per_node launcher.env"
COMMON_PATTERNS += " name tags.KEY"
NOT_SET_BY_USERS = {"origins", "preset", "user_files"}
TYPE_NAMES: list[tuple[Any, str]] = [
    *[(bool, "boolean"), (int, "integer"), (float, "number"), (str, "text"), (Path, "path")],
    *[(units.Size, "size"), (units.Rate, "bandwidth"), (launcher.Words, "command line")],
    *[(inference.Lengths, "length or range"), (dict, "mapping")],
    *[
        (predict.NodeRate, "bandwidth of a node"),
        (predict.Latency, "time"),
        (accept.Duration, "time"),
    ],
]
MOCKED_PREFIXES = (
    *("deepspeed", "diffusers", "peft", "pycocotools", "safetensors", "scipy", "torch"),
    *("transformers", "trainbench.training"),
)


class Key(NamedTuple):
    name: str
    type: str
    default: str
    description: str


def keys_of(owner: Any, prefix: str) -> Iterator[Key]:
    """The keys of a model or of a class's constructor, without those of other sections."""
    for name, annotation, field in _fields_of(owner):
        nested = next(_models_in(annotation), None)
        if name in NOT_SET_BY_USERS:
            continue
        if nested is None:
            columns = _type_name(annotation), _default_of(field), field.description or ""
            yield Key(prefix + (field.alias or name), *columns)
        elif SECTIONS.keys().isdisjoint(nested.__mro__):
            index = {list: "[]", dict: ".NAME"}.get(get_origin(annotation), "")
            yield from keys_of(nested, f"{prefix}{name}{index}.")


def keys_in_help(command: str) -> list[Key]:
    """The keys that a command's `--help` shows."""
    if command == "predict":
        return list(keys_of(predict.Question, ""))
    other_config = schema.Config if command in ("infer", "quick") else inference.Inference
    own_keys = keys_of(inference.Loads, "") if command == "quick" else ()
    keys = {key.name: key for key in (*_group_keys(), *own_keys)}
    for model, (_, prefix) in SECTIONS.items():
        if model is not other_config:
            for key in keys_of(model, prefix):
                keys.setdefault(key.name, key)
    keys = {key.name: key for key in _label_keys()} | keys
    patterns = f"{HELP_PATTERNS[command]} {COMMON_PATTERNS}".split()
    return [keys[name] for pattern in patterns for name in fnmatch.filter(keys, pattern)]


def _group_keys() -> list[Key]:
    return [Key(name, "name", *columns) for name, columns in GROUPS.items()]


def _label_keys() -> list[Key]:
    return [Key(name, "text", "", description) for name, description in LABELS.items()]


def _fields_of(owner: Any) -> Iterator[tuple[str, Any, FieldInfo]]:
    if not issubclass(owner, BaseModel):
        parameters = dict(inspect.signature(owner).parameters)
        parameters.pop("sampling", None)  # a system gets this from the job's own keys
        for name, parameter in parameters.items():
            annotation, default = parameter.annotation, parameter.default
            default = PydanticUndefined if default is parameter.empty else default
            yield name, annotation, FieldInfo.from_annotated_attribute(annotation, default)
        return
    # Skip inherited fields if the base class has its own table, as every base of a workload has.
    bases = [base for base in owner.__mro__[1:] if base in SECTIONS or owner not in SECTIONS]
    listed = {name for base in bases for name in get_type_hints(base)}
    annotations = get_type_hints(owner, include_extras=True)
    for name, field in owner.model_fields.items():
        if name not in listed or name in inspect.get_annotations(owner):
            yield name, annotations[name], field


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


def _type_name(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    for known, name in TYPE_NAMES:
        if known in (annotation, origin):
            return name
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin is list:
        return f"list of {_type_name(arguments[0])}"
    if origin is tuple:
        return f"{len(arguments)} × {_type_name(arguments[0])}"  # noqa: RUF001
    # What remains is `Annotated[X, ...]` or `X | None`.
    return _type_name(arguments[0])


def _default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = to_jsonable_python(field.get_default(call_default_factory=True))
    return "" if value in (None, [], {}) else json.dumps(value).replace('"', "")


def page() -> str:
    """The manual's page. It imports every bundled workload and inference system."""
    parts = [INTRODUCTION, _table("## Choosing files", _group_keys())]
    parts.append(_table("## Labels", _label_keys()))
    for model, (title, prefix) in SECTIONS.items():
        parts.append(_table(f"## {title}", list(keys_of(model, prefix))))
    names = [file.split("/") for file in config_files([])]
    workloads = {
        name: compose([f"benchmark={name}"]).built_in.workload[TARGET]
        for group, name in names
        if group == "benchmark"
    }
    workloads["benchmark.model"] = WORKLOAD
    parts += ["## Workload options\n", *_class_tables(workloads, "benchmark.workload.")]
    systems = {
        name: _class_of(compose_inference([f"system={name}"]).system)
        for group, name in names
        if group == "system"
    }
    task = Key("system.task", "text", "required", "A Transformers model's task; see inference.md.")
    parts += [_table("## Inference system options", [task]), *_class_tables(systems, "system.")]
    return "\n".join(parts)


def _class_of(system: inference.System) -> str:
    if system.target != inference.TRANSFORMERS:
        return system.target
    tasks, _ = resolve({TARGET: f"{system.target.rpartition('.')[0]}.TASKS"})
    return str(tasks[system.options["task"]])


def _class_tables(targets: dict[str, str], prefix: str) -> Iterator[str]:
    """A table for each class that declares options, headed by the config files that use it."""
    files_by_class = defaultdict(list)
    for name, target in targets.items():
        chosen_class, _ = resolve({TARGET: target})
        for owner in reversed(chosen_class.__mro__):
            declares_options = issubclass(owner, BaseModel) or "__init__" in vars(owner)
            if declares_options and owner.__module__.startswith("trainbench"):
                files_by_class[owner].append(f"`{name}`")
    for owner, names in files_by_class.items():
        if keys := list(keys_of(owner, prefix)):
            yield _table(f"### {owner.__name__}\n\nFor {', '.join(names)}.", keys)


def _table(heading: str, keys: list[Key]) -> str:
    rows = [f"| `{key.name}` | {key.type} | {key.default} | {key.description} |\n" for key in keys]
    return (
        f"{heading}\n\n| Key | Type | Default | Description |\n|---|---|---|---|\n{''.join(rows)}"
    )


class _MockImporter(MetaPathFinder, Loader):
    """Mocks the workloads' libraries, so that the page can be made without every extra."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name.startswith(MOCKED_PREFIXES):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> Any:
        from unittest.mock import MagicMock

        return MagicMock(__path__=[])

    def exec_module(self, module: Any) -> None:
        pass


if __name__ == "__main__":
    sys.meta_path.insert(0, _MockImporter())
    print(page(), end="")
