"""LoRA fine-tuning of a Llama on packed sequences."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveInt

from trainbench.core.errors import BadInput
from trainbench.core.importing import needing
from trainbench.data.arrays import problems_of
from trainbench.workloads.base import Batch, Indices, Splits
from trainbench.workloads.language import LanguageModel, NextToken
from trainbench.workloads.partitions import whole
from trainbench.workloads.tokens import IGNORED
from trainbench.workloads.transformers_internals import build_and_initialise

# isort: split
# This comes after transformers_internals, which loads Transformers without torchao.
from transformers import Phi3Config, Phi3ForCausalLM

with needing("lora"):
    import pyarrow as pa
    from peft import LoraConfig, get_peft_model
    from pyarrow import parquet

ADAPTED = ["qkv_proj", "o_proj"]  # the layers that get LoRA adapters


@dataclass
class Packed:
    tokens: NDArray[Any]
    labels: NDArray[Any]  # in Transformers' convention: not yet shifted by one position

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, indices: Indices) -> Batch:
        tokens = torch.from_numpy(self.tokens[indices].astype(np.int64))
        labels = torch.from_numpy(self.labels[indices].astype(np.int64)).roll(-1, 1)
        labels[:, -1] = IGNORED
        return {"tokens": tokens, "labels": labels}


class Lora(LanguageModel):
    """Reads data/train*.parquet and data/validation*.parquet, with `input_ids` and `labels`."""

    checkpoint: str = Field("checkpoint", description="The base model, in the data's folder.")
    rank: PositiveInt = Field(description="The adapters' rank.")
    alpha: PositiveInt = Field(description="LoRA's alpha.")
    dropout: float = Field(ge=0, lt=1, description="The adapters' dropout.")
    bos: int = Field(1, description="The id of the beginning-of-sequence token.")
    eos: int = Field(2, description="The id of the end-of-sequence token.")

    def decoder(self) -> Any:
        # The reference adapts queries, keys and values as one projection. Transformers' Llama
        # keeps them apart, and its Phi-3 is the same network with them fused.
        settings: dict[str, Any] = {"bos_token_id": self.bos, "eos_token_id": self.eos}
        return Phi3ForCausalLM(Phi3Config(**self.shape(), **settings, pad_token_id=None))

    def model(self) -> torch.nn.Module:
        lm = build_and_initialise(self.decoder)
        adapters = LoraConfig(
            r=self.rank, lora_alpha=self.alpha, lora_dropout=self.dropout, target_modules=ADAPTED
        )
        adapted = get_peft_model(lm, adapters, autocast_adapter_dtype=False)
        torch.manual_seed(torch.initial_seed() + 1)
        # PEFT cannot initialise partitioned weights, so the adapters are initialised again here.
        for name, module in adapted.named_modules():
            if name.endswith(("lora_A.default", "lora_B.default")):
                with whole(module):
                    module.reset_parameters()
                    if "lora_B" in name:
                        module.weight.zero_()
        return NextToken(lm)

    def pretrained(self, lm: Any) -> list[tuple[str, torch.Tensor]]:
        return [
            (name.replace(".base_layer", ""), tensor)
            for name, tensor in lm.named_parameters()
            if not tensor.requires_grad
        ]

    def tokenizer_in(self, folder: Path) -> Path:
        return folder / self.checkpoint

    def exportable_model(self, weights: dict[str, torch.Tensor]) -> Any:
        """The model with the adapters merged into its weights."""
        merged = {}
        for name, weight in weights.items():
            owner, is_adapted, _ = name.partition(".base_layer")
            if is_adapted:
                a, b = (weights[f"{owner}.lora_{part}.default.weight"].float() for part in "AB")
                weight = (weight + self.alpha / self.rank * b @ a).to(weight.dtype)
            merged[name.replace(".base_layer", "")] = weight
        return super().exportable_model(merged)

    def file_problems(self, folder: Path) -> Iterator[str]:
        # Parquet's headers do not give the length of a row, and the files are small.
        yield from problems_of(lambda: self.open(folder))
        yield from super().file_problems(folder)

    def open(self, folder: Path) -> Splits:
        train, held_out = (self._read(folder / "data", name) for name in ("train", "validation"))
        if len(held_out) < (count := self.eval_sequences):
            raise BadInput(
                f"{folder / 'data'} has {len(held_out)} validation sequences, and "
                f"eval_sequences is {count}."
            )
        return Splits(train, Packed(held_out.tokens[:count], held_out.labels[:count]))

    def _read(self, folder: Path, split: str) -> Packed:
        files, columns = sorted(folder.glob(f"{split}*.parquet")), []
        try:
            table = pa.concat_tables(parquet.ParquetFile(file).read() for file in files)
            for name in ("input_ids", "labels"):
                rows = table[name].cast(pa.list_(pa.int32(), self.sequence)).combine_chunks()
                columns.append(rows.flatten().to_numpy().reshape(len(table), self.sequence))
        except (pa.ArrowException, KeyError, OSError, ValueError) as error:
            raise BadInput(
                f"{folder}/{split}*.parquet must have input_ids and labels of {self.sequence:,} "
                f"tokens each: {error}"
            ) from error
        if columns[0].max(initial=0) >= self.vocabulary:
            raise BadInput(f"{files[0]} was made with another tokenizer than the model's.")
        return Packed(*columns)

    def hyperparameters(self) -> dict[str, Any]:
        settings = {"lora_rank": self.rank, "lora_alpha": self.alpha, "lora_dropout": self.dropout}
        return super().hyperparameters() | settings
