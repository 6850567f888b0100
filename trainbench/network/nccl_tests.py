"""`net --from`: turning nccl-tests logs into a result, and refusing figures that are not sound."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import islice
from pathlib import Path

from trainbench.audit.discovery import as_text
from trainbench.config.study import Net
from trainbench.config.units import size_text
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, error, gravest, note, warning
from trainbench.network.diagnosis import diagnose
from trainbench.network.fabric import fabric_of
from trainbench.network.nccl_output import NoTests, PrintedRow, PrintedTest, Rank, Timing, parse
from trainbench.network.pair_logs import PairTest, matrix_points, pairwise_of
from trainbench.network.result import NetPoint, NetResult
from trainbench.network.spec import FailedTest, Row, bus_bandwidth, bus_factor, row_of
from trainbench.scaling.plan import StudyOrigin

# Longer names come first, so that reduce_scatter is not taken for reduce.
SPELLINGS = {
    "all_reduce": "all_?reduce",
    "all_gather": "all_?gather",
    "reduce_scatter": "reduce_?scatter",
    "all_to_all": "all_?(?:to|2)_?all",
    "send_receive": "send_?(?:recv|receive)",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
}
ANY_SPELLING = "|".join(f"(?P<{name}>{spelling})" for name, spelling in SPELLINGS.items())
COLLECTIVE = re.compile(rf"(?<![a-z])(?:[nr]ccl)?(?:{ANY_SPELLING})(?:perf)?(?![a-z])")
MAX_FILES = 10_000  # in one folder
MAX_HOSTS_NAMED = 4
MAX_QUOTED = 200
NOT_ONE_JOB = (
    "Each process ran by itself, so the figures say nothing of the network between them. Build "
    "nccl-tests with MPI=1, and start it with the MPI it was built for, such as srun --mpi=pmix."
)


@dataclass
class ImportedTest:
    """A test has rows if it finished, a failure if not, and neither if its program is unknown."""

    collective: str | None
    hosts: list[str]
    ranks: int
    rows: list[Row] = field(default_factory=list)
    failure: FailedTest | None = None
    findings: list[Finding] = field(default_factory=list)


def read(path: Path, collective: str | None = None) -> list[ImportedTest]:
    """Every test in a file. `collective` is assumed for tests that do not name their program."""
    tests = parse(path)
    _check_one_job_at_a_time(tests, path)
    in_name = collective_in(path.name)
    # A file with several tests may be named after just one of them, so its name is a last resort.
    is_only = len(tests) == 1
    return [_import(test, path, collective or (in_name if is_only else None)) for test in tests]


def collective_in(name: str) -> str | None:
    """The collective in the name of a file or a program, if there is exactly one."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[- .]", "_", name).lower()
    found = {match.lastgroup for match in COLLECTIVE.finditer(words)}
    return found.pop() if len(found) == 1 else None


def _import(test: PrintedTest, path: Path, default_collective: str | None) -> ImportedTest:
    program = Path(test.program or test.command or "").name
    name = collective_in(program)
    is_unknown = not name and "_perf" in (test.program or "")
    name = program if is_unknown else name or default_collective
    hosts = list(dict.fromkeys(rank.host for rank in sorted(test.ranks)))
    ranks = len(test.ranks)
    if not test.footers or (test.failure and not test.missed_check):
        failure = _failure(test, name, hosts)
        finding = error(f"{failure.status}_test", failure.message, line=test.line)
        return ImportedTest(name, hosts, ranks, failure=failure, findings=[finding])
    if is_unknown:
        message = (
            f"The test of {program} is left out, since trainbench does not know its bandwidth."
        )
        finding = warning("unknown_collective", message, line=test.line)
        return ImportedTest(name, hosts, ranks, findings=[finding])
    _check_ranks(test, path)
    _check_rows(test, path)
    name = _checked_collective(test, path, name)
    group = _first_group(test)
    nodes, groups = len({rank.host for rank in group}), ranks // len(group)
    rows = [_row(name, nodes, len(group), groups, row) for row in test.rows if _is_timed(row)]
    if test.out_of_bounds and not any(row.wrong for row in rows):
        rows[-1] = rows[-1].replace(wrong=test.out_of_bounds)
    findings = []
    if any(row.wrong for row in rows):
        findings.append(error("wrong_values", "nccl-tests found wrong values.", line=test.line))
    if empty := len(test.rows) - len(rows):
        message = f"Left out {empty} of the rows of {name}, whose size or time is 0."
        findings.append(note("empty_rows", message, line=test.line))
    return ImportedTest(name, hosts, ranks, rows, findings=findings)


