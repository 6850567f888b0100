"""Compares a short run with the same stretch of the published runs, and projects the score."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Literal

from trainbench.config.benchmark import Wrapped
from trainbench.config.published import Published
from trainbench.config.schema import Config
from trainbench.core.findings import Finding, error, has_error, note, warning
from trainbench.core.models import Frozen, Stored
from trainbench.core.ranges import hostlist
from trainbench.report.document import Block, Document, Table, Text, cell, finding_text
from trainbench.report.text import seconds_text
from trainbench.reproduce.pace import (
    Stretch,
    has_just_changed,
    paces_of,
    projected_slowdown,
    stretches_of,
)
from trainbench.rules.mllog import Event, Log
from trainbench.rules.run import first, value_of
from trainbench.rules.system import gpu_model
from trainbench.series.attempt import Attempt
from trainbench.series.command import SHORT_RUN_END
from trainbench.series.published_settings import (
    changed_settings,
    other_work_message,
    tuning_findings,
)
from trainbench.series.timestamps import ENDED_KEY, timing_of

# Over its first fifth, a published v5.1 run is up to 4.8% off the median of its own set.
TOLERANCE = 0.05
SIZE = re.compile(r"(\d+(?:\.\d+)?) *([MGT])i?B", re.IGNORECASE)
SIZE_TOLERANCE = 0.12  # submitters write GB for GiB, and the kernel keeps some memory to itself
# These facts of the nodes have no published counterpart, and often explain a gap.
OUR_SETTINGS = ("gpu_power_cap", "gpu_set_clock", "cpu_governor", "nic_rate", "cores")

Verdict = Literal["healthy", "slower", "faster", "failed"]


class AcceptanceSummary(Frozen):
    folder: Path
    created: datetime
    verdict: str
    hosts: list[str]
    exclude: list[str]
    findings: list[Finding]


class Difference(Frozen):
    what: str
    here: str | None  # None if trainbench cannot see it
    published: str | None


class Projection(Stored):
    """The result of a short run, as `short.json` holds it. It has no score."""

    benchmark: str
    published: str
    verdict: Verdict
    slowdown: float | None  # the projected time per sample, divided by the published one
    projected_score_seconds: float | None
    published_score_seconds: float
    evaluations: list[Stretch]
    differences: list[Difference]
    acceptance: AcceptanceSummary | None
    findings: list[Finding]

    def document(self) -> Document:
        rows = [
            {
                "Samples": stretch.samples,
                "Seconds": stretch.seconds,
                "Published": stretch.published_seconds,
                "Gap": cell(stretch.seconds / stretch.published_seconds - 1, "{:+.1%}".format),
                "Gap since the last": cell(pace - 1, "{:+.1%}".format),
                "Quality": stretch.quality,
                "Published quality": stretch.published_quality,
            }
            for stretch, pace in zip(self.evaluations, paces_of(self.evaluations), strict=True)
        ]
        differences = [
            {"What": each.what, "Here": each.here, "Published": each.published}
            for each in self.differences
        ]
        causes: dict[str, list[Block]] = {
            "Against the published system": [Table(differences)],
            "Acceptance": list(map(Text, _acceptance_lines(self.acceptance))),
        }
        document = Document(
            f"{self.benchmark} (short run)",
            self.verdict,
            "valid" if self.verdict == "healthy" else "invalid",
            score="No projection",
            findings=self.findings,
            sections={"Evaluations": [Table(rows)]} | ({} if self.verdict == "healthy" else causes),
            details=lambda: causes if self.verdict == "healthy" else {},
        )
        if not (self.slowdown and self.projected_score_seconds):
            return document
        summary = (
            "At its last pace, a whole run's time per sample would differ by "
            f"{self.slowdown - 1:+.1%} from that of {self.published}, which scored "
            f"{seconds_text(self.published_score_seconds)}. A projection is not a score."
        )
        score = f"{seconds_text(self.projected_score_seconds)} projected"
        return replace(document, score=score, summary=summary)


def project(
    config: Config, log: Log, attempt: Attempt, acceptance: AcceptanceSummary | None
) -> Projection:
    benchmark = config.benchmark
    assert isinstance(benchmark, Wrapped) and benchmark.published
    published = benchmark.published
    stretches, changes = stretches_of(log, published), changed_settings(config, [log])
    findings = [*_run_findings(benchmark, log, stretches), *tuning_findings(changes)]
    if message := other_work_message(changes):
        findings.append(error("other_work", f"{message} Its speed cannot be compared."))
    findings += attempt.system.findings if attempt.system else []
    findings += _acceptance_findings(acceptance, attempt.hosts)
    slowdown = None
    verdict: Verdict = "failed"
    if not has_error(findings):
        slowdown = projected_slowdown(stretches, published.seconds_at(published.samples))
        gap = slowdown - 1
        verdict = "healthy" if abs(gap) <= TOLERANCE else "slower" if gap > 0 else "faster"
    differences = [
        Difference(what=each.what, here=each.here, published=each.published) for each in changes
    ]
    stated = {each.what for each in changes}
    of_system = _system_differences(benchmark, published, attempt)
    differences += [each for each in of_system if each.what not in stated]
    return Projection(
        benchmark=benchmark.name,
        published=published.name,
        verdict=verdict,
        slowdown=slowdown,
        projected_score_seconds=slowdown and slowdown * published.score_seconds,
        published_score_seconds=published.score_seconds,
        evaluations=stretches,
        differences=differences,
        acceptance=acceptance,
        findings=findings,
    )


def _run_findings(benchmark: Wrapped, log: Log, stretches: list[Stretch]) -> Iterator[Finding]:
    stop, ending = first(log, "run_stop"), value_of(log, ENDED_KEY)
    if ending not in (None, SHORT_RUN_END):
        yield error("not_converged", f"The run ended too early, because {ending}.")
    elif stop and stop.metadata.get("status") != "success":
        yield error("not_converged", "The run stopped by itself, without reaching its target.")
    elif not stretches:
        yield error("no_evaluation", "The run logged no eval_accuracy with a samples_count.")
    if not stretches:
        return
    ours, theirs = stretches[-1].quality, stretches[-1].published_quality
    if ours is None:
        yield error("diverged", "The last evaluation is not a number, so the speed means nothing.")
    elif not stretches[-1].has_published_quality:
        message = (
            f"The quality is {ours:.4g}, where the published runs had {theirs:.4g}, so this run "
            "does not learn as they did. Check the data and the checkpoint."
        )
        yield error("other_convergence", message)
    if has_just_changed(paces := paces_of(stretches)):
        message = (
            f"The gap went from {paces[-2] - 1:+.1%} to {paces[-1] - 1:+.1%} in the last interval. "
            "More evaluations would show whether that lasts."
        )
        yield warning("unsteady_pace", message)
    if benchmark.command.replay:
        yield warning("replay", "The log was replayed, and not measured here.")
    elif problem := timing_of(log if stop else _stopped_at_last_evaluation(log)).problem:
        yield error("timestamps", f"The run has no time that can be believed: {problem}.")


def _stopped_at_last_evaluation(log: Log) -> Log:
    """The log with a run_stop, so that its timestamps can be checked like those of a whole run."""
    index = max(index for index, event in enumerate(log.events) if event.key == "eval_accuracy")
    evaluation, *arrival = log.events[index : index + 2]
    stop = Event("run_stop", None, {}, evaluation.time_ms)
    return Log([*log.events[: index + 2], stop, *arrival])


def _system_differences(
    benchmark: Wrapped, published: Published, attempt: Attempt
) -> Iterator[Difference]:
    """The facts that differ, and those that only one side states, for the reader to compare."""
    facts: dict[str, str | None] = {"image": benchmark.env.get("CONT")}
    facts |= attempt.details | attempt.system_facts
    for name, theirs in published.system.items():
        if not ((ours := facts.get(name)) and _is_alike(name, ours, theirs)):
            yield Difference(what=name, here=ours, published=theirs)
    # OMP_NUM_THREADS is left out because it is the agents' own setting. The submitter's script is
    # started by the driver, and so never gets it.
    tuning = sorted(set(filter(str.isupper, facts)) - {*published.env, "OMP_NUM_THREADS"})
    for name in (*OUR_SETTINGS, *tuning):
        if ours := facts.get(name):
            yield Difference(what=name, here=ours, published=None)


def _is_alike(name: str, ours: str, theirs: str) -> bool:
    """Compare what a node reports with what a submitter wrote by hand."""
    if name == "gpu":
        return gpu_model(ours) == gpu_model(theirs)
    if name.endswith("memory") and (here := _mebibytes(ours)) and (there := _mebibytes(theirs)):
        return math.isclose(here, there, rel_tol=SIZE_TOLERANCE)
    words, their_words = (set(re.findall(r"[\w.]+", text.lower())) for text in (ours, theirs))
    return words <= their_words or their_words <= words


def _mebibytes(text: str) -> float | None:
    size = SIZE.match(text)
    return float(size[1]) * 1024.0 ** "MGT".index(size[2].upper()) if size else None


def _acceptance_findings(found: AcceptanceSummary | None, hosts: list[str]) -> Iterator[Finding]:
    if found and (faulty := [host for host in hosts if host in found.exclude]):
        yield warning("faulty_node", f"The run used {hostlist(faulty)}, which failed acceptance.")
    if found and (unchecked := [host for host in hosts if host not in found.hosts]):
        yield note("not_accepted", f"The acceptance did not check {hostlist(unchecked)}.")


def _acceptance_lines(found: AcceptanceSummary | None) -> Iterator[str]:
    if not found:
        yield (
            "None was found. `trainbench accept` with the same launcher and nodes finds slow GPUs, "
            "nodes and links. Name its folder with acceptance=."
        )
        return
    yield f"{found.verdict}, on {found.created:%Y-%m-%d}, in {found.folder}"
    yield from (finding_text(finding) for finding in found.findings if finding.level != "note")
