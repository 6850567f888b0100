"""The keys of `predict`."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from trainbench.config.study import MAX_PREDICTED_NODES, Listed
from trainbench.config.units import parse_rate
from trainbench.core.models import Frozen

MAX_COUNT, MAX_MICRO_BATCH = 2**32, 2**16
ADAPTERS = re.compile(r"\s*(\d+)\s*[x*\u00d7](.+?)(/adapter)?\s*")
DURATION = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(ns|us|\u00b5s|\u03bcs|ms|s)\s*")
SECONDS_BY_PREFIX = {"n": 1e-9, "m": 1e-3, "s": 1}  # the other prefixes are spellings of micro


def parse_node_rate(value: Any) -> Any:
    """The bytes per second of a whole node. A bare rate could be that of one adapter."""
    if isinstance(value, float):
        return value
    if found := ADAPTERS.fullmatch(text := str(value).strip()):
        return int(found[1]) * parse_rate(found[2])
    if text.endswith("/node"):
        return parse_rate(text.removesuffix("/node"))
    raise ValueError(
        f"{text!r} does not say what a whole node has. Give its adapters, as in 8x400Gbit, or "
        "their sum, as in 3200Gbit/node"
    )


def parse_latency(value: Any) -> Any:
    if isinstance(value, float):
        return value
    if not (found := DURATION.fullmatch(str(value))):
        raise ValueError(f"{value!r} is not a time with a unit, such as 5us")
    return float(found[1]) * SECONDS_BY_PREFIX.get(found[2][0], 1e-6)


NodeRate = Annotated[float, BeforeValidator(parse_node_rate), Field(ge=1e3, le=1e18)]
Latency = Annotated[float, BeforeValidator(parse_latency), Field(gt=0, le=100)]
Count = Annotated[int, Field(ge=1, le=MAX_COUNT)]
Size = Annotated[int, Field(ge=1, le=MAX_PREDICTED_NODES)]


class Question(Frozen):
    """What to predict. A key that is not given takes its value from the largest measured job."""

    nodes: Listed[Size] = Field(
        default_factory=list, description="Node counts; by default 1 to 8 times the most measured."
    )
    model: str | None = Field(
        None, description="A measured model's name, a benchmark, or a Hugging Face `config.json`."
    )
    seq_len: Count | None = Field(None, description="The sequence length.")
    global_batch: Count | None = Field(None, description="The global batch size, at every size.")
    scaling: Literal["strong", "weak"] | None = Field(
        None, description="`weak` grows the batch with the nodes. By default as in the study."
    )
    micro_batch: Listed[Annotated[int, Field(ge=1, le=MAX_MICRO_BATCH)]] = Field(
        default_factory=list, description="The largest micro-batch. Lists of layouts are compared."
    )
    zero: Listed[Annotated[int, Field(ge=0, le=3)]] = Field(
        default_factory=list, description="The ZeRO stage."
    )
    tp: Listed[Size] = Field(default_factory=list, description="The tensor-parallel size.")
    sp: Listed[Size] = Field(default_factory=list, description="Ulysses' sequence-parallel size.")
    ep: Listed[Size] = Field(default_factory=list, description="The expert-parallel size.")
    recompute: Listed[bool] = Field(default_factory=list, description="Activation checkpointing.")
    precision: Literal["fp32", "bf16", "fp16", "fp8"] | None = Field(
        None, description="The precision of matmuls."
    )
    gpus_per_node: Size | None = Field(None, description="The ranks on each node.")
    gpu: str | None = Field(None, description="Part of a GPU's name, if several were measured.")
    bandwidth: Listed[NodeRate] = Field(
        default_factory=list, description="Between nodes, as `8x400Gbit` or `3200Gbit/node`."
    )
    latency: Listed[Latency] = Field(
        default_factory=list, description="Of one hop between nodes, such as `5us`."
    )
    tokens: float | None = Field(
        None, ge=1, le=1e20, description="The tokens to train on, instead of the RCP curve."
    )
    price: float | None = Field(None, gt=0, le=1e9, description="The price of one GPU-hour.")
    efficiency: float = Field(
        0.8, gt=0, lt=1, description="The scaling efficiency for which to size the fabric."
    )
    worth: float = Field(
        1.25, ge=1, le=2, description="The speed-up at which doubling the nodes is worthwhile."
    )