def _failure(test: PrintedTest, name: str | None, hosts: list[str]) -> FailedTest:
    subject = f"The {name} test" if name else "A test"
    if hosts:
        others = len(hosts) - MAX_HOSTS_NAMED
        named = ", ".join(hosts[:MAX_HOSTS_NAMED]) + (f" and {others} more" if others > 0 else "")
        subject += f" on {named}"
    if test.failure:
        message = f'{subject} crashed with "{test.failure[:MAX_QUOTED]}".'
    else:
        message = f"{subject} did not finish. It hung or was killed, or the file is cut short."
    if done := [row for row in test.rows if len(row.timings) == 2]:
        largest = size_text(max(row.size for row in done))
        message += f" It got as far as {largest}, and its rows ({len(done)}) are left out."
    status = "crashed" if test.failure else "unfinished"
    return FailedTest(collective=name, status=status, message=message)


def _check_one_job_at_a_time(tests: list[PrintedTest], path: Path) -> None:
    """Without working MPI, each process prints a test of its own, interleaved or in turn."""
    if any(test.footers > 1 for test in tests):
        raise BadInput(f"{path} shows several jobs at once. {NOT_ONE_JOB}")
    on_one_host = {
        (test.program or test.command, test.ranks[0].host)
        for test in tests
        if len({rank.host for rank in test.ranks}) == 1
    }
    if max(Counter(program for program, _ in on_one_host).values(), default=0) > 1:
        raise BadInput(f"{path} shows one job for each host. {NOT_ONE_JOB}")


def _check_ranks(test: PrintedTest, path: Path) -> None:
    numbers = [rank.number for rank in test.ranks]
    if not numbers:
        raise BadInput(f"{path} lacks the lines under `Using devices`. Give the whole output.")
    if len(set(numbers)) < len(numbers):
        raise BadInput(f"{path} gives several processes the same rank. {NOT_ONE_JOB}")
    if max(numbers) >= len(numbers):
        listed = f"{len(numbers)} of {max(numbers) + 1}"
        raise BadInput(f"{path} lists {listed} ranks. Give the whole output.")
    if len(numbers) == 1:
        raise BadInput(f"{path} shows a job of one rank. {NOT_ONE_JOB}")
    hosts_by_group: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for rank in test.ranks:
        hosts_by_group[rank.group][rank.host] += 1
    groups, all_hosts = hosts_by_group.values(), {rank.host for rank in test.ranks}
    sizes, spans = {hosts.total() for hosts in groups}, {len(hosts) for hosts in groups}
    if len(sizes) > 1 or sizes == {1} or spans not in ({1}, {len(all_hosts)}):
        raise BadInput(
            f"{path} splits its ranks into groups that are not alike. Set NCCL_TESTS_SPLIT so that "
            "every group has ranks on all nodes, or every group stays inside a node."
        )


def _first_group(test: PrintedTest) -> list[Rank]:
    """With NCCL_TESTS_SPLIT, the printed figures are those of one group, not of all ranks."""
    return [rank for rank in test.ranks if rank.group == test.ranks[0].group]


def _check_rows(test: PrintedTest, path: Path) -> None:
    if test.has_cpu_times:
        raise BadInput(f"{path} gives CPU times in place of the collective's. Run it without -C 1.")
    truncated_lines = [row.line for row in test.rows if len(row.timings) < 2]
    if truncated_lines or test.headless_row:
        line = truncated_lines[0] if truncated_lines else test.headless_row
        raise BadInput(
            f"{path}{f':{line}' if line else ''} has a row that is cut or mixed with other output. "
            "A row needs its size, its out-of-place figures and its in-place figures."
        )
    if not test.rows:
        raise BadInput(f"{path} has a test with no rows. Give the whole output.")
    if len({(row.type, row.operation) for row in test.rows}) > 1:
        raise BadInput(f"{path} mixes data types or operations. Run it with one -d and one -o.")
    if not any(map(_is_timed, test.rows)):
        raise BadInput(
            f"{path} has only messages too small to divide among the ranks. Raise the largest "
            "size, which is nccl-tests' -e."
        )


