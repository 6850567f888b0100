"""The search of `tune=true`: it changes one setting at a time, and keeps each change that helps.

The search is deterministic: the same step times lead to the same next trial. So an interrupted
search is resumed by running it again on the stored trials. A `Knob` is one setting to search.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import Literal, NamedTuple

Value = bool | int | None
Settings = dict[str, Value]
# The seconds of a step in the nth trial of these settings. It is infinite if the trial failed.
Trial = Callable[[Settings, int], float | Literal["oom"]]

MAX_PASSES = 2
MIN_GAIN = 0.01  # a smaller gain is not worth a change
# The fastest settings are tried again if they are this close to the leader, round by round.
PLAYOFF_MARGINS, PLAYOFF_SIZE = (0.06, 0.03), 3


class Knob(NamedTuple):
    key: str
    values: Sequence[Value]  # from the one that needs the least memory to the one that needs most
    # Whether it affects memory enough that another size of micro-batch may fit.
    frees_memory: bool = False
    applies: Callable[[Mapping[str, Value]], bool] = lambda _: True  # whether it has any effect


def search(micro: Knob, knobs: Sequence[Knob], start: Settings, trial: Trial) -> Settings | None:
    """The fastest settings that were found, or None if none could be measured.

    `micro` is the micro-batch, which is fitted anew whenever another knob changes the memory.
    """
    return _Search(micro, knobs, start, trial).run()


class _Search:
    def __init__(self, micro: Knob, knobs: Sequence[Knob], start: Settings, trial: Trial) -> None:
        self._micro, self._knobs, self._start, self._trial = micro, knobs, start, trial
        self._savers = [knob for knob in knobs if knob.frees_memory]
        self._seconds: dict[tuple[Value, ...], list[float]] = {}  # of each trial, by its settings
        self._too_large: set[tuple[Value, ...]] = set()

    def run(self) -> Settings | None:
        if not (best := self._first_that_fits()):
            return None
        best = self._climb(best, -1)  # a smaller micro-batch is faster if it stays in a cache
        for knob in self._knobs:
            best = self._best_value(best, knob)
        if self._too_large:
            best = self._best_use_of_memory(best)
        return self._playoff()

    def _best_use_of_memory(self, best: Settings) -> Settings:
        """Knobs that compete for memory may help only together, so change them in pairs."""
        for _ in range(MAX_PASSES):
            before = best
            for knob, other in combinations(self._savers, 2):
                for value in other.values:
                    candidate = self._best_value(self._fitted(best | {other.key: value}), knob)
                    best = candidate if self._is_faster(candidate, best) else best
            if best == before:
                break
        return best

    def _first_that_fits(self) -> Settings | None:
        """Start with the largest micro-batch. If none fits, save memory with each knob in turn."""
        settings = self._start | {self._micro.key: self._micro.values[-1]}
        for knob in (None, *self._savers):
            thriftier = settings | {knob.key: knob.values[0]} if knob else settings
            if math.isfinite(self._time(fitted := self._shrunk_to_fit(thriftier))):
                return fitted
            if self._is_too_large(fitted):  # and not broken, as by an unsupported setting
                settings = thriftier
        return None

    def _best_value(self, best: Settings, knob: Knob) -> Settings:
        if not knob.applies(best):
            return best
        winner = best
        for value in knob.values:
            candidate = self._fitted(best | {knob.key: value})
            winner = candidate if self._is_faster(candidate, winner) else winner
        return winner

    def _fitted(self, settings: Settings) -> Settings:
        """Lower the micro-batch until it fits or, if memory has been the limit, try to raise it."""
        fitted = self._shrunk_to_fit(settings)
        return self._climb(fitted, 1) if self._too_large else fitted

    def _climb(self, settings: Settings, direction: int) -> Settings:
        """Change the micro-batch in one direction for as long as that helps."""
        while math.isfinite(self._time(settings)):
            neighbour = self._neighbour(settings, direction)
            if not (neighbour and self._time(neighbour) < self._time(settings)):
                break
            settings = neighbour
        return settings

    def _shrunk_to_fit(self, settings: Settings) -> Settings:
        self._time(settings)
        while self._is_too_large(settings) and (smaller := self._neighbour(settings, -1)):
            self._time(settings := smaller)
        return settings

    def _playoff(self) -> Settings:
        """Try the leaders again, since the fastest of many single trials was partly lucky."""
        leaders = list(self._seconds)
        for margin in PLAYOFF_MARGINS:
            leaders.sort(key=self._mean)
            limit = self._mean(leaders[0]) * (1 + margin)
            leaders = [values for values in leaders[:PLAYOFF_SIZE] if self._mean(values) <= limit]
            for values in leaders if len(leaders) > 1 else []:
                self._try(values)
        return self._settings(min(leaders, key=self._mean))

    def _neighbour(self, settings: Settings, direction: int) -> Settings | None:
        key, values = self._micro.key, self._micro.values
        index = values.index(settings[key]) + direction
        return settings | {key: values[index]} if 0 <= index < len(values) else None

    def _is_faster(self, candidate: Settings, best: Settings) -> bool:
        return self._time(candidate) < self._time(best) * (1 - MIN_GAIN)

    def _is_too_large(self, settings: Settings) -> bool:
        return self._values(settings) in self._too_large

    def _time(self, settings: Settings) -> float:
        if (values := self._values(settings)) not in self._seconds:
            self._try(values)
        return self._mean(values)

    def _try(self, values: tuple[Value, ...]) -> None:
        earlier = self._seconds.setdefault(values, [])
        settings = self._settings(values)
        is_hopeless = any(
            self._needs_more(settings, self._settings(one)) for one in self._too_large
        )
        answer = "oom" if is_hopeless else self._trial(settings, len(earlier))
        if answer == "oom":
            self._too_large.add(values)
        earlier.append(math.inf if answer == "oom" else answer)

    def _needs_more(self, settings: Settings, other: Settings) -> bool:
        """Whether these settings need at least as much memory as the others."""
        return all(
            knob.values.index(settings[knob.key]) >= knob.values.index(other[knob.key])
            if knob.frees_memory or knob is self._micro
            else settings[knob.key] == other[knob.key]
            for knob in (self._micro, *self._knobs)
        )

    def _mean(self, values: tuple[Value, ...]) -> float:
        return fmean(self._seconds[values])

    def _values(self, settings: Settings) -> tuple[Value, ...]:
        """A knob without effect is put back to its start, so that no trial is made twice."""
        unused = {knob.key for knob in self._knobs if not knob.applies(settings)}
        return tuple((self._start if key in unused else settings)[key] for key in self._start)

    def _settings(self, values: tuple[Value, ...]) -> Settings:
        return dict(zip(self._start, values, strict=True))
