"""What each node of an acceptance runs on its own: timed work, and seeded training steps."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from trainbench.config.schema import Config
from trainbench.core.models import digest
from trainbench.data.cache import cache_root
from trainbench.data.node import evict
from trainbench.health.spec import DeviceReport, DeviceSpec, StorageReport, StorageSpec
from trainbench.network.collectives import time_all_reduce
from trainbench.training.group import join
from trainbench.training.loop import build_workload, check
from trainbench.training.precision import DTYPES

# How long each figure is timed. A GPU takes seconds to reach its power limit and slow down to it.
SECONDS = {
    "cuda": {"matmul": 15, "memory": 3, "host_copy": 0.5, "in_node": 3},
    "cpu": {"matmul": 0.4, "memory": 0.3, "in_node": 0.2},
}
WARM_UP_SHARE = 0.2  # of that time, which is spent before the timing starts
MATMUL_SIZE = {"cuda": 8192, "cpu": 512}
COPY_BYTES = {"cuda": 2**30, "cpu": 2**25}  # far more than the caches hold
HOST_COPY_BYTES = 2**28
CALLS_PER_WAIT = {"cuda": 8, "cpu": 1}
SEED, RUNS, STEPS = 0, 2, {"cuda": 20, "cpu": 2}
BLOCK_BYTES = 2**22


def measure(spec: DeviceSpec) -> DeviceReport:
    """Time each figure on all of the node's devices at once, as training loads them."""
    device, values, wrong = _join_node(spec), {}, 0
    timers = {"matmul": _matmul, "memory": _memory, "host_copy": _host_copy}
    for figure in spec.figures:
        seconds = SECONDS[device.type][figure]
        if figure == "in_node":
            row = time_all_reduce(device, seconds)
            values[figure], wrong = row.busbw_bytes_per_s, row.wrong or 0
        else:
            values[figure] = timers[figure](device, seconds)
    return DeviceReport(values=values, wrong=wrong)


def _join_node(spec: DeviceSpec) -> torch.device:
    """Form a process group of this node's ranks alone, so that no other node can hold it up."""
    env = os.environ
    port = spec.ports[int(env["NODE_RANK"])]
    env.update(RANK=env["LOCAL_RANK"], WORLD_SIZE=env["LOCAL_WORLD_SIZE"], MASTER_PORT=str(port))
    return join(spec.config)


def _calls_per_second(call: Callable[[], object], device: torch.device, seconds: float) -> float:
    """The mean rate over the whole time, so that a device which pauses is not taken for fast."""
    for length in (WARM_UP_SHARE * seconds, seconds):
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < length or not calls:
            for _ in range(CALLS_PER_WAIT[device.type]):
                call()
                calls += 1
            if device.type == "cuda":
                torch.cuda.synchronize(device)
    return calls / elapsed


def _matmul(device: torch.device, seconds: float) -> float:
    size, dtype = MATMUL_SIZE[device.type], torch.float32
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = torch.bfloat16 if has_bf16 else torch.float16
    # Random values, because a GPU draws less power on zeros and so runs faster than in training.
    a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
    dist.barrier()
    return 2 * size**3 * _calls_per_second(lambda: torch.mm(a, b.T, out=out), device, seconds)


def _memory(device: torch.device, seconds: float) -> float:
    """The bytes that are read and written in a second."""
    source, target = torch.ones(2, COPY_BYTES[device.type] // 4, device=device)
    dist.barrier()
    rate = _calls_per_second(lambda: torch.mul(source, 2, out=target), device, seconds)
    return 2 * COPY_BYTES[device.type] * rate


def _host_copy(device: torch.device, seconds: float) -> float:
    """The slower direction between pinned memory and the GPU. GPUs share PCIe, so take turns."""
    host = torch.ones(HOST_COPY_BYTES, dtype=torch.uint8, pin_memory=True)
    on_gpu, rates = host.to(device), []
    for rank in range(dist.get_world_size()):
        dist.barrier()
        if rank == dist.get_rank():
            rates = [
                _calls_per_second(lambda: on_gpu.copy_(host, non_blocking=True), device, seconds),
                _calls_per_second(lambda: host.copy_(on_gpu, non_blocking=True), device, seconds),
            ]
    dist.barrier()
    return host.nbytes * min(rates)


def fingerprints(spec: DeviceSpec) -> list[str]:
    """Train the same steps more than once. Healthy devices of one kind agree in every bit."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # cuBLAS is deterministic only with this
    device = _join_node(spec)
    check(spec.config)
    torch.use_deterministic_algorithms(True)
    torch.set_num_threads(1)  # the order of a CPU's sums depends on its number of threads
    found = [_fingerprint(spec.config, device) for _ in range(RUNS)]
    dist.barrier()  # rank 0 serves the process group, so it must not end first
    return found


def _fingerprint(config: Config, device: torch.device) -> str:
    """A hash of every layer's output, and of every gradient and weight, in every step.

    The final weights alone would not do, since rounding often absorbs a flipped bit.
    """
    sums: list[torch.Tensor] = []

    def add(tensor: object) -> None:
        is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
        if isinstance(tensor, torch.Tensor) and is_dense and tensor.is_floating_point():
            # Any one flipped bit changes this sum, which may overflow.
            words = tensor.detach().contiguous().view(-1).view(torch.int16)
            sums.append(words.sum(dtype=torch.int16))

    torch.manual_seed(SEED)
    workload, dtype = build_workload(config), DTYPES[config.built_in.deepspeed.dtype]
    if dtype == torch.float16:  # without loss scaling its values would soon all be NaN
        dtype = torch.float32
    model = workload.model_on(device, dtype).to(device, dtype)
    for module in model.modules():
        module.register_forward_hook(lambda _module, _inputs, output: add(output))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for _ in range(STEPS[device.type]):
        batch = {
            name: part.to(device, dtype)
            if part.is_floating_point() and name not in workload.exact
            else part.to(device)
            for name, part in workload.synthetic(config.batches().micro).items()
        }
        add(loss := workload.loss(model, batch))
        torch.autograd.backward(loss)
        optimizer.step()
        for parameter in model.parameters():
            add(parameter.grad)
            add(parameter)
        optimizer.zero_grad()
    return digest(torch.stack(sums).tolist())[:16]


def read_storage(spec: StorageSpec) -> StorageReport:
    """Write a file of this node's own, and time reading it back past the page cache."""
    folder, block = spec.folder or cache_root(), bytearray(os.urandom(BLOCK_BYTES))
    try:
        if not spec.folder:
            folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:  # it has no name, so none is left behind
            file.writelines([block] * (spec.size // BLOCK_BYTES))
            file.flush()
            size, seconds = 0, 0.0
            while seconds < spec.seconds:
                if not evict(Path(f"/proc/self/fd/{file.fileno()}")):
                    return StorageReport(obstacle=f"files in {folder} stay in memory")
                file.seek(0)
                start = time.perf_counter()
                size += sum(iter(lambda: file.readinto(block), 0))
                seconds += time.perf_counter() - start
    except OSError as error:
        return StorageReport(obstacle=f"{folder} cannot be used ({error.strerror})")
    return StorageReport(bytes_per_s=size / seconds)
