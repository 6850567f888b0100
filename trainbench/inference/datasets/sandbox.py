"""Grading generated code with the user's command. trainbench itself never runs such code."""

import json
import shlex
import subprocess
from collections.abc import Sequence
from typing import Any

from trainbench.core.errors import BadInput
from trainbench.inference.samples import Sample

VERDICTS = {"true": True, "false": False}


class Sandbox:
    """The command reads a JSON object on each line, and prints `true` or `false` for each."""

    def __init__(self, command: str | list[str]) -> None:
        self._words = shlex.split(command) if isinstance(command, str) else list(map(str, command))

    def grade(self, samples: Sequence[Sample], outputs: Sequence[Any]) -> list[bool]:
        if not samples:
            return []
        rows = (one.answer | {"output": text} for one, text in zip(samples, outputs, strict=True))
        lines = "".join(f"{json.dumps(row)}\n" for row in rows)
        try:
            done = subprocess.run(
                self._words, input=lines, capture_output=True, text=True, errors="replace"
            )
        except OSError as error:
            raise BadInput(f"Cannot start dataset.sandbox: {error}.") from error
        words = done.stdout.lower().split()
        if done.returncode or len(words) != len(samples) or not set(words) <= VERDICTS.keys():
            raise BadInput(
                f"dataset.sandbox should print true or false for each of {len(samples):,} answers. "
                f"It printed {done.stdout[:100]!r}, and ended with exit code {done.returncode}. "
                f"{done.stderr[-500:]}".strip()
            )
        return [VERDICTS[word] for word in words]

    def check(self, samples: Sequence[Sample]) -> None:
        """Try the command on the first sample, so that a fault shows before the accuracy run."""
        if any(self.grade(samples[:1], [""] * len(samples[:1]))):
            raise BadInput("dataset.sandbox grades an empty answer as true.")
