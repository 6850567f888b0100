"""One streamed reply, and how many of its tokens the client saw being generated.

TPOT is the time after the first chunk, divided by the tokens generated in that time. A server's
count may hold more: reasoning that it hides, and tokens that it held back for the first chunk.
"""

import re
from typing import Any

from trainbench.inference.samples import Usage

FASTEST_STEP_S = 0.0002  # chunks that follow each other more closely came out of a buffer
SHORTEST_BUFFERED = 4  # fewer tokens also arrive together when the client is briefly busy
# Tokens without text, such as the end of the sequence and the tags around reasoning.
CONTROL_TOKENS, CONTROL_SHARE = 2, 0.05
ONE_WORD = re.compile(r"\s?[A-Za-z]+")
# Tokenizers rarely cut UTF-8 text into smaller pieces than these.
SMALLEST_TOKENS = re.compile(rb"[A-Za-z]{1,4}|[\x80-\xff]{1,2}|[^ ]| (?![A-Za-z])")


class Reply:
    def __init__(self) -> None:
        self.chunks: list[Any] = []
        self.usage: Usage | None = None
        self._arrivals: list[float] = []
        self._counts: dict[int, int] = {}  # chunks so far: the server's count of tokens by then

    def add(self, piece: Any, now: float) -> bool:
        """Whether this piece is the first token."""
        if isinstance(piece, Usage):
            self.usage, self._counts[len(self.chunks)] = piece, piece.output_tokens
            return False
        if not self.chunks and _is_empty(piece):  # sent before any work is done
            return False
        self.chunks.append(piece)
        self._arrivals.append(now)
        return len(self.chunks) == 1

    @property
    def tokens(self) -> int:
        """All that were generated."""
        if self.usage:
            return self.usage.output_tokens
        return sum(not _is_empty(chunk) for chunk in self.chunks)

    @property
    def streamed_tokens(self) -> int:
        """The first token and those generated after it arrived. In doubt, the lower number."""
        tokens, chunks = self.tokens, self.chunks
        if tokens < SHORTEST_BUFFERED or not chunks:
            return tokens
        together = self._first_burst()
        if together == len(chunks):
            return 1
        if not self.usage:
            return 1 + sum(not _is_empty(chunk) for chunk in chunks[together:])
        if together in self._counts:
            return max(1 + tokens - self._counts[together], 1)
        visible = max(tokens - self.usage.hidden_tokens, min(len(chunks), tokens))
        fewest = list(map(_fewest_tokens, chunks))
        if not _could_hold(chunks, visible):
            visible = sum(fewest)
        early = sum(fewest[:together])
        if early > 1:
            early = round(visible * early / sum(fewest))
        return min(1 + visible - early, tokens)

    def _first_burst(self) -> int:
        """How many chunks arrived together with the first, itself included."""
        first = self._arrivals[0]
        return 1 + max(
            index
            for index, arrival in enumerate(self._arrivals)
            if arrival - first <= index * FASTEST_STEP_S
        )


def _is_empty(chunk: Any) -> bool:
    return isinstance(chunk, str) and not chunk


def _fewest_tokens(chunk: Any) -> int:
    return max(len(chunk.split()), 1) if isinstance(chunk, str) else 1


def _most_tokens(chunk: Any) -> int:
    if not isinstance(chunk, str) or ONE_WORD.fullmatch(chunk):
        return 1
    return max(len(SMALLEST_TOKENS.findall(chunk.encode(errors="replace"))), 1)


def _could_hold(chunks: list[Any], tokens: int) -> bool:
    with_text = (1 - CONTROL_SHARE) * tokens - CONTROL_TOKENS
    return with_text <= len(chunks) or with_text <= sum(map(_most_tokens, chunks))
