"""Turning the keys of `predict` into the jobs and fabrics that they ask about."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from trainbench.config.predict import Question
from trainbench.core.errors import BadInput, did_you_mean
from trainbench.scaling.predict.setup import Measurement, Network, Setup
from trainbench.scaling.predict.training_time import Training, training_of

LAYOUT_KEYS = ("tp", "sp", "ep", "zero", "micro_batch", "recompute")


def fit_key(setup: Setup) -> Hashable:
    """Jobs with the same key share one fit. A workload of unknown shape is fitted by itself."""
    return setup.gpu.casefold(), setup.deepspeed, None if setup.shape else setup.model


class Subject(NamedTuple):
    """The model that is asked about, and the measured job whose settings it inherits."""

    reference: Measurement
    setup: Setup  # at the reference's size
    measured_layouts: list[Setup]  # of the reference's model, each at its own size
    training: Training
    weak: bool

    def at(self, layout: Setup, nodes: int) -> Setup:
        growth = nodes * layout.gpus_per_node / self.reference.case.setup.ranks if self.weak else 1
        return layout.resized(nodes, self.setup.global_batch * growth)


def references(question: Question, measurements: Sequence[Measurement]) -> list[Measurement]:
    """The jobs of one fit whose settings the question could inherit, the widest first."""
    wanted = (question.gpu or "").casefold()
    on_gpu = [one for one in measurements if wanted in one.case.setup.gpu.casefold()]
    if not on_gpu:
        names = ", ".join(sorted({one.case.setup.gpu for one in measurements}))
        raise BadInput(f"Nothing was measured on a {question.gpu}. The measured GPUs are {names}.")
    named = [one for one in on_gpu if one.case.setup.model == question.model]
    candidates = named or [one for one in on_gpu if one.case.setup.shape or not question.model]
    if not candidates:
        raise BadInput("To predict another model, measure a language model first.")
    ordered = sorted(candidates, key=lambda one: one.case.setup.ranks)[::-1]
    return [one for one in ordered if fit_key(one.case.setup) == fit_key(ordered[0].case.setup)]


def subject_of(
    question: Question,
    reference: Measurement,
    measurements: Sequence[Measurement],
    dirs: list[Path],
) -> Subject:
    """What is asked about. `measurements` are those that share the reference's fit."""
    measured = reference.case.setup
    peers = [one for one in measurements if one.case.setup.model == measured.model]
    setup, training = measured, training_of(reference, peers)
    if question.model and question.model != measured.model:
        setup, training = _new_model(question, measured, measurements, dirs)
    setup = _with_question(setup, question)
    if question.tokens and setup.shape:
        training = training._replace(fixed_samples=question.tokens / setup.shape.seq_len)
    elif question.seq_len and setup.shape != measured.shape:
        training = Training()  # the curve counts sequences of another length
    if question.global_batch and question.scaling == "weak":
        raise BadInput("global_batch fixes the batch at every size, so drop scaling=weak.")
    weak = question.scaling == "weak" or (reference.weak and question.scaling is None)
    layouts = [one.case.setup for one in peers if one.case.setup.shape == measured.shape]
    if recording := measured.recording:  # one rank sends nothing, so it has no recording of its own
        layouts = [
            one if one.ranks > 1 else one.replace(recording=recording)
            for one in layouts
            if one.ranks > 1 or one.zero == measured.zero
        ]
    layouts.sort(key=lambda one: one.ranks)
    return Subject(reference, setup, layouts, training, weak and not question.global_batch)


