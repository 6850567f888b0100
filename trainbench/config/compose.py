"""Composing config files and command-line overrides, with Hydra, into validated models."""

import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

import hydra
import yaml
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from trainbench.config.deepspeed import import_deepspeed_file, sync_with_extra
from trainbench.config.folders import INFERENCE_CHOICES, config_files, python_sources, read_text
from trainbench.config.inference import Inference, Limits
from trainbench.config.launcher import JobConfig, Resources
from trainbench.config.overrides import Overrides, parse_overrides
from trainbench.config.revision import with_revisions
from trainbench.config.schema import Config
from trainbench.config.secrets import refuse_secrets
from trainbench.config.wrapped import complete_wrapped
from trainbench.config.yaml_file import check_interpolations, read_yaml
from trainbench.core.errors import BadInput, did_you_mean
from trainbench.core.files import bundled, expanded
from trainbench.core.models import deep_merge, leaves
from trainbench.core.redaction import redact

DEFAULT_BENCHMARK = "llama_tiny"
ANY_MODEL = "causal_lm"
# The fields of ModelKeys, whose module is imported only for a benchmark that has one of them.
MODEL_KEYS = (
    "model",
    "seq_len",
    "text",
    "tokenizer",
    "eval_sequences",
    "attention",
    "trust_remote_code",
)

Model = TypeVar("Model", bound=BaseModel)

DEFAULT_SYSTEM = "embedding"

MAX_PROBLEMS_SHOWN = 5
COMPOSE_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError)


def compose(overrides: Sequence[str], user_folders: Sequence[Path] = ()) -> Config:
    """The config of a training benchmark."""
    files = config_files(user_folders)
    given = parse_overrides(overrides, files)
    if key := next((key for key in MODEL_KEYS if key in given.keys), None):
        raise BadInput(
            f"Unknown key {key}. Write benchmark.{key}=, or put `{key}:` in a benchmark's file, as "
            "docs/how-to/train-on-your-text.md shows."
        )
    # causal_lm.yaml holds defaults for benchmarks to extend. Alone, it needs benchmark.model.
    files.setdefault(f"benchmark/{ANY_MODEL}", bundled("conf") / f"{ANY_MODEL}.yaml")
    default = ANY_MODEL if "benchmark.model" in given.keys else DEFAULT_BENCHMARK
    name = given.choices.setdefault("benchmark", default)
    tree = _compose_tree(files, given)
    if "origins" in tree:
        raise BadInput("origins is a record that trainbench writes, and cannot be set.")
    benchmark = _mapping_at(tree, "benchmark")
    if name != ANY_MODEL:
        benchmark.setdefault("name", name)
    config_folder = files[f"benchmark/{name}"].parent.parent
    if stated := {key: benchmark.pop(key) for key in MODEL_KEYS if key in benchmark}:
        from trainbench.config.model import ModelKeys, expand_model_keys

        expand_model_keys(benchmark, validated(ModelKeys, stated), config_folder, given.keys)
    imported = set[str]()
    if "command" in benchmark:
        complete_wrapped(benchmark, tree, config_folder, given.keys)
    else:
        overridden = given.keys | _keys_of_deepspeed_choice(files, given)
        if file := _mapping_at(benchmark, "deepspeed").get("file"):
            base = Path() if "benchmark.deepspeed.file" in given.keys else config_folder
            imported = import_deepspeed_file(base / expanded(file), benchmark, overridden)
        sync_with_extra(benchmark, overridden)
    refuse_secrets(tree)  # again, because env_file or the DeepSpeed file may have added one
    config = _with_absolute_data_paths(validated(Config, tree), config_folder)
    if config.benchmark.ruleset and "command" not in benchmark:
        from trainbench.config.recipe import with_recipe

        config = with_recipe(config, imported | _stated_keys(files, given))
    return with_revisions(config, python_sources(user_folders), user_folders)


