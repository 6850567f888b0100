"""Formats numbers, times and untrusted text for people to read."""

from collections.abc import Callable

from trainbench.core.statistics import Estimate

MAX_VALUE_CHARACTERS = 70
NUMBER_CHARACTERS = "0123456789.,-"
# For each unit: the shortest time that is shown in it, its length in seconds, and its symbol.
TIME_UNITS = [(5400, 3600, "h"), (120, 60, "min"), (1, 1, "s"), (1e-3, 1e-3, "ms"), (0, 1e-6, "us")]


def printable(text: str) -> str:
    """Replace control characters, which could steer a terminal or break an XML file."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else "?" for char in text)


def figure(number: float | None) -> str:
    """Format a number with four significant digits, or as a whole number from 1,000 up."""
    if number is None:
        return "-"
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.4g}"


def plural(count: int, noun: str) -> str:
    """Return text such as "1 rank" or "1,024 ranks"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def duration(seconds: float) -> str:
    """Format a rough length of time, such as an estimate of the time left."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def seconds_text(seconds: float) -> str:
    """Format a measured time with four significant digits, in the unit that suits it."""
    if abs(seconds) <= 1e-10:
        return "0 s"
    _, length, symbol = next(unit for unit in TIME_UNITS if abs(seconds) >= unit[0])
    return f"{figure(seconds / length)} {symbol}"


def with_interval(estimate: Estimate, text: Callable[[float], str]) -> str:
    """Return text such as "2.1 s (1.9 to 2.4)". A unit that all three share is shown once."""
    value = text(estimate.value)
    if estimate.low is None or estimate.high is None:
        return value
    unit = value.lstrip(NUMBER_CHARACTERS)
    low, high = text(estimate.low), text(estimate.high)
    if all(end.lstrip(NUMBER_CHARACTERS) == unit for end in (low, high)):
        low, high = low.removesuffix(unit), high.removesuffix(unit)
    return f"{value} ({low} to {high})"


def measured_text(value: float | None, unit: str) -> str:
    if value is None:
        return "no score"
    return seconds_text(value) if unit == "s" else f"{figure(value)} {unit}".rstrip()


def shortened(text: str | None) -> str:
    if text and len(text) > MAX_VALUE_CHARACTERS:
        return f"{text[: MAX_VALUE_CHARACTERS - 3]}..."
    return text or "-"
