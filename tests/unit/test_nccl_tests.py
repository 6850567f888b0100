"""`net --from` on the output of nccl-tests: made-up files, and 606 published logs."""

import json
import re
from collections import Counter
from contextlib import suppress
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SHARED, require, unpacked
from support.nccl_output import CRASH, output, until

from trainbench import api
from trainbench.core.errors import BadInput
from trainbench.network import nccl_tests
from trainbench.scaling.plan import StudyOrigin

DEBUG = "10-0-0-1:1:1 [0] NCCL INFO Trees 1 2.5 3.5 0\n"


def without(marker, text):
    return "".join(line for line in text.splitlines(keepends=True) if marker not in line)


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def json_output(gpus=1):
    """The same test as `output`, as -J writes it with so many GPUs in each process."""

    def timing(size, time):
        rate = size / time / 1e3
        return {"time": time, "alg_bw": rate, "bus_bw": 1.5 * rate, "nwrong": 0.0}

    devices = [{"rank": rank, "group": 0, "hostname": "aabb"[rank]} for rank in range(0, 4, gpus)]
    results = [
        {"size": size, "type": "float", "redop": "sum", "root": "    -1"}
        | {"out_of_place": timing(size, time), "in_place": timing(size, time / 2)}
        for size, time in ((8, 20.0), (2**30, 1e4))
    ]
    return json.dumps(
        {
            "version": 2,
            "args": ["/opt/gather/all_reduce_perf_mpi"],
            "config": {"nthreads": 1, "ngpus": gpus, "devices": devices},
            "results": results,
            "out_of_bounds": {"count": 0, "okay": "true"},
            "errors": ["a harmless warning"],
        }
    )


def read(folder, text, name="log.txt"):
    (folder / name).write_bytes(text.encode())
    return nccl_tests.read(folder / name)


def imported(*paths):
    return nccl_tests.imported(StudyOrigin(overrides=[]), paths, None)


def assert_is_the_usual_test(test):
    assert (test.hosts, [row.bytes for row in test.rows]) == (["a", "b"], [8, 2**30])
    row = test.rows[1]
    assert (row.collective, row.nodes, row.ranks, row.wrong) == ("all_reduce", 2, 4, 0)
    assert (row.seconds, row.in_place_seconds) == (0.01, 0.005)
    assert row.busbw_bytes_per_s == pytest.approx(161.06e9, rel=1e-4)


SAVED = {
    "plain": output(),
    "unnamed": output(named=False),
    "windows": "\ufeff" + output().replace("\n", "\r\n"),
    "old columns": output(named=False).replace("      -1", "").replace(" Group  0", ""),
    "no hashes": output().replace("#", ""),
    "no settings": without("nThread", output()),
    "coloured": prefixed("\x1b[32m", output()),
    "statistics": output(wrong="0 9.5 100001 99999.5 1.25"),
    "timestamp column": re.sub(r"(?m)(float.*)$", r"\1  2026-01-02 03:04:05", output()),
    "docker": "".join(json.dumps({"log": f"{line}\n"}) + "\n" for line in output().splitlines()),
    "json": json_output(),
    "json formatted anew": json.dumps(dict(reversed(json.loads(json_output()).items())), indent=2),
    "json of two GPUs a process": json_output(gpus=2),
}


@pytest.mark.parametrize("way", SAVED)
def test_output_is_read_however_it_was_saved(tmp_path, way):
    (test,) = read(tmp_path, SAVED[way])
    assert_is_the_usual_test(test)


PREFIXES = ["", "0: ", " 0: ", "[1,0]<stdout>:", "2026-01-02T03:04:05.678Z ", "[ 12.50] ", "> "]
PREFIXES += ["[pod/launcher-0/mpi] ", "Jan  2 03:04:05 a job[7]: ", "17\t", "12.5 "]


@given(st.lists(st.sampled_from(PREFIXES), max_size=2), st.sampled_from(["", "\n", DEBUG, None]))
def test_prefixes_and_output_inside_a_row_change_nothing(tmp_path_factory, prefixes, between):
    prefix = "".join(prefixes)
    text = prefixed(prefix, output(cut=prefix if between is None else between))
    (test,) = read(tmp_path_factory.getbasetemp(), text)
    assert_is_the_usual_test(test)


