"""A causal language model that decodes greedily, a batch at a time."""

from collections.abc import Iterator
from functools import cached_property
from inspect import signature
from typing import NamedTuple

import torch
from transformers import Cache

from trainbench.core.errors import BadInput
from trainbench.inference.samples import Sample, as_chat, as_text
from trainbench.inference.systems.pretrained import Pretrained


class Prompt(NamedTuple):
    ids: list[int]
    may_stop: bool  # False for synthetic prompts, which ignore EOS to reach an exact length


class Language(Pretrained):
    loader = "AutoModelForCausalLM"

    @cached_property
    def context(self) -> int:
        return int(getattr(self.model.config, "max_position_embeddings", 2**31))

    @cached_property
    def cache_argument(self) -> str:
        """The name of forward()'s KV cache argument, which changed within Transformers 5."""
        return "cache" if "cache" in signature(self.model.forward).parameters else "past_key_values"

    def prepare(self, sample: Sample) -> Prompt:
        if sample.prompt_tokens or not self.tokenizer.chat_template:
            ids = self.tokenizer(as_text(sample.input)).input_ids[: sample.prompt_tokens]
        else:
            turns = as_chat(sample.input)
            ids = self.tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        if len(ids) + (sample.output_tokens or 0) > self.context:
            raise BadInput(
                f"{len(ids)} prompt tokens and {sample.output_tokens} output tokens exceed the "
                f"model's context of {self.context}. Shorten the traffic"
            )
        return Prompt(ids, not sample.prompt_tokens)

    @torch.inference_mode()
    def generate(self, prompts: list[Prompt]) -> Iterator[list[int | None]]:
        eos_ids = self.model.generation_config.eos_token_id
        eos_ids = eos_ids if isinstance(eos_ids, list) else [eos_ids]
        ids, mask = self.padded([prompt.ids for prompt in prompts], "left")
        positions, cache = (mask.cumsum(1) - 1).clamp(min=0), None
        stopped = [False] * len(prompts)
        while True:
            output = self.model(
                input_ids=ids,
                attention_mask=mask,
                position_ids=positions.clamp(max=self.context - 1),  # finished rows run on
                use_cache=True,
                logits_to_keep=1,
                **{self.cache_argument: cache},
            )
            ids = output.logits[:, -1].argmax(-1, keepdim=True)
            cache = next(value for value in output.values() if isinstance(value, Cache))
            tokens = ids[:, 0].tolist()
            yield [None if done else token for token, done in zip(tokens, stopped, strict=True)]
            stopped = [p.may_stop and t in eos_ids for p, t in zip(prompts, tokens, strict=True)]
            mask, positions = torch.cat([mask, torch.ones_like(ids)], 1), positions[:, -1:] + 1

    def decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))
