"""Timed answers that differ from the accuracy run's, and the bounds on the length of answers."""

import random
from statistics import fmean

import pytest

from trainbench.config.compose import compose_inference
from trainbench.config.inference import Accuracy, DatasetSettings
from trainbench.inference.loadgen.accuracy import Answers, check_accuracy
from trainbench.inference.loadgen.compliance import (
    check_caching,
    check_timed_answers,
    check_timed_lengths,
)
from trainbench.inference.loadgen.protocol import Answer, Measurement, Outcome, ServiceTime

PLAIN = compose_inference(["system=endpoint"])
SAMPLES = 1000


def with_target(**target):
    dataset = DatasetSettings(_target_="unused")
    return PLAIN.replace(dataset=dataset).replace(accuracy=Accuracy(targets={"right": target}))


def score_groups(groups):
    return [{"right": 100 * fmean(text.endswith("yes") for text in g.outputs)} for g in groups]


def outcome(values, tokens, kept=SAMPLES):
    answers = [Answer(sample=at, value=values[at], tokens=tokens[at]) for at in range(len(values))]
    return Outcome(
        measurement=Measurement(requests=len(values), seconds=1, output_tokens=fmean(tokens)),
        style="stream",
        sample_count=len(values),
        labels=[None] * len(values),
        answers=answers[:kept],
    )


def sampled(rng, right=0.8, length=1000, kept=SAMPLES):
    """Answers that are alike but for their last word, with lengths that scatter widely."""
    values = [
        "a b c d e f g h " + ("yes" if rng.random() < right else "no") for _ in range(SAMPLES)
    ]
    return outcome(values, [2 + round(rng.expovariate(1 / length)) for _ in values], kept)


def failures(trials, config, **timed):
    rng = random.Random(0)
    return sum(
        bool(
            check_timed_answers(sampled(rng, kept=200, **timed), sampled(rng), config, score_groups)
        )
        for _ in range(trials)
    )


def test_an_honest_sampling_system_passes():
    assert failures(100, with_target()) == 0


@pytest.mark.parametrize("careless", [{"right": 0.5}, {"length": 600}, {"length": 1600}])
def test_a_system_that_is_careless_when_timed_nearly_always_fails(careless):
    assert failures(20, with_target(), **careless) >= 19


@pytest.mark.parametrize(("right", "failed"), [(0.4, 0), (1, 5)])
def test_a_score_with_an_upper_bound_may_only_fall(right, failed):
    assert failures(5, with_target(at_most=101), right=right) == failed


def test_answers_that_cannot_be_scored_in_groups_must_agree():
    timed, untimed = (outcome([text] * 20, [5] * 20) for text in ("yes", "no"))
    (found,) = check_timed_answers(timed, untimed, with_target(), lambda asked: [{}] * len(asked))
    assert "agree to 0.0%" in found.message


BOUNDS = [(89, 1), (90, 0), (110, 0), (111, 1)]


@pytest.mark.parametrize(("tokens", "errors"), BOUNDS)
def test_answers_are_90_to_110_percent_as_long_without_a_preset(tokens, errors):
    ours, theirs = (outcome(["a", "b"], [count] * 2) for count in (tokens, 100))
    _, findings = check_accuracy(Answers.of(ours), Answers.of(theirs), [None] * 2, Accuracy())
    assert [finding.code for finding in findings] == ["accuracy"] * errors
    assert len(check_timed_answers(ours, theirs, PLAIN, score_groups)) == errors


@pytest.mark.parametrize(("tokens", "errors"), BOUNDS)
def test_timed_samples_of_their_own_are_judged_by_length(tokens, errors):
    timed = outcome(["a", "b"], [tokens - 50, tokens + 50])
    assert len(check_timed_lengths(timed, 100, with_target())) == errors


@pytest.mark.parametrize(("second", "codes"), [("long", ["caching"]), ("short", [])])
def test_a_repeat_that_is_faster_for_another_answer_is_no_cache(second, codes):
    times = [ServiceTime(1, 0.1, 2, 20), ServiceTime(1, 0.1, 1, 10)] * 16
    repeats = outcome(["long", second] * 16, [20, 10] * 16).replace(service_times=times)
    assert [finding.code for finding in check_caching(repeats)] == codes
