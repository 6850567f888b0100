"""The files that a series' runs were seen to read, beyond those that the search by names found.

The nodes cannot tell which program opened a file, and an editor or `grep` may have. So a read alone
never counts against a series. What counts is a file that the runs read, and that then changed.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainbench.config.named_files import is_script, is_script_or_settings
from trainbench.core.findings import Finding
from trainbench.data.cache import Prepared
from trainbench.launch.nodes import Failure
from trainbench.rules.result import Inputs
from trainbench.series import file_watch
from trainbench.series.attempt import Attempt, Reads, finished
from trainbench.series.file_watch import NodeReport, WatchRequest
from trainbench.series.pool import TrainingPool

UNKNOWN = "changed during the run"  # in place of the fingerprint of what the run had read


class SeriesInputs:
    """What the attempts of one series have read, told apart from what they have written."""

    def __init__(self, attempts: list[Attempt]) -> None:
        self.runs = [attempt.reads for attempt in finished(attempts) if attempt.reads]
        self._all = [attempt.reads for attempt in attempts if attempt.reads]
        self._outputs = {name for reads in self._all for name in reads.outputs}
        if len(self.runs) > 1:  # a person edits a file once, and a command writes it in every run
            self._outputs |= set.intersection(*(set(reads.written) for reads in self.runs))
        self._versions: defaultdict[str, list[str]] = defaultdict(list)
        for reads in self.runs:
            for name in reads.files:
                if not self.is_output(name):
                    self._versions[name].append(reads.files[name])

    def is_output(self, name: str) -> bool:
        return _is_among(name, self._outputs)

    def latest(self) -> dict[str, str]:
        return {name: versions[-1] for name, versions in sorted(self._versions.items())}

    def of_every_run(self) -> dict[str, str]:
        count, latest = len(self.runs), self.latest()
        return {name: latest[name] for name in latest if len(self._versions[name]) == count}

    def summary(self) -> Inputs | None:
        if not self.runs:
            return None
        read = {name for reads in self.runs for name in reads.files}
        return Inputs(
            files=self.latest(),
            of_every_run=list(self.of_every_run()),
            outputs=sorted(name for name in self._outputs if name in read or name.endswith("/")),
            is_complete=len(self.runs) > 1 and all(reads.is_complete for reads in self.runs),
        )

    def edited(self) -> set[str]:
        """Every run loads its code. A script that only some runs read was opened by its author."""
        always = self.of_every_run()
        return {
            name
            for name, versions in self._versions.items()
            if len(set(versions)) > 1 and (name in always or not is_script(Path(name)))
        }

    def added(self) -> set[str]:
        """The files that appeared during the series, and that every run has read since."""
        written = {name for reads in self._all for name in reads.written}
        return {
            name
            for index, reads in enumerate(self.runs)
            for name in set(reads.added) - written
            if index and len(self._versions.get(name, ())) == len(self.runs) - index
        }

    def missing(self) -> set[str]:
        return {name for reads in self.runs for name in reads.missing if not self.is_output(name)}

    def notes(self) -> Iterator[Finding]:
        if not all(reads.is_complete for reads in self.runs):
            message = (
                "Not every file that the runs read could be watched, so an edit to one may have "
                "gone unnoticed. Keep large trees out of the working directory."
            )
            yield Finding(level="note", code="unwatched_files", message=message)


def differing_inputs(ours: Inputs | None, theirs: Inputs | None) -> set[str]:
    """The files by which two series differ."""
    if not (ours and theirs):
        return set()
    shared = ours.files.keys() & theirs.files.keys()
    always = {*ours.of_every_run} & {*theirs.of_every_run}
    names = {name for name in shared if name in always or not is_script(Path(name))}
    names = {name for name in names if ours.files[name] != theirs.files[name]}
    if ours.is_complete and theirs.is_complete:
        names |= _read_only_by(ours, theirs) | _read_only_by(theirs, ours)
    outputs = {*ours.outputs, *theirs.outputs}
    return {name for name in names if not _is_among(name, outputs)}


def _is_among(name: str, outputs: set[str]) -> bool:
    """An output that ends in a slash is a folder, and stands for everything in it."""
    return not outputs.isdisjoint([name, *(f"{folder}/" for folder in Path(name).parents)])


def _read_only_by(ours: Inputs, theirs: Inputs) -> set[str]:
    """The settings and data that each of our runs read, and that the other series did without."""
    contents = set(theirs.files.values())
    groups = {(path.parent, path.suffix) for path in map(Path, theirs.files)}
    names = set()
    for name in set(ours.of_every_run) - theirs.files.keys():
        path = Path(name)
        is_moved = ours.files[name] in contents
        # Runs that train for longer read more shards of the same data.
        is_shard = (path.parent, path.suffix) in groups and not is_script_or_settings(path)
        # A script is loaded through other code, and a change there shows by itself.
        if not (is_moved or is_shard or is_script(path)):
            names.add(name)
    return names


class InputWatch:
    """Has the nodes watch one attempt, and keeps what they saw in `reads`."""

    def __init__(self, pool: TrainingPool, earlier: list[Attempt], data: Prepared | None) -> None:
        self.reads: Reads | None = None
        self._pool, self._earlier = pool, SeriesInputs(earlier)
        self._series_started = min(
            (one.started.timestamp() for one in finished(earlier)), default=0
        )
        self._data_folder = data.folder if data else None
        self._expected = self._earlier.of_every_run()
        self._before = self.fingerprints(self._expected)

    def fingerprints(self, names: Iterable[str]) -> dict[str, str]:
        """What the files hold now, on the first node that has each."""
        request = self._request()
        if not (request and (names := sorted(names))):
            return {}
        function = f"{file_watch.__name__}:fingerprints"
        answers = self._pool.nodes().call(function, request.replace(names=names))
        return {name: found[name] for found in reversed(answers) for name in found}

    def changes(self, *, resuming: bool) -> tuple[set[str], set[str]]:
        """The edited and the missing files that must keep this attempt from starting."""
        # One run is too little evidence to give up a place in the queue. The result has the rest.
        if not resuming and len(self._earlier.runs) < 2:
            return set(), set()
        edited = {name for name, now in self._before.items() if now != self._expected[name]}
        if not resuming:  # the command itself may have written a file that is no script
            edited = {name for name in edited if is_script(Path(name))}
        return edited, self._expected.keys() - self._before.keys()

    @contextmanager
    def watching(self) -> Iterator[None]:
        request, nodes = self._request(), self._pool.nodes()
        if not request:
            yield
            return
        nodes.call(f"{file_watch.__name__}:start", request)
        try:
            yield
        except Failure:
            with suppress(Failure):  # a failed attempt may leave a cache that later ones read
                if nodes.all_answer:
                    self._collect()
            raise
        self._collect()

    def _request(self) -> WatchRequest | None:
        """None for our own workloads, which read only their data set, and for plans of format 1."""
        benchmark = self._pool.config.benchmark
        if not benchmark.user_files:
            return None
        return WatchRequest(
            user_files=benchmark.user_files,
            outputs=benchmark.output_patterns,
            data_folder=self._data_folder,
            series_started=self._series_started,
        )

    def _collect(self) -> None:
        answers = self._pool.nodes().call(f"{file_watch.__name__}:stop")
        reports = [NodeReport.model_validate(answer) for answer in answers]
        read = {name: report.read[name] for report in reversed(reports) for name in report.read}
        written = {name for report in reports for name in report.written}
        first = {name for report in reports for name in report.written_first}
        recent = {name for report in reports for name in report.recent}
        known = self._earlier.latest().keys()
        generated = first - known
        # The user may yet edit generated settings, so they stay inputs for the runs that follow.
        outputs = {name for name in generated if not is_script_or_settings(Path(name))}
        outputs |= {name for report in reports for name in report.outputs}
        for name in (read.keys() & written) - first:
            read[name] = self._before.get(name, UNKNOWN)
        own = self._pool.config.benchmark.user_files
        assert own
        # Data that depends on the seed may be new in every run. Its folder's listing covers it.
        added = {
            name
            for name in recent - known
            if is_script_or_settings(Path(name)) or Path(name).name in own.wanted
        }
        self.reads = Reads(
            files={name: read[name] for name in sorted(read.keys() - generated)},
            written=sorted(written - outputs),
            outputs=sorted(outputs),
            added=sorted(added),
            missing=sorted(self._expected.keys() - self._before.keys()),
            is_complete=all(report.is_complete for report in reports),
        )
