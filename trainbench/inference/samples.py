"""What a system is asked, and made-up prompts for when the user has no data."""

import os
import random
from dataclasses import dataclass, replace
from typing import Any

from trainbench.config.inference import Traffic

# Each is one token in the common vocabularies, so a word count is a token count.
_COMMON = """the of and to in is was for on that with as by at from this be are have not had they
which one all were when there can use each how their will other about out many then them some make
like into time has look two more write see number way could people first water been call who now
find long down day did get come made may part over new sound take only little work know place year
live back give most very after thing our just name good man think say great where help through much
before line right mean old any same tell boy follow came want show also around form three small set
put end well large must big even such because turn here why ask went read need land home move try
kind hand picture again change off play air away animal house point page letter mother answer found
study still learn world high every near add food between own below country plant last school father
keep tree never start city earth eye light thought head under story saw left few while along might
close seem next hard open example begin life always both paper together got group often run"""
WORDS = _COMMON.split()
SALT_WORDS = 3


@dataclass(frozen=True, slots=True)
class Sample:
    input: Any = None  # None stands for a made-up prompt of prompt_tokens
    answer: Any = None  # the right one, if it is known
    prompt_tokens: int | None = None
    output_tokens: int | None = None  # exact for a made-up prompt, else at most


@dataclass(frozen=True, slots=True)
class Usage:
    """A server's own count, which a stream may yield at its end."""

    prompt_tokens: int | None
    output_tokens: int
    hidden_tokens: int = 0  # output tokens that were not streamed
    cached_tokens: int = 0  # prompt tokens that came from a cache


def completed(samples: list[Sample], traffic: Traffic, seed: int) -> list[Sample]:
    """With a prompt and an output length wherever one is lacking."""
    rng = random.Random(seed)

    def complete(sample: Sample) -> Sample:
        if sample.input is None:
            length = sample.prompt_tokens or rng.randint(*traffic.prompt_tokens)
            sample = replace(sample, input=words(length, rng), prompt_tokens=length)
        return replace(
            sample, output_tokens=sample.output_tokens or rng.randint(*traffic.output_tokens)
        )

    return list(map(complete, samples))


def is_prompt(value: Any) -> bool:
    """Text that is no file's name, or chat messages that begin with text."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return isinstance(value[0].get("content"), str)
    return isinstance(value, str) and not os.path.exists(value)  # noqa: PTH110


def as_text(prompt: Any) -> Any:
    """For a model without a chat template: the messages of a chat, one paragraph each."""
    if isinstance(prompt, list) and is_prompt(prompt):
        return "\n\n".join(str(message.get("content") or "") for message in prompt)
    return prompt


def salted(sample: Sample) -> Sample:
    """With a start that no cache has seen."""
    salt = words(SALT_WORDS, random.SystemRandom())
    if isinstance(sample.input, str):
        return replace(sample, input=f"{salt} {sample.input}")
    first, *rest = sample.input
    return replace(sample, input=[first | {"content": f"{salt} {first['content']}"}, *rest])


def words(count: int, rng: random.Random) -> str:
    return " ".join(rng.choices(WORDS, k=count))
