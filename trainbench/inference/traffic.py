"""Reading the user's samples and arrival traces, in the layouts of common public data sets."""

import json
import re
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from trainbench.config.inference import MAX_TOKENS, Traffic
from trainbench.core.errors import BadInput
from trainbench.core.files import expanded
from trainbench.inference.samples import Sample, as_chat
from trainbench.inference.tables import Report, Table, read_table
from trainbench.report.terminal import print_finding

PROMPT_COLUMNS = {
    "messages": ("conversations", "conversation"),
    "turns": (),
    "instruction": (),
    "input": ("prompt", "question"),
    "text": (),
    "context": (),
    "system_prompt": (),
    "system": (),
    "answer": ("label", "target", "transcript"),
    "output": (),
    "response": (),
}
CONVERSATIONS, TEXTS = ("messages", "turns"), ("instruction", "input", "text")
SOURCES = (*TEXTS, *CONVERSATIONS)
ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant")

Message = dict[str, Any]


class Prompt(NamedTuple):
    input: Any  # None for a conversation without a turn by the user
    answer: Any
    columns: set[str]  # the columns that it was built from


def _prompt_of(table: Table, index: int) -> Prompt:
    row = table.rows[index]
    row = row | {name: _decoded(table, index, name) for name in CONVERSATIONS if name in row}
    # Prefer a conversation to a text column, in which some data sets repeat its first question.
    lists = [name for name in CONVERSATIONS if isinstance(row.get(name), list)]
    source = next((name for name in (*lists, *SOURCES) if name in row), None)
    if source is None:
        table.refuse_empty(index, SOURCES)
    value, answer, used = row[source], None, {source}
    if _is_chat(value) or (source == "messages" and source in lists):
        value, answer = _split([_message(table, index, turn) for turn in value])
    elif source in lists:
        value = value[0] if value else None  # later turns depend on the model's first answer
    elif isinstance(value, str):
        parts = _parts_of(row, source)
        value = "\n\n".join(str(row[name]) for name in parts)
        used.update(parts)
    # In other layouts, columns named output, response or system may mean something else.
    answers = ("answer", "output", "response") if source == "instruction" else ("answer",)
    systems = ("system_prompt",) if source in ("input", "text") else ("system_prompt", "system")
    if column := next((name for name in answers if name in row), None):
        answer = row[column]
        used.add(column)
    if column := next((name for name in systems if name in row), None):
        value = as_chat(value)
        if _is_chat(value) and value[0]["role"] != "system":
            value = [{"role": "system", "content": str(row[column])}, *value]
            used.add(column)
    return Prompt(value, answer, used)


def _parts_of(row: dict[str, Any], source: str) -> list[str]:
    """List the columns that make up a prompt, except those that `input` already quotes."""
    names = ("instruction", "input", "context") if source == "instruction" else ("context", source)
    whole = str(row.get("input", ""))
    return [
        name for name in names if name in row and (name == "input" or str(row[name]) not in whole)
    ]


def _decoded(table: Table, index: int, column: str) -> Any:
    """Return a cell's value, decoding a list that a CSV file stores as JSON text."""
    value = table.rows[index][column]
    if not (isinstance(value, str) and re.match(r"""\s*\[\s*[{"'\]]""", value)):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        table.refuse(index, f"{column} is not a list in JSON. Save the table as JSON Lines")


def _is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def _message(table: Table, index: int, turn: Any) -> Message:
    """Convert a turn in OpenAI's or ShareGPT's format to an OpenAI message."""
    if not _is_chat([turn]):
        table.refuse(index, "each message needs role and content, or from and value")
    message = turn if "role" in turn else {"role": turn["from"], "content": turn["value"]}
    role = str(message["role"]).strip().lower()
    role = ROLES.get(role, role)
    if role == "user" and message.get("content") is None:
        table.refuse(index, "a user message has no content")
    return message | {"role": role}


