"""Choosing a published result, reading its scripts, and projecting a score from its logs."""

import json
import re
import shutil
import subprocess
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from statistics import fmean

import pytest
import yaml
from support import ROOT, write_files
from support.fake_slurm import fake_slurm
from support.reproduction import whole_checkout

from trainbench.audit.export import NotSubmittable, _require_fit
from trainbench.config.compose import compose
from trainbench.core.errors import BadInput
from trainbench.jobs.kinds import open_job
from trainbench.jobs.plan import Request
from trainbench.launch.launcher import LocalLauncher
from trainbench.launch.slurm import commands
from trainbench.reproduce.benchmark_file import BENCHMARKS, Inputs, needed_inputs, write_benchmark
from trainbench.reproduce.choice import Wish, choose
from trainbench.reproduce.config_script import exported_by
from trainbench.reproduce.logs import median_evaluations
from trainbench.reproduce.pace import is_in_doubt, projected_slowdown, stretches_of
from trainbench.reproduce.projection import TOLERANCE, project
from trainbench.reproduce.results import Hardware, results_in
from trainbench.reproduce.scripts import scripts_of
from trainbench.reproduce.short_run import (
    EXTRA_EVALUATIONS,
    ShortRecorder,
    ShortRun,
    default_evaluations,
)
from trainbench.rules.mllog import Event, Log
from trainbench.rules.run import value_of
from trainbench.series.attempt import Attempt
from trainbench.series.job import Series
from trainbench.series.published_score import against_published
from trainbench.series.published_settings import (
    changed_settings,
    unused_variable_findings,
    withheld_variables,
)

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
        assert not changed_settings(config, result.logs), result.name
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


@pytest.mark.parametrize(
    ("yours", "order"),
    [
        ("H100", "H200 B200 B300 GB200 GB300"),
        ("GB200", "GB300 B300 B200 H200"),
        ("B300", "B200 GB200 GB300 H200"),
        ("MI325X", "MI300X MI350X MI355X"),
    ],
)
def test_the_nearest_model_of_gpu_comes_first(yours, order):
    models = sorted(order.split(), reverse=True)
    models.sort(key=lambda gpu: Hardware(yours, 1, 8).distance_to(Hardware(gpu, 1, 8)))
    assert models == order.split()


def test_a_result_in_fp4_is_not_chosen_for_gpus_without_it(checkout):
    choice = chosen(checkout, "procs_per_node=8", gpu="H100", ruleset="5.1.0")
    by_name = {each.name: each for each in choice.candidates}
    fastest = by_name["Supermicro/SYS-422GS-NBRT-LCC"]
    assert fastest.remark == "it trains in FP4, which the H100 lacks"
    # No B200 result on one node is usable, so a B300's is next. Its logs say `fp4: false`.
    assert choice.chosen == "Supermicro/AS-8126GS-NB3RT"
    larger = chosen(checkout, "nodes=8", "procs_per_node=8", gpu="H100", ruleset="5.1.0")
    assert larger.chosen == "Oracle/8xBM.GPU.B200.8"
    assert choice.findings[0].code == "other_gpu"


def test_a_helper_script_that_is_missing_or_calls_sudo_is_named(checkout, tmp_path):
    name = "AMD/MI355X_EPYC_9575F_pytorch"
    copy = tmp_path / "AMD"
    shutil.copytree(checkout / "AMD", copy, symlinks=True)
    wish = Wish(tmp_path, "llama2_70b_lora", NO_INPUTS, system=name, ruleset="5.1.0")
    (helper,) = copy.glob("benchmarks/*/*/MI355X*/runtime_tunables.sh")
    helper.write_text("sudo cpupower idle-set -d 2\n")
    findings = choose(Request.of("reproduce", []), wish).findings
    assert [str(helper) in each.message for each in findings if each.code == "needs_sudo"] == [True]
    helper.unlink()
    with pytest.raises(BadInput, match=r"needs runtime_tunables\.sh.*fetch all of AMD/benchmarks/"):
        choose(Request.of("reproduce", []), wish)


def test_a_tuning_script_that_is_not_run_is_named(checkout):
    findings = chosen(checkout, system="AMD/MI355X_EPYC_9575F_pytorch").findings
    (skipped,) = (each.message for each in findings if each.code == "skipped_script")
    assert "does not run runtime_tunables.sh" in skipped
    assert "skipped_script" not in [each.code for each in chosen(checkout, system=NEBIUS).findings]


