"""The conversations of MLPerf's agentic benchmarks, and their inline accuracy."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, warning
from trainbench.inference.conversation import (
    WHOLE_CALL,
    Conversation,
    Message,
    Turn,
    calls_in,
    calls_of,
)
from trainbench.inference.dataset import Dataset
from trainbench.inference.samples import Sample

Row = dict[str, Any]
FILE = "mlperf_agentic_inference_dataset.jsonl"
MAY_FOLLOW = {
    None: ("user",),
    "user": ("assistant",),
    "assistant": ("tool", "user"),
    "tool": ("assistant", "user"),
}
MESSAGE_FIELDS = ("role", "content", "name", "tool_calls", "reasoning_content")
WORKFLOW = re.compile(r"sim_\d+")  # the names of customer-service conversations; others are coding

# The programs that count in a command, and the names that count as another one.
_PROGRAMS = """alias apt awk cat conda cp curl cut cython date diff export false find git grep head
ls make mkdir mv pip pylint pytest python rm sed sort source tail tee timeout touch tr true uniq
unset wc which xargs yum"""
_SYNONYMS = {
    "apt": "apt-get",
    "awk": "gawk",
    "cat": "less more",
    "curl": "wget",
    "find": "locate",
    "grep": "ag egrep fgrep rg",
    "pip": "pip3",
    "python": "py python2 python3",
    "source": ".",
    "sphinx": "sphinx-build sphinx-quickstart",
}
PROGRAMS = {name: name for name in _PROGRAMS.split()} | {
    synonym: name for name, synonyms in _SYNONYMS.items() for synonym in synonyms.split()
}
QUOTED = re.compile(r"""'[^']*'|`[^`]*`|"(?:\\.|[^\\"])*\"""")
BEFORE_PROGRAM = re.compile(r"command|env|exec|nice|sudo|time|[A-Za-z_]\w*=.*", re.ASCII)


