"""`tune=true` at one point: which settings are searched, and how each trial is made and stored."""

import math
import signal
from collections.abc import Callable, Collection, Mapping
from functools import reduce
from typing import Literal

from trainbench.config.bench import SHORT_KEYS
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput
from trainbench.launch.nodes import Failure
from trainbench.scaling.bench.plan import Measurement, PlannedPoint
from trainbench.scaling.bench.search import Knob, Settings, Value, search

MICRO_BATCH, COMPILE = SHORT_KEYS["micro_batch"], "benchmark.compile"
ZERO, RECOMPUTE, OVERLAP, BUCKET, PREFETCH = (
    f"benchmark.deepspeed.{name}"
    for name in ("zero", "recompute", "overlap", "bucket_size", "prefetch_size")
)
TUNABLE = (MICRO_BATCH, ZERO, RECOMPUTE, OVERLAP, BUCKET, PREFETCH, COMPILE)
# The sizes to try beside the default, in elements. Each is tried only if the model is larger than
# the second number, since a smaller model would make it the same as the default.
BUCKET_SIZES = {20_000_000: 20_000_000, 500_000_000: 100_000_000}
PREFETCH_SIZES = {200_000_000: 50_000_000}


class Space:
    """The settings that the search may change. None of them changes the work of a step."""

    def __init__(self, config: Config, parameters: int | None, fixed: Collection[str]) -> None:
        settings, (micro, accumulation) = config.built_in.deepspeed, config.batches()
        start: Settings = {key: _value_at(config, key) for key in TUNABLE} | {MICRO_BATCH: micro}
        share = micro * accumulation
        sizes = [size for size in range(1, share + 1) if share % size == 0]
        is_micro_fixed = MICRO_BATCH in fixed or settings.accumulation
        self.micro = Knob(MICRO_BATCH, [micro] if is_micro_fixed else sizes)
        lowest_stage = {None: 0, "optimizer": 1, "all": 3}[settings.offload]

        def from_stage(lowest: int) -> Callable[[Mapping[str, Value]], bool]:
            return lambda chosen: (chosen.get(ZERO, settings.zero) or 0) >= lowest

        def sizes_for(key: str, table: dict[int, int]) -> list[Value]:
            tried = (size for size, above in table.items() if (parameters or math.inf) > above)
            return list(dict.fromkeys([start[key], *tried]))

        knobs = [
            Knob(ZERO, range(3, lowest_stage - 1, -1), frees_memory=config.zero_ranks > 1),
            Knob(RECOMPUTE, [True, False], frees_memory=True),
        ]
        if config.zero_ranks > 1:
            if config.device == "cuda":  # by default it is on, and on CPUs it has no effect
                overlaps = [False, start[OVERLAP]] if start[OVERLAP] is not False else [False, True]
                knobs.append(Knob(OVERLAP, overlaps, applies=from_stage(1)))
            knobs.append(Knob(BUCKET, sizes_for(BUCKET, BUCKET_SIZES), applies=from_stage(1)))
            knobs.append(Knob(PREFETCH, sizes_for(PREFETCH, PREFETCH_SIZES), applies=from_stage(3)))
        # This comes last, so that the trials before it are not slowed down by compiling.
        knobs.append(Knob(COMPILE, [True, False], frees_memory=True))
        self.knobs = [knob for knob in knobs if knob.key not in fixed and len(knob.values) > 1]
        self.start = {knob.key: start[knob.key] for knob in (self.micro, *self.knobs)}

    def smallest(self) -> Settings:
        """The settings that need the least memory."""
        savers = [self.micro, *(knob for knob in self.knobs if knob.frees_memory)]
        return self.start | {knob.key: knob.values[0] for knob in savers}


def fixed_keys(config: Config, given_keys: Collection[str]) -> list[str]:
    """What the user has chosen is not searched, whether by an override or in a DeepSpeed file."""
    fixed = {*given_keys, *([ZERO] if "deepspeed" in given_keys else [])}
    if config.built_in.deepspeed.file:
        fixed |= {MICRO_BATCH, ZERO, OVERLAP, BUCKET, PREFETCH}
    return [key for key in TUNABLE if key in fixed]


def space_of(point: PlannedPoint) -> Space:
    return Space(point.training, point.parameters, point.fixed)


def _value_at(config: Config, key: str) -> Value:
    value: Value = reduce(getattr, key.split("."), config)  # type: ignore[assignment]
    return value


def tune(
    space: Space,
    stored: list[Measurement],
    launch: Callable[[Settings], Measurement],
    store: Callable[[Measurement], None],
) -> Settings | None:
    """The fastest settings, or None if none fits. Trials that are `stored` are not made again."""
    trials = list(stored)

    def trial(settings: Settings, number: int) -> float | Literal["oom"]:
        if len(made := [one for one in trials if one.settings == settings]) <= number:
            has_own_settings = all(
                settings[knob.key] == space.start[knob.key] for knob in space.knobs
            )
            is_optional = not has_own_settings or any(one.launch for one in trials)
            made.append(_tried(settings, launch, is_optional=is_optional))
            trials.append(made[-1])
            store(made[-1])
        if any(one.is_oom for one in made):  # settings that fit only sometimes are of no use
            return "oom"
        return timed.step_seconds if (timed := made[number].launch) else math.inf

    return search(space.micro, space.knobs, space.start, trial)


def _tried(
    settings: Settings, launch: Callable[[Settings], Measurement], *, is_optional: bool
) -> Measurement:
    """A setting that the workload cannot use ends its trial, and the search goes on.

    If the benchmark's own settings fail before anything has run, the point fails instead.
    """
    try:
        return launch(settings).replace(settings=settings)
    except (BadInput, Failure) as error:
        # A lost node or a killed rank says nothing about the settings, and is retried as a fault.
        is_fault = isinstance(error, Failure) and error.code in (None, -signal.SIGKILL)
        if is_fault or not is_optional:
            raise
        return Measurement(settings=settings, message=str(error))
