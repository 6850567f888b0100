"""The compliance tests: the SUT must not cache results, and must answer the same when timed."""

from collections.abc import Sequence
from statistics import median

from scipy.special import bdtr as binomial_cdf

from trainbench.config.inference import Inference
from trainbench.core.findings import Finding, error, warning
from trainbench.inference.loadgen.accuracy import Answers, against_labels, agreement, too_short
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
    for what, field in (("answer", "seconds"), ("first token", "first_token_s")):
        times = [(getattr(first, field), getattr(second, field)) for first, second in pairs]
        ratio = median(second / first for first, second in times)
        faster = sum(second < first - MIN_SAVING_S for first, second in times)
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


def check_timed_answers(
    timed: Sequence[Answer], accuracy_run: Outcome, config: Inference
) -> list[Finding]:
    """Answers sampled from a timed run must match the accuracy run's, or score at least as well."""
    if not timed:
        return []
    untimed, metric = Answers.of(accuracy_run), config.accuracy.metric
    outputs = [answer.value for answer in timed]
    expected = [untimed.values[answer.sample] for answer in timed]
    labels = [accuracy_run.labels[answer.sample] for answer in timed]
    agreed, required = agreement(outputs, expected), config.system.agreement
    is_as_good = agreed >= required
    if not is_as_good and any(label is not None for label in labels):
        untimed_score = against_labels(expected, labels, metric)
        is_as_good = against_labels(outputs, labels, metric) >= untimed_score > 0
    if not is_as_good:
        message = (
            f"When timed, the system answers differently: {len(timed)} answers agree to "
            f"{agreed:.1%} with the accuracy run's, and need {required:.1%} (system.agreement)."
        )
        return [error("timed_answers", message)]
    if lengths := too_short([a.tokens for a in timed], [untimed.tokens[a.sample] for a in timed]):
        return [error("timed_answers", f"Timed answers have {lengths} of the accuracy run.")]
    return []
