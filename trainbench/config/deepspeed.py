"""Mapping a user's own DeepSpeed settings, from a JSON file or `extra`, onto the benchmark's keys.

The memory estimate, the logs and the reports read only the benchmark's keys, so these must say what
DeepSpeed will really do.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import hjson

from trainbench.config.engine import COMMUNICATION_KEYS, DeepSpeed
from trainbench.config.folders import read_text
from trainbench.config.optimizer import Optimizer
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput
from trainbench.core.models import deep_merge, leaves

OPTIMIZER_PARAMETERS = ("lr", "betas", "eps", "weight_decay")
# These only choose among implementations of the same optimiser, so they are ignored.
IMPLEMENTATION_FLAGS = ("torch_adam", "fused", "foreach", "set_grad_none")
# Optimiser parameters that a file may state only with these values.
FIXED_PARAMETERS = {"bias_correction": True, "amsgrad": False, "fp32_optimizer_states": True}
# DeepSpeed has removed these features, and refuses their keys even where they are switched off.
REMOVED_FEATURES = (
    "amp",
    "sparse_gradients",
    "elasticity",
    "progressive_layer_drop",
    "curriculum_learning",
)

EXTRA = "benchmark.deepspeed.extra (or file)"  # how messages name these settings
# The sections of `zero_optimization` that each value of `deepspeed.offload` switches on.
OFFLOADED: dict[str | None, tuple[str, ...]] = {
    None: (),
    "optimizer": ("offload_optimizer",),
    "all": ("offload_optimizer", "offload_param"),
}
# DeepSpeed ignores each kind of offloading below this ZeRO stage.
LOWEST_STAGE = {"offload_optimizer": 1, "offload_param": 3}
LEGACY_OFFLOAD_KEYS = {"offload_optimizer": "cpu_offload", "offload_param": "cpu_offload_param"}
# Any other value of these would change the global batch size without the benchmark showing it.
FIXED_SETTINGS = {"managed_gradient_accumulation": True, "sequence_parallel_size": 1}


def communication_settings(config: Config) -> dict[str, Any]:
    """The settings of `zero_optimization` behind COMMUNICATION_KEYS, with their defaults."""
    settings = config.built_in.deepspeed
    defaults = {
        "overlap": settings.zero == 3 or (config.device == "cuda" and config.zero_ranks > 1),
        # The last bucket cannot overlap with anything, so ZeRO-1 and 2 get smaller buckets.
        "bucket_size": 5 * 10**8 if settings.zero == 3 else 10**8,
    }
    extra, chosen = settings.extra.get("zero_optimization", {}), {}
    for key, name in COMMUNICATION_KEYS.items():
        choices = getattr(settings, key), extra.get(name), defaults.get(key)
        if stated := [choice for choice in choices if choice not in (None, "auto")]:
            chosen[name] = stated[0]
    return chosen


def import_deepspeed_file(
    path: Path, benchmark: dict[str, Any], overridden: Collection[str]
) -> set[str]:
    """Copy the file's settings to the benchmark's own keys, or else to `deepspeed.extra`.

    It returns those of the benchmark's keys that the file states.
    """
    rest, where = _read(path), str(path)
    stated = rest.pop("train_batch_size", None)
    if stated not in (None, benchmark.get("global_batch_size")):
        raise BadInput(
            f"{path} sets train_batch_size to {stated!r}, and the benchmark's global batch size is "
            f'{benchmark.get("global_batch_size")}. Make it "auto" there, or pass '
            f"benchmark.global_batch_size={stated}."
        )
    if isinstance(rest.get("zero_optimization"), bool):  # the syntax from before ZeRO had stages
        rest["zero_optimization"] = {"stage": int(rest["zero_optimization"])}
    settings = {
        "deepspeed.zero": _section(rest, "zero_optimization", where).pop("stage", None),
        "deepspeed.precision": _precision(rest, where, benchmark["deepspeed"].get("precision")),
        "deepspeed.accumulation": rest.pop("gradient_accumulation_steps", None),
        "deepspeed.max_micro_batch": rest.pop("train_micro_batch_size_per_gpu", None),
        "optimizer.clip": rest.pop("gradient_clipping", None),
        **_parallel_sizes(rest, where),
        **_optimizer_settings(rest, where, _current_optimizer(benchmark)),
    }
    for key, value in settings.items():
        if value is not None:
            _assign(benchmark, key, value, where, overridden)
    scheduled = _check_schedule(rest, where, _current_optimizer(benchmark))
    kept = {key: value for key, value in rest.items() if not _has_no_effect(key, value)}
    extra = _section(benchmark["deepspeed"], "extra", "benchmark.deepspeed")
    benchmark["deepspeed"]["extra"] = deep_merge(kept, extra)
    return {key for key, value in settings.items() if value is not None} | scheduled


def _read(path: Path) -> dict[str, Any]:
    def without_auto(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        names = [name for name, _ in pairs]
        if len(set(names)) < len(names):
            raise BadInput(f"{path} has the key {max(names, key=names.count)} twice. Keep one.")
        return {name: _unquoted(name, value) for name, value in pairs if value != "auto"}

    if not (text := read_text(path)).strip():
        raise BadInput(f"{path} is empty. It must contain one JSON object of DeepSpeed settings.")
    try:
        # DeepSpeed reads its files with hjson too, so comments and trailing commas are in use.
        content = hjson.loads(text, object_pairs_hook=without_auto)
    except (ValueError, IndexError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise BadInput(f"{path} must contain one JSON object of DeepSpeed settings.")
    return content


def _unquoted(name: str, value: Any) -> Any:
    """Convert quoted values such as "true" and "3", as DeepSpeed's own models do."""
    if not isinstance(value, str) or name.endswith(("name", "path", "project", "group", "team")):
        return value
    for kind in (int, float):
        with suppress(ValueError):
            return kind(value)
    return {"true": True, "false": False}.get(value.lower(), value)


