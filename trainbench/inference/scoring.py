"""How near an answer is to the one expected, from 0 to 1."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from statistics import fmean
from typing import Any

import numpy as np

from trainbench.inference.reasoning import final_answers, without_reasoning


def against_labels(outputs: Sequence[Any], labels: Sequence[Any], metric: str) -> float:
    """The mean score of the answers, without reasoning, on the samples that have a label."""
    return fmean(
        score(answer, without_reasoning(label) if isinstance(label, str) else label, metric)
        for answer, label in zip(final_answers(outputs), labels, strict=True)
        if label is not None
    )


def agreement(outputs: Sequence[Any], expected: Sequence[Any]) -> float:
    """Of the answers. Where the expected output has only reasoning, the reasoning must agree."""
    rows = zip(outputs, expected, final_answers(outputs), final_answers(expected), strict=True)
    return fmean(
        score(ours, theirs)
        if not isinstance(theirs, str) or theirs.strip()
        else score(output, whole)
        for output, whole, ours, theirs in rows
    )


def score(answer: Any, expected: Any, metric: str = "similarity") -> float:
    if metric == "similarity" and isinstance(answer, list | float):
        return _numeric(answer, expected)
    if metric == "last_number":
        return float(bool(found := _last_number(answer)) and found == _last_number(expected))
    ours, theirs = _words(answer), _words(expected)
    if metric == "contains":
        return float(f" {' '.join(theirs)} " in f" {' '.join(ours)} ")
    if ours == theirs or metric == "exact":
        return float(ours == theirs)
    return SequenceMatcher(None, ours, theirs, autojunk=False).ratio()


def _words(value: Any) -> list[str]:
    """Without case and punctuation, unless there is nothing else."""
    text = str(value).casefold()
    return re.findall(r"-?\d+(?:\.\d+)?|\w+", text) or text.split()


def _last_number(value: Any) -> list[float]:
    found = re.findall(
        r"-?(?:\d[\d,]*(?:\.\d+)?|(?<![\w.])\.\d+)", str(value).replace("\u2212", "-")
    )
    return [float(number.replace(",", "")) for number in found[-1:]]


def _numeric(answer: Any, expected: Any) -> float:
    """2ab / (aa + bb): the cosine of two vectors, less for any difference in their lengths."""
    if answer == expected:
        return 1
    try:
        ours, theirs = np.array(answer), np.array(expected)
        is_real = "f" in (ours.dtype.kind, theirs.dtype.kind)
        a, b = ours.astype(float).ravel(), theirs.astype(float).ravel()
    except (ValueError, TypeError):
        is_real = False
    if not is_real:  # names or ids, of which one is no nearer to another
        return SequenceMatcher(None, _words(answer), _words(expected), autojunk=False).ratio()
    if a.shape != b.shape or not np.isfinite(total := a @ a + b @ b):
        return 0
    if a.size == 1:
        return float(max(1 - abs(a[0] - b[0]) / max(abs(a[0]), abs(b[0]), 1e-300), 0))
    return float(max(2 * (a @ b) / total, 0)) if total else 1
