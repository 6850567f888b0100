"""Choosing a published result, reading its scripts, and projecting a score from its logs."""

import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from support import ROOT, write_files
from support.reproduction import whole_checkout

from trainbench.config.compose import compose
from trainbench.core.errors import BadInput
from trainbench.jobs.kinds import open_job
from trainbench.jobs.plan import Request
from trainbench.launch.launcher import LocalLauncher
from trainbench.reproduce.benchmark_file import BENCHMARKS, Inputs, needed_inputs, write_benchmark
from trainbench.reproduce.choice import Wish, choose
from trainbench.reproduce.config_script import exported_by
from trainbench.reproduce.logs import median_evaluations, timed_evaluations
from trainbench.reproduce.projection import TOLERANCE, project
from trainbench.reproduce.results import results_in
from trainbench.reproduce.scripts import scripts_of
from trainbench.reproduce.short_run import ShortRun
from trainbench.rules.mllog import Event, Log
from trainbench.rules.run import value_of
from trainbench.series.attempt import Attempt
from trainbench.series.job import Series

NO_INPUTS, INPUTS = Inputs(None, None, None), Inputs("image:1", Path("/data"), None)
NEBIUS = "Nebius/nebius_b200_n1"
# These submitters published configs that differ from what their logs show.
MISFITS = {
    ("llama31_8b", "Nebius/nebius_b200_n2"): "rate 0.0004, and the result has 0.0008",
    ("llama31_8b", "Nebius/nebius_b200_n4"): "rate 0.0004, and the result has 0.0008",
    ("llama2_70b_lora", "Nebius/nebius_b200_n4"): "rate 0.0006, and the result has 0.0004",
    ("llama2_70b_lora", "Dell/XE9785L_8xMI355X"): "rate 0.0004, and the result has 0.00055",
}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    return whole_checkout(tmp_path_factory)


@pytest.fixture(scope="module")
def results(checkout):
    return {benchmark: results_in(checkout, benchmark, "5.1.0") for benchmark in BENCHMARKS}


def chosen(checkout, *overrides, inputs=NO_INPUTS, **options):
    request = Request.of("reproduce", overrides)
    return choose(request, Wish(checkout, "llama31_8b", inputs, **options))


@pytest.mark.parametrize("benchmark", BENCHMARKS)
def test_every_plan_has_the_size_and_hyperparameters_of_its_logs(results, benchmark, tmp_path):
    submitters = set()
    for index, result in enumerate(results[benchmark]):
        reason = MISFITS.get((benchmark, result.name))
        if reason or not (result.submitter / "benchmarks" / benchmark).is_dir():
            with pytest.raises(BadInput, match=reason or "there is no config_"):
                scripts_of(result)
            continue
        scripts, folder = scripts_of(result), tmp_path / str(index)
        model = Path("/model") if "model" in needed_inputs(result, scripts) else None
        write_benchmark(result, scripts, INPUTS._replace(model=model), folder)
        words = [f"benchmark={benchmark}", "launcher=slurm", "tracking=off"]
        config = Series.draft(Request.of("run", words, [folder], dry_run=True)).config
        log, planned = result.logs[0], config.benchmark
        assert (config.nodes, config.local_ranks) == result.hardware[1:], result.name
        assert planned.global_batch_size == value_of(log, "global_batch_size")
        assert {"opt_base_learning_rate"} < planned.hyperparameters.keys()
        for key, value in planned.hyperparameters.items():
            assert value == pytest.approx(value_of(log, key)), (result.name, key)
        assert planned.published.score_seconds == pytest.approx(result.result.score_seconds, 1e-5)
        submitters.add(result.submitter.name)
    assert len(submitters) == (6 if benchmark == "llama31_8b" else 5)


