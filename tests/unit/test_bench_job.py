"""`bench` without ranks: its plans, and what it makes of the launches that it is given."""

import json
import shutil
from random import Random

import pytest
from support import CONFIGS, ROOT

from trainbench import api
from trainbench.core.errors import BadInput, Stopped
from trainbench.jobs.driver import run_units
from trainbench.jobs.plan import Request
from trainbench.launch.nodes import Failure
from trainbench.launch.protocol import Metered
from trainbench.launch.system import System
from trainbench.report.formats import FORMATS
from trainbench.scaling.bench import job as job_module
from trainbench.scaling.bench.job import Bench
from trainbench.scaling.bench.plan import Measurement
from trainbench.scaling.bench.planning import prepared
from trainbench.scaling.bench.result import BenchResult
from trainbench.scaling.bench.spec import Launch
from trainbench.scaling.bench.tuning import space_of
from trainbench.series.job import Series

CONFIG = {"model_type": "llama", "vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 2}
H100S = "launcher=slurm", "launcher.gpus_per_node=8", "precision=bf16"
H100 = System(software={}, hardware={"gpu": "NVIDIA H100 80GB HBM3"})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my model, v2.json").write_text(json.dumps(CONFIG))


def draft(*words, out="out"):
    return Bench.draft(Request.of("bench", [*words, "tracking=off", f"out={out}"], [CONFIGS]))


def batches(*words):
    configs = [point.training for point in draft("device=cpu", *words).plan.points]
    return [(config.built_in.global_batch_size, *config.batches()) for config in configs]


@pytest.fixture
def measure(monkeypatch):
    """Run a job whose launches take `seconds(config)` a step, or raise, or give None for an OOM."""

    def measure(job, seconds, noise=0.001, variables=(), **fields):
        random = Random(job.path.name)

        def launch_once(pool, spec, parameters):
            measure.launched.append(spec)
            if (step := seconds(spec.config)) is None:
                return Measurement(is_oom=True, message="Rank 0 ran out of memory.")
            tokens = spec.config.built_in.workload["sequence"]
            launch = Launch(
                seconds=[step * random.gauss(1, noise)] * 10,
                **{"warm_up_steps": 5, "is_settled": True} | fields,
                peak_memory_bytes=2**30,
                parameters=1000,
                tokens_per_sample=tokens,
                flops_per_sample=tokens * (1e9 + 1e7 * tokens) if spec.counts_flops else None,
            )
            power = [Metered(joules=10 * step * 8 * 600)] * spec.config.nodes
            return Measurement(launch=launch, system=H100, power=power, variables=dict(variables))

        monkeypatch.setattr(job_module, "launch_once", launch_once)
        job = job.create() if job.draft_plan else job
        run_units(job, job.remaining())
        return job.result()

    measure.launched = []
    return measure


def test_the_global_batch_is_the_benchmarks_unless_the_micro_batch_does_not_fit_into_it():
    assert batches("micro_batch=4,6,64") == [(32, 4, 4), (36, 6, 3), (128, 64, 1)]


def test_a_models_global_batch_grows_with_the_ranks_unless_it_is_given():
    model = "model=my model, v2.json"
    assert batches(model, "micro_batch=3", "procs_per_node=1,4") == [(3, 3, 1), (12, 3, 1)]
    assert batches(model, "micro_batch=2", "benchmark.global_batch_size=16") == [(16, 2, 4)]
    assert batches(model, "micro_batch=2", "global_batch=8", "zero=0,3") == [(8, 2, 2)] * 2
    assert batches(model, "tune=true", "seq_len=2048") == [(32, 1, 16)]


def test_a_points_overrides_can_be_appended_to_the_command_that_found_them():
    words = "device=cpu", "model=my model, v2.json", "seq_len=8,16", "micro_batch=2,4"
    point = draft(*words).plan.points[2]
    (again,) = draft(*words, *point.overrides).plan.points
    assert again.config == point.config


def test_a_tuned_winner_keeps_the_given_settings_and_run_says_how_it_takes_a_model(measure):
    model, given = "model=my model, v2.json", ["benchmark.compile=false", "global_batch=4"]
    result = measure(job := draft("device=cpu", model, *given, "tune=true"), lambda config: 1.0)
    (again,) = draft("device=cpu", model, *result.winner.overrides).plan.points
    assert again.training.benchmark == result.winner.config.benchmark
    assert "benchmark.compile=false" in result.winner.overrides
    assert "train-on-your-text" in FORMATS[".md"](job.document())
    with pytest.raises(BadInput, match=r"benchmark\.model=.*train-on-your-text"):
        Series.draft(Request.of("run", ["model=config.json"]))


def test_the_mfu_on_cpus_names_the_peak_of_the_whole_node(measure):
    measure(job := draft("device=cpu", "launcher.peak_tflops=10"), lambda config: 1.0, noise=0)
    assert job.document().key_figures["Compute"] == (
        "3.359 TFLOP/s per node, 16.8% MFU of a peak of 20 TFLOP/s (2 ranks x launcher.peak_tflops)"
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model=x.json", "benchmark=llama_tiny"], "either model= or benchmark="),
        (["model=missing.json"], "missing.json does not exist"),
        (["micro_batch=4,0"], "micro_batch is '0'"),
        (["micro_batch=3", "benchmark.global_batch_size=32"], "micro_batch=3 does not divide"),
        (["steps=10,20"], "steps is '10,20'"),
        (["bench.steps=5"], "write steps="),
        (["runs=3"], "no use for runs"),
        (["benchmark=scripted"], "wrapped command has no steps"),
        (["benchmark=dlrm_tiny", "seq_len=8"], "no sequence length"),
        (["stesp=5"], "Unknown key stesp. Did you mean steps"),
    ],
)
def test_a_mistake_is_named(words, message):
    with pytest.raises(BadInput, match=message):
        draft(*words)


