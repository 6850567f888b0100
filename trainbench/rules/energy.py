"""Energy from power logs: measured for nodes, estimated for switches."""

from collections.abc import Iterable

from trainbench.rules.explain import shown
from trainbench.rules.mllog import Event, Log
from trainbench.rules.run import number

POWER_KEYS = frozenset(
    {"power_measurement_start", "power_measurement_stop", "power_reading"}
    | {"interconnect_power_est", "conversion_eff"}
)


class BadPowerLog(ValueError):
    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def node_watts(log: Log) -> float:
    """Mean power over the measurement. A reading stands for the time since the one before."""
    start = stop = None
    previous = watt_ms = 0.0
    events = sorted(log.events, key=lambda event: event.time_ms)
    for event in events:
        if event.key == "power_measurement_start":
            start = previous = event.time_ms
        elif event.key == "power_measurement_stop":
            stop = event.time_ms
        elif event.key == "power_reading" and start is not None and stop is None:
            watt_ms += _amount(event) * (event.time_ms - previous)
            previous = event.time_ms
    if start is None:
        raise BadPowerLog("power_measurement_start is not logged")
    duration = (previous if stop is None else stop) - start
    if not (duration > 0 and watt_ms > 0):
        raise BadPowerLog("no power_reading lies between the measurement's start and stop")
    return _efficiency(events) * watt_ms / duration


def switch_watts(log: Log) -> float:
    for index, event in enumerate(log.events):
        if event.key == "interconnect_power_est":
            return _efficiency(log.events[:index]) * _amount(event)
    return 0.0


def _efficiency(events: Iterable[Event]) -> float:
    logged = [event for event in events if event.key == "conversion_eff"]
    return _amount(logged[-1]) if logged else 1.0


def _amount(event: Event) -> float:
    if (amount := number(event.value)) is None:
        raise BadPowerLog(f"{event.key} is {shown(event.value)} and not a number", event.line)
    return amount