def _new_model(
    question: Question, measured: Setup, known: Sequence[Measurement], dirs: list[Path]
) -> tuple[Setup, Training]:
    """A model that was not measured: a benchmark with its batch size, or a Transformers config."""
    from trainbench.config.compose import compose
    from trainbench.config.folders import config_files
    from trainbench.scaling.predict.describe import rcp_curve, shape_in
    from trainbench.series.built_model import as_built

    name = str(question.model)
    is_benchmark = f"benchmark/{name}" in config_files(dirs)
    if not (is_benchmark or "/" in name or Path(name).exists()):
        names = sorted({one.case.setup.model for one in known})
        raise BadInput(
            f"There is no model named {name}.{did_you_mean(name, names)} Give one that was "
            f"measured ({', '.join(names)}), a benchmark, or the path of a config.json."
        )
    assert measured.shape
    words = [f"benchmark={name}"]
    if not is_benchmark:
        seq_len = question.seq_len or measured.shape.seq_len
        words = [f"benchmark.model={name}", f"benchmark.seq_len={seq_len}"]
    config = compose(words, dirs)
    (built,) = as_built([config], {})
    if not built:
        raise BadInput(f"This machine cannot build {name}. Add it to a table as a row instead.")
    if not (shape := shape_in(built.config, built.parameters)):
        raise BadInput(f"{name} is not a language model whose sizes are known. Measure it instead.")
    setup = measured.replace(model=config.benchmark.name, shape=shape, recording=None)
    if not is_benchmark:
        return setup, Training()
    curve = [] if question.seq_len else rcp_curve(config)
    return setup.replace(global_batch=config.built_in.global_batch_size), Training(curve)


def _with_question(setup: Setup, question: Question) -> Setup:
    if not setup.shape and (question.seq_len or question.tokens):
        raise BadInput(f"{setup.model} is not a language model, so drop seq_len and tokens.")
    if question.seq_len and setup.shape:
        setup = setup.replace(shape=setup.shape.replace(seq_len=question.seq_len))
    keys = {"global_batch", "precision", "gpus_per_node"}
    return _changed(setup, question.model_dump(include=keys, exclude_none=True))


def _changed(setup: Setup, changes: dict[str, Any]) -> Setup:
    """The setup with these changes, and without a recording that they would make wrong."""
    changed = setup.replace(**changes)
    keys = ("zero", "tp", "sp", "ep", "value_bytes")
    if setup.recording and any(getattr(setup, key) != getattr(changed, key) for key in keys):
        if not (setup.shape or setup.parameters):
            raise BadInput(
                f"The collectives of {setup.model} are known only for the layouts and the "
                "precision that were measured. Measure the others with `scale`."
            )
        return changed.replace(recording=None)
    return changed


def layout_choices(question: Question, subject: Subject) -> Iterator[list[Setup]]:
    """For each combination of the listed layout keys, the layouts among which to pick the best.

    These are the measured layouts that agree with it or, if none does, all of them changed to it.
    """
    axes = {key: values for key in LAYOUT_KEYS if (values := getattr(question, key))}
    layouts = _distinct(_as_asked(one, subject.setup) for one in subject.measured_layouts)
    for values in product(*axes.values()):
        changes = dict(zip(axes, values, strict=True))
        agreeing = [one for one in layouts if one == one.replace(**changes)]
        yield agreeing or _distinct(_changed(one, changes) for one in layouts)


def _as_asked(measured: Setup, asked: Setup) -> Setup:
    """A measured layout, for the model and the nodes that are asked about."""
    if measured.shape != asked.shape:
        measured = measured.replace(model=asked.model, shape=asked.shape, recording=None)
    return _changed(measured, {"gpus_per_node": asked.gpus_per_node, "precision": asked.precision})


def _distinct(layouts: Iterable[Setup]) -> list[Setup]:
    """One setup for each layout. The last is kept, which has the widest recording."""
    return list({(one.layout, one.overlap, one.bucket_bytes): one for one in layouts}.values())


def networks_asked(question: Question, measured: Network) -> list[Network]:
    bandwidths: Sequence[float | None] = question.bandwidth or [measured.bytes_per_s]
    latencies: Sequence[float | None] = question.latency or [measured.latency_seconds]
    return [Network(*pair) for pair in product(bandwidths, latencies)]