def compose_inference(
    overrides: Sequence[str], user_folders: Sequence[Path] = (), model: type[Inference] = Inference
) -> Inference:
    """The config of an inference benchmark."""
    files = config_files(user_folders)
    given = parse_overrides(overrides, files, INFERENCE_CHOICES)
    if "preset" not in given.choices:
        given.choices.setdefault("system", DEFAULT_SYSTEM)
    tree = _compose_tree(files, given, "infer")
    preset = _preset_defaults(tree, files, given)
    if "system" not in given.choices and "system" not in preset:
        return compose_inference([*overrides, f"system={DEFAULT_SYSTEM}"], user_folders, model)
    system = _mapping_at(tree, "system")
    if chosen := given.choices.get("system"):
        _make_sample_paths_absolute(system, files[f"system/{chosen}"].parent.parent)
        preset.pop("system", None)
    _make_sample_paths_absolute(tree, Path())
    for key, value in preset.pop("any_system", {}).items():
        if f"system.{key}" not in given.keys:
            system[key] = value
    # A system's file may give defaults for the SLO, the duration, the traffic and the accuracy.
    scenario = str(tree.get("scenario", preset.get("scenario", "server")))
    limits = system.pop("limits", None)
    limits = {"limits": preset.pop("limits", limits) or {}}
    validated(Limits, limits)  # the other scenarios too, so that a misspelt key shows at once
    limit = _mapping_at(limits, "limits", scenario)
    if scenario == "single_stream":
        limit.setdefault("percentile", 90)
    defaults = {"name": chosen or given.choices["preset"], "limit": limit}
    defaults |= {k: system.pop(k) for k in ("duration_s", "traffic", "accuracy") if k in system}
    defaults = deep_merge(defaults, preset)
    config = validated(model, deep_merge(defaults, tree))
    if config.system.reference is not None:
        reference = dict(config.system.reference)
        validated(type(config.system), {"_target_": ""} | reference)
    return config


def _preset_defaults(
    tree: dict[str, Any], files: dict[str, Path], given: Overrides
) -> dict[str, Any]:
    """Take the preset out of the tree. Without its data set, an official one gives only its SLO."""
    if key := next((key for key in given.keys if key.lstrip("~").startswith("preset.")), None):
        raise BadInput(f"Write {key} without `preset.` before it.")
    if not (name := given.choices.get("preset")):
        return {}
    preset: dict[str, Any] = tree.pop("preset")
    record = {"preset": {"name": name, "rules": preset.pop("rules", None)}}
    if record["preset"]["rules"] and not (tree.get("dataset") or {}).get("path"):
        if "dataset" in tree or not preset.get("limits"):
            raise BadInput(
                f"preset={name} needs dataset.path. docs/reference/presets.md names its files."
            )
        return record | {"limits": preset["limits"]}
    _make_sample_paths_absolute(preset, files[f"preset/{name}"].parent.parent)
    return preset | record


def compose_job(
    overrides: Sequence[str],
    user_folders: Sequence[Path] = (),
    model: type[Model] = JobConfig,  # type: ignore[assignment]
) -> Model:
    """The config of a job that has no benchmark: a launcher, and the other keys of `model`."""
    files = config_files(user_folders)
    given = parse_overrides(overrides, files, ("launcher",))
    return validated(model, _compose_tree(files, given, "infer"))


def compose_settings(
    model: type[Model], defaults: dict[str, Any], overrides: Sequence[str]
) -> Model:
    """The settings of a command that reads no config files: `defaults` with the overrides."""
    files = config_files([])
    given = parse_overrides(overrides, files, ())
    if any(key.startswith("launcher") for key in given.keys):
        raise BadInput("This command starts nothing, so it takes no launcher.")
    tree = _compose_tree(files, given, "infer")
    del tree["launcher"]
    return validated(model, deep_merge(defaults, tree))


