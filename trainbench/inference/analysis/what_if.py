"""A queueing simulation: Poisson arrivals, one queue, and workers with measured service times."""

import heapq
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from trainbench.config.compose import compose_settings
from trainbench.config.inference import Bound, Limit, WhatIf
from trainbench.core.errors import BadInput
from trainbench.core.models import Frozen
from trainbench.inference.analysis.cost import cost_of
from trainbench.inference.loadgen.protocol import ServiceTime
from trainbench.inference.loadgen.request_log import Times, tail
from trainbench.inference.loadgen.slo import ProbeResult, find_max_qps
from trainbench.inference.result import (
    SERVICES,
    Cost,
    load_result,
    require_checks_passed,
)
from trainbench.inference.tables import read_table

REQUESTS = 40_000
REQUESTS_PER_PLACE = 200  # a large fleet takes longer to fill
MOST_REQUESTS = 1_000_000
SETTLING = 0.1  # the share of requests that only fill the queue
COLUMNS = {
    "seconds": ("service_s", "service_time_s"),
    "milliseconds": ("ms", "service_ms", "service_time_ms"),
    "first_token_s": (),
    "tokens": (),
    "load": ("batch", "batch_size"),
}


def read_services(path: Path) -> list[ServiceTime]:
    table = read_table(path, COLUMNS, ["seconds", "milliseconds"])
    column, scale = ("seconds", 1.0) if table.has("seconds") else ("milliseconds", 1e-3)
    table.report_unused([column, "first_token_s", "tokens", "load"])
    table.require(column)
    counts = (table.numbers(name, whole=True) for name in ("load", "tokens"))
    services: list[ServiceTime] = []
    for taken, first, load, tokens in zip(
        table.numbers(column), table.numbers("first_token_s"), *counts, strict=True
    ):
        if not taken or (first or 0) > taken * scale:
            table.refuse(len(services), "the time is 0, or less than that of the first token")
        seconds = (taken or 0) * scale
        services.append(ServiceTime(int(load or 1), first or seconds, seconds, int(tokens or 0)))
    return services