@given(st.sampled_from([output(), json_output()]), st.data())
def test_a_file_cut_anywhere_gives_all_rows_or_a_failure(tmp_path_factory, text, data):
    start = text.index("config" if text.startswith("{") else "nThread")
    end = data.draw(st.integers(start, len(text)))
    (test,) = read(tmp_path_factory.getbasetemp(), text[:end])
    if test.failure:
        assert (test.failure.status, test.collective, test.rows) == ("unfinished", "all_reduce", [])
    else:
        assert_is_the_usual_test(test)


@given(st.sampled_from([output(), json_output()]), st.data())
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, text, data):
    start = data.draw(st.integers(0, len(text)))
    noise = data.draw(st.text('0123456789.e+- \n"[]{},N/A', max_size=6))
    with suppress(BadInput):
        damaged = text[:start] + noise + text[start + data.draw(st.integers(0, 12)) :]
        for test in read(tmp_path_factory.getbasetemp(), damaged):
            assert test.findings or test.rows
            assert all(row.seconds > 0 for row in test.rows)


@given(st.floats(1e7, 1e9))
def test_a_time_with_two_digits_is_narrowed_down_by_the_bandwidths(tmp_path_factory, time):
    (test,) = read(tmp_path_factory.getbasetemp(), output(last=time))
    assert test.rows[-1].seconds == pytest.approx(time / 1e6, rel=0.1)
    assert test.rows[-1].busbw_bytes_per_s == pytest.approx(1.5e6 * 2**30 / time, abs=5e6)


@pytest.mark.parametrize(
    ("name", "collective"),
    {
        "all_gather_run1.txt": "all_gather",
        "2026-nccl-AllGather.8n.log": "all_gather",
        "ncclReduceScatter.log": "reduce_scatter",
        "job 7 all-to-all.out": "all_to_all",
        "sendrecv_perf_mpi": "send_receive",
        "small_reduce.log": "reduce",
        "alltoallv_perf": None,
        "gathered.log": None,
        "allgather_vs_alltoall.log": None,
    }.items(),
)
def test_the_collective_is_found_anywhere_in_a_name(name, collective):
    assert nccl_tests.collective_in(name) == collective


def test_an_unnamed_test_is_named_by_what_stands_around_it(tmp_path):
    unnamed = output(named=False, op="none", factor=0.75)
    text = f"+ srun ./alltoall_perf -e 1G\n{unnamed}./alltoall_perf(+0x1f)[0x55]\n{unnamed}"
    text += f"{unnamed}# Collective test concluded: alltoall_perf\n{output(named=False)}"
    found = [test.collective for test in read(tmp_path, text, "allgather_2.log")]
    assert found == ["all_to_all", "all_gather", "all_to_all", "all_reduce"]


@pytest.mark.parametrize(
    ("failed", "status", "said"),
    [
        (until("float", output()) + CRASH, "crashed", 'on a, b crashed with "b: Test NCCL fail'),
        (output().partition(" 10000.0")[0] + CRASH, "crashed", "as far as 8 B"),
        (until("float", output()) + "a: Test timeout (60s) x.cu:1\n", "crashed", "timeout (60s)"),
        (until("float", output()), "unfinished", "all_reduce test on a, b did not finish"),
        (until("Rank", output()), "unfinished", "all_reduce test did not finish"),
        (until("Out of", output()), "unfinished", "as far as 1 GiB"),
    ],
)
@pytest.mark.parametrize("place", [0, 1])
def test_a_failed_test_is_named_and_the_other_is_read(tmp_path, failed, status, said, place):
    tests = read(tmp_path, output() + failed if place else failed + output())
    (finding,) = tests[place].findings
    assert (finding.level, finding.code, tests[place].rows) == ("error", f"{status}_test", [])
    assert said in finding.message and finding.line == 1 + place * output().count("\n")
    assert_is_the_usual_test(tests[1 - place])


def test_a_crash_before_any_header_is_a_failed_test(tmp_path):
    finished, failed = read(tmp_path, output() + CRASH)
    assert_is_the_usual_test(finished)
    assert (failed.collective, failed.failure.status) == (None, "crashed")


@pytest.mark.parametrize(
    ("column", "footer", "count"), [("3e+00", 6, 6), ("1.5e+06", 1, 3_000_000)]
)
def test_wrong_values_are_counted_and_are_no_crash(tmp_path, column, footer, count):
    text = output(wrong=column).replace("0 OK", f"{footer} FAILED")
    (test,) = read(tmp_path, text + " .. b pid 2: Test failure common.cu:7\n")
    assert (test.rows[-1].wrong, test.findings[0].code) == (count, "wrong_values")


