"""A full size chooses faster settings for its GPUs, and survives a wrong choice."""

from pathlib import Path

import pytest
from support import CONFIGS

from trainbench.config.closed_division import check_closed_division
from trainbench.config.compose import compose
from trainbench.config.memory import estimate
from trainbench.config.speed import faster_settings, with_settings
from trainbench.jobs.lifecycle import start
from trainbench.jobs.plan import Request
from trainbench.rules.run import value_of
from trainbench.series import chosen_settings
from trainbench.series.job import Series

GIB = 2**30
STORED = Path(__file__).parents[1] / "stored/chosen_settings_1.json"
ON_GPUS = ["launcher=slurm", "launcher.gpus_per_node=8"]


def chosen_for(name, gpu_gib, *overrides, host_gib=2048):
    config = compose([f"benchmark={name}", *overrides]).placed(8)
    settings = faster_settings(config, gpu_gib * GIB, host_gib * GIB)
    check_closed_division(faster := with_settings(config, settings))
    assert not settings or estimate(faster).total < gpu_gib * GIB / 1.2
    return settings


def test_more_memory_buys_more_speed():
    assert chosen_for("llama31_8b", 0) == chosen_for("llama31_8b", 40) == {}
    assert chosen_for("llama31_8b", 140) == {"recompute": False, "zero": 1}
    assert chosen_for("llama31_8b", 288) == {"recompute": False, "zero": 1, "max_micro_batch": 2}


def test_a_model_that_a_nodes_ram_cannot_hold_stays_partitioned():
    assert chosen_for("llama31_8b", 140, host_gib=256) == {"recompute": False}
    assert "zero" not in chosen_for("llama2_70b_lora", 288)


def test_the_users_settings_win_even_where_they_equal_the_shipped_ones():
    stated = "deepspeed=zero3", "benchmark.deepspeed.max_micro_batch=1"
    assert chosen_for("llama31_8b", 288, *stated) == {"recompute": False}
    assert "recompute" not in chosen_for("llama31_8b", 288, "benchmark.deepspeed.recompute=true")


@pytest.mark.parametrize(
    ("words", "chooses"),
    [
        (["benchmark=llama31_8b"], True),
        (["benchmark=llama31_8b", "launcher.array=true"], False),
        (["benchmark=flux1"], False),  # its activations have no estimate
        (["benchmark=llama_1b"], False),
    ],
)
def test_only_official_language_models_choose(words, chooses):
    request = Request.of("run", [*words, *ON_GPUS, "tracking=off"], dry_run=True)
    assert Series.draft(request).plan.chooses_settings == chooses


def test_a_stored_choice_still_opens():
    chosen = chosen_settings.ChosenSettings.load(STORED)
    assert chosen.applied_to(compose(["benchmark=llama31_8b"])).built_in.deepspeed.zero == 1


@pytest.mark.trains
def test_an_oom_in_a_later_run_repeats_the_series_frugally(tmp_path, data_cache, monkeypatch):
    monkeypatch.setenv("TRAINBENCH_DATA", str(data_cache))
    monkeypatch.setattr(chosen_settings, "faster_settings", lambda *_: {"max_micro_batch": 4})
    words = ["benchmark.workload._target_=short_of_memory.ShortOfMemory", f"out={tmp_path / 'out'}"]
    words += ["device=cpu", "procs_per_node=1", "tracking=off", "runs=2", "launcher.retries=0"]
    words += ["benchmark.global_batch_size=4", "benchmark.deepspeed.max_micro_batch=2"]
    words += ["benchmark.eval_every=4", "benchmark.target.value=9", "benchmark.division=open"]
    words += ["benchmark.workload.eval_sequences=2", "benchmark.compile=false"]
    series = Series.draft(Request.of("run", words, [CONFIGS]))
    series.draft_plan = series.plan.replace(chooses_settings=True)
    follower, fall_back = Series(series.path), chosen_settings.fall_back

    def micro_batches(of):
        return [value_of(log, "micro_batch_size") for log in of.logs().values()]

    def watched_fall_back(*arguments):
        assert micro_batches(follower) == [4]
        assert "max_micro_batch=4" in follower.facts()["chosen_settings"]
        return fall_back(*arguments)

    monkeypatch.setattr(chosen_settings, "fall_back", watched_fall_back)
    start(series)
    assert micro_batches(series) == micro_batches(follower) == [2, 2]
    assert "chosen_settings" not in series.facts()
    assert (series.path / "before_fallback/1/result_0.txt").is_file()
    result = Series(series.path).result()
    assert "out_of_memory" in {finding.code for finding in result.findings}
    assert result.verdict != "invalid"
