"""Whether a test run meets the SLO, MLPerf's early stopping, and the search for the maximum QPS."""

import math
from bisect import bisect_left
from collections.abc import Callable
from typing import Literal

from scipy.special import betainc

from trainbench.config.inference import Inference, Limit, label
from trainbench.inference.loadgen.protocol import Measurement

MAX_LATENCY_GROWTH = 0.02  # seconds per second; faster growth means that a backlog is building
EARLY_STOPPING_RISK = 0.01
MAX_QUERIES = 2**40
RESOLUTION = 1.04  # the search ends when a passing and a failing QPS are within this ratio
SEARCH_STEP = 1.5
SEARCH_RANGE = 100  # the search stays within this factor of its starting QPS

ProbeResult = Literal["pass", "fail", "hopeless"]  # "hopeless" means that a lower QPS fails too


def describe_failures(measured: Measurement) -> str:
    reasons = "; ".join(f"{n:,} x {why}" for why, n in list(measured.failures.items())[:3])
    failed = sum(measured.failures.values())
    return f"{failed:,} of {measured.requests:,} requests failed ({reasons})"


def slo_violation(measured: Measurement, limit: Limit, safe_qps: float = math.inf) -> str | None:
    """Say how the run violates the SLO, going by its percentiles and ignoring early stopping.

    Above `safe_qps`, a growing backlog is a violation too: the run may end before the backlog
    reaches the bound, and TPOT never shows it.
    """
    if measured.given_up:
        return f"the test was aborted because {describe_failures(measured)}"
    # This is the rank, counted from the slowest request, at which LoadGen reads the percentile.
    too_many = measured.requests - int(measured.requests * limit.fraction)
    for name, seconds in limit.seconds.items():
        if measured.over[name] >= too_many:
            failed = f", and among them {describe_failures(measured)}" if measured.failed else ""
            return (
                f"{measured.over[name] / measured.requests:.1%} of the requests missed the "
                f"{label(name)} bound of {seconds * 1000:,g} ms{failed}"
            )
    if (measured.offered_qps or 0) > safe_qps and measured.growth > MAX_LATENCY_GROWTH:
        return f"a backlog was building: latency rose by {measured.growth * 1000:,.0f} ms a second"
    return None


def violation_without_load(unloaded: Measurement, limit: Limit) -> str | None:
    """Say which bound most requests miss even though they were sent one at a time."""
    for name, seconds in limit.seconds.items():
        if name in unloaded.times and (median := unloaded.times[name].median) > seconds:
            return f"the median {label(name)} of a request on its own is {median * 1000:,.1f} ms"
    return None


def queries_needed(late: int, fraction: float) -> int:
    """MLPerf's early stopping: the fewest queries that prove a percentile with 99% confidence.

    `late` is the number of queries that missed the bound, and `fraction` is 0.99 for p99.
    """

    def is_enough(count: int) -> bool:
        if count <= late:
            return False
        return bool(betainc(count - late, late + 1, fraction) <= EARLY_STOPPING_RISK)

    return bisect_left(range(MAX_QUERIES), True, key=is_enough)


def too_few_queries(measured: Measurement, limit: Limit) -> int | None:
    """If the run is too short for early stopping, return the number of queries that it needs."""
    needed = queries_needed(max(measured.over.values()), limit.fraction)
    return needed if measured.requests < needed else None


def queries_to_decide(late: int, count: int, fraction: float, max_count: int) -> int:
    """The run length, up to `max_count`, that passes if the share `late / count` stays the same."""
    wanted = count
    while wanted < max_count:
        needed = queries_needed(math.ceil(late / count * wanted), fraction)
        if needed <= wanted:
            return wanted
        wanted = needed
    return max_count


def searches_for_qps(config: Inference) -> bool:
    """Whether the benchmark searches for the maximum QPS, instead of testing a given load."""
    return config.has_arrivals and not (config.qps or config.traffic.trace)


def find_max_qps(
    probe: Callable[[float], ProbeResult],
    start: float,
    ceiling: float = math.inf,
    resolution: float = RESOLUTION,
) -> float | None:
    """Step up or down until one QPS passes and another fails, then bisect between the two."""
    low, high, qps = 0.0, ceiling, start
    while start / SEARCH_RANGE < qps < start * SEARCH_RANGE:
        result = probe(qps)
        low, high = (qps, high) if result == "pass" else (low, qps)
        if high <= low * resolution or (result == "hopeless" and not low):
            break
        if low and high < math.inf:
            qps = math.sqrt(low * high)
        else:
            qps = qps * SEARCH_STEP if low else qps / SEARCH_STEP
    return low or None
