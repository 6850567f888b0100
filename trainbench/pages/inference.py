"""The page of an inference benchmark."""

from functools import partial

from trainbench.config.inference import label
from trainbench.core.findings import gravest
from trainbench.inference.plan import Plan
from trainbench.inference.result import InferenceResult
from trainbench.inference.show import has_curve, lines_of, plot_latency
from trainbench.pages.page import Facts, Findings, Page, Plots, repeating
from trainbench.report.terminal import figure, table_of


def inference_page(result: InferenceResult, plan: Plan) -> Page:
    metric, limit = result.metric, result.config.limit
    summary = f"{metric.name}{f', within {limit}' if limit.seconds else ''}." if metric else ""
    summary += " Shorter than MLPerf's 600 s." * (result.shortened and bool(metric))
    tests = [
        {
            "Test": step.name,
            "Requests": f"{step.measurement.requests:,}",
            "Seconds": f"{step.measurement.seconds:.1f}",
            "Rate": f"{figure(step.measurement.offered_qps or step.measurement.throughput)}/s",
        }
        | {
            f"p{limit.percentile:g} {label(name)}": f"{figure(1000 * spread.tail)} ms"
            for name, spread in step.measurement.times.items()
            if step.measurement.offered_qps
        }
        for step in result.steps
    ]
    for row, step in zip(tests, result.steps, strict=True):
        row["Holds"] = f"no: {step.problem}" if step.problem else "yes"
    plots = [("latency", partial(plot_latency, [result]))] * has_curve(result)
    return Page(
        title=f"{result.name}, {result.scenario}",
        verdict=result.verdict,
        tone=result.verdict,
        score=f"{figure(metric.value)} {metric.unit}" if metric else "No figure",
        summary=summary or gravest(result.findings),
        findings=result.findings,
        sections={
            "Figures": [Facts(dict(lines_of(result))), Plots(plots)],
            "Tests": [table_of(tests)] if tests else [],
            "Findings": [Findings(result.findings)],
            "System": [Facts(result.node)],
            "To reproduce it": [(repeating("infer", plan.overrides, plan.config_dirs))],
        },
    )
