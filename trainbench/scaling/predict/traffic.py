"""The collectives of one training step, as one rank calls them.

Those of DeepSpeed are checked against real ranks in tests/training/test_traffic.py. Messages of a
few bytes, such as that of the gradient norm, are left out.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from trainbench.network.spec import bus_factor
from trainbench.scaling.predict.setup import Recording, Setup, Shape

DDP_BUCKET_BYTES = 25 * 2**20  # the default of torch's DistributedDataParallel
# The parameters in a bucket at each ZeRO stage. tests/training/test_traffic.py compares them with
# the engine's.
ZERO_BUCKETS = 5e8, 1e8, 1e8, 5e8
# DeepSpeed's stage3_param_persistence_threshold, stage3_max_reuse_distance and
# stage3_prefetch_bucket_size, in parameters.
PERSISTENT_UP_TO, KEPT_FOR_BACKWARD, PREFETCHED = 1e5, 1e9, 5e7

# "layers" blocks the forward or backward pass, "background" can run beside them, and "update"
# follows the optimiser's step.
Phase = Literal["layers", "background", "update"]


class Transfer(NamedTuple):
    """All calls of one collective on one kind of group."""

    collective: str
    ranks: int  # in the group
    stride: int  # the distance between the group's ranks; 1 for neighbours
    calls: float
    bytes: float  # summed over the calls, with message sizes as nccl-tests defines them
    phase: Phase


def transfers(setup: Setup) -> list[Transfer]:
    if setup.recording:
        found = list(_recorded(setup, setup.recording))
    elif shape := setup.shape:
        sharing = setup.ranks // setup.tp  # the ranks that hold the same slice of the weights
        experts = shape.expert_parameters / setup.tp / setup.ep
        found = [
            *_activations(setup, shape),
            *_weights(setup, dense_parameters(setup, shape), sharing, setup.tp),
            *_weights(setup, experts, sharing // setup.ep, setup.tp * setup.ep, are_experts=True),
        ]
    else:
        found = list(_weights(setup, setup.parameters or 0, setup.ranks, 1))
    return [transfer for transfer in found if transfer.ranks > 1 and transfer.bytes]


def bytes_sent(setup: Setup) -> float:
    """What each rank sends in a step, with bandwidth-optimal algorithms."""
    return sum(one.bytes * bus_factor(one.collective, one.ranks) for one in transfers(setup))


def dense_parameters(setup: Setup, shape: Shape) -> float:
    """A rank's parameters apart from the experts, before ZeRO shards them."""
    embeddings = shape.embedding_parameters / embedding_shards(setup)
    return shape.matrix_parameters / setup.tp + embeddings + shape.norm_parameters


def embedding_shards(setup: Setup) -> int:
    """Megatron splits the vocabulary among a tensor-parallel group, and AutoTP does not."""
    return 1 if setup.deepspeed else setup.tp


def _activations(setup: Setup, shape: Shape) -> Iterator[Transfer]:
    """The collectives inside the layers, for tensor, sequence and expert parallelism."""
    tokens = setup.micro_batch * shape.seq_len / setup.sp
    forward_passes = 2 if setup.recompute else 1

    def each_layer(
        collective: str, ranks: int, stride: int, calls: float, width: float
    ) -> Transfer:
        calls *= setup.accumulation
        size = tokens * width * setup.value_bytes
        return Transfer(collective, ranks, stride, calls, calls * size, "layers")

    # Attention and the MLP each end in an all-reduce. Going backward, Megatron needs one for each
    # of them, and AutoTP one for each of their input matrices. AutoTP's recomputation stops
    # before the layer's last all-reduce, whose result it does not need.
    all_reduces = 2 * forward_passes + 2
    if setup.deepspeed:
        all_reduces = 2 + 3 + (shape.mlp_matrices - 1) + setup.recompute
    yield each_layer("all_reduce", setup.tp, 1, all_reduces * shape.layers, shape.hidden)
    # Ulysses exchanges the queries, keys, values and output of attention, in each pass.
    calls = 4 * (forward_passes + 1) * shape.layers
    width = (shape.query_width + shape.kv_width) / 2 / setup.tp
    yield each_layer("all_to_all", setup.sp, setup.tp, calls, width)
    # Each token goes to its experts and back, in each pass.
    calls = 2 * (forward_passes + 1) * shape.expert_layers
    yield each_layer("all_to_all", setup.ep, setup.tp, calls, shape.top_k * shape.hidden)


def _weights(
    setup: Setup, parameters: float, ranks: int, stride: int, *, are_experts: bool = False
) -> Iterator[Transfer]:
    """The collectives that average the gradients of some parameters, and gather their shards."""
    if not parameters:
        return
    if setup.deepspeed:
        found = _deepspeed(setup, parameters, ranks, are_experts=are_experts)
    else:
        found = _torch(setup, parameters)
    for collective, calls, size, phase in found:
        yield Transfer(collective, ranks, stride, calls, size, phase)


