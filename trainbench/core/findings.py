"""Findings: what a check has to say about a result."""

from collections.abc import Iterable
from typing import Literal

from trainbench.core.models import Frozen

Verdict = Literal["valid", "invalid", "provisional"]
DISTURBED = ("interference", "straggler", "drift")


class Finding(Frozen):
    """An error makes its result invalid. A warning qualifies it, and a note only informs."""

    level: Literal["error", "warning", "note"]
    code: str
    message: str
    file: str | None = None
    line: int | None = None


def note(code: str, message: str, file: str | None = None, line: int | None = None) -> Finding:
    return Finding(level="note", code=code, message=message, file=file, line=line)


def warning(code: str, message: str, file: str | None = None, line: int | None = None) -> Finding:
    return Finding(level="warning", code=code, message=message, file=file, line=line)


def error(code: str, message: str, file: str | None = None, line: int | None = None) -> Finding:
    return Finding(level="error", code=code, message=message, file=file, line=line)


def has_error(findings: Iterable[Finding]) -> bool:
    return any(finding.level == "error" for finding in findings)


def gravest(findings: Iterable[Finding]) -> str:
    """The message of the first error, or else of the first finding."""
    ordered = sorted(findings, key=lambda finding: finding.level != "error")
    return ordered[0].message if ordered else ""


def disturbances(findings: Iterable[Finding]) -> list[Finding]:
    """The warnings which say that something slowed the measurement down."""
    return [found for found in findings if found.level == "warning" and found.code in DISTURBED]
