"""A client for any server with OpenAI's streaming API, such as vLLM, SGLang or llama.cpp."""

import asyncio
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any
from urllib.parse import urlsplit

import aiohttp
from pydantic import Field
from pydantic_core import from_json, to_json

from trainbench.config.inference import Sampling
from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.core.redaction import MASK
from trainbench.inference.conversation import call_text
from trainbench.inference.samples import Sample, Tokenized, Usage, as_chat, as_text

PATHS = {"chat": "chat/completions", "completions": "completions"}
# With any other finish_reason, such as abort, error or content_filter, the server gave up.
NORMAL_ENDINGS = {
    *("stop", "length", "tool_calls", "function_call"),
    *("eos", "eos_token", "stop_sequence", "end_turn", "max_tokens", "model_length"),
}
MAX_EVENT_BYTES = 2**24
MODELS_TIMEOUT_S = 30
BAD_REQUEST_STATUSES = {400, 401, 403, 404, 405, 413, 422}


class Reasoning(str):
    """Text that the server has marked as reasoning."""


class Completion(bytes):
    """A request for the completions API, whichever `api` is set. Only that one takes token ids."""


class CallPart(str):
    """A part of a tool call. Its text is what the model generated, which is counted for TPOT."""

    slot: int | None  # tells apart the calls of one answer
    name: str
    arguments: str


class TurnRequest(bytes):
    """A request with its session's id, by which a router keeps the session on one replica."""

    headers: dict[str, str]


