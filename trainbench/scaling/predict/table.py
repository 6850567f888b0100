"""Reading a table of step times from any framework. A row without a time asks for a prediction."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from trainbench.config.predict import MAX_COUNT, MAX_MICRO_BATCH, Latency, NodeRate
from trainbench.core.errors import BadInput
from trainbench.core.findings import warning
from trainbench.core.models import first_problem
from trainbench.inference.tables import Report, Table, read_table
from trainbench.rules.performance import PEAK_TFLOPS, peak_flops_of
from trainbench.scaling.predict.model import flops_per_rank
from trainbench.scaling.predict.setup import Case, Network, Precision, Setup, Shape, memory_in

MAX_ROWS = 5000
MIN_STEP_S, MAX_STEP_S = 1e-6, 1e6
MIN_MFU = 0.002  # twice what milliseconds in step_s could give
# Each column, with its other accepted names.
COLUMNS: dict[str, tuple[str, ...]] = {
    "hidden": ("hidden_size",),
    "ffn": ("intermediate_size",),
    "layers": ("num_hidden_layers",),
    "heads": ("num_attention_heads",),
    "kv_heads": ("num_key_value_heads",),
    "vocab": ("vocab_size",),
    "seq_len": ("sequence_length",),
    "tp": ("tensor_parallel",),
    "sp": ("sequence_parallel",),
    "ep": ("expert_parallel",),
    "pp": ("pipeline_parallel",),
    "zero": ("zero_stage",),
    "micro_batch": ("micro_batch_size",),
    "global_batch": ("global_batch_size",),
    "step_s": ("step_seconds",),
    **dict.fromkeys(["model", "gated", "tied", "head_dim", "experts", "top_k", "expert_ffn"], ()),
    **dict.fromkeys(["gpu", "gpus_per_node", "nodes", "precision", "recompute", "framework"], ()),
    **dict.fromkeys(["overlap", "bucket_mb", "bandwidth", "latency"], ()),
}
REQUIRED = (
    *("hidden", "ffn", "gated", "layers", "heads", "vocab", "seq_len"),
    *("gpus_per_node", "nodes", "zero", "micro_batch", "global_batch"),
)
# If the table has one of these columns, an empty cell is more likely a slip than its default.
FILLED_IF_PRESENT = ("model", "gpu", "kv_heads", "tied", "precision", "tp", "recompute")
MAY_BE_ZERO = ("zero", "experts", "top_k", "expert_ffn")
COUNTS = (
    *("hidden", "ffn", "layers", "heads", "kv_heads", "head_dim", "vocab", "seq_len", "nodes"),
    *("gpus_per_node", "tp", "sp", "ep", "pp", "micro_batch", "global_batch", *MAY_BE_ZERO),
)
LIMITS = {"zero": 3, "micro_batch": MAX_MICRO_BATCH}
TRUTH = {
    **dict.fromkeys(["true", "yes", "y", "1"], True),
    **dict.fromkeys(["false", "no", "n", "0"], False),
}
CHOICES: dict[str, Mapping[str, object]] = {
    **dict.fromkeys(["gated", "tied", "recompute", "overlap"], TRUTH),
    "precision": {name: name for name in get_args(Precision)},
}
QUANTITIES: dict[str, Any] = {"bandwidth": NodeRate, "latency": Latency}


def read_step_times(path: Path, report: Report) -> Iterator[tuple[str, Case, float | None]]:
    """Each row's name, its job and fabric, and its step time if it has one."""
    table = read_table(path, COLUMNS, ["nodes"], report)
    if len(table.rows) > MAX_ROWS:
        raise BadInput(f"{path} has over {MAX_ROWS:,} rows. Use a part of it.")
    if missing := [column for column in REQUIRED if not table.has(column)]:
        raise BadInput(f"{path} has no values for {', '.join(missing)}. Add these columns.")
    for column in (*REQUIRED, *filter(table.has, FILLED_IF_PRESENT)):
        table.require(column)
    table.report_unused(COLUMNS)
    columns = {column: _values(table, column) for column in COLUMNS if table.has(column)}
    doubts: list[tuple[int, str]] = []
    for index, line in enumerate(table.lines):
        row = {name: cells[index] for name, cells in columns.items() if cells[index] is not None}
        setup = _setup(row)
        if problem := _problem(row, setup):
            table.refuse(index, problem)
        network = Network(row.get("bandwidth"), row.get("latency"))
        if "step_s" in row and (doubt := _implausible_speed(setup, row["step_s"])):
            doubts.append((line, doubt))
        yield f"{path.name}:{line}", Case(setup, network), row.get("step_s")
    if doubts:
        line, doubt = doubts[0]
        count = f" {len(doubts):,} rows have such a speed." if doubts[1:] else ""
        report(warning("implausible_speed", doubt + count, str(path), line))


