"""Failures that end a command with one message and a documented exit code."""

import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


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


class Stopped(TrainbenchError):
    """The job was cancelled, or its driver got a signal, whose number is `by`."""

    exit_code = 3

    def __init__(self, message: str, by: int | None = None) -> None:
        super().__init__(message)
        self.by = by


def is_our_bug(error: Exception) -> bool:
    """Whether trainbench's own code raised this unexpectedly, which is a bug and not an outage."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = Path(frame.f_code.co_filename).is_relative_to(Path(__file__).parents[1])
    return is_ours and not isinstance(error, TrainbenchError | OSError | ImportError)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no choice is close."""
    close = get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""
