"""Parsing the output of nccl-tests and rccl-tests: their text, and the JSON that -J writes."""

import re
from dataclasses import dataclass, field
from decimal import Decimal
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json

from trainbench.core.errors import BadInput

MAX_BYTES = 2**28
MAX_LINE = 2000
MAX_GPUS_PER_PROCESS = 1024

# These match anywhere in a line, because launchers and CI systems put prefixes before lines.
STARTING = re.compile(r"Collective test starting: ([\w./-]+)")
CONCLUDED = re.compile(r"Collective test concluded: ([\w./-]+)")
COMMAND = re.compile(r"\b(\w+_perf)(?:_mpi)?(?![\w(\[.])")  # but not in a backtrace or a file name
SETTINGS = re.compile(r"nThread \d+ nGpus ")
RANK = re.compile(r"Rank (\d{1,9})(?: Group (\d+))? Pid \S+ on (\S+)")
COLUMNS = re.compile(r"size count type ")
OUT_OF_BOUNDS = re.compile(r"Out of bounds values ?: (\d{1,20})")
AVERAGE = re.compile(r"Avg bus bandwidth ?:")
FAILURE = re.compile(r"(?:[^\s:]+(?: pid \d+)?: )?Test (?:[A-Z]+ failure|failure|timeout) .*")
DEBUG = re.compile(r"[NR]CCL (?:INFO|WARN|TRACE).*")
COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")

# A row is printed in three pieces: the head, the out-of-place timing and the in-place timing.
# Labels and other processes' output can come between them, with no space or line break.
HEAD = re.compile(
    r"(?<![\d.])(?P<size>\d{1,15}) \d+ (?P<type>u?int\d*|half|b?float\d*|double|fp?8\w+)"
    r"(?: (?P<operation>sum|prod|max|min|avg|mulsum|none))?"
)
ROOT = re.compile(r" (-1|\d(?!:))")  # "0:" is a label of srun
TIMING = re.compile(
    r"(?<![\w.-])(?P<time>\d{1,12}(?:\.\d+)?(?:e\+\d\d)?) (?P<algbw>\d{1,9}\.\d+) "
    r"(?P<busbw>\d{1,9}\.\d+) "
    r"(?P<wrong>N/A|-?nan|inf|\d(?:\.\d+)?e[+-]\d\d|0(?!\.\d)|[1-9]\d{0,19}(?![.\d]))"
    r"(?:(?: [\d.e+]+){3} \d+\.\d+(?![\de]))?"  # the optional statistics of single iterations
)


class NoTests(BadInput):
    """The file is something other than the output of nccl-tests."""


class Part(IntEnum):
    """The parts of a test's text, in the order in which they are printed."""

    NAME = 1
    SETTINGS = 2
    DEVICES = 3
    RANKS = 4
    COLUMNS = 5
    ROWS = 6
    FOOTER = 7


class Rank(NamedTuple):
    number: int
    host: str
    group: int


class Timing(NamedTuple):
    """One timing of a row. It uses Decimal, which remembers how many digits were printed."""

    microseconds: Decimal
    algbw: Decimal  # in GB/s
    busbw: Decimal
    wrong: int | None


@dataclass
class PrintedRow:
    size: int
    type: str
    operation: str | None
    has_root: bool
    line: int | None = None
    timings: list[Timing] = field(default_factory=list)  # out of place, then in place


@dataclass
class PrintedTest:
    line: int | None = None
    program: str | None = None  # as the test names itself
    command: str | None = None  # the program in a command line that was echoed before the test
    ranks: list[Rank] = field(default_factory=list)
    rows: list[PrintedRow] = field(default_factory=list)
    headless_row: int | None = None  # the line of a timing that belongs to no row
    has_cpu_times: bool = False
    out_of_bounds: int = 0
    footers: int = 0  # 1 if the test finished, and more if several jobs wrote to the file
    missed_check: bool = False  # the footer says FAILED, and every process then reports a failure
    failure: str | None = None  # the first error that nccl-tests printed


