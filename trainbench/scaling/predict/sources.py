"""Gathering measurements from whatever the user has: tables, studies, `bench` and sweeps."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, warning
from trainbench.report.text import plural
from trainbench.scaling.predict.setup import Case, Measurement, Network
from trainbench.scaling.predict.table import read_step_times

if TYPE_CHECKING:
    from trainbench.jobs.job import Job
    from trainbench.network.result import NetResult
    from trainbench.scaling.bench.result import BenchResult

TABLE_SUFFIXES = (".csv", ".tsv")
NCCL_TESTS_MARK, SNIFFED_BYTES = b"busbw", 2**20  # the header of every nccl-tests table has this


class Sweep(NamedTuple):
    name: str
    between: Network
    inside: Network
    ranks_per_node: int  # in the test that measured `between`


@dataclass
class Sources:
    measurements: list[Measurement] = field(default_factory=list)
    asked: list[tuple[str, Case]] = field(default_factory=list)  # a table's rows without a time
    sweeps: list[Sweep] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    has_only_tables: bool = True  # apart from sweeps


def read_sources(paths: Sequence[Path]) -> Sources:
    """Read every path. Jobs that measured no network are taken to have run on the first sweep's."""
    found, nccl_logs = Sources(), []
    for path in dict.fromkeys(paths):
        if not path.exists():
            raise BadInput(f"{path} does not exist.")
        if path.is_file() and _is_table(path):
            for name, case, seconds in read_step_times(path, found.findings.append):
                if seconds:
                    found.measurements.append(Measurement(name, case, seconds, table=str(path)))
                else:
                    found.asked.append((name, case))
        elif jobs := _jobs_at(path):
            for job in jobs:
                _read_job(job, found)
        else:
            nccl_logs.append(path)
    if nccl_logs:
        from trainbench.network.nccl_tests import imported
        from trainbench.scaling.plan import StudyOrigin

        result = imported(StudyOrigin(overrides=[]), nccl_logs, None)
        found.sweeps.append(_swept(result, ", ".join(map(str, nccl_logs))))
    if not found.measurements:
        why = "".join(f" {one.file}: {one.message}" for one in found.findings[:1])
        raise BadInput(
            "There is no measured step time to fit. Give a study of `scale`, a result of `bench`, "
            f"or a table whose column step_s has values.{why}"
        )
    _drop_partial_bandwidths(found)
    between = Network()
    for sweep in found.sweeps:
        between = between.or_else(sweep.between)
    inside = next((sweep.inside for sweep in found.sweeps if any(sweep.inside)), Network())

    def on_swept_fabric(case: Case) -> Case:
        return Case(case.setup, case.network.or_else(between))

    found.asked = [(name, on_swept_fabric(case)) for name, case in found.asked]
    found.measurements = [
        one._replace(case=on_swept_fabric(one.case), inside=one.inside.or_else(inside))
        for one in found.measurements
    ]
    return found


def _drop_partial_bandwidths(found: Sources) -> None:
    """NCCL uses the adapters near its GPUs, so a sweep on some of them may miss the others."""
    setups = (one.case.setup for one in found.measurements)
    gpus = max((setup.gpus_per_node for setup in setups if not setup.on_cpu), default=1)
    for index, sweep in enumerate(found.sweeps):
        if sweep.between.bytes_per_s and sweep.ranks_per_node < gpus:
            message = (
                f"This sweep used {plural(sweep.ranks_per_node, 'GPU')} per node and the jobs "
                f"{gpus}, so it may have missed some adapters. Its bandwidth is not used. "
                f"Give a sweep with {gpus} GPUs per node."
            )
            found.findings.append(warning("partial_sweep", message, sweep.name))
            found.sweeps[index] = sweep._replace(between=sweep.between._replace(bytes_per_s=None))


def _is_table(path: Path) -> bool:
    if path.suffix.lower() in TABLE_SUFFIXES:
        return True
    with path.open("rb") as file:
        start = file.read(SNIFFED_BYTES)
    return NCCL_TESTS_MARK not in start and not _jobs_at(path)


def _jobs_at(path: Path) -> list["Job[Any]"]:
    """The jobs in a folder, or the job whose result a JSON file is."""
    from trainbench.jobs.kinds import jobs_under, kind_at

    if path.is_dir():
        return list(jobs_under(path))
    kind = kind_at(path.parent) if path.suffix == ".json" else None
    return [kind(path.parent)] if kind else []


def _read_job(job: "Job[Any]", found: Sources) -> None:
    from trainbench.network.result import NetResult
    from trainbench.scaling.bench.result import BenchResult
    from trainbench.scaling.predict.describe import measurement_of
    from trainbench.scaling.result import ScaleResult

    result, folder = job.result() if job.has_result() else None, job.path.name
    points: list[tuple[str, Measurement | None]]
    if isinstance(result, NetResult):
        found.sweeps.append(_swept(result, str(job.path)))
        return
    if isinstance(result, ScaleResult):
        points = [(point.name, measurement_of(point)) for point in result.points]
    elif isinstance(result, BenchResult):
        points = list(_bench_points(result))
    else:
        message = "It is not a result of `scale`, `bench` or `net`."
        found.findings.append(warning("left_out", message, str(job.path)))
        return
    found.has_only_tables = False
    for name, one in points:
        name = f"{folder} {name}".strip()
        if one:
            found.measurements.append(one._replace(name=name))
        else:
            message = "It has no step time, or its collectives are not known."
            found.findings.append(warning("left_out", message, name))


def _bench_points(result: "BenchResult") -> Iterator[tuple[str, Measurement | None]]:
    from trainbench.scaling.predict.describe import log_error_of, rcp_curve, setup_of

    for point in result.points:
        if point.step_seconds and not point.is_trial:
            setup = setup_of(point.config, point.system, point.parameters)
            curve = rcp_curve(point.config) if point.projected_seconds else ()
            log_error = log_error_of(point.launch_seconds)
            one = Measurement(point.name, Case(setup), point.step_seconds, log_error, curve=curve)
            yield point.name, one if setup.shape or setup.parameters else None


def _swept(result: "NetResult", name: str) -> Sweep:
    """The typical links of a sweep: inside a node, and between the most of its fullest nodes."""
    from trainbench.scaling.predict.describe import networks_of

    found = [
        ((point.ranks // point.nodes, point.nodes), *networks_of(result.fabric(index)))
        for index, point in enumerate(result.points)
    ]
    most = max((size for size, between, _ in found if between.bytes_per_s), default=(0, 0))
    return Sweep(
        name,
        _typical(between for size, between, _ in found if size == most),
        _typical(inside for _, _, inside in found),
        ranks_per_node=most[0],
    )


def _typical(networks: Iterable[Network]) -> Network:
    known = [list(filter(None, values)) for values in zip(*networks, strict=True)]
    return Network(*(median(values) if values else None for values in known))
