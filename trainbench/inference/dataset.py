"""A preset's data set, with its metric. It is read and scored on the node, which has its files."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainbench.config.inference import DatasetSettings
from trainbench.core.errors import BadInput, TrainbenchError
from trainbench.core.findings import Finding
from trainbench.core.importing import construct
from trainbench.core.models import Frozen, digest
from trainbench.inference.conversation import Conversation
from trainbench.inference.samples import Sample


class Dataset:
    """The base class. The constructor gets the keys of `dataset`, such as `path`."""

    timed_tokens: float | None = None  # with `timed_samples`, the reference's mean answer length

    def samples(self) -> list[Sample]:
        """The samples, with the prompt template applied, in the same order each time."""
        raise NotImplementedError

    def check(self) -> None:
        """Load what scoring will need, such as a model, so that its lack shows before any test."""

    def timed_samples(self) -> list[Sample]:
        """If `timed_tokens` is set, timed runs send these instead. They are not scored."""
        raise NotImplementedError

    def condensed(self, sample: Sample, output: Any) -> Any:
        """Reduce a large output, such as an image, to the JSON value that `score` needs.

        This is not timed. Outputs that are already small need no such method.
        """
        return output

    def score(self, samples: Sequence[Sample], outputs: Sequence[Any]) -> dict[str, float]:
        """Score the outputs for all samples, or for some. `accuracy.targets` names the scores."""
        raise NotImplementedError

    def score_names(self) -> Sequence[str]:
        """Every name that `score` may give, so that a misspelt target shows before any test."""
        return ()

    def caveats(self) -> list[Finding]:
        """What a reader of the result must know, such as that a metric is not the reference's."""
        return []


class Contents(Frozen):
    samples: int
    turns: int = 0  # of all samples together, if they are conversations
    findings: list[Finding]
    score_names: Sequence[str] = ()  # empty if they are not known
    timed_tokens: float | None = None


class Scoring(Frozen):
    dataset: DatasetSettings
    indices: list[int]  # the sample that each output belongs to
    outputs: list[Any]


class Groups(Frozen):
    groups: list[Scoring]  # all of one data set


def opened(settings: DatasetSettings) -> Dataset:
    dataset: Dataset = construct(settings.target, settings.options, "dataset")
    return dataset


def samples_of(dataset: Dataset, *, timed: bool = False) -> list[Sample]:
    try:
        return dataset.timed_samples() if timed and dataset.timed_tokens else dataset.samples()
    except TrainbenchError:
        raise
    except (OSError, ValueError, LookupError) as error:
        name = type(dataset).__name__
        raise BadInput(
            f"Cannot read dataset.path as {name}: {type(error).__name__}: {error}. "
            "docs/reference/presets.md describes the files."
        ) from error


def existing(file: Path) -> Path:
    """A sample's file. A missing one is refused, since a score on fewer samples would mislead."""
    if not file.is_file():
        raise BadInput(f"The data set lists {file}, which does not exist.")
    return file


def has_large_outputs(dataset: Dataset) -> bool:
    return type(dataset).condensed is not Dataset.condensed


def read(settings: DatasetSettings) -> Contents:
    """Read it all once, so that a bad file is found before a server spends minutes starting."""
    dataset = opened(settings)
    samples = samples_of(dataset)
    if dataset.timed_tokens:
        samples_of(dataset, timed=True)
    dataset.check()
    turns = sum(len(one.input.turns) for one in samples if isinstance(one.input, Conversation))
    # A subclass that has its own `score` may give more scores than its base class names.
    scorer = next(base for base in type(dataset).__mro__ if "score" in vars(base))
    return Contents(
        score_names=dataset.score_names() if "score_names" in vars(scorer) else (),
        samples=len(samples),
        turns=turns,
        findings=dataset.caveats(),
        timed_tokens=dataset.timed_tokens,
    )


def score(request: Scoring) -> dict[str, float]:
    dataset = opened(request.dataset)
    samples = samples_of(dataset)
    scores = dataset.score([samples[index] for index in request.indices], request.outputs)
    return {name: float(value) for name, value in scores.items()}


def score_groups(request: Groups) -> list[dict[str, float]]:
    """Score small groups of samples. A score that is undefined for a group is left out."""
    dataset = opened(request.groups[0].dataset)
    samples, found = samples_of(dataset), []
    for group in request.groups:
        try:
            scores = dataset.score([samples[index] for index in group.indices], group.outputs)
        except (ValueError, ArithmeticError):  # as for the AUC of samples that have one label
            scores = {}
        found.append({name: float(value) for name, value in scores.items() if math.isfinite(value)})
    return found


def digest_of(samples: Sequence[Sample]) -> str:
    """Results store this, so it must not change. It stays the same if the data set is moved."""
    return digest([_content([one.input, one.answer, one.output_tokens]) for one in samples])


def _content(value: Any) -> Any:
    if isinstance(value, Path):
        return [value.name, value.stat().st_size]
    if isinstance(value, np.ndarray | bytes):
        return hashlib.sha256(value if isinstance(value, bytes) else value.tobytes()).hexdigest()
    if isinstance(value, dict):
        return {key: _content(inner) for key, inner in value.items()}
    return list(map(_content, value)) if isinstance(value, list | tuple) else value
