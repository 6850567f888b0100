"""Checking that a built-in official benchmark changes only what the closed division allows.

The official rule files check only the values in a log, and so miss a change to a model's routing,
its input size or its training files. They also leave some of the rules' formulas unchecked. Here
the whole config is compared with the shipped config, to which those formulas are applied.
"""

import math
from functools import cache

from trainbench.config.benchmark import BuiltIn
from trainbench.config.compose import compose
from trainbench.config.engine import COMMUNICATION_KEYS
from trainbench.config.identity import Difference, differences, identity_of, is_under
from trainbench.config.recipe import fixed_by_rules
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, warning

MAX_LISTED = 5
# These keys decide how the training is distributed and executed, not what is trained. The rule
# files themselves check the batch size, the precision and any limit on the number of steps.
ALWAYS_FREE = (
    *("ruleset", "global_batch_size", "max_steps", "compile", "workload.attention"),
    *(f"deepspeed.{key}" for key in ("zero", "precision", "accumulation", "max_micro_batch")),
    *(f"deepspeed.{key}" for key in ("partitioned", "offload", "recompute")),
    *(f"deepspeed.{key}" for key in COMMUNICATION_KEYS),
    *("deepspeed.tensor_parallel", "deepspeed.expert_parallel", "deepspeed.sequence_parallel"),
)
# The sections of DeepSpeed's own settings that decide memory, communication, precision and logs.
FREE_SETTINGS = (
    *("zero_optimization", "activation_checkpointing", "aio", "compile", "graph_harvesting"),
    *("bf16", "fp16", "data_types", "communication_data_type"),
    *("prescale_gradients", "gradient_predivide_factor", "sparse_gradients", "disable_allgather"),
    *("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "disable_python_gc"),
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "log_level"),
    *("comms_logger", "flops_profiler", "timers", "tensorboard", "csv_monitor", "wandb", "comet"),
)
# These keys of zero_optimization are forbidden, because they change the weight update.
LOSSY_SETTINGS = (
    *("zenflow", "zero_quantized_gradients"),
    *("zero_quantized_weights", "zero_quantized_nontrainable_weights"),
)
# The optimiser's keys that the rules leave to a submitter, in each shipped official benchmark.
TUNABLE: dict[str, tuple[str, ...]] = {
    "deepseekv3_671b": (),
    "dlrm_dcnv2": ("lr",),
    "flux1": ("lr", "warmup_steps"),
    "gpt_oss_20b": ("lr", "warmup_steps"),
    "llama2_70b_lora": ("lr", "decay_steps"),
    "llama31_405b": (),
    "llama31_8b": ("lr", "warmup_steps"),
    "retinanet": ("lr", "warmup_epochs", "warmup_factor"),
    "rgat": ("lr",),
}
ROUNDING = 1e-4  # how far a rate may be from its formula, because the references round some


def check_closed_division(config: Config) -> None:
    benchmark = config.built_in
    if benchmark.must_equal_reference and (changes := forbidden_changes(config)):
        tunable = "".join(f"optimizer.{key}, " for key in TUNABLE[benchmark.name])
        raise BadInput(
            f"The closed division of {benchmark.name} does not allow this: {_listed(changes)}. It "
            f"leaves free the batch size, {tunable}the precision and the parallelism. "
            "For anything else, pass benchmark.division=open."
        )


def departures(config: Config) -> list[Finding]:
    """Why the runs of a built-in benchmark cannot count as those of the closed division."""
    benchmark = config.built_in
    if not benchmark.must_equal_reference:
        return []
    reason = None
    if benchmark.name not in TUNABLE:
        reason = "trainbench has no config of it to compare this workload with"
    elif changes := forbidden_changes(config):
        reason = _listed(changes)
    elif benchmark.user_files:
        reason = "the workload is your own code, which trainbench cannot compare with it"
    message = (
        f"This {benchmark.name} is not known to equal MLPerf's reference: {reason}. So the result "
        "is provisional, and cannot be exported as closed."
    )
    return [warning("departure", message)] if reason else []


def forbidden_changes(config: Config) -> list[str]:
    """Describe each setting that the closed division does not allow."""
    benchmark = config.built_in
    if benchmark.name not in TUNABLE:
        return []
    free = _free_keys(benchmark)
    lossy = [f"deepspeed.extra.zero_optimization.{key}" for key in LOSSY_SETTINGS]
    fixed = {f"benchmark.{key}": value for key, value in fixed_by_rules(benchmark, free).items()}

    def is_forbidden(change: Difference) -> bool:
        key = change.key.removeprefix("benchmark.")
        if is_under(key, lossy):
            return bool(change.ours)
        if isinstance(fixed.get(change.key), float):
            return not math.isclose(change.ours, change.theirs, rel_tol=ROUNDING)
        return change.key.startswith("benchmark.") and not is_under(key, free)

    changes = differences(_settings(config), _settings(_shipped(benchmark.name)) | fixed)
    return [
        f"{change} in {'the rules' if change.key in fixed else 'the shipped config'}"
        for change in filter(is_forbidden, changes)
    ]


def _free_keys(benchmark: BuiltIn) -> list[str]:
    free = [*ALWAYS_FREE, *(f"optimizer.{key}" for key in TUNABLE[benchmark.name])]
    free += [f"deepspeed.extra.{key}" for key in FREE_SETTINGS]
    if benchmark.user_files:  # a submitter may bring another implementation of the same model
        free += ["workload._target_", "revision"]
    return free


@cache
def _shipped(name: str) -> Config:
    return compose([f"benchmark={name}"])


def _settings(config: Config) -> dict[str, object]:
    """The settings to compare. The official sizes count, since unsetting them skips their check."""
    identity, benchmark = identity_of(config), config.built_in
    sizes = {"benchmark.parameters": benchmark.parameters, "benchmark.samples": benchmark.samples}
    return identity.task | identity.recipe | sizes


def _listed(changes: list[str]) -> str:
    more = f"; and {len(changes) - MAX_LISTED} more" if len(changes) > MAX_LISTED else ""
    return "; ".join(changes[:MAX_LISTED]) + more
