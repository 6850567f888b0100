"""How often the MLPerf rules want evaluations, which the official checker mostly ignores."""

import math
from collections.abc import Iterator
from itertools import pairwise
from statistics import median_low

from trainbench.core.findings import Finding, warning
from trainbench.rules.mllog import Log
from trainbench.rules.official import version_of
from trainbench.rules.run import progress_of

# The interval between evaluations. An interval in samples is rounded up to whole steps.
INTERVAL_SAMPLES = {
    "deepseekv3_671b": 1,
    "flux1": 262_144,
    "gpt_oss_20b": 12_288,
    "llama2_70b_lora": 384,
    "llama31_405b": 18_432,
    "llama31_8b": 12_288,
    "stable_diffusion": 512_000,
}
INTERVAL_EPOCHS = {"dlrm_dcnv2": 0.05, "gnn": 0.05, "retinanet": 1, "rgat": 0.05, "ssd": 1}
EPOCH_TOLERANCE = 0.25  # logs round their epochs, some to two decimals
GPT3_SAMPLES, GPT3_TOKENS_PER_SAMPLE = 24_576, 2048


def interval_of(benchmark: str, ruleset: str, batch_size: int) -> float | None:
    """Return the interval in the log's unit, or None if it is unknown or a rule file checks it."""
    if version_of(ruleset) < (4, 0):
        return None
    if benchmark == "gpt3":
        return math.ceil(GPT3_SAMPLES / batch_size) * batch_size * GPT3_TOKENS_PER_SAMPLE
    samples = INTERVAL_SAMPLES.get(benchmark)
    if (benchmark, ruleset) == ("llama31_405b", "5.0.0"):
        samples = 46_080
    if samples:
        return math.ceil(samples / batch_size) * batch_size
    return INTERVAL_EPOCHS.get(benchmark)


def skipped_evaluations(benchmark: str, ruleset: str, batch_size: int) -> int | None:
    """Return how many evaluations the rules skip at the start of a run, or None if unknown."""
    if (
        version_of(ruleset) < (5, 1)
        or benchmark in INTERVAL_EPOCHS
        or benchmark == "deepseekv3_671b"
    ):
        return None
    if benchmark == "llama2_70b_lora":  # the formulas are those of the MLPerf rules
        return math.floor(0.125 * batch_size + 2)
    return math.floor(0.0026 * batch_size + 12) if benchmark == "llama31_405b" else 0


def first_eval_step(benchmark: str, ruleset: str, batch_size: int, interval_steps: int) -> int:
    """Return the step after which the first evaluation is due."""
    if benchmark == "deepseekv3_671b" and version_of(ruleset) >= (6, 1):
        return math.floor(42 + 24_576 / batch_size)
    return ((skipped_evaluations(benchmark, ruleset, batch_size) or 0) + 1) * interval_steps


def check_schedule(
    name: str, log: Log, benchmark: str, ruleset: str, batch_size: int
) -> Iterator[Finding]:
    """Give at most one warning: about the usual interval, or else about a single evaluation."""
    wanted = interval_of(benchmark, ruleset, batch_size)
    lines = {
        progress: event.line
        for event in log.events
        if event.key == "eval_accuracy" and (progress := progress_of(event, benchmark, ruleset))
    }
    if wanted is None or not lines:
        return
    if benchmark in INTERVAL_EPOCHS:
        unit, tolerance = "epochs", wanted * EPOCH_TOLERANCE
    else:
        unit, tolerance = "tokens" if benchmark == "gpt3" else "samples", 0
    gaps = {later: later - earlier for earlier, later in pairwise(sorted(lines))}
    irregular = [at for at, gap in gaps.items() if abs(gap - wanted) > tolerance]
    rule = f"at batch size {batch_size} the rules want one every {wanted:,.10g}"
    if len(irregular) > len(gaps) / 2:
        usual = round(median_low(gaps[at] for at in irregular), 3)
        message = f"Evaluations come every {usual:,.10g} {unit}; {rule}."
        yield warning("eval_interval", message, name, lines[irregular[0]])
    elif irregular:
        gap = round(gaps[irregular[0]], 3)
        message = f"This evaluation comes {gap:,.10g} {unit} after the one before; {rule}."
        yield warning("eval_schedule", message, name, lines[irregular[0]])
    elif (left_out := skipped_evaluations(benchmark, ruleset, batch_size)) is not None:
        found, due = min(lines), (left_out + 1) * wanted
        if abs(found - due) > batch_size:  # some implementations count steps from zero
            message = (
                f"The first evaluation comes at {found:,.10g} {unit}; at batch size {batch_size} "
                f"the rules want it at {due:,.10g}."
            )
            yield warning("eval_schedule", message, name, lines[found])
