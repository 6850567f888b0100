"""Asking an OpenAI-style server for whole answers, from any number of threads."""

import asyncio
import json
import re
import threading
from typing import Any, NamedTuple

from trainbench.core.errors import InfrastructureError
from trainbench.inference.loadgen.accuracy import final_answers
from trainbench.inference.samples import Sample, Usage
from trainbench.inference.systems.endpoint import Endpoint

TIMEOUT_S = 1800


class Reply(NamedTuple):
    text: str  # without the reasoning
    tokens: int  # with the reasoning

    def field(self, name: str) -> Any:
        """A field of the JSON object in the text, or None if the model did not write one."""
        found = re.search(r"\{.*\}", self.text, re.DOTALL)
        try:
            return json.loads(found[0]).get(name) if found else None
        except ValueError:
            return None


class Chat:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._loop = endpoint, asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def ask(self, prompt: str, max_tokens: int) -> Reply:
        body = self._endpoint.prepare(Sample(prompt, output_tokens=max_tokens))
        try:
            return asyncio.run_coroutine_threadsafe(self._complete(body), self._loop).result()
        except TimeoutError as error:
            raise InfrastructureError(f"The server gave no answer in {TIMEOUT_S} s") from error

    async def _complete(self, body: bytes) -> Reply:
        async with asyncio.timeout(TIMEOUT_S):
            pieces = [piece async for piece in self._endpoint.stream(body)]
        chunks = [piece for piece in pieces if isinstance(piece, str) and piece]
        counts = [piece.output_tokens for piece in pieces if isinstance(piece, Usage)]
        (text,) = final_answers([self._endpoint.decode(chunks)])
        return Reply(text.strip(), counts[-1] if counts else len(chunks))
