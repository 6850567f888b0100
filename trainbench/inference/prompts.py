"""The prompts and answers of a table, in the layouts of common public data sets."""

import json
import re
from typing import Any, NamedTuple

from trainbench.inference.tables import Table

COLUMNS = {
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
    input: Any  # None for a conversation that asks nothing
    answer: Any
    columns: set[str]  # that it was made from


def prompt_of(table: Table, index: int) -> Prompt:
    row = table.rows[index]
    row = row | {name: _decoded(table, index, name) for name in CONVERSATIONS if name in row}
    # A whole conversation says more than the first question, which some data sets repeat.
    lists = [name for name in CONVERSATIONS if isinstance(row.get(name), list)]
    source = next((name for name in (*lists, *SOURCES) if name in row), None)
    if source is None:
        table.refuse(index, "input is empty. Fill it in, or remove the row")
    value, answer, used = row[source], None, {source}
    if _is_chat(value) or (source == "messages" and source in lists):
        value, answer = _split([_message(table, index, turn) for turn in value])
    elif source in lists:
        value = value[0] if value else None  # later turns follow up on the model's own answer
    elif isinstance(value, str):
        parts = _parts_of(row, source)
        value = "\n\n".join(str(row[name]) for name in parts)
        used.update(parts)
    # Elsewhere these plain names may well mean something else.
    answers = ("answer", "output", "response") if source == "instruction" else ("answer",)
    systems = ("system_prompt",) if source in ("input", "text") else ("system_prompt", "system")
    if column := next((name for name in answers if name in row), None):
        answer = row[column]
        used.add(column)
    if column := next((name for name in systems if name in row), None):
        value = [{"role": "user", "content": value}] if isinstance(value, str) else value
        if _is_chat(value) and value[0]["role"] != "system":
            value = [{"role": "system", "content": str(row[column])}, *value]
            used.add(column)
    return Prompt(value, answer, used)


def _parts_of(row: dict[str, Any], source: str) -> list[str]:
    """The columns that make up a prompt, in order, without one that the input already quotes."""
    names = ("instruction", "input", "context") if source == "instruction" else ("context", source)
    whole = str(row.get("input", ""))
    return [
        name for name in names if name in row and (name == "input" or str(row[name]) not in whole)
    ]


def _decoded(table: Table, index: int, column: str) -> Any:
    """In CSV, a list is a cell that holds JSON."""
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
    """In OpenAI's form, from that or from ShareGPT's."""
    if not _is_chat([turn]):
        table.refuse(index, "each message needs role and content, or from and value")
    message = turn if "role" in turn else {"role": turn["from"], "content": turn["value"]}
    role = str(message["role"]).strip().lower()
    role = ROLES.get(role, role)
    if role == "user" and message.get("content") is None:
        table.refuse(index, "a message of the user's has no content")
    return message | {"role": role}


def _split(messages: list[Message]) -> tuple[list[Message] | None, Any]:
    """The conversation up to the assistant's last turn, and that turn's text."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    if not any(message["role"] == "user" for message in messages[:end]):
        return None, None
    answer = messages[-1].get("content") if end < len(messages) else None
    if isinstance(answer, list):  # typed parts
        answer = "".join(part.get("text", "") for part in answer if isinstance(part, dict))
    return messages[:end], answer or None
