"""Questions about a corpus of web pages, as in MLPerf's RAG benchmark on FRAMES.

A system's output has the `answer`, the `urls` of the pages that it used, and the answer's `tokens`.
"""

import csv
import json
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from trainbench.core.errors import BadInput
from trainbench.core.files import expanded
from trainbench.core.findings import Finding, warning
from trainbench.inference.dataset import Dataset
from trainbench.inference.loadgen import accuracy
from trainbench.inference.samples import Sample
from trainbench.inference.systems.chat import Chat
from trainbench.inference.systems.endpoint import Endpoint

QUESTIONS, PAGES = "frames-benchmark-dataset/frames_dataset.tsv", "doc_html"
JUDGE_TOKENS, JUDGE_THREADS = 1024, 4
# It has the reference's placeholders and rules of grading, in other words.
JUDGE_PROMPT = """\
Decide whether a candidate's answer to a question is right.

Question: {question}

Right answer: {ground_truth}

Candidate's answer: {llm_answer}

An empty answer is wrong, and so is one that says that it does not know. Otherwise, go by meaning. \
The answer is right only if it has every part of the right answer, with the same names, dates and \
numbers, rounded in the same way. More or less detail does no harm, such as a middle name, a \
country or a unit. If in doubt, it is wrong.

Reply in JSON: {{"correct": true or false, "reasoning": "one sentence"}}
"""


class Page(NamedTuple):
    url: str
    html: str


class Truth(NamedTuple):
    answer: str
    urls: list[str]  # of the pages that the answer follows from


class Corpus(Dataset):
    """The base class. Without a judge, an answer is right if it contains the expected one."""

    def __init__(
        self,
        judge: dict[str, Any] | None = None,  # the options of an `endpoint` system
        judge_prompt: str | None = None,  # a text file with the reference's prompt
    ) -> None:
        self._server = judge if judge and judge.get("url") else None
        self._prompt = JUDGE_PROMPT
        if judge_prompt:
            try:
                self._prompt = expanded(judge_prompt).read_text(encoding="utf-8-sig")
                filled = self._prompt.format(question="\0", ground_truth="\1", llm_answer="\2")
            except (OSError, ValueError, LookupError) as error:
                raise BadInput(f"Cannot use dataset.judge_prompt: {error!r}.") from error
            if not {"\0", "\1", "\2"} <= set(filled):
                raise BadInput(
                    "dataset.judge_prompt needs {question}, {ground_truth} and {llm_answer}."
                )

    def pages(self) -> Iterator[Page]:
        """The pages that a system searches, in the same order each time."""
        raise NotImplementedError

    def check(self) -> None:
        self._is_right("What is 2 + 2?", "4", "4")

    def caveats(self) -> list[Finding]:
        if not self._server:
            message = "There is no judge, so an answer is right if it contains the expected one."
            return [warning("other_metric", message)]
        if self._prompt == JUDGE_PROMPT:
            message = (
                "The judge's prompt has the reference's rules in other words. For the "
                "reference's metric, save its prompt in a file and set dataset.judge_prompt."
            )
            return [warning("other_metric", message)]
        return []

    def score_names(self) -> Sequence[str]:
        return (
            "accuracy",
            "answer_tokens",
            "retrieval_precision",
            "retrieval_recall",
            "retrieval_F1",
        )

    def score(self, samples: Sequence[Sample], outputs: Sequence[Any]) -> dict[str, float]:
        replies = [one if isinstance(one, dict) else {"answer": one} for one in outputs]
        questions, truths = [s.input for s in samples], [s.answer for s in samples]
        answers = [str(reply.get("answer") or "") for reply in replies]
        expected = [truth.answer for truth in truths]
        with ThreadPoolExecutor(JUDGE_THREADS) as pool:
            right = list(pool.map(self._is_right, questions, expected, answers))
        pairs = zip(replies, truths, strict=True)
        retrieval = [_retrieval(reply.get("urls", []), truth.urls) for reply, truth in pairs]
        scores = {"accuracy": 100 * fmean(right)}
        for column, name in enumerate(("precision", "recall", "F1")):
            scores[f"retrieval_{name}"] = 100 * fmean(row[column] for row in retrieval)
        # The reference leaves out the questions for which it found nothing to answer from.
        lengths = [reply["tokens"] for reply in replies if reply.get("tokens")]
        return scores | {"answer_tokens": fmean(lengths or [0])}

    @cached_property
    def _judge(self) -> Chat:
        try:
            return Chat(Endpoint(**self._server or {}))
        except (BadInput, TypeError) as error:
            raise BadInput(str(error).replace("system.", "dataset.judge.")) from error

    def _is_right(self, question: str, expected: str, answer: str) -> bool:
        if not self._server:
            return bool(accuracy.score(answer, expected, "contains"))
        prompt = self._prompt.format(question=question, ground_truth=expected, llm_answer=answer)
        return self._judge.ask(prompt, JUDGE_TOKENS).field("correct") in (True, "true")


