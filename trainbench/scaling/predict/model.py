"""The step time of a job on a cluster, as a pure function.

    step = micro-batches x max(compute + collectives inside the layers, launch overhead)
           + background collectives that compute does not hide + optimiser + its collectives

Every term grows with latency and falls with bandwidth, so a better fabric is never slower. To ask
what a slow node costs, raise `Cluster.slowness`; for a slow link, lower the case's bandwidth.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from trainbench.network.spec import bus_factor
from trainbench.scaling.predict.setup import Case, Setup, Shape
from trainbench.scaling.predict.traffic import (
    Phase,
    Transfer,
    dense_parameters,
    embedding_shards,
    transfers,
)

# A float, or an array of them. Arrays broadcast, so one call can cover many jobs and clusters.
Values = Any
BACKWARD_SHARE = 2 / 3  # of the compute of a micro-batch
ADAM_BYTES = 12  # for each parameter: a copy in fp32, and two moments
FLOPS_PER_UNKNOWN_SAMPLE = 1e9  # arbitrary, since a workload of unknown shape has its own fit


class Cluster(NamedTuple):
    """The model's parameters, which describe the hardware together with its software.

    Work that is bound by memory is priced in the matmul FLOPs that would take as long.
    """

    matmul_flops_per_s: Values  # of large 16-bit matmuls
    fp8_speed: Values  # of matmuls, relative to 16 bits
    fp32_speed: Values
    attention_speed: Values  # relative to matmuls
    activation_flops: Values  # for each value that a layer computes
    logit_flops: Values
    weight_flops: Values  # for each parameter in each micro-batch: reading it, adding its gradient
    optimizer_flops: Values  # for each parameter that a rank updates
    recompute_share: Values  # what recomputation adds to the layers' time
    launch_seconds: Values  # the host's time to launch the kernels of a layer
    launch_hiding: Values  # 0 adds that time to compute, and a large value takes only the longer
    jitter: Values  # the relative standard deviation of compute among ranks
    overlap: Values  # the share of background communication that compute can hide
    inside_bytes_per_s: Values  # of one GPU, to the others of its node
    inside_latency_seconds: Values
    between_bytes_per_s: Values  # of one node, for a case that does not state its own
    between_latency_seconds: Values
    bandwidth_share: Values  # of a case's stated bandwidth, that training achieves
    latency_factor: Values  # on a case's stated latency
    slowness: Values = 1.0  # a factor on all compute. The slowest rank sets the pace of a step
    congestion: Values = 1.0  # a factor on all communication


class Load(NamedTuple):
    """What some collectives put on the two levels of the network."""

    inside_bytes: Values = 0.0  # through one GPU's link
    between_bytes: Values = 0.0  # through one node's adapters
    inside_hops: Values = 0.0
    between_hops: Values = 0.0


class Work(NamedTuple):
    """What one rank does in a step, with the stated fabric. It depends on no fitted parameter."""

    matmul_flops: Values
    attention_flops: Values
    activations: Values
    head_flops: Values
    logits: Values
    weights: Values
    updated_parameters: Values
    launched_layers: Values
    recomputes: Values
    is_fp8: Values
    is_fp32: Values
    slowest_deviations: Values  # how many standard deviations the slowest rank is behind
    hiding_window: Values  # the share of the micro-batches' time in which compute can hide traffic
    hideable: Values  # the share of background traffic that can be hidden at all
    stated_bytes_per_s: Values  # NaN where the case states none
    stated_latency_seconds: Values
    layers: Load
    background: Load
    update: Load


class Parts(NamedTuple):
    step: Values
    compute: Values  # what the step would take if the network took no time
    communication: Values  # all time in collectives, whether or not compute hides it


def may_fit(setup: Setup) -> bool:
    """False if the job cannot fit into the GPU's memory."""
    return not setup.gpu_memory_bytes or least_memory_bytes(setup) < setup.gpu_memory_bytes


def flops_per_rank(setup: Setup) -> float:
    """The FLOPs of the matmuls and of attention in one step, without recomputation."""
    work = _work_of_one(Case(setup))
    return float(work.matmul_flops + work.attention_flops + work.head_flops)


