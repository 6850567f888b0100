"""`trainbench reproduce`: chooses the published result closest to the user's hardware."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from math import inf
from pathlib import Path

from trainbench.config.compose import compose_job
from trainbench.config.launcher import Resources
from trainbench.core.command_line import without
from trainbench.core.errors import BadInput, did_you_mean
from trainbench.core.files import expanded
from trainbench.core.findings import Finding, warning
from trainbench.core.models import Frozen
from trainbench.jobs.plan import Request
from trainbench.launch.launcher import launcher_of
from trainbench.report.document import Block, Command, Document, Facts, Sections, Table, Text, cell
from trainbench.report.text import seconds_text
from trainbench.reproduce.benchmark_file import (
    BENCHMARKS,
    Inputs,
    advice,
    needed_inputs,
    write_benchmark,
)
from trainbench.reproduce.results import Hardware, PublishedResult, results_in, ruleset_of
from trainbench.reproduce.scripts import Scripts, scripts_of
from trainbench.rules.official import ruleset_named
from trainbench.rules.system import gpu_model

RUNNERS_UP = 4


@dataclass(frozen=True)
class Wish:
    """The options of the command."""

    checkout: Path
    benchmark: str
    inputs: Inputs
    gpu: str | None = None
    system: str | None = None
    config_script: Path | None = None
    ruleset: str | None = None
    to: Path | None = None


class Candidate(Frozen):
    name: str
    hardware: str
    score_seconds: float | None
    remark: str  # how it differs from the user's hardware, or why it cannot be reproduced
    can_be_reproduced: bool


class Choice(Frozen):
    benchmark: str
    hardware: str | None  # the user's, which a named result does not need
    chosen: str
    candidates: list[Candidate]  # the closest first
    config_script: Path
    run_script: Path
    needs: dict[str, str]  # the options to pass, with what each is
    file: Path | None  # the benchmark's file, once the options have been given
    commands: list[str]
    findings: list[Finding]

    def document(self) -> Document:
        rows = [
            {
                "": "->" if candidate.name == self.chosen else "",
                "Result": candidate.name,
                "Hardware": candidate.hardware,
                "Score": cell(candidate.score_seconds, seconds_text),
                "Remark": candidate.remark,
            }
            for candidate in self.candidates
        ]
        scripts = Facts({"Config script": self.config_script, "Run script": self.run_script})
        steps: list[Block] = [
            Text("To write the benchmark, give the command again with:"),
            Facts({f"--{name}": text for name, text in self.needs.items()}),
        ]
        if self.file:
            text = f"Wrote {self.file}. Check the speed with a short run, then run the series:"
            steps = [Text(text), *map(Command, self.commands)]
        heading = f"Results of {self.benchmark} closest to {self.hardware}"
        sections: Sections = {
            heading if self.hardware else self.benchmark: [Table(rows)],
            self.chosen: [scripts],
            "Next": steps,
        }
        return Document("Reproduce", sections=sections, findings=self.findings)


def choose(request: Request, wish: Wish) -> Choice:
    """Choose a result and, if any of the inputs is given, write its benchmark."""
    resources = compose_job(request.overrides, request.config_dirs, Resources)
    results, yours = _results(wish), None
    if wish.system:
        result = _named(results, wish.system)
        try:
            scripts = scripts_of(result, _config_script(wish, result))
        except BadInput as reason:
            raise BadInput(f"{result.name} cannot be reproduced: {reason}.") from reason
        candidates = [_candidate(result, "named by --system", can_be_reproduced=True)]
    elif wish.config_script:
        raise BadInput("--config-script belongs to one result. Name that with --system.")
    else:
        yours = _your_hardware(resources, wish.gpu)
        result, scripts, candidates = _closest(results, yours)
    findings = list(advice(result, scripts, wish.inputs))
    if yours and yours.gpu != result.hardware.gpu:
        message = (
            f"The result is from {result.hardware.gpu} GPUs. On {yours.gpu} its speed is not to be "
            "expected, and its number formats or memory use may not work."
        )
        findings.insert(0, warning("other_gpu", message))
    folder = expanded(wish.to or f"reproduce_{wish.benchmark}").absolute()
    file = write_benchmark(result, scripts, wish.inputs, folder) if any(wish.inputs) else None
    words = [f"--config-dir={each}" for each in (*request.config_dirs, folder)]
    words += [f"benchmark={wish.benchmark}", *without(request.overrides, "nodes", "procs_per_node")]
    if scripts.needs_slurm and resources.launcher.kind != "slurm":
        words = [*without(words, "launcher"), "launcher=slurm"]
    elif getattr(resources.launcher, "container", None):  # the scripts start their own
        words.append("launcher.container=null")
    return Choice(
        benchmark=wish.benchmark,
        hardware=str(yours) if yours else None,
        chosen=result.name,
        candidates=candidates,
        config_script=scripts.config,
        run_script=scripts.run,
        needs=needed_inputs(result, scripts),
        file=file,
        commands=[
            shlex.join(["trainbench", name, *words]) for name in ("short-run", "run") if file
        ],
        findings=findings,
    )


def _results(wish: Wish) -> list[PublishedResult]:
    if wish.benchmark not in BENCHMARKS:
        raise BadInput(
            f"benchmark is {wish.benchmark}, and trainbench knows the submitters' scripts of "
            f"{' and '.join(BENCHMARKS)}. For others, see docs/how-to/wrap-a-command.md."
        )
    checkout = Path(os.path.normpath(expanded(wish.checkout).absolute()))
    if not any(checkout.glob(f"*/results/*/{wish.benchmark}")):
        raise BadInput(
            f"{checkout} has no SUBMITTER/results/SYSTEM/{wish.benchmark}. Name a checkout of a "
            "repository such as github.com/mlcommons/training_results_v5.1."
        )
    ruleset = ruleset_named(wish.ruleset) if wish.ruleset else ruleset_of(checkout)
    return results_in(checkout, wish.benchmark, ruleset)


def _named(results: list[PublishedResult], name: str) -> PublishedResult:
    by_name = {result.name: result for result in results}
    if name not in by_name:
        hint = did_you_mean(name, by_name)
        raise BadInput(f"No result of this benchmark is named {name} (SUBMITTER/SYSTEM).{hint}")
    return by_name[name]


def _config_script(wish: Wish, result: PublishedResult) -> Path | None:
    if not wish.config_script:
        return None
    path = result.submitter.parent / expanded(wish.config_script)
    if not (path.is_file() and path.is_relative_to(result.submitter)):
        raise BadInput(f"{path} is not one of its files. Give the path within the checkout")
    return path


def _your_hardware(resources: Resources, stated_gpu: str | None) -> Hardware:
    name, count = launcher_of(resources).gpu_type()
    name, count = stated_gpu or name, resources.procs_per_node or count
    if not (name and count):
        raise BadInput(
            f"The GPUs of launcher={resources.launcher.kind} cannot be detected from here. State "
            "them, as in `--gpu B200 nodes=2 procs_per_node=8`, or name a result with --system."
        )
    return Hardware(gpu_model(name), resources.nodes, count)


def _closest(
    results: list[PublishedResult], yours: Hardware
) -> tuple[PublishedResult, Scripts, list[Candidate]]:
    """The closest result that can be reproduced, with all closer ones and the next few."""
    candidates: list[Candidate] = []
    usable: list[tuple[PublishedResult, Scripts]] = []
    chosen_at = 0
    for result in _in_order(results, yours):
        try:
            usable.append((result, _scripts_for(yours, result)))
        except BadInput as reason:
            candidates.append(_candidate(result, str(reason), can_be_reproduced=False))
        else:
            remark = _likeness(yours, result.hardware)
            candidates.append(_candidate(result, remark, can_be_reproduced=True))
            chosen_at = chosen_at or len(candidates)
        if usable and len(candidates) == chosen_at + RUNNERS_UP:
            break
    if not usable:
        closest = "".join(f"\n  {each.name}: {each.remark}" for each in candidates[:RUNNERS_UP])
        raise BadInput(f"No result can be reproduced on {yours}. The closest are:{closest}")
    return *usable[0], candidates


def _in_order(results: list[PublishedResult], yours: Hardware) -> Iterator[PublishedResult]:
    """The closest first, and among equals the fastest. Logs are read only as far as needed."""

    def distance(result: PublishedResult) -> tuple[float, ...]:
        return yours.distance_to(result.hardware)

    for _, equals in groupby(sorted(results, key=distance), key=distance):
        yield from sorted(equals, key=lambda result: result.result.score_seconds or inf)


def _scripts_for(yours: Hardware, result: PublishedResult) -> Scripts:
    """Raises BadInput with the reason, as a clause, if the result cannot run on this hardware."""
    if yours.is_amd != result.hardware.is_amd:
        raise BadInput("it needs another vendor's GPUs")
    if not yours.has_room_for(result.hardware):
        raise BadInput("it needs more nodes or more GPUs per node")
    scripts = scripts_of(result)
    if scripts.trains_in_fp4 and yours.lacks_fp4:
        raise BadInput(f"it trains in FP4, which the {yours.gpu} lacks")
    return scripts


def _likeness(yours: Hardware, theirs: Hardware) -> str:
    gpu = "the same GPU" if yours.gpu == theirs.gpu else "another GPU"
    is_same_size = theirs.has_room_for(yours)
    return f"{gpu}, {'the same size' if is_same_size else 'on a part of your GPUs'}"


def _candidate(result: PublishedResult, remark: str, *, can_be_reproduced: bool) -> Candidate:
    return Candidate(
        name=result.name,
        hardware=str(result.hardware),
        score_seconds=result.result.score_seconds,
        remark=remark,
        can_be_reproduced=can_be_reproduced,
    )
