"""The settings that a command logs, which show its work wherever it took them from."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, takewhile
from statistics import median

from trainbench.config.variables import LIKE_A_LABEL, OF_THE_BATCH
from trainbench.core.findings import Finding, warning
from trainbench.core.models import leaves
from trainbench.rules.mllog import Log
from trainbench.rules.result import Run
from trainbench.rules.run import evaluation_of
from trainbench.series.changes import MAX_PACE_SHIFT
from trainbench.series.timestamps import progress_of

# The events of a run, its measurements, and what describes the job or its system.
NO_SETTING = re.compile(
    r"(?i)(trainbench|submission)_.*|cache_clear|tracked_stats|weights_initialization|file|lineno"
    r"|(eval|train)_(accuracy|error|loss)|(block|epoch|eval)_(start|stop)|out(put)?|revision"
    r"|(.*_)?(seed|time|seconds|ms|throughput|host(name)?s?|gpu|cpu|device|driver|backend)"
    r"|(.*_)?(world_size|workers|threads|per_(node|rank)|parallelism|parallel_size)|[dtp]p(_size)?"
    r"|(n_?|num_|number_of_|local_|global_)?(rank|node|gpu|device|proc|processe)s?"
    r"|(gpu|cpu|device|git|nccl|slurm|peak)_.*"
)
# These are tuned to the batch size, and so may differ where that does.
OF_THE_OPTIMISER = re.compile(r"(?i)opt_|learning_rate|warmup|decay|(\b|_)(lr|steps)(\b|_)")


def settings_in(log: Log) -> dict[str, str]:
    """The values that a run logs before its first evaluation of a trained model, and keeps."""
    values: defaultdict[str, set[str]] = defaultdict(set)
    opening = takewhile(lambda event: not (evaluation_of(event) and progress_of(event)), log.events)
    keys = {event.key for event in opening if not progress_of(event)}
    keys = set(filter(_is_setting, keys)) - {"run_stop"}
    for event in log.events:
        if event.key in keys:
            own = {} if event.value is None else {event.key: event.value}
            for key, value in (*leaves(own), *leaves(event.metadata, f"{event.key}.")):
                is_whole = isinstance(value, float) and value.is_integer()
                values[key].add(str(int(value) if is_whole else value))
    return {
        key: min(found)
        for key, found in values.items()
        if len(found) == 1 and _is_setting(key.rpartition(".")[2])
    }


def _is_setting(key: str) -> bool:
    return not any(kind.fullmatch(key) for kind in (NO_SETTING, LIKE_A_LABEL, OF_THE_BATCH))


def shared_settings(logs: Iterable[Log]) -> dict[str, str]:
    """The settings that have one value in all the runs."""
    found = [settings_in(log).items() for log in logs]
    return dict(sorted(set(found[0]).intersection(*found))) if found else {}


def settings_findings(logs: Mapping[str, Log], runs: Sequence[Run]) -> Iterator[Finding]:
    """Report a setting that changed once within a series, if the pace changed along with it."""
    paces = {
        run.log: run.seconds / (run.trained or run.samples or 1) for run in runs if run.seconds
    }
    if len(paces) < 3:  # it takes three runs to tell a change from a value of each run's own
        return
    settings = {name: settings_in(logs[name]) for name in paces}
    for key in sorted(set.intersection(*map(set, settings.values()))):
        values = {name: found[key] for name, found in settings.items()}
        periods = [(value, list(names)) for value, names in groupby(values, values.get)]
        medians = [median(paces[name] for name in names) for _, names in periods]
        if len(periods) == 2 and max(medians) > MAX_PACE_SHIFT * min(medians):
            (before, _), (after, names) = periods
            yield warning(
                "settings_changed",
                f"The runs log {key} as {before}, and from {names[0]} on as {after}. The time per "
                "sample changed too, so the result is provisional.",
            )
