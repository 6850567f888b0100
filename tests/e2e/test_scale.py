"""`trainbench scale`: whole studies on this machine, and studies of published results."""

import json

import pytest
from support import SCRIPTED, codes_of, wait_until
from support.submissions import SYSTEM, published, write_submission


def test_published_results_are_split_into_throughput_and_convergence(cli, tmp_path_factory):
    sets = sorted(published(tmp_path_factory)[0].glob("NVIDIA/results/theia_*/llama31_8b"))
    cli("scale", "--from", *sets, "--ruleset=5.1", "tracking=off", "out=out")
    points = json.loads((cli.cwd / "out/scale.json").read_text())["points"]
    minutes = {point["ranks"]: round(point["seconds"] / 60, 2) for point in points}
    assert minutes == {8: 67.37, 72: 12.98, 512: 5.22}
    lost = points[2]["lost_seconds"]
    assert sum(lost.values()) == pytest.approx(60 * (5.22 - 67.37 / 64), rel=1e-3)
    assert lost["convergence"] / sum(lost.values()) == pytest.approx(0.26, abs=0.01)


def test_gathered_results_keep_their_warnings_and_none_is_left_out_in_silence(cli):
    for owner, nodes, changes in (("us", 1, {}), ("us", 2, {"quality": 4}), ("them", 4, {})):
        root, system = cli.cwd / str(nodes) / owner, SYSTEM | {"number_of_nodes": nodes}
        write_submission(root, described=system, **changes)
    cli("scale", "--from", "1", "2", "4", "--ruleset=5.1", "tracking=off", "out=out")
    result = json.loads((cli.cwd / "out/scale.json").read_text())
    assert [point["nodes"] for point in result["points"]] == [1, 2]
    assert "failed_runs" in codes_of(result)
    (left_out,) = (one for one in result["findings"] if one["code"] == "left_out")
    assert "no result of another size for llama31_8b: them" in left_out["message"]


def test_a_study_of_a_wrapped_command_is_cancelled_and_resumed(cli):
    (gate := cli.cwd / "gate").touch()
    hold = "launcher.env.HOLD=1", f"launcher.env.HOLD_FILE={gate}"
    cli("scale", *SCRIPTED, *hold, "procs_per_node=1", "launcher.env.ANY=a,b", "--detach")
    wait_until(lambda: "ANY=a: 1 of 3 runs done" in cli("status", "out").stdout)
    assert "0 of 2 points finished" in cli("cancel", "out").stdout
    kept = (log := cli.cwd / "out/points/0/series/result_0.txt").read_text()
    gate.unlink()
    cli("resume", "out")
    result = json.loads((cli.cwd / "out/scale.json").read_text())
    assert [point["status"] for point in result["points"]] == ["valid"] * 2
    assert log.read_text() == kept and "no_profile" in codes_of(result)
