"""When the text of the rules wants evaluations. The official checker leaves most of it untested."""

import math
from collections.abc import Iterator
from itertools import pairwise
from statistics import median_low

from trainbench.core.findings import Finding, warning
from trainbench.rules.mllog import Log
from trainbench.rules.official import version_of
from trainbench.rules.run import progress_of

# Rounded up to whole steps.
SAMPLES = {
    "deepseekv3_671b": 1,
    "flux1": 262_144,
    "gpt_oss_20b": 12_288,
    "llama2_70b_lora": 384,
    "llama31_405b": 18_432,
    "llama31_8b": 12_288,
    "stable_diffusion": 512_000,
}
EPOCHS = {"dlrm_dcnv2": 0.05, "gnn": 0.05, "retinanet": 1, "rgat": 0.05, "ssd": 1}
EPOCH_TOLERANCE = 0.25  # logs round their epochs, some to two decimals
GPT3_SAMPLES, GPT3_TOKENS_PER_SAMPLE = 24_576, 2048


def interval_of(benchmark: str, ruleset: str, batch_size: int) -> float | None:
    """In the unit of the log's progress; None where it is not known or a rule file checks it."""
    if version_of(ruleset) < (4, 0):
        return None
    if benchmark == "gpt3":
        return math.ceil(GPT3_SAMPLES / batch_size) * batch_size * GPT3_TOKENS_PER_SAMPLE
    samples = (
        46_080 if (benchmark, ruleset) == ("llama31_405b", "5.0.0") else SAMPLES.get(benchmark)
    )
    return math.ceil(samples / batch_size) * batch_size if samples else EPOCHS.get(benchmark)


def skipped(benchmark: str, ruleset: str, batch_size: int) -> int | None:
    """How many evaluations are left out at the start, where that is known."""
    if version_of(ruleset) < (5, 1) or benchmark in EPOCHS or benchmark == "deepseekv3_671b":
        return None
    if benchmark == "llama2_70b_lora":
        return math.floor(0.125 * batch_size + 2)
    return math.floor(0.0026 * batch_size + 12) if benchmark == "llama31_405b" else 0


def first_step(benchmark: str, ruleset: str, batch_size: int, apart: int) -> int:
    """The step that the first evaluation follows, if they come `apart` steps apart."""
    if benchmark == "deepseekv3_671b" and version_of(ruleset) >= (6, 1):
        return math.floor(42 + 24_576 / batch_size)
    return ((skipped(benchmark, ruleset, batch_size) or 0) + 1) * apart


def check_schedule(
    name: str, log: Log, benchmark: str, ruleset: str, batch_size: int
) -> Iterator[Finding]:
    """At most one warning: for the usual gap between evaluations, else for a single evaluation."""
    wanted = interval_of(benchmark, ruleset, batch_size)
    lines = {
        progress: event.line
        for event in log.events
        if event.key == "eval_accuracy" and (progress := progress_of(event, benchmark, ruleset))
    }
    if wanted is None or not lines:
        return
    unit = "epochs" if benchmark in EPOCHS else "tokens" if benchmark == "gpt3" else "samples"
    tolerance = wanted * EPOCH_TOLERANCE if benchmark in EPOCHS else 0
    gaps = {later: later - earlier for earlier, later in pairwise(sorted(lines))}
    odd = [at for at, gap in gaps.items() if abs(gap - wanted) > tolerance]
    rule = f"at batch size {batch_size} the rules want one every {wanted:,.10g}"
    if len(odd) > len(gaps) / 2:
        usual = round(median_low(gaps[at] for at in odd), 3)
        message = f"Evaluations come every {usual:,.10g} {unit}; {rule}."
        yield warning("eval_interval", message, name, lines[odd[0]])
    elif odd:
        gap = round(gaps[odd[0]], 3)
        message = f"This evaluation comes {gap:,.10g} {unit} after the one before; {rule}."
        yield warning("eval_schedule", message, name, lines[odd[0]])
    elif (left_out := skipped(benchmark, ruleset, batch_size)) is not None:
        found, due = min(lines), (left_out + 1) * wanted
        if abs(found - due) > batch_size:  # some count their steps from zero
            message = (
                f"The first evaluation comes at {found:,.10g} {unit}; at batch size {batch_size} "
                f"the rules want it at {due:,.10g}."
            )
            yield warning("eval_schedule", message, name, lines[found])
