"""What-if predictions from a simulated queue with Poisson arrivals and measured service times."""

import heapq
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Literal

import numpy as np

from trainbench.config.compose import compose_settings
from trainbench.config.inference import Bound, Limit, WhatIf
from trainbench.core.errors import BadInput
from trainbench.core.models import Frozen
from trainbench.inference.analysis.cost import cost_of
from trainbench.inference.loadgen.protocol import ServiceTime
from trainbench.inference.loadgen.request_log import Times, percentile
from trainbench.inference.loadgen.slo import ProbeResult, find_max_qps, searches_for_qps
from trainbench.inference.result import (
    SERVICES,
    Cost,
    InferenceResult,
    load_result,
    require_checks_passed,
)
from trainbench.inference.tables import read_table

MIN_REQUESTS, MAX_REQUESTS = 40_000, 1_000_000
REQUESTS_PER_SLOT = 200  # a large fleet needs more requests to reach a steady state
WARM_UP_SHARE = 0.1  # these first requests only fill the queue, and are not measured
COLUMNS = {
    "seconds": ("service_s", "service_time_s"),
    "milliseconds": ("ms", "service_ms", "service_time_ms"),
    "first_token_s": (),
    "tokens": (),
    "load": ("batch", "batch_size"),
}


class Prediction(Frozen):
    kind: Literal["prediction"] = "prediction"
    given: WhatIf
    offline_qps: float
    qps: float | None  # the maximum QPS under the SLO, of all replicas together
    tails_s: dict[Bound, float] | None  # latency, TTFT and TPOT at given.qps; None if overloaded
    cost: Cost | None
    # To show how accurate the simulation is, it also predicts the case that was measured.
    measured_qps: float | None = None
    simulated_qps: float | None = None


