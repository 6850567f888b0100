"""Writes valid results as an MLPerf submission: their logs, systems, code and scripts."""

import math
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from trainbench.audit import relabel_logs, tree
from trainbench.audit.auditor import audit
from trainbench.audit.implementation import write_implementation
from trainbench.audit.masking import masked_log_line
from trainbench.audit.package import Entry, write_json
from trainbench.audit.system_description import describe_system, read_system
from trainbench.config.schema import UNNAMED_ORG, Config
from trainbench.core.errors import BadInput, TrainbenchError
from trainbench.core.findings import Finding
from trainbench.rules.mllog import MAX_RECORD_BYTES, open_log, read_log, without_colour
from trainbench.rules.official import ruleset_named
from trainbench.rules.power import power_folder
from trainbench.rules.result import PROVISIONAL, Result
from trainbench.rules.run import value_of
from trainbench.rules.submission import RCP_BYPASS

# The findings that `rcp-bypass` leaves to the review, and the others that keep a result from it.
BYPASSED = {"rcp_too_fast", "rcp_missing", "rcp_unofficial"}
UNFIT = PROVISIONAL | BYPASSED | {"run_count", "unknown_benchmark"}
LABEL_KEYS = ("submission_org", "submission_platform", "config_filename")


class NotSubmittable(TrainbenchError):
    exit_code = 1


def export(
    folders: Sequence[Path],
    package: Path,
    *,
    ruleset: str | None = None,
    system_file: Path | None = None,
    code: Path | None = None,
    rcp_bypass: bool = False,
) -> list[Entry]:
    """Add results to a new or existing package. Nothing is added unless all can be."""
    for folder in (*folders, code):
        if folder and not folder.is_dir():
            raise BadInput(f"{folder} is not a folder.")
    given = read_system(system_file) if system_file else {}
    entries = [
        Entry(source, result, describe_system(source, result, given))
        for source, result in list(_submittable(folders, ruleset, rcp_bypass))
    ]
    package = package.resolve()
    _refuse_clashes(entries, package)
    # Stage on the package's file system, so that finished parts can be renamed into place.
    nearest = next(folder for folder in (package, *package.parents) if folder.exists())
    with tempfile.TemporaryDirectory(prefix=".export-", dir=nearest) as name:
        staged = Path(name)
        for entry in entries:
            _write_results(entry, staged)
            _verify(entry, staged)
            write_implementation(entry, staged, code and code.resolve(), package)
            entry.warnings += [*_label_warnings(entry, staged), *_review_warnings(entry.result)]
        patterns = ("systems/*", "benchmarks/*/implementations/*", "results/*/*")
        for part in [path for pattern in patterns for path in staged.glob(pattern)]:
            target = package / part.relative_to(staged)
            if not target.exists():  # results may share a system, or trainbench's source
                target.parent.mkdir(parents=True, exist_ok=True)
                part.rename(target)
    return entries


def _submittable(
    folders: Sequence[Path], ruleset: str | None, rcp_bypass: bool
) -> Iterator[tuple[Path, Result]]:
    rulesets = set()
    for folder in folders:
        for result in audit(folder, ruleset):
            source = Path(os.path.abspath(folder / result.path))  # noqa: PTH100 - as audit does
            _require_fit(source, result, rcp_bypass=rcp_bypass)
            if ruleset and result.ruleset not in (None, ruleset_named(ruleset)):
                raise BadInput(f"{source} follows the ruleset {result.ruleset}. Drop --ruleset.")
            if result.ruleset:
                rulesets.add(result.ruleset)
            yield source, result
    if len(rulesets) > 1:
        listed = " and ".join(sorted(rulesets))
        raise BadInput(f"These results follow the rulesets {listed}. A package is for one round.")


def _require_fit(source: Path, result: Result, *, rcp_bypass: bool = False) -> None:
    scored = {run.log for run in result.runs if run.in_window}
    reasons = [
        finding
        for finding in sorted(result.findings, key=lambda f: (f.level != "error", bool(f.file)))
        if finding.level == "error"
        or (finding.code in UNFIT and result.verdict != "valid")
        or (finding.code == "incomplete_log" and finding.file in scored)
    ]
    if result.verdict == "valid" and not reasons:
        return
    if result.ruleset and reasons and all(reason.code in BYPASSED for reason in reasons):
        if rcp_bypass or RCP_BYPASS in tree.options_of(source):
            return
        remedy = " To leave this to MLCommons' review, pass --rcp-bypass."
    else:
        reasons, remedy = sorted(reasons, key=lambda reason: reason.code in BYPASSED), ""
    why = ""
    if reasons:
        reason = reasons[0]
        why = f" {reason.file}: {reason.message}" if reason.file else f" {reason.message}"
    state = "not fit to submit" if result.verdict == "valid" else result.verdict
    raise NotSubmittable(
        f"The result in {source} is {state}, so nothing was exported.{why}{remedy}"
    )


def _refuse_clashes(entries: list[Entry], package: Path) -> None:
    if blocker := next((p for p in (package, *package.parents) if p.is_file()), None):
        raise BadInput(f"{blocker} is a file. Give a folder to --to.")
    for index, entry in enumerate(entries):
        for part in (entry.results, entry.implementation):
            if (package / part).exists():
                raise BadInput(f"{package / part} exists. Remove it, or export to another folder.")
        path = package / entry.system_file
        if path.exists() and read_system(path) != entry.system:
            raise BadInput(f"{path} describes another system. Give this one another system_name.")
        for other in entries[:index]:
            same_name = other.system_file == entry.system_file
            if other.results == entry.results or (same_name and other.system != entry.system):
                raise BadInput(
                    f"{other.source} and {entry.source} would both be {entry.system_name}. "
                    "Export them one at a time, each with a system_name of its own."
                )


