"""Whole acceptances on simulated GPU nodes, the error counters, and tables of expected figures."""

import json
import math
import shutil
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, topologies
from support.simulated_nodes import (
    Node,
    healthy_survey,
    nvml_stand_in,
    simulated_acceptance,
    survey_of,
)

from trainbench.core.errors import BadInput
from trainbench.core.findings import error
from trainbench.health import counters
from trainbench.health.figures import entry_for, expected_entries, read_table, unapplied
from trainbench.health.fleet import culprits
from trainbench.health.job import Accept
from trainbench.health.result import Typical, read_acceptance
from trainbench.health.verdict import without_repeats
from trainbench.jobs.plan import Request
from trainbench.launch import hardware, sysfs
from trainbench.report.formats import to_csv, to_html, to_junit

HALF_SPEED = {"matmul": 0.5, "memory": 0.5}


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    return healthy_survey(tmp_path_factory.mktemp("node"))


@pytest.fixture
def accept(tmp_path, survey):
    def accept(count, odd_nodes, *overrides, out="out"):
        nodes = [odd_nodes.get(number) or Node() for number in range(count)]
        return simulated_acceptance(tmp_path / out, survey, nodes, *overrides)

    return accept


def drained(job):
    """The code of each drained node's finding, by the node's number."""
    result = job.result()
    findings = result.findings[: len(result.exclude)]
    return {int(one.message.split(".")[0][-4:]): one.code for one in findings}


def other_findings(job, *levels):
    result = job.result()
    others = result.findings[len(result.exclude) :]
    return [(one.code, one.message) for one in others if one.level in (levels or ["error"])]


def with_gpu(survey, name):
    return survey.replace(
        system=survey.system.replace(hardware=survey.system.hardware | {"gpu": name})
    )


def test_a_healthy_cluster_passes_though_a_node_is_slow_for_a_moment(accept):
    job = accept(4, {2: Node(speed=HALF_SPEED, slow_in=range(3))})
    stored = json.loads((job.path / "accept.json").read_text())
    assert (stored["format"], stored["verdict"], stored["exclude"]) == (1, "pass", [])
    assert (job.exit_code(), job.document().headline.verdict) == (0, "pass")
    assert stored["training"]["model"] == "llama_1b"  # since the GPUs have 80 GB


def test_every_kind_of_fault_is_named_at_once_and_the_other_nodes_are_judged(
    accept, survey, tmp_path
):
    odd = {
        0: Node(dies_in="transfers:measure"),
        1: Node(speed=HALF_SPEED),
        2: Node(speed={"send": 0.25}),
        3: Node(speed={"receive": 0.5}),
        4: Node(results=("right", "wrong")),
        5: Node(survey=survey.replace(gpus=7)),
        6: Node(survey=survey.replace(system=survey.system.replace(software={"torch": "1"}))),
        7: Node(survey=survey_of(topologies.hgx(tmp_path / "down").down("mlx5_4"))),
        8: Node(counters={"serious": {"Xid 79 errors on the GPU at 0000:13:00": 1}}),
        9: Node(crashes_in="devices:measure"),
        10: Node(crashes_in="timing:measure"),
        11: Node(speed={"storage": 0.2}),
        12: Node(dies_in="start"),
        13: Node(counters={"minor": {"symbol errors on mlx5_0": 2}}),
    }
    job = accept(20, odd)
    assert drained(job) == {
        0: "node_lost",
        1: "slow_device",
        2: "slow_link",
        3: "slow_link",
        4: "corruption",
        5: "gpu_missing",
        6: "software",
        7: "adapter_down",
        8: "hardware_errors",
        9: "check_failed",
        10: "check_failed",
        11: "slow_storage",
        12: "node_lost",
    }
    result, document = job.result(), job.document()
    assert (job.exit_code(), result.training.nodes, other_findings(job)) == (1, 8, [])
    assert "gpu0013 had symbol errors on mlx5_0 (2 new)" in other_findings(job, "warning")[0][1]
    slowdowns = {(fault.host, fault.figure): fault.slowdown for fault in result.faults}
    assert 1.7 < slowdowns["gpu0001", "matmul"] < 2.1
    assert 1 < slowdowns["gpu0003", "receive"] < slowdowns["gpu0002", "send"] < 4
    assert document.key_figures["Leave out with"] == "--exclude=gpu[0000-0012]"
    assert "GPU 3&#39;s matmul rate is" in to_html(document)
    assert len(to_csv(document).splitlines()) == 21
    assert len(ElementTree.fromstring(to_junit(document)).findall(".//failure")) == 14


