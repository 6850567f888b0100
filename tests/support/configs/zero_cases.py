"""Rank functions that compare our ZeRO with stock DeepSpeed, many cases in one start."""

from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

from trainbench.config.schema import Config
from trainbench.training import zero_internals
from trainbench.training.group import join
from trainbench.training.loop import build_workload
from trainbench.training.trainer import Trainer

FP32_SUMS = {"data_types": {"grad_accum_dtype": "fp32"}}
CASES = {
    "zero1": {"zero": 1, "accumulation": 2, "bucket_size": 15_000, "overlap": True},
    "zero2 in small buckets": {"accumulation": 2, "bucket_size": 15_000, "overlap": True},
    "zero2 in bf16": {"precision": "bf16", "accumulation": 2},
    "zero2 with fp32 sums": {"precision": "bf16", "accumulation": 2, "extra": FP32_SUMS},
    "zero2 offloaded": {"offload": "optimizer"},
    "zero3": {"zero": 3},
}


def trainer_for(config, device, **settings):
    deepspeed = config.built_in.deepspeed.replace(**settings)
    config = config.replace(benchmark=config.built_in.replace(deepspeed=deepspeed))
    torch.manual_seed(0)
    trainer = Trainer(build_workload(config), config, device)
    torch.manual_seed(dist.get_rank())
    return trainer


def step(trainer, weight=1.0):
    batches = [trainer.workload.synthetic(trainer.micro) for _ in range(trainer.accumulation)]
    trainer.train_on(batches, lr=1e-3, weight=weight)


def state_of(trainer):
    """Adam's moments and the fp32 weights. Unlike the weights, the moments show a wrong scale."""
    states = trainer.engine.basic_optimizer.state
    return [
        torch.cat([one.detach().flatten() for one in tensors])
        for tensors in (states, [state["exp_avg"] for state in states.values()])
    ]


def differences_from_stock(config: Config):
    """Each case's largest relative difference after two steps and one that overflows."""
    device = join(config)

    def trained(settings):
        trainer = trainer_for(config, device, **settings)
        for weight in (1.0, float("inf"), 100.0):  # the last one is clipped
            step(trainer, weight)
        assert zero_internals.skipped_steps(trainer.engine) == 1
        return state_of(trainer)

    def difference(name):
        pairs = zip(trained(CASES[name]), stock[name], strict=True)
        return max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs)

    with patch.object(zero_internals, "streamline"):
        # Without overlap the reference cannot share a race between CUDA streams.
        stock = {name: trained(settings | {"overlap": False}) for name, settings in CASES.items()}
    found = {name: difference(name) for name in CASES}
    with patch.object(dist, "get_backend", lambda group=None: "nccl"):
        found["NCCL's all-reduce"] = difference("zero2 in small buckets")
    return found


def overlaps_by_bucket_size(config: Config):
    device = join(config)
    trainers = (trainer_for(config, device, overlap=True, bucket_size=n) for n in (15_000, 10**8))
    return [trainer.engine.optimizer.overlap_comm for trainer in trainers]


def adagrad_state_after_the_warm_up(config: Config):
    trainer = trainer_for(config, join(config))
    trainer.warm_up()
    return [float(state["sum"].sum()) for state in trainer.engine.optimizer.state.values()]


def bytes_sent_by_stage(config: Config):
    """What this process writes to its sockets in a step, as the kernel counts it."""

    def written():
        dist.barrier()
        return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])

    device, sent = join(config), []
    for zero in range(4):
        trainer = trainer_for(config, device, zero=zero)
        step(trainer)
        before = written()
        step(trainer)
        sent.append(written() - before)
    return sent
