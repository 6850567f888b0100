"""Making the system of a test, and its samples."""

import inspect
from typing import Any

from trainbench.core.errors import BadInput, TrainbenchError, did_you_mean
from trainbench.core.importing import TARGET, resolve
from trainbench.inference.samples import Sample, completed
from trainbench.inference.serving import reason_of
from trainbench.inference.trial import Trial


def system_of(trial: Trial) -> Any:
    settings = trial.system
    maker, options = resolve({TARGET: settings.target} | settings.options)
    parameters = inspect.signature(maker).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in sorted(options.keys() - parameters.keys()):
            hint = did_you_mean(name, [*parameters, *type(settings).model_fields])
            raise BadInput(f"Unknown key system.{name}: {settings.target} does not take it.{hint}")
    if "device" in parameters:
        options.setdefault("device", trial.device)
    try:
        return maker(**options)
    except TrainbenchError:
        raise
    except Exception as error:
        raise BadInput(f"Cannot make {settings.target}: {reason_of(error)}.") from error


def samples_of(trial: Trial, system: Any) -> list[Sample]:
    seed = trial.seed or 0
    if trial.samples is not None:
        samples = trial.samples
    elif hasattr(system, "samples"):
        own = system.samples(trial.traffic.samples)
        samples = [sample if isinstance(sample, Sample) else Sample(sample) for sample in own]
    else:
        samples = [Sample()] * trial.traffic.samples
    if len(samples) < 2:
        raise BadInput(f"A benchmark needs 2 samples or more, and there are {len(samples)}.")
    return completed(samples, trial.traffic, seed)
