"""The samples that are sent to a system, and synthetic prompts for when the user has no data."""

import os
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainbench.config.inference import Traffic

# Each of these words is one token in common tokenizers, so a word count is a token count.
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
MIN_WORDS = 4  # shorter prompts would repeat, and come from a cache
_UNSEEDED = random.SystemRandom()


@dataclass(frozen=True, slots=True)
class Sample:
    input: Any = None  # None asks for a synthetic prompt that is prompt_tokens long
    answer: Any = None  # the correct answer, if it is known
    prompt_tokens: int | None = None
    output_tokens: int | None = None  # exact for a synthetic prompt, and otherwise a maximum
    request: Mapping[str, Any] | None = None  # more fields of a chat request, such as `tools`
    session: str | None = None  # the id of the session that this is a turn of


class Tokenized(NamedTuple):
    """A prompt that already has its template and its BOS token. A system must add neither."""

    ids: NDArray[np.int32]
    stop: str | None = None  # the answer ends once it contains this text


@dataclass(frozen=True, slots=True)
class Usage:
    """A server's own token counts, which stream() may yield besides the tokens."""

    prompt_tokens: int | None
    output_tokens: int
    hidden_tokens: int = 0  # output tokens that were not streamed
    cached_tokens: int = 0  # prompt tokens that came from a cache


def with_defaults(samples: list[Sample], traffic: Traffic, seed: int) -> list[Sample]:
    """Give each sample a synthetic prompt and an output length, unless it has them."""
    rng = random.Random(seed)
    completed = []
    for sample in samples:
        if sample.input is None:
            length = sample.prompt_tokens or rng.randint(*traffic.prompt_tokens)
            sample = replace(sample, input=_random_words(length, rng), prompt_tokens=length)
        output_tokens = sample.output_tokens or rng.randint(*traffic.output_tokens)
        completed.append(replace(sample, output_tokens=output_tokens))
    return completed


def is_chat(value: Any) -> bool:
    return bool(isinstance(value, list) and value and isinstance(value[0], dict))


def is_prompt(value: Any) -> bool:
    """Whether it is token ids, text other than a file name, or a chat that begins with text."""
    if isinstance(value, Tokenized):
        return True
    if is_chat(value):
        return isinstance(value[0].get("content"), str)
    return isinstance(value, str) and not os.path.exists(value)  # noqa: PTH110


def as_text(prompt: Any) -> Any:
    """Join a chat's messages into paragraphs, for a model without a chat template."""
    if isinstance(prompt, list) and is_prompt(prompt):
        return "\n\n".join(str(message.get("content") or "") for message in prompt)
    return prompt


def as_chat(prompt: Any) -> Any:
    """Turn plain text into a chat with one message from the user."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def salted(sample: Sample, *, keep_system_prompt: bool = False) -> Sample:
    """Put random words before the prompt, so that no cache can have seen it."""
    if isinstance(prompt := sample.input, Tokenized):
        ids = np.concatenate([_UNSEEDED.choices(prompt.ids.tolist(), k=SALT_WORDS), prompt.ids])
        return replace(sample, input=prompt._replace(ids=ids))
    salt = _random_words(SALT_WORDS, _UNSEEDED)
    if isinstance(sample.input, str):
        return replace(sample, input=f"{salt} {sample.input}")
    turns = list(sample.input)
    is_kept = keep_system_prompt and turns[0].get("role") == "system" and len(turns) > 1
    content = turns[is_kept].get("content") or ""
    if isinstance(content, list):  # typed parts, such as a text and an image
        content = [{"type": "text", "text": salt}, *content]
    else:
        content = f"{salt} {content}"
    turns[is_kept] = turns[is_kept] | {"content": content}
    return replace(sample, input=turns)


class PromptScale(NamedTuple):
    """How a server counts the tokens of a synthetic prompt."""

    template_tokens: float  # those that it adds to every prompt
    tokens_per_word: float

    @classmethod
    def measured(cls, of_one_word: int, words: int, of_words: int) -> "PromptScale":
        # A server that truncates prompts would seem to need less than a token for a word.
        per_word = max((of_words - of_one_word) / max(words - 1, 1), 1)
        return cls(max(of_one_word - per_word, 0), per_word)

    def fitted(self, sample: Sample) -> Sample:
        """Cut a synthetic prompt, so that the server counts the tokens that were asked for."""
        if not sample.prompt_tokens:
            return sample
        words = round((sample.prompt_tokens - self.template_tokens) / self.tokens_per_word)
        kept = max(words, min(sample.prompt_tokens, MIN_WORDS))
        return replace(sample, input=" ".join(sample.input.split(" ", kept)[:kept]))


def _random_words(count: int, rng: random.Random) -> str:
    return " ".join(rng.choices(WORDS, k=count))