def _has_no_effect(name: str, value: Any) -> bool:
    is_on = value.get("enabled") if isinstance(value, dict) else value
    return value == {} or (name in REMOVED_FEATURES and not is_on)


def _precision(settings: dict[str, Any], where: str, current: str | None) -> str | None:
    if "bfloat16" in settings:  # the old name, which DeepSpeed ignores if bf16 is given too
        settings.setdefault("bf16", settings.pop("bfloat16"))
    flags = {
        name: _section(settings, name, where).pop("enabled", None) for name in ("bf16", "fp16")
    }
    for name, flag in flags.items():
        if flag not in (None, True, False):
            raise BadInput(f'In {where}, {name}.enabled must be true, false or "auto".')
    if all(flags.values()):
        raise BadInput(f"In {where}, bf16.enabled and fp16.enabled are both true. Choose one.")
    if flags["bf16"]:
        return "fp8" if current == "fp8" else "bf16"  # FP8 training keeps its weights in bf16
    if flags["fp16"]:
        return "fp16"
    return "fp32" if flags.get(str(current).replace("fp8", "bf16")) in (False, 0) else None


def _parallel_sizes(settings: dict[str, Any], where: str) -> dict[str, Any]:
    tensor = _section(settings, "tensor_parallel", where).pop("autotp_size", None)
    experts = _section(settings, "expert_parallel", where).pop("autoep_size", None)
    sizes = {"deepspeed.tensor_parallel": tensor, "deepspeed.expert_parallel": experts}
    return {key: 1 if size == 0 else size for key, size in sizes.items()}


def _current_optimizer(benchmark: dict[str, Any]) -> dict[str, Any]:
    return Optimizer().model_dump() | _section(benchmark, "optimizer", "benchmark")


def _optimizer_settings(
    settings: dict[str, Any], where: str, current: dict[str, Any]
) -> dict[str, Any]:
    optimizer = _section(settings, "optimizer", where)
    settings.pop("optimizer", None)
    parameters = _section(optimizer, "params", where)
    name = str(optimizer.get("type", current["name"])).lower()
    if name not in ("adam", "adamw", "adagrad"):
        raise BadInput(
            f"{where} sets optimizer.type to {optimizer.get('type')}, which trainbench would not "
            "follow. It has Adam, AdamW and Adagrad."
        )
    # DeepSpeed's Adam is AdamW unless adam_w_mode is false. Without weight decay they are equal.
    is_adamw_mode = parameters.pop("adam_w_mode", "type" in optimizer)
    weight_decay = parameters.get("weight_decay", current["weight_decay"])
    if name == "adam" and is_adamw_mode and (weight_decay or current["name"] != "adam"):
        name = "adamw"
    for key, value in parameters.items():
        is_allowed = key in OPTIMIZER_PARAMETERS or key in IMPLEMENTATION_FLAGS
        if not is_allowed and (key, value) not in FIXED_PARAMETERS.items():
            raise BadInput(
                f"{where} sets optimizer.params.{key} to {value}, which trainbench would not "
                f"follow. Remove it. trainbench takes {', '.join(OPTIMIZER_PARAMETERS)}."
            )
    chosen = {f"optimizer.{key}": parameters.get(key) for key in OPTIMIZER_PARAMETERS}
    return chosen | {"optimizer.name": name if name != current["name"] else None}


