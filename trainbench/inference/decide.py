"""Questions put to finished benchmarks: which is cheapest, and what if something changed."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from trainbench.config.compose_inference import overridden
from trainbench.config.inference import Bound, Pricing, WhatIf
from trainbench.core.errors import BadInput, did_you_mean
from trainbench.core.findings import warning
from trainbench.core.models import Frozen
from trainbench.inference.checks import SHORTEST_ANSWERS
from trainbench.inference.comparable import require_comparable
from trainbench.inference.cost import Cost, cost_of, read_prices
from trainbench.inference.plan import PLAN
from trainbench.inference.result import (
    SERVICES,
    InferenceResult,
    is_inference,
    load_result,
    require_honest,
)
from trainbench.inference.simulation import Queue, as_slots, read_services
from trainbench.inference.tables import print_finding


class Prediction(Frozen):
    kind: Literal["prediction"] = "prediction"
    given: WhatIf
    offline_qps: float
    qps: float | None  # the highest within the limit, of all replicas together
    tails_s: dict[Bound, float] | None  # at given.qps, unless that is beyond the ceiling
    cost: Cost | None
    measured_qps: float | None = None  # and what the simulation makes of that same case
    simulated_qps: float | None = None


def results_under(folders: Sequence[Path]) -> list[InferenceResult]:
    """A folder is one benchmark's, or holds those of several."""
    results: list[InferenceResult] = []
    for folder in folders:
        inner = [] if is_inference(folder) else sorted(filter(is_inference, folder.glob("*")))
        results += map(load_result, inner or [folder])
        for plan in sorted(folder.glob(f"*/{PLAN}")) if inner else ():
            if plan.parent not in inner:
                message = "This benchmark has not finished, and is left out."
                print_finding(warning("unfinished", message, str(plan.parent)))
    return results


def priced(
    results: Sequence[InferenceResult], overrides: Sequence[str], price_table: Path | None
) -> list[InferenceResult]:
    """The price that a run was given, overlaid by the table's and then by the overrides."""
    table = read_prices(price_table) if price_table else {}
    repriced = []
    for result in results:
        # "llama max_batch=8" is priced as "llama", unless it has a row of its own.
        names = [result.name.lower(), re.sub(r" [\w.]+=.*", "", result.name.lower())]
        row = next((table[name] for name in names if name in table), {})
        if price_table and not row:
            raise BadInput(
                f"{price_table} has no row named {result.name}.{did_you_mean(names[0], table)}"
            )
        price = overridden(
            Pricing, {"price": result.config.price.model_dump() | row}, overrides
        ).price
        cost = cost_of(price, result.qps, result.output_tokens) if result.qps else None
        repriced.append(result.replace(cost=cost))
    return repriced


def ranked(results: Sequence[InferenceResult]) -> list[InferenceResult]:
    """Cheapest first, or quickest if none has a price. Invalid ones come last."""
    rated = [result for result in results if result.qps]
    require_comparable([result.basis for result in rated], "Rank those that are alike.")
    lengths = [tokens for result in rated if (tokens := result.output_tokens)]
    if lengths and min(lengths) < SHORTEST_ANSWERS * max(lengths):
        raise BadInput(
            f"These results cannot be ranked: their answers have from {min(lengths):.1f} to "
            f"{max(lengths):.1f} tokens on average, so a request is not the same work."
        )
    unpriced = [result.name for result in rated if not (result.cost and result.cost.per_request)]
    if 0 < len(unpriced) < len(rated):
        raise BadInput(
            f"{unpriced[0]} has no price, and others have. Give price.hourly or --prices."
        )
    rated.sort(key=lambda r: (r.cost and r.cost.per_request) or -(r.qps or 0))
    return rated + [result for result in results if not result.qps]


def row_of(result: InferenceResult) -> dict[str, Any]:
    cost = result.cost or cost_of(
        result.config.price.replace(hourly=None, target_qps=None), 1, None
    )
    return {
        "name": result.name,
        "verdict": ", ".join(
            [result.verdict, *(f.code for f in result.findings if f.level == "warning")]
        ),
        "requests_per_s": result.qps,
        "tokens_per_s": result.tokens_per_s,
        "server_to_offline": result.server_to_offline,
        "hourly": cost.price.hourly,
        "utilisation_percent": cost.price.hourly and cost.price.utilisation * 100,
        "per_1000_requests": cost.per_request and cost.per_request * 1000,
        "per_million_tokens": cost.per_million_tokens,
        "margin_percent": cost.gross_margin and cost.gross_margin * 100,
        "replicas": cost.replicas,
        "joules_per_query": result.joules_per_query,
    }


def predict(source: Path, overrides: Sequence[str]) -> Prediction:
    """From a benchmark's folder, or from a table of service times."""
    result = load_result(source) if source.is_dir() else None
    if result and not (source / SERVICES).is_file():
        raise BadInput(f"{source} ended before any timed test, so it has no service times.")
    if result:
        require_honest(result, "be predicted from")
    services = read_services(source / SERVICES if result else source)
    workers, batching, defaults = 1, dict[str, Any](), {}
    if result:
        system, defaults = (
            result.config.system,
            result.config.model_dump(include={"limit", "price"}),
        )
        if result.style != "stream":
            workers = system.workers
            batching = {"max_batch": system.max_batch, "max_wait_s": system.max_wait_ms / 1000}
        elif result.offline_qps:
            workers, services = as_slots(services, result.offline_qps)
        else:
            raise BadInput(f"{source} never saturated its server. Run scenario=server or offline.")
    given = overridden(WhatIf, defaults | {"workers": workers}, overrides)
    tokens = sum(service.tokens for service in services) / len(services)
    if not tokens and given.limit.seconds.keys() - {"latency"}:
        raise BadInput("These service times have no tokens. Bound limit.latency_ms instead.")
    if result and result.final:
        measured = result.final.measurement
        tokens = measured.output_tokens or tokens  # service times hold only the streamed ones
        if given.limit.tpot_ms and measured.is_buffered:
            raise BadInput(
                f"The answers in {source} arrived all at once, so their TPOT cannot be "
                "simulated. Set limit.tpot_ms=null."
            )
    queue = Queue(services, given.workers * given.replicas, **batching)
    qps = queue.peak(given.limit) if given.limit.seconds else queue.ceiling()
    is_stable = given.qps and given.qps < queue.ceiling()
    prediction = Prediction(
        given=given,
        offline_qps=queue.ceiling(),
        qps=qps,
        tails_s=queue.tails(given.qps, given.limit.fraction) if given.qps and is_stable else None,
        cost=cost_of(given.price, qps / given.replicas, tokens) if qps else None,
    )
    if (
        result
        and result.qps
        and result.config.has_arrivals
        and not (result.config.qps or result.config.traffic.trace)
    ):
        simulated = Queue(services, workers, **batching).peak(result.config.limit)
        return prediction.replace(measured_qps=result.qps, simulated_qps=simulated)
    return prediction
