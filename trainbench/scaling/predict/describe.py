"""Describing trainbench's own configs and measured points in the terms of the model."""

import math
from collections.abc import Sequence
from statistics import NormalDist, stdev
from typing import TYPE_CHECKING

from trainbench.config.model import shape_of
from trainbench.config.schema import Config
from trainbench.core.importing import TARGET
from trainbench.launch.system import System
from trainbench.network.fabric import Bandwidth, Fabric, Latency
from trainbench.rules import official
from trainbench.scaling.predict.setup import (
    Case,
    Curve,
    Measurement,
    Network,
    Recording,
    Setup,
    Shape,
    memory_in,
)
from trainbench.scaling.predict.traffic import bytes_sent

if TYPE_CHECKING:
    from trainbench.scaling.point import ScalePoint

SHAPE_KEYS = ("vocabulary", "hidden", "ffn", "layers", "heads", "sequence")
# The model knows neither which weights LoRA freezes nor which tables DLRM shards by itself.
UNMODELLED_KEYS = {"rank", "table_rows"}
MAX_TRAFFIC_MISMATCH = 0.05


def setup_of(config: Config, system: System | None = None, parameters: int | None = None) -> Setup:
    """The job that a built-in benchmark runs. `parameters` is the model's size, if measured."""
    benchmark, settings = config.built_in, config.built_in.deepspeed
    parameters = parameters or benchmark.parameters
    is_modelled = UNMODELLED_KEYS.isdisjoint(benchmark.workload)
    hardware = system.hardware if system else {}
    variant = {"compile": benchmark.compile and "true", "offload": settings.offload}
    setup = Setup(
        model=benchmark.name,
        shape=shape_in(config, parameters),
        parameters=parameters if is_modelled else None,
        gpu=hardware.get("gpu" if config.device == "cuda" else "cpu") or config.device,
        gpu_memory_bytes=memory_in(hardware.get("gpu_memory", "")),
        on_cpu=config.device == "cpu",
        deepspeed=True,
        precision=settings.precision,
        nodes=config.nodes,
        gpus_per_node=config.local_ranks,
        tp=settings.tensor_parallel,
        sp=config.sequence_parallel,
        ep=settings.expert_parallel,
        zero=settings.zero,
        recompute=settings.recompute,
        overlap=bool(settings.zero) and config.device == "cuda" and settings.overlap is not False,
        variant=" ".join(f"{key}={value}" for key, value in variant.items() if value),
        micro_batch=config.batches().micro,
        global_batch=benchmark.global_batch_size,
    )
    return setup.replace(bucket_bytes=(settings.bucket_size or 0) * setup.value_bytes or None)


def shape_in(config: Config, parameters: int | None = None) -> Shape | None:
    """The benchmark's transformer, or None if it trains something else."""
    options = shape_of(config.built_in.workload)
    if not UNMODELLED_KEYS.isdisjoint(options):
        return None
    if not all(isinstance(options.get(key), int) and options[key] > 0 for key in SHAPE_KEYS):
        return None
    # DeepSeek has one more layer, which predicts a second token.
    layers = options["layers"] + config.built_in.workload[TARGET].endswith(".DeepSeek")
    experts = options.get("experts") or 0
    shape = Shape(
        hidden=options["hidden"],
        ffn=options["ffn"],
        gated=options.get("gated", True),
        layers=layers,
        heads=options["heads"],
        kv_heads=options.get("kv_heads") or options["heads"],
        head_dim=options.get("head_dim"),
        vocab=options["vocabulary"],
        tied=options.get("tied", False),
        seq_len=options["sequence"],
        expert_layers=layers - options.get("dense_layers", 0) if experts else 0,
        experts=experts,
        top_k=options.get("top_k", 1) if experts else 0,
        expert_ffn=options.get("expert_ffn", options["ffn"]) if experts else 0,
    )
    return shape.with_parameters(parameters or config.built_in.parameters)


def rcp_curve(config: Config) -> Curve:
    """The samples that the benchmark needs to converge, by an RCP table that is on this machine."""
    from trainbench.rules.rcp import Rules, prune, references
    from trainbench.series.rcp_choice import choose_rcp_offline
    from trainbench.tracking.store import store_uri

    if not (rcp := choose_rcp_offline(config, store_uri() if config.tracking else None)):
        return []
    benchmark = config.built_in
    rules = official.rules_of(benchmark.name) if benchmark.ruleset else Rules(runs=benchmark.runs)
    curve = [(one.batch_size, one.mean) for one in prune(references(rcp.table, rules.drop))]
    return in_samples(curve, config)


