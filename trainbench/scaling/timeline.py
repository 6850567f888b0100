"""Reads a GPU's timeline from a trace of torch.profiler, and packs the trace as an artifact."""

import gzip
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

# Kineto's categories of work on the device. The others are host calls, or labels that span kernels.
DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
COLLECTIVE_KERNEL = re.compile("nccl|rccl|msccl")
MAX_TRACE_BYTES = 2**22  # compressed, because the trace travels to the driver with the result

Event = Mapping[str, Any]


class Interval(NamedTuple):
    start: float  # in seconds
    end: float


class Timeline(NamedTuple):
    compute: list[Interval]  # kernels and copies other than NCCL's
    collectives: list[Interval]  # in the order of their launch, which is the same on every rank

    @property
    def collective_seconds(self) -> list[float]:
        return [end - start for start, end in self.collectives]


class Split(NamedTuple):
    """The seconds of a timeline. The first three add up to its length."""

    compute: float  # including the gaps in which the GPU waited for the host to launch work
    waiting: float  # in a collective that other ranks had not reached yet, with no compute
    exposed: float  # in a collective that was transferring data, with no compute
    communication: float  # transferring data, whether or not compute hid it


def timeline_of(events: Iterable[Event]) -> Timeline:
    """`events` are the `traceEvents` of a Chrome trace, whose times are in microseconds."""
    work = [event for event in events if event.get("ph") == "X" and event.get("cat") in DEVICE_WORK]
    origin = min((event["ts"] for event in work), default=0)
    timeline = Timeline([], [])
    for event in sorted(work, key=lambda event: (event["args"]["correlation"], event["ts"])):
        start = (event["ts"] - origin) / 1e6
        kind = timeline.collectives if COLLECTIVE_KERNEL.search(event["name"]) else timeline.compute
        kind.append(Interval(start, start + event["dur"] / 1e6))
    return timeline


def split(timeline: Timeline, shortest_seconds: Sequence[float]) -> Split:
    """Split one rank's timeline, given the shortest time that any rank spent in each collective.

    NCCL's kernel starts when its own rank arrives, and ends on all ranks at about the same time. So
    the rank that arrived last shows the transfer alone, and the others first waited for it.
    """
    transfers = [
        Interval(end - seconds, end)
        for (_, end), seconds in zip(timeline.collectives, shortest_seconds, strict=True)
    ]
    everything = timeline.compute + timeline.collectives
    length = max(end for _, end in everything) - min(start for start, _ in everything)
    computing, with_transfers = _covered(timeline.compute), _covered(timeline.compute + transfers)
    exposed, waiting = with_transfers - computing, _covered(everything) - with_transfers
    return Split(length - exposed - waiting, waiting, exposed, _covered(transfers))


def _covered(intervals: Iterable[Interval]) -> float:
    """The time in at least one interval. Streams overlap, so their durations cannot be added."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(intervals):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def packed(trace: Mapping[str, Any], max_bytes: int = MAX_TRACE_BYTES) -> bytes:
    """The trace as gzipped JSON. One that is too large keeps its earliest events, and says so."""
    # Metadata events name the processes and streams, so they stay.
    events = sorted(trace["traceEvents"], key=lambda event: (event["ph"] != "M", event["ts"]))
    kept = len(events)
    while True:
        shown = {**trace, "traceEvents": events[:kept], "eventsLeftOut": len(events) - kept}
        content = gzip.compress(json.dumps(shown).encode(), compresslevel=6)
        if len(content) <= max_bytes or not kept:
            return content
        kept = int(0.9 * kept * max_bytes / len(content))
