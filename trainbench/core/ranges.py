"""Short text for sets of numbers and of host names, in the notation of Linux and Slurm."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

LAST_NUMBER = re.compile(r"(.*?)([0-9]+)([^0-9]*)")


def ranges(numbers: Iterable[int], width: int = 0) -> str:
    """Return text such as "0-3,8", with each number padded with zeros to `width`."""
    parts = []
    for _, pairs in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        first, *rest = (f"{number:0{width}}" for _, number in pairs)
        parts.append(f"{first}-{rest[-1]}" if rest else first)
    return ",".join(parts)


def parse_ranges(text: str) -> set[int]:
    """The numbers in text such as "0-3,8"."""
    bounds = (part.split("-") for part in text.strip().split(",") if part)
    return {number for ends in bounds for number in range(int(ends[0]), int(ends[-1]) + 1)}


def hostlist(hosts: Iterable[str]) -> str:
    """Return text such as "gpu[001-016],login", which Slurm's --nodelist and --exclude accept."""
    names: list[str] = []
    numbered: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for host in dict.fromkeys(hosts):
        if parts := LAST_NUMBER.fullmatch(host):
            numbered[parts[1], parts[3]].append(parts[2])
        else:
            names.append(host)
    for (prefix, suffix), numbers in numbered.items():
        padded = {len(digits) for digits in numbers if digits != str(int(digits))}
        by_width = defaultdict(list)
        for digits in numbers:
            by_width[len(digits) if len(digits) in padded else 0].append(int(digits))
        for width, values in by_width.items():
            text = ranges(values, width)
            names.append(f"{prefix}[{text}]{suffix}" if len(values) > 1 else prefix + text + suffix)
    return ",".join(sorted(names))
