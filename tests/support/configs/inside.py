"""What only a rank can see."""

import torch

from trainbench.config.schema import Config
from trainbench.training.group import join
from trainbench.training.loop import build_workload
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


def kept_for_backward(config: Config):
    """Bytes, without the weights."""
    workload, kept = build_workload(config), {}
    model = workload.model()

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        workload.loss(model, workload.synthetic(config.batches().micro))
    weights = {one.untyped_storage().data_ptr() for one in model.parameters()}
    sizes = (storage.nbytes() for address, storage in kept.items() if address not in weights)
    return sum(sizes), sum(one.numel() for one in model.parameters())


class Greedy(Llama):
    def loss(self, model, batch):
        return torch.empty(2**50)
