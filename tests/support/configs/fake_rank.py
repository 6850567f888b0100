"""One rank of a job of any size, on one CPU, with a count of its memory.

Torch's fake process group stands in for the other ranks. Large tensors are placeholders: they have
an address range that is never touched, and operations on them only work out their results' shapes.
Small tensors and integers are real, so code that reads a scalar or a routing table runs unchanged.
"""

import mmap
import os
import weakref
from contextlib import ExitStack, contextmanager
from importlib import import_module
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers import AttentionInterface, AttentionMaskInterface

from trainbench.config.schema import Config
from trainbench.training import zero_internals
from trainbench.training.deepspeed_internals import deepspeed
from trainbench.training.group import join
from trainbench.training.loop import build_workload
from trainbench.training.trainer import Trainer

import_module("torch.distributed._tools.fake_collectives")  # collectives on the meta device

CPU = torch.device("cpu")
LARGEST_REAL_BYTES = 2**12
MAP_NORESERVE = 0x4000
ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view")


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


class Meter(TorchDispatchMode):
    """Counts the live bytes of tensors, the bytes that operations touch, and the scalars read."""

    def __init__(self):
        super().__init__()
        self.sizes, self.live, self.peak, self.touched, self.scalar_reads = {}, 0, 0, 0, 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # a subclass, such as torchao's FP8 tensor, unwraps itself first
        if operation.is_view and operation is not torch.ops.aten.lift_fresh.default:
            return operation(*arguments, **(options or {}))
        inputs = list(tensors_in([*arguments, *(options or {}).values()]))
        result = self.run(operation, arguments, options or {}, inputs)
        outputs = list(tensors_in([result]))
        for tensor in outputs:
            storage = tensor.untyped_storage()
            if id(storage) not in self.sizes and not tensor.is_meta:
                self.sizes[id(storage)] = storage.nbytes()
                self.live += storage.nbytes()
                weakref.finalize(storage, self.free, id(storage)).atexit = False
        self.peak = max(self.peak, self.live)
        self.scalar_reads += operation is torch.ops.aten._local_scalar_dense.default
        self.count_traffic(operation._opname, inputs, outputs)
        return result

    def run(self, operation, arguments, options, inputs):
        return operation(*arguments, **options)

    def free(self, key):
        self.live -= self.sizes.pop(key)

    def count_traffic(self, name, inputs, outputs):
        if name == "copy_" and inputs[0].data_ptr() == inputs[1].data_ptr():
            return
        if name in ("copy_", "zeros_like"):
            inputs = inputs[1:]
        if name not in ALLOCATIONS:
            self.touched += sum(tensor.nbytes for tensor in (*inputs, *outputs))


class Placeholders(Meter):
    def __init__(self):
        super().__init__()
        self.placeholders, self.known_results = set(), {}

    def run(self, operation, arguments, options, inputs):
        # A large tensor can also be computed from small, real ones. Its values are not needed.
        has_placeholder = any(
            id(one.untyped_storage()) in self.placeholders or is_large(one) for one in inputs
        )
        if operation.namespace == "c10d":
            if not has_placeholder and operation._opname == "alltoall_base_":
                inputs[0].copy_(inputs[1])  # every rank routes as many tokens to us as we to it
            return on_meta(operation, arguments, options)
        if operation._opname in ("_unsafe_view", "lift_fresh") or any(t.is_meta for t in inputs):
            return operation(*arguments, **options)
        if operation._schema.is_mutable:
            if not has_placeholder:
                return operation(*arguments, **options)
            return options.get("out", arguments[0]) if operation._schema.returns else None
        if operation is torch.ops.aten._local_scalar_dense.default and has_placeholder:
            return 0.0
        is_factory = not inputs or operation._opname.startswith("new_")
        if not (has_placeholder or is_factory) or str(options.get("device")) == "meta":
            return operation(*arguments, **options)
        key = operation, signature(arguments), signature(tuple(options.items()))
        if key not in self.known_results:
            self.known_results[key] = on_meta(operation, arguments, options)
        result = self.known_results[key]
        if not has_placeholder and not any(map(is_large, tensors_in([result]))):
            return operation(*arguments, **options)
        if isinstance(result, torch.Tensor):
            return self.like(result)
        return tree_map_only(torch.Tensor, self.like, result)

    def like(self, meta):
        tensor = torch.empty(0, dtype=meta.dtype)
        size = meta.untyped_storage().nbytes()
        if is_large(meta):
            pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE)
            storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
            self.placeholders.add(id(storage))
        else:
            storage = torch.zeros(size, dtype=torch.uint8).untyped_storage()
        return tensor.set_(storage, meta.storage_offset(), meta.shape, meta.stride())

    def free(self, key):
        self.placeholders.discard(key)
        super().free(key)


