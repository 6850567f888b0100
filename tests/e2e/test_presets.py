"""A preset as a whole benchmark: its data set, its scores and its targets."""

import pytest
from support.inference import SYSTEMS, drafted, errors_of, infer, message_of

from trainbench.config.inference import Accuracy
from trainbench.core.errors import BadInput
from trainbench.inference.dataset import read
from trainbench.inference.targets import check_targets


@pytest.fixture
def whole(tmp_path):
    (tmp_path / "numbers.txt").write_text("\n".join(map(str, range(20))))
    return ["preset=doubling", f"dataset.path={tmp_path}/numbers.txt", "scenario=offline"]


def test_a_preset_brings_its_system_data_and_targets(tmp_path, whole):
    result = infer(tmp_path / "out", *whole)
    assert (result.verdict, result.name, result.config.system.loaded_samples) == (
        "valid",
        "doubling",
        10,
    )
    assert list(map(str, result.accuracy.scores)) == [
        "right is 100, and must be at least 99",
        "largest is 38, and must be at least 30 and at most 38",
    ]


def test_a_system_that_misses_a_target_gets_no_metric(tmp_path, whole):
    result = infer(tmp_path / "out", *whole, "system.wrong_every=10", "compliance=off")
    assert (errors_of(result), result.metric) == (["accuracy"], None)
    assert "right is 90, and must be at least 99" in message_of(result, "accuracy")


def test_a_target_without_a_score_measures_the_reference(tmp_path, whole):
    measured = ("accuracy.targets.right.reference=null", "system.reference.wrong_every=4")
    result = infer(tmp_path / "out", *whole, *measured, "system.wrong_every=5", "compliance=off")
    assert (result.accuracy.score, result.accuracy.reference) == (80, 75)


def test_large_outputs_are_condensed_before_they_are_scored(tmp_path, whole):
    condensed = "dataset._target_=scripted_datasets.Condensed"
    result = infer(tmp_path / "out", *whole, condensed, "compliance=off")
    assert [score.value for score in result.accuracy.scores] == [0, 39]


def test_a_bad_file_is_named_before_any_test(tmp_path, whole):
    (tmp_path / "numbers.txt").write_text("1\ntwo\n")
    with pytest.raises(BadInput, match=r"Cannot read dataset\.path as Numbers: .*'two'"):
        infer(tmp_path / "out", *whole)


def test_a_misspelt_score_is_named_before_any_test(tmp_path, whole):
    with pytest.raises(BadInput, match="has rigth, but the scores are right, largest"):
        infer(tmp_path / "out", *whole, "accuracy.targets.rigth.at_least=90", "system.fault=raise")


def test_a_subclass_may_give_more_scores_than_its_base_class_names(whole):
    settings = drafted(*whole, "dataset._target_=scripted_datasets.Rescored").plan.config.dataset
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SYSTEMS)
        assert not read(settings).score_names


def test_without_its_data_a_preset_gives_only_its_slo():
    config = drafted("preset=doubling").plan.config
    assert (config.name, config.dataset, config.limit.latency_ms) == ("embedding", None, 2000)


def test_a_chosen_system_replaces_the_presets_own(whole):
    system = drafted(*whole, "system=talker", "system.loaded_samples=4").plan.config.system
    assert (system.target, system.loaded_samples) == ("scripted_systems.Talker", 4)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("dataset.path=/no/such/file", "does not exist"),
        ("traffic.data=prompts.csv", "drop traffic.data"),
        ("accuracy.reference_score=0.5", "accuracy.targets.SCORE.reference"),
        ("preset.rules.samples=2", "without `preset.`"),
        ("rules.samples=2", "Only a preset's file"),
        ("accuracy.targets.right.at_least=0.99", "write 99 for 99%"),
        ("accuracy.targets.right.at_most=1.1", "write 99 for 99%"),
        ("accuracy.targets.right={at_least:110,at_most:90}", "at_least is above at_most"),
        ("accuracy.targets.largest.between=[120,10]", "lower bound"),
    ],
)
def test_keys_that_contradict_a_preset_are_refused(whole, override, message):
    with pytest.raises(BadInput, match=message):
        drafted(*whole, override)


@pytest.mark.parametrize(("tokens", "errors"), [(89.9, 1), (90, 0), (110, 0), (110.1, 1)])
def test_both_bounds_of_a_target_hold(tokens, errors):
    settings = Accuracy(targets={"length": {"reference": 100, "at_least": 90, "at_most": 110}})
    assert len(check_targets({"length": tokens}, {}, settings)[1]) == errors
