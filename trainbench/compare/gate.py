"""The regression gate: B passes only if the runs show that it is not much slower than A."""

from trainbench.compare.pair import MEASURED_ONCE, TIME_TO_TRAIN, Decision, Outcome, Pair
from trainbench.core.findings import disturbances, warning
from trainbench.core.statistics import Ratio

# The upper end of a 90% interval is a one-sided 95% bound, as in any non-inferiority test.
BOUND_CONFIDENCE = 0.90
# Noisy runs may pass only if they show a speed-up, at this stricter confidence.
SPEEDUP_CONFIDENCE = 0.98
# B does not pass if its time to train over A's, or that ratio's upper bound, is above these.
MAX_TIME_RATIO, MAX_TIME_BOUND = 1.25, 1.5
ROUNDING = 1e-9
# With one of these warnings the runs are not independent measurements of one setup. Such a result
# does not pass, is no baseline from the store, and does not count in a trend.
UNSOUND = {"same_runs", "duplicate_log", "time_backwards", "short_time", "late_stop", "rank_died"}
UNSOUND |= {"maybe_resumed", "files_missing", "files_changed", "variables_changed"}
UNSOUND |= {"system_changed", "other_command", "log_lost", "unrecorded", "carried_state"}
UNSOUND |= {"idle_rank", "unexplained", "other_convergence", "derived_data", "settings_changed"}
UNSOUND |= {"replay", "untimed_work", "more_failures", "mixed_runs"}
# With one of these, an inference figure may stay the same while the system gets worse.
UNSOUND |= {"client_bottleneck", "at_ceiling", "unsteady", "easier_test", "lower_accuracy"}
# With one of these, the timed steps of `bench` were not those of steady training.
UNSOUND |= {"unsettled", "skipped_steps"}


def gated(pair: Pair, tolerance: float) -> Pair:
    """Add the gate's decision to a pair, along with the interval that it was made on."""
    if doubt := pair.undecidable:
        return pair.replace(gate=Decision(outcome="inconclusive", reason=doubt.message))
    if not (pair.ratio and pair.system):
        return pair.replace(gate=_without_score(pair))
    time = pair.ratio
    # `speed` is the ratio that is gated. `pair.system` is the ratio of the times per sample.
    speed = (pair.system if pair.by_time_per_sample else time).at(BOUND_CONFIDENCE)
    decision = _objection(pair, speed, time, tolerance) or _pass(pair, speed, time)
    if pair.by_time_per_sample:
        if decision.outcome == "inconclusive" and _is_surely_faster(time):
            return gated(pair.replace(by_time_per_sample=False), tolerance)
        if decision.outcome == "pass" and time.value > 1 + tolerance and (time.low or 0) > 1:
            message = "B's time to train is worse, and may be beyond the tolerance. Make more runs."
            pair = pair.replace(findings=[*pair.findings, warning("time_to_train", message)])
        return pair.replace(system=speed, gate=decision)
    return pair.replace(
        ratio=speed, system=pair.system if pair.convergence else speed, gate=decision
    )


def _without_score(pair: Pair) -> Decision:
    errors = {finding.code for finding in pair.findings if finding.level == "error"}
    if errors == {"invalid", "rcp_too_fast"} and any(
        finding.code == "rcp_tables" for finding in pair.findings
    ):
        reason = "B fails the check against an RCP table that is not A's. Use one table for both."
        return Decision(outcome="inconclusive", reason=reason)
    return Decision(outcome="regression", reason="B has no valid result.")


