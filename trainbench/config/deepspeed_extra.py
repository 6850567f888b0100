"""Keeping the benchmark's own settings true to what `deepspeed.extra` makes DeepSpeed do.

The memory estimate, the logs and the reports read those settings, and not `extra`.
"""

from collections.abc import Collection
from typing import Any

from trainbench.config.benchmark import DeepSpeed
from trainbench.core.errors import BadInput

WHERE = "benchmark.deepspeed.extra (or file)"
# DeepSpeed's sections that each value of `offload` stands for.
OFFLOADED: dict[str | None, tuple[str, ...]] = {
    None: (),
    "optimizer": ("offload_optimizer",),
    "all": ("offload_optimizer", "offload_param"),
}
LOWEST_STAGE = {"offload_optimizer": 1, "offload_param": 3}  # below it DeepSpeed ignores them
OLDER_NAMES = {"offload_optimizer": "cpu_offload", "offload_param": "cpu_offload_param"}
# Any other value of these would change the global batch, with no setting of ours to show it.
FIXED = {"managed_gradient_accumulation": True, "sequence_parallel_size": 1}


def reflect_extra(benchmark: dict[str, Any], overridden: Collection[str]) -> None:
    settings = benchmark["deepspeed"]
    extra = section_of(settings, "extra", "benchmark.deepspeed")
    for key, value in FIXED.items():
        if extra.get(key, value) != value:
            raise BadInput(
                f"{WHERE} sets {key} to {extra[key]}, so that a step would no longer be one "
                "global batch. Remove it."
            )
    if section_of(extra, "torch_autocast", WHERE).get("enabled"):
        raise BadInput(
            f"{WHERE} enables torch_autocast, so that the logs would name the wrong precision. "
            "Remove it, and set benchmark.deepspeed.precision."
        )
    if section_of(extra, "expert_parallel", WHERE).get("enabled") is False:
        assign(benchmark, "deepspeed.expert_parallel", 1, WHERE, overridden)
    _reflect_offload(benchmark, overridden)


def _reflect_offload(benchmark: dict[str, Any], overridden: Collection[str]) -> None:
    settings = benchmark["deepspeed"]
    zero = section_of(settings.get("extra") or {}, "zero_optimization", WHERE)
    stage, before = settings.get("zero", DeepSpeed().zero), settings.get("offload")
    if not zero or stage not in range(4) or before not in list(OFFLOADED):
        return  # validation names a wrong stage or offload
    devices = dict.fromkeys(OFFLOADED[before], "cpu")
    for part, older_name in OLDER_NAMES.items():
        if (is_on := zero.pop(older_name, None)) is not None:
            zero[part] = zero.get(part) or {"device": "cpu" if is_on else "none"}
        device = section_of(zero, part, WHERE).get("device")
        if device not in (None, "cpu", "nvme", "none"):
            raise BadInput(f"In {WHERE}, {part}.device is {device!r}. Use cpu, nvme or none.")
        if device and stage >= LOWEST_STAGE[part]:
            devices[part] = device
    parts = {part for part, device in devices.items() if device != "none"}
    # Parameters without the optimiser have no value of `offload`, so they stay in `extra`.
    offload = next((name for name, own in OFFLOADED.items() if parts == set(own)), None)
    if offload != before:
        assign(benchmark, "deepspeed.offload", offload, WHERE, overridden)
    for part in devices.keys() - OFFLOADED[offload]:
        zero[part] = section_of(zero, part, WHERE) | {"device": devices[part]}
    for part in OFFLOADED[offload]:
        if zero.get(part) == {"device": "cpu"}:  # which `offload` now says
            del zero[part]
    if not zero:
        del settings["extra"]["zero_optimization"]


def assign(
    benchmark: dict[str, Any], key: str, value: Any, where: str, overridden: Collection[str]
) -> None:
    """Replace one of the benchmark's settings, unless an override has given it another value."""
    section, name = key.split(".")
    ours = benchmark[section] = section_of(benchmark, section, "benchmark")
    if f"benchmark.{key}" in overridden and ours.get(name, value) != value:
        raise BadInput(
            f"{where} makes benchmark.{key} {value}, and an override {ours[name]}. Drop one."
        )
    ours[name] = value


def section_of(settings: dict[str, Any], name: str, where: str) -> dict[str, Any]:
    section = settings.get(name)
    if not isinstance(section, dict | None):
        raise BadInput(f"In {where}, {name} must be a mapping of keys to values.")
    return {} if section is None else section


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`changes` over `base`, at every level."""
    result = base | changes
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            result[key] = merged(base[key], value)
    return result
