"""What keeps an inference benchmark out of MLPerf's closed and network divisions."""

from collections.abc import Iterator
from typing import Any

from trainbench.config.compose import compose_inference
from trainbench.config.folders import config_files
from trainbench.config.inference import OFFICIAL_DURATION_S, Inference
from trainbench.config.overrides import quoted
from trainbench.core.errors import BadInput
from trainbench.core.models import leaves

# The keys, and whole sections, that must be as the bundled preset has them.
FIXED: dict[str, Any] = {
    "preset": True,
    "dataset": True,
    "sampling": True,
    "limit": True,
    "samples_per_query": True,
    "seed": True,
    "compliance": True,
    "traffic": {"output_tokens", "trace"},
    "accuracy": {"targets"},
}
# A server's request fields that leave the model's work as the reference defines it.
HARMLESS_FIELDS = {"stream_options", "cache_prompt", "user", "priority"}
# The options of a bundled system that say which weights it has, where it runs or how it computes.
# All others must be the preset's, since they may change the work, as an image's size does.
FREE_OPTIONS = {
    *("model", "embedder", "reranker", "grader_model", "benchmark", "dtype", "threads", "device"),
    *("url", "grader_url", "api", "api_key_env", "extra"),
    *("loading.attn_implementation", "loading.experts_implementation", "loading.device_map"),
    *("loading.quantization_config", "loading.float32", "loading.trust_remote_code"),
    *("loading.revision", "loading.variant", "loading.cache_dir", "loading.local_files_only"),
    *("loading.use_safetensors", "processing.use_fast"),
}
MIN_SERVER_AGREEMENT = 0.8  # as conf/system/endpoint.yaml has it


def departures(config: Inference) -> list[str]:
    """Each is a clause, such as "seed is 1, and the rules have no value"."""
    preset, dataset = config.preset, config.dataset
    if not (preset and preset.rules and f"preset/{preset.name}" in config_files([])):
        return ["it is none of the official presets"]
    if not (dataset and dataset.path):
        return ["it lacks the official data set (dataset.path)"]
    if config.scenario not in getattr(preset.rules, config.category):
        return [f"the {config.category} category has no scenario {config.scenario} for it"]
    words = [f"preset={preset.name}", f"scenario={config.scenario}"]
    try:
        official = compose_inference([*words, f"dataset.path={quoted(str(dataset.path))}"])
    except BadInput:
        return ["your file has replaced the official preset"]
    checks = (_changed_keys, _changed_options, _lowered_bars)
    return [found for check in checks for found in check(config, official)]


def _changed_keys(config: Inference, official: Inference) -> Iterator[str]:
    def fixed(one: Inference) -> dict[str, Any]:
        return dict(leaves(one.model_dump(mode="json", include=FIXED)))

    ours, theirs = fixed(config), fixed(official)
    for key in dict.fromkeys([*theirs, *ours]):
        # An option that the preset leaves empty is the user's to give, such as a file's place.
        is_users = key.startswith("dataset.") and key in theirs and theirs[key] is None
        if ours.get(key) != theirs.get(key) and not is_users:
            yield f"{key} is {_shown(ours.get(key))}, and the rules have {_shown(theirs.get(key))}"


def _changed_options(config: Inference, official: Inference) -> Iterator[str]:
    systems = {"system": (config.system, official.system)}
    if config.system.reference is not None and official.system.reference is not None:
        systems["system.reference"] = config.system.as_reference(), official.system.as_reference()
    for section, (system, preset) in systems.items():
        ours, theirs = dict(leaves(system.options)), dict(leaves(preset.options))
        # Another class need not have the preset's options.
        for key in (ours | theirs) if system.target == preset.target else ours:
            parts = key.split(".")
            is_free = parts[0] in FREE_OPTIONS or ".".join(parts[:2]) in FREE_OPTIONS
            # What the other options of the user's own class do cannot be known.
            is_known = system.target.startswith("trainbench.") or parts[0] in preset.options
            if is_known and not is_free and ours.get(key) != theirs.get(key):
                found, expected = _shown(ours.get(key)), _shown(theirs.get(key))
                yield f"{section}.{key} is {found}, and the rules have {expected}"


def _shown(value: Any) -> str:
    return "no value" if value is None else str(value)


def _lowered_bars(config: Inference, official: Inference) -> Iterator[str]:
    assert official.preset and official.preset.rules
    if config.accuracy.target not in (targets := official.preset.rules.targets):
        allowed = " or ".join(f"{target:g}" for target in targets)
        yield f"accuracy.target is {config.accuracy.target:g}, and the rules have {allowed}"
    departure = official.preset.rules.system_departure
    if departure and config.system.target == official.system.target:
        yield departure
    if config.duration_s < OFFICIAL_DURATION_S:
        yield f"duration_s is below {OFFICIAL_DURATION_S}"
    model = official.system.options.get("model")
    if official.preset.rules.other_weights and config.system.options.get("model") == model:
        yield f"{model} (system.model) does not have the reference's weights"
    samples = official.preset.rules.samples
    needed = min(official.system.loaded_samples or samples, samples)
    if (config.system.loaded_samples or samples) < needed:
        yield f"system.loaded_samples is below {needed:,}"
    agreement = MIN_SERVER_AGREEMENT if config.system.is_server else official.system.agreement
    if config.system.agreement < agreement:
        yield f"system.agreement is below {agreement:g}"
    if fields := sorted((config.system.options.get("extra") or {}).keys() - HARMLESS_FIELDS):
        yield f"system.extra sets {', '.join(fields)}, which may change the answers"
