"""From a rate and a price to the cost of a request."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainbench.config.compose import compose_settings
from trainbench.config.inference import Price, Pricing
from trainbench.core.errors import BadInput, did_you_mean
from trainbench.core.findings import warning
from trainbench.inference.loadgen.checks import SHORTEST_ANSWERS
from trainbench.inference.plan import PLAN
from trainbench.inference.result import (
    Cost,
    InferenceResult,
    is_inference,
    load_result,
    require_comparable,
)
from trainbench.inference.tables import print_finding, read_table

HOUR_S = 3600
PRICE_COLUMNS = {
    "name": ("configuration", "system"),
    "hourly": ("hourly_price", "price_per_hour", "per_hour", "usd_per_hour"),
    "utilisation": tuple(f"utili{s}ation{end}" for s in "sz" for end in ("", "_rate", "_percent")),
}


def cost_of(price: Price, qps: float, tokens: float | None) -> Cost:
    """For a replica that holds `qps` requests of so many output tokens each."""
    sold_qps = qps * price.utilisation
    per_request = price.hourly and price.hourly / (sold_qps * HOUR_S)
    income = price.sell_per_request or (price.sell_per_million_tokens or 0) * (tokens or 0) / 1e6
    replicas = math.ceil(round(price.target_qps / sold_qps, 9)) if price.target_qps else None
    return Cost(
        price=price,
        per_request=per_request,
        per_million_tokens=per_request / tokens * 1e6 if per_request and tokens else None,
        gross_margin=1 - per_request / income if per_request and income else None,
        replicas=replicas,
        fleet_hourly=replicas * price.hourly if replicas and price.hourly else None,
    )


def read_prices(path: Path) -> dict[str, dict[str, Any]]:
    """The fields of a Price, by the name of a configuration in lower case."""
    table = read_table(path, PRICE_COLUMNS, ["hourly"])
    table.report_unused(PRICE_COLUMNS)
    table.require("name")
    table.require("hourly")
    prices: dict[str, dict[str, Any]] = {}
    rows = zip(
        table.texts("name"), table.numbers("hourly"), table.numbers("utilisation"), strict=True
    )
    for index, (name, hourly, utilisation) in enumerate(rows):
        if name.lower() in prices:
            table.refuse(index, f"{name} has a price already")
        if not hourly:
            table.refuse(index, "hourly must be more than 0")
        prices[name.lower()] = {"hourly": hourly}
        if utilisation is not None:
            if not 0 < utilisation <= 1:
                table.refuse(index, f"utilisation is {utilisation:g}. Write it as in 0.6 or 60%")
            prices[name.lower()]["utilisation"] = utilisation
    return prices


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
        price = compose_settings(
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
