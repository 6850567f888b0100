"""Parsing and printing sizes and bandwidths with their units."""

import math
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

PREFIXES = ["", "k", "m", "g", "t"]
MAX_SIZE = 2**40
AMOUNT = r"\s*(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*"
SIZE = re.compile(AMOUNT + r"(?:([kmgt])(i?b?)|b?)\s*", re.IGNORECASE)
RATE = re.compile(AMOUNT + r"([kmgt]?)(i?)(bits?|bytes?|b)(/s|ps|)\s*", re.IGNORECASE)


def parse_size(value: Any) -> Any:
    """4M, 4m and 4MiB are powers of two, as in nccl-tests. Only 4MB is four million."""
    if not isinstance(value, str):
        return value
    if not (found := SIZE.fullmatch(value)):
        raise ValueError(f"{value!r} is not a size, such as 512, 64K, 4MiB or 1g")
    amount, prefix, suffix = found.groups(default="")
    base = 1000 if suffix.lower() == "b" else 1024
    return round(min(float(amount) * base ** PREFIXES.index(prefix.lower()), 2**62))


def parse_rate(value: Any) -> Any:
    """Bytes per second. Typed text needs a unit; a float is a value that was parsed before."""
    if isinstance(value, float):
        return value
    found = RATE.fullmatch(str(value))
    # All-lowercase text such as 100gb/s is refused, because it could mean bits or bytes.
    if not found or (found[4] == "b" and found[5] != "ps" and found[2] in ("m", "g", "t")):
        raise ValueError(f"{value!r} needs a clear unit, as in 100Gbit or 12.5GB/s")
    amount, prefix, binary, unit, _ = found.groups()
    in_bits = unit == "b" or unit.lower().startswith("bit")
    scale = (1024 if binary else 1000) ** PREFIXES.index(prefix.lower())
    return float(amount) * scale / (8 if in_bits else 1)


Size = Annotated[int, BeforeValidator(parse_size), Field(ge=4, le=MAX_SIZE)]
Rate = Annotated[float, BeforeValidator(parse_rate), Field(gt=0, allow_inf_nan=False)]


def size_text(size: float) -> str:
    power = min(int(math.log2(max(size, 1))) // 10, 4)
    return f"{size / 1024**power:.4g} {['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}"


def rate_text(bytes_per_s: float, *, bits: bool = False) -> str:
    rate = float(f"{bytes_per_s * (8 if bits else 1):.4g}")
    power = min(int(math.log10(max(rate, 1))) // 3, 4)
    return f"{rate / 1000**power:.4g} {['', 'k', 'M', 'G', 'T'][power]}{'bit' if bits else 'B'}/s"


def both_units(bytes_per_s: float) -> str:
    """Bytes per second, as nccl-tests reports, and bits per second, as networks are rated."""
    return f"{rate_text(bytes_per_s)} ({rate_text(bytes_per_s, bits=True)})"