def parse(path: Path) -> list[PrintedTest]:
    if not path.is_file():
        raise NoTests(f"{path} is not a file. Give the saved output of nccl-tests.")
    if path.stat().st_size > MAX_BYTES:
        raise BadInput(f"{path} is over {MAX_BYTES >> 20} MiB. Cut NCCL's debug lines out of it.")
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as problem:
        raise BadInput(f"{path} cannot be read: {problem.strerror}.") from problem
    if "\0" in text:
        refusal = BadInput if "Using devices" in text else NoTests
        raise refusal(f"{path} is not UTF-8 text. Unpack it, or save it as UTF-8.")
    is_json = text.lstrip().startswith("{") and '"args"' in text
    is_json = is_json and ('"nthreads"' in text or "_perf" in text)  # and not some other JSON
    tests = _parse_json(text, path) if is_json else _TextParser().parse(text)
    if not tests:
        raise NoTests(f"{path} has no results of nccl-tests.")
    return tests


class _TextParser:
    def __init__(self) -> None:
        self.tests: list[PrintedTest] = []
        self.part = Part.FOOTER
        self.command: str | None = None
        self.line = 0

    def parse(self, text: str) -> list[PrintedTest]:
        for self.line, line in enumerate(text.split("\n"), start=1):
            self._read(" ".join(COLOUR.sub("", line[:MAX_LINE]).split()))
        return self.tests

    def _enter(self, part: Part) -> PrintedTest:
        """The test that a line belongs to. Any line of a header may be lost, so a new test starts
        wherever the order of the parts starts again."""
        repeats = part in (Part.RANKS, Part.ROWS, Part.FOOTER)
        if not self.tests or part < self.part or (part == self.part and not repeats):
            self.tests.append(PrintedTest(self.line, command=self.command))
        self.part, self.command = part, None
        return self.tests[-1]

    def _read(self, line: str) -> None:
        if head := HEAD.search(line):
            self._read_head(head, line[head.end() :])
        elif self.part in (Part.COLUMNS, Part.ROWS):
            self._read_timings(line)
        if failure := FAILURE.search(line):
            self._read_failure(failure[0])
        elif not head:
            self._read_comment(DEBUG.sub("", line))

    def _read_head(self, head: re.Match[str], rest: str) -> None:
        # Old releases have no column for the root, so a number here may already be the time.
        root = None if TIMING.match(rest, 1) else ROOT.match(rest)
        has_root = root is not None and root[1] != "-1"
        row = PrintedRow(int(head["size"]), head["type"], head["operation"], has_root, self.line)
        self._enter(Part.ROWS).rows.append(row)
        self._read_timings(rest)

    def _read_timings(self, text: str) -> None:
        test = self.tests[-1]
        for found in TIMING.finditer(DEBUG.sub("", text)):
            if test.rows and len(test.rows[-1].timings) < 2:
                time, algbw, busbw = map(Decimal, found.group("time", "algbw", "busbw"))
                test.rows[-1].timings.append(Timing(time, algbw, busbw, _errors(found["wrong"])))
            else:
                test.headless_row = self.line

    def _read_failure(self, message: str) -> None:
        if self.tests and self.tests[-1].missed_check:
            return
        # After a footer, a failure is that of a further test, which never printed its header.
        test = self._enter(Part.COLUMNS) if self.part == Part.FOOTER else self.tests[-1]
        test.failure = test.failure or message

    def _read_comment(self, line: str) -> None:
        if starting := STARTING.search(line):
            self._enter(Part.NAME).program = starting[1]
        elif SETTINGS.search(line):
            self._enter(Part.SETTINGS)
        elif line.endswith("Using devices"):
            self._enter(Part.DEVICES)
        elif rank := RANK.search(line):
            self._enter(Part.RANKS).ranks.append(Rank(int(rank[1]), rank[3], int(rank[2] or 0)))
        elif COLUMNS.search(line):
            self._enter(Part.COLUMNS).has_cpu_times = "cputime" in line
        elif bounds := OUT_OF_BOUNDS.search(line):
            test = self._enter(Part.FOOTER)
            test.footers += 1
            test.out_of_bounds = int(bounds[1])
            test.missed_check |= test.out_of_bounds > 0
        elif AVERAGE.search(line):
            test = self._enter(Part.FOOTER)
            test.footers = test.footers or 1
            test.missed_check |= "FAILED" in line
        elif concluded := CONCLUDED.search(line):
            if self.tests:
                self.tests[-1].program = self.tests[-1].program or concluded[1]
        elif programs := set(COMMAND.findall(line)):
            self.command = programs.pop() if len(programs) == 1 else None


