"""Energy from power logs whose names break the rules."""

import gzip
import tarfile

import pytest
from support import SHARED, require
from support.submissions import (
    official_accepts,
    official_score,
    only,
    write_power,
    write_submission,
)

from trainbench.audit import audit


def with_power(root):
    folder = write_submission(root)
    for index in range(10):
        write_power(folder, index)
    return folder


@pytest.mark.parametrize(
    ("old", "new"), [("node_0", "node_2"), ("node_1", "node_17"), ("sw_0", "sw_1")]
)
def test_misnumbered_logs_give_the_official_energy_and_a_finding(tmp_path, old, new):
    folder = with_power(tmp_path)
    for path in folder.glob(f"power/*/{old}.txt"):
        path.rename(path.with_stem(new))
    (result,) = audit(tmp_path, "5.1.0")
    assert result.energy_joules == pytest.approx(official_score(folder, "5.1.0")[1])
    assert sum("Rename them" in finding.message for finding in result.findings) == 10
    assert result.verdict == "invalid" and not official_accepts(tmp_path, "5.1.0")


def test_one_run_with_logs_named_after_hosts_keeps_the_result_and_its_energy(tmp_path):
    folder = with_power(tmp_path)
    (before,) = audit(tmp_path, "5.1.0")
    for index, host in enumerate(["gpu-a", "gpu-b"]):
        path = folder / f"power/result_4/node_{index}.txt"
        path.rename(path.with_stem(f"node_{host}"))
    (result,) = audit(tmp_path, "5.1.0")
    assert (result.verdict, result.energy_joules) == ("valid", pytest.approx(before.energy_joules))
    assert only(result, "power").file == "power/result_4"


def test_a_log_beside_its_gzipped_copy_is_never_counted_twice(tmp_path):
    for path in with_power(tmp_path).glob("power/*/node_0.txt"):
        path.with_suffix(".txt.gz").write_bytes(gzip.compress(path.read_bytes()))
    (result,) = audit(tmp_path, "5.1.0")
    assert result.energy_joules is None
    assert any("both plain and gzipped" in finding.message for finding in result.findings)


def test_a_set_whose_only_node_is_number_1(tmp_path):
    archive = SHARED / "cases" / "power_from_node_1.tar.xz"
    require(archive.exists(), f"needs {archive}")
    with tarfile.open(archive) as tar:
        tar.extractall(tmp_path, filter="data")
    (result,) = audit(tmp_path, "4.0.0")
    assert result.energy_joules == pytest.approx(110_000)
    assert any("named node_0.txt" in finding.message for finding in result.findings)