def least_memory_bytes(setup: Setup) -> float:
    """The least that a rank needs for weights, gradients, Adam's state and saved activations."""
    if "offload" in setup.variant:
        return 0
    work = _work_of_one(Case(setup))
    parameters, sharing = work.weights / setup.accumulation, setup.ranks / setup.tp
    whole_copies = (setup.zero < 2) + (setup.zero < 3)  # of the gradients and of the weights
    values = parameters * (whole_copies + (2 - whole_copies) / sharing)
    values += (work.logits + work.activations * (not setup.recompute)) / setup.accumulation
    return float(values * setup.value_bytes + ADAM_BYTES * work.updated_parameters)


def step_seconds(case: Case, cluster: Cluster) -> float:
    return float(parts_of(work_of([case]), cluster).step[0])


def parts_of(work: Work, cluster: Cluster) -> Parts:
    """The seconds of each job in `work`."""
    flop_seconds = cluster.slowness / cluster.matmul_flops_per_s
    speed = 1 + work.is_fp8 * (cluster.fp8_speed - 1) + work.is_fp32 * (cluster.fp32_speed - 1)
    unquantized_speed = np.minimum(speed, 1)  # FP8 speeds up only the layers' matmuls
    in_layers = (
        work.matmul_flops / speed
        + work.attention_flops / (cluster.attention_speed * unquantized_speed)
        + work.activations * cluster.activation_flops
    )
    repeats = 1 + work.recomputes * cluster.recompute_share
    device = flop_seconds * (
        in_layers * repeats
        + work.head_flops / unquantized_speed
        + work.logits * cluster.logit_flops
        + work.weights * cluster.weight_flops
    )
    launching = work.launched_layers * repeats * cluster.launch_seconds * cluster.slowness
    optimizer = flop_seconds * work.updated_parameters * cluster.optimizer_flops
    waiting = 1 + cluster.jitter * work.slowest_deviations

    stated = work.stated_bytes_per_s * cluster.bandwidth_share
    bandwidth = np.where(np.isnan(stated), cluster.between_bytes_per_s, stated)
    stated = work.stated_latency_seconds * cluster.latency_factor
    latency = np.where(np.isnan(stated), cluster.between_latency_seconds, stated)

    def seconds_of(load: Load) -> Values:
        inside = load.inside_bytes / cluster.inside_bytes_per_s
        # A collective is pipelined through both levels, so the slower one sets its pace.
        sending = _soft_maximum(inside, load.between_bytes / bandwidth)
        hops = load.inside_hops * cluster.inside_latency_seconds + load.between_hops * latency
        return cluster.congestion * (sending + hops)

    def micro_batches(busy: Values) -> Values:
        power = 1 + cluster.launch_hiding
        longer = np.maximum(busy, launching)
        return (
            waiting * longer * (1 + (np.minimum(busy, launching) / longer) ** power) ** (1 / power)
        )

    blocking, background, update = map(seconds_of, (work.layers, work.background, work.update))
    computing = micro_batches(device)
    window = work.hiding_window * computing
    concurrent = background + window - _soft_maximum(background, window)
    exposed = background - cluster.overlap * work.hideable * concurrent
    step = micro_batches(device + blocking) + exposed + optimizer + update
    return Parts(step, computing + optimizer, blocking + background + update)


def slowest_deviations(ranks: int) -> float:
    """About how many standard deviations the largest of this many normal variables is."""
    return math.sqrt(2 * math.log(ranks))


def _soft_maximum(a: Values, b: Values) -> Values:
    """The 4-norm. Two activities that run side by side still delay each other a little."""
    a, b = a * a, b * b
    return np.sqrt(np.sqrt(a * a + b * b))


def work_of(cases: Sequence[Case]) -> Work:
    """The work of several cases, with an array in each field."""
    columns = zip(*map(_work_of_one, cases), strict=True)
    arrays = [np.array(column, dtype=float) for column in columns]
    return Work(*(Load(*array.T.copy()) if array.ndim > 1 else array for array in arrays))  # type: ignore[arg-type]