def in_samples(curve: Curve, config: Config) -> Curve:
    """Some official RCPs count epochs. The result is empty if an epoch's samples are not known."""
    benchmark = config.built_in
    if not (benchmark.ruleset and curve and curve[0][1] <= official.MAX_EPOCHS):
        return curve
    per_epoch = benchmark.samples[0] if benchmark.samples else 0
    return [(size, epochs * per_epoch) for size, epochs in curve if per_epoch]


def networks_of(fabric: Fabric) -> tuple[Network, Network]:
    """The links between nodes, and those inside a node."""

    def network(bandwidth: Bandwidth | None, latency: Latency | None) -> Network:
        rate = None
        if bandwidth:  # if NCCL's algorithm is unknown, the rate lies between these two
            proven = bandwidth.bytes_per_s
            rate = math.sqrt(proven * (bandwidth.if_ring_bytes_per_s or proven))
        return Network(rate, latency.hop_seconds if latency else None)

    return (
        network(fabric.between_nodes_per_node, fabric.between_nodes_latency),
        network(fabric.in_node_per_rank, fabric.in_node_latency),
    )


def log_error_of(repeats: Sequence[float]) -> float | None:
    """The standard error of the log of the mean time, widened to give Student's 80% interval."""
    from scipy.special import stdtrit

    if len(repeats) < 2:
        return None
    widening = float(stdtrit(len(repeats) - 1, 0.9)) / NormalDist().inv_cdf(0.9)
    return widening * stdev(map(math.log, repeats)) / math.sqrt(len(repeats))


def measurement_of(point: "ScalePoint") -> Measurement | None:
    """A point of `scale`, or None if it has no step time or its collectives are not known."""
    profile = point.profile
    if not (profile and point.samples_per_s and (setup := _setup_of_point(point))):
        return None
    between, inside = networks_of(point.fabric) if point.fabric else _networks_of_0_2(point)
    if between.bytes_per_s and profile.communication and point.ranks == point.nodes:
        # A brief sweep can read low, and a link is at least as fast as training has shown it to be.
        shown = profile.bytes_sent / profile.communication
        between = between._replace(bytes_per_s=max(between.bytes_per_s, shown))
    # The profile gives the proportions of a step, and the scored runs, if any, give its length.
    scale = point.step_seconds / profile.step
    return Measurement(
        point.name,
        Case(setup, between),
        point.step_seconds,
        log_error=log_error_of(profile.blocks),
        compute_seconds=scale * (profile.step - profile.parts()["communication"]),
        communication_seconds=scale * profile.communication,
        straggling=profile.stragglers / (profile.compute + profile.input),
        inside=inside,
        weak=point.weak,
        samples=point.samples,
        curve=point.convergence,
        evaluation_seconds=profile.evaluation,
        evaluation_interval=profile.evaluation_interval,
    )


def _setup_of_point(point: "ScalePoint") -> Setup | None:
    """The point's setup, with its recorded collectives if they are not the assumed ones."""
    profile, batch_size = point.profile, point.global_batch_size
    assert profile and batch_size
    setup = point.setup or Setup(  # a scale.json of 0.2.0 says no more than this
        model=point.benchmark,
        gpu=point.recipe,
        on_cpu=point.backend == "gloo",
        deepspeed=True,
        nodes=point.nodes,
        gpus_per_node=point.ranks // point.nodes,
        micro_batch=math.ceil(batch_size / point.ranks / profile.accumulation),
        global_batch=batch_size,
    )
    if any(traffic.ranks != point.ranks for traffic in profile.traffic) or setup.tp * setup.ep > 1:
        return setup if setup.shape else None  # a recording does not say which ranks form a group
    if math.isclose(bytes_sent(setup), profile.bytes_sent, rel_tol=MAX_TRAFFIC_MISMATCH):
        return setup
    recording = Recording(
        traffic=profile.traffic,
        accumulation=profile.accumulation,
        samples_per_rank=batch_size / point.ranks,
    )
    return setup.replace(recording=recording)


def _networks_of_0_2(point: "ScalePoint") -> tuple[Network, Network]:
    """0.2.0 stored one bandwidth and the time of one small all-reduce."""
    hop = (point.latency_seconds or 0) / max(2 * (point.ranks - 1), 1) or None
    network = Network(point.busbw_bytes_per_s, hop)
    return (network, Network()) if point.nodes > 1 else (Network(), network)
