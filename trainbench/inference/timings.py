"""From a ledger to its figures."""

from itertools import chain

import numpy as np
from numpy.typing import NDArray

from trainbench.config.inference import Bound, Limit
from trainbench.inference.ledger import Ledger
from trainbench.inference.trial import Measurement, Service, Spread

Times = NDArray[np.float64]
MAX_SERVICES = 2000
FEWEST_FOR_GROWTH = 30


def tail(values: Times, fraction: float) -> float:
    """The percentile as LoadGen takes it: a value that occurred, and rather the higher."""
    rank = min(int(len(values) * fraction), len(values) - 1)
    return float(np.partition(values, rank)[rank])


def growth(arrivals: Times, latencies: Times) -> float:
    """How fast a backlog builds: the lesser slope between the medians of three thirds."""
    if len(arrivals) < FEWEST_FOR_GROWTH:
        return 0
    when, taken = (
        [np.median(part) for part in np.array_split(v, 3)] for v in (arrivals, latencies)
    )
    return float(np.min(np.diff(taken) / np.maximum(np.diff(when), 1e-9)))


class Timings:
    """An array for each moment in the life of a request, with NaN where it never came."""

    def __init__(self, ledger: Ledger) -> None:
        # Copies, because a test that was given up may still be running.
        served, arrivals = list(ledger.served), list(ledger.arrivals)
        self._ledger = ledger
        self.issued = np.repeat([when for when, _ in arrivals], [count for _, count in arrivals])
        self.count = len(self.issued)
        self.started, self.done, self.load = np.full((3, self.count), np.nan)
        sizes = [len(entry.positions) for entry in served]
        positions = np.fromiter(chain.from_iterable(e.positions for e in served), int, sum(sizes))
        self.started[positions] = np.repeat([entry.started for entry in served], sizes)
        self.done[positions] = np.repeat([entry.done for entry in served], sizes)
        self.load[positions] = np.repeat([entry.load for entry in served], sizes)
        self.first = self._spread_out(dict(ledger.first_token))
        self.tokens = self._spread_out(dict(ledger.tokens))
        self.streamed = self._spread_out(dict(ledger.streamed_tokens))
        self.good = ~np.isnan(self.done)

    def _spread_out(self, values: dict[int, float] | dict[int, int]) -> Times:
        array = np.full(len(self._ledger.samples), np.nan)
        array[list(values)] = list(values.values())
        return array[: self.count]

    def measure(self, limit: Limit, schedule: Times | None, is_client: bool) -> Measurement:
        """Latency runs from the `schedule`, if there is one, and not from the actual sending."""
        # No request is issued early, so the most punctual one shows when the schedule began.
        due = self.issued if schedule is None else schedule + np.min(self.issued - schedule)
        good, failed = self.good, int(np.sum(~self.good))
        tpot = (self.done - self.first) / np.where(self.streamed > 1, self.streamed - 1, np.nan)
        # An answer that arrives all at once hides when its decoding began. It can have taken no
        # longer than the whole request.
        is_buffered = (self.streamed == 1) & (self.tokens > 1)
        times: dict[Bound, Times] = {
            "latency": self.done - due,
            "ttft": self.first - due,
            "tpot": np.where(
                is_buffered, (self.done - self.started) / (np.fmax(self.tokens, 2) - 1), tpot
            ),
        }
        times = {name: values[good & ~np.isnan(values)] for name, values in times.items()}
        handed_over = np.fmax(self.started, self.issued) if is_client else self.issued
        tokens = self.tokens[~np.isnan(self.tokens)]
        prompts = self._ledger.prompt_tokens
        measurement = Measurement(
            requests=self.count,
            failed=failed,
            failures=dict(self._ledger.reasons.most_common()),
            seconds=max(self._ledger.last_ending - due[0], 1e-9),
            times={
                name: Spread(
                    mean=values.mean(),
                    median=tail(values, 0.5),
                    tail=tail(values, limit.fraction),
                    max=values.max(),
                )
                for name, values in times.items()
                if len(values)
            },
            over={name: failed + int(np.sum(times[name] > s)) for name, s in limit.seconds.items()},
            output_tokens=tokens.mean() if len(tokens) else None,
            streamed_tokens=np.nanmean(self.streamed) if len(tokens) else None,
            prompt_tokens=np.mean(prompts) if prompts else None,
            cached_tokens=self._ledger.cached_tokens / len(prompts) if prompts else None,
            one_token_answers=int(np.sum(tokens == 1)),
            buffered_answers=int(np.sum(is_buffered)),
        )
        if schedule is None or self.count < 2:
            return measurement
        return measurement.replace(
            offered_qps=float((self.count - 1) / max(schedule[-1], 1e-9)),
            growth=growth(due[good], times["latency"]),
            client_lag_s=tail(handed_over - due, limit.fraction),
        )

    def services(self) -> list[Service]:
        """An even sample of the requests that succeeded, without their time in our queue."""
        total = self.done - self.started
        first = np.where(np.isnan(self.first), total, self.first - self.started)
        good = np.flatnonzero(self.good)
        tokens = np.fmax(self.streamed, 0)
        return [
            Service(int(self.load[at]), float(first[at]), float(total[at]), int(tokens[at]))
            for at in good[:: len(good) // MAX_SERVICES + 1]
        ]
