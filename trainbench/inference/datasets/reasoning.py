"""The data sets of DeepSeek-R1 and GPT-OSS, scored by exact match of the extracted answer."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

from trainbench.core.findings import Finding, note, warning
from trainbench.core.importing import needing
from trainbench.inference.dataset import Dataset
from trainbench.inference.datasets.language import (
    Scores,
    code_not_run,
    means,
    require_known,
    tokenized_samples,
)
from trainbench.inference.datasets.sandbox import Sandbox
from trainbench.inference.samples import Sample

with needing("presets"):
    import math_verify

CODE, MATH = "livecodebench", "math500"
FINAL_CHANNEL = re.compile(
    r"<\|channel\|>final[^<]*<\|message\|>(.*?)(?:<\|return\|>|$)", re.DOTALL
)


def _last(pattern: str, text: str) -> str | None:
    found = re.findall(pattern, text, re.IGNORECASE)
    return str(found[-1]).upper() if found else None


def _unescaped(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\'", "'")


def stated_choice(output: str, letters: str) -> str | None:
    """The letter in the last phrase such as "Final answer: (B)"."""
    phrase = rf"\b(?:final\s*)?answer\b\s*[:=]?\s*\(?\s*([{letters}])\s*\)?(?:\s*$|[^a-z])"
    return _last(phrase, _unescaped(output))


def harmony_choice(output: str) -> str | None:
    """GPT-OSS answers in its final channel, often with the letter alone."""
    channel = FINAL_CHANNEL.search(output)
    final = _unescaped(re.sub(r"\*\*([^*]+)\*\*", r"\1", channel[1] if channel else output))
    for pattern in (r"\A[^a-z]*([A-D])(?![a-z])", r"\banswer\s*[:.]?\s*([A-D])\b"):
        if found := re.search(pattern, final, re.IGNORECASE):
            return found[1].upper()
    return stated_choice(output, "A-D")


def stated_integer(output: str) -> str | None:
    """AIME's answers are integers below 1,000."""
    digits = (re.findall(r"\\boxed{\s*(\d+)\s*}", output) or [None])[-1]
    digits = digits or _last(r"answer:\s*(\d+)(?!\.)\b", output)
    return digits and (digits.lstrip("0") or "0")


def last_box(output: str) -> str | None:
    _, box, rest = output.rpartition("\\boxed{")
    depth = 1
    for end, character in enumerate(rest if box else ""):
        depth += (character == "{") - (character == "}")
        if not depth:
            return rest[:end].strip()
    return None


def _is_same_expression(answer: str | None, expected: str) -> bool:
    def parsed(latex: str) -> Any:
        return math_verify.parse(f"\\boxed{{{latex}}}", [math_verify.LatexExtractionConfig()])

    if not answer:
        return False
    return answer == expected or bool(math_verify.verify(parsed(expected), parsed(answer)))


class Reasoning(Dataset):
    """DeepSeek-R1's five subsets. The reference grades two of them by running the answers."""

    # The weight of a sample of each subset. A file's subset may have a longer name, as aime1983.
    weights: ClassVar[Mapping[str, float]] = dict.fromkeys(
        ("gpqa", "mmlu_pro", MATH, "aime", CODE), 1
    )

    def __init__(self, path: Path, sandbox: str | list[str] | None = None) -> None:
        self.path, self.sandbox = path, Sandbox(sandbox) if sandbox else None

    def samples(self) -> list[Sample]:
        samples = tokenized_samples(self.path, "dataset", "ground_truth")
        require_known(map(self._subset_of, samples), self.weights, "dataset")
        return samples

    def _subset_of(self, sample: Sample) -> str:
        name: str = sample.answer["dataset"].lower()
        return next((subset for subset in self.weights if subset in name), name)

    def _is_right(self, subset: str, output: str, expected: str) -> bool:
        if subset == MATH:
            return _is_same_expression(last_box(output), expected)
        if subset == "aime":
            return stated_integer(output) == (expected.removesuffix(".0").lstrip("0") or "0")
        return self._choice(subset, output) == expected.upper()

    def _choice(self, subset: str, output: str) -> str | None:
        if subset == "gpqa":
            return stated_choice(output, "A-D")
        return stated_choice(output, "A-J") or _last(r"\b([A-J])\b", _unescaped(output))

    def score_names(self) -> Sequence[str]:
        return ("exact_match", "exact_match_without_code", *self.weights)

    def score(self, samples: Sequence[Sample], outputs: Sequence[Any]) -> Scores:
        subsets, grades = list(map(self._subset_of, samples)), dict[int, bool]()
        if self.sandbox:
            to_run = [at for at, subset in enumerate(subsets) if subset in (CODE, MATH)]
            passed = self.sandbox.grade([samples[i] for i in to_run], [outputs[i] for i in to_run])
            grades |= zip(to_run, passed, strict=True)
        for at, subset in enumerate(subsets):
            if at not in grades and subset != CODE:
                expected = samples[at].answer["ground_truth"].strip()
                grades[at] = self._is_right(subset, outputs[at].strip(), expected)
        if not grades:
            return {}
        total = 100 * fmean(grades.values(), [self.weights[subsets[at]] for at in grades])
        name = "exact_match" if self.sandbox else "exact_match_without_code"
        return {name: total} | means({subsets[at]: 100 * grades[at]} for at in sorted(grades))

    def check(self) -> None:
        if self.sandbox:
            samples = self.samples()
            for subset in (CODE, MATH):
                self.sandbox.check([one for one in samples if self._subset_of(one) == subset])

    def caveats(self) -> list[Finding]:
        if self.sandbox:
            return []
        findings = [code_not_run("LiveCodeBench")]
        if MATH in self.weights:
            message = (
                "MATH-500 is graded by Math-Verify. The reference's grader, PRM800K's, evaluates "
                "answers as Python, so it belongs in dataset.sandbox."
            )
            findings.append(warning("other_metric", message))
        return findings


class Harmony(Reasoning):
    """GPT-OSS is scored on hard problems, and timed on summaries of medical papers."""

    # The file repeats each question this often, and each question counts once.
    weights: ClassVar[Mapping[str, float]] = {"aime": 1 / 8, "gpqa": 1 / 5, CODE: 1 / 3}
    ACCURACY_FILE, TIMED_FILE = "acc/acc_eval_ref.parquet", "perf/perf_eval_ref.parquet"

    def __init__(
        self,
        path: Path,
        timed_tokens: float,
        timed_max_tokens: int,
        sandbox: str | list[str] | None = None,
    ) -> None:
        super().__init__(path / self.ACCURACY_FILE, sandbox)
        self.timed_path = path / self.TIMED_FILE
        self.timed_tokens, self.timed_max_tokens = timed_tokens, timed_max_tokens

    def timed_samples(self) -> list[Sample]:
        return tokenized_samples(self.timed_path, output_tokens=self.timed_max_tokens)

    def _choice(self, subset: str, output: str) -> str | None:
        return harmony_choice(output)

    def caveats(self) -> list[Finding]:
        message = (
            "Timed runs have samples of their own, whose answers are checked only by length "
            "(MLPerf's TEST09). TEST07, which scores GPQA in a timed run, is not run."
        )
        return [*super().caveats(), note("timed_answers", message)]