class Conversations(Dataset):
    """JSON Lines with a row for each message.

    `request` has more fields of every request. `other_test` names a test of accuracy that the rules
    also ask for.
    """

    def __init__(
        self,
        path: Path | None = None,
        delays: bool = True,
        request: dict[str, Any] | None = None,
        other_test: str | None = None,
    ) -> None:
        self._path, self._delays, self._request = path, delays, request or {}
        self._other_test = other_test

    def rows(self) -> Iterable[Row]:
        if not self._path:
            raise BadInput("Set dataset.path to the conversations' JSON Lines file.")
        path = self._path / FILE if self._path.is_dir() else self._path
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, start=1):
                try:
                    row = json.loads(line) if line.strip() else None
                except ValueError as error:
                    raise BadInput(f"Line {number} of {path} is not JSON.") from error
                if row is None or (
                    isinstance(row, dict) and row.get("_type") == "dataset_metadata"
                ):
                    continue
                if not (isinstance(row, dict) and {"conversation_id", "turn", "role"} <= set(row)):
                    raise BadInput(f"Line {number} of {path} needs conversation_id, turn and role.")
                yield {key: value for key, value in row.items() if value is not None}

    def samples(self) -> list[Sample]:
        samples: dict[str, Sample] = {}
        for name, rows in groupby(self.rows(), lambda row: str(row["conversation_id"])):
            try:
                if name in samples:
                    raise ValueError("its rows are not next to each other")
                samples[name] = self._sample(name, sorted(rows, key=lambda row: row["turn"]))
            except (ValueError, TypeError, AttributeError) as error:
                raise BadInput(f"Cannot use conversation {name}: {error}.") from error
        if not any(any(sample.answer) for sample in samples.values()):
            raise BadInput("No turn has a bash call or intent_codes to score an answer against.")
        return list(samples.values())

    def _sample(self, name: str, rows: list[Row]) -> Sample:
        """The answer has each turn's right intents, or the programs that it ran."""
        _check_order(rows)
        system = next((row["system"] for row in rows if row.get("system")), None)
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        turns, expected = [], []
        for row, following in zip(rows, [*rows[1:], {}], strict=True):
            messages += _messages_of(row)
            if row["role"] != "assistant":
                turns.append(self._turn(row, rows[0], len(messages)))
                expected.append(_expected(name, following))
        if not isinstance(messages[0].get("content"), str):
            raise ValueError("it must begin with text")
        return Sample(Conversation(name, messages, turns), expected)

    def _turn(self, row: Row, first: Row, history: int) -> Turn:
        if not 0 <= (delay_s := float(row.get("delay_seconds", 0))) < math.inf:
            raise ValueError(f"turn {row['turn']} has delay_seconds {delay_s}")
        given = first | row  # the first row's settings hold until a row has its own
        tools = {"tools": given["tools"]} if given.get("tools") else {}
        tokens = given.get("max_new_tokens") or given.get("max_completion_tokens")
        return Turn(history, delay_s * self._delays, tools | self._request, tokens and int(tokens))

    def condensed(self, sample: Sample, output: Any) -> Any:
        """Keep each answer's length, and its intent or its programs."""
        read = _intent_in if WORKFLOW.fullmatch(sample.input.name) else _programs_in
        return [
            [{"found": read(str(turn["text"])), "tokens": turn["tokens"]} for turn in play]
            for play in output
        ]

    def score_names(self) -> Sequence[str]:
        return ("inline_accuracy", "tokens_per_turn", "coding", "workflow")

    def score(self, samples: Sequence[Sample], outputs: Sequence[Any]) -> dict[str, float]:
        scores: dict[str, list[float]] = {"coding": [], "workflow": []}
        tokens = [turn["tokens"] for plays in outputs for play in plays for turn in play]
        for sample, plays in zip(samples, outputs, strict=True):
            domain = "workflow" if WORKFLOW.fullmatch(sample.input.name) else "coding"
            scores[domain] += [
                float(turn["found"] in expected)
                if domain == "workflow"
                else _overlap(turn["found"], expected)
                for play in plays
                for turn, expected in zip(play, sample.answer, strict=True)
                if expected
            ]
        return {
            "inline_accuracy": 100 * round(fmean(scores["coding"] + scores["workflow"]), 4),
            "tokens_per_turn": fmean(list(filter(None, tokens)) or [0]),
            **{domain: 100 * fmean(values) for domain, values in scores.items() if values},
        }

    def caveats(self) -> list[Finding]:
        message = f"The rules also ask for {self._other_test}, which trainbench does not run."
        return [warning("other_metric", message)] if self._other_test else []


def _check_order(rows: Sequence[Row]) -> None:
    if [row["turn"] for row in rows] != list(range(1, len(rows) + 1)):
        raise ValueError("its turns must be numbered 1, 2, 3 and so on")
    for before, row in zip([{}, *rows], rows, strict=False):
        if row["role"] not in (allowed := MAY_FOLLOW[before.get("role")]):
            raise ValueError(f"the role of turn {row['turn']} must be {' or '.join(allowed)}")
        if row["role"] == "tool" and not (before.get("tool_calls") and row.get("tool_results")):
            raise ValueError(
                f"turn {row['turn']} needs tool_results, and the one before tool_calls"
            )


def _messages_of(row: Row) -> list[Message]:
    if row["role"] != "tool":
        return [{"content": None} | {key: row[key] for key in MESSAGE_FIELDS if key in row}]
    keys = ("tool_call_id", "content")
    if any(result.get(key) is None for result in row["tool_results"] for key in keys):
        raise ValueError(f"each result of turn {row['turn']} needs tool_call_id and content")
    return [{"role": "tool"} | {key: one[key] for key in keys} for one in row["tool_results"]]


def _expected(name: str, answer: Row) -> list[str]:
    if answer.get("role") != "assistant":
        return []
    if WORKFLOW.fullmatch(name):
        return [code.upper() for code in answer.get("intent_codes", []) if code]
    return programs_of(calls_of(answer))


def programs_of(calls: Iterable[dict[str, Any]]) -> list[str]:
    """The known programs that the calls of the tool `bash` would start."""
    programs = []
    for call in calls:
        arguments = call.get("arguments")
        if call.get("name") == "bash" and isinstance(arguments, dict):
            command = arguments.get("command") or arguments.get("cmd")
            programs += list(_programs(command)) if isinstance(command, str) else []
    return programs


