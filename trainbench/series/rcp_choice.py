"""Choosing the RCP table that a new series is checked against."""

from contextlib import suppress
from pathlib import Path

from trainbench.config.identity import Identity, files_hint, identity_of
from trainbench.config.schema import Config
from trainbench.core.errors import BadInput
from trainbench.core.findings import Finding, warning
from trainbench.core.models import Stored, digest
from trainbench.data.cache import cache_root
from trainbench.rules.rcp_table import RcpTable, VersionedTable
from trainbench.tracking.rcps import RcpStore, TableKey, current, shipped_tables
from trainbench.tracking.store import StoreUnavailable, open_store

SHORTEST_HASH = 8


class CachedTables(Stored):
    """The versions of a table as they were last read from a tracking store."""

    tables: list[VersionedTable]


def choose_rcp(config: Config, uri: str | None) -> tuple[VersionedTable | None, list[Finding]]:
    """The table for a new series, from the tracking store at `uri` if that can be reached."""
    if not uri or config.benchmark.division == "open" or _names_a_file(config):
        return choose_rcp_offline(config, uri), []
    tables, findings = _stored_tables(config, uri)
    return _table_for_series(tables, config), findings


def choose_rcp_offline(config: Config, uri: str | None) -> VersionedTable | None:
    """The table for a new series, without opening the tracking store."""
    if config.benchmark.division == "open":
        return None
    if _names_a_file(config):
        return _from_file(Path(str(config.rcp)), identity_of(config))
    return _table_for_series(_offline_tables(config, uri), config)


def current_table(config: Config, uri: str | None) -> VersionedTable | None:
    """The table that new reference runs are added to, whatever their division and batch size.

    It is the one that `rcp=` names, or else the benchmark's newest.
    """
    if _names_a_file(config):
        return _from_file(Path(str(config.rcp)), identity_of(config))
    tables = _stored_tables(config, uri)[0] if uri else _offline_tables(config, uri)
    return pick(tables, config.rcp) if config.rcp else current(tables)


def pick(tables: list[VersionedTable], wanted: str) -> VersionedTable:
    """The table with that version number, or with a hash that starts like that."""
    for found in tables:
        has_hash = len(wanted) >= SHORTEST_HASH and found.digest.startswith(wanted)
        if has_hash or str(found.version) == wanted.removeprefix("v"):
            return found
    raise BadInput(
        f"No RCP table for this model, data and target has the version or hash {wanted}. "
        "See `trainbench rcp list`."
    )


def remember(uri: str, key: TableKey, tables: list[VersionedTable]) -> None:
    """Cache the tables on disk, so that a series still gets its RCP check if the server is down."""
    path = _cache_file(uri, key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        CachedTables(tables=tables).save(path)


def _table_for_series(tables: list[VersionedTable], config: Config) -> VersionedTable | None:
    """An official benchmark uses the user's own table only above the official batch sizes."""
    if config.rcp:
        return pick(tables, config.rcp)
    official = current(found for found in tables if found.origin == "official")
    if official and (config.benchmark.global_batch_size or 0) <= max(official.table.batch_sizes):
        return official
    return current(tables)


def _stored_tables(config: Config, uri: str) -> tuple[list[VersionedTable], list[Finding]]:
    """Read all versions of the benchmark's table, from the cache if the tracking store fails."""
    identity = identity_of(config)
    key, format_1_key = _keys(config)
    try:
        with open_store(uri) as client:
            store = RcpStore(client)
            is_adopted = store.adopt(identity.format_1_subject, identity.subject)
            tables = store.tables(store.stored_subject(identity.subject), key.benchmark)
    except StoreUnavailable as error:
        source = "the copy last read from it" if _cached(config, uri) else "the bundled tables"
        message = f"{error} The RCP was looked up in {source} instead."
        return _offline_tables(config, uri), [warning("rcp_store", message)]
    remember(uri, key, tables)
    if format_1_key != key:
        with suppress(OSError):
            _cache_file(uri, format_1_key).unlink()
    if not (is_adopted and identity.files):
        return tables, []
    message = (
        "The RCP table comes from trainbench 0.2.0, which did not record the files behind a "
        "benchmark. From now on it is tied to them as they are today."
    )
    return tables, [warning("rcp_adopted", message)]


def _offline_tables(config: Config, uri: str | None) -> list[VersionedTable]:
    key, _ = _keys(config)
    return [*shipped_tables(*key), *(_cached(config, uri) if uri else [])]


def _keys(config: Config) -> tuple[TableKey, TableKey]:
    """The key of the benchmark's table, and the key under which 0.2.0 stored it."""
    identity = identity_of(config)
    name = config.benchmark.name if config.benchmark.ruleset else None
    return TableKey(identity.subject, name), TableKey(identity.format_1_subject, name)


def _cached(config: Config, uri: str) -> list[VersionedTable]:
    for key in _keys(config):
        if (path := _cache_file(uri, key)).exists():
            return CachedTables.load(path).tables
    return []


def _cache_file(uri: str, key: TableKey) -> Path:
    return cache_root() / "rcp" / f"{digest([uri, list(key)])[:16]}.json"


def _names_a_file(config: Config) -> bool:
    return str(config.rcp).endswith(".json")


def _from_file(path: Path, identity: Identity) -> VersionedTable:
    if not path.is_file():
        raise BadInput(f"The RCP table {path} does not exist.")
    table = RcpTable.load(path)
    if not identity.has_subject(table.subject):
        raise BadInput(
            f"{path} was made for another model, data set or target.{files_hint(identity)}"
        )
    return VersionedTable(table=table, digest=table.digest, origin="file")
