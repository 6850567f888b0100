"""The cost of a request, and the ranking of finished benchmarks by that cost."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainbench.config.compose import compose_settings
from trainbench.config.inference import Price, Pricing
from trainbench.core.conditions import require_comparable
from trainbench.core.errors import BadInput, did_you_mean
from trainbench.core.findings import warning
from trainbench.inference.result import (
    PLAN,
    Cost,
    InferenceResult,
    is_inference,
    load_result,
    unequal_lengths,
)
from trainbench.inference.tables import read_table
from trainbench.report.terminal import print_finding

HOUR_S = 3600
PRICE_COLUMNS = {
    "name": ("configuration", "system"),
    "hourly": ("hourly_price", "price_per_hour", "per_hour", "usd_per_hour"),
    "utilisation": (
        *("utilization", "utilization_rate", "utilization_percent"),
        *("utilisation_rate", "utilisation_percent"),
    ),
}


def cost_of(price: Price, qps: float, tokens: float | None) -> Cost:
    """Price a replica that serves `qps` requests a second, with `tokens` output tokens each."""
    sold_qps = qps * price.utilisation
    per_request = price.hourly / (sold_qps * HOUR_S) if price.hourly else None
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
    """Read a price table into the fields of a Price for each benchmark name, in lower case."""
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


def has_results(folder: Path) -> bool:
    return any(map(is_inference, [folder, *folder.glob("*")]))


def results_under(folders: Sequence[Path]) -> list[InferenceResult]:
    """Load the result in each folder, or else the results in its subfolders."""
    results: list[tuple[Path, InferenceResult]] = []
    for folder in folders:
        inner = [] if is_inference(folder) else sorted(filter(is_inference, folder.glob("*")))
        results += ((one, load_result(one)) for one in inner or [folder])
        for plan in sorted(folder.glob(f"*/{PLAN}")):
            if inner and plan.parent not in inner:
                message = "This benchmark has not finished, and is left out."
                print_finding(warning("unfinished", message, str(plan.parent)))
    # Benchmarks without name= all have their system's name, so the folder tells them apart.
    names = Counter(result.name for _, result in results)
    return [
        result.replace(name=f"{result.name} out={folder}") if names[result.name] > 1 else result
        for folder, result in results
    ]


class PriceList:
    """Overrides win over the price table, which wins over a run's own price."""

    def __init__(self, table: Path | None, overrides: Sequence[str]) -> None:
        self._path, self._overrides = table, overrides
        self._rows = read_prices(table) if table else {}

    def price_of(self, name: str, own: Price | None = None) -> Price:
        # "llama max_batch=8" is priced as "llama", unless it has a row of its own.
        whole = name.lower()
        names = [whole, whole.partition(" out=")[0], re.sub(r" [\w.]+=.*", "", whole)]
        row = next((self._rows[one] for one in names if one in self._rows), {})
        if self._path and not row:
            hint = did_you_mean(names[1], self._rows)
            raise BadInput(f"{self._path} has no row named {name}.{hint}")
        defaults = {"price": (own or Price()).model_dump() | row}
        return compose_settings(Pricing, defaults, self._overrides).price


def priced(
    results: Sequence[InferenceResult], overrides: Sequence[str], price_table: Path | None
) -> list[InferenceResult]:
    """Recompute the costs."""
    price_list, repriced = PriceList(price_table, overrides), []
    for result in results:
        price = price_list.price_of(result.name, result.config.price)
        cost = cost_of(price, result.qps, result.output_tokens) if result.qps else None
        repriced.append(result.replace(cost=cost))
    return repriced


def ranked(results: Sequence[InferenceResult]) -> list[InferenceResult]:
    """Sort comparable results. Invalid ones come last."""
    rated = [result for result in results if result.qps]
    require_comparable([result.basis for result in rated], "Rank only comparable results.")
    if problem := unequal_lengths(rated):
        raise BadInput(f"These results cannot be ranked: {problem}")
    order = by_cost([(result.name, result.qps or 0, result.cost) for result in rated])
    return [rated[index] for index in order] + [result for result in results if not result.qps]


def by_cost(entries: Sequence[tuple[str, float, Cost | None]]) -> list[int]:
    """Order entries of name, QPS and cost by cost per request, or by QPS if there are no prices."""
    costs = [(cost.per_request or 0) if cost else 0 for _, _, cost in entries]
    if any(costs) and not all(costs):
        unpriced = entries[costs.index(0)][0]
        raise BadInput(f"{unpriced} has no price, but others do. Give price.hourly or --prices.")
    return sorted(range(len(entries)), key=lambda index: costs[index] or -entries[index][1])


def row_of(result: InferenceResult) -> dict[str, Any]:
    """Return the result's row in a ranking."""
    sessions = result.final and result.final.measurement.sessions
    warnings = [finding.code for finding in result.findings if finding.level == "warning"]
    return {
        "name": result.name,
        "verdict": ", ".join([result.verdict, *warnings]),
        "requests_per_s": result.qps,
        "tokens_per_s": result.tokens_per_s,
        **({"tokens_per_s_per_user": sessions.tokens_per_s_per_user} if sessions else {}),
        "server_to_offline": result.server_to_offline,
        **cost_columns(result.cost),
        "joules_per_query": result.joules_per_query,
    }


def cost_columns(cost: Cost | None) -> dict[str, float | None]:
    cost = cost or Cost(price=Price())
    return {
        "hourly": cost.price.hourly,
        "utilisation_percent": cost.price.utilisation * 100 if cost.price.hourly else None,
        "per_1000_requests": cost.per_request * 1000 if cost.per_request else None,
        "per_million_tokens": cost.per_million_tokens,
        "margin_percent": None if cost.gross_margin is None else cost.gross_margin * 100,
        "replicas": cost.replicas,
    }