@pytest.mark.parametrize("stage", ["start", "collectives:sweep", "devices:fingerprints"])
def test_a_node_that_falls_silent_is_named(accept, stage):
    job = accept(3, {0: Node(falls_silent_in=stage)}, "launcher.silence_s=3")
    assert (drained(job), other_findings(job)) == ({0: "node_lost"}, [])
    assert job.result().training.nodes == 2


def test_a_check_that_fails_everywhere_fails_the_cluster_and_drains_no_node(accept):
    for stage in ("devices:fingerprints", "transfers:measure"):
        job = accept(4, {n: Node(crashes_in=stage) for n in range(4)}, out=stage)
        ((code, _),) = other_findings(job)
        assert (code, drained(job), job.exit_code()) == ("check_failed", {}, 1)


def test_a_cluster_that_is_slow_everywhere_fails_where_its_hardware_is_known(accept, survey):
    def all_slow(survey):
        speed = {"matmul": 0.6, "send": 0.5}
        return {n: Node(survey=survey, speed=speed, whole=True) for n in range(3)}

    job = accept(3, all_slow(survey))
    matmul, *links = other_findings(job)
    assert (job.result().verdict, drained(job), len(links)) == ("fail", {}, 2)
    assert "795 TFLOP/s" in matmul[1] and "380 GB/s" in links[0][1]
    assert job.document().sections["Nodes"][1].rows[0]["Verdict"].text == "below expected"

    unknown = with_gpu(survey, "NVIDIA Z1")
    earlier = accept(3, {n: Node(survey=unknown) for n in range(3)}, out="earlier")
    earlier.finish()
    assert len(other_findings(accept(3, all_slow(unknown), out="alone"))) == 2  # by its adapters
    later = accept(3, all_slow(unknown), f"expected={earlier.path}", out="later")
    assert "expected from the acceptance of" in other_findings(later)[0][1]


def test_a_pass_says_which_limits_were_not_applied(accept, survey, tmp_path):
    (tmp_path / "site.yaml").write_text("8 x Z1: {matmul: 9000 TFLOP/s}")
    unknown = {0: Node(survey=with_gpu(survey, "NVIDIA Z1"))}
    job = accept(1, unknown, f"expected={tmp_path}/site.yaml", "launcher.min_busbw=9TB/s")
    found = "\n".join(message for _, message in other_findings(job, "warning"))
    assert 'matmul rate of "8 x NVIDIA Z1", as it has these only for "8 x Z1"' in found
    assert "launcher.min_busbw was not applied" in found
    assert "would go unnoticed" in other_findings(job, "note")[0][1]


@pytest.mark.parametrize(
    ("table", "codes"),
    [
        ("'*Z1': {memory: 1 TB/s}\nZ2: {memory: 2 TB/s, send: 1 GB/s}", []),
        ("Z2: {send: 1 GB/s}", ["not_judged"]),
        ("'*': {storage: 1 GB/s}\nZ1: {memory: 1 TB/s}", ["not_judged"]),
        ("'*Z1': {memory: 1 TB/s, send: 1 GB/s}", ["not_checked"]),
    ],
)
def test_a_table_warns_only_where_it_leaves_a_gap(tmp_path, table, codes):
    (tmp_path / "site.yaml").write_text(table)
    typical = [Typical(kind="8 x Z1", figure=f, value=1, peers=8) for f in ("memory", "storage")]
    assert [one.code for one in unapplied(read_table(tmp_path / "site.yaml"), typical)] == codes


def test_the_most_specific_kind_wins_whatever_its_place_and_spacing(tmp_path):
    table = "'*': {memory: 1 TB/s}\n8 x\u00a0 Z1: {memory: 3 TB/s}\n'*Z1': {memory: 2 TB/s}"
    (tmp_path / "site.yaml").write_bytes(table.encode())
    entries = expected_entries(tmp_path / "site.yaml")
    kinds = ("8 x Z1", "4 x Z1", "8 x NVIDIA H200")
    assert [entry_for(entries, kind, "memory").value for kind in kinds] == [3e12, 2e12, 1e12]