Calls = Iterator[tuple[str, float, float, Phase]]  # the fields of a Transfer apart from its group


def _gradient_rounds(setup: Setup) -> int:
    """From ZeRO-2 on, no rank keeps whole gradients, so those of each micro-batch are sent."""
    return setup.accumulation if setup.zero >= 2 else 1


def _deepspeed(setup: Setup, parameters: float, ranks: int, *, are_experts: bool) -> Calls:
    """DeepSpeed as trainbench runs it, with the changes of training/zero_internals.py."""
    size, rounds = parameters * setup.value_bytes, _gradient_rounds(setup)
    bucket = setup.bucket_bytes or ZERO_BUCKETS[setup.zero] * setup.value_bytes
    is_scattered = setup.zero == 3 or (setup.zero > 0 and setup.on_cpu)
    collective, calls = "reduce_scatter" if is_scattered else "all_reduce", math.ceil(size / bucket)
    yield collective, rounds * calls, rounds * size, "background"
    if setup.zero in (1, 2):
        yield "all_gather", 1, size, "update"
    elif setup.zero == 3:
        # Small tensors stay whole, and the last layers stay gathered for the backward pass.
        shape = None if are_experts else setup.shape
        tensors, small = _small_tensors(setup, shape) if shape else (0, 0)
        large = parameters - small
        gathered = 2 * large - min(large, KEPT_FOR_BACKWARD)
        calls = math.ceil(gathered / PREFETCHED)
        yield "all_gather", rounds * calls, rounds * gathered * setup.value_bytes, "background"
        yield "all_gather", tensors, small * setup.value_bytes, "update"


def _torch(setup: Setup, parameters: float) -> Calls:
    """DDP and Megatron's distributed optimiser for ZeRO-0 and 1, and FSDP for ZeRO-2 and 3."""
    size, rounds = parameters * setup.value_bytes, _gradient_rounds(setup)
    if setup.zero >= 2:  # FSDP makes one call for each layer, and gathers as the layers run
        assert setup.shape
        calls = (
            math.ceil(size / setup.bucket_bytes) if setup.bucket_bytes else setup.shape.layers + 1
        )
        gathers = 2 * rounds if setup.zero == 3 else 1
        yield "reduce_scatter", rounds * calls, rounds * size, "background"
        yield "all_gather", gathers * calls, gathers * size, "background"
        return
    bucket = setup.bucket_bytes or DDP_BUCKET_BYTES
    gradients = 4 * parameters  # they are accumulated and sent in fp32
    collective = "reduce_scatter" if setup.zero else "all_reduce"
    yield collective, math.ceil(gradients / bucket), gradients, "background"
    if setup.zero:
        yield "all_gather", math.ceil(size / bucket), size, "update"


def _small_tensors(setup: Setup, shape: Shape) -> tuple[int, float]:
    """How many tensors ZeRO-3 keeps whole on every rank, and the parameters in them."""
    kinds = [
        *((size / setup.tp, count) for size, count in shape.matrices),
        (shape.vocab * shape.hidden, 1 if shape.tied else 2),
        (shape.hidden, 2 * shape.layers + 1),
    ]
    small = [(size, count) for size, count in kinds if size <= PERSISTENT_UP_TO]
    return sum(count for _, count in small), sum(size * count for size, count in small)


def _recorded(setup: Setup, recording: Recording) -> Iterator[Transfer]:
    """Carry collectives that were recorded among all ranks over to another size of job."""
    for traffic in recording.traffic:
        collective = traffic.collective
        if collective == "all_to_all" and setup.on_cpu and setup.zero:
            collective = "reduce_scatter"  # which trainbench runs on gloo as an all-to-all
        repeated = traffic.repeated_calls, traffic.repeated_bytes
        is_update = collective == "all_gather" and setup.zero in (1, 2)
        # A step of one micro-batch does not show which calls repeat, so ZeRO's rules decide.
        if recording.accumulation == 1 and setup.zero >= 2 and not is_update:
            repeated = traffic.calls, traffic.bytes
        extra_steps = setup.accumulation - recording.accumulation
        calls = traffic.calls + extra_steps * repeated[0]
        size = traffic.bytes + extra_steps * repeated[1]
        phase: Phase = "update" if is_update else "background"
        if collective == "all_to_all":  # it carries activations, which grow with the batch
            growth = setup.global_batch / setup.ranks / recording.samples_per_rank
            size, phase = traffic.bytes * growth, "layers"
        yield Transfer(collective, setup.ranks, 1, calls, size, phase)
