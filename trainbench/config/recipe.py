"""The recipe of an official benchmark at its batch size, from the RCPs and the rules' formulas.

Only what depends on the batch size or the ruleset is set here. The benchmark's file has the rest,
and rules/evaluation_schedule.py says when the evaluations start.
"""

import math
from collections.abc import Collection
from typing import Any

from trainbench.config.benchmark import BuiltIn
from trainbench.config.schema import YOURS, Config
from trainbench.core.models import leaves
from trainbench.rules import official
from trainbench.rules.evaluation_schedule import INTERVAL_SAMPLES, interval_of
from trainbench.rules.rcp_table import RcpPoint

MAX_STEPS, EVAL_EVERY = "max_steps", "eval_every"
LR, END_LR = "optimizer.lr", "optimizer.end_lr"
WARMUP, DECAY = "optimizer.warmup_steps", "optimizer.decay_steps"
WARMUP_EPOCHS = "optimizer.warmup_epochs"
WARMUP_SAMPLES = "opt_learning_rate_warmup_samples"
# Our key for each hyperparameter of an RCP that a submitter may choose. The rules fix the others,
# except for the gradient accumulation, which follows from the number of ranks.
RCP_KEYS = {
    "opt_base_learning_rate": LR,
    "opt_learning_rate_warmup_steps": WARMUP,
    WARMUP_SAMPLES: WARMUP,
    "opt_learning_rate_warmup_epochs": WARMUP_EPOCHS,
    "opt_learning_rate_warmup_factor": "optimizer.warmup_factor",
    "max_steps": MAX_STEPS,
}
# The rules give these benchmarks no step limit, so ours is raised where the RCP needs more steps.
WITHOUT_STEP_LIMIT = ("deepseekv3_671b", "flux1", "retinanet", "rgat")
WITH_STEP_LIMIT = ("dlrm_dcnv2", "gpt_oss_20b", "llama2_70b_lora", "llama31_405b", "llama31_8b")


def with_recipe(config: Config, stated: Collection[str]) -> Config:
    """Fit the recipe to the batch size. `stated` has the benchmark's keys that the user has set."""
    benchmark = config.built_in
    if benchmark.name not in (*WITH_STEP_LIMIT, *WITHOUT_STEP_LIMIT):
        return config
    recipe = Recipe(benchmark, stated)
    recipe.follow_rcps()
    recipe.follow_rules()
    origins = recipe.origins | {
        key: YOURS for key in sorted(stated) if key.startswith("deepspeed.")
    }
    return config.replace(benchmark=recipe.applied(), origins=origins)


def fixed_by_rules(benchmark: BuiltIn, free: Collection[str]) -> dict[str, float]:
    """What the rules' formulas give, by dotted key, if the `free` keys keep their values."""
    recipe = Recipe(benchmark, free)
    recipe.follow_rules()
    return {key: recipe.values[key] for key in recipe.origins if key not in free}


