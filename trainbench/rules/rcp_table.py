"""RCP tables, which list the samples that reference runs took to converge, and their merging.

A merge loses no run and counts none twice, since runs are told apart by their seeds. Where a point
pools several series, its provenance has the training recipe, the seeds of all its runs, and under
`series` the date, system and seeds of each series.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import fmean, variance
from typing import Annotated, Any

from pydantic import Field, PositiveInt, field_validator

from trainbench.core.errors import BadInput
from trainbench.core.models import Frozen, Stored, digest, flattened

Count = Annotated[int | float, Field(gt=0, allow_inf_nan=False)]
MIN_RUNS = 3  # the fastest and the slowest are dropped
# This is a key of the provenance and not a field, so that earlier releases can read a shared store.
INTERVAL_KEY = "samples_between_evaluations"
VARIABLES_KEY = "shell"  # hashes of the variables that the user's code may read from the shell
# Runs are pooled only if these keys are equal. "Hyperparams" is the official format's key.
RECIPE_KEYS = (
    *("optimizer", "precision", "eval_every", "eval_epochs"),
    *("command", "env", "hyperparameters", "Hyperparams", VARIABLES_KEY),
)
# Early tables lack the optimiser settings that came later, and were made with these values.
IMPLIED_OPTIMIZER = {
    "name": "adamw",
    "decay_vectors": True,
    "warmup_epochs": 0.0,
    "warmup_factor": 0.0,
    "decay": "cosine",
    "power": 1.0,
}
MAX_NAMED_DIFFERENCES = 3
SUSPICIOUS_STANDARD_ERRORS = 4


class RcpPoint(Frozen):
    """The reference runs at one batch size. `counts` has each run's samples to converge."""

    batch_size: PositiveInt
    counts: list[Count] = Field(min_length=MIN_RUNS)
    provenance: dict[str, Any] = Field(default_factory=dict)

    @property
    def eval_interval(self) -> float:
        """The samples between evaluations, or 0 if not recorded, as in official tables."""
        interval = self.provenance.get(INTERVAL_KEY)
        return interval if isinstance(interval, int | float) and 0 < interval < math.inf else 0

    @property
    def seeds(self) -> list[int]:
        """The seed of each run, or an empty list if the point does not record them all."""
        seeds = self.provenance.get("seeds")
        if not isinstance(seeds, list) or len(seeds) != len(self.counts):
            return []
        return seeds if all(isinstance(seed, int) for seed in seeds) else []

    @property
    def series(self) -> list[dict[str, Any]]:
        """The provenance of each series of reference runs that the point pools."""
        match self.provenance.get("series"):
            case [*series] if series and all(isinstance(s, dict) and "seeds" in s for s in series):
                return series
        return [self.provenance]


class RcpTable(Stored):
    benchmark: str
    # What the table is valid for: a digest of model, data and target, or "mlperf-<ruleset>".
    subject: str
    model_parameters: int | None = None
    points: list[RcpPoint] = Field(min_length=1)

    @field_validator("points")
    @classmethod
    def _in_order(cls, points: list[RcpPoint]) -> list[RcpPoint]:
        sizes = [point.batch_size for point in points]
        if repeated := {size for size in sizes if sizes.count(size) > 1}:
            raise ValueError(f"batch size {min(repeated)} stands more than once")
        return sorted(points, key=lambda point: point.batch_size)

    @property
    def digest(self) -> str:
        # Leaving out defaults keeps the hash of a stored table when a later release adds a field.
        return digest(self.model_dump(exclude_defaults=True))

    @property
    def batch_sizes(self) -> list[int]:
        return [point.batch_size for point in self.points]

    def point_at(self, batch_size: int | None) -> RcpPoint | None:
        return next((point for point in self.points if point.batch_size == batch_size), None)


def merge(base: RcpTable | None, new: RcpTable, *, replace: bool = False) -> RcpTable:
    """Add the runs of `new` to `base`. `replace` drops the old runs at the same batch sizes."""
    if base is None:
        return new
    sizes = [size for size in (base.model_parameters, new.model_parameters) if size]
    if len(set(sizes)) > 1:
        if replace:
            return new
        raise BadInput(
            f"The RCP table is for a model of {sizes[0]:,} parameters, and the new runs are of one "
            f"with {sizes[1]:,}. Pass --replace to drop all of the table's runs."
        )
    points = {point.batch_size: point for point in base.points}
    for point in new.points:
        old = points.get(point.batch_size)
        points[point.batch_size] = _pooled(old, point) if old and not replace else point
    return RcpTable(
        benchmark=new.benchmark,
        subject=base.subject,
        model_parameters=sizes[0] if sizes else None,
        points=list(points.values()),
    )