def _retrieval(found: Sequence[str], needed: Sequence[str]) -> tuple[float, float, float]:
    """The precision, recall and F1 of one question's pages."""
    if not (hits := len(set(found) & set(needed))):
        return 0, 0, 0
    precision, recall = hits / len(set(found)), hits / len(set(needed))
    return precision, recall, 2 * precision * recall / (precision + recall)


class Frames(Corpus):
    """`path` is the folder into which the reference's script has downloaded the data."""

    def __init__(
        self, path: Path, judge: dict[str, Any] | None = None, judge_prompt: str | None = None
    ) -> None:
        super().__init__(judge, judge_prompt)
        self.path = path
        if not self._server:
            raise BadInput(
                "Answers are scored by a judge, Llama-3.1-8B-Instruct in the reference. Set "
                "dataset.judge.url to its server, as in http://127.0.0.1:8125/v1."
            )

    def samples(self) -> list[Sample]:
        self._files()
        samples = []
        with (self.path / QUESTIONS).open(encoding="utf-8-sig", newline="") as file:
            for row in (rows := csv.DictReader(file, delimiter="\t")):
                if not (row.get("Prompt") and row.get("Answer")):
                    raise BadInput(f"{file.name}, line {rows.line_num}: no Prompt or no Answer.")
                links = (row[name] for name in row if str(name).startswith("wikipedia_link_"))
                samples.append(Sample(row["Prompt"], Truth(row["Answer"], [*filter(None, links)])))
        return samples

    def pages(self) -> Iterator[Page]:
        for file, url in self._files().items():
            yield Page(url, file.read_text(encoding="utf-8-sig", errors="replace"))

    def _files(self) -> dict[Path, str]:
        """Each page's URL. As in the reference, a page without one is indexed but never used."""
        folder = self.path / PAGES
        urls = json.loads((folder / "url_mapping.json").read_bytes())
        files = {file: urls.get(file.stem, "") for file in sorted(folder.glob("*.html"))}
        if not any(files.values()):
            raise BadInput(f"{folder} has none of the pages that its url_mapping.json names.")
        return files


SYLLABLES = ("bar", "cal", "dor", "fen", "gal", "hol", "kem", "lin", "mar", "nor", "pel", "ros")
GOODS = ("cheese", "glass", "wool", "paper", "honey", "salt", "clocks", "boats", "wine", "silk")
TOWNS = 40


class Towns(Corpus):
    """Articles on made-up towns, so that no model can know an answer without retrieving it."""

    @cached_property
    def _articles(self) -> list[tuple[Page, Sample]]:
        rng = random.Random(0)
        stems = [(first + second).title() for first in SYLLABLES for second in SYLLABLES]
        names, articles = rng.sample(stems, 3 * TOWNS), []
        for number in range(TOWNS):
            town, river, founder = names[number::TOWNS]
            year, product = str(rng.randrange(1100, 1900)), rng.choice(GOODS)
            html = (
                f"<html><body><nav>Contents</nav><main><p>{town} is a town on the river {river}. "
                f"It was founded in {year} by Anna {founder}.<sup class='reference'>[1]</sup> "
                f"Today {town} is known for its {product}.</p></main></body></html>"
            )
            question, answer = [
                (f"On which river is {town}?", river),
                (f"In which year was {town} founded?", year),
                (f"Which town did Anna {founder} found?", town),
                (f"What is {town} known for?", product),
            ][number % 4]
            url = f"towns/{town}"
            articles.append((Page(url, html), Sample(question, Truth(answer, [url]))))
        return articles

    def samples(self) -> list[Sample]:
        return [sample for _, sample in self._articles]

    def pages(self) -> Iterator[Page]:
        return (page for page, _ in self._articles)
