"""Choosing the RCP table that a new series pins."""

from contextlib import suppress
from pathlib import Path

from trainbench.config.schema import Config
from trainbench.data.cache import cache_root
from trainbench.errors import BadInput
from trainbench.models import Stored, digest
from trainbench.rules.rcp_table import RcpTable
from trainbench.rules.result import Finding, warning
from trainbench.series.plan import VersionedTable
from trainbench.tracking.rcps import Line, RcpStore, current, shipped_tables
from trainbench.tracking.store import StoreUnavailable, open_store

SHORTEST_HASH = 8


class LastSeen(Stored):
    tables: list[VersionedTable]


def choose_rcp(config: Config, uri: str | None) -> tuple[VersionedTable | None, list[Finding]]:
    """From the store at `uri` or, if that fails, from what is known without it."""
    benchmark = config.benchmark
    line = benchmark.rcp_subject, benchmark.name if benchmark.ruleset else None
    if not uri or config.benchmark.division == "open" or _names_a_file(config):
        return choose_rcp_offline(config, uri), []
    try:
        with open_store(uri) as client:
            tables = RcpStore(client).tables(*line)
    except StoreUnavailable as error:
        known = (
            "the copy last read from it" if _memory(uri, line).exists() else "the bundled tables"
        )
        message = f"{error} The RCP was looked up in {known} instead."
        return choose_rcp_offline(config, uri), [warning("rcp_store", message)]
    remember(uri, line, tables)
    return (pick(tables, config.rcp) if config.rcp else current(tables)), []


def choose_rcp_offline(config: Config, uri: str | None) -> VersionedTable | None:
    benchmark = config.benchmark
    line = benchmark.rcp_subject, benchmark.name if benchmark.ruleset else None
    if config.benchmark.division == "open":
        return None
    if _names_a_file(config):
        return _from_file(Path(str(config.rcp)), benchmark.rcp_subject)
    tables = list(shipped_tables(*line))
    if uri and _memory(uri, line).exists():
        tables += LastSeen.load(_memory(uri, line)).tables
    return pick(tables, config.rcp) if config.rcp else current(tables)


def _names_a_file(config: Config) -> bool:
    return str(config.rcp).endswith(".json")


def pick(tables: list[VersionedTable], wanted: str) -> VersionedTable:
    for found in tables:
        by_hash = len(wanted) >= SHORTEST_HASH and found.digest.startswith(wanted)
        if by_hash or str(found.version) == wanted.removeprefix("v"):
            return found
    raise BadInput(
        f"No RCP table for this model, data and target has the version or hash {wanted}. "
        "See `trainbench rcp list`."
    )


def remember(uri: str, line: Line, tables: list[VersionedTable]) -> None:
    """So that a server which is down later does not cost a series its RCP check."""
    with suppress(OSError):
        _memory(uri, line).parent.mkdir(parents=True, exist_ok=True)
        LastSeen(tables=tables).save(_memory(uri, line))


def _memory(uri: str, line: Line) -> Path:
    return cache_root() / "rcp" / f"{digest([uri, line])[:16]}.json"


def _from_file(path: Path, subject: str) -> VersionedTable:
    if not path.is_file():
        raise BadInput(f"The RCP table {path} does not exist.")
    table = RcpTable.load(path)
    if table.subject != subject:
        raise BadInput(f"{path} was made for another model, data set or target. Drop rcp=.")
    return VersionedTable(table=table, digest=table.digest, origin="file")
