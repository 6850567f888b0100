"""Tables of step times from made-up clusters, by a simulation that shares no code with the model.

It differs from the model on purpose. A matmul's efficiency saturates with each of its dimensions,
launch overhead adds to compute, every collective is a flat ring whose bandwidth depends on the
message size, and buckets queue behind the backward pass.
"""

import csv
import itertools
import math
import random
from typing import NamedTuple

MODELS = {  # hidden, ffn, layers, heads, kv_heads
    "small": (1536, 4096, 20, 16, 16),
    "medium": (2560, 6912, 32, 32, 8),
    "large": (4096, 11008, 32, 32, 32),
}
VOCAB, SEQ_LEN = 32000, 2048


class Hardware(NamedTuple):
    gpu: str
    gpus_per_node: int
    flops: float
    inside: float  # bytes/s
    between: float
    latency: float


CLUSTERS = [
    Hardware("A100 on InfiniBand", 8, 280e12, 230e9, 90e9, 6e-6),
    Hardware("L40S on Ethernet", 4, 180e12, 20e9, 6e9, 30e-6),
    Hardware("B200 on InfiniBand", 8, 1700e12, 700e9, 380e9, 8e-6),
]


def simulated_step(hardware, model, nodes, tp, zero, micro_batch, global_batch):
    hidden, ffn, layers, heads, kv_heads = MODELS[model]
    replicas, tokens = nodes * hardware.gpus_per_node // tp, micro_batch * SEQ_LEN

    def matmul(inner, outer):
        efficiency = math.prod(size / (size + 120) for size in (tokens, inner, outer))
        return 6 * tokens * inner * outer / (hardware.flops * efficiency)

    def ring(size, ranks, nodes, sharing=1):
        rate = min(hardware.inside, hardware.between / sharing) if nodes > 1 else hardware.inside
        hops = (ranks - nodes) * 2e-6 + (nodes - 1) * hardware.latency
        return (size + 2e6) * (ranks - 1) / ranks / rate + hops

    qkv = hidden + 2 * hidden * kv_heads / heads
    matrices = [
        (hidden, qkv / tp),
        (hidden / tp, hidden),
        (hidden, 2 * ffn / tp),
        (ffn / tp, hidden),
    ]
    attention = 6 * tokens * SEQ_LEN * hidden / tp / (0.5 * hardware.flops)
    layer = sum(matmul(*matrix) for matrix in matrices) + attention + 3e-4
    layer += 8 * ring(2 * tokens * hidden, tp, 1)
    micro = layers * layer + matmul(hidden, VOCAB / tp)
    per_layer = sum(a * b for a, b in matrices) + 2 * VOCAB * hidden / tp / layers
    accumulation = global_batch // (replicas * micro_batch)
    update = 5000 * layers * per_layer / hardware.flops / (replicas if zero else 1)
    if zero == 3:
        traffic = 3 * ring(2 * per_layer, replicas, nodes, tp)
        return accumulation * (max(micro, layers * traffic) + traffic) + update
    bucket, sent = ring(4 * per_layer, replicas, nodes, tp) * (1 if zero else 2), 0
    for index in range(layers):
        sent = max(sent, micro * (1 + 2 * (index + 1) / layers) / 3) + bucket
    gather = layers * ring(2 * per_layer, replicas, nodes, tp) if zero else 0
    return (accumulation - 1) * micro + sent + update + gather


def simulated_rows(hardware, count, seed=0, sizes=(1, 2, 4, 8, 16, 32)):
    """Random jobs with 2% of noise. One in twelve is sick, which makes it far slower."""
    draw, rows = random.Random(seed), []
    jobs = list(itertools.product(MODELS, sizes, (1, 2, 4), (0, 1, 3), (1, 2, 4), (1024, 2048)))
    for model, nodes, tp, zero, micro_batch, global_batch in draw.choices(jobs, k=count):
        seconds = simulated_step(hardware, model, nodes, tp, zero, micro_batch, global_batch)
        is_sick = draw.random() < 1 / 12
        rows.append(
            {"model": model}
            | dict(
                zip(("hidden", "ffn", "layers", "heads", "kv_heads"), MODELS[model], strict=True)
            )
            | {"gated": "true", "vocab": VOCAB, "tied": "false", "seq_len": SEQ_LEN}
            | {"gpu": hardware.gpu, "gpus_per_node": hardware.gpus_per_node, "nodes": nodes}
            | {"tp": tp, "zero": zero, "micro_batch": micro_batch, "global_batch": global_batch}
            | {
                "step_s": seconds
                * draw.lognormvariate(0, 0.02)
                * (draw.uniform(2, 4) if is_sick else 1)
            }
        )
    return rows


def write_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def held_out(folder, rows, left_out=None):
    """Predict the rows above four nodes from the others: pairs of a prediction and the true time.

    With `left_out`, that model's rows are all kept from the fit, and only its rows are predicted.
    """
    from trainbench.config.predict import Question
    from trainbench.scaling.predict.answers import answer_rows
    from trainbench.scaling.predict.sources import read_sources

    small = [row for row in rows if int(row["nodes"]) <= 4 and row["model"] != left_out]
    large = [row for row in rows if int(row["nodes"]) > 4 and left_out in (None, row["model"])]
    table = write_table(folder / "steps.csv", small + [row | {"step_s": ""} for row in large])
    answers = answer_rows(read_sources([table]), Question()).answers
    return [
        (one.step_seconds, float(row["step_s"])) for one, row in zip(answers, large, strict=True)
    ]
