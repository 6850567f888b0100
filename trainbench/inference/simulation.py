"""A queueing simulation: Poisson arrivals, one queue, and workers with measured service times."""

import heapq
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainbench.config.inference import Bound, Limit
from trainbench.inference.search import Answer, highest_rate
from trainbench.inference.tables import read_table
from trainbench.inference.timings import Times, tail
from trainbench.inference.trial import Service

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


def read_services(path: Path) -> list[Service]:
    table = read_table(path, COLUMNS, ["seconds", "milliseconds"])
    column, scale = ("seconds", 1.0) if table.has("seconds") else ("milliseconds", 1e-3)
    table.report_unused([column, "first_token_s", "tokens", "load"])
    table.require(column)
    counts = (table.numbers(name, whole=True) for name in ("load", "tokens"))
    services: list[Service] = []
    for taken, first, load, tokens in zip(
        table.numbers(column), table.numbers("first_token_s"), *counts, strict=True
    ):
        if not taken or (first or 0) > taken * scale:
            table.refuse(len(services), "the time is 0, or less than that of the first token")
        seconds = (taken or 0) * scale
        services.append(Service(int(load or 1), first or seconds, seconds, int(tokens or 0)))
    return services


def as_slots(services: Sequence[Service], throughput: float) -> tuple[int, list[Service]]:
    """A server that hides its queue, as so many workers that serve one request each.

    By Little's law they number its throughput times its service time under light load.
    """
    light = sorted(service.load for service in services)[min(len(services) // 10, 30)]
    unloaded = np.mean([service.seconds for service in services if service.load <= light])
    slots = max(round(throughput * float(unloaded)), 1)
    return slots, [s._replace(load=1) for s in services if s.load <= max(slots, light)]


@dataclass
class Queue:
    services: Sequence[Service]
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
        def probe(qps: float) -> Answer:
            tails = self.tails(qps, limit.fraction)
            return (
                "holds" if all(tails[name] <= s for name, s in limit.seconds.items()) else "fails"
            )

        return highest_rate(probe, self.ceiling() / 2, self.ceiling(), resolution=1.005)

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
