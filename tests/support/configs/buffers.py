"""What a model's buffers are like once DeepSpeed has taken the model over."""

from gpu_cases import warmed_up

from trainbench.config.schema import Config


def float_types(config: Config):
    """The types of the tensors that are not weights, by the last part of their names."""
    types = {}
    for name, buffer in warmed_up(config)[0].engine.module.named_buffers():
        types.setdefault(name.rpartition(".")[2], set()).add(str(buffer.dtype))
    return {name: sorted(found) for name, found in types.items()}
