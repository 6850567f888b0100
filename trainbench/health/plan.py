"""The frozen plan of an acceptance, and how it is made from the command line."""

from pathlib import Path

from trainbench.config.accept import AcceptOptions
from trainbench.config.benchmark import BuiltIn
from trainbench.config.launcher import BaseLauncher
from trainbench.config.schema import Config
from trainbench.core.command_line import given, split, without
from trainbench.core.errors import BadInput, did_you_mean
from trainbench.core.files import expanded, out_folder
from trainbench.health.figures import Entry, expected_entries
from trainbench.jobs.plan import JobPlan, Request
from trainbench.launch.launcher import launcher_of

# The bundled models that are trained on GPUs, and the samples that each rank takes in a step.
SMALL_MODEL, LARGE_MODEL = ("llama_190m", 8), ("llama_1b", 4)
LARGE_MODEL_BYTES = 64 * 2**30  # the larger one is used if every GPU has this much memory
DEFAULT_MICRO_BATCH = 16
# Every check is short, so these replace the launcher's timeouts unless the user has set them.
TIMEOUTS = {"cpu": {"silence_s": 20, "stall_s": 60}, "cuda": {"silence_s": 60, "stall_s": 300}}
UNUSED_KEYS = ("runs", "seed", "rcp", "benchmark.global_batch_size")


class AcceptPlan(JobPlan):
    config: Config
    larger_model: BuiltIn | None = None  # replaces the config's benchmark on large GPUs
    options: AcceptOptions
    expected: list[Entry]

    @property
    def site_entries(self) -> list[Entry]:
        return [one for one in self.expected if not one.is_published]


def draft_plan(request: Request) -> tuple[Path, AcceptPlan]:
    from trainbench.config.compose import compose, validated  # Hydra is slow to import

    own, stated = AcceptOptions.model_fields, dict(map(split, request.overrides))
    for key in stated.keys() - {*own, *Config.model_fields}:
        if hint := did_you_mean(key, own):
            raise BadInput(f"Unknown key {key}.{hint}")
    if unused := next((key for key in UNUSED_KEYS if key in stated), None):
        raise BadInput(f"accept does not train to a target, so it has no use for {unused}.")
    options = validated(AcceptOptions, {key: stated[key] for key in own if key in stated})
    paths = {"expected": options.expected, "storage": options.storage}
    options = options.replace(**{k: expanded(path).absolute() for k, path in paths.items() if path})

    words = without(request.overrides, *own)
    config = compose(words, request.config_dirs)
    config = config.placed(launcher_of(config).count_gpus(ask=not request.dry_run))
    if not isinstance(config.benchmark, BuiltIn):
        raise BadInput("A wrapped command has no steps to time. Drop benchmark=, or name a model.")

    def bundled_model(name: str, micro_batch: int) -> BuiltIn:
        sizing = [f"benchmark={name}", f"benchmark.deepspeed.max_micro_batch={micro_batch}"]
        model = compose([*sizing, "benchmark.compile=false", *words], request.config_dirs)
        return _one_pass_a_step(model.built_in, config.ranks)

    model, larger_model = _one_pass_a_step(config.built_in, config.ranks), None
    if config.device == "cuda" and not (given(words, "benchmark") or "benchmark.model" in stated):
        model, larger_model = bundled_model(*SMALL_MODEL), bundled_model(*LARGE_MODEL)
    timeouts = {
        key: seconds
        for key, seconds in TIMEOUTS[config.device].items()
        if getattr(config.launcher, key) == BaseLauncher.model_fields[key].default
        and f"launcher.{key}" not in stated
    }
    config = config.replace(benchmark=model, launcher=config.launcher.replace(**timeouts))
    config.batches()  # this refuses a parallel layout that does not fit the ranks
    plan = AcceptPlan(
        **request.origin(tracking=config.tracking),
        config=config,
        larger_model=larger_model,
        options=options,
        expected=expected_entries(options.expected),
        sources=request.sources,
    )
    return out_folder(config.out, request.command), plan


def _one_pass_a_step(model: BuiltIn, ranks: int) -> BuiltIn:
    """The model with one micro-batch for each rank, so that it suits any number of nodes."""
    micro_batch = model.deepspeed.max_micro_batch or DEFAULT_MICRO_BATCH
    settings = model.deepspeed.replace(max_micro_batch=micro_batch, accumulation=None)
    return model.replace(ruleset=None, global_batch_size=micro_batch * ranks, deepspeed=settings)