class Endpoint:
    def __init__(
        self,
        url: Annotated[
            str | None, Field(description="The API's address, as in http://HOST:8000/v1.")
        ],
        model: Annotated[
            str | None, Field(description="The model, by default the first that is listed.")
        ] = None,
        api: Annotated[str, Field(description="`chat` or `completions`.")] = "chat",
        api_key_env: Annotated[
            str | None, Field(description="The variable that has the API key.")
        ] = None,
        extra: Annotated[
            dict[str, Any] | None, Field(description="More request fields; `null` leaves one out.")
        ] = None,
        sampling: Sampling | None = None,
    ) -> None:
        parts = urlsplit(url or "")
        if not url or parts.scheme not in ("http", "https") or not parts.hostname:
            raise BadInput(
                "Set system.url to the server's address with http:// or https://, as in "
                "http://127.0.0.1:8000/v1, or system.serve to a command that starts one."
            )
        if api not in PATHS:
            raise BadInput(f"system.api is {api}, but it should be chat or completions.")
        self._key = os.environ.get(api_key_env or "", "").strip()
        if api_key_env and not self._key:
            raise BadInput("The variable that system.api_key_env names is not set.")
        base = url.rstrip("/").removesuffix(f"/{PATHS['chat']}").removesuffix("/completions")
        self._base = base if parts.path.strip("/") else f"{base}/v1"
        self._api, self._url = api, f"{self._base}/{PATHS[api]}"
        self._headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if self._key:
            self._headers["Authorization"] = f"Bearer {self._key}"
        self._session: aiohttp.ClientSession | None = None
        self._sends_finish_reason = False
        self._stated_model: object = None
        extra = dict(extra or {})
        if (extra.get("n") or 1) != 1:
            raise BadInput(
                "system.extra.n asks for several answers to a request, whose tokens would be "
                "timed as one answer's. Remove it."
            )
        if isinstance(extra.get("stream_options"), dict):
            extra["stream_options"] = {"include_usage": True} | extra["stream_options"]
        self._fields = {
            "model": model or asyncio.run(self._listed_models())[0],
            "stream": True,
            "stream_options": {"include_usage": True},
            **_fields_of(sampling or Sampling()),
        } | extra

    def prepare(self, sample: Sample) -> bytes:
        prompt: dict[str, Any]
        if is_tokenized := isinstance(sample.input, Tokenized):
            stop = sample.input.stop
            prompt = {"prompt": sample.input.ids.tolist(), "stop": stop and [stop]}
        elif self._api == "chat":
            prompt = {"messages": as_chat(sample.input), **(sample.request or {})}
        elif sample.session:
            raise BadInput("Sessions need system.api=chat")
        else:
            prompt = {"prompt": as_text(sample.input)}
        body = prompt | {"max_tokens": sample.output_tokens} | self._fields
        request = to_json({key: value for key, value in body.items() if value is not None})
        if sample.session:
            turn = TurnRequest(request)
            turn.headers = {"X-Session-ID": sample.session}
            return turn
        return Completion(request) if is_tokenized else request

    async def stream(self, body: bytes) -> AsyncIterator[str | Usage]:
        rest, is_finished, is_done, shows_reasoning = b"", False, False, False
        try:
            async with await self._post(body) as response:
                await self._check(response, "text/event-stream")
                while data := await response.content.readany():
                    *lines, rest = (rest + data).split(b"\n")
                    if len(rest) > MAX_EVENT_BYTES:
                        raise InfrastructureError("The server sent an event without an end")
                    for line in lines:
                        if not line.startswith(b"data:"):
                            continue
                        if line[5:].strip() == b"[DONE]":
                            is_done = True
                            continue
                        event = from_json(line[5:])
                        self._stated_model = event.get("model") or self._stated_model
                        is_finished |= self._finishes(event)
                        for choice in event.get("choices") or ():
                            for text in _texts_of(choice):
                                shows_reasoning |= isinstance(text, Reasoning)
                                yield text
                        if (usage := event.get("usage")) and usage.get("completion_tokens"):
                            yield _usage_of(usage, shows_reasoning)
        except aiohttp.ClientError as error:
            raise self._unreachable(error) from error
        # A proxy may send [DONE] after the server behind it has died.
        if not is_finished and (self._sends_finish_reason or not is_done):
            raise InfrastructureError("The stream broke off before the answer's end")

    def decode(self, chunks: list[str]) -> str:
        """Put reasoning and tool calls in tags, as a server without their parsers would."""
        words = (chunk for chunk in chunks if chunk and not isinstance(chunk, CallPart))
        text = "".join(
            f"<think>{''.join(texts)}</think>" if kind is Reasoning else "".join(texts)
            for kind, texts in groupby(words, type)
        )
        return text + _calls_text(chunk for chunk in chunks if isinstance(chunk, CallPart))

    def served_models(self) -> list[str]:
        """The names of the model that answered. A server may ignore the requested name."""
        asked = str(self._fields["model"])
        if self._stated_model not in (None, asked):
            return [str(self._stated_model)]
        with suppress(BadInput, InfrastructureError):  # some servers have no list
            # A server may also just echo the name. If it has only one model, that one answered.
            if len(listed := asyncio.run(self._listed_models())) == 1:
                return [asked, *listed]
        return [asked]

    def _finishes(self, event: dict[str, Any]) -> bool:
        """Whether the event ends the answer. Raises if it says that the request failed."""
        if event.get("error") or event.get("object") == "error":
            problem = event.get("error") or event.get("message")
            raise InfrastructureError(self._masked(f"The stream reports an error: {problem}"))
        for choice in event.get("choices") or ():
            if reason := choice.get("finish_reason"):
                self._sends_finish_reason = True
                if str(reason).lower() not in NORMAL_ENDINGS:
                    raise InfrastructureError(
                        self._masked(f"The server ended the answer with finish_reason {reason}")
                    )
                return True
        return False

    async def _post(self, body: bytes) -> aiohttp.ClientResponse:
        """Send a request. Retry if the server closed an idle connection just as we reused it."""
        self._session = self._session or self._connect()
        url = f"{self._base}/{PATHS['completions']}" if isinstance(body, Completion) else self._url
        while True:  # each try uses up one of the idle connections
            connection = {"reused": False}
            try:
                return await self._session.post(
                    url,
                    data=body,
                    headers=getattr(body, "headers", None),
                    allow_redirects=False,
                    trace_request_ctx=connection,
                )
            except aiohttp.ClientConnectionError:
                if not connection["reused"]:
                    raise

    def _connect(self) -> aiohttp.ClientSession:
        tracing = aiohttp.TraceConfig()
        tracing.on_connection_reuseconn.append(_note_reuse)
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(),  # no timeout, since the harness enforces its own
            trace_configs=[tracing],
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def _listed_models(self) -> list[str]:
        try:
            async with (
                asyncio.timeout(MODELS_TIMEOUT_S),
                self._connect() as session,
                session.get(f"{self._base}/models", allow_redirects=False) as response,
            ):
                await self._check(response, "application/json")
                first, *others = (await response.json())["data"]
                return [str(model["id"]) for model in (first, *others)]
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._unreachable(error) from error
        except (LookupError, TypeError, ValueError) as error:
            raise BadInput(f"{self._base}/models lists no model. Set system.model.") from error

    async def _check(self, response: aiohttp.ClientResponse, content_type: str) -> None:
        if response.status == 200 and response.content_type == content_type:
            return
        body = " ".join((await response.text(errors="replace")).split())
        what = f"HTTP {response.status}"
        if response.status == 200:
            what = f"{response.content_type} instead of {content_type}"
        is_bad_input = response.status in BAD_REQUEST_STATUSES or response.status < 400
        kind = BadInput if is_bad_input else InfrastructureError
        raise kind(f"{response.url.path} answered {what}: {self._masked(body)[:200]}")

    def _unreachable(self, error: Exception) -> InfrastructureError:
        reason = self._masked(str(error)) or "no answer"
        return InfrastructureError(f"The connection to {self._base} failed: {reason}")

    def _masked(self, text: str) -> str:
        return text.replace(self._key, MASK) if self._key else text


