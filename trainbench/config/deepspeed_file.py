"""A user's own DeepSpeed JSON, taken into the benchmark so that each setting has one home."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import hjson

from trainbench.config.deepspeed_extra import assign, merged, section_of
from trainbench.config.folders import read_text
from trainbench.config.optimizer import Optimizer
from trainbench.core.errors import BadInput

PARAMETERS = ("lr", "betas", "eps", "weight_decay")
# These choose among implementations of one optimiser.
IMPLEMENTATIONS = ("torch_adam", "fused", "foreach", "set_grad_none")
ALWAYS = {"bias_correction": True, "amsgrad": False, "fp32_optimizer_states": True}
# DeepSpeed has removed these features, and refuses their keys even where they are switched off.
REMOVED = ("amp", "sparse_gradients", "elasticity", "progressive_layer_drop", "curriculum_learning")


def adopt(path: Path, benchmark: dict[str, Any], overridden: Collection[str]) -> None:
    """Move what the benchmark has a key for to that key, and the rest to `deepspeed.extra`."""
    rest, where = _read(path), str(path)
    stated = rest.pop("train_batch_size", None)
    if stated not in (None, benchmark.get("global_batch_size")):
        raise BadInput(
            f"{path} sets train_batch_size to {stated!r}, and the benchmark's global batch size is "
            f'{benchmark.get("global_batch_size")}. Make it "auto" there, or pass '
            f"benchmark.global_batch_size={stated}."
        )
    if isinstance(rest.get("zero_optimization"), bool):  # the form from before there were stages
        rest["zero_optimization"] = {"stage": int(rest["zero_optimization"])}
    settings = {
        "deepspeed.zero": section_of(rest, "zero_optimization", where).pop("stage", None),
        "deepspeed.precision": _precision(rest, where, benchmark["deepspeed"].get("precision")),
        "deepspeed.accumulation": rest.pop("gradient_accumulation_steps", None),
        "deepspeed.max_micro_batch": rest.pop("train_micro_batch_size_per_gpu", None),
        "optimizer.clip": rest.pop("gradient_clipping", None),
        **_parallel_sizes(rest, where),
        **_optimizer(rest, where, _optimizer_of(benchmark)),
    }
    for key, value in settings.items():
        if value is not None:
            assign(benchmark, key, value, where, overridden)
    _check_schedule(rest, where, _optimizer_of(benchmark))
    unused = {name for name, value in rest.items() if value == {} or _is_removed(name, value)}
    extra = section_of(benchmark["deepspeed"], "extra", "benchmark.deepspeed")
    benchmark["deepspeed"]["extra"] = merged({k: rest[k] for k in rest if k not in unused}, extra)


def _read(path: Path) -> dict[str, Any]:
    def without_auto(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        names = [name for name, _ in pairs]
        if len(set(names)) < len(names):
            raise BadInput(f"{path} has the key {max(names, key=names.count)} twice. Keep one.")
        return {name: _unquoted(name, value) for name, value in pairs if value != "auto"}

    if not (text := read_text(path)).strip():
        raise BadInput(f"{path} is empty. It must hold one JSON object of DeepSpeed settings.")
    try:
        # DeepSpeed reads its files with hjson too, so comments and trailing commas are in use.
        content = hjson.loads(text, object_pairs_hook=without_auto)
    except (ValueError, IndexError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise BadInput(f"{path} must hold one JSON object of DeepSpeed settings.")
    return content


def _unquoted(name: str, value: Any) -> Any:
    """DeepSpeed's own models read "true" as true and "3" as 3, so real files have both."""
    if not isinstance(value, str) or name.endswith(("name", "path", "project", "group", "team")):
        return value
    for kind in (int, float):
        with suppress(ValueError):
            return kind(value)
    return {"true": True, "false": False}.get(value.lower(), value)


def _is_removed(name: str, value: Any) -> bool:
    return name in REMOVED and not (value.get("enabled") if isinstance(value, dict) else value)


def _precision(settings: dict[str, Any], where: str, before: str | None) -> str | None:
    if "bfloat16" in settings:  # the older name, which DeepSpeed ignores beside the newer
        settings.setdefault("bf16", settings.pop("bfloat16"))
    flags = {
        name: section_of(settings, name, where).pop("enabled", None) for name in ("bf16", "fp16")
    }
    for name, flag in flags.items():
        if flag not in (None, True, False):
            raise BadInput(f'In {where}, {name}.enabled must be true, false or "auto".')
    if all(flags.values()):
        raise BadInput(f"In {where}, bf16.enabled and fp16.enabled are both true. Choose one.")
    if any(flags.values()):
        return "bf16" if flags["bf16"] else "fp16"
    return "fp32" if flags.get(str(before)) in (False, 0) else None


def _parallel_sizes(settings: dict[str, Any], where: str) -> dict[str, Any]:
    tensor = section_of(settings, "tensor_parallel", where).pop("autotp_size", None)
    experts = section_of(settings, "expert_parallel", where).pop("autoep_size", None)
    sizes = {"deepspeed.tensor_parallel": tensor, "deepspeed.expert_parallel": experts}
    return {key: 1 if size == 0 else size for key, size in sizes.items()}


def _optimizer_of(benchmark: dict[str, Any]) -> dict[str, Any]:
    return Optimizer().model_dump() | section_of(benchmark, "optimizer", "benchmark")


def _optimizer(settings: dict[str, Any], where: str, ours: dict[str, Any]) -> dict[str, Any]:
    optimizer = section_of(settings, "optimizer", where)
    settings.pop("optimizer", None)
    parameters = section_of(optimizer, "params", where)
    name = str(optimizer.get("type", ours["name"])).lower()
    if name not in ("adam", "adamw", "adagrad"):
        raise BadInput(
            f"{where} sets optimizer.type to {optimizer.get('type')}, which trainbench would not "
            "follow. It has Adam, AdamW and Adagrad."
        )
    # DeepSpeed's Adam is AdamW unless adam_w_mode is false. Without weight decay they are alike.
    decouples = parameters.pop("adam_w_mode", "type" in optimizer)
    is_alike = ours["name"] == "adam" and not parameters.get("weight_decay", ours["weight_decay"])
    if name == "adam" and decouples and not is_alike:
        name = "adamw"
    for key, value in parameters.items():
        if key not in (*PARAMETERS, *IMPLEMENTATIONS) and (key, value) not in ALWAYS.items():
            raise BadInput(
                f"{where} sets optimizer.params.{key} to {value}, which trainbench would not "
                f"follow. Remove it. trainbench takes {', '.join(PARAMETERS)}."
            )
    chosen = {f"optimizer.{key}": parameters.get(key) for key in PARAMETERS}
    return chosen | {"optimizer.name": name if name != ours["name"] else None}


def _check_schedule(settings: dict[str, Any], where: str, ours: dict[str, Any]) -> None:
    """The schedule is the benchmark's. A file may only repeat it."""
    scheduler = section_of(settings, "scheduler", where)
    settings.pop("scheduler", None)
    followed = {
        "warmup_type": "linear",
        "warmup_num_steps": ours["warmup_steps"],
        "warmup_max_lr": ours["lr"],
        "last_batch_iteration": -1,
    }
    if not ours["warmup_factor"]:
        followed |= {"warmup_min_lr": 0, "warmup_min_ratio": 0}
    for key, value in section_of(scheduler, "params", where).items():
        if (key, value) not in followed.items():
            raise BadInput(
                f"{where} sets scheduler.params.{key} to {value}, which trainbench would not "
                'follow. Make it "auto", and set the schedule in benchmark.optimizer.'
            )
