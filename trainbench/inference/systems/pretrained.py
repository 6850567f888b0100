"""What the systems on Transformers share."""

from typing import Any

import torch
import transformers.modeling_utils  # slow to import, so it is done once and before the fork
from transformers.utils import logging

from trainbench.core.errors import BadInput
from trainbench.core.files import expanded

DTYPES = ("float32", "bfloat16", "float16")


class Pretrained:
    loader: str  # the name of one of Transformers' Auto classes

    def __init__(
        self, model: str, dtype: str = "float32", threads: int | None = None, device: str = "auto"
    ) -> None:
        if dtype not in DTYPES:
            raise BadInput(f"system.dtype is {dtype}. Choose from {', '.join(DTYPES)}.")
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        elif device == "cuda" and not torch.cuda.is_available():
            raise BadInput("device is cuda, and torch sees no GPU on the node.")
        # One core stays free for LoadGen: threads that share a core spin while they wait.
        torch.set_num_threads(threads or max(torch.get_num_threads() - 1, 1))
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        self.name, self.device, self.dtype = str(expanded(model)), device, getattr(torch, dtype)
        self.model = self.part(self.loader, dtype=self.dtype).to(device).eval()

    def part(self, loader: str, **options: Any) -> Any:
        try:
            return getattr(transformers, loader).from_pretrained(self.name, **options)
        except (OSError, ValueError) as error:
            reason = " ".join(str(error).split())[:300]
            raise BadInput(
                f"Cannot load {self.name} (system.model) with {loader}. It should be a name on "
                f"Hugging Face or a Transformers folder. {reason}"
            ) from error

    def padded(self, rows: list[list[int]], side: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Token ids and their attention mask."""
        ids, mask = (
            torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side=side)
            for tensors in (
                [torch.tensor(row) for row in rows],
                [torch.ones(len(row), dtype=torch.long) for row in rows],
            )
        )
        return ids.to(self.device), mask.to(self.device)
