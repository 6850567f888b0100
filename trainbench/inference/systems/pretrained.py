"""The base class of the systems that run a Transformers model in the test's own process."""

from functools import cached_property
from typing import Annotated, Any

import torch
import transformers
from pydantic import Field
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel  # noqa: F401  (slow, so import it before tests are forked)
from transformers.utils import logging

from trainbench.config.inference import Sampling
from trainbench.core.errors import BadInput
from trainbench.core.files import expanded
from trainbench.inference.hub import loading_from

DTYPES = ("float32", "bfloat16", "float16")


def set_up_torch(dtype: str, threads: int | None, device: str) -> tuple[str, torch.dtype]:
    """Apply these options of a system, and return the device and the dtype that they name."""
    if dtype not in DTYPES:
        raise BadInput(f"system.dtype is {dtype}. Choose from {', '.join(DTYPES)}.")
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    elif device == "cuda" and not torch.cuda.is_available():
        raise BadInput("device is cuda, and torch sees no GPU on the node.")
    # Leave one core for LoadGen, because torch's threads busy-wait when they share a core.
    torch.set_num_threads(threads or max(torch.get_num_threads() - 1, 1))
    return device, getattr(torch, dtype)


class Pretrained:
    """A subclass names its `loader`, and implements prepare() and predict() or generate()."""

    loader: str  # the name of one of Transformers' Auto classes

    def __init__(
        self,
        model: Annotated[str, Field(description="A name on Hugging Face, or a folder.")],
        dtype: Annotated[str, Field(description="`float32`, `bfloat16` or `float16`.")] = "float32",
        threads: Annotated[
            int | None, Field(description="Torch's CPU threads, by default all but one.")
        ] = None,
        device: Annotated[
            str, Field(description="The device, by default the job's `device`.")
        ] = "auto",
        loading: Annotated[
            dict[str, Any] | None, Field(description="More arguments of `from_pretrained`.")
        ] = None,
        processing: Annotated[
            dict[str, Any] | None, Field(description="Settings of the processor, such as `size`.")
        ] = None,
        decoding: Annotated[
            dict[str, Any] | None, Field(description="How the task makes its answers.")
        ] = None,
        sampling: Sampling | None = None,
    ) -> None:
        self.device, self.dtype = set_up_torch(dtype, threads, device)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        self.name = str(expanded(model))
        self.processing, self.decoding = processing or {}, decoding or {}
        self.sampling = sampling or Sampling()
        self.model = self.load_part(self.loader, dtype=self.dtype, **loading or {})
        self.model.to(self.device)

    @cached_property
    def tokenizer(self) -> Any:
        return self.load_part("AutoTokenizer")

    @cached_property
    def processor(self) -> Any:
        return self.load_part("AutoProcessor", **self.processing)

    def load_part(self, loader: str, **options: Any) -> Any:
        """Load the model, its tokenizer or its processor with the Auto class of this name."""
        with loading_from(self.name, f"system.model, with {loader}"):
            if changes := options.get("config"):  # these replace entries of config.json
                stored, _ = transformers.PreTrainedConfig.get_config_dict(self.name)
                options["config"] = transformers.AutoConfig.for_model(**stored | changes)
            return getattr(transformers, loader).from_pretrained(self.name, **options)

    def padded(self, rows: list[list[int]], side: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Pad the rows to one length, and return the token ids and their attention mask."""
        tensors = [torch.tensor(row) for row in rows]
        ids = pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side)
        return ids.clamp(min=0).to(self.device), (ids >= 0).long().to(self.device)