def _split(messages: list[Message]) -> tuple[list[Message] | None, Any]:
    """Split a conversation into the prompt and the expected answer, the assistant's last turn."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    if not any(message["role"] == "user" for message in messages[:end]):
        return None, None
    answer = messages[-1].get("content") if end < len(messages) else None
    if isinstance(answer, list):  # content in OpenAI's form of typed parts
        answer = "".join(part.get("text", "") for part in answer if isinstance(part, dict))
    return messages[:end], answer or None


LENGTHS = {
    "prompt_tokens": (
        *("input_tokens", "input_length", "input_len"),
        *("context_tokens", "request_tokens", "num_prefill_tokens"),
    ),
    "output_tokens": (
        *("output_length", "output_len", "completion_tokens"),
        *("generated_tokens", "response_tokens", "num_decode_tokens"),
    ),
}
SAMPLE_COLUMNS = PROMPT_COLUMNS | {"file": ("path", "image", "audio")} | LENGTHS
ARRIVALS = {
    "arrival_s": ("time_s", "timestamp_s", "seconds", "arrived_at"),
    "arrival_ms": ("time_ms", "timestamp_ms"),
    "timestamp": ("time", "arrival", "arrival_time"),
}
# Public traces that do not name their time unit, each recognised by a column that only it has.
KNOWN_TRACES = {"Log Type": ("BurstGPT", "s"), "hash_ids": ("Mooncake", "ms")}
SECONDS = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
MAX_PROMPT_TOKENS = 500_000_000  # in total, since all prompts are generated before the test
MAX_TRACE_S = 7 * 86_400


class Trace(NamedTuple):
    arrivals: list[float]  # seconds since the first arrival
    samples: list[Sample] | None  # a sample for each arrival, if the trace has token counts


def read_samples(path: Path, report: Report = print_finding) -> list[Sample]:
    table = read_table(path, SAMPLE_COLUMNS, (*SOURCES, "file", "prompt_tokens"), report)
    has_prompts = any(map(table.has, SOURCES))
    is_synthetic = not (has_prompts or table.has("file"))
    # The column prompt_tokens applies only to synthetic prompts.
    lengths = list(LENGTHS) if is_synthetic else ["output_tokens"]
    table, used = _without_empty_requests(table, lengths), {"file", "answer", *lengths}
    if table.has("answer"):
        table.require("answer")
    inputs: list[Any] = [None] * len(table.rows)
    answers = [row.get("answer") for row in table.rows]
    if table.has("file"):
        table.require("file")
        inputs = [str(path.parent / expanded(name)) for name in table.texts("file")]
    elif has_prompts:
        found = [_prompt_of(table, index) for index in range(len(table.rows))]
        without_user = [index for index, prompt in enumerate(found) if prompt.input is None]
        table = table.without(without_user, "have no user message")
        found = [prompt for prompt in found if prompt.input is not None]
        inputs, answers = [p.input for p in found], [p.answer for p in found]
        used.update(*(prompt.columns for prompt in found))
    table.report_unused(used)
    if "turns" in used:
        table.note(
            "first_turn", "The column turns lists several questions, and only the first is sent."
        )
    if 0 < (missing := answers.count(None)) < len(answers):
        table.note("no_answer", f"Rows without an answer are sent but not scored: {missing:,}.")
    prompt_tokens = _lengths(table, "prompt_tokens") if is_synthetic else [None] * len(inputs)
    return list(map(Sample, inputs, answers, prompt_tokens, _lengths(table, "output_tokens")))


def read_trace(traffic: Traffic, report: Report = print_finding) -> Trace:
    assert traffic.trace
    table = read_table(traffic.trace, ARRIVALS | LENGTHS, ARRIVALS, report)
    column = next(filter(table.has, ARRIVALS))
    table.report_unused([column, *LENGTHS])
    table = _without_empty_requests(table, LENGTHS)
    times = _times(table, column, traffic.trace_unit)
    order = sorted(range(len(times)), key=times.__getitem__)
    arrivals = [(times[index] - times[order[0]]) / traffic.trace_speed for index in order]
    if not 0 < arrivals[-1] <= MAX_TRACE_S:
        raise BadInput(
            f"{table.path} spans {arrivals[-1]:,g} s, and a trace must span more than 0 s and "
            "at most a week. Check the unit of its times, or set traffic.trace_speed."
        )
    if not any(map(table.has, LENGTHS)):
        return Trace(arrivals, None)
    inputs, outputs = (_lengths(table, name) for name in LENGTHS)
    return Trace(arrivals, [Sample(None, None, inputs[at], outputs[at]) for at in order])


def _without_empty_requests(table: Table, columns: Iterable[str]) -> Table:
    """Drop requests of 0 tokens, which is how logs record failures. They cannot be replayed."""
    lengths = zip(*(table.numbers(name, whole=True) for name in columns), strict=True)
    empty = [index for index, counts in enumerate(lengths) if 0 in counts]
    return table.without(empty, "have 0 tokens")


def _lengths(table: Table, column: str) -> list[int | None]:
    if not table.has(column):
        return [None] * len(table.rows)
    table.require(column)
    lengths = [int(number or 0) for number in table.numbers(column, whole=True)]
    for index, length in enumerate(lengths):
        if length > MAX_TOKENS:
            table.refuse(index, f"{column} is {length}, and the limit is {MAX_TOKENS:,}")
    if sum(lengths) > MAX_PROMPT_TOKENS:
        raise BadInput(f"{table.path} has over {MAX_PROMPT_TOKENS:,} {column}. Use a part of it.")
    return list(lengths)


def _times(table: Table, column: str, unit: str | None) -> list[float]:
    table.require(column)
    texts = table.texts(column)
    if column == "timestamp" and re.search(r"[:/]|\d-\d", texts[0]):
        return _dates(table, texts)
    unit = unit if column == "timestamp" else column.removeprefix("arrival_")
    for header, (name, its_unit) in KNOWN_TRACES.items():
        if unit is None and table.has_header(header):
            unit = its_unit
            table.note("trace_unit", f"The columns are {name}'s, so the times are read as {unit}.")
    if unit is None:
        raise BadInput(
            f"The times in {table.path} have no unit. Name the column arrival_s or arrival_ms, or "
            "set traffic.trace_unit to s, ms, us or ns."
        )
    return [(number or 0) * SECONDS[unit] for number in table.numbers(column)]


def _dates(table: Table, texts: list[str]) -> list[float]:
    dates: list[datetime] = []
    for index, text in enumerate(texts):
        try:
            dates.append(datetime.fromisoformat(text))
        except ValueError:
            table.refuse(index, f"write the time {text[:40]!r} as in 2025-03-01 14:05:09.250")
        if (dates[-1].tzinfo is None) != (dates[0].tzinfo is None):
            table.refuse(index, "some times have a time zone and some have none")
    return [(date - dates[0]).total_seconds() for date in dates]
