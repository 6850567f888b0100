"""Whether one timed test holds."""

import math
from bisect import bisect_left
from collections.abc import Callable
from typing import Literal

from scipy.special import betainc

from trainbench.config.inference import Limit, label
from trainbench.inference.loadgen.logs import Summary
from trainbench.inference.loadgen.protocol import Measurement

BACKLOG_GROWTH = 0.02
CLIENT_SHARE = 0.1  # of a bound
CLIENT_CPU = 0.9
SAME = 0.95  # a figure that falls by less has not improved


def failures_in(measured: Measurement) -> str:
    reasons = "; ".join(f"{n:,} x {why}" for why, n in list(measured.failures.items())[:3])
    return (
        f"{sum(measured.failures.values()):,} of {measured.requests:,} requests failed ({reasons})"
    )


def breach(measured: Measurement, limit: Limit, safe_qps: float = math.inf) -> str | None:
    """How the limit is exceeded, taking the measured percentiles at their word.

    Above `safe_qps` a backlog counts too: a run may end before that reaches the bound, and
    TPOT does not show it at all.
    """
    if measured.given_up:
        return f"it was given up, because {failures_in(measured)}"
    for name, seconds in limit.seconds.items():
        # The rank at which LoadGen reads a percentile.
        if measured.over[name] >= measured.requests - int(measured.requests * limit.fraction):
            failed = f", and among them {failures_in(measured)}" if measured.failed else ""
            return (
                f"{measured.over[name] / measured.requests:.1%} of the requests missed the "
                f"{label(name)} bound of {seconds * 1000:,g} ms{failed}"
            )
    if (measured.offered_qps or 0) > safe_qps and measured.growth > BACKLOG_GROWTH:
        return f"a backlog was building, by {measured.growth * 1000:,.0f} ms of latency a second"
    return None


def is_decided(measured: Measurement, limit: Limit) -> bool:
    return measured.requests >= queries_needed(max(measured.over.values()), limit.fraction)


def objection(summary: Summary | None) -> str | None:
    """LoadGen's. It may log an error and still say VALID."""
    if summary is None:
        return "LoadGen left no summary"
    if summary.errors:
        return f"LoadGen logged an error: {summary.errors[0]}"
    return None if summary.valid else f"LoadGen says INVALID ({', '.join(summary.unmet)})"


def is_no_better(lower: Measurement, higher: Measurement) -> bool:
    """Whether a lower rate brought no relief, so that the load is not what breaks the limit."""
    if lower.failed or higher.failed:
        return lower.failed / lower.requests >= SAME * higher.failed / higher.requests > 0
    now, before = lower.times["latency"], higher.times["latency"]
    return now.mean >= SAME * before.mean and now.tail >= SAME * before.tail


def client_bottleneck(measured: Measurement, limit: Limit) -> str | None:
    """How the client, and not the system, held the requests up."""
    if (measured.client_cpu or 0) > CLIENT_CPU:
        return f"its event loop used {measured.client_cpu:.0%} of a core"
    waits = [seconds for name, seconds in limit.seconds.items() if name != "tpot"]
    if waits and measured.client_lag_s > CLIENT_SHARE * min(waits):
        return (
            f"it sent requests {measured.client_lag_s * 1000:,.1f} ms late at p{limit.percentile:g}"
        )
    return None


def is_too_slow(unloaded: Measurement, limit: Limit) -> str | None:
    """Whether most requests miss a bound even when each has the system to itself."""
    for name, seconds in limit.seconds.items():
        if name in unloaded.times and (typical := unloaded.times[name].median) > seconds:
            return f"the median {label(name)} of a request on its own is {typical * 1000:,.1f} ms"
    return None


RISK = 0.01
MOST_QUERIES = 2**40


def queries_needed(over: int, fraction: float) -> int:
    """The least n for which `over` late queries or fewer would be rare at the very limit."""

    def is_enough(count: int) -> bool:
        return count > over and bool(betainc(count - over, over + 1, fraction) <= RISK)

    return bisect_left(range(MOST_QUERIES), True, key=is_enough)


def queries_to_decide(over: int, count: int, fraction: float, most: int) -> int:
    """The length at which a run passes if its share of late queries stays, or `most`."""
    wanted = count
    while wanted < most:
        needed = queries_needed(math.ceil(over / count * wanted), fraction)
        if needed <= wanted:
            return wanted
        wanted = needed
    return most


ProbeResult = Literal["pass", "fail", "hopeless"]  # hopeless: a lower rate would fail as well

RESOLUTION = 1.04
STEP = 1.5
WIDEST_RANGE = 100


def find_max_qps(
    probe: Callable[[float], ProbeResult],
    start: float,
    ceiling: float = math.inf,
    resolution: float = RESOLUTION,
) -> float | None:
    """Brackets the rate by steps, then halves the bracket."""
    low, high, rate = 0.0, ceiling, start
    while start / WIDEST_RANGE < rate < start * WIDEST_RANGE:
        answer = probe(rate)
        low, high = (rate, high) if answer == "pass" else (low, rate)
        if high <= low * resolution or (answer == "hopeless" and not low):
            break
        if low and high < math.inf:
            rate = math.sqrt(low * high)
        else:
            rate = rate * STEP if low else rate / STEP
    return low or None
