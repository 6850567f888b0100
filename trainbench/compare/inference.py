"""Which figures of an inference result are compared, and what keeps the gate from passing them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from trainbench.compare.compared_result import Figure, Side, settings_of
from trainbench.compare.members import INFERENCE, Members
from trainbench.config.inference import label
from trainbench.core.findings import Finding, warning
from trainbench.inference.job import Plan
from trainbench.inference.loadgen.accuracy import Answers, agreement
from trainbench.inference.loadgen.slo import RESOLUTION, searches_for_qps
from trainbench.inference.result import ANSWERS, InferenceResult
from trainbench.inference.system_files import module_fingerprints

# With one of these warnings, B may owe its speed to something that A did not do.
SHORTCUTS = {"no_reference", "compliance_skipped", "short_prompts", "failed_requests"}
SHORTCUTS |= {"duplicate_samples"}


def inference_members(name: str, result: InferenceResult, plan: Plan | None) -> Members:
    """Return a member for each figure. The main one is named "inference".

    `name` is the result's folder, or the name of its MLflow run.
    """
    answers = Path(name, ANSWERS) if Path(name, ANSWERS).is_file() else None
    facts = result.node | result.files | settings_of(result.config.model_dump(mode="json"))
    source = INFERENCE
    if "files" not in result.model_fields_set:
        # A result of 0.2.0 lists no files. Only its code is known, and only from its plan.
        source = "inference with code only" if plan else "inference without files"
        facts |= module_fingerprints(result.config.system, plan.sources if plan else {})
    sides = {
        member: [
            Side(
                name,
                replace(figure, answers_file=answers),
                facts,
                source=source,
                system=set(result.node),
            )
        ]
        for member, figure in _figures(result, facts.get("system.model")).items()
    }
    return Members(INFERENCE, sides)


def _figures(result: InferenceResult, model: str | None) -> dict[str, Figure]:
    metric, config, final = result.metric, result.config, result.final
    base = Figure(
        title=result.scenario,
        measure="",
        value=None,
        unit="",
        work={"scenario": result.scenario},
        run_id=final.model_dump_json() if final else None,
        verdict=result.verdict,
        findings=result.findings,
        model=model,
        answer_length=result.output_tokens,
        inference=result,
    )
    if not (metric and final):
        return {INFERENCE: base}
    work = {**base.work, **result.basis}

    def figure(measure: str, value: float, unit: str) -> Figure:
        title = f"{result.scenario}: {measure}"
        return replace(base, title=title, measure=measure, value=value, unit=unit, work=work)

    if config.qps or config.traffic.trace:
        # A rate that was given is not a measurement. The latencies at that rate are.
        work["load"] = f"{config.qps or final.measurement.offered_qps:.6g} queries/s"
        return {
            INFERENCE if bound == "latency" else label(bound): figure(
                f"p{config.limit.percentile:g} {label(bound)}", 1000 * times.tail, "ms"
            )
            for bound, times in final.measurement.times.items()
        }
    main = figure(metric.name, metric.value, metric.unit)
    step = RESOLUTION if searches_for_qps(config) else 1
    return {INFERENCE: replace(main, search_step=step, needs_no_repeats=True)}


def doubts(a: Sequence[InferenceResult], b: Sequence[InferenceResult]) -> Iterator[Finding]:
    """Yield the reasons why B may be worse than A even if its figure is as good."""
    if any(map(_ended_at_ceiling, [*a, *b])):
        yield warning(
            "at_ceiling",
            "A search ended before the server missed the SLO, so its QPS is only a lower bound. "
            "Raise system.concurrency, or compare the latencies at a fixed qps=.",
        )
    if new := sorted((_codes(b) - _codes(a)) & SHORTCUTS):
        yield warning("easier_test", f"B has the warning {', '.join(new)}, and A does not.")
    a_config, b_config = a[0].config, b[0].config
    if b_config.duration_s < a_config.duration_s and not a_config.traffic.trace:
        yield warning("easier_test", "B has a shorter duration_s than A.")
    if b_config.system.loaded_samples != a_config.system.loaded_samples:
        yield warning("easier_test", "A and B differ in system.loaded_samples.")
    # Each side was checked against its own reference, which may have become worse along with it.
    a_scores, b_scores = _scores(a), _scores(b)
    if a_scores and b_scores and a_config.accuracy.metric == b_config.accuracy.metric:
        percent = 100 * fmean(b_scores) / fmean(a_scores) if any(a_scores) else 100
        if percent < a_config.accuracy.target:
            yield warning("lower_accuracy", f"B's accuracy score is only {percent:.1f}% of A's.")


def changed_answers(a: Figure, b: Figure) -> Iterator[Finding]:
    """Without labels, check B's answers against A's, since B's own reference may have changed."""
    if not (a.inference and a.answers_file and b.answers_file) or _scores([a.inference]):
        return
    expected, answers = Answers.load(a.answers_file), Answers.load(b.answers_file)
    if expected.data == answers.data:
        percent = 100 * agreement(answers.values, expected.values)
        if round(percent, 9) < a.inference.config.accuracy.target:
            yield warning("lower_accuracy", f"B's answers agree only {percent:.1f}% with A's.")


def _ended_at_ceiling(result: InferenceResult) -> bool:
    """Whether the search for a server's maximum QPS hit its upper limit before any QPS failed."""
    if not (result.final and result.style == "stream" and searches_for_qps(result.config)):
        return False
    failed = (step.measurement.offered_qps or 0 for step in result.steps if step.problem)
    return max(failed, default=0) <= (result.final.measurement.offered_qps or 0)


def _codes(results: Sequence[InferenceResult]) -> set[str]:
    return {finding.code for result in results for finding in result.findings}


def _scores(results: Sequence[InferenceResult]) -> list[float]:
    """The scores against labels. Agreement with a reference says nothing about another result."""
    checks = (result.accuracy for result in results if result.accuracy)
    return [c.score for c in checks if c.score is not None and c.measure != "agreement"]