def test_the_job_gets_a_time_limit_and_the_configs_segment(checkout, tmp_path, monkeypatch):
    name = "NVIDIA/theia_ngpu512_ngc25.09_nemo"  # it scored 5.2 min, and its WALLTIME is 30
    choice = chosen(checkout, system=name, inputs=INPUTS, to=tmp_path / "conf")
    assert "segment" in [finding.code for finding in choice.findings]
    slurm = fake_slurm(tmp_path, monkeypatch)
    slurm.answer("sinfo", "")
    monkeypatch.setattr(commands, "is_configured", lambda: True)

    def flags(kind, *overrides):
        words = ["benchmark=llama31_8b", "launcher=slurm", "tracking=off", *overrides]
        job = kind.draft(Request.of("run", words, [tmp_path / "conf"], dry_run=True))
        return re.findall(r"--(?:time|segment)=\S+", job.launcher.script("job", "true"))

    walltime = "benchmark.command.env.WALLTIME="
    assert flags(ShortRun, f"{walltime}100") == ["--time=100"]
    assert flags(Series, f"{walltime}100") == ["--time=327"]
    assert flags(ShortRun, f"{walltime}UNLIMITED") == ["--time=31"]
    slurm.answer("scontrol", "echo BlockName=rack1 BlockIndex=0 Nodes=n[1-18]")
    assert flags(Series) == ["--time=258", "--segment=16"]
    assert flags(Series, "launcher.array=true") == ["--time=31", "--segment=16"]
    limits = r"gpu*|4:00:00\ndebug|30:00\nlong|1-00:00:00\nall|infinite\n"
    slurm.answer("sinfo", f"""case "$*" in *%l) printf '{limits}';; esac""")
    assert flags(Series) == ["--time=240", "--segment=16"]
    own = "launcher.time=60", "launcher.sbatch=--segment=8"
    assert flags(Series, *own) == ["--time=60", "--segment=16", "--segment=8"]
    monkeypatch.setenv("SBATCH_TIMELIMIT", "90")
    assert flags(Series) == ["--segment=16"]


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
            published = summary.replace(evaluations=others)
            stretches = stretches_of(log, published)
            early = [each for each in stretches if each.samples <= run.samples / 5] or stretches[:1]
            whole = published.seconds_at(run.samples)
            projected = projected_slowdown(early, whole) * whole
            yield f"{result.name}/{run.log}", run.counted, abs(projected / run.seconds - 1)


@pytest.mark.parametrize("benchmark", BENCHMARKS)
def test_every_published_run_would_be_healthy(results, benchmark):
    for result in results[benchmark]:
        published = result.summary({})
        count = default_evaluations(published)
        for log in result.logs:
            stretches = stretches_of(log, published)
            longer = [stretches[: count + extra] for extra in range(EXTRA_EVALUATIONS + 1)]
            seen = next((each for each in longer if not is_in_doubt(each)), longer[-1])
            slowdown = projected_slowdown(seen, published.seconds_at(published.samples))
            assert seen[-1].has_published_quality and abs(slowdown - 1) < TOLERANCE, result.name


def test_the_first_fifth_of_a_published_run_predicts_its_time(results):
    found = list(projections(results["llama31_8b"]))
    assert len(results["llama31_8b"]) == 39 and len(found) == 390
    assert max(error for _, counted, error in found if counted) < 0.013
    assert fmean(error for *_, error in found) < 0.00203  # that of the average pace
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
        (100, 5.4, None, "healthy", None),
        (100, 11.76, None, "failed", "other_convergence"),
        (100, 4.0, None, "failed", "other_convergence"),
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
    found = project(stored.plan.config, Log(events), Attempt(run=0, number=1), None)
    assert found.verdict == verdict
    assert {each.code for each in found.findings} == {code, "replay"} - {None}
    assert (found.projected_score_seconds is None) == (verdict == "failed")


def log_of(paces, qualities=(5.0, 4.0), interval=1000, **logged):
    """A run of the stored benchmark, whose published runs take 100 s for 1,000 samples."""
    events = [Event(key, value, {}, 0) for key, value in (logged | {"run_start": None}).items()]
    for index, total in enumerate(accumulate(paces)):
        quality, samples = qualities[min(index, len(qualities) - 1)], interval * (index + 1)
        time_ms = round(100 * interval * total)
        events.append(Event("eval_accuracy", quality, {"samples_count": samples}, time_ms))
    return Log(events)


def projection_of(config, log):
    return project(config, log, Attempt(run=0, number=1), None)


@pytest.mark.parametrize(
    ("paces", "slowdown", "verdict"),
    [
        ([1, 1, 1.13], 1.104, "slower"),  # the average so far is 1.043
        ([1, 1.13, 1.13], 1.117, "slower"),
        ([1, 1.01, 1.02], 1.01, "healthy"),
        ([1.3, 1, 1], 1.03, "healthy"),  # a slow start costs its seconds only once
        ([1, 1.3, 1], 1.1, "slower"),  # the stall may come back
        ([1, 1.3, 1, 1], 1.03, "healthy"),
    ],
)
def test_the_projection_goes_on_at_the_last_steady_pace(stored, paces, slowdown, verdict):
    found = projection_of(stored.plan.config, log_of(paces))
    assert (found.slowdown, found.verdict) == (pytest.approx(slowdown), verdict)
    is_unsteady = "unsteady_pace" in [each.code for each in found.findings]
    assert is_unsteady == (abs(paces[-1] - paces[-2]) > 0.1)


