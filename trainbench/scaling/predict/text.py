"""Printing a fit, and predictions with no more digits than their intervals justify."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median

from trainbench.config.units import rate_text
from trainbench.core.statistics import Estimate
from trainbench.report.document import Block, Cell, Table, Text, cell
from trainbench.report.text import TIME_UNITS, plural, seconds_text
from trainbench.scaling.predict.setup import Network
from trainbench.scaling.predict.stored import ModelledPoint

CANNOT_TELL = Cell("(cannot tell)", tone="warning")
MIN_DIGITS, MAX_DIGITS = 2, 3


def rounded(estimate: Estimate, unit: str = "") -> str:
    """Return text such as "2.1 s (1.9 to 2.4)", whose last digit is the first that is uncertain."""
    value, low, high = estimate.value, estimate.low or 0, estimate.high or 0
    if value <= 0:
        return f"0{unit}"
    uncertain = math.log10(max((high - low) / 2, value / 1e6))
    leading = math.floor(math.log10(value))
    digits = min(max(leading - math.floor(uncertain) + 1, MIN_DIGITS), MAX_DIGITS)
    decimals = digits - 1 - leading
    if low > 0:  # the low end of a very wide interval must not be rounded to 0
        decimals = max(decimals, -math.floor(math.log10(low)))
    texts = [f"{round(end, decimals):,.{max(decimals, 0)}f}" for end in (value, low, high)]
    return f"{texts[0]}{unit} ({texts[1]} to {texts[2]})"


def time_text(seconds: Estimate) -> str:
    units = [(3 * 86400, 86400, "days"), *TIME_UNITS]
    _, length, symbol = next(unit for unit in units if seconds.value >= unit[0])
    return rounded(seconds.times(1 / length), f" {symbol}")


def network_text(network: Network, among: Sequence[Network] = ()) -> str:
    """Name the bandwidth, and the latency too if it differs `among` some networks."""
    text = "the fabric of the measured jobs"
    if network.bytes_per_s:
        text = f"{rate_text(network.bytes_per_s, bits=True)} per node"
    if network.latency_seconds and len({one.latency_seconds for one in among}) > 1:
        text += f" with a latency of {seconds_text(network.latency_seconds)}"
    return text


def _scaled(*units: tuple[float, str]) -> Callable[[Estimate], str]:
    """Print in the first of these units that the value reaches, or else in the last."""

    def text(estimate: Estimate) -> str:
        size, symbol = next((unit for unit in units if estimate.value >= unit[0]), units[-1])
        return rounded(estimate.times(1 / size), symbol)

    return text


_PERCENT = _scaled((0.01, "%"))
_BANDWIDTH = _scaled((1e9 / 8, " Gbit/s"), (1e6 / 8, " Mbit/s"))
_FLOPS = _scaled((1, " FLOPs"))
PARAMETERS: dict[str, tuple[str, Callable[[Estimate], str]]] = {
    "matmul_flops_per_s": ("Matmuls", _scaled((1e12, " TFLOP/s"), (1e9, " GFLOP/s"))),
    "fp8_speed": ("Matmuls in FP8, against 16 bits", _PERCENT),
    "fp32_speed": ("Matmuls in fp32, against 16 bits", _PERCENT),
    "attention_speed": ("Attention's FLOP/s, against matmuls", _PERCENT),
    "activation_flops": ("An activation costs as much as", _FLOPS),
    "logit_flops": ("A logit costs as much as", _FLOPS),
    "weight_flops": ("A weight in a micro-batch costs as much as", _FLOPS),
    "optimizer_flops": ("Updating a weight costs as much as", _FLOPS),
    "recompute_share": ("Recomputation adds", _PERCENT),
    "launch_seconds": ("Launch overhead per layer and micro-batch", time_text),
    "launch_hiding": ("How well compute hides that overhead (0: not at all)", rounded),
    "jitter": ("Variation of compute among ranks", _PERCENT),
    "overlap": ("Communication that compute can hide", _PERCENT),
    "inside_bytes_per_s": ("Bandwidth inside a node, per GPU", _BANDWIDTH),
    "inside_latency_seconds": ("Latency inside a node, per hop", time_text),
    "between_bytes_per_s": ("Bandwidth between nodes, per node", _BANDWIDTH),
    "between_latency_seconds": ("Latency between nodes, per hop", time_text),
    "bandwidth_share": ("Bandwidth in training, against the sweep's", _PERCENT),
    "latency_factor": ("Latency in training, against the sweep's", _PERCENT),
}


def parameter_table(parameters: Mapping[str, Estimate]) -> Table:
    described = ((*PARAMETERS[name], estimate) for name, estimate in parameters.items())
    return Table(
        [{"Parameter": label, "Fitted (80%)": text(one)} for label, text, one in described]
    )


def modelled_blocks(points: Sequence[ModelledPoint], limit: int | None = None) -> Iterator[Block]:
    """The measured step times beside the model's. With a `limit`, only the worst are listed."""

    def error(point: ModelledPoint) -> float:
        return point.model_seconds / point.measured_seconds - 1

    errors = [abs(error(point)) for point in points]
    text = f"The model against {plural(len(points), 'measured step time')}: "
    text += f"the median error is {median(errors):.1%}, and the worst {max(errors):.1%}."
    if limit and len(points) > limit:
        points = sorted(points, key=lambda point: -abs(error(point)))[:limit]
        text += f" These are the {limit} worst."
    yield Text(text)
    yield Table(
        [
            {
                "Job": point.name,
                "Nodes": point.nodes,
                "Measured": cell(point.measured_seconds, seconds_text),
                "Model": cell(point.model_seconds, seconds_text),
                "Error": cell(error(point), "{:+z.1%}".format),
            }
            for point in points
        ]
    )


def advice_text(measure_next: str) -> str:
    return f"Where the data cannot tell, the measurement that would help most is {measure_next}."
