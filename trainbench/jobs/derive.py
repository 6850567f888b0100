"""Results of `net --from` and `scale --from`, which measure nothing themselves."""

from collections.abc import Sequence
from pathlib import Path

from trainbench.config.compose import compose
from trainbench.config.overrides import axes_of
from trainbench.core.command_line import split
from trainbench.core.errors import BadInput
from trainbench.core.files import out_folder
from trainbench.core.redaction import redact
from trainbench.jobs.carry_on import conclude
from trainbench.jobs.start_study import options_of, start_study
from trainbench.jobs.study import AnyResult, deliver, publish_result, show_result
from trainbench.network.nccl_tests import imported
from trainbench.report.terminal import console
from trainbench.scaling.gathered import gathered
from trainbench.scaling.plan import Heading
from trainbench.scaling.study import Study, stored_result
from trainbench.tracking.store import store_uri

USABLE = ["out", "tracking", "experiment"]
USABLE += ["net.collectives", "scale.predict", "scale.bandwidths", "scale.worth"]


def run_or_derive(
    command: str,
    overrides: Sequence[str] | None,
    config_dirs: Sequence[Path] | None,
    paths: Sequence[Path] | None,
    ruleset: str | None,
    dry: bool,
    detach: bool,
) -> int:
    if paths and (dry or detach):
        raise BadInput("With --from nothing is run, so drop --dry-run and --detach.")
    if paths:
        return derive(command, overrides or [], paths, ruleset)
    if ruleset:
        raise BadInput("--ruleset is for the logs of --from. A run takes benchmark.ruleset=.")
    study = start_study(command, overrides or [], config_dirs or [], detach=detach, dry=dry)
    return conclude(study) if study else 0


def derive(command: str, words: Sequence[str], paths: Sequence[Path], ruleset: str | None) -> int:
    """A shell's pattern after --from leaves all its files but the first among the overrides."""
    more = [word for word in words if "=" not in word or Path(word).exists()]
    overrides, paths = [w for w in words if w not in more], [*paths, *map(Path, more)]
    for key, _ in map(split, overrides):
        if key not in USABLE:
            raise BadInput(f"With --from nothing is run, so there is no use for {key}.")
    axes = axes_of(overrides, command)
    options, config = options_of(axes, command), compose(axes.shared)
    out = out_folder(config.out, command)
    Study(out).check_unused()
    heading = Heading(
        overrides=[*overrides, *(f"--from={path}" for path in paths)],
        experiment=config.experiment,
        store=redact(store_uri(), []) if config.tracking else None,
    )
    result: AnyResult
    if options.scale:
        result = gathered(heading, options.scale, paths, ruleset)
    else:
        named = options.net.collectives if options.net and "collectives" in axes.options else []
        if len(named) > 1:
            raise BadInput("With --from, net.collectives names the one that the files timed.")
        result = imported(heading, paths, next(iter(named), None))
    out.mkdir(parents=True, exist_ok=True)
    result.save(out / result.file_name)
    console(stderr=True).print(f"Folder: {out}")
    deliver(out, result, {})
    return show_result(result)


def publish_derived(path: Path) -> bool:
    """Whether the folder holds such a result."""
    if result := stored_result(path):
        publish_result(path.absolute(), result, {})
    return result is not None