def test_every_config_that_is_taken_exports_what_bash_exports(results):
    for result in (result for found in results.values() for result in found):
        try:
            scripts = scripts_of(result)
        except BadInput:
            continue
        command = ["env", "-i", "bash", "-c", '. "$0"; /usr/bin/env -0', scripts.config]
        entries = subprocess.check_output(command, text=True).split("\0")[:-1]
        by_bash = dict(entry.split("=", 1) for entry in entries)
        assert scripts.env == {k: v for k, v in by_bash.items() if k not in ("_", "PWD", "SHLVL")}


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("touch ran", "does more than set variables"),
        ("export A=$(touch ran)", "does more"),
        ('export A="$(touch ran)"', "does more"),
        ("export A=`touch ran`", "does more"),
        ("export A=1 > ran", "does more"),
        ("A=1 touch ran", "does more"),
        ("export A=$((2 ** 99))", "does more"),
        ("export A=$((1 / 0))", "division by zero"),
        ("export PATH=$PATH:/opt", "takes PATH from the submitter's shell"),
        ("source $(dirname ${BASH_SOURCE[0]})/config_a.sh", "sources more than 30"),
        ("source $(dirname ${BASH_SOURCE[0]})/../secret.sh", "outside the submitter's folder"),
        ("A=aaaaaaaa" + "; A=$A$A" * 20, "longer than 4096"),
    ],
)
def test_a_config_script_is_never_run(tmp_path, monkeypatch, line, reason):
    write_files(tmp_path, {"Acme/config_a.sh": f"export B=1\n{line}\n", "secret.sh": "export C=1"})
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BadInput, match=reason):
        exported_by(tmp_path / "Acme/config_a.sh", tmp_path / "Acme")
    assert not list(tmp_path.rglob("ran"))


def test_a_config_scripts_quotes_conditions_and_line_ends(tmp_path):
    lines = [
        "\ufeffA=7 # not exported",
        """export B='$A "x"'"$A y"; export C=$(( (A - 14) / 2 )) && export D=${E:-a/b}""",
        'if [[ "${A}" -eq 1 ]]; then',
        "  touch ran",
        "else",
        "  export A",
        "fi",
    ]
    (config := tmp_path / "config_a.sh").write_bytes("\r\n".join(lines).encode())
    assert exported_by(config, tmp_path) == {"A": "7", "B": '$A "x"7 y', "C": "-3", "D": "a/b"}


def test_the_closest_result_is_chosen_and_the_others_are_explained(checkout, monkeypatch):
    monkeypatch.setattr(LocalLauncher, "gpu_type", lambda _: ("AMD Instinct MI355X", 8))
    choice = chosen(checkout)
    assert choice.hardware == "1 x 8 MI355X" and choice.chosen == "AMD/MI355X_EPYC_9575F_pytorch"
    assert choice.file is None and list(choice.needs) == ["image", "data", "model"]
    assert len(choice.candidates) >= 5

    choice = chosen(checkout, "nodes=20", "procs_per_node=4", gpu="nvidia_gb300")
    assert choice.chosen == "NVIDIA/theia_ngpu72_ngc25.09_nemo"
    remarks = {candidate.name: candidate.remark for candidate in choice.candidates}
    assert remarks[choice.chosen] == "the same GPU, on a part of your GPUs"


def test_hardware_that_nothing_fits_gets_the_reasons(checkout):
    with pytest.raises(BadInput, match=r"(?s)on 1 x 2 B200.*needs more nodes or more GPUs"):
        chosen(checkout, "procs_per_node=2", gpu="B200", ruleset="5.1.0")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"system": None}, "cannot be detected"),
        ({"system": "Nebius/nebius_b200_1"}, "Did you mean Nebius/nebius_b200_n1"),
        ({"inputs": INPUTS._replace(data=None)}, "Also pass --data, which is the folder"),
        ({"inputs": INPUTS._replace(model=Path("m"))}, "take no --model"),
        ({"inputs": INPUTS._replace(data=Path("/a b,$(c)"))}, "do not quote paths"),
        ({"inputs": INPUTS._replace(image="--privileged")}, "neither an image's name"),
        ({"config_script": Path("Nebius/benchmarks/none.sh")}, "not one of its files"),
    ],
)
def test_bad_input_writes_nothing(checkout, tmp_path, options, message):
    with pytest.raises(BadInput, match=message):
        chosen(checkout, **{"system": NEBIUS, "to": tmp_path / "conf"} | options)
    assert not list(tmp_path.iterdir())