def _errors(text: str) -> int | None:
    """Parse the #wrong column, in which counts from a million on have an exponent.

    Releases before 2022 print the largest error there, such as 2e-07, which gives None.
    """
    is_count = text.isdecimal() or ("e+" in text and float(text) >= 1e6)
    return int(float(text)) if is_count else None


def _parse_json(text: str, path: Path) -> list[PrintedTest]:
    try:
        report = from_json(text, allow_partial=True)  # a test that is killed leaves half a file
        return [_test_of(report)] if "args" in report else []
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as problem:
        cause = f"{problem} is missing" if isinstance(problem, KeyError) else problem
        raise BadInput(f"{path} is not JSON as nccl-tests writes it with -J: {cause}.") from problem


def _test_of(report: dict[str, Any]) -> PrintedTest:
    out_of_bounds = report.get("out_of_bounds", {}).get("count")
    finished = out_of_bounds is not None
    results = report.get("results", [])
    return PrintedTest(
        program=str(report["args"][0]) if report["args"] else None,
        ranks=_ranks_of(report.get("config", {})),
        rows=[_row_of(result) for result in results if finished or "root" in result],
        has_cpu_times=any("cpu_time" in (result.get("in_place") or {}) for result in results),
        out_of_bounds=int(out_of_bounds or 0),
        footers=int(finished),
        # A finished test also lists NCCL's last warning as an error.
        failure=None if finished else " ".join(report.get("errors", [])),
    )


def _ranks_of(config: dict[str, Any]) -> list[Rank]:
    listed = [
        Rank(int(device["rank"]), str(device["hostname"]), int(device.get("group", 0)))
        for device in config.get("devices", [])
        if "hostname" in device
    ]
    # If a process has several GPUs, nccl-tests lists only the first.
    gpus_per_process = int(config.get("nthreads", 1)) * int(config.get("ngpus", 1))
    if gpus_per_process > MAX_GPUS_PER_PROCESS or any(
        rank.number % gpus_per_process for rank in listed
    ):
        return listed
    return [
        rank._replace(number=rank.number + gpu)
        for rank in listed
        for gpu in range(gpus_per_process)
    ]


def _row_of(result: dict[str, Any]) -> PrintedRow:
    timings = [
        Timing(
            _decimal(timing["time"]),
            _decimal(timing["alg_bw"]),
            _decimal(timing["bus_bw"]),
            None if timing["nwrong"] is None else int(timing["nwrong"]),
        )
        for timing in (result.get("out_of_place"), result.get("in_place"))
        if timing and {"time", "nwrong"} <= timing.keys()
    ]
    size, has_root = int(_decimal(result["size"])), int(result["root"]) >= 0
    return PrintedRow(size, str(result["type"]), str(result["redop"]), has_root, None, timings)


def _decimal(value: Any) -> Decimal:
    if not 0 <= float(value) < 1e15:
        raise ValueError(f"{value} cannot be a size, a time or a bandwidth")
    return Decimal(f"{float(value):f}")
