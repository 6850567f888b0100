"""Whether a headline may be green: only if no warning undercuts it."""

from collections.abc import Iterable

from rich.text import Text

from trainbench.core.findings import Finding
from trainbench.report.terminal import STYLES

# Every other warning undercuts a headline, including any that is added later.
HARMLESS = {
    "after_run",  # something failed after the clock had stopped
    "layout",  # the names of a submission's folders and files
    "system",  # the spelling in a submission's system description
}


def undercutting(findings: Iterable[Finding]) -> list[Finding]:
    return [one for one in findings if one.level == "warning" and one.code not in HARMLESS]


def qualified(verdict: str, tone: str, findings: Iterable[Finding]) -> tuple[str, str]:
    """The words and the tone of a headline. A tone is a key of `STYLES`."""
    if tone == "valid" and undercutting(findings):
        return f"{verdict} with warnings", "warning"
    return verdict, tone


def verdict_text(verdict: str, findings: Iterable[Finding]) -> Text:
    words, tone = qualified(verdict, verdict, findings)
    return Text(words, f"bold {STYLES[tone]}")
