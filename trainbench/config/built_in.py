"""What a built-in benchmark logs about itself, and its checks that need no torch."""

from collections.abc import Mapping
from typing import Any

from trainbench.config.ruleset import WITHOUT_RULESET, check_open_target, check_values, meets_target
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput
from trainbench.core.files import expanded
from trainbench.rules.official import quality_keys, target_of, version_of


def logged_settings(config: Config, *, uses_tf32: bool = False) -> dict[str, Any]:
    benchmark, batches = config.built_in, config.batches()
    precision = benchmark.deepspeed.dtype.replace("bf16", "bfloat16")
    matmuls = "tf32" if uses_tf32 else precision
    settings = {
        **config.labels(),
        "number_of_nodes": config.nodes,
        "number_of_ranks": config.ranks,
        "micro_batch_size": batches.micro,
        "gradient_accumulation_steps": batches.accumulation,
        "max_steps": benchmark.max_steps,
        "lowest_numerical_precision_in_linear": "fp8" if benchmark.precision == "fp8" else matmuls,
    } | benchmark.optimizer.logged()
    if not benchmark.ruleset:
        return settings
    comm_dtype = str(benchmark.deepspeed.extra.get("communication_data_type"))
    communication = {"fp16": "fp16", "bf16": "bfloat16", "bfloat16": "bfloat16"}.get(comm_dtype)
    settings |= {
        "lowest_numerical_precision_in_attn": matmuls,
        "lowest_numerical_precision_in_comm": communication or precision,
        "tensor_parallelism": benchmark.deepspeed.tensor_parallel,
        "expert_parallelism": benchmark.deepspeed.expert_parallel,
        "pipeline_parallelism": 1,
        "context_parallelism": config.sequence_parallel,  # MLPerf's name for splitting sequences
        "init_checkpoint_step": 0,  # no optimiser state is ever restored
    }
    if benchmark.eval_every:
        rounded = benchmark.eval_steps * benchmark.global_batch_size
        rounds_up = version_of(benchmark.ruleset) >= (6, 1)
        settings["evaluation_frequency"] = rounded if rounds_up else benchmark.eval_every
    return settings


def check_built_in(config: Config) -> None:
    """Check a new series only, because a resumed one may have saved its model already."""
    config.batches()
    benchmark = config.built_in
    if benchmark.eval_every and benchmark.max_steps < (first := next(benchmark.evaluated_steps(0))):
        raise BadInput(
            f"benchmark.max_steps is {benchmark.max_steps}, but the first evaluation comes after "
            f"{first} steps. Raise max_steps or lower eval_every."
        )
    check_rules(config, {})
    save = config.built_in.save
    if save and config.built_in.deepspeed.expert_parallel > 1:
        raise BadInput("benchmark.save cannot gather experts. Set deepspeed.expert_parallel to 1.")
    if save and config.out and expanded(config.out).resolve().is_relative_to(save.resolve()):
        raise BadInput("benchmark.save would hold the series too. Name a folder of its own.")
    if save and save.exists() and (not save.is_dir() or any(save.iterdir())):
        raise BadInput(f"benchmark.save names {save}, which is in use. Name a new or empty folder.")


def check_rules(config: Config, logged_by_workload: Mapping[str, Any]) -> None:
    """Refuse settings whose runs the official rule files would reject."""
    benchmark = config.built_in
    name, ruleset, target = benchmark.name, benchmark.ruleset, benchmark.target
    if not ruleset:
        return
    known = {"global_batch_size": benchmark.global_batch_size} | logged_settings(config)
    check_values(name, ruleset, benchmark.division, known | dict(logged_by_workload))
    # Both divisions train to the same quality.
    official = target_of(name, ruleset)
    has_wrong_direction = official and (official[0] == "<") != (target.direction == "min")
    if has_wrong_direction or not meets_target(name, ruleset, target.value):
        raise BadInput(
            f"Runs that stop at {target} fall short of the official target of {name}. "
            + WITHOUT_RULESET
        )
    if benchmark.division == "open":
        check_open_target(name, ruleset, target.value)
        if other_keys := quality_keys(name, ruleset, "open") - {"eval_accuracy"}:
            key = min(other_keys)
            raise BadInput(
                f"No run of {name} can be valid in the open division: its rule file wants {key}, "
                f"where the closed one wants eval_accuracy. {WITHOUT_RULESET}"
            )