def validated(model: type[Model], tree: dict[str, Any]) -> Model:
    """The model, or a BadInput that explains the problems."""
    try:
        config = model.model_validate(tree)
    except ValidationError as error:
        # The cause is dropped because it quotes values, which may be secrets.
        raise BadInput(redact(_describe_problems(error, model))) from None
    # Checked here too, because `resume` can change the address without composing a config.
    if isinstance(config, Resources):
        refuse_secrets(config.launcher.model_dump().get("address"), "launcher.address")
    return config


def _keys_of_deepspeed_choice(files: dict[str, Path], given: Overrides) -> set[str]:
    """The keys that a choice such as `deepspeed=zero3` sets. They count as overrides."""
    if "deepspeed" not in given.choices:
        return set()
    stated = yaml.safe_load(read_text(files[f"deepspeed/{given.choices['deepspeed']}"]))
    return {f"benchmark.deepspeed.{key}" for key in stated or {}}


def _stated_keys(files: dict[str, Path], given: Overrides) -> set[str]:
    """The keys under `benchmark` that overrides or the user's own benchmark files set."""
    keys = given.keys | _keys_of_deepspeed_choice(files, given)
    for override in given.for_hydra:
        key, _, value = override.lstrip("+").partition("=")
        if value.startswith("{"):
            keys |= {f"{key}.{inner}" for inner in re.findall(r"(\w+)\s*:", value)}
    stated = {key.removeprefix("benchmark.") for key in keys if key.startswith("benchmark.")}
    entries = [f"benchmark/{given.choices['benchmark']}"]
    for entry in entries:  # it grows by the files that each one extends
        if entry in files and not files[entry].is_relative_to(bundled("conf")):
            content = yaml.safe_load(read_yaml(files[entry], "benchmark")) or {}
            stated |= {key.removeprefix("benchmark.") for key, _ in leaves(content)}
            for default in content.get("defaults") or []:
                if isinstance(default, str):
                    entries.append(f"benchmark/{Path(default).name.removesuffix('.yaml')}")
                else:  # a choice from a group, such as `/deepspeed: zero3`
                    stated |= {"deepspeed.zero" for group in default if "deepspeed" in group}
    return stated


def _compose_tree(files: dict[str, Path], given: Overrides, root: str = "config") -> dict[str, Any]:
    """Let Hydra apply the chosen files and the overrides to the bundled file `root`."""
    # The files are copied to one folder, because Hydra's search path would prefer a bundled file
    # to the user's file of the same name.
    with tempfile.TemporaryDirectory() as merged:
        shutil.copyfile(bundled("conf") / f"{root}.yaml", Path(merged, "config.yaml"))
        for entry in _reachable(files, {"launcher": "local"} | given.choices):
            copy = Path(merged, f"{entry}.yaml")
            copy.parent.mkdir(exist_ok=True)
            copy.write_text(read_yaml(files[entry], copy.parent.name), encoding="utf-8")
        choices = [f"{group}='{name}'" for group, name in given.choices.items()]
        try:
            with hydra.initialize_config_dir(merged, version_base="1.3"), warnings.catch_warnings():
                # Hydra warns of a defaults list without _self_, but its default order is right.
                warnings.simplefilter("ignore")
                return _resolved(hydra.compose("config", choices + given.for_hydra), given)
        except RecursionError as error:
            raise BadInput(
                "A config file has itself among its defaults. Your file replaces the bundled file "
                "of the same name, so give it another name if it is to extend that file."
            ) from error
        except COMPOSE_ERRORS as error:
            message = _describe_hydra_error(error, files)
            for entry, path in files.items():
                message = message.replace(f"{merged}/{entry}.yaml", str(path))
            raise BadInput(redact(message)) from None  # the cause is not redacted


def _reachable(files: dict[str, Path], choices: dict[str, str]) -> list[str]:
    """The chosen files and those they mention. An error in any other file does no harm."""
    entries = [f"{group}/{name}" for group, name in choices.items()]
    for entry in entries:
        words = set(re.findall(r"[\w+-]+(?:\.(?!ya?ml)[\w+-]+)*", read_text(files[entry])))
        entries += [e for e in files if e.partition("/")[2] in words and e not in entries]
    return entries


