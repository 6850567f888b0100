"""The regression gate: B passes only if the runs show that it is not much slower than A."""

from trainbench.compare.pair import Decision, Outcome, Pair
from trainbench.core.findings import warning
from trainbench.core.statistics import Ratio

# The upper end of a 90% interval is a one-sided 95% bound, as in any non-inferiority test.
BOUND_CONFIDENCE = 0.90
# A wide interval lies below 1 by luck now and then, so a speed-up must be shown more surely.
SPEEDUP_CONFIDENCE = 0.98
# The most that is put down to luck in convergence: in the ratio of the scores, and in its bound.
MOST_LUCK, MOST_LUCK_BOUND = 1.25, 1.5
ROUNDING = 1e-9
# Warnings that the runs are not independent measurements of one setup.
UNSOUND = {
    *(
        "same_runs",
        "duplicate_log",
        "time_backwards",
        "short_time",
        "late_stop",
        "rank_died",
        "maybe_resumed",
        "files_missing",
    ),
    *(
        "files_changed",
        "variables_changed",
        "system_changed",
        "other_command",
        "log_lost",
        "unrecorded",
    ),
}


def gated(pair: Pair, tolerance: float) -> Pair:
    """The pair with its decision, and with the interval that the decision was made on."""
    if not (pair.ratio and pair.system):
        return pair.replace(gate=_without_score(pair))
    time = pair.ratio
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
        one.code == "rcp_tables" for one in pair.findings
    ):
        reason = "B fails the check against an RCP table that is not A's. Use one table for both."
        return Decision(outcome="inconclusive", reason=reason)
    return Decision(outcome="regression", reason="B has no valid result.")


def _objection(pair: Pair, speed: Ratio, time: Ratio, tolerance: float) -> Decision | None:
    """The first reason not to pass. Those for a regression come first."""
    limit, twice = 1 + tolerance + ROUNDING, 1 + 2 * tolerance + ROUNDING
    allowed, what = f"{100 * tolerance:g}%", _measure(pair)
    failed = f"{pair.b_failed_runs} of B's runs did not converge or comply"
    unsound = [finding for finding in pair.findings if finding.code in UNSOUND]

    def no(outcome: Outcome, reason: str) -> Decision:
        return Decision(outcome=outcome, reason=reason)

    if pair.b_failed_runs and not pair.a_failed_runs:
        return no("regression", f"{failed}, and all of A's did.")
    if speed.centre > limit and (speed.low is None or speed.low > 1):
        return no("regression", f"B's {what} is worse than A's by more than {allowed}.")
    if (time.low or 0) > limit:
        return no("regression", f"B's {pair.measure} is worse than A's by more than {allowed}.")
    if pair.b_failed_runs:
        return no("inconclusive", f"{failed}, nor did {pair.a_failed_runs} of A's.")
    if unsound:
        return no("inconclusive", f"The runs cannot show that B is no slower. {unsound[0].message}")
    if speed.high is None:
        return no(
            "inconclusive",
            "One measurement has no interval, so it cannot rule out a slow-down. Repeat the "
            "benchmark on each side (out=before/1, out=before/2, ...), and compare the parent "
            "folders.",
        )
    is_precise = speed.high / speed.centre <= twice
    if speed.centre > limit or speed.high > twice or not (is_precise or _is_surely_faster(speed)):
        return no(
            "inconclusive",
            f"The runs vary too much to show that B's {what} is within {allowed} of A's: the ratio "
            f"may be {speed.low:.3f} to {speed.high:.3f}. Make more runs.",
        )
    time = time.at(BOUND_CONFIDENCE)
    if time.value > max(MOST_LUCK, limit) or (time.high or 0) > max(MOST_LUCK_BOUND, twice):
        return no(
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


def _is_surely_faster(ratio: Ratio) -> bool:
    return (ratio.at(SPEEDUP_CONFIDENCE).high or 1) < 1


def _measure(pair: Pair) -> str:
    return "time per sample" if pair.by_time_per_sample else pair.measure


def _at_worst(slowdown: float) -> str:
    return f"at most {slowdown:.1%} worse" if slowdown >= 0 else f"at least {-slowdown:.1%} better"
