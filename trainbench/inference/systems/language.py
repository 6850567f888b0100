"""A causal language model that generates tokens, a batch at a time."""

from collections.abc import Callable, Iterator
from functools import cached_property
from inspect import signature
from typing import Any, NamedTuple

import torch
from transformers import Cache, TopKLogitsWarper, TopPLogitsWarper

from trainbench.core.errors import BadInput
from trainbench.inference.conversation import for_chat_template
from trainbench.inference.samples import Sample, Tokenized, as_chat, as_text
from trainbench.inference.systems.pretrained import Pretrained

STOP_WINDOW = 32  # a stop text is looked for in this many of the latest tokens


class Prompt(NamedTuple):
    ids: list[int]
    may_stop: bool  # False for synthetic prompts, which ignore EOS to reach an exact length
    max_tokens: int
    stop: str | None = None


class Language(Pretrained):
    loader = "AutoModelForCausalLM"

    @cached_property
    def context(self) -> int:
        return int(getattr(self.model.config, "max_position_embeddings", 2**31))

    @cached_property
    def cache_argument(self) -> str:
        """The name of forward()'s KV cache argument, which changed within Transformers 5."""
        return "cache" if "cache" in signature(self.model.forward).parameters else "past_key_values"

    @cached_property
    def eos_ids(self) -> list[int]:
        ids = self.model.generation_config.eos_token_id
        return [] if ids is None else ids if isinstance(ids, list) else [ids]

    # The harness calls the one of these two that is not None. A beam search has no token to show
    # until it ends, so it gives whole answers.
    @property
    def generate(self) -> Callable[[list[Prompt]], Iterator[list[int | None]]] | None:
        return self.step_by_step if self.sampling.beams == 1 else None

    @property
    def predict(self) -> Callable[[list[Prompt]], list[str]] | None:
        return None if self.sampling.beams == 1 else self._beam_search

    def prepare(self, sample: Sample) -> Prompt:
        stop, max_tokens = None, sample.output_tokens or 0
        if isinstance(sample.input, Tokenized):
            ids, stop = sample.input.ids.tolist(), sample.input.stop
            if max(ids) >= self.model.get_input_embeddings().num_embeddings:
                raise BadInput(
                    f"The data set has the token id {max(ids)}, which {self.name} lacks. It was "
                    "tokenized for another model"
                )
        elif sample.session:
            ids = self._ids_of_turn(sample)
        elif sample.prompt_tokens or not self.tokenizer.chat_template:
            ids = self.tokenizer(as_text(sample.input)).input_ids[: sample.prompt_tokens]
        else:
            turns = as_chat(sample.input)
            ids = self.tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        if len(ids) + max_tokens > self.context:
            raise BadInput(
                f"{len(ids)} prompt tokens and {max_tokens} output tokens exceed the "
                f"model's context of {self.context}. Shorten the traffic"
            )
        return Prompt(ids, not sample.prompt_tokens, max_tokens, stop)

    def _ids_of_turn(self, turn: Sample) -> Any:
        request, template = turn.request or {}, self.tokenizer.chat_template
        chat = for_chat_template(turn.input, request.get("tools"), str(template))
        if not template:
            return self.tokenizer(as_text(chat)).input_ids
        options = {"tools": request.get("tools"), **request.get("chat_template_kwargs", {})}
        encoded = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, **options)
        return encoded["input_ids"]

    @torch.inference_mode()
    def step_by_step(self, prompts: list[Prompt]) -> Iterator[list[int | None]]:
        ids, mask = self.padded([prompt.ids for prompt in prompts], "left")
        positions, cache = (mask.cumsum(1) - 1).clamp(min=0), None
        answers: list[list[int]] = [[] for _ in prompts]
        stopped = [False] * len(prompts)
        while not all(stopped):
            output = self.model(
                input_ids=ids,
                attention_mask=mask,
                position_ids=positions.clamp(max=self.context - 1),  # finished rows run on
                use_cache=True,
                logits_to_keep=1,
                **{self.cache_argument: cache},
            )
            ids = self._next_tokens(output.logits[:, -1], generated=len(answers[0]))
            cache = next(value for value in output.values() if isinstance(value, Cache))
            tokens = ids[:, 0].tolist()
            yield [None if done else token for token, done in zip(tokens, stopped, strict=True)]
            for row, token in enumerate(tokens):
                answers[row].append(token)
                stopped[row] = stopped[row] or self._has_ended(prompts[row], answers[row])
            mask, positions = torch.cat([mask, torch.ones_like(ids)], 1), positions[:, -1:] + 1

    def _next_tokens(self, logits: Any, generated: int) -> Any:
        sampling = self.sampling
        if generated < (sampling.min_tokens or 0):
            logits[:, self.eos_ids] = -torch.inf
        if not sampling.temperature:
            return logits.argmax(-1, keepdim=True)
        logits = logits.float() / sampling.temperature
        no_ids: Any = None  # these two warpers do not read the earlier tokens
        if sampling.top_k:
            logits = TopKLogitsWarper(sampling.top_k)(no_ids, logits)
        if sampling.top_p and sampling.top_p < 1:
            logits = TopPLogitsWarper(sampling.top_p)(no_ids, logits)
        return torch.multinomial(logits.softmax(-1), 1)

    def _has_ended(self, prompt: Prompt, answer: list[int]) -> bool:
        if prompt.stop and prompt.stop in self.decode(answer[-STOP_WINDOW:]):
            return True
        return prompt.may_stop and answer[-1] in self.eos_ids

    @torch.inference_mode()
    def _beam_search(self, prompts: list[Prompt]) -> list[str]:
        ids, mask = self.padded([prompt.ids for prompt in prompts], "left")
        longest = max(prompt.max_tokens for prompt in prompts)
        rows = self.model.generate(
            input_ids=ids,
            attention_mask=mask,
            num_beams=self.sampling.beams,
            early_stopping=True,
            do_sample=False,
            min_new_tokens=self.sampling.min_tokens if prompts[0].may_stop else longest,
            max_new_tokens=longest,
        )
        answers = zip(rows[:, ids.shape[1] :].tolist(), prompts, strict=True)
        return [self.decode(tokens[: prompt.max_tokens]) for tokens, prompt in answers]

    def decode(self, tokens: list[int]) -> str:
        skip = self.sampling.skip_special_tokens
        return str(self.tokenizer.decode(tokens, skip_special_tokens=skip))