def _checked_collective(test: PrintedTest, path: Path, name: str | None) -> str:
    name = name or _infer_collective(test) or collective_in(path.name)
    if not name:
        raise BadInput(
            f"{path} does not say which collective it timed. Add net.collectives=NAME, or name "
            "the file after the program, as in all_gather_perf.log."
        )
    if not _busbw_matches(name, test):
        raise BadInput(
            f"The bus bandwidths in {path} are not those of {name} on {len(test.ranks)} ranks. "
            "Either it timed another collective, or its ranks were not one job."
        )
    return name


def _infer_collective(test: PrintedTest) -> str | None:
    """Older releases do not print the program's name, but the columns and figures may tell it."""
    reduces = test.rows[0].operation not in (None, "", "none")
    if test.rows[0].has_root:
        candidates = ["reduce"] if reduces else ["broadcast", "gather", "scatter"]
    elif reduces:
        candidates = ["all_reduce", "reduce_scatter", "send_receive"]
    else:
        candidates = ["all_gather", "all_to_all"]
    fitting = [name for name in candidates if _busbw_matches(name, test)]
    return fitting[0] if len(fitting) == 1 else None


def _busbw_matches(name: str, test: PrintedTest) -> bool:
    """Whether the printed bus bandwidths follow from the printed sizes and times."""
    factor = bus_factor(name, len(_first_group(test)))
    for row in filter(_is_timed, test.rows):
        timing = row.timings[0]
        shortest, longest = _before_rounding(timing.microseconds)
        gigabytes_per_s = row.size * factor / 1e3
        # Allow 2 per cent, and a little over one unit in the printed busbw's last digit.
        low, high = 0.98 * gigabytes_per_s / longest, 1.02 * gigabytes_per_s / shortest
        if not low - 0.011 <= timing.busbw <= high + 0.011:
            return False
    return True


def _is_timed(row: PrintedRow) -> bool:
    return row.size > 0 and row.timings[0].microseconds > 0


def _row(name: str, nodes: int, ranks: int, groups: int, row: PrintedRow) -> Row:
    factor = bus_factor(name, ranks)
    seconds, in_place = (_seconds(row.size, timing, factor) for timing in row.timings)
    counts = [timing.wrong for timing in row.timings if timing.wrong is not None]
    return row_of(name, nodes, ranks, row.size, seconds).replace(
        in_place_seconds=in_place, wrong=sum(counts) if counts else None, groups=groups
    )


def _seconds(size: int, timing: Timing, factor: float) -> float:
    """The row's time.

    nccl-tests prints a time of 10 s or more with only two significant digits. Such a time is
    narrowed down with the printed bandwidths.
    """
    shortest, longest = _before_rounding(timing.microseconds)
    if longest - shortest <= 1 or not timing.microseconds:
        return float(timing.microseconds) / 1e6
    lows, highs = zip(
        (size / longest / 1e3, size / shortest / 1e3),
        _before_rounding(timing.algbw),
        [busbw / factor for busbw in _before_rounding(timing.busbw)],
        strict=True,
    )
    if max(lows) > min(highs):
        return float(timing.microseconds) / 1e6
    return size / ((max(lows) + min(highs)) / 2 * 1e9)


def _before_rounding(printed: Decimal) -> tuple[float, float]:
    """The lowest and the highest value that would be printed like this."""
    half_digit = Decimal("0.5").scaleb(int(printed.as_tuple().exponent))
    return float(printed - half_digit), float(printed + half_digit)


@dataclass
class Group:
    """Tests of different collectives on the same ranks, which become one point."""

    files: list[str]
    tests: list[ImportedTest]

    @property
    def rows(self) -> list[Row]:
        return [row for test in self.tests for row in test.rows]

    @property
    def collectives(self) -> set[str | None]:
        return {test.collective for test in self.tests}


