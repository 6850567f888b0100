"""Turns what the ranks of a stuck job have printed into a short summary and a whole report."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trainbench.core.ranges import hostlist, ranges
from trainbench.launch.protocol import FLIGHT_MARK

FRAME = re.compile(r'  File "(.*)", line (\S+) in (.*)')
THREAD_HEADING = "(most recent call first):"
PROCESS_HEADING = "Fatal Python error:"
SHOWN_GROUPS, SHOWN_FRAMES, SHOWN_CHARACTERS = 4, 10, 120
NO_STACK = ("no Python stack: it is suspended, blocked in the kernel, or not Python",)

Stack = tuple[str, ...]


class HangReport(NamedTuple):
    printed: Mapping[int, Sequence[str]]  # the lines of each rank that has not finished
    hosts: Sequence[str]
    ranks_per_node: int

    def summary(self) -> str:
        """The stacks and collectives that ranks have in common, in a text of bounded size."""
        stacks: defaultdict[Stack, set[int]] = defaultdict(set)
        collectives: defaultdict[Stack, set[int]] = defaultdict(set)
        for rank, lines in self.printed.items():
            for stack in list(_main_stacks(lines)) or [NO_STACK]:
                stacks[stack].add(rank)
            if collective := _current_collective(lines):
                collectives[collective,].add(rank)
        return "\n".join(
            [
                *self._section("Stacks, innermost call first:", stacks),
                *self._section("Flight record:", collectives),
            ]
        )

    def whole(self) -> str:
        """The summary, and then every thread and every recorded collective of every rank."""
        parts = [self.summary()]
        for rank, lines in sorted(self.printed.items()):
            parts += ["", f"== {self._name({rank})}"]
            parts += (line.removeprefix(FLIGHT_MARK) for line in lines)
        return "\n".join(parts) + "\n"

    def saved_in(self, job_folder: Path | None) -> str:
        """Save the whole report, and return the summary with the name of its file."""
        text = f"\n{self.summary()}"
        if job_folder:
            file = job_folder / "hangs" / f"{time.strftime('%Y%m%d-%H%M%S')}.txt"
            with suppress(OSError):  # a full disk must not hide the hang
                file.parent.mkdir(exist_ok=True)
                with file.open("a", encoding="utf-8") as saved:  # tasks of an array may share it
                    saved.write(self.whole())
                text += f"\nEvery rank's threads and flight record are in {file}"
        return text

    def _section(self, heading: str, groups: Mapping[Stack, set[int]]) -> Iterator[str]:
        if not groups:
            return
        yield heading
        # The largest group shows what the job waits for, and the smallest ones show for whom.
        *smaller, largest = sorted(groups, key=lambda lines: len(groups[lines]))
        for lines in (*smaller[: SHOWN_GROUPS - 1], largest):
            yield f"  {self._name(groups[lines])}:"
            yield from (f"    {line}" for line in lines[:SHOWN_FRAMES])
        if len(groups) > SHOWN_GROUPS:
            yield f"  and {len(groups) - SHOWN_GROUPS:,} more groups"

    def _name(self, ranks: set[int]) -> str:
        hosts = _shortened(hostlist(self.hosts[rank // self.ranks_per_node] for rank in ranks))
        return f"{'ranks' if len(ranks) > 1 else 'rank'} {_shortened(ranges(ranks))} on {hosts}"


def _shortened(text: str) -> str:
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}..."


def _main_stacks(lines: Sequence[str]) -> Iterator[Stack]:
    """The main thread's stack of each process in these lines. Python prints that thread last."""
    frames: list[str] = []
    for line in (*lines, PROCESS_HEADING):
        if PROCESS_HEADING in line and frames:
            yield tuple(frames)
        if PROCESS_HEADING in line or line.endswith(THREAD_HEADING):
            frames = []
        elif frame := FRAME.fullmatch(line):
            # Only the end of a path is the same on all nodes, whose scratch folders differ.
            file = re.sub(r".*/(site-packages|dist-packages|trainbench-\w+)/", "", frame[1])
            frames.append(f"{frame[3]} ({file}:{frame[2]})")


def _current_collective(lines: Sequence[str]) -> str | None:
    """The first collective that a rank has not finished, or else the last one that it has."""
    entries = []
    for line in lines:
        if line.startswith(FLIGHT_MARK):
            with suppress(ValueError):  # another thread may have printed into the line
                entries.append(json.loads(line.removeprefix(FLIGHT_MARK)))
    if not entries:
        return None
    entry = next((entry for entry in entries if not entry["retired"]), entries[-1])
    number, group = entry["collective_seq_id"], entry["process_group"][0]
    what = f"{entry['profiling_name']}, number {number} of process group {group}"
    return f"has started nothing since {what}" if entry["retired"] else f"waits in {what}"