def as_slots(services: Sequence[ServiceTime], throughput: float) -> tuple[int, list[ServiceTime]]:
    """A server that hides its queue, as so many workers that serve one request each.

    By Little's law they number its throughput times its service time under light load.
    """
    light = sorted(service.load for service in services)[min(len(services) // 10, 30)]
    unloaded = np.mean([service.seconds for service in services if service.load <= light])
    slots = max(round(throughput * float(unloaded)), 1)
    return slots, [s._replace(load=1) for s in services if s.load <= max(slots, light)]


@dataclass
class Queue:
    services: Sequence[ServiceTime]
    workers: int  # of all replicas together
    max_batch: int = 1
    max_wait_s: float = 0

    def __post_init__(self) -> None:
        places = self.workers * self.max_batch
        count = min(max(REQUESTS, REQUESTS_PER_PLACE * places), MOST_REQUESTS)
        rng = np.random.default_rng(0)  # the same draws at every rate keep the search steady
        gaps = rng.exponential(size=count)
        self._arrivals = np.cumsum(gaps / gaps.mean())
        self._draws = (rng.permutation(count) + 0.5) / count
        loads, firsts, totals, tokens = np.array(self.services).T
        steps = np.maximum(tokens - 1, 0)
        self._steps = rng.choice(steps, count)
        paces = np.stack([firsts, (totals - firsts) / np.maximum(steps, 1)], axis=1)
        sizes = np.unique(loads)
        means = [totals[loads == size].mean() for size in sizes]
        # For each batch size: pairs of the time to the first token and the time per token.
        self._paces: list[list[list[float]]] = [[]]
        for size in range(1, self.max_batch + 1):
            nearest = int(np.argmin(np.abs(sizes - size)))
            scale = np.interp(size, sizes, means) / means[nearest] * max(size / sizes[-1], 1)
            self._paces.append((paces[loads == sizes[nearest]] * scale).tolist())

    def ceiling(self) -> float:
        """The Offline throughput."""
        full, size = np.mean(self._paces[-1], axis=0), self.max_batch
        longest = self._steps[: len(self._steps) // size * size].reshape(-1, size).max(axis=1)
        return float(self.workers * size / (full[0] + full[1] * longest.mean()))

    def tails(self, qps: float, fraction: float) -> dict[Bound, float]:
        due = self._arrivals / qps
        first, pace = self._serve(due.tolist())
        times: dict[Bound, Times] = {"latency": first + pace * self._steps - due}
        if self._steps.any():
            times |= {"ttft": first - due, "tpot": pace}
        settled = int(len(due) * SETTLING)
        return {name: tail(values[settled:], fraction) for name, values in times.items()}

    def peak(self, limit: Limit) -> float | None:
        def probe(qps: float) -> ProbeResult:
            tails = self.tails(qps, limit.fraction)
            return "pass" if all(tails[name] <= s for name, s in limit.seconds.items()) else "fail"

        return find_max_qps(probe, self.ceiling() / 2, self.ceiling(), resolution=1.005)

    def _serve(self, due: list[float]) -> tuple[Times, Times]:
        """When each request gets its first token, and its time per token."""
        free, steps, draws = [0.0] * self.workers, self._steps.tolist(), self._draws.tolist()
        firsts: list[float] = []
        paces: list[float] = []
        start = 0.0
        while (head := len(firsts)) < len(due):
            full = min(head + self.max_batch, len(due))
            ready = max(free[0], due[head], start)
            start = max(ready, min(ready + self.max_wait_s, due[full - 1]))
            size = bisect_right(due, start, head, full) - head
            first, pace = self._paces[size][int(draws[head] * len(self._paces[size]))]
            heapq.heapreplace(free, start + first + pace * max(steps[head : head + size]))
            firsts += [start + first] * size
            paces += [pace] * size
        return np.array(firsts), np.array(paces)


class Prediction(Frozen):
    kind: Literal["prediction"] = "prediction"
    given: WhatIf
    offline_qps: float
    qps: float | None  # the highest within the limit, of all replicas together
    tails_s: dict[Bound, float] | None  # at given.qps, unless that is beyond the ceiling
    cost: Cost | None
    measured_qps: float | None = None  # and what the simulation makes of that same case
    simulated_qps: float | None = None


def predict(source: Path, overrides: Sequence[str]) -> Prediction:
    """From a benchmark's folder, or from a table of service times."""
    result = load_result(source) if source.is_dir() else None
    if result and not (source / SERVICES).is_file():
        raise BadInput(f"{source} ended before any timed test, so it has no service times.")
    if result:
        require_checks_passed(result, "be predicted from")
    services = read_services(source / SERVICES if result else source)
    workers, batching, defaults = 1, dict[str, Any](), {}
    if result:
        system, defaults = (
            result.config.system,
            result.config.model_dump(include={"limit", "price"}),
        )
        if result.style != "stream":
            workers = system.workers
            batching = {"max_batch": system.max_batch, "max_wait_s": system.max_wait_ms / 1000}
        elif result.offline_qps:
            workers, services = as_slots(services, result.offline_qps)
        else:
            raise BadInput(f"{source} never saturated its server. Run scenario=server or offline.")
    given = compose_settings(WhatIf, defaults | {"workers": workers}, overrides)
    tokens = sum(service.tokens for service in services) / len(services)
    if not tokens and given.limit.seconds.keys() - {"latency"}:
        raise BadInput("These service times have no tokens. Bound limit.latency_ms instead.")
    if result and result.final:
        measured = result.final.measurement
        tokens = measured.output_tokens or tokens  # service times hold only the streamed ones
        if given.limit.tpot_ms and measured.is_buffered:
            raise BadInput(
                f"The answers in {source} arrived all at once, so their TPOT cannot be "
                "simulated. Set limit.tpot_ms=null."
            )
    queue = Queue(services, given.workers * given.replicas, **batching)
    qps = queue.peak(given.limit) if given.limit.seconds else queue.ceiling()
    is_stable = given.qps and given.qps < queue.ceiling()
    prediction = Prediction(
        given=given,
        offline_qps=queue.ceiling(),
        qps=qps,
        tails_s=queue.tails(given.qps, given.limit.fraction) if given.qps and is_stable else None,
        cost=cost_of(given.price, qps / given.replicas, tokens) if qps else None,
    )
    if (
        result
        and result.qps
        and result.config.has_arrivals
        and not (result.config.qps or result.config.traffic.trace)
    ):
        simulated = Queue(services, workers, **batching).peak(result.config.limit)
        return prediction.replace(measured_qps=result.qps, simulated_qps=simulated)
    return prediction
