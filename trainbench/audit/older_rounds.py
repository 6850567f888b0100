"""Explains why a result that its own round accepted may fail the checks as they are today.

The installed checker has rule files and RCP tables for each round, but only one version of its
code. The dates here are those of the changes in github.com/mlcommons/logging.
"""

from collections.abc import Iterator

from trainbench.core.findings import Finding, note
from trainbench.rules import official
from trainbench.rules.compliance import violations
from trainbench.rules.official import version_of
from trainbench.rules.result import Result
from trainbench.rules.submission import NamedLogs

FIRST_PRUNED, FIRST_NORMALISED, FIRST_PRUNED_BY_MEAN = (2, 0), (2, 1), (4, 1)
FIRST_WITH_SCALING_RESET = (5, 1)


def explain_round(result: Result, logs: NamedLogs, *, is_submitted: bool) -> Iterator[Finding]:
    """Give notes that say what has changed since the logs were made. They change no verdict."""
    ruleset = str(result.ruleset)
    if fitting := _rulesets_that_fit(result, logs):
        message = (
            f"The logs break the rules of {ruleset}, and comply with {' and '.join(fitting)}. Each "
            f"round has its own rules, so audit them by theirs, as with --ruleset {fitting[-1]}."
        )
        yield note("other_round", message)
    elif is_submitted and ruleset != official.rulesets()[-1]:
        yield from (note("other_round", reason) for reason in _changes_since(result, ruleset))


def _rulesets_that_fit(result: Result, logs: NamedLogs) -> list[str]:
    """The other rulesets with which the logs comply, if most of them fail the chosen one."""
    failed = {run.log for run in result.runs if not run.compliant}
    if len(failed) <= len(logs) / 2:
        return []
    allowed = official.rules_of(result.benchmark).drop if len(logs) > 1 else 0
    return [
        ruleset
        for ruleset in official.rulesets_with(result.benchmark)
        if ruleset != result.ruleset
        and sum(bool(violations(name, log, ruleset)) for name, log in logs) <= allowed
    ]


def _changes_since(result: Result, ruleset: str) -> Iterator[str]:
    version, codes = version_of(ruleset), {finding.code for finding in result.findings}
    errors = {finding.code for finding in result.findings if finding.level == "error"}
    fails_rcp = bool(codes & {"rcp_too_fast", "rcp_missing"})
    if fails_rcp and version < FIRST_PRUNED_BY_MEAN:
        then = "did not prune them" if version < FIRST_PRUNED else "pruned them by their minimum"
        yield (
            f"Today's checker prunes RCP tables by their mean, and that of {ruleset} {then}, so "
            "these runs may have been compared with another RCP."
        )
    if fails_rcp:
        yield (
            "A published result may have passed with the checker's --rcp-bypass flag, which leaves "
            "no trace in a submission, or against reference runs that only the review saw."
        )
    if "scaling_factor" in codes and version < FIRST_NORMALISED:
        yield (
            "Scores were not normalised by the RCP until 2.1.0, unless the review asked for it. "
            "Compare the published score with raw_score_seconds."
        )
    elif "scaling_factor" in codes and version < FIRST_WITH_SCALING_RESET:
        yield (
            f"The checker of {ruleset} did not delete a scaling.json that no longer applied, and "
            "its RCPs may differ from today's. The published score uses that file's factor."
        )
    if errors - {"rcp_too_fast"}:
        yield (
            f"These are the rules of {ruleset} as mlperf-logging {official.checker_version()} has "
            "them. The round itself used an earlier checker, and its review could accept what the "
            "checker refused, so this verdict does not say that a published result was withdrawn."
        )