def test_a_model_that_fits_no_gpu_is_refused_before_the_queue():
    words = *H100S, "benchmark=llama31_8b", "benchmark.deepspeed.recompute=false"
    with pytest.raises(BadInput, match=r"cannot fit.*at most 288 GiB.*No other point"):
        prepared(draft(*words, "micro_batch=32,64").plan, None, has_real_nodes=False)
    prepared(draft(*words, "micro_batch=1,64").plan, None, has_real_nodes=False)
    with pytest.raises(BadInput, match="cannot fit"):
        draft(*words, "micro_batch=64").estimates()  # as a dry run does


def test_a_models_memory_is_not_guessed_where_transformers_cannot_be_asked(monkeypatch):
    monkeypatch.setattr("trainbench.series.built_model.stand_in_pool", lambda *_: None)
    (line,) = draft(*H100S, "model=my model, v2.json").estimates()
    assert "there is no estimate" in line


def test_a_time_is_projected_only_where_an_rcp_covers_the_work_and_the_batch_size(measure):
    axes = "benchmark.global_batch_size=8,32,256", "benchmark.workload.layers=32,2"
    job = draft(*H100S, "benchmark=llama31_8b", *axes)
    job.draft_plan = prepared(job.plan, None, has_real_nodes=False)
    points = measure(job, lambda config: 2.0, noise=0).points
    assert [bool(point.projected_seconds) for point in points] == [0, 0, 1, 0, 0, 0]
    assert 170_000 < points[2].projected_seconds / 2.0 * 32 < 200_000  # the RCP's samples


def test_points_are_ranked_by_the_work_of_one_gpu(measure):
    def seconds(config):  # two nodes are 90% efficient, and long sequences use the GPU better
        tokens = config.built_in.workload["sequence"]
        flops = 32 * tokens * (1e9 + 1e7 * tokens)
        return (
            flops / config.ranks / (400e12 if tokens == 64 else 500e12) / 0.9 ** (config.nodes - 1)
        )

    result = measure(job := draft(*H100S, "nodes=1,2", "seq_len=64,256"), seconds)
    assert [point.rank for point in result.points] == [3, 1, 4, 2]
    assert not any(point.is_tied for point in result.points)
    winner = result.winner
    assert winner.overrides == ["precision=bf16", "nodes=1", "benchmark.seq_len=256"]
    assert winner.performance.utilisation == pytest.approx(500 / 989, rel=0.005)
    assert winner.gpu_joules_per_step == pytest.approx(8 * 600 * winner.step_seconds, rel=0.005)
    assert result.points[0].tokens_per_s_per_device > winner.tokens_per_s_per_device
    text = FORMATS[".md"](job.document())
    assert "most work in total is done by nodes=2" in text and "600 W per GPU" in text
    # The points with the most nodes come first, and those that share their agents take turns.
    order = [(s.config.nodes, s.config.built_in.workload["sequence"]) for s in measure.launched]
    assert order == [(2, 64), (2, 256)] * 3 + [(1, 64), (1, 256)] * 3


