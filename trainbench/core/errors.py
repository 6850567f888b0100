"""Failures that end a command with one message and the contract's exit code."""

from collections.abc import Iterable
from difflib import get_close_matches


class TrainbenchError(Exception):
    exit_code: int


class BadInput(TrainbenchError):
    """Something the user gave is wrong. The message names the cause and the fix."""

    exit_code = 2


class NewerFormat(BadInput):
    """A stored file comes from a later release. It is not damaged, so nothing may replace it."""


class InfrastructureError(TrainbenchError):
    """A machine, the network or a service failed."""

    exit_code = 3


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no choice is close."""
    close = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""
