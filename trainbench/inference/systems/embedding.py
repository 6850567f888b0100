"""Sentence embeddings: the mean of an encoder's last hidden states."""

import torch

from trainbench.inference.samples import Sample, as_text
from trainbench.inference.systems.pretrained import Pretrained


class Embedding(Pretrained):
    loader = "AutoModel"

    def prepare(self, sample: Sample) -> list[int]:
        return list(self.tokenizer(as_text(sample.input), truncation=True).input_ids)

    @torch.inference_mode()
    def predict(self, texts: list[list[int]]) -> torch.Tensor:
        ids, mask = self.padded(texts, "right")
        states = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1).float())