def is_large(tensor):
    is_mask = tensor.dtype == torch.bool and tensor.nbytes > 2**20
    return is_mask or (tensor.is_floating_point() and tensor.nbytes > LARGEST_REAL_BYTES)


def signature(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def on_meta(operation, arguments, options):
    def meta(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    arguments, options = tree_map_only(torch.Tensor, meta, (arguments, options))
    if any(argument.name == "device" for argument in operation._schema.arguments):
        options["device"] = torch.device("meta")
    return operation(*arguments, **options)


class FusedAttention(torch.autograd.Function):
    """Keeps what a GPU's attention kernels keep: no scores. The CPU has none for some shapes."""

    @staticmethod
    def forward(context, query, key, value):
        batch, heads, length, _ = query.shape
        output = query.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2)
        sums = query.new_empty(batch, heads, length, dtype=torch.float32)
        context.save_for_backward(query, key, value, output, sums)
        return output

    @staticmethod
    def backward(context, _):
        return tuple(map(torch.empty_like, context.saved_tensors[:3]))


def flex_attention(module, query, key, value, mask, s_aux=None, **_):
    output = FusedAttention.apply(query, key, value)
    if s_aux is not None:
        output = output.float() * s_aux.float().view(1, -1, 1, 1)
    return output.to(query.dtype).transpose(1, 2).contiguous(), None


@contextmanager
def one_rank_of(ranks):
    """Yield the meter of a fake rank. The process cannot be used for anything else afterwards."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks))
    if not dist.is_initialized():
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    AttentionInterface.register("flex_attention", flex_attention)
    AttentionMaskInterface.register("flex_attention", lambda **_: None)
    stand_ins = {
        "torch.nn.functional.scaled_dot_product_attention": (
            lambda query, key, value, **_: FusedAttention.apply(query, key, value)
        ),
        # AutoTP checks that its ranks have the same batch, by sending it to them.
        "deepspeed.comm.broadcast_object_list": lambda **_: None,
        "torch.equal": lambda *_: True,
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(name, stand_in))
        accelerator = deepspeed.get_accelerator()
        stack.enter_context(patch.object(accelerator, "available_memory", lambda: 80 * 10**9))
        yield stack.enter_context(Placeholders())


def step(trainer):
    """One step. More than two micro-batches would only repeat the second, so they are left out."""
    count = min(trainer.accumulation, 2)
    trainer.engine.micro_steps += trainer.accumulation - count
    trainer.train_on([trainer.workload.synthetic(trainer.micro) for _ in range(count)], lr=1e-4)


def peaks(config, meter):
    trainer = Trainer(build_workload(config), config, CPU)
    step(trainer)
    step(trainer)
    return {"peak": meter.peak, "size": trainer.parameters}


def fake_peaks(config: Config):
    with one_rank_of(config.ranks) as meter:
        return peaks(config, meter)


def fake_initialisation(config: Config):
    with one_rank_of(config.ranks) as meter:
        Trainer(build_workload(config), config, CPU)
        return meter.peak


def real_peaks(config: Config):
    join(config)
    # Take the code path of NCCL, as the fake rank does. Gloo's needs other buffers.
    with patch.object(dist, "get_backend", lambda group=None: "nccl"), Meter() as meter:
        return peaks(config, meter)


def step_costs(config: Config):
    """A step's memory traffic and its waits for the device, with stock DeepSpeed and with ours."""

    def costs(config):
        trainer = Trainer(build_workload(config), config, CPU)
        batches = [trainer.workload.synthetic(trainer.micro)] * trainer.accumulation
        for _ in range(3):  # DeepSpeed's timer starts after two steps
            meter.touched = meter.scalar_reads = 0
            with patch.object(deepspeed.get_accelerator(), "synchronize") as synchronize:
                trainer.train_on(batches, lr=1e-4)
        return {"bytes": meter.touched, "waits": meter.scalar_reads + synchronize.call_count}

    timed = config.built_in.deepspeed.replace(extra={"timers": {"throughput": {"enabled": True}}})
    with one_rank_of(config.ranks) as meter:
        with patch.object(zero_internals, "streamline"):
            stock = costs(config.replace(benchmark=config.built_in.replace(deepspeed=timed)))
        return {"stock": stock, "ours": costs(config)}
