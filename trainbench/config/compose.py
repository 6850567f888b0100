"""From config files and overrides to a validated Config."""

import re
import shutil
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import hydra
import yaml
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from trainbench.config import deepspeed_file, problems
from trainbench.config.deepspeed_extra import reflect_extra
from trainbench.config.folders import config_files, python_sources, read_text
from trainbench.config.launcher import Ray
from trainbench.config.overrides import Overrides, sort_overrides
from trainbench.config.revision import with_revisions
from trainbench.config.schema import Config
from trainbench.config.secrets import refuse_secrets
from trainbench.config.size import check_interpolations
from trainbench.config.wrapped import complete_wrapped
from trainbench.config.yaml_file import read_yaml
from trainbench.core.errors import BadInput, did_you_mean
from trainbench.core.files import bundled, expanded
from trainbench.core.redaction import redact

DEFAULT_BENCHMARK = "llama_tiny"

Model = TypeVar("Model", bound=BaseModel)


def compose(overrides: Sequence[str], user_folders: Sequence[Path] = ()) -> Config:
    files = config_files(user_folders)
    given = sort_overrides(overrides, files)
    name = given.choices.setdefault("benchmark", DEFAULT_BENCHMARK)
    tree = composed(files, given)
    benchmark = mapping_at(tree, ["benchmark"])
    benchmark.setdefault("name", name)
    home = files[f"benchmark/{name}"].parent.parent
    if "command" in benchmark:
        complete_wrapped(benchmark, tree, home, given.keys)
    else:
        overridden = given.keys | _keys_of_deepspeed_choice(files, given)
        if file := mapping_at(benchmark, ["deepspeed"]).get("file"):
            base = Path() if "benchmark.deepspeed.file" in given.keys else home
            deepspeed_file.adopt(base / expanded(file), benchmark, overridden)
        reflect_extra(benchmark, overridden)
    refuse_secrets(tree)  # again, for what the env_file or the DeepSpeed file has added
    config = _anchored(validated(Config, tree), home)
    return with_revisions(config, python_sources(user_folders), user_folders)


def _keys_of_deepspeed_choice(files: dict[str, Path], given: Overrides) -> set[str]:
    """`deepspeed=zero3` overrides the keys of that file."""
    if "deepspeed" not in given.choices:
        return set()
    stated = yaml.safe_load(read_text(files[f"deepspeed/{given.choices['deepspeed']}"]))
    return {f"benchmark.deepspeed.{key}" for key in stated or {}}


def validated(model: type[Model], tree: dict[str, Any], page: str = "reference") -> Model:
    """`page` of the docs lists the model's keys."""
    try:
        config = model.model_validate(tree)
    except ValidationError as error:
        raise BadInput(redact(problems.describe(error, model, page))) from None
    # `resume` can change a stored plan's address without composing.
    if isinstance(config, Config) and isinstance(config.launcher, Ray):
        refuse_secrets(config.launcher.address, "launcher.address")
    return config


def composed(files: dict[str, Path], given: Overrides, root: str = "config") -> dict[str, Any]:
    """The bundled file `root` with the chosen files and the overrides, as plain values."""
    # One merged folder, because on Hydra's own search path a user's file loses to a bundled one.
    with tempfile.TemporaryDirectory() as merged:
        shutil.copyfile(bundled("conf") / f"{root}.yaml", Path(merged, "config.yaml"))
        for entry in _reachable(files, {"launcher": "local"} | given.choices):
            copy = Path(merged, f"{entry}.yaml")
            copy.parent.mkdir(exist_ok=True)
            copy.write_text(read_yaml(files[entry], copy.parent.name), encoding="utf-8")
        choices = [f"{group}='{name}'" for group, name in given.choices.items()]
        try:
            with hydra.initialize_config_dir(merged, version_base="1.3"), warnings.catch_warnings():
                warnings.simplefilter(
                    "ignore"
                )  # about _self_, whose default place is the right one
                return _resolved(hydra.compose("config", choices + given.for_hydra), given)
        except RecursionError:
            raise BadInput(
                "A config file has itself among its defaults. A file replaces the bundled one of "
                "its name, so give yours another name to build on that one."
            ) from None
        except (
            HydraException,
            OmegaConfBaseException,
            yaml.YAMLError,
            ValueError,
            OSError,
        ) as error:
            message = _explained(error, files)
            for entry, path in files.items():
                message = message.replace(f"{merged}/{entry}.yaml", str(path))
            raise BadInput(redact(message)) from None


def _reachable(files: dict[str, Path], choices: dict[str, str]) -> list[str]:
    """The chosen files and those they mention, so that a broken file elsewhere does no harm."""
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


def _explained(error: Exception, files: dict[str, Path]) -> str:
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


def mapping_at(tree: dict[str, Any], path: Sequence[str]) -> dict[str, Any]:
    for key in path:
        if tree.get(key) is None:
            tree[key] = {}
        tree = tree[key]
        if not isinstance(tree, dict):
            raise BadInput(f"{key} must be a mapping of keys to values.")
    return tree


def _anchored(config: Config, home: Path) -> Config:
    """With data paths made absolute: they are written relative to their config folder."""
    if (data := config.benchmark.data) is None:
        return config
    sources = [
        source.replace(path=(home / expanded(source.path)).resolve()) if source.path else source
        for source in data.sources
    ]
    return config.replace(benchmark=config.benchmark.replace(data=data.replace(sources=sources)))