def _fields_of(sampling: Sampling) -> dict[str, Any]:
    """Settings at their defaults are not sent, since a server may refuse fields beyond OpenAI's."""
    if sampling.beams > 1:
        raise BadInput(
            "A streaming API has no beam search. Run the model in process, or set "
            "sampling.beams=1, which is less work than the reference does."
        )
    return {"temperature": 0} | sampling.model_dump(exclude_defaults=True)


async def _note_reuse(_: object, context: Any, __: object) -> None:
    context.trace_request_ctx["reused"] = True


def _texts_of(choice: dict[str, Any]) -> Iterator[str]:
    """Yield the texts in an event's choice. A special token, which has no text, gives ''."""
    delta = choice.get("delta") or {}
    if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
        yield Reasoning(reasoning)
    content = delta.get("content") if delta else choice.get("text")
    calls = delta.get("tool_calls") or [{"function": delta.get("function_call")}]
    calls = [call for call in calls if call.get("function")]
    if isinstance(content, list):  # typed parts, as Mistral sends them
        for part in content:
            for thought in part.get("thinking") or ():
                yield Reasoning(thought.get("text", ""))
            if text := part.get("text"):
                yield text
    elif content or (content == "" and not (reasoning or calls or choice.get("finish_reason"))):
        yield str(content)
    yield from map(_part_of, calls)


def _part_of(call: dict[str, Any]) -> CallPart:
    """Leave out the call's id, which is random and would make equal answers differ."""
    name, arguments = call["function"].get("name") or "", call["function"].get("arguments") or ""
    arguments = arguments if isinstance(arguments, str) else to_json(arguments).decode()
    part = CallPart((f" {name} " if name else "") + arguments)
    part.slot, part.name, part.arguments = call.get("index"), name, arguments
    return part


def _calls_text(parts: Iterable[CallPart]) -> str:
    """Join the parts of each call. If a server does not number them, a name starts the next."""
    names: dict[int, str] = {}
    arguments: dict[int, str] = defaultdict(str)
    slot = -1
    for part in parts:
        slot = slot + bool(part.name) if part.slot is None else part.slot
        names[slot] = part.name or names.get(slot, "")
        arguments[slot] += part.arguments
    return "".join(call_text(name, arguments[slot]) for slot, name in names.items())


def _usage_of(usage: dict[str, Any], shows_reasoning: bool) -> Usage:
    # OpenAI and vLLM put this count in the details, and SGLang beside them.
    details = usage.get("completion_tokens_details") or usage
    return Usage(
        usage.get("prompt_tokens"),
        int(usage["completion_tokens"]),
        hidden_tokens=0 if shows_reasoning else int(details.get("reasoning_tokens") or 0),
        cached_tokens=int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
    )
