"""Answers `predict`, for the rows of a table that lack a time or for the sizes that keys give."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import islice, product, takewhile
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from trainbench.config.predict import Question
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, note, warning
from trainbench.core.models import Frozen
from trainbench.core.statistics import Estimate
from trainbench.report.text import plural
from trainbench.scaling.predict import advice
from trainbench.scaling.predict.cases import (
    Subject,
    fit_key,
    layout_choices,
    networks_asked,
    references,
    subject_of,
)
from trainbench.scaling.predict.fit import Fit, estimates, fit
from trainbench.scaling.predict.model import may_fit
from trainbench.scaling.predict.setup import Case, Network, Setup
from trainbench.scaling.predict.sources import Sources
from trainbench.scaling.predict.stored import ModelledPoint, is_informative
from trainbench.scaling.predict.text import network_text
from trainbench.scaling.predict.training_time import Training, last_worthwhile

MAX_ANSWERS = 200
SEARCHED_NODES = [2**power for power in range(13)]  # for the size where adding nodes stops paying
KEYS_FOR_ROWS = {"bandwidth", "latency", "tokens", "price"}


class Answer(Frozen):
    row: str | None = None  # the table's line that asked for it
    model: str
    nodes: int
    gpus: int
    layout: str
    global_batch: int
    bytes_per_s: float | None  # between nodes, per node. None is the measured jobs' fabric
    latency_seconds: float | None
    step_seconds: Estimate
    can_tell: bool  # false if the interval is too wide to be of use, or rests on a guess
    may_fit: bool  # false if the job cannot fit into the GPU's memory. It then has only a step time
    is_best: bool = False  # the fastest layout at this size, on this fabric
    efficiency: Estimate | None = None  # the throughput per GPU, as a share of the smallest size's
    seconds: Estimate | None = None  # the time to train
    beyond_rcp: bool = False  # the batch is larger than any whose convergence is known
    gpu_hours: Estimate | None = None
    cost: Estimate | None = None

    @property
    def network(self) -> Network:
        return Network(self.bytes_per_s, self.latency_seconds)

    @property
    def has_figures(self) -> bool:
        return self.may_fit and self.can_tell

    @property
    def needs_measuring(self) -> bool:
        return self.may_fit and not self.can_tell

    @property
    def seconds_per_sample(self) -> float:
        return self.step_seconds.value / self.global_batch


class FitSummary(Frozen):
    gpu: str
    parameters: dict[str, Estimate]
    modelled: list[ModelledPoint]


class Answers(Frozen):
    answers: list[Answer]
    like: str | None = None  # the measured job whose settings were inherited
    baseline_nodes: int | None = None  # the size whose efficiency is 1
    conclusions: list[str] = Field(default_factory=list)
    measure_next: str | None = None  # what would help most, if an interval is too wide
    fits: list[FitSummary]
    findings: list[Finding]
    # For plots: the measured step times on the same curve as the answers, by node count.
    measured: list[tuple[int, float]] = Field(default_factory=list, exclude=True)


def answer_rows(sources: Sources, question: Question) -> Answers:
    """Predict each row that has no time, from the measured rows of the same GPU."""
    if others := question.model_fields_set - KEYS_FOR_ROWS:
        raise BadInput(f"The rows without step_s say what to predict, so drop {min(others)}.")
    if max(len(question.bandwidth), len(question.latency)) > 1:
        raise BadInput("Each row gets one answer, so give one bandwidth and one latency.")
    rows_by_key: dict[Hashable, list[tuple[int, str, Case]]] = {}
    for index, (name, (setup, network)) in enumerate(sources.asked):
        case = Case(setup, networks_asked(question, network)[0])
        rows_by_key.setdefault(fit_key(setup), []).append((index, name, case))
    answers, fits, findings, measure_next = {}, [], list(sources.findings), None
    for rows in rows_by_key.values():
        cases = [case for _, _, case in rows]
        fits.append(found := _fit_for(cases[0].setup, sources))
        for (index, name, case), step in zip(rows, found.predict(cases), strict=True):
            assert case.setup.shape
            samples = question.tokens and question.tokens / case.setup.shape.seq_len
            training = Training(fixed_samples=samples)
            answers[index] = _answer(found, case, step, training, question, row=name)
        unknown = [case for index, _, case in rows if answers[index].needs_measuring]
        if unknown and not measure_next:
            measure_next = advice.measure_next(found, max(unknown, key=lambda c: c.setup.nodes))
        findings += [*advice.misfit_findings(found), *advice.assumption_findings(found, cases)]
    return Answers(
        answers=[answers[index] for index in sorted(answers)],
        measure_next=measure_next,
        fits=[_summary(found) for found in fits],
        findings=findings,
    )


def answer_question(sources: Sources, question: Question, config_dirs: list[Path]) -> Answers:
    candidates = references(question, sources.measurements)
    found = _fit_for(candidates[0].case.setup, sources)
    sick = {id(one) for one, _ in found.sick()}
    reference = next((one for one in candidates if id(one) not in sick), candidates[0])
    subject = subject_of(question, reference, found.measurements, config_dirs)
    sizes = sorted(question.nodes) or advice.default_nodes([subject.reference])
    networks = networks_asked(question, subject.reference.case.network)
    choices = list(islice(layout_choices(question, subject), MAX_ANSWERS + 1))
    if len(sizes) * len(networks) * len(choices) > MAX_ANSWERS:
        raise BadInput(f"These lists ask for more than {MAX_ANSWERS} predictions. Shorten them.")
    search = _Search(found, subject, question, choices)
    options: list[_Option] = []
    conclusions: list[str] = []
    for network in networks:
        curve = search.curve(sizes, network)
        baseline = curve[0].case if curve else None
        options += [one for nodes in sizes for one in search.compared(nodes, network, baseline)]
        if sentence := _where_scaling_stops_paying(
            [o.answer for o in curve], subject, question.worth
        ):
            conclusions.append(f"On {network_text(network, networks)}, {sentence}")
    assert baseline
    best = [one for one in options if one.answer.is_best]
    known = [one.case for one in best if one.answer.has_figures]
    if known and known[-1].setup.nodes > baseline.setup.nodes:
        conclusions.append(advice.needed_bandwidth(found, known[-1], baseline, question.efficiency))
    if best:
        swept = [sweep.between for sweep in sources.sweeps]
        conclusions += filter(None, [advice.compare_fabrics(found, best[-1].case.setup, swept)])
    unknown = [one.case for one in options if one.answer.needs_measuring]
    findings = [
        *sources.findings,
        *advice.misfit_findings(found),
        *advice.assumption_findings(found, [one.case for one in options]),
        *search.departures(sizes, [one.answer for one in options]),
    ]
    if question.price and best and not any(one.answer.cost for one in options):
        findings.append(note("no_cost", "The samples to converge are not known. Give tokens=."))
    return Answers(
        answers=[one.answer for one in options],
        like=subject.reference.name,
        baseline_nodes=baseline.setup.nodes,
        conclusions=conclusions,
        measure_next=advice.measure_next(found, unknown[-1]) if unknown else None,
        fits=[_summary(found)],
        findings=findings,
        measured=list(_measured_on_curve(found, subject)),
    )


class _Option(NamedTuple):
    case: Case
    answer: Answer


class _Search(NamedTuple):
    """Finds the best layout at each size."""

    found: Fit
    subject: Subject
    question: Question
    choices: list[list[Setup]]  # each gets a row of the result, for the best of its layouts

    def best(self, layouts: list[Setup], nodes: int, network: Network) -> _Option | None:
        setups = (self.subject.at(layout, nodes) for layout in layouts)
        cases = [Case(setup, network) for setup in setups if not setup.problem()]
        options = [
            _Option(case, _answer(self.found, case, step, self.subject.training, self.question))
            for case, step in zip(cases, self.found.predict(cases), strict=True)
        ]
        return min(options, key=_rank, default=None)

    def curve(self, sizes: list[int], network: Network) -> list[_Option]:
        """The best layout at many sizes, from the smallest that is measured or asked for."""
        fewest = min(sizes[0], *(one.nodes for one in self.subject.measured_layouts))
        searched = sorted({fewest, *sizes, *(nodes for nodes in SEARCHED_NODES if nodes > fewest)})
        layouts = [layout for group in self.choices for layout in group]
        options = [one for nodes in searched if (one := self.best(layouts, nodes, network))]
        return [one for one in options if one.answer.may_fit] or options

    def compared(self, nodes: int, network: Network, baseline: Case | None) -> Iterator[_Option]:
        """The best layout of each choice, with its efficiency against the baseline."""
        options = [one for group in self.choices if (one := self.best(group, nodes, network))]
        if not (options and baseline):
            problem = self.subject.at(self.choices[0][0], nodes).problem()
            raise BadInput(f"On {plural(nodes, 'node')}, {problem}.")
        shares = advice.efficiency_draws(self.found, [one.case for one in options], baseline)
        best = min(options, key=_rank)
        for one, share in zip(options, estimates(shares), strict=True):
            answer = one.answer.replace(is_best=one is best, efficiency=share)
            yield one._replace(answer=answer) if answer.may_fit else one

    def departures(self, sizes: list[int], answers: Sequence[Answer]) -> Iterator[Finding]:
        """Where the answers are not for what was asked: layouts left out, and other batches."""
        sizes_by_problem: dict[str, list[int]] = {}
        for group, nodes in product(self.choices, sizes):
            problems = [self.subject.at(layout, nodes).problem() or "" for layout in group]
            if all(problems):
                text = f"{group[0].layout} is left out, because {problems[0]}."
                sizes_by_problem.setdefault(text, []).append(nodes)
        for text, affected in sizes_by_problem.items():
            yield warning("impossible_layout", text, f"nodes={','.join(map(str, affected))}")
        asked = self.subject.setup.global_batch
        grown = {(one.nodes, one.global_batch) for one in answers if one.global_batch != asked}
        if grown and not self.subject.weak:
            listed = (f"{batch:,} on {plural(nodes, 'node')}" for nodes, batch in sorted(grown))
            message = (
                f"A global batch of {asked:,} does not divide among the data-parallel replicas, "
                f"so it is rounded up to {' and '.join(listed)}."
            )
            yield (warning if self.question.global_batch else note)("batch_rounded", message)


def _rank(option: _Option) -> tuple[bool, int, float]:
    """Prefer a layout that fits, then one that keeps the batch size, and then the fastest."""
    answer = option.answer
    return not answer.may_fit, answer.global_batch, answer.step_seconds.value


def _fit_for(setup: Setup, sources: Sources) -> Fit:
    same = [one for one in sources.measurements if fit_key(one.case.setup) == fit_key(setup)]
    if not same:
        names = sorted({_device(one.case.setup) for one in sources.measurements})
        raise BadInput(
            f"No language model was measured on {_device(setup)}, and speed does not carry over "
            f"between devices or frameworks. There are measurements for {'; '.join(names)}."
        )
    return fit(same)


def _device(setup: Setup) -> str:
    return f"gpu={setup.gpu}" + (" with framework=trainbench" if setup.deepspeed else "")


def _answer(
    found: Fit,
    case: Case,
    step: Estimate,
    training: Training,
    question: Question,
    row: str | None = None,
) -> Answer:
    setup, network = case
    fits = may_fit(setup)
    seconds = training.seconds(setup, step) if fits else None
    gpu_hours = seconds and seconds.times(setup.ranks / 3600)
    return Answer(
        row=row,
        model=setup.model,
        nodes=setup.nodes,
        gpus=setup.ranks,
        layout=setup.layout,
        global_batch=setup.global_batch,
        bytes_per_s=network.bytes_per_s,
        latency_seconds=network.latency_seconds,
        step_seconds=step,
        can_tell=is_informative(step) and advice.is_supported(found, case),
        may_fit=fits,
        seconds=seconds,
        beyond_rcp=training.is_beyond_curve(setup.global_batch),
        gpu_hours=gpu_hours,
        cost=gpu_hours.times(question.price) if gpu_hours and question.price else None,
    )


def _where_scaling_stops_paying(curve: Sequence[Answer], subject: Subject, worth: float) -> str:
    known, beyond = list(takewhile(lambda one: one.has_figures, curve)), "the data cannot tell"
    has_curve = subject.training.curve and not subject.training.fixed_samples
    if not (subject.weak or has_curve):  # nothing says what a larger batch would cost in samples
        kept = [one for one in known if one.global_batch <= subject.setup.global_batch]
        beyond = "the global batch would have to grow" if kept != known else beyond
        known = kept
    times, basis = {one.nodes: one.seconds.value for one in known if one.seconds}, "time to train"
    if len(times) <= 2:
        times, basis = {one.nodes: one.seconds_per_sample for one in known}, "throughput"
    if len(times) < 2:
        return ""
    nodes = last_worthwhile(times, worth)
    if nodes < max(times):
        return f"adding nodes stops paying beyond {nodes:,}, judged by {basis}."
    text = f"adding nodes still pays at {nodes:,}, judged by {basis}."
    return f"{text} Beyond that, {beyond}." if nodes < curve[-1].nodes else text


def _measured_on_curve(found: Fit, subject: Subject) -> Iterator[tuple[int, float]]:
    """The measured jobs of the asked model, with the batch size that the answers have there."""
    for one in found.measurements:
        setup = one.case.setup
        asked = subject.at(setup, setup.nodes)
        keys = ("model", "shape", "precision", "gpus_per_node")
        is_alike = all(getattr(setup, key) == getattr(subject.setup, key) for key in keys)
        if is_alike and setup.global_batch == asked.global_batch:
            yield setup.nodes, one.seconds


def _summary(found: Fit) -> FitSummary:
    gpu = found.measurements[0].case.setup.gpu
    return FitSummary(
        gpu=gpu, parameters=found.parameters(), modelled=advice.modelled_points(found)
    )