def _work_of_one(case: Case) -> Work:
    setup, traffic = case.setup, transfers(case.setup)
    loads = {}
    for phase in get_args(Phase):
        of_phase = (_load(transfer, setup) for transfer in traffic if transfer.phase == phase)
        loads[phase] = Load(*map(sum, zip(*of_phase, strict=True)))
    # Gradients can travel only once the backward pass has made them, and below ZeRO-2 only that of
    # the last micro-batch.
    window = {2: BACKWARD_SHARE, 3: 1}.get(setup.zero, BACKWARD_SHARE / setup.accumulation)
    # The last bucket and the embedding's gradient are ready when no compute is left to hide them.
    last = 1 / max(sum(transfer.calls for transfer in traffic if transfer.phase == "background"), 1)
    if (shape := setup.shape) and setup.zero < 3:
        last = max(last, shape.vocab * shape.hidden / shape.parameters)
    return Work(
        *(_transformer_work(setup, setup.shape) if setup.shape else _unknown_work(setup)),
        launched_layers=setup.accumulation * (setup.shape.layers if setup.shape else 1),
        recomputes=setup.recompute,
        is_fp8=setup.precision == "fp8",
        is_fp32=setup.precision == "fp32",
        slowest_deviations=slowest_deviations(setup.ranks),
        hiding_window=window,
        hideable=1 - last if setup.overlap else 0,
        stated_bytes_per_s=case.network.bytes_per_s or math.nan,
        stated_latency_seconds=case.network.latency_seconds or math.nan,
        **loads,
    )


Compute = tuple[float, float, float, float, float, float, float]  # the first fields of Work


def _transformer_work(setup: Setup, shape: Shape) -> Compute:
    tokens = setup.global_batch / setup.replicas * shape.seq_len / setup.sp
    active_experts = shape.expert_parameters * shape.top_k / max(shape.experts, 1)
    mlp_widths = (shape.layers - shape.expert_layers) * shape.ffn
    mlp_widths += shape.expert_layers * shape.top_k * shape.expert_ffn
    attention_widths = 2 * shape.layers * (shape.query_width + shape.kv_width)
    # Each layer has two norms and two residual sums, which Megatron splits and AutoTP does not.
    residual_widths = 4 * shape.layers * shape.hidden / embedding_shards(setup)
    widths = (shape.mlp_matrices * mlp_widths + attention_widths) / setup.tp + residual_widths
    logits = tokens * shape.vocab / embedding_shards(setup)
    dense, experts = dense_parameters(setup, shape), shape.expert_parameters / setup.tp / setup.ep
    updated = (dense + experts * setup.ep) * setup.tp / setup.ranks
    # A forward and a backward pass take 6 FLOPs for each parameter and token. Causal attention
    # has two matmuls over half of the sequence.
    return (
        6 * tokens * (shape.matrix_parameters + active_experts) / setup.tp,
        6 * tokens * shape.layers * shape.query_width * shape.seq_len / setup.tp,
        tokens * widths,
        6 * logits * shape.hidden,
        logits,
        setup.accumulation * (dense + experts),
        updated if setup.zero else dense + experts,
    )


def _unknown_work(setup: Setup) -> Compute:
    return FLOPS_PER_UNKNOWN_SAMPLE * setup.global_batch / setup.ranks, 0, 0, 0, 0, 0, 0


def _load(transfer: Transfer, setup: Setup) -> Load:
    collective, ranks, stride, calls, size, _ = transfer
    nodes = min(math.ceil(ranks * stride / setup.gpus_per_node), ranks)
    per_node = ranks / nodes
    groups_per_node = setup.gpus_per_node / per_node  # which share the node's adapters
    if collective == "all_to_all":
        inside, between = size * (per_node - 1) / ranks, size * (ranks - per_node) / ranks
        hops = calls * (per_node - 1), calls * (nodes - 1)
        return Load(inside, between * setup.gpus_per_node, *hops)
    passes = 2 if collective == "all_reduce" else 1
    between = inside = size * bus_factor(collective, ranks)
    inside_hops, between_hops = ranks - nodes, nodes - 1.0  # around a ring
    if collective == "all_reduce" and not setup.on_cpu:
        # NCCL reduces inside each node first, and then along a tree of the nodes.
        between = size * bus_factor(collective, nodes)
        inside_hops, between_hops = math.ceil(per_node) - 1, math.log2(nodes)
    return Load(
        inside if per_node > 1 else 0,
        between * groups_per_node if nodes > 1 else 0,
        calls * passes * inside_hops,
        calls * passes * between_hops,
    )