def require_same_recipe(point: RcpPoint, provenance: Mapping[str, Any]) -> None:
    """Refuse to pool runs of different training recipes, since they converge differently."""
    recipes = _recipe(point.provenance), _recipe(provenance)
    # Early tables do not record the shell's variables, and nor does a series that is only planned.
    shells = [recipe.pop(VARIABLES_KEY, None) for recipe in recipes]
    old, new = (dict(flattened(recipe)) for recipe in recipes)
    differences = [
        f"{key} is {new.get(key, 'not stated')} and was {old.get(key, 'not stated')}"
        for key in new | old
        if old.get(key) != new.get(key)
    ]
    match shells:
        case [dict(then), dict(now)]:
            changed = (name for name in then | now if then.get(name) != now.get(name))
            differences += [f"{name} differs in your shell" for name in changed]
    if differences:
        raise BadInput(
            f"The new runs have another recipe than the table's {len(point.counts)} runs at batch "
            f"size {point.batch_size}: {'; '.join(differences[:MAX_NAMED_DIFFERENCES])}. "
            "Use the table's recipe to add to them, or pass --replace to drop them."
        )


def _recipe(provenance: Mapping[str, Any]) -> dict[str, Any]:
    recipe = {key: provenance[key] for key in RECIPE_KEYS if key in provenance}
    if isinstance(recipe.get("optimizer"), dict):
        recipe["optimizer"] = IMPLIED_OPTIMIZER | recipe["optimizer"]
    return recipe


def _pooled(old: RcpPoint, new: RcpPoint) -> RcpPoint:
    require_same_recipe(old, new.provenance)
    added = _extra_runs(new, old)
    if added and _contains(new, old) and bool(new.seeds) == bool(old.seeds):
        return new
    if not (old.seeds and new.seeds):
        if not added:
            return old
        raise BadInput(
            f"Without their seeds, the new runs at batch size {old.batch_size} cannot be told from "
            f"the table's {len(old.counts)}. List all runs in one file, or pass --replace to drop "
            "the table's."
        )
    interval = max(old.eval_interval, new.eval_interval)
    recorded_interval = {INTERVAL_KEY: interval} if interval else {}
    if not added:
        return old.replace(provenance=old.provenance | recorded_interval)
    known = set(old.seeds)
    seeds = [seed for seed in new.seeds if seed not in known]
    provenance = {
        **_recipe(new.provenance),
        **recorded_interval,
        "seeds": old.seeds + seeds,
        "series": [*_series_of(old, known), *_series_of(new, set(seeds))],
    }
    return RcpPoint(batch_size=old.batch_size, counts=old.counts + added, provenance=provenance)


def _series_of(point: RcpPoint, seeds: set[int]) -> Iterator[dict[str, Any]]:
    """Yield the provenance of each of the point's series that ran any of these seeds."""
    for series in point.series:
        if matching := [seed for seed in series["seeds"] if seed in seeds]:
            yield {k: v for k, v in series.items() if k not in RECIPE_KEYS} | {"seeds": matching}


def _extra_runs(point: RcpPoint, other: RcpPoint | None) -> list[float]:
    """The counts of the runs that `point` has and `other` lacks."""
    if other is None:
        return point.counts
    if point.seeds and other.seeds:
        known = set(other.seeds)
        return [n for seed, n in zip(point.seeds, point.counts, strict=True) if seed not in known]
    return list((Counter(point.counts) - Counter(other.counts)).elements())


def _contains(point: RcpPoint, part: RcpPoint) -> bool:
    """Whether `point` has every run of `part`, with the same counts."""
    return not _extra_runs(part, point) and Counter(part.counts) <= Counter(point.counts)


def describe_merge(before: RcpTable | None, offered: RcpTable, after: RcpTable) -> Iterator[str]:
    """Say what a merge did with the old and the new runs, in a sentence per batch size."""
    for size in sorted({*offered.batch_sizes, *(before.batch_sizes if before else [])}):
        old = before.point_at(size) if before else None
        new, now = offered.point_at(size), after.point_at(size)
        if old and not (now and _contains(now, old)):
            instead = f" for {len(now.counts)} new ones" if now else ""
            yield f"Batch size {size}: dropped the table's {len(old.counts)} runs{instead}."
        elif new and now:
            added = _extra_runs(now, old)
            repeated = len(new.counts) - len(added)
            note = f" The table already had {repeated} of the new runs." if repeated > 0 else ""
            yield f"Batch size {size}: added {len(added)} runs, for {len(now.counts)} in all.{note}"
            if old and _disagree(old.counts, added, now.eval_interval):
                yield (
                    f"warning: The new runs took {fmean(added):,.7g} on average and the earlier "
                    f"ones {fmean(old.counts):,.7g}, which luck does not explain. If the training "
                    "has changed, repeat this command with --replace."
                )


def _disagree(first: list[float], second: list[float], eval_interval: float) -> bool:
    """Whether the means of two groups of runs differ by more than chance explains."""
    if len(second) < 2:
        return False
    error = math.sqrt(variance(first) / len(first) + variance(second) / len(second))
    return abs(fmean(first) - fmean(second)) > max(
        SUSPICIOUS_STANDARD_ERRORS * error, eval_interval
    )


class VersionedTable(Frozen):
    """An RCP table with its hash, and where it came from."""

    table: RcpTable
    digest: str
    version: int | None = None  # set only if the table was read from the tracking store
    origin: str  # bundled, official, generated, imported or file