def _programs(command: str) -> Iterator[str]:
    for part in re.split(r"&&|[|;\n]", QUOTED.sub(" ", command)):
        word = next((word for word in part.split() if not BEFORE_PROGRAM.fullmatch(word)), "")
        name = re.sub(r"(\.\d+){1,2}$", "", word.rpartition("/")[2].lower())  # as in python3.11
        if name in PROGRAMS:
            yield PROGRAMS[name]


def _parts(text: str) -> tuple[str, str]:
    """The reasoning and the rest."""
    reasoning, tag, rest = text.partition("</think>")
    return (reasoning, rest) if tag else ("", text)


def _programs_in(text: str) -> list[str]:
    return programs_of(calls_in(_parts(text)[1]))


def _intent_in(text: str) -> str | None:
    """The first code that follows "intent:", or else the last code. The reasoning comes first."""
    reasoning, rest = _parts(text)
    parts = reasoning, WHOLE_CALL.sub("", rest)
    named = (code for part in parts for code in re.findall(r"(?i)\bintent:\s*(I\d{3})\b", part))
    bare = (code for part in parts for code in reversed(re.findall(r"\bI\d{3}\b", part)))
    return (next(named, "") or next(bare, "")).upper() or None


def _overlap(found: Sequence[str], expected: Sequence[str]) -> float:
    """Intersection over union, in which a program counts as often as it occurs."""
    ours, theirs = Counter(found), Counter(expected)
    return (ours & theirs).total() / (ours | theirs).total()


BASH = {"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}
CODING_PROMPT = (
    "Run each command with the tool bash. To run pwd, you reply only "
    '<tool_call>{"name": "bash", "arguments": {"command": "pwd"}}</tool_call>'
)
COMMANDS = (
    *("ls src", "cat setup.py", "pytest tests", "git status", "grep todo app.py", "make docs"),
    *("mkdir build", "pip list", "head log.txt", "wc notes.txt", "python app.py", "rm old.txt"),
)
WORKFLOW_PROMPT = "Reply only with the ticket's code. To ticket I100, you reply: intent: I100"
TOPICS = ("a refund", "a late parcel", "a lost password", "a new address", "a broken lamp")


class TinyConversations(Conversations):
    """Generated conversations in the same format, whose tasks a very small model can do."""

    def __init__(self, count: int = 6, turns: int = 3, delay_s: float = 0.2) -> None:
        super().__init__()
        self._count, self._turns, self._delay_s = count, turns, delay_s

    def rows(self) -> Iterator[Row]:
        for number in range(self._count):
            steps = range(number * self._turns, (number + 1) * self._turns)
            name, rows = f"code_{number}", self._coding(steps)
            if number % 2:
                name, rows = f"sim_{number}", self._workflow(steps)
            for turn, row in enumerate(rows, start=1):
                delay = {"delay_seconds": self._delay_s} if turn > 1 else {}
                yield {"conversation_id": name, "turn": turn} | delay | row

    def _coding(self, steps: range) -> Iterator[Row]:
        for step in steps:
            command = COMMANDS[(step - steps.start // 2) % len(COMMANDS)]
            if step == steps.start:
                task = {"system": CODING_PROMPT, "tools": [BASH], "content": f"Run {command}"}
                yield {"role": "user"} | task
            else:
                result = {"tool_call_id": f"call_{step - 1}", "content": f"Now run {command}"}
                yield {"role": "tool", "tool_results": [result]}
            function = {"name": "bash", "arguments": json.dumps({"command": command})}
            call = {"id": f"call_{step}", "type": "function", "function": function}
            yield {"role": "assistant", "tool_calls": [call]}

    def _workflow(self, steps: range) -> Iterator[Row]:
        for step in steps:
            code, topic = f"I{(201 + 37 * step) % 1000:03}", TOPICS[step % len(TOPICS)]
            yield {"role": "user", "system": WORKFLOW_PROMPT, "content": f"Ticket {code}: {topic}."}
            yield {"role": "assistant", "content": f"intent: {code}", "intent_codes": [code]}