def test_a_submitters_text_stays_text(results, tmp_path):
    result = next(result for result in results["llama31_8b"] if result.name == NEBIUS)
    scripts = scripts_of(result)
    odd = {"ODD": "${oc.env:HOME} \\${x}: #", "NO": "010"}
    file = write_benchmark(result, replace(scripts, env=scripts.env | odd), INPUTS, tmp_path)
    benchmark = compose(["benchmark=llama31_8b"], [tmp_path]).benchmark
    assert odd.items() <= benchmark.env.items() and odd.items() <= benchmark.published.env.items()
    assert yaml.safe_load(file.read_text())["command"]["per"] == "job"
    with pytest.raises(BadInput, match="already exists"):
        write_benchmark(result, scripts, INPUTS, tmp_path)


def projections(results):
    """For each run: its log's name, whether it counts, and the error of its projected time.

    The projection knows the run's first fifth, its sample count, and the other runs of its set.
    """
    for result in results:
        summary = result.summary({})
        runs = [run for run in result.result.runs if run.converged and run.compliant]
        for run, log in zip(runs, result.logs, strict=True):
            others = median_evaluations(other for other in result.logs if other is not log)
            published, evaluations = summary.replace(evaluations=others), timed_evaluations(log)
            early = [each for each in evaluations if each[0] <= run.samples / 5] or evaluations[:1]
            samples, seconds, _ = early[-1]
            assert abs(summary.slowdown(samples, seconds) - 1) < TOLERANCE  # it would be healthy
            projected = published.slowdown(samples, seconds) * published.seconds_at(run.samples)
            yield f"{result.name}/{run.log}", run.counted, abs(projected / run.seconds - 1)


def test_the_first_fifth_of_a_published_run_predicts_its_time(results):
    found = list(projections(results["llama31_8b"]))
    assert len(results["llama31_8b"]) == 39 and len(found) == 390
    assert max(error for _, counted, error in found if counted) < 0.02
    # This run lost 33 s in its fourth block of seven, and was dropped as the slowest.
    stalled = "University-of-Florida/hpg.dgxb200x8.n32/result_7.txt"
    assert [(name, round(error, 3)) for name, _, error in found if error > 0.05] == [
        (stalled, 0.054)
    ]


def test_the_first_evaluation_of_a_lora_run_predicts_its_time(results):
    found = list(projections(results["llama2_70b_lora"]))
    assert len(results["llama2_70b_lora"]) == 62 and len(found) == 619
    errors = sorted(error for *_, error in found)
    assert errors[-3] < 0.05 and errors[-1] < 0.055


@pytest.fixture(scope="module")
def stored():
    return open_job(ROOT / "tests/stored/short_run_1")


def test_a_stored_short_run_opens(stored):
    assert isinstance(stored, ShortRun) and stored.exit_code() == 1
    assert (stored.result().verdict, stored.result().slowdown) == ("slower", pytest.approx(1.1))
    assert stored.record().metrics["projected_score_seconds"] == pytest.approx(1100)


@pytest.mark.parametrize(
    ("seconds", "quality", "ending", "verdict", "code"),
    [
        (104, 5.0, None, "healthy", None),
        (90, 5.0, None, "faster", None),
        (100, 11.0, None, "healthy", "other_convergence"),
        (100, float("nan"), None, "failed", "diverged"),
        (100, 5.0, "it reached the time limit of 9 s", "failed", "not_converged"),
    ],
)
def test_a_short_runs_verdict(stored, seconds, quality, ending, verdict, code):
    events = [
        Event("run_start", None, {}, 0),
        Event("eval_accuracy", quality, {"samples_count": 1000}, 1000 * seconds),
        Event("trainbench_ended", ending, {}, 0),
    ]
    found = project(stored.plan.benchmark, Log(events), Attempt(run=0, number=1), None)
    assert found.verdict == verdict
    assert {each.code for each in found.findings} == {code, "replay"} - {None}
    assert (found.projected_score_seconds is None) == (verdict == "failed")
