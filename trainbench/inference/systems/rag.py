"""Retrieval-augmented generation, with the stages and the loop of MLPerf's reference."""

import threading
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch

from trainbench.config.inference import Sampling
from trainbench.core.errors import BadInput
from trainbench.inference.dataset import Dataset
from trainbench.inference.datasets.rag import Corpus
from trainbench.inference.samples import Sample, as_chat
from trainbench.inference.stages import stage
from trainbench.inference.systems.chat import Chat, Reply
from trainbench.inference.systems.endpoint import Endpoint
from trainbench.inference.systems.pretrained import Pretrained
from trainbench.inference.systems.retrieval import RERANKERS, Passage, Retriever
from trainbench.inference.systems.transformers_system import FeatureExtraction

# The reference's settings.
MAX_QUERIES, MAX_URLS, GRADER_TOKENS = 3, 10, 4096
PASSAGES_FOR_REWRITING = 12
PASSAGES_FOR_GRADING, CHARACTERS_FOR_GRADING = 5, 300  # of those that were kept earlier

REWRITE = """\
Write up to {count} searches of an encyclopedia for what is still missing to answer a question.

Question: {question}

Passages found so far:
{kept}

Earlier searches, and notes on them:
{history}

A search is two to four words, such as the name of a person or the title of a list. Do not repeat \
one that found nothing new: search for something wider or related instead.
Reply only in JSON: {{"queries": ["a search", "another"], "feedback": "what is missing"}}"""
GRADE = """\
Which of the new passages could help to answer the question, even in part?

Question: {question}

New passages:
{new}

Passages that were kept earlier:
{kept}

Reply only in JSON, with 1 or 0 for each of the {count} new passages: {{"relevance": [1, 0, ...]}}
Give 0 only to a passage that has nothing to do with the question."""
CHECK = """\
Taken together, do these passages have all the facts that are needed to answer the question?

Question: {question}

Passages:
{kept}

Reply only in JSON: {{"sufficient": true or false, "reasoning": "what was found or is missing"}}"""
ANSWER = """\
Answer the question briefly, using nothing but these passages. If they do not say, reply Unknown.

{kept}

Question: {question}"""


class Generator(Pretrained):
    """A language model in this process, with or without an encoder, for one prompt at a time."""

    @cached_property
    def loader(self) -> str:  # type: ignore[override]
        has_encoder = self.load_part("AutoConfig").is_encoder_decoder
        return "AutoModelForSeq2SeqLM" if has_encoder else "AutoModelForCausalLM"

    def __init__(self, model: str, **options: Any) -> None:
        super().__init__(model, **options)
        self._lock, sampling = threading.Lock(), self.sampling
        self.decoding = {"num_beams": sampling.beams, "min_new_tokens": sampling.min_tokens}
        self.decoding["do_sample"] = bool(sampling.temperature)
        if sampling.temperature:
            self.decoding |= {"temperature": sampling.temperature, "top_p": sampling.top_p or 1.0}
            self.decoding["top_k"] = sampling.top_k or 0

    @torch.inference_mode()
    def ask(self, prompt: str, max_tokens: int) -> Reply:
        with self._lock:
            if self.tokenizer.chat_template:
                batch = self.tokenizer.apply_chat_template(
                    as_chat(prompt), add_generation_prompt=True, return_tensors="pt"
                )
            else:
                batch = self.tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
            (ids,) = self.model.generate(
                **batch.to(self.device), max_new_tokens=max_tokens, **self.decoding
            )
            ids = ids[1 if self.model.config.is_encoder_decoder else batch.input_ids.shape[1] :]
            return Reply(self.tokenizer.decode(ids, skip_special_tokens=True).strip(), len(ids))


