"""The compliance tests: the SUT must not cache results, and must answer the same when timed."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, sqrt
from statistics import fmean, median, stdev

from scipy.special import bdtr as binomial_cdf
from scipy.special import stdtrit as t_quantile

from trainbench.config.inference import Inference, Target
from trainbench.core.findings import Finding, error, warning
from trainbench.inference.dataset import Scoring
from trainbench.inference.loadgen.accuracy import Answers, against_labels, agreement, wrong_length
from trainbench.inference.loadgen.protocol import Answer, Outcome

# A cache is suspected if repeats take less than this share of the time and pass a sign test.
CACHED_TIME_RATIO = 0.8
SIGNIFICANCE = 0.011  # the chance that 13 or more of 16 repeats are faster without a cache
MIN_SAVING_S = 0.0005  # a repeat counts as faster only if it saves this much
MAX_CACHED_SHARE = 0.1  # of the prompt tokens, by the server's own count
# A cache is suspected if requests under load take less than this share of a lone request's time.
LOADED_TIME_RATIO, MIN_LOADED_SAVING_S = 0.25, 0.002
ADVICE = (
    "A benchmark repeats its samples, so switch the cache off, or pass compliance=false for a "
    "provisional result."
)
# A data set's score is known only for a group of answers, so its noise is that between groups.
MIN_GROUPS, MAX_GROUPS = 8, 20
FALSE_ALARMS = 0.0005  # the chance that noise alone takes one score beyond its allowance

ScoreGroups = Callable[[list[Scoring]], list[dict[str, float]]]


def check_caching(repeats: Outcome) -> list[Finding]:
    """Check that each sample, sent twice in a row, took as long the second time."""
    cached, prompt = repeats.measurement.cached_tokens, repeats.measurement.prompt_tokens
    if cached and prompt and cached > MAX_CACHED_SHARE * prompt:
        message = (
            f"The server reports that {cached / prompt:.0%} of the prompt tokens came from its "
            f"prefix cache. {ADVICE}"
        )
        return [error("caching", message)]
    pairs = list(zip(repeats.service_times[0::2], repeats.service_times[1::2], strict=True))
    if 0.5 ** len(pairs) > SIGNIFICANCE:
        return [warning("compliance_skipped", "The test for caching needs at least 8 samples.")]
    values = [answer.value for answer in repeats.answers]
    is_same = [first == second for first, second in zip(values[0::2], values[1::2], strict=True)]
    for what, field in (("answer", "seconds"), ("first token", "first_token_s")):
        times = [(getattr(first, field), getattr(second, field)) for first, second in pairs]
        ratio = median(second / first for first, second in times)
        is_faster = [second < first - MIN_SAVING_S for first, second in times]
        if field == "seconds":  # a sampled answer may be faster just because it is shorter
            is_faster = [fast and same for fast, same in zip(is_faster, is_same, strict=True)]
        faster = sum(is_faster)
        if (
            ratio < CACHED_TIME_RATIO
            and binomial_cdf(len(pairs) - faster, len(pairs), 0.5) <= SIGNIFICANCE
        ):
            message = (
                f"A repeated sample gets its {what} in {ratio:.0%} of the time, so the system "
                f"caches across requests. {ADVICE}"
            )
            return [error("caching", message)]
    return []


def check_timed_caching(timed: Outcome, repeats: Outcome) -> list[Finding]:
    """Detect a cache that stores an answer only after more than two requests for it."""
    if not (timed.service_times and repeats.service_times):
        return []
    alone = min(request.seconds for request in repeats.service_times)
    loaded = median(request.seconds for request in timed.service_times)
    if loaded > min(LOADED_TIME_RATIO * alone, alone - MIN_LOADED_SAVING_S):
        return []
    message = (
        f"When timed, most requests take under {1000 * loaded:,.2f} ms, but the fastest one sent "
        f"alone took {1000 * alone:,.2f} ms, so the system caches across requests. {ADVICE}"
    )
    return [error("caching", message)]


def check_duplicates(timed: Outcome, distinct: int) -> list[Finding]:
    """Timing cannot tell computing duplicates once from honest batching, so this only warns."""
    batch = max((request.load for request in timed.service_times), default=0)
    if timed.style == "stream" or batch <= distinct:
        return []
    message = (
        f"Batches had up to {batch:,} requests, but only {distinct:,} samples differ. If the "
        "system computes equal inputs once, its result is too good. Use far more samples than "
        "system.max_batch."
    )
    return [warning("duplicate_samples", message)]


def check_timed_answers(
    timed: Outcome, accuracy_run: Outcome, config: Inference, score_groups: ScoreGroups
) -> list[Finding]:
    """Answers sampled from a timed run must match the accuracy run's, or score as well."""
    if not timed.answers:
        return []
    untimed = Answers.of(accuracy_run)
    if config.dataset:
        # One answer for each sample, because a sample's repeats share its untimed answer's luck.
        answers = list({answer.sample: answer for answer in timed.answers}.values())
        problem = _worse_answers(timed.answers, answers, untimed, config, score_groups)
    else:
        answers = timed.answers
        problem = _other_answers(answers, untimed, accuracy_run.labels, config)
    if problem:
        return [error("timed_answers", problem)]
    lengths = [answer.tokens for answer in answers]
    expected = [untimed.tokens[answer.sample] for answer in answers]
    changes = [ours - theirs for ours, theirs in zip(lengths, expected, strict=True)]
    tokens, count = fmean(lengths), len(answers)
    if config.dataset and (of_all := _tokens_of_all_samples(timed, config)):
        tokens, expected, count = of_all, untimed.tokens, timed.sample_count
    noise = _noise(changes, count) if config.dataset else 0
    if wrong := wrong_length(tokens, fmean(expected), noise):
        return [error("timed_answers", f"Timed answers have {wrong} of the accuracy run.")]
    return []