def _resolved(config: DictConfig, given: Overrides) -> dict[str, Any]:
    for group in sorted({*given.choices, "launcher"} - {"deepspeed"}):
        if not isinstance(config.get(group), DictConfig):
            raise BadInput(f"The {group}'s file must be a mapping of keys to values.")
    check_interpolations(OmegaConf.to_container(config))
    tree: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    refuse_secrets(tree)  # before validation, whose messages quote values
    return dict(tree)


def _describe_hydra_error(error: Exception, files: dict[str, Path]) -> str:
    text = str(error) or str(error.__cause__)
    if unknown := re.match(r"Could not override '((.+)\.(.+?))'", text):
        words = {w for f in files.values() for w in re.findall(r"(\w+):", f.read_text("latin-1"))}
        hint = did_you_mean(unknown[3], words - {unknown[3]})
        return (
            f"Unknown key {unknown[1]}.{hint} The benchmark's file lists the keys of {unknown[2]}."
        )
    summary = " ".join(re.split(r"\n\n|\s+object_type=", text)[0].split()).rstrip(".")
    hint = r" To keep ${...} as text, write \${...}." if "nterpolation" in summary else ""
    return f"Cannot compose the config: {summary}.{hint}"


def _mapping_at(tree: dict[str, Any], *path: str) -> dict[str, Any]:
    for key in path:
        if tree.get(key) is None:
            tree[key] = {}
        tree = tree[key]
        if not isinstance(tree, dict):
            raise BadInput(f"{key} must be a mapping of keys to values.")
    return tree


def _with_absolute_data_paths(config: Config, folder: Path) -> Config:
    """A data source's path is written relative to its config folder."""
    if (data := config.benchmark.data) is None:
        return config
    sources = [
        source.replace(path=(folder / expanded(source.path)).resolve()) if source.path else source
        for source in data.sources
    ]
    return config.replace(benchmark=config.benchmark.replace(data=data.replace(sources=sources)))


def _make_sample_paths_absolute(tree: dict[str, Any], base: Path) -> None:
    for section, key in (("traffic", "data"), ("traffic", "trace"), ("dataset", "path")):
        if section in tree and (path := _mapping_at(tree, section).get(key)):
            tree[section][key] = (base / expanded(path)).absolute()


def _describe_problems(error: ValidationError, model: type[BaseModel]) -> str:
    # Unknown keys come first, because a misspelt key also makes the right one look missing.
    problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    return " ".join(_describe_problem(problem, model) for problem in problems[:MAX_PROBLEMS_SHOWN])


def _describe_problem(problem: Any, model: type[BaseModel]) -> str:
    path, kind = [str(part) for part in problem["loc"]], ""
    # After a union, pydantic's path names the chosen member, which is not part of the key.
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
        known = sorted(set(_all_keys(model)) - {key})
        nested = [name for name in known if name.endswith(f".{key}")]
        hint = f" Did you mean {nested[0]}?" if nested else did_you_mean(key, known)
        return f"Unknown key {key}{kind}.{hint or ' docs/reference/keys.md lists the keys.'}"
    if problem["type"] == "missing":
        return f"{key} is missing. Add it to the config file."
    if problem["type"].startswith("union_tag"):
        return "The launcher's file needs a kind. Start it with `defaults: [slurm]`, ray or local."
    if problem["type"] == "value_error":
        return f"{key or 'config'}: {problem['ctx']['error']}."
    wanted = problem["msg"].replace("Input should", "it should", 1)
    return f"{key} is {repr(problem['input'])[:80]}, but {wanted[0].lower()}{wanted[1:]}."


def _all_keys(annotation: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from _all_keys(field.annotation, f"{prefix}{name}.")
    for argument in get_args(annotation):
        yield from _all_keys(argument, prefix)