def test_each_kind_of_node_is_judged_among_its_own(accept, survey):
    def older(**changes):
        speed = {"matmul": 0.35, "memory": 0.6, "send": 0.75, "receive": 0.75}
        node = {"speed": speed, "results": ("other", "other")} | changes
        return Node(survey=with_gpu(survey, "NVIDIA A100-SXM4-80GB"), whole=True, **node)

    job = accept(7, {4: older(), 5: older(), 6: older(results=("right", "right"))})
    assert (drained(job), other_findings(job)) == ({6: "corruption"}, [])


def test_two_nodes_fail_without_a_name_where_neither_can_outvote_the_other(accept):
    job = accept(2, {1: Node(results=("wrong", "wrong"), whole=True)})
    ((code, message),) = other_findings(job)
    assert (code, drained(job)) == ("corruption", {}) and "gpu0000 against gpu0001" in message
    job = accept(2, {1: Node(results=("wrong", "right"), whole=True)}, out="differs from itself")
    assert drained(job) == {1: "corruption"}
    job = accept(2, {1: Node(speed={"send": 0.2})}, out="one slow link")
    assert job.exit_code() == 1


def test_one_node_has_its_gpus_as_peers_and_says_what_it_could_not_judge(accept):
    job = accept(1, {0: Node(speed={"host_copy": 0.5})})
    assert drained(job) == {0: "slow_device"}
    ((code, message),) = other_findings(job, "warning")[:1]
    assert code == "not_judged" and "for its storage read, so" in message


def test_a_burn_in_shows_when_a_node_degraded(accept, monkeypatch):
    monkeypatch.setattr("trainbench.health.fleet.Journal.seconds", 3600)
    job = accept(3, {1: Node(speed={"host_copy": 0.5}, slow_in=range(2, 99))}, "duration=4h")
    result = job.result()
    assert result.cycles == 4 and "healthy until cycle 3, after 3.0 h" in result.findings[0].message
    assert [round(moment.shares["gpu0001"], 1) for moment in result.timeline] == [1, 1, 0.5, 0.5]
    assert "Plot: burn in" in to_html(job.document())

    all_slow = {n: Node(speed={"matmul": 0.85}, whole=True, slow_in=range(1, 99)) for n in range(2)}
    ((_, message),) = other_findings(accept(2, all_slow, "duration=2h", out="all"))
    assert "the first cycle of this burn-in" in message


def test_a_lasting_fault_of_a_burn_in_is_told_once_and_hides_no_later_one():
    lasting = [error("slow_cluster", f"Matmul is low: {n}.", f"cycle {n}") for n in range(30)]
    later = error("slow_cluster", "Send is low: 1.", "cycle 30")
    links = [error("slow_link", f"Link {n} is slow.") for n in range(23)]
    found = [one.message for one in without_repeats([*lasting, later, *links])]
    assert found[:2] == ["Matmul is low: 0. This was found in 30 cycles.", later.message]
    assert found[22:] == ["The files in cycles/ have 3 more of these errors."]


@pytest.mark.parametrize("count", [64, pytest.param(1024, marks=pytest.mark.slow)])
def test_the_rounds_grow_with_the_logarithm_of_the_nodes(accept, count):
    def rounds(count):
        odd = {1: Node(speed={"send": 0.2}), count - 2: Node(crashes_in="timing:measure")}
        job = accept(count, odd, out=str(count))
        assert drained(job) == {1: "slow_link", count - 2: "check_failed"}
        return job.result().rounds

    assert rounds(count) - rounds(8) <= 4 * math.log2(count / 8)


@given(st.integers(8, 2048), st.data())
def test_halving_finds_the_nodes_that_break_a_check(count, data):
    faulty = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=2))
    tries = []

    def works(hosts):
        tries.append(hosts)
        return faulty.isdisjoint(hosts)

    assert set(culprits(range(count), works)) == faulty
    assert len(tries) <= 3 + 4 * math.ceil(math.log2(count))


