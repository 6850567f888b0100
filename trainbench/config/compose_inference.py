"""From config files and overrides to the config of an inference benchmark."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainbench.config.compose import Model, composed, mapping_at, validated
from trainbench.config.folders import INFERENCE_CHOICES, config_files
from trainbench.config.inference import Inference
from trainbench.config.overrides import sort_overrides
from trainbench.core.errors import BadInput
from trainbench.core.files import expanded

DEFAULT_SYSTEM = "embedding"
PAGE = "inference"


def compose_inference(overrides: Sequence[str], user_folders: Sequence[Path] = ()) -> Inference:
    files = config_files(user_folders)
    given = sort_overrides(overrides, files, INFERENCE_CHOICES)
    name = given.choices.setdefault("system", DEFAULT_SYSTEM)
    tree = composed(files, given, "infer")
    system = mapping_at(tree, ["system"])
    _anchor(mapping_at(system, ["traffic"]), files[f"system/{name}"].parent.parent)
    _anchor(mapping_at(tree, ["traffic"]), Path())
    # A system's file holds the defaults that suit it.
    scenario = str(tree.get("scenario", "server"))
    limits = system.pop("limits", None)
    limit = mapping_at({"limits": tree.pop("preset", None) or limits}, ["limits", scenario])
    if scenario == "single_stream":
        limit.setdefault("percentile", 90)
    defaults = {"name": name, "limit": limit}
    defaults |= {k: system.pop(k) for k in ("duration_s", "traffic", "accuracy") if k in system}
    config = validated(Inference, _merged(defaults, tree), PAGE)
    if config.system.reference is not None:
        reference = dict(config.system.reference)
        validated(type(config.system), {"_target_": ""} | reference, PAGE)
    return config


def overridden(model: type[Model], defaults: dict[str, Any], overrides: Sequence[str]) -> Model:
    """Settings that have no files: `defaults` with overrides on top."""
    files = config_files([])
    given = sort_overrides(overrides, files, ())
    if any(key.startswith("launcher") for key in given.keys):
        raise BadInput("This command starts nothing, so it takes no launcher.")
    tree = composed(files, given, "infer")
    del tree["launcher"]
    return validated(model, _merged(defaults, tree), PAGE)


def _merged(defaults: dict[str, Any], stated: dict[str, Any]) -> dict[str, Any]:
    merged = defaults | stated
    for key, value in stated.items():
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            merged[key] = defaults[key] | value
    return merged


def _anchor(traffic: dict[str, Any], base: Path) -> None:
    for key in ("data", "trace"):
        if traffic.get(key):
            traffic[key] = (base / expanded(traffic[key])).absolute()