def test_a_lead_within_the_noise_is_a_tie_and_an_oom_is_no_failure(measure):
    seconds = {1: 2.0, 2: 1.0, 4: 1.005, 8: None}
    job = draft("device=cpu", "micro_batch=1,2,4,8")
    result = measure(job, lambda config: seconds[config.batches().micro], noise=0.02)
    slow, *close, too_large = result.points
    assert sorted((point.rank, point.is_tied) for point in close) == [(1, False), (2, True)]
    assert (slow.rank, slow.is_tied, too_large.status, result.exit_code) == (3, False, "oom", 0)
    assert len(measure.launched) == 3 * 3 + 1 and "it is a tie" in FORMATS[".md"](job.document())


@pytest.mark.parametrize("tune", ["true", "false"])
def test_if_nothing_fits_there_is_one_message(measure, tune):
    result = measure(draft("device=cpu", f"tune={tune}"), lambda config: None)
    (finding,) = result.findings
    assert (result.best, result.exit_code) == (None, 2) and "Nothing fits" in finding.message


def tuned_seconds(config):
    settings, micro = config.built_in.deepspeed, config.batches().micro
    if config.built_in.compile:
        raise Failure("Rank 0 exited with code 1. Last output:\n  No C++ compiler", 1)
    if micro > (16 if settings.recompute else 4):
        return None
    return (1 + 4 / micro) * (1.3 if settings.recompute else 1) * (1 + abs(settings.zero - 1) / 10)


def test_an_interrupted_search_is_resumed_without_repeating_a_trial(measure):
    whole = measure(draft("device=cpu", "tune=true"), tuned_seconds, noise=0)
    expected, measure.launched = measure.launched, []

    def interrupted(config):
        if len(measure.launched) == 6:
            raise Stopped("Cancelled.")
        return tuned_seconds(config)

    with pytest.raises(Stopped):
        measure(job := draft("device=cpu", "tune=true", out="again"), interrupted, noise=0)
    assert not job.result().complete and job.document().verdict == "unfinished"
    del measure.launched[-1]
    resumed = measure(Bench(job.path), tuned_seconds, noise=0)
    assert [spec.config.benchmark for spec in measure.launched] == [
        spec.config.benchmark for spec in expected
    ]
    assert (
        resumed.winner.name
        == whole.winner.name
        == "micro_batch=16 zero=1 recompute=true compile=false"
    )
    assert [spec.is_trial for spec in expected[-4:]] == [True, False, False, False]
    assert resumed.exit_code == 0 and "No C++ compiler" in resumed.findings[0].message


@pytest.mark.parametrize("launches_that_fit", [0, 2])
def test_a_winner_that_later_runs_out_of_memory_gives_way_to_the_next(measure, launches_that_fit):
    def seconds(config):
        micro, repeats = config.batches().micro, [s for s in measure.launched if not s.is_trial]
        return None if micro == 16 and len(repeats) > launches_that_fit else 1 + 4 / micro

    fixed = "zero=1", "benchmark.compile=false", "benchmark.deepspeed.recompute=false"
    result = measure(draft("device=cpu", "tune=true", *fixed), seconds, noise=0)
    assert (result.winner.name, result.winner.launch_seconds) == ("micro_batch=8", [1.5] * 3)
    assert result.complete and not result.findings
    assert {point.micro_batch for point in result.points if point.status == "oom"} == {16}