@dataclass
class Queue:
    """One queue, from which all workers take batches of requests."""

    services: Sequence[ServiceTime]
    workers: int  # of all replicas together
    max_batch: int = 1
    max_wait_s: float = 0

    def __post_init__(self) -> None:
        slots = self.workers * self.max_batch
        count = min(max(MIN_REQUESTS, REQUESTS_PER_SLOT * slots), MAX_REQUESTS)
        rng = np.random.default_rng(0)  # the same draws at every QPS keep the search stable
        gaps = rng.exponential(size=count)
        self._arrivals = np.cumsum(gaps / gaps.mean())
        # Uniform numbers in (0, 1), each of which picks a measured timing for one batch.
        self._timing_picks = (rng.permutation(count) + 0.5) / count
        loads, ttfts, totals, tokens = np.array(self.services).T
        decode_steps = np.maximum(tokens - 1, 0)
        self._decode_steps = rng.choice(decode_steps, count)
        timings = np.stack([ttfts, (totals - ttfts) / np.maximum(decode_steps, 1)], axis=1)
        sizes = np.unique(loads)
        means = [totals[loads == size].mean() for size in sizes]
        # Pairs of TTFT and TPOT for each batch size, scaled from the nearest measured size.
        self._timings: list[list[list[float]]] = [[]]
        for size in range(1, self.max_batch + 1):
            nearest = int(np.argmin(np.abs(sizes - size)))
            scale = np.interp(size, sizes, means) / means[nearest] * max(size / sizes[-1], 1)
            self._timings.append((timings[loads == sizes[nearest]] * scale).tolist())

    def offline_qps(self) -> float:
        """The throughput when every batch is full."""
        (ttft, tpot), size = np.mean(self._timings[-1], axis=0), self.max_batch
        batches = self._decode_steps[: len(self._decode_steps) // size * size].reshape(-1, size)
        return float(self.workers * size / (ttft + tpot * batches.max(axis=1).mean()))

    def tails(self, qps: float, fraction: float) -> dict[Bound, float]:
        """Simulate this QPS, and return a percentile of the latency, TTFT and TPOT."""
        arrivals = self._arrivals / qps
        first_token, tpot = self._simulate(arrivals.tolist())
        times: dict[Bound, Times] = {"latency": first_token + tpot * self._decode_steps - arrivals}
        if self._decode_steps.any():
            times |= {"ttft": first_token - arrivals, "tpot": tpot}
        warm_up = int(len(arrivals) * WARM_UP_SHARE)
        return {name: percentile(values[warm_up:], fraction) for name, values in times.items()}

    def max_qps(self, limit: Limit) -> float | None:
        def probe(qps: float) -> ProbeResult:
            tails = self.tails(qps, limit.fraction)
            meets_slo = all(tails[name] <= bound for name, bound in limit.seconds.items())
            return "pass" if meets_slo else "fail"

        return find_max_qps(probe, self.offline_qps() / 2, self.offline_qps(), resolution=1.005)

    def _simulate(self, arrivals: list[float]) -> tuple[Times, Times]:
        """Return when each request gets its first token, and its TPOT."""
        free_at = [0.0] * self.workers  # a heap
        steps, picks = self._decode_steps.tolist(), self._timing_picks.tolist()
        first_tokens: list[float] = []
        tpots: list[float] = []
        start = 0.0
        while (first := len(first_tokens)) < len(arrivals):
            full_batch_end = min(first + self.max_batch, len(arrivals))
            ready = max(free_at[0], arrivals[first], start)
            start = max(ready, min(ready + self.max_wait_s, arrivals[full_batch_end - 1]))
            size = bisect_right(arrivals, start, first, full_batch_end) - first
            ttft, tpot = self._timings[size][int(picks[first] * len(self._timings[size]))]
            heapq.heapreplace(free_at, start + ttft + tpot * max(steps[first : first + size]))
            first_tokens += [start + ttft] * size
            tpots += [tpot] * size
        return np.array(first_tokens), np.array(tpots)


def predict(source: Path, overrides: Sequence[str]) -> Prediction:
    """Predict from a benchmark's folder, or from a table of service times."""
    result = load_result(source) if source.is_dir() else None
    measured = _measured_queue(source, result) if result else Queue(_read_services(source), 1)
    defaults = result.config.model_dump(include={"limit", "price"}) if result else {}
    given = compose_settings(WhatIf, defaults | {"workers": measured.workers}, overrides)
    tokens = fmean(service.tokens for service in measured.services)
    if not tokens and given.limit.seconds.keys() - {"latency"}:
        raise BadInput("These service times have no tokens. Set limit.latency_ms instead.")
    if result and result.final:
        tokens = result.output_tokens or tokens  # service times count only the streamed tokens
        if given.limit.tpot_ms and result.final.measurement.is_buffered:
            raise BadInput(
                f"The answers in {source} arrived all at once, so their TPOT cannot be "
                "simulated. Set limit.tpot_ms=null."
            )
    queue = replace(measured, workers=given.workers * given.replicas)
    offline_qps, tails = queue.offline_qps(), None
    qps = queue.max_qps(given.limit) if given.limit.seconds else offline_qps
    if given.qps and given.qps < offline_qps:
        tails = queue.tails(given.qps, given.limit.fraction)
    cost = cost_of(given.price, qps / given.replicas, tokens) if qps else None
    prediction = Prediction(given=given, offline_qps=offline_qps, qps=qps, tails_s=tails, cost=cost)
    if result and result.qps and searches_for_qps(result.config):
        simulated = measured.max_qps(result.config.limit)
        return prediction.replace(measured_qps=result.qps, simulated_qps=simulated)
    return prediction


def _measured_queue(folder: Path, result: InferenceResult) -> Queue:
    """Model the system that a benchmark measured."""
    if not (folder / SERVICES).is_file():
        raise BadInput(f"{folder} ended before any timed test, so it has no service times.")
    require_checks_passed(result, "be used for a prediction")
    services, system = _read_services(folder / SERVICES), result.config.system
    if result.style != "stream":
        return Queue(services, system.workers, system.max_batch, system.max_wait_ms / 1000)
    if not result.offline_qps:
        raise BadInput(f"{folder} never saturated its server. Run scenario=server or offline.")
    # A server hides its queue, so model it as slots that serve one request each. By Little's law,
    # their number is its throughput times its service time under light load.
    loads = sorted(service.load for service in services)
    light_load = loads[
        min(len(services) // 10, 30)
    ]  # the lowest tenth of the loads, or the lowest 30
    unloaded_s = fmean(service.seconds for service in services if service.load <= light_load)
    slots = max(round(result.offline_qps * unloaded_s), 1)
    return Queue([s._replace(load=1) for s in services if s.load <= max(slots, light_load)], slots)


def _read_services(path: Path) -> list[ServiceTime]:
    table = read_table(path, COLUMNS, ["seconds", "milliseconds"])
    column, scale = ("seconds", 1.0) if table.has("seconds") else ("milliseconds", 1e-3)
    table.report_unused([column, "first_token_s", "tokens", "load"])
    table.require(column)
    counts = (table.numbers(name, whole=True) for name in ("load", "tokens"))
    rows = zip(table.numbers(column), table.numbers("first_token_s"), *counts, strict=True)
    services = []
    for index, (total, first, load, tokens) in enumerate(rows):
        seconds = (total or 0) * scale
        if not seconds or (first or 0) > seconds:
            table.refuse(index, "the time is 0, or less than the time to the first token")
        services.append(ServiceTime(int(load or 1), first or seconds, seconds, int(tokens or 0)))
    return services
