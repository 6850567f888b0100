import gzip
import math
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from mlperf_logging.compliance_checker.mlp_parser import parse_file

from trainbench.rules import mllog
from trainbench.rules.mllog import TOKEN, format_line, parse_line, read_log

TEXT = st.text(max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)
EVENTS = st.lists(st.tuples(TEXT, VALUES, st.integers(0, 2**45)), max_size=8)
LINE = format_line("seed", 7, {}, 1).encode()
reusing_files = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def read(tmp_path, content, name="log.txt", **options):
    (tmp_path / name).write_bytes(content)
    return read_log(tmp_path / name, **options)


@reusing_files
@given(
    EVENTS,
    st.sampled_from([b"", b" 0: ", b"[12:00:01] [rank3]:", b"\x1b[1;32m", b"\xff\xfe 10%\r"]),
    st.sampled_from([b"\n", b"\r\n", b"\x1b[0m\n", b"\x1b[m\x1b[K\r\n", b"\r 20%|#\n", b"  \n"]),
    st.sampled_from([1, 7, 100, 2**16]),
    st.booleans(),
)
def test_decoration_changes_nothing(tmp_path, monkeypatch, events, prefix, end, chunk, zipped):
    monkeypatch.setattr(mllog, "CHUNK_BYTES", chunk)
    lines = [format_line(key, value, {}, time).encode()[:-1] for key, value, time in events]
    content = b"".join(b"other output\n" + prefix + line + end for line in lines)
    log = read(tmp_path, gzip.compress(content), "log.gz") if zipped else read(tmp_path, content)
    assert [(event.key, event.value, event.time_ms) for event in log.events] == events
    assert [event.line for event in log.events] == list(range(2, 2 * len(events) + 1, 2))
    assert not log.unreadable_lines
    assert [parse_line(prefix + line + end).key for line in lines] == [key for key, *_ in events]


PIECES = [LINE, LINE[:-1], LINE[:40], LINE[40:], TOKEN, b"\n", b"\r", b"\r\n", b"\xe9", b" ", b"}"]


@settings(max_examples=300, parent=reusing_files)
@given(st.lists(st.sampled_from(PIECES), max_size=12), st.sampled_from([3, 50, 2**16]))
def test_agrees_with_the_official_parser(tmp_path, monkeypatch, pieces, chunk):
    monkeypatch.setattr(mllog, "CHUNK_BYTES", chunk)
    log = read(tmp_path, b"".join(pieces))
    lines, errors = parse_file(tmp_path / "log.txt", "5.1.0")
    assert [event.key for event in log.events] == [line.key for line in lines]
    assert len(log.unreadable_lines) == len(errors)


@pytest.mark.parametrize(
    "record",
    [
        b"[]",
        b"null",
        b'{"key": "seed"}',
        b'{"key": "k", "value": 1, "metadata": {}, "time_ms": "noon"}',
        b'{"key": "k", "value": 1, "metadata": {}, "time_ms": 1' + b"0" * 400 + b"}",
        b"[" * 100_000,
    ],
    ids=range(6),
)
def test_a_garbled_line_is_named(tmp_path, record):
    log = read(tmp_path, LINE + TOKEN + record + b"\n" + LINE)
    assert (len(log.events), log.unreadable_lines) == (2, [2])
    assert parse_line(TOKEN + record) is None


def test_a_diverged_loss_is_a_value(tmp_path):
    assert math.isnan(read(tmp_path, format_line("loss", math.nan, {}, 1).encode()).events[0].value)


@pytest.mark.parametrize("damage", [lambda z: z[:-12], lambda z: z[:20] + z[30:], lambda z: z[2:]])
def test_damaged_gzip_is_a_problem_and_no_crash(tmp_path, damage):
    assert "gzip" in read(tmp_path, damage(gzip.compress(LINE * 99)), "log.gz").problem


@pytest.mark.parametrize(
    ("before", "after", "events", "unreadable"),
    [(b"", LINE, 2, []), (TOKEN, b"\n", 1, [1]), (TOKEN, LINE, 2, [])],
    ids=["prefix", "record", "both"],
)
def test_a_huge_line_takes_little_memory(tmp_path, before, after, events, unreadable):
    (tmp_path / "log").write_bytes(before + b"x" * 2**25 + after + LINE)
    tracemalloc.start()
    log = read_log(tmp_path / "log")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(log.events), log.unreadable_lines) == (events, unreadable)
    assert peak < 2**23


def test_only_the_keys_asked_for_are_kept_and_only_up_to_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(mllog, "MAX_EVENTS", 3)
    noise = (format_line("loss", 1, {}, 1) + format_line("cache_clear", True, {}, 1)).encode() * 9
    keys = {"seed", "cache_clear"}
    log = read(tmp_path, noise + LINE, keys=keys)
    assert ([event.key for event in log.events], log.problem) == (["cache_clear", "seed"], None)
    assert "more than 3" in read(tmp_path, LINE * 4, keys=keys).problem
