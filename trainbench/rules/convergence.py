"""How far a run of an official benchmark had trained, in the unit of its RCP table."""

from collections import defaultdict
from itertools import takewhile
from typing import Any

from trainbench.rules.mllog import Event, Log
from trainbench.rules.run import last, number

# Their progress is in `epoch_num`, which for some holds samples or tokens. Later benchmarks all
# use `samples_count`.
COUNTED_IN_EPOCH_NUM = frozenset(
    {"bert", "dlrm", "dlrm_dcnv2", "gnn", "gpt3", "maskrcnn", "minigo", "resnet", "retinanet"}
    | {"rgat", "rnnt", "ssd", "unet3d"}
)
EVALUATION_KEYS = ("eval_accuracy", "eval_error")
MAX_FID, MIN_CLIP = 90.0, 0.15


def progress_of(evaluation: Event, benchmark: str, ruleset: str) -> int | float | None:
    if benchmark in COUNTED_IN_EPOCH_NUM:
        return number(evaluation.metadata.get("epoch_num"))
    in_steps = (benchmark, ruleset) == ("stable_diffusion", "3.1.0")
    return number(evaluation.metadata.get("step_num" if in_steps else "samples_count"))


def count_of(
    log: Log, benchmark: str, ruleset: str, *, bert_train_samples: bool = False
) -> int | float | None:
    stop = last(log.events, "run_stop")
    events = list(takewhile(lambda event: event is not stop, log.events))
    if benchmark == "bert" and bert_train_samples:
        trained = last(events, "train_samples")
        return number(trained.value) if trained else None
    evaluations = [event for event in events if event.key in EVALUATION_KEYS]
    if benchmark == "stable_diffusion":
        return _first_checkpoint_to_pass(evaluations, ruleset)
    count = progress_of(evaluations[-1], benchmark, ruleset) if evaluations else None
    return None if count is None else round(count, 3)


def _first_checkpoint_to_pass(evaluations: list[Event], ruleset: str) -> int | float | None:
    """Stable Diffusion's two metrics are worked out after training, and logged in any order."""
    passed: dict[Any, set[str]] = defaultdict(set)
    for event in evaluations:
        metric, score = event.metadata.get("metric"), number(event.value)
        if score is not None and (
            (metric == "FID" and score <= MAX_FID) or (metric == "CLIP" and score >= MIN_CLIP)
        ):
            passed[progress_of(event, "stable_diffusion", ruleset)].add(metric)
    return min((at for at, metrics in passed.items() if at and len(metrics) == 2), default=None)
