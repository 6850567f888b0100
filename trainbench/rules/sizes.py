"""The sizes of model and data that a log states. Runs that differ in them did different work."""

from collections.abc import Iterable, Iterator, Mapping

from trainbench.core.findings import Finding, error
from trainbench.rules.mllog import Log
from trainbench.rules.run import number, value_of

# Not train_samples, in which some implementations count the samples that they have seen.
SIZE_KEYS = ("model_parameters", "eval_samples", "max_sequence_length")


def sizes_of(logs: Iterable[Log]) -> dict[str, int | float]:
    found = ((key, number(value_of(log, key))) for log in logs for key in SIZE_KEYS)
    return {key: size for key, size in found if size}


def mixed_sizes(logs: Mapping[str, Log]) -> Iterator[Finding]:
    if len(sizes := {number(value_of(log, SIZE_KEYS[0])) or 0 for log in logs.values()} - {0}) > 1:
        listed = " and ".join(f"{size:,.0f}" for size in sorted(sizes))
        yield error("mixed_models", f"The runs log models of {listed} parameters.")