class Recipe:
    """The values by dotted key, and the origin of each that depends on the batch size."""

    def __init__(self, benchmark: BuiltIn, stated: Collection[str]) -> None:
        self.benchmark, self.batch_size = benchmark, benchmark.global_batch_size
        self.values = dict(leaves(benchmark.model_dump(include={"optimizer", MAX_STEPS})))
        self.values[EVAL_EVERY] = benchmark.eval_every
        self.origins: dict[str, str] = {}
        self.stated = set(stated)
        if self.stated & {WARMUP, WARMUP_EPOCHS}:  # two units of one setting
            self.stated |= {WARMUP, WARMUP_EPOCHS}

    def choose(self, key: str, value: float, origin: str) -> None:
        if key in self.stated:
            self.origins[key] = YOURS
        else:
            self.values[key], self.origins[key] = value, origin

    def applied(self) -> BuiltIn:
        changes = {
            key.removeprefix("optimizer."): self.values[key]
            for key in self.origins.keys() - {MAX_STEPS, EVAL_EVERY}
        }
        optimizer = self.benchmark.optimizer.replace(**changes)
        return self.benchmark.replace(
            optimizer=optimizer,
            max_steps=self.values[MAX_STEPS],
            eval_every=self.values[EVAL_EVERY],
        )

    def follow_rcps(self) -> None:
        """Take the RCP's values. Interpolate between two RCPs, and take the nearest beyond them."""
        table = official.table_of(str(self.benchmark.ruleset), self.benchmark.name)
        if not table:
            return
        size, points = self.batch_size, sorted(table.points, key=lambda point: point.batch_size)
        below = next((one for one in reversed(points) if one.batch_size <= size), points[0])
        above = next((one for one in points if one.batch_size >= size), points[-1])
        weight, origin = 0.0, f"the RCP at batch size {below.batch_size}"
        if below is not above:
            weight = (size - below.batch_size) / (above.batch_size - below.batch_size)
            origin = f"interpolated between the RCPs at {below.batch_size} and {above.batch_size}"
        elif below.batch_size != size:
            origin = f"the nearest RCP, at batch size {below.batch_size}, so it may need tuning"
        lower, upper = _hyperparameters(below), _hyperparameters(above)
        for name, key in RCP_KEYS.items():
            if name not in lower or name not in upper:
                continue
            value = _rounded(lower[name] + weight * (upper[name] - lower[name]), digits=6)
            if name == WARMUP_SAMPLES:
                value /= size
            self.choose(key, math.ceil(value) if key in (WARMUP, MAX_STEPS) else value, origin)
        if self.benchmark.name in WITHOUT_STEP_LIMIT:
            self._leave_time_to_converge(max(*below.counts, *above.counts))

    def _leave_time_to_converge(self, slowest: float) -> None:
        """`slowest` is what the slowest reference run needed, in samples or in epochs."""
        if slowest <= official.MAX_EPOCHS and self.benchmark.samples:
            slowest *= self.benchmark.samples[0]
        if (steps := math.ceil(2 * slowest / self.batch_size)) > self.values[MAX_STEPS]:
            self.choose(MAX_STEPS, steps, "twice the RCP's slowest run")

    def follow_rules(self) -> None:
        """Apply the training rules' interval of evaluations, and their table of hyperparameters."""
        name, size = self.benchmark.name, self.batch_size
        is_in_samples = name in INTERVAL_SAMPLES and self.benchmark.eval_every
        if is_in_samples and (samples := interval_of(name, str(self.benchmark.ruleset), 1)):
            self.choose(EVAL_EVERY, samples, "the rules")
        match name:
            case "llama31_8b" | "gpt_oss_20b":
                self._decay_until(1_200_000, "the rules: 1,200,000")
                self.choose(END_LR, _rounded(self.values[LR] / 10), "the rules: 0.1 x lr")
            case "llama31_405b":
                self.choose(LR, _llama31_405b_lr(size), "the rules: 8e-5 x batch / 1152")
                warmup_steps = math.ceil(8000 * 1152 / size)
                self.choose(WARMUP, warmup_steps, "the rules: 8000 x 1152 / batch")
                steps = math.ceil(1_200_000 * 1152 / size)
                origin = "the rules: 1,200,000 x 1152 / batch"
                self._decay_until(steps, origin)
                self.choose(MAX_STEPS, steps, origin)
            case "deepseekv3_671b":
                lr = _rounded(2.4e-5 * math.sqrt(size / 16384), digits=6)
                self.choose(LR, lr, "the rules: 2.4e-5 x sqrt(batch / 16384)")
                self.choose(WARMUP, 4, "the rules")
                self._decay_until(12_000, "the rules: 12,000")
            case "llama2_70b_lora":
                self._decay_until(self.values[MAX_STEPS], "as in the reference: max_steps")

    def _decay_until(self, last_step: int, origin: str) -> None:
        self.choose(DECAY, max(last_step - self.values[WARMUP], 1), f"{origin} - warmup_steps")


def _hyperparameters(point: RcpPoint) -> dict[str, Any]:
    return dict(point.provenance.get("Hyperparams") or {})


def _rounded(value: float, digits: int = 12) -> float:
    """Round to significant digits, so that logs show 0.0001 and not 0.00010000000000000002."""
    return float(f"{value:.{digits}g}")


def _llama31_405b_lr(batch_size: int) -> float:
    """The rule file compares floats exactly, so this finds a float that it accepts."""
    lr = batch_size * 8e-5 / 1152
    candidates = (_rounded(lr), lr, math.nextafter(lr, 0), math.nextafter(lr, 1))
    return next((one for one in candidates if one * 1152 == batch_size * 8e-5), lr)


def describe_recipe(config: Config) -> list[str]:
    """A line for each value that depends on the batch size, with its origin."""
    benchmark = config.built_in
    values = dict(leaves(benchmark.model_dump(include={"optimizer", MAX_STEPS})))
    lines = [
        f"  {key} = {values[key]:.10g} ({origin})"
        for key, origin in config.origins.items()
        if values.get(key)
    ]
    if benchmark.eval_every:
        first, interval = next(benchmark.evaluated_steps(0)), benchmark.eval_steps
        lines.append(f"  evaluations after step {first}, and then every {interval}")
    return [f"The recipe at batch size {benchmark.global_batch_size}:", *lines]
