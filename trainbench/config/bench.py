"""The keys that only `bench` has."""

from pydantic import Field

from trainbench.config.benchmark import MAX_BATCH
from trainbench.core.models import Frozen

MAX_STEPS, MAX_REPEATS = 100_000, 100
# These keys of `bench` are short for keys of a benchmark, which `run` takes too.
SHORT_KEYS = {
    "model": "benchmark.model",
    "trust_remote_code": "benchmark.trust_remote_code",
    "seq_len": "benchmark.seq_len",
    "micro_batch": "benchmark.deepspeed.max_micro_batch",
    "global_batch": "benchmark.global_batch_size",
    "zero": "benchmark.deepspeed.zero",
}


class Procedure(Frozen):
    """How every point is measured. These keys cannot be axes."""

    steps: int | None = Field(
        None, ge=1, le=MAX_STEPS, description="The timed steps of a launch, by default about 20."
    )
    repeats: int = Field(
        3, ge=1, le=MAX_REPEATS, description="The launches of each point. An interval needs two."
    )
    tune: bool = Field(False, description="Search for the fastest settings that you did not give.")


class ShortKeys(Frozen):
    """The keys of SHORT_KEYS, at one point."""

    model: str | None = Field(
        None, description="A Hugging Face `config.json`, folder or name, instead of `benchmark`."
    )
    trust_remote_code: bool = Field(False, description="Whether the model's own code may run.")
    seq_len: int | None = Field(None, ge=1, description="The tokens in a sequence.")
    micro_batch: int | None = Field(
        None, ge=1, le=MAX_BATCH, description="The samples in one forward pass of a rank."
    )
    global_batch: int | None = Field(
        None, ge=1, le=MAX_BATCH, description="The samples in one optimiser step of all ranks."
    )
    zero: int | None = Field(None, ge=0, le=3, description="The ZeRO stage.")