def _review_warnings(result: Result) -> Iterator[str]:
    """Repeat the result's warnings. Those that differ only in their numbers are said once."""
    alike: defaultdict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in result.findings:
        if finding.level == "warning":
            alike[finding.code, re.sub(r"\d[\d,.]*", "", finding.message)].append(finding)
    for first, *others in alike.values():
        place = f"{first.file}: " if first.file else ""
        more = f" ({len(others)} more like it)" if others else ""
        yield f"A reviewer may object: {place}{first.message}{more}"


def _write_results(entry: Entry, staged: Path) -> None:
    folder, series = staged / entry.results, entry.series
    log_paths = series.log_paths() if series else {}
    runs = [run for run in entry.result.runs if run.in_window]
    # The official summarizer crashes on a set in which only some runs have power logs.
    unmeasured = [run.log for run in runs if run.compliant and run.energy_joules is None]
    lacks_power = bool(series and unmeasured)
    if (
        series
        and lacks_power
        and (series.config.launcher.power or (series.path / "power").is_dir())
    ):
        entry.warnings.append(f"The package has no power logs, since {unmeasured[0]} has none.")
    for index, run in enumerate(runs):
        name = f"result_{index}.txt"
        _copy_log(log_paths.get(run.log, entry.source / run.log), folder / name)
        for power_log in [] if lacks_power else power_folder(entry.source, run.log).glob("*.txt*"):
            _copy_log(power_log, power_folder(folder, name) / power_log.name.removesuffix(".gz"))
    if series:
        entry.labels.update(_missing_labels(entry, folder / "result_0.txt"))
    if series and entry.labels:
        relabel_logs.relabel(folder, entry.labels)
        entry.warnings.append(
            f"The runs logged placeholders for {', '.join(entry.labels)}. The exported logs have "
            "the real values, and the script that changed them is included, as the rules ask."
            + _label_advice(series.config, entry.labels)
        )
    if entry.is_bypassed:
        # The official checker compares whole lines, so a line end would hide the option.
        (folder / "package_checker_params").write_text(RCP_BYPASS)
        entry.warnings.append(f"It is exported under {RCP_BYPASS}, so the review must accept it.")
    write_json(folder / "scaling.json", {"scaling_factor": entry.result.rcp.factor})
    write_json(staged / entry.system_file, entry.system)


def _copy_log(source: Path, target: Path) -> None:
    """Copy a log with its secrets masked. The official parser reads neither gzip nor colours."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with open_log(source) as original, target.open("wb") as copy:
        for line in iter(partial(original.readline, MAX_RECORD_BYTES), b""):
            line = without_colour(line) if b"MLLOG" in line else line
            copy.write(masked_log_line(line))


def _labels_in(log_file: Path) -> dict[str, str]:
    log = read_log(log_file, LABEL_KEYS)
    return {key: str(value) for key in LABEL_KEYS if (value := value_of(log, key)) is not None}


def _missing_labels(entry: Entry, log_file: Path) -> dict[str, str]:
    """The real values of the labels for which a series logged a placeholder."""
    assert entry.series
    config, logged = entry.series.config, _labels_in(log_file)
    real = {
        "submission_org": entry.system["submitter"],
        "submission_platform": entry.system["system_name"],
    }
    if config.benchmark.workload_class:
        real["config_filename"] = config.labels()["config_filename"]
    placeholders = {UNNAMED_ORG, "plan.json"}  # release 0.2.0 logged the latter as its config
    if not config.submission.platform:
        placeholders.add(config.labels()["submission_platform"])
    return {
        key: real[key]
        for key, value in logged.items()
        if value != real.get(key, value) and (value in placeholders or "PLACEHOLDER" in value)
    }


def _label_advice(config: Config, labels: dict[str, str]) -> str:
    keys = [key for key in ("org", "platform") if f"submission_{key}" in labels]
    unset = [f"submission.{key}=" for key in keys if not getattr(config.submission, key)]
    ignored = [f"MLPERF_SUBMISSION_{k.upper()}" for k in keys if getattr(config.submission, k)]
    advice = f" To log them from the start, run with {' and '.join(unset)}." if unset else ""
    if ignored:
        advice += f" The command was given {' and '.join(ignored)}, and has to log what it gets."
    return advice


def _label_warnings(entry: Entry, staged: Path) -> Iterator[str]:
    logged = _labels_in(staged / entry.results / "result_0.txt")
    submitter = str(entry.system["submitter"])
    if (org := logged.get("submission_org", submitter)).casefold() != submitter.casefold():
        yield f"The logs name {org} as their submitter, and the system description {submitter}."
    name = Path(logged.get("config_filename", "")).name
    if name and name not in {path.name for path in (staged / entry.implementation).rglob("*")}:
        yield f"The logs name the config {name}. Add it to {entry.implementation}."


def _verify(entry: Entry, staged: Path) -> None:
    """Audit the exported copy as a reviewer would, without the series' plan or options."""
    if entry.result.ruleset is None:
        return
    (copy,) = audit(staged / entry.results, entry.result.ruleset)
    _require_fit(entry.source, copy, rcp_bypass=entry.is_bypassed)
    if not math.isclose(copy.score_seconds or 0, entry.result.score_seconds or 0):
        raise NotSubmittable(
            f"{entry.source} scores {entry.result.score_seconds} s, and {copy.score_seconds} s "
            "as the official tools read its logs with their RCP table. If only the table differs, "
            "export the logs from a plain folder."
        )
