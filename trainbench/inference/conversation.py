"""Recorded conversations with tool calls, and how such calls are written as text.

A turn is sent with the recorded history, whatever the model answered before. No tool is run.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trainbench.inference.samples import Sample

Message = dict[str, Any]
CALL_START = re.compile(r"<tool_call>\s*")
WHOLE_CALL = re.compile(r"<tool_call>.*?(</tool_call>|$)", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Turn:
    """One request of a conversation."""

    history: int  # how many of the conversation's messages it sends
    delay_s: float  # the time that the tool or the user took before it
    request: Mapping[str, Any]  # other fields of the request, such as `tools`
    output_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Conversation:
    """A sample whose input is one of these is played as a session, one turn after the other."""

    name: str
    messages: list[Message]
    turns: list[Turn]

    def requests(self, repeat: str, output_tokens: int | None) -> Iterator[tuple[float, Sample]]:
        """The delay and the request of each turn. `repeat` names the pass over the data set.

        As in MLPerf, two salts limit what a prefix cache can reuse: everything within a session,
        the system prompt within a pass, and nothing between passes.
        """
        first, *rest = self.messages
        text = first["content"]
        before, after = f"[salt: {_salt(repeat)}]", f"[salt: {_salt(self.name)}]"
        parts = (before, text, after) if first["role"] == "system" else (before, after, text)
        messages = [first | {"content": "\n\n".join(parts)}, *rest]
        session = f"{_salt(repeat)}-{hashlib.sha256(self.name.encode()).hexdigest()[:16]}"
        for turn in self.turns:
            sample = Sample(
                messages[: turn.history],
                output_tokens=turn.output_tokens or output_tokens,
                request=turn.request,
                session=session,
            )
            yield turn.delay_s, sample


def _salt(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=2).hexdigest()


def call_text(name: str, arguments: str) -> str:
    """A tool call as most open models write it. `arguments` is JSON."""
    return (
        f'<tool_call>{{"name": {json.dumps(name)}, "arguments": {arguments or "{}"}}}</tool_call>'
    )


def calls_in(text: str) -> Iterator[dict[str, Any]]:
    """The calls in a model's text, each with `name` and `arguments`. Broken ones are left out."""
    for start in CALL_START.finditer(text):
        with suppress(ValueError, RecursionError):
            call, _ = json.JSONDecoder().raw_decode(text, start.end())
            if isinstance(call, dict):
                yield call


def calls_of(message: Message) -> list[dict[str, Any]]:
    """The calls of a recorded message, with their arguments parsed if they are valid JSON."""
    calls = [dict(call.get("function") or {}) for call in message.get("tool_calls") or ()]
    for call in calls:
        with suppress(ValueError, TypeError, KeyError):
            call["arguments"] = json.loads(call["arguments"])
    return calls


def for_chat_template(messages: Sequence[Message], tools: Any, template: str) -> list[Message]:
    """Adapt OpenAI's messages to a Transformers chat template, which may know nothing of tools."""
    if "tool_calls" in template:
        return list(map(_with_parsed_calls, messages))
    chat = list(map(_as_plain_message, messages))
    if tools:
        listed = "\n".join(json.dumps(tool.get("function", tool)) for tool in tools)
        chat[0] = chat[0] | {"content": f"Tools:\n{listed}\n\n{chat[0]['content']}"}
    return chat


def _with_parsed_calls(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    pairs = zip(message["tool_calls"], calls_of(message), strict=True)
    calls = [call | {"function": function} for call, function in pairs]
    return message | {"content": message.get("content") or "", "tool_calls": calls}


def _as_plain_message(message: Message) -> Message:
    text = message.get("content") or ""
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{text}</tool_response>"}
    for call in calls_of(message):
        text += call_text(call.get("name", ""), json.dumps(call.get("arguments", {})))
    return {"role": message["role"], "content": text}