def _implausible_speed(setup: Setup, seconds: float) -> str | None:
    """Why this step time is not credible. An unknown GPU may be as slow or fast as any other."""
    peak = peak_flops_of(setup.gpu)
    peaks = [peak / 1e12] if peak else list(PEAK_TFLOPS.values())
    highest = max(peaks) * (2 if setup.precision == "fp8" else 1)
    tflops = flops_per_rank(setup) / seconds / 1e12
    if tflops > highest:
        return (
            f"This step time means {tflops:,.0f} TFLOP/s per GPU, but the peak is {highest:,.0f}. "
            "Check that step_s is a whole optimiser step, and that global_batch counts sequences."
        )
    if tflops < MIN_MFU * min(peaks):
        return (
            f"This step time means only {tflops:.2g} TFLOP/s per GPU, an MFU below {MIN_MFU:.1%}. "
            "Check that step_s is in seconds, not milliseconds."
        )
    return None


def _values(table: Table, column: str) -> list[Any]:
    """A column's values, with None for each empty cell."""
    if column in ("step_s", "bucket_mb"):
        return table.numbers(column)
    if column in COUNTS:
        counts = [None if n is None else int(n) for n in table.numbers(column, whole=True)]
        least, most = int(column not in MAY_BE_ZERO), LIMITS.get(column, MAX_COUNT)
        for index, count in enumerate(counts):
            if count is not None and not least <= count <= most:
                table.refuse(index, f"{column} is {count}, and not from {least} to {most:,}")
        return counts
    parse, values = _parser(column), []
    for index, text in enumerate(table.texts(column)):
        try:
            values.append(parse(text) if text else None)
        except KeyError:
            table.refuse(index, f"{column} is {text[:40]!r}. Use {', '.join(CHOICES[column])}")
        except ValidationError as error:
            table.refuse(index, f"{column}: {first_problem(error)}")
    return values


def _parser(column: str) -> Callable[[str], Any]:
    if column in CHOICES:
        return lambda text: CHOICES[column][text.lower()]
    if column in QUANTITIES:
        return TypeAdapter(QUANTITIES[column]).validate_python
    return lambda text: " ".join(text.split())


def _setup(row: dict[str, Any]) -> Setup:
    sizes = {"kv_heads": row["heads"]} | {key: row[key] for key in Shape.model_fields if key in row}
    if row.get("experts"):
        sizes |= {"expert_layers": row["layers"], "expert_ffn": row.get("expert_ffn") or row["ffn"]}
    shape = Shape(**sizes)
    defaults = {"model": f"{shape.parameters / 1e9:.3g}B", "gpu": "GPU"}
    return Setup(
        **defaults | {key: row[key] for key in Setup.model_fields if key in row},
        shape=shape,
        gpu_memory_bytes=memory_in(row.get("gpu", "")),
        deepspeed=row.get("framework", "").lower() == "trainbench",
        bucket_bytes=row.get("bucket_mb", 0) * 2**20 or None,
    )


def _problem(row: dict[str, Any], setup: Setup) -> str | None:
    if row.get("pp", 1) > 1:
        return "pipeline parallelism is not modelled. Remove the row"
    if not MIN_STEP_S <= row.get("step_s", 1) <= MAX_STEP_S:
        return f"step_s is {row['step_s']:g}. Leave it empty to have it predicted"
    if row.get("experts") and not 1 <= row.get("top_k", 0) <= row["experts"]:
        return f"top_k must be from 1 to the number of experts, which is {row['experts']}"
    if problem := setup.grouping_problem():
        return problem
    if setup.global_batch < setup.replicas * setup.micro_batch:
        return (
            f"global_batch is {setup.global_batch}, which is less than a micro-batch of "
            f"{setup.micro_batch} for each of {setup.replicas} data-parallel replicas"
        )
    return None