def test_counters_come_from_nvml_the_kernels_log_and_sysfs(tmp_path, monkeypatch):
    tree, nvml = topologies.small(tmp_path), nvml_stand_in()
    tree.write("sys/class/infiniband/mlx5_0/ports/1/counters", link_downed=1, symbol_error=7)
    nvml.ANSWERS["nvmlDeviceGetTotalEccErrors"] = lambda _, is_uncorrected, __: (
        5 - 3 * is_uncorrected
    )
    for module in (hardware, counters):
        monkeypatch.setattr(module, "pynvml", nvml)
    monkeypatch.setenv(sysfs.ROOT_VARIABLE, str(tmp_path))
    assert "Xid errors" in counters.read().unreadable
    xids = (f"4,{n},1,-;NVRM: Xid (PCI:0000:13:00): {n}, pid=1, name=x" for n in (79, 13))
    tree.write("dev", kmsg="\n".join(xids))
    found = counters.read()
    assert found.lasting == {"uncorrected ECC errors on GPU 0": 2}
    assert found.serious == {"link flaps on mlx5_0": 1, "Xid 79 errors on the GPU at 0000:13:00": 1}
    assert found.minor == {
        "symbol errors on mlx5_0": 7,
        "corrected ECC errors on GPU 0": 5,
        "Xid 13 errors on the GPU at 0000:13:00": 1,
    }
    assert "PCIe replays" in found.unreadable and "Xid errors" not in found.unreadable


@pytest.mark.parametrize(
    ("kind", "figure", "value"),
    [
        ("8 x NVIDIA H100 80GB HBM3", "in_node", 460e9),
        ("4 x NVIDIA H100 80GB HBM3", "in_node", None),
        ("4 x NVIDIA H100 80GB HBM3", "matmul", 795e12),
        ("1 x NVIDIA H100 80GB HBM3 MIG", "matmul", None),
        ("2 x NVIDIA H100 PCIe", "matmul", None),
        ("2 x NVIDIA H200 NVL", "memory", None),
        ("8 x NVIDIA H200", "matmul", 600e12),  # the site's own comes first
        ("8 x NVIDIA H200", "send", 50e9),
    ],
)
def test_the_tables_know_only_their_own_hardware(tmp_path, kind, figure, value):
    text = "\ufeff'*h200':\r\n  matmul: 600 TFLOPS\r\n  send: 400Gbit\r\n"
    (tmp_path / "site.yaml").write_bytes(text.encode())
    entry = entry_for(expected_entries(tmp_path / "site.yaml"), kind, figure)
    assert (entry and entry.value) == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected a mapping of kinds"),
        ("H100: 700", "expected a mapping of figures"),
        ("H100: {matmul: 700}", "line 1: '700' needs a clear unit"),
        (
            "H100:\n  memroy: 3 TB/s",
            "line 2: memroy is not one of the figures. Did you mean memory[?]$",
        ),
        ("H100: {send: 0 GB/s}", "above 0"),
        ("H100: {send: [1 GB/s]}", "one value"),
        ("H100: {send: 1 GB/s, send: 2 GB/s}", "duplicate key send"),
        ("* x H100: {}", "not valid YAML: Put a kind that starts with . in quotes"),
        ("H100: {source: the vendor}", "H100 has no figure"),
        ("H100:\n  matmul: 1,745 TFLOP/s", "line 2: '1,745 TFLOP/s' has a comma"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "site.yaml").write_text(text)
    with pytest.raises(BadInput, match=message):
        read_table(tmp_path / "site.yaml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("duration=8", "with a unit"),
        ("duration=99d", "at most 30 days"),
        ("duraton=8h", "Did you mean duration"),
        ("tolerance=10", "less than 1"),
        ("expected=missing.yaml", "Cannot read"),
        (f"expected={ROOT}/docs", "writes it once it is finished"),
        ("runs=3", "no use for runs"),
    ],
)
def test_a_bad_override_is_refused(override, message):
    with pytest.raises(BadInput, match=message):
        Accept.draft(Request.of("accept", [override]))


def test_a_dry_run_shows_how_the_sites_table_was_read(tmp_path):
    (tmp_path / "site.yaml").write_text("'*B200': {matmul: 1.7 PFLOP/s, send: 400 Gb/s}")
    job = Accept.draft(Request.of("accept", [f"expected={tmp_path}/site.yaml"]))
    assert job.estimates() == [
        'Expected of "*B200": matmul 1700 TFLOP/s',
        'Expected of "*B200": send 50 GB/s',
    ]


def test_a_stored_acceptance_opens_and_gives_its_result_again(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/accept_1", tmp_path / "stored")
    stored, again = read_acceptance(folder), Accept(folder).result()
    assert (again.verdict, again.faults, again.readings) == ("fail", stored.faults, stored.readings)
    assert again.exclude == stored.exclude and len(read_table(folder / "expected.yaml")) > 4
