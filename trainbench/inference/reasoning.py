"""Telling a model's reasoning from its answer."""

import re
from collections.abc import Sequence
from typing import Any

OPEN, CLOSE = "<think>", "</think>"
# The other tags are those of Magistral, Kimi-VL, Seed-OSS and GPT-OSS.
OPENING = re.compile(
    r"<think(?:ing)?>|\[THINK\]|◁think▷|<seed:think>|<\|channel\|>analysis<\|message\|>"
)
CLOSING = re.compile(
    r"</think(?:ing)?>|\[/THINK\]|◁/think▷|</seed:think>|<\|channel\|>final<\|message\|>"
)
STRAY_TAGS = 0.05  # the share of outputs that may hold a closing tag by accident


def final_answers(outputs: Sequence[Any]) -> list[Any]:
    """The outputs of one system without their reasoning. One that never ends it has no answer."""
    # Some chat templates put the opening tag in the prompt, so the output shows only the closing.
    unopened = sum(
        bool(isinstance(output, str) and CLOSING.search(output) and not OPENING.search(output))
        for output in outputs
    )
    starts_in_reasoning = unopened > STRAY_TAGS * len(outputs)
    return [
        without_reasoning(output, starts_in_reasoning) if isinstance(output, str) else output
        for output in outputs
    ]


def without_reasoning(text: str, starts_in_reasoning: bool = False) -> str:
    *ended, rest = CLOSING.split(text)
    if starts_in_reasoning and not ended:
        return ""
    # Before a closing tag, only text that stands before an opening tag belongs to the answer.
    answer = [part[: tag.start()] for part in ended if (tag := OPENING.search(part))]
    return "".join([*answer, OPENING.split(rest)[0]])


def count_unanswered(outputs: Sequence[Any]) -> int:
    """How many outputs hold reasoning and nothing else."""
    pairs = zip(outputs, final_answers(outputs), strict=True)
    return sum(
        answer != output and not answer.strip()
        for output, answer in pairs
        if isinstance(output, str)
    )
