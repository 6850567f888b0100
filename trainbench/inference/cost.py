"""From a rate and a price to the cost of a request."""

import math
from pathlib import Path
from typing import Any

from trainbench.config.inference import Price
from trainbench.core.models import Frozen
from trainbench.inference.tables import read_table

HOUR_S = 3600
PRICE_COLUMNS = {
    "name": ("configuration", "system"),
    "hourly": ("hourly_price", "price_per_hour", "per_hour", "usd_per_hour"),
    "utilisation": tuple(f"utili{s}ation{end}" for s in "sz" for end in ("", "_rate", "_percent")),
}


class Cost(Frozen):
    """In the currency of the price. Tokens are output tokens."""

    price: Price
    per_request: float | None = None
    per_million_tokens: float | None = None
    gross_margin: float | None = None  # as a share of the selling price
    replicas: int | None = None  # for price.target_qps
    fleet_hourly: float | None = None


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