class Rag:
    """Answers one question at a time. `system.workers` is how many are worked on at once."""

    def __init__(
        self,
        embedder: str,
        reranker: str,
        reranking: str = "cross-encoder",  # or late-interaction, for ColBERT
        model: str | None = None,  # the generator: at `url` if there is one, or in this process
        url: str | None = None,
        grader_model: str | None = None,
        grader_url: str | None = None,  # without it, the generator grades
        api_key_env: str | None = None,
        extra: dict[str, Any] | None = None,
        hops: int = 0,  # the most rounds of search; with 0, the question itself is the one search
        retrieved: int = 10,  # passages for each search
        kept: int = 3,  # after reranking. A round of few searches keeps `retrieved` in all
        dtype: str = "float32",
        threads: int | None = None,
        device: str = "auto",
        sampling: Sampling | None = None,
        dataset: Dataset | None = None,
    ) -> None:
        if not isinstance(dataset, Corpus):
            raise BadInput("RAG needs a corpus. Use preset=e2e-rag-qna or preset=rag-tiny.")
        if reranking not in RERANKERS:
            raise BadInput(f"system.reranking is {reranking}. Choose {' or '.join(RERANKERS)}.")
        if not (hops >= 0 and 1 <= kept <= retrieved):
            raise BadInput("system.hops must be 0 or more, and system.kept from 1 to retrieved.")
        if grader_model and not grader_url:
            raise BadInput("system.grader_model needs system.grader_url.")
        self._hops, self._retrieved, self._kept = hops, retrieved, kept
        threads = threads or max(torch.get_num_threads() - 1, 1)  # the same for every model
        local: dict[str, Any] = {"dtype": dtype, "threads": threads, "device": device}
        remote: dict[str, Any] = {"api_key_env": api_key_env, "extra": extra, "sampling": sampling}
        self._generator: Generator | Chat = (
            Generator(model, sampling=sampling, **local)
            if model and not url
            else Chat(Endpoint(url, model, **remote))
        )
        self._grader = (
            Chat(Endpoint(grader_url, grader_model, **remote)) if grader_url else self._generator
        )
        self._retriever = Retriever(
            dataset.pages,
            FeatureExtraction(embedder, **local),
            RERANKERS[reranking](reranker, **local),
        )

    def prepare(self, sample: Sample) -> tuple[str, int | None]:
        return sample.input, sample.output_tokens

    def predict(self, questions: list[tuple[str, int]]) -> list[dict[str, Any]]:
        return [self._answer(*question) for question in questions]

    def _answer(self, question: str, max_tokens: int) -> dict[str, Any]:
        if self._hops:
            kept = self._search_in_rounds(question, max_tokens)
        else:
            kept = self._retriever.search(question, self._retrieved, self._kept)
        if not kept:
            return {"answer": "Unknown", "urls": [], "tokens": 0}
        # The passages have no numbers here, because a small model would answer with one of them.
        prompt = ANSWER.format(question=question, kept="\n\n".join(p.text for p in kept))
        with stage("generate"):
            answer = self._generator.ask(prompt, max_tokens)
        urls = [passage.url for passage in kept[:MAX_URLS]]
        return {"answer": answer.text, "urls": urls, "tokens": answer.tokens}

    def _search_in_rounds(self, question: str, max_tokens: int) -> list[Passage]:
        kept: list[Passage] = []
        history: list[str] = []
        seen = {""}  # as in the reference, only the first passage found of each page is used
        for _ in range(self._hops):
            queries = self._rewrite(question, kept, history, max_tokens)
            new: list[Passage] = []
            share = max(self._kept, self._retrieved // len(queries))
            for query in queries:
                before = len(new)
                for passage in self._retriever.search(query, self._retrieved, share):
                    if passage.url not in seen:
                        seen.add(passage.url)
                        new.append(passage)
                history.append(f"{query!r} found {len(new) - before} new passages")
            kept += self._relevant(question, new, kept) if new else []
            if kept and self._is_enough(question, kept, max_tokens):
                break
        return kept

    def _rewrite(
        self, question: str, kept: Sequence[Passage], history: list[str], max_tokens: int
    ) -> list[str]:
        """Ask for the next searches, and add the model's note to the history."""
        prompt = REWRITE.format(
            count=MAX_QUERIES,
            question=question,
            kept=_numbered(passage.text for passage in kept[-PASSAGES_FOR_REWRITING:]),
            history=_numbered(history),
        )
        with stage("rewrite"):
            reply = self._generator.ask(prompt, max_tokens)
        if feedback := reply.field("feedback"):
            history.append(str(feedback))
        queries = reply.field("queries")
        return list(map(str, queries)) if queries and isinstance(queries, list) else [question]

    def _relevant(
        self, question: str, new: list[Passage], kept: Sequence[Passage]
    ) -> list[Passage]:
        """All of the new passages count as relevant if the grader's reply cannot be used."""
        prompt = GRADE.format(
            count=len(new),
            question=question,
            new=_numbered(passage.text for passage in new),
            kept=_numbered(p.text[:CHARACTERS_FOR_GRADING] for p in kept[:PASSAGES_FOR_GRADING]),
        )
        with stage("grade"):
            marks = self._grader.ask(prompt, GRADER_TOKENS).field("relevance")
        if not isinstance(marks, list) or len(marks) != len(new):
            return new
        return [passage for passage, mark in zip(new, marks, strict=True) if mark == 1]

    def _is_enough(self, question: str, kept: Sequence[Passage], max_tokens: int) -> bool:
        prompt = CHECK.format(question=question, kept=_numbered(p.text for p in kept))
        with stage("check"):
            return self._generator.ask(prompt, max_tokens).field("sufficient") in (True, "true")


def _numbered(texts: Iterable[str]) -> str:
    return "\n".join(f"[{number}] {text}" for number, text in enumerate(texts, 1)) or "None"
