"""The samples that a benchmark needs to reach its target, from which `bench` projects a time."""

from trainbench.config.schema import Config
from trainbench.core.errors import BadInput
from trainbench.rules import official
from trainbench.rules.rcp import Rules, reference_for
from trainbench.rules.rcp_table import RcpTable
from trainbench.series.adapter import adapter_of


def samples_to_target(config: Config, table: RcpTable) -> float | None:
    """The reference runs' mean, or None if their RCPs do not cover this work and batch size."""
    benchmark = config.built_in
    if not min(table.batch_sizes) <= benchmark.global_batch_size <= max(table.batch_sizes):
        return None
    rules = Rules(runs=benchmark.runs)
    if benchmark.ruleset:
        rules = official.rules_of(benchmark.name)
        try:  # an official table is found by name, so it is also found for a shrunk model
            adapter_of(config).check_config()
        except BadInput:
            return None
    if not (reference := reference_for(table, benchmark.global_batch_size, rules)):
        return None
    if benchmark.ruleset and reference.mean <= official.MAX_EPOCHS:
        return reference.mean * benchmark.samples[0] if benchmark.samples else None
    return reference.mean