def test_a_broken_workload_is_not_taken_for_one_that_does_not_fit(measure):
    def seconds(config):
        if config.batches().micro > 4:
            return
        raise BadInput("The loss is broken.")

    (point, *_) = measure(draft("device=cpu", "tune=true"), seconds).points
    assert (point.status, point.message) == ("failed", "The loss is broken.")


def test_only_a_series_needs_an_evaluation_within_its_steps():
    words = ["device=cpu", "benchmark.max_steps=5"]
    assert draft(*words).total == 3
    with pytest.raises(BadInput, match="first evaluation comes after 10 steps"):
        Series.draft(Request.of("run", words))


def test_tuning_searches_what_has_an_effect_and_was_not_given():
    def keys(*words):
        (point,) = draft("tune=true", *words).plan.points
        space = space_of(point.replace(parameters=10**9))
        return [knob.key.rpartition(".")[2] for knob in space.knobs], len(space.micro.values)

    everything = ["zero", "recompute", "overlap", "bucket_size", "prefetch_size", "compile"]
    assert keys(*H100S) == (everything, 3)
    assert keys(*H100S, "deepspeed=zero1", "micro_batch=2") == (everything[1:], 1)
    assert keys("device=cpu", "procs_per_node=1") == (["zero", "recompute", "compile"], 6)


@pytest.mark.parametrize(
    ("slowdown", "words", "fields", "outcome"),
    [
        (1, ["deepspeed=zero1"], {}, "pass"),
        (1.1, [], {}, "regression"),
        (None, [], {}, "regression"),
        (1, ["tune=true"], {}, "pass"),
        (1, ["repeats=1"], {}, "inconclusive"),
        (2, ["repeats=1"], {}, "inconclusive"),
        (1, [], {"is_settled": False}, "inconclusive"),
    ],
)
def test_the_gate_rests_on_the_variation_between_launches(
    measure, slowdown, words, fields, outcome
):
    measure(draft("device=cpu", out="a"), lambda config: 1.0)
    measure(draft("device=cpu", *words, out="b"), lambda config: slowdown, **fields)
    assert api.compare("a", "b", tolerance=0.03).outcome == outcome


@pytest.mark.parametrize(
    ("word", "key"),
    [
        ("seq_len=32", "sequence"),
        ("benchmark.workload.layers=1", "layers"),
        ("micro_batch=64", "batch"),
    ],
)
def test_results_of_different_work_are_refused(measure, word, key):
    measure(draft("device=cpu", out="a"), lambda config: 1.0)
    measure(draft("device=cpu", word, out="b"), lambda config: 1.0)
    with pytest.raises(BadInput, match=f"cannot be compared.*{key}"):
        api.compare("a", "b")


def test_a_variable_that_the_workload_reads_must_be_named(measure):
    measure(draft("device=cpu", out="a"), lambda config: 1.0)
    measure(draft("device=cpu", out="b"), lambda config: 0.5, variables={"$APP_LOOPS": "0c1f"})
    assert api.compare("a", "b", tolerance=0.03).outcome == "inconclusive"
    assert api.compare("a", "b", tolerance=0.03, changed=["APP_LOOPS"]).outcome == "pass"


def test_a_rerun_of_one_point_is_compared_with_that_point(measure):
    grid = measure(draft("device=cpu", "micro_batch=2,4", out="a"), lambda c: 1 / c.batches().micro)
    measure(draft("device=cpu", *grid.winner.overrides, out="b"), lambda config: 0.25)
    for sides in ("ab", "ba"):
        (pair,) = api.compare(*sides).pairs
        assert pair.ratio.value == pytest.approx(1, abs=0.01)
    measure(draft("device=cpu", "micro_batch=8", out="c"), lambda config: 0.25)
    with pytest.raises(BadInput, match="nothing in common"):
        api.compare("a", "c")


def test_a_stored_job_opens_and_gives_its_figures_again(tmp_path):
    job = Bench(shutil.copytree(ROOT / "tests/stored/bench_1", tmp_path / "copy"))
    assert job.result().points == BenchResult.load(job.path / "bench.json").points
    assert all(render(job.document()) for render in FORMATS.values())