def imported(
    origin: StudyOrigin, paths: Sequence[Path], collective: str | None, slow: float | None = None
) -> NetResult:
    groups: list[Group] = []
    findings: list[Finding] = []
    for path, name in _display_names(_files(paths)).items():
        try:
            tests = read(path, collective)
        except BadInput as problem:
            if path in paths:
                raise
            findings.append(_skipped_file(problem))  # one file must not stop a whole folder
            continue
        findings += [finding.replace(file=name) for test in tests for finding in test.findings]
        groups += _merged(Group([name], [test]) for test in tests if test.rows or test.failure)
    if not groups:
        where = ", ".join(map(str, paths))
        raise BadInput(f"No test can be read from {where}. {gravest(findings)}".strip())
    groups = _merged(groups)
    rows = [row.replace(point=index) for index, group in enumerate(groups) for row in group.rows]
    points, suspects, of_pairs = list(_points(groups)), [], []
    for pairwise in pairwise_of(list(_pair_tests(groups))):
        diagnosis = diagnose(pairwise, slow or Net().slow)
        suspects += diagnosis.suspects
        of_pairs += diagnosis.findings
        points += matrix_points(pairwise)
    fields = {"rows": rows, "points": points, "findings": of_pairs + findings, "suspects": suspects}
    return NetResult.model_validate(origin.origin_fields() | fields)


def _pair_tests(groups: Sequence[Group]) -> Iterator[PairTest]:
    tests = [test for group in groups for test in group.tests if len(test.hosts) == 2]
    # Old releases do not name a failed test's collective. Use that of the other logs if they agree.
    named = {test.collective for test in tests if test.collective}
    only_collective = named.pop() if len(named) == 1 else None
    for test in tests:
        collective = test.collective or only_collective
        if collective and all(row.nodes == 2 for row in test.rows):
            first, second = sorted(test.hosts)
            failure = test.failure.status if test.failure else None
            yield PairTest((first, second), collective, test.ranks, test.rows, failure)


def _files(paths: Sequence[Path]) -> list[Path]:
    """The files at or under these paths, without duplicates."""
    files: dict[Path, Path] = {}
    for path in paths:
        found = list(islice(_visible_files(path), MAX_FILES + 1)) if path.is_dir() else [path]
        if len(found) > MAX_FILES:
            raise BadInput(f"{path} has over {MAX_FILES:,} files. Give the folder of the logs.")
        if not found:
            raise BadInput(f"{path} has no files.")
        for file in sorted(found):
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _visible_files(folder: Path) -> Iterator[Path]:
    try:
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    except OSError as problem:
        raise BadInput(f"{folder} cannot be read: {problem.strerror}.") from problem
    for entry in entries:
        yield from _visible_files(entry) if entry.is_dir() and not entry.is_symlink() else [entry]


def _display_names(files: list[Path]) -> dict[Path, str]:
    """A file is shown by its name or, if another file has the same name, by its path."""
    uses = Counter(file.name for file in files)
    return {file: as_text(file.name if uses[file.name] == 1 else str(file)) for file in files}


def _skipped_file(problem: BadInput) -> Finding:
    message = as_text(f"Left out: {problem}")
    is_other_file = isinstance(problem, NoTests)
    return warning("not_a_log", message) if is_other_file else error("refused_file", message)


def _merged(groups: Iterable[Group]) -> list[Group]:
    """Merge each group into the first group on the same ranks that has none of its collectives."""
    merged: list[Group] = []
    by_ranks: dict[tuple[object, ...], list[Group]] = {}
    for group in groups:
        first = group.tests[0]
        peers = by_ranks.setdefault((first.ranks, *first.hosts), []) if first.hosts else []
        disjoint = (peer for peer in peers if not peer.collectives & group.collectives)
        if peer := next(disjoint, None):
            peer.files = list(dict.fromkeys(peer.files + group.files))
            peer.tests += group.tests
        else:
            peers.append(group)
            merged.append(group)
    return merged


def _points(groups: list[Group]) -> Iterator[NetPoint]:
    uses: Counter[str] = Counter()
    for group in groups:
        first, (file, *others) = group.tests[0], group.files
        source = f"{file} and {len(others)} more" if others else file
        name = f"{first.ranks} ranks ({source})" if first.ranks else source
        uses[name] += 1
        yield NetPoint(
            name=name if uses[name] == 1 else f"{name} #{uses[name]}",
            nodes=len(first.hosts),
            ranks=first.ranks,
            backend="nccl-tests",
            hosts=first.hosts,
            busbw_bytes_per_s=bus_bandwidth(group.rows),
            fabric=fabric_of(group.rows, "nccl-tests"),
            files=group.files,
            failed_tests=[test.failure for test in group.tests if test.failure],
        )