def _check_schedule(settings: dict[str, Any], where: str, current: dict[str, Any]) -> set[str]:
    """Refuse a schedule that differs from the benchmark's, and return the keys that it repeats."""
    scheduler = _section(settings, "scheduler", where)
    settings.pop("scheduler", None)
    supported = {
        "warmup_type": "linear",
        "warmup_num_steps": current["warmup_steps"],
        "warmup_max_lr": current["lr"],
        "last_batch_iteration": -1,
    }
    if not current["warmup_factor"]:
        supported |= {"warmup_min_lr": 0, "warmup_min_ratio": 0}
    parameters = _section(scheduler, "params", where)
    for key, value in parameters.items():
        if (key, value) not in supported.items():
            raise BadInput(
                f"{where} sets scheduler.params.{key} to {value}, which trainbench would not "
                'follow. Make it "auto", and set the schedule in benchmark.optimizer.'
            )
    keys = {"warmup_num_steps": "optimizer.warmup_steps", "warmup_max_lr": "optimizer.lr"}
    return {key for name, key in keys.items() if name in parameters}


def sync_with_extra(benchmark: dict[str, Any], overridden: Collection[str]) -> None:
    """Update the benchmark's keys to match `deepspeed.extra`, and refuse what they cannot say."""
    settings = benchmark["deepspeed"]
    extra = _section(settings, "extra", "benchmark.deepspeed")
    for key, value in FIXED_SETTINGS.items():
        if extra.get(key, value) != value:
            raise BadInput(
                f"{EXTRA} sets {key} to {extra[key]}, so that a step would no longer be one "
                "global batch. Remove it."
            )
    for name in ("torch_autocast", "quantization"):
        switches = leaves(_section(extra, name, EXTRA))
        if any(is_on for key, is_on in switches if key.rpartition(".")[2] == "enabled"):
            raise BadInput(
                f"{EXTRA} enables {name}, so that the logs would name the wrong precision. "
                "Remove it, and set benchmark.deepspeed.precision."
            )
    if _section(extra, "expert_parallel", EXTRA).get("enabled") is False:
        _assign(benchmark, "deepspeed.expert_parallel", 1, EXTRA, overridden)
    _sync_offload(benchmark, overridden)


def _sync_offload(benchmark: dict[str, Any], overridden: Collection[str]) -> None:
    settings = benchmark["deepspeed"]
    zero = _section(settings.get("extra") or {}, "zero_optimization", EXTRA)
    stage, current = settings.get("zero", DeepSpeed().zero), settings.get("offload")
    if not zero or stage not in range(4) or current not in list(OFFLOADED):
        return  # a wrong stage or offload value is reported later, by validation
    devices = dict.fromkeys(OFFLOADED[current], "cpu")
    for part, legacy_key in LEGACY_OFFLOAD_KEYS.items():
        if (is_on := zero.pop(legacy_key, None)) is not None:
            zero[part] = zero.get(part) or {"device": "cpu" if is_on else "none"}
        device = _section(zero, part, EXTRA).get("device")
        if device not in (None, "cpu", "nvme", "none"):
            raise BadInput(f"In {EXTRA}, {part}.device is {device!r}. Use cpu, nvme or none.")
        if device and stage >= LOWEST_STAGE[part]:
            devices[part] = device
    parts = {part for part, device in devices.items() if device != "none"}
    # No value of `offload` means "the parameters but not the optimiser", so that stays in `extra`.
    offload = next((name for name, sections in OFFLOADED.items() if parts == set(sections)), None)
    if offload != current:
        _assign(benchmark, "deepspeed.offload", offload, EXTRA, overridden)
    for part in devices.keys() - OFFLOADED[offload]:
        zero[part] = _section(zero, part, EXTRA) | {"device": devices[part]}
    for part in OFFLOADED[offload]:
        if zero.get(part) == {"device": "cpu"}:  # `offload` already implies this
            del zero[part]
    if not zero:
        del settings["extra"]["zero_optimization"]


def _assign(
    benchmark: dict[str, Any], key: str, value: Any, where: str, overridden: Collection[str]
) -> None:
    """Replace one of the benchmark's settings, unless an override has given it another value."""
    section, name = key.split(".")
    current = benchmark[section] = _section(benchmark, section, "benchmark")
    if f"benchmark.{key}" in overridden and current.get(name, value) != value:
        raise BadInput(
            f"{where} makes benchmark.{key} {value}, but an override sets it to {current[name]}. "
            "Remove the setting or the override."
        )
    current[name] = value


def _section(settings: dict[str, Any], name: str, where: str) -> dict[str, Any]:
    section = settings.get(name)
    if not isinstance(section, dict | None):
        raise BadInput(f"In {where}, {name} must be a mapping of keys to values.")
    return {} if section is None else section