def _objection(pair: Pair, speed: Ratio, time: Ratio, tolerance: float) -> Decision | None:
    """Return the first reason not to pass. The reasons for a regression are checked first."""
    limit, double_limit = 1 + tolerance + ROUNDING, 1 + 2 * tolerance + ROUNDING
    allowed, what = f"{100 * tolerance:g}%", _measure(pair)
    failure = "converge or comply" if pair.measure == TIME_TO_TRAIN else "give a result"
    failed = f"{pair.b_failed_runs} of B's runs did not {failure}"
    unsound = [finding for finding in pair.findings if finding.code in UNSOUND]
    disturbed = disturbances(pair.findings)  # A's come before B's

    def verdict(outcome: Outcome, reason: str) -> Decision:
        return Decision(outcome=outcome, reason=reason)

    if pair.b_failed_runs and not pair.a_failed_runs:
        return verdict("regression", f"{failed}, and all of A's did.")
    if pair.b_was_disturbed:
        return verdict("inconclusive", f"B was disturbed, so repeat it. {disturbed[-1].message}")
    if _is_beyond(speed, limit):
        return verdict("regression", f"B's {what} is worse than A's by more than {allowed}.")
    if (time.low or 0) > limit:
        return verdict(
            "regression", f"B's {pair.measure} is worse than A's by more than {allowed}."
        )
    if pair.b_failed_runs:
        return verdict("inconclusive", f"{failed}, nor did {pair.a_failed_runs} of A's.")
    # A disturbance only slows A down, so it may hide a regression but cannot fake one.
    if disturbed:
        return verdict(
            "inconclusive",
            f"A was disturbed, which could hide a slow-down, so repeat it. {disturbed[0].message}",
        )
    if unsound:
        return verdict(
            "inconclusive", f"The runs cannot show that B is no slower. {unsound[0].message}"
        )
    if pair.answer_shortfall > tolerance + ROUNDING:
        shorter = f"B's answers are {pair.answer_shortfall:.1%} shorter than A's"
        return verdict("inconclusive", f"{shorter}, which could hide a slow-down.")
    if speed.high is None:
        return verdict("inconclusive", MEASURED_ONCE)
    is_narrow = speed.high / speed.centre <= double_limit
    if (
        speed.centre > limit
        or speed.high > double_limit
        or not (is_narrow or _is_surely_faster(speed))
    ):
        return verdict(
            "inconclusive",
            f"The runs vary too much to show that B's {what} is within {allowed} of A's: the ratio "
            f"may be {speed.low:.3f} to {speed.high:.3f}. Make more runs.",
        )
    # A commit may have made the latest result faster, and the rest of the pool would hide its loss.
    if pair.over_latest and _is_beyond(pair.over_latest.at(BOUND_CONFIDENCE), limit):
        return verdict(
            "inconclusive",
            f"B's {what} is within {allowed} of the pool's, but {pair.over_latest.centre - 1:.1%} "
            "worse than that of its latest result. B may have lost a recent gain.",
        )
    time = time.at(BOUND_CONFIDENCE)
    if time.value > max(MAX_TIME_RATIO, limit) or (time.high or 0) > max(
        MAX_TIME_BOUND, double_limit
    ):
        return verdict(
            "inconclusive",
            f"B's {pair.measure} may be as much as {time.high:.2f} times A's, which is too much "
            "to put down to luck in convergence. Make more runs.",
        )
    return None


def _pass(pair: Pair, speed: Ratio, time: Ratio) -> Decision:
    assert speed.high
    slowdown, overall = speed.high - 1, (time.at(BOUND_CONFIDENCE).high or time.value) - 1
    reason = f"With 95% confidence, B's {_measure(pair)} is {_at_worst(slowdown)} than A's."
    if pair.by_time_per_sample:
        reason += f" Its time to train, luck in convergence included, is {_at_worst(overall)}."
    return Decision(
        outcome="pass", reason=reason, largest_slowdown=slowdown, largest_score_slowdown=overall
    )


def _is_beyond(ratio: Ratio, limit: float) -> bool:
    # `centre` is the ratio of the runs' geometric means, and `value` is that of the scores.
    return ratio.centre > limit and (ratio.low is None or ratio.low > 1)


def _is_surely_faster(ratio: Ratio) -> bool:
    return (ratio.at(SPEEDUP_CONFIDENCE).high or 1) < 1


def _measure(pair: Pair) -> str:
    return "time per sample" if pair.by_time_per_sample else pair.measure


def _at_worst(slowdown: float) -> str:
    return f"at most {slowdown:.1%} worse" if slowdown >= 0 else f"at least {-slowdown:.1%} better"