def test_whatever_is_left_out_is_named(tmp_path):
    known, unknown = read(tmp_path, output() + output(program="hypercube"))
    assert known.findings[0].message.startswith("Left out 1 of the rows")
    assert not unknown.rows and "hypercube_perf is left out" in unknown.findings[0].message


def interleaved(*texts):
    return "\n".join(
        line for same in zip(*map(str.splitlines, texts), strict=True) for line in same
    )


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (output("a", factor=0), "one rank"),
        (output("aaaa") + output("bbbb"), "one job for each host"),
        (interleaved(output("aaaa"), output("bbbb")), "several jobs at once"),
        (output().replace("Rank  2", "Rank  0"), "the same rank"),
        (without("Rank  1", output()), "lists 3 of 4 ranks"),
        (without("Rank", output()), "lacks the lines under"),
        (output(factor=0), "not one job"),
        (output(named=False, op="none", factor=0.75), "which collective"),
        (output().replace("Rank  3 Group  0", "Rank  3 Group  1"), "groups"),
        ("nothing", "no results"),
        ('{"args": ["train.py"]}', "no results"),
        (output().replace("float", " int8", 2), "mixes data types"),
        (output().replace(" 10000.0", " ..."), "log.txt:13 has a row that is cut"),
        (output().replace("268435456     float", ""), "log.txt:13 has a row that is cut"),
        (output().replace("time", "cputime"), "CPU times"),
        (json_output().replace('"time"', '"cpu_time"'), "CPU times"),
        (json_output().replace('"size"', '"bytes"'), "'size' is missing"),
        ("\0".join(output()), "not UTF-8"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_output_that_is_not_of_one_known_job_is_refused(tmp_path, text, why):
    with pytest.raises(BadInput, match=why):
        read(tmp_path, text)


def test_one_test_is_compared_whatever_its_logs_are_called(tmp_path):
    for name in "ab":
        (log := tmp_path / f"{name}1.log").write_text(output())
        (tmp_path / name).mkdir()
        imported(log).save(tmp_path / name / "net.json")
    pairs = api.compare(tmp_path / "a", tmp_path / "b").pairs
    assert {pair.ratio.value for pair in pairs} == {1}
    assert pairs[0].benchmark.startswith("4 ranks on 2 nodes: ")


def test_a_folder_is_read_whole_and_names_the_files_that_it_leaves_out(tmp_path):
    files = {"mon/x.log": output() * 2, "tue/x.log": output(), "notes.md": "# Notes"}
    files |= {"alone.log": output("a", factor=0), ".hidden/x.log": output()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    result = imported(tmp_path, tmp_path / "tue/x.log")
    names = [point.name.replace(f"{tmp_path}/", "") for point in result.points]
    assert names == ["4 ranks (mon/x.log)", "4 ranks (mon/x.log) #2", "4 ranks (tue/x.log)"]
    left_out = {one.code: one.message for one in result.findings if one.level != "note"}
    assert "alone.log shows a job of one rank" in left_out["refused_file"]
    assert "notes.md has no results" in left_out["not_a_log"]
    with pytest.raises(BadInput, match="one rank"):
        imported(tmp_path, tmp_path / "alone.log")


def test_a_folder_without_tests_or_with_too_many_files_is_refused(tmp_path, monkeypatch):
    with pytest.raises(BadInput, match="has no files"):
        imported(tmp_path)
    (tmp_path / "a").touch()
    with pytest.raises(BadInput, match=r"No test can be read .* has no results"):
        imported(tmp_path)
    monkeypatch.setattr(nccl_tests, "MAX_FILES", 0)
    with pytest.raises(BadInput, match="over 0 files"):
        imported(tmp_path)


USUAL = ("all_reduce", 4, 2, 3, 40.27)


@pytest.mark.parametrize(
    ("names", "expected"),
    {
        "nccl_crashed_test.log": [("send_receive", 4, 2, 3, 26.84)],
        "all_gather_run1.txt all_reduce_run1.txt": [("all_gather", 4, 2, 3, 20.13), USUAL],
        "nccl_debug_inside_row.log": [USUAL],
        "nccl_label_inside_row.log": [USUAL],
        "nccl_timestamp_prefix.log": [USUAL],
        "nccl_pasted_without_hashes.log": [USUAL],
        "nccl_output.json": [USUAL],
        "nccl_second_header_cut.log": [USUAL, ("all_reduce", 8, 2, 3, 75.16)],
        "nccl_time_as_exponent.log": [("all_to_all", 2, 2, 2, 0.81)],
    }.items(),
)
def test_sample_files_give_their_known_bandwidths(names, expected):
    require((SHARED / "cases").is_dir(), f"needs {SHARED / 'cases'}")
    result = imported(*(SHARED / "cases" / name for name in names.split()))
    tests = {}
    for row in result.rows:
        tests.setdefault((row.collective, row.ranks, row.nodes), []).append(row.busbw_bytes_per_s)
    assert [(*key, len(bus), round(bus[-1] / 1e9, 2)) for key, bus in tests.items()] == expected
    assert [one.code for one in result.findings] == ["crashed_test"] * ("crashed" in names)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return unpacked("nccl_tests.tar.xz", tmp_path_factory)


def test_each_published_log_gives_the_rows_and_failures_that_it_prints(published):
    paths = sorted(published.rglob("*.log"))
    assert len(paths) == 606
    for path in paths:
        text, result = path.read_text(), imported(path)
        lines = [line.split() for line in text.splitlines()]
        printed = [words for words in lines if words and words[0].isdigit() and int(words[0])]
        assert [row.bytes for row in result.rows] == [int(words[0]) for words in printed], path
        for row, words in zip(result.rows, printed, strict=True):
            time, algbw, busbw = words[-8:-5]
            assert row.seconds * 1e6 == pytest.approx(float(time), 0.05 if "e" in time else 1e-9)
            assert row.algbw_bytes_per_s / 1e9 == pytest.approx(float(algbw), 0.002, 0.0051), path
            assert row.busbw_bytes_per_s / 1e9 == pytest.approx(float(busbw), 0.002, 0.0051), path
        crashed = text.count("Test NCCL failure")
        unfinished = text.count("Using devices") - text.count("Avg bus bandwidth") - crashed
        errors = [(one.code, one.file) for one in result.findings if one.level != "note"]
        codes = ["crashed_test"] * crashed + ["unfinished_test"] * unfinished
        assert errors == [(code, path.name) for code in codes]


def test_the_published_logs_import_as_one_folder(published):
    result = imported(published)
    assert (len(result.rows), len({file for one in result.points for file in one.files})) == (
        10223,
        606,
    )
    failed = [(point, test) for point in result.points for test in point.failed_tests]
    kinds = Counter((test.collective, test.status) for _, test in failed)
    assert kinds == {("all_to_all", "crashed"): 13, ("send_receive", "unfinished"): 3}
    assert all(host in test.message for point, test in failed for host in point.hosts)
    assert sum("cnode2-003" in point.hosts for point, _ in failed) == 8


def test_published_pairs_blame_one_node_of_the_faulty_cluster_and_none_of_the_healthy(published):
    folders = [next(published.rglob(f"cluster0{number}_pairs")) for number in (0, 1)]
    healthy, both = imported(folders[1]), imported(*folders)
    assert (healthy.suspects, healthy.findings) == ([], [])
    assert [len(point.links) for point in healthy.points if point.links] == [10 * 9] * 8
    assert both.suspects == ["cnode2-003"] and "cnode3" not in str(both.findings)
    assert both.findings[0].message.startswith("cnode2-003 is suspect")
    assert "11 of its 15 pairs were bad (7 crashed or hung, 4 slow)" in both.findings[0].message


def test_pairs_that_crash_or_hang_blame_a_node_and_the_worst_node_comes_first(tmp_path):
    for a, b in combinations("abcdefgh", 2):
        text = output(2 * a + 2 * b, last=2e4 if "b" in (a, b) else 1e4)
        if "g" in (a, b):
            text = until("float", text) + (CRASH if a < "d" else "")
        (tmp_path / f"{a}{b}.log").write_text(text)
    result = imported(tmp_path)
    assert result.suspects == ["g", "b"]
    assert "7 of its 7 pairs were bad (7 crashed or hung)" in result.findings[0].message
    matrix = result.points[-1]
    failures = {
        matrix.ends[link.receiver]: link.failure for link in matrix.links if link.sender == 6
    }
    assert (failures["a"], failures["h"]) == ("crashed", "unfinished")


def test_one_round_of_pairs_shows_a_slow_pair_and_blames_neither_end(tmp_path):
    for hosts in ("ab", "cd", "ef", "gh"):
        (tmp_path / hosts).write_text(output(hosts, factor=1, last=4e4 if hosts == "cd" else 1e4))
    result = imported(tmp_path)
    (finding,) = (one for one in result.findings if one.level != "note")
    assert not result.suspects and finding.message.startswith("The link between c and d")
