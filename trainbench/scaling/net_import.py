"""The result of `net --from`: files and folders of nccl-tests' output, gathered into points."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from trainbench.audit.discovery import as_text
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, error, gravest, warning
from trainbench.network import nccl_tests
from trainbench.network.nccl_output import NoTests
from trainbench.network.nccl_tests import ImportedTest
from trainbench.network.spec import Row, bus_bandwidth
from trainbench.scaling.net_result import NetPoint, NetResult
from trainbench.scaling.plan import Heading

MAX_FILES = 10_000  # in one folder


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


def imported(heading: Heading, paths: Sequence[Path], collective: str | None) -> NetResult:
    groups: list[Group] = []
    findings: list[Finding] = []
    for path, name in _named(_files(paths)).items():
        try:
            tests = nccl_tests.read(path, collective)
        except BadInput as refusal:
            if path in paths:
                raise
            findings.append(_left_out(refusal))  # one file must not stop a whole folder
            continue
        findings += [finding.replace(file=name) for test in tests for finding in test.findings]
        groups += _merged(Group([name], [test]) for test in tests if test.rows or test.failure)
    if not groups:
        where = ", ".join(map(str, paths))
        raise BadInput(f"No test can be read from {where}. {gravest(findings)}".strip())
    groups = _merged(groups)
    rows = [row.replace(point=index) for index, group in enumerate(groups) for row in group.rows]
    fields = {"rows": rows, "points": list(_points(groups)), "findings": findings}
    return NetResult.model_validate(heading.heading() | fields)


def _files(paths: Sequence[Path]) -> list[Path]:
    """Each file once, with a folder standing for all that lies under it."""
    files: dict[Path, Path] = {}
    for path in paths:
        found = list(islice(_visible_files(path), MAX_FILES + 1)) if path.is_dir() else [path]
        if len(found) > MAX_FILES:
            raise BadInput(f"{path} holds over {MAX_FILES:,} files. Give the folder of the logs.")
        if not found:
            raise BadInput(f"{path} holds no files.")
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


def _named(files: list[Path]) -> dict[Path, str]:
    """A file goes by its name or, if another has the same name, by its path."""
    uses = Counter(file.name for file in files)
    return {file: as_text(file.name if uses[file.name] == 1 else str(file)) for file in files}


def _left_out(refusal: BadInput) -> Finding:
    message = as_text(f"Left out: {refusal}")
    is_other_file = isinstance(refusal, NoTests)
    return warning("not_a_log", message) if is_other_file else error("refused_file", message)


def _merged(groups: Iterable[Group]) -> list[Group]:
    """Each group joins the first one on the same ranks that has none of its collectives."""
    merged: list[Group] = []
    by_ranks: dict[tuple[object, ...], list[Group]] = {}
    for group in groups:
        first = group.tests[0]
        peers = by_ranks.setdefault((first.ranks, *first.hosts), []) if first.hosts else []
        if peer := next((one for one in peers if not one.collectives & group.collectives), None):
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
            files=group.files,
            failed_tests=[test.failure for test in group.tests if test.failure],
        )