@pytest.mark.parametrize("interval", [1000, 900, 1500])
def test_a_run_that_stops_learning_fails_wherever_it_is_evaluated(stored, interval):
    found = projection_of(stored.plan.config, log_of([1, 1], [5.0], interval))
    assert found.verdict == "failed" and found.projected_score_seconds is None


@pytest.mark.parametrize(
    ("paces", "qualities", "count"),
    [
        ([1] * 9, [5, 4], 2),
        ([1, *[1.13] * 8], [5, 4], 3),
        ([1] * 9, [5, 6, 4], 3),
        ([1] * 9, [11.76], 5),
    ],
)
def test_a_short_run_goes_on_while_it_is_in_doubt(stored, tmp_path, paces, qualities, count):
    plan = stored.plan.replace(evaluations=2, extra_evaluations=EXTRA_EVALUATIONS)
    with ShortRecorder(tmp_path, plan) as recorder:
        for event in log_of(paces, qualities).events:
            record = {"namespace": "", "event_type": "POINT_IN_TIME", "time_ms": event.time_ms}
            record |= {"key": event.key, "value": event.value, "metadata": event.metadata}
            recorder(0, f":::MLLOG {json.dumps(record)}")
            if recorder.has_enough():
                break
    assert event.metadata["samples_count"] == 1000 * count


PUBLISHED_ENV = {"OVERWRITTEN_NUM_LAYERS": "32", "NCCL_MIN_CTAS": "16", "VBOOST_VALUE": "1"}


def with_settings(config, env=None, launcher_env=None):
    benchmark, logged = config.benchmark, {"max_sequence_length": 8192, "opt_lr": 0.0004}
    benchmark = benchmark.replace(
        command=benchmark.command.replace(env=PUBLISHED_ENV | (env or {})),
        published=benchmark.published.replace(env=PUBLISHED_ENV, logged=logged),
    )
    return config.replace(
        benchmark=benchmark, launcher=config.launcher.replace(env=launcher_env or {})
    )


@pytest.mark.parametrize(
    ("env", "launcher_env", "logged", "code"),
    [
        ({"DATADIR": "/data"}, {}, {"max_sequence_length": 8192, "opt_lr": 0.00039999999}, None),
        ({"NCCL_MIN_CTAS": "8", "VBOOST_VALUE": "0"}, {"HF_TOKEN": None}, {}, "other_settings"),
        ({"OVERWRITTEN_NUM_LAYERS": "28"}, {}, {}, "other_work"),
        ({"NVTE_NVFP4_DISABLE_RHT": "1"}, {}, {}, "other_work"),
        ({}, {"FP4": "True"}, {}, "other_work"),
        ({}, {"USE_SYNTHETIC_DATA": None}, {}, "other_work"),
        ({}, {}, {"max_sequence_length": 4096}, "other_work"),
    ],
)
def test_other_work_is_neither_healthy_nor_valid(stored, results, env, launcher_env, logged, code):
    config, log = with_settings(stored.plan.config, env, launcher_env), log_of([1], **logged)
    short, is_other_work = projection_of(config, log), code == "other_work"
    assert {each.code for each in short.findings} == {code, "replay"} - {None}
    assert short.verdict == ("failed" if is_other_work else "healthy")

    valid = next(each.result for each in results["llama31_8b"] if each.name == NEBIUS)
    found = list(against_published(config, config.benchmark.published, [log], valid))
    expected = {code} if is_other_work else {code, "published"} - {None}
    assert {each.code for each in found} == expected
    assert valid.with_findings(found).verdict == ("provisional" if is_other_work else "valid")
    if is_other_work:
        with pytest.raises(NotSubmittable, match="not the published runs' work"):
            _require_fit(stored.path, valid.with_findings(found))


def test_the_scripts_inherit_only_the_sites_variables(stored):
    config = with_settings(stored.plan.config, {}, {"NCCL_ALGO": None, "NCCL_MIN_CTAS": "8"})
    kept = ["PATH", "SLURM_MPI_TYPE", "ENROOT_DATA_PATH", "https_proxy", "NCCL_IB_HCA", "NCCL_ALGO"]
    leftovers = ["FP4", "EXTRA_ARGS", "SEED_BASE", "NCCL_NET", "BASH_ENV", "MY_API_TOKEN"]
    assert withheld_variables(config, kept + leftovers) == set(leftovers)
    from_shell, overridden = unused_variable_findings(config, kept + leftovers)
    assert "get NCCL_NET from" in from_shell.message and "NCCL_MIN_CTAS" in overridden.message
    ordinary = config.replace(benchmark=config.benchmark.replace(published=None))
    assert not withheld_variables(ordinary, leftovers)
