"""What only a rank can see."""

import os
from unittest.mock import patch

import torch

from trainbench.config.schema import Config
from trainbench.core.errors import BadInput
from trainbench.training.group import join
from trainbench.training.loop import build_workload
from trainbench.training.precision import check_precision, tune_gpu_kernels
from trainbench.training.trainer import Trainer
from trainbench.workloads.llama import Llama


def changed_by_warm_up(config: Config):
    """Counts of the weights that moved and of the optimiser's values that are not zero."""
    trainer = Trainer(build_workload(config), config, join(config))
    engine, optimizer = trainer.engine, trainer.engine.basic_optimizer

    def weights():
        held = [getattr(one, "ds_tensor", one) for one in engine.module.parameters()]
        groups = getattr(engine.optimizer, "fp32_partitioned_groups_flat", None)  # ZeRO-3's
        masters = groups or [one for group in optimizer.param_groups for one in group["params"]]
        return torch.cat([one.detach().float().flatten() for one in (*held, *masters)])

    def counts():
        states = [value for state in optimizer.state.values() for value in state.values()]
        return int((weights() != before).sum()), sum(int(one.count_nonzero()) for one in states)

    before = weights()
    trainer.warm_up()
    warmed = counts()
    trainer.train_on([trainer.workload.synthetic(trainer.micro)], lr=0.01)
    return warmed, counts()


def kernels_by_gpu(config: Config):
    """For each stand-in GPU: whether fp32 and bf16 models get TF32, and whether FP8 is allowed."""

    def uses_tf32(dtype):
        torch.backends.cuda.matmul.allow_tf32 = False
        answer = tune_gpu_kernels(dtype, torch.device("cuda"), steady_shapes=True)
        assert answer == torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.benchmark
        return answer

    def allows_fp8():
        try:
            check_precision(config.replace(device="cuda"))
        except BadInput as error:
            assert "has no FP8 matmuls" in str(error)
            return False
        return True

    found = {}
    for name, major in {"V100": 7, "A100": 8, "H100": 9, "H100 without TF32": 9}.items():
        with (
            patch("torch.cuda.get_device_capability", return_value=(major, 0)),
            patch("torch.cuda.get_device_name", return_value=name),
            patch.dict(os.environ, {"NVIDIA_TF32_OVERRIDE": "0"} if "without" in name else {}),
        ):
            found[name] = {"fp32": uses_tf32(torch.float32), "bf16": uses_tf32(torch.bfloat16)}
            found[name]["fp8"] = allows_fp8()
    return found


class Greedy(Llama):
    def loss(self, model, batch):
        return torch.empty(2**50)