def check_timed_lengths(timed: Outcome, expected: float, config: Inference) -> list[Finding]:
    """Timed samples that have no score are judged by length alone, as in MLPerf's TEST09."""
    if not (tokens := timed.measurement.output_tokens):
        return []
    lengths = list({answer.sample: answer.tokens for answer in timed.answers}.values())
    count = min(config.system.loaded_samples or timed.sample_count, timed.measurement.requests)
    noise = 0 if _tokens_of_all_samples(timed, config) else _noise(lengths, count)
    if wrong := wrong_length(tokens, expected, noise):
        return [error("timed_answers", f"Timed answers have {wrong} of the reference.")]
    return []


def _tokens_of_all_samples(timed: Outcome, config: Inference) -> float | None:
    """The mean length of a run's answers, if it answered every sample equally often."""
    measured, samples = timed.measurement, timed.sample_count
    has_all = (config.system.loaded_samples or samples) >= samples
    is_even = config.scenario != "multi_stream" and not measured.requests % samples
    return measured.output_tokens if has_all and is_even and not measured.failed else None


def _other_answers(
    timed: Sequence[Answer], untimed: Answers, labels: Sequence[object], config: Inference
) -> str | None:
    outputs = [answer.value for answer in timed]
    expected = [untimed.values[answer.sample] for answer in timed]
    agreed, required = agreement(outputs, expected), config.system.agreement
    if agreed >= required:
        return None
    labels, metric = [labels[answer.sample] for answer in timed], config.accuracy.metric
    if any(label is not None for label in labels):
        untimed_score = against_labels(expected, labels, metric)
        if against_labels(outputs, labels, metric) >= untimed_score > 0:
            return None
    return (
        f"When timed, the system answers differently: {len(timed)} answers agree to "
        f"{agreed:.1%} with the accuracy run's, and need {required:.1%} (system.agreement)."
    )


def _worse_answers(
    timed: Sequence[Answer],
    distinct: Sequence[Answer],
    untimed: Answers,
    config: Inference,
    score_groups: ScoreGroups,
) -> str | None:
    """Judge answers by a data set's scores. Where it cannot score them, they have to agree."""
    if all(answer.value == untimed.values[answer.sample] for answer in timed):
        return None
    other = partial(_other_answers, timed, untimed, [None] * len(untimed.values), config)
    # Generated texts can be much alike and still differ in the one word that is scored.
    if not any(untimed.tokens) and not other():
        return None
    pairs = _paired_scores(distinct, untimed, config, score_groups)
    if not pairs:
        return other()
    for name, scores in pairs.items():
        before, changes = fmean(old for old, _ in scores), [new - old for old, new in scores]
        fall, rise = _allowed_changes(config.accuracy.targets[name], config.accuracy.target)
        change, noise = fmean(changes), _noise(changes, len(changes))
        if change + noise < -fall * abs(before) or change - noise > rise * abs(before):
            return (
                f"When timed, the system answers worse: on {len(distinct)} samples {name} is "
                f"{before + change:.4g}, against {before:.4g} in the accuracy run. Noise explains "
                f"a difference of {noise:.2g}."
            )
    return None


def _paired_scores(
    timed: Sequence[Answer], untimed: Answers, config: Inference, score_groups: ScoreGroups
) -> dict[str, list[tuple[float, float]]]:
    """Each group's untimed and timed score, for the targets that enough groups have a score of."""
    assert config.dataset
    count, requests = min(len(timed), MAX_GROUPS), []
    for group in (timed[start::count] for start in range(count)):
        indices = [answer.sample for answer in group]
        for outputs in ([untimed.values[at] for at in indices], [one.value for one in group]):
            requests.append(Scoring(dataset=config.dataset, indices=indices, outputs=outputs))
    scores = score_groups(requests)
    groups = list(zip(scores[0::2], scores[1::2], strict=True))
    pairs = {
        name: [(old[name], new[name]) for old, new in groups if name in old and name in new]
        for name in config.accuracy.targets
    }
    return {name: found for name, found in pairs.items() if len(found) >= MIN_GROUPS}


def _allowed_changes(target: Target, percent: float) -> tuple[float, float]:
    """How far a score may fall and rise, as shares of it. A higher score may be the worse one."""
    if target.between:
        return 1 - percent / 100, 1 - percent / 100
    at_least = target.at_least or (None if target.at_most else percent)
    fall = max(1 - at_least / 100, 0) if at_least else inf
    return fall, max(target.at_most / 100 - 1, 0) if target.at_most else inf


def _noise(values: Sequence[float], count: int) -> float:
    """How far the mean of `count` values that scatter as these do may be off by chance."""
    if len(values) < 2:
        return 0
    return float(t_quantile(len(values) - 1, 1 - FALSE_ALARMS)) * stdev(values) / sqrt(count)
