"""What the language models share: Transformers' causal models, their loss and their files."""

import math
import shutil
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch.nn.functional import cross_entropy

from trainbench.data.arrays import problems_of
from trainbench.workloads.base import Batch, Splits, Workload
from trainbench.workloads.indexed import Indexed, IndexedFile, Subset
from trainbench.workloads.partitions import Checkpoint, gathered_parameters
from trainbench.workloads.synthetic import zipf_ids
from trainbench.workloads.tokens import IGNORED, token_splits
from trainbench.workloads.transformers_internals import (
    build_and_initialise,
    unpacked_sequences,
    use_countable_kernels,
)
from trainbench.workloads.ulysses import SplitSequences, WholeSequences

TOKENIZER_FILES = ("tokenizer*", "special_tokens_map.json")


class SequenceLosses(torch.nn.Module):
    """Each sequence's loss. As a module it can be compiled, which avoids fp32 logits in memory."""

    def forward(
        self, logits: torch.Tensor, tokens: torch.Tensor, labels: torch.Tensor | None
    ) -> torch.Tensor:
        # Shifting the labels, and not the logits, spares a copy of the largest tensor.
        targets = tokens.roll(-1, 1) if labels is None else labels
        losses = cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none")
        if labels is None:
            return losses.view_as(tokens)[:, :-1].mean(dim=1)
        return losses.view_as(tokens).sum(dim=1) / (labels != IGNORED).sum(dim=1).clamp(min=1)


class NextToken(torch.nn.Module):
    """A causal language model whose forward pass returns the loss of each sequence."""

    def __init__(self, lm: Any) -> None:
        super().__init__()
        self.lm, self.losses = lm, SequenceLosses()
        self.config = lm.config  # DeepSpeed reads it to decide how to split the model
        self.sequences = WholeSequences()

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor | None = None) -> Any:
        with unpacked_sequences():
            logits = self.lm(**self.sequences.inputs(tokens)).logits
            return self.sequences.losses(self.losses, logits, tokens, labels)


class TokenModel(Workload):
    """A Transformers model that learns to predict the next token."""

    partitions: ClassVar[bool] = True
    steady_shapes: ClassVar[bool] = True
    causal: ClassVar[bool] = True

    sequence: int = Field(ge=2, description="The sequence length.")
    eval_sequences: PositiveInt = Field(description="The number of evaluation sequences.")

    @abstractmethod
    def decoder(self) -> Any:
        """A new Transformers model of this shape."""

    @abstractmethod
    def vocabulary_size(self) -> int: ...

    @abstractmethod
    def has_byte_tokens(self) -> bool: ...

    def countable_model(self) -> torch.nn.Module:
        model: Any = self.model()
        use_countable_kernels(model.lm)
        return cast(torch.nn.Module, model)

    def save(self, weights: dict[str, torch.Tensor], to: Path, folder: Path) -> None:
        lm = self.exportable_model(
            {name.removeprefix("lm."): tensor for name, tensor in weights.items()}
        )
        lm.config.use_cache = lm.generation_config.use_cache = True
        if self.has_byte_tokens():  # there is no BOS or EOS token
            for config in (lm.config, lm.generation_config):
                config.bos_token_id = config.eos_token_id = None
            byte_tokenizer().save_pretrained(to)
        else:
            for pattern in TOKENIZER_FILES:
                for path in self.tokenizer_in(folder).glob(pattern):
                    shutil.copyfile(path, to / path.name)
        lm.save_pretrained(to)

    def tokenizer_in(self, folder: Path) -> Path:
        return folder / "tokenizer"

    def exportable_model(self, weights: dict[str, torch.Tensor]) -> Any:
        """A plain Transformers model with these weights, ready for `save_pretrained`."""
        with torch.device("meta"):
            lm = self.decoder()
        lm.load_state_dict({name: weights[name] for name in lm.state_dict()}, assign=True)
        lm.tie_weights()
        return lm

    def recompute(self, model: Any) -> None:
        model.lm.gradient_checkpointing_enable({"use_reentrant": False})

    def hyperparameters(self) -> dict[str, Any]:
        return {"max_sequence_length": self.sequence}

    def tokens_per_sample(self) -> int:
        return self.sequence

    def synthetic(self, size: int) -> Batch:
        return {"tokens": zipf_ids(self.vocabulary_size(), size, self.sequence)}

    def loss(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        return self.evaluate(model, batch).mean()

    def evaluate(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        losses: torch.Tensor = model(batch["tokens"], batch.get("labels"))
        return losses


class LanguageModel(TokenModel):
    """A decoder whose shape is given by its options."""

    vocabulary: int = Field(ge=256, description="The size of the vocabulary.")
    hidden: PositiveInt = Field(description="The hidden size.")
    ffn: PositiveInt = Field(description="The feed-forward size, which in GPT-OSS is one expert's.")
    layers: PositiveInt = Field(description="The number of layers.")
    heads: PositiveInt = Field(description="The number of attention heads.")
    kv_heads: PositiveInt = Field(description="The number of key and value heads.")
    tied: bool = Field(False, description="Whether the embedding is also the output layer.")
    rope: dict[str, Any] | None = Field(None, description="Transformers' `rope_parameters`.")
    norm_eps: PositiveFloat = Field(1e-6, description="The epsilon of the norms.")
    init_std: PositiveFloat = Field(0.02, description="The standard deviation of initial weights.")
    checkpoint: str | None = Field(
        None, description="A folder of initial weights, within the data's folder."
    )

    @model_validator(mode="after")
    def _heads_divide(self) -> Self:
        if self.rotary_size() % 2:
            raise ValueError(
                "rotary embeddings need an even head size, so hidden must be a multiple of twice "
                "the heads, or rope_dim or head_dim must be even where the model has one"
            )
        if self.heads % self.kv_heads:
            raise ValueError("heads must be a multiple of kv_heads")
        return self

    def vocabulary_size(self) -> int:
        return self.vocabulary

    def has_byte_tokens(self) -> bool:
        return self.vocabulary == 256

    def rotary_size(self) -> float:
        return self.hidden / self.heads

    def shape(self) -> dict[str, Any]:
        """The settings that all of Transformers' decoders have."""
        rope = self.rope or {}
        scaled_context = rope.get("factor", 0) * rope.get("original_max_position_embeddings", 0)
        return {
            "vocab_size": self.vocabulary,
            "hidden_size": self.hidden,
            "intermediate_size": self.ffn,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "max_position_embeddings": max(self.sequence, int(scaled_context)),
            "tie_word_embeddings": self.tied,
            "rope_parameters": None if self.rope is None else dict(self.rope),
            "rms_norm_eps": self.norm_eps,
            "initializer_range": self.init_std,
            "use_cache": False,
        }

    def file_problems(self, folder: Path) -> Iterator[str]:
        if self.checkpoint:
            with torch.device("meta"):
                model: Any = self.model()
            yield from Checkpoint(folder / self.checkpoint).problems(self.pretrained(model.lm))

    def load(self, model: Any, folder: Path) -> None:
        if self.checkpoint:
            Checkpoint(folder / self.checkpoint).load(self.pretrained(model.lm))

    def pretrained(self, lm: Any) -> list[tuple[str, torch.Tensor]]:
        """The tensors to load from the checkpoint, with the names that they have there."""
        return list(lm.named_parameters())

    def split_sequences(self, model: Any, size: int) -> None:
        model.sequences = SplitSequences(model.lm, size)

    def divisible(self) -> dict[str, int]:
        return {"sequence_parallel": math.gcd(self.heads, self.sequence)}

    def compiled_parts(self, model: Any) -> list[torch.nn.Module]:
        # The layers are alike, so one compilation serves them all.
        decoder = model.lm.get_decoder()
        return [*decoder.layers, decoder.norm, model.losses]

    def synthetic(self, size: int) -> Batch:
        tokens = super().synthetic(size)["tokens"]
        return {"tokens": tokens, "labels": tokens.roll(-1, 1)}


class Pretraining(LanguageModel):
    """Reads Megatron's indexed files if it has their names, and else the bytes of tokens.bin."""

    train_files: list[str] = Field(
        default_factory=list, description="Megatron's indexed files, without their suffixes."
    )
    eval_file: str | None = Field(None, description="The indexed file for evaluation.")
    shuffle_eval: bool = Field(
        False, description="Whether the seed picks the evaluation sequences, or they are the first."
    )
    resample_eval: bool = Field(
        False, description="Whether each evaluation draws new sequences from `eval_file`."
    )
    scaled_init: bool = Field(
        False, description="Scale each block's initial output weights by depth, as Megatron does."
    )
    separator: int | None = Field(
        None, description="A token id. The one token that follows it is left out of the loss."
    )
    _indexed: Splits | None = None

    @model_validator(mode="after")
    def _has_both_splits(self) -> Self:
        if bool(self.train_files) != bool(self.eval_file):
            raise ValueError("train_files and eval_file go together")
        if self.resample_eval and not self.eval_file:
            raise ValueError("resample_eval needs an eval_file")
        return self

    @property
    def in_order(self) -> bool:  # type: ignore[override]
        return bool(self.train_files)  # `index` has shuffled them

    @property
    def read_ahead(self) -> bool:  # type: ignore[override]
        return bool(self.train_files)  # a sample is made of documents from all over a file

    @property
    def random_evaluation(self) -> bool:  # type: ignore[override]
        return self.resample_eval

    def new_decoder(self, build: Callable[[], Any]) -> Any:
        lm = build_and_initialise(build)
        for name, weight in lm.named_parameters():
            if self.scaled_init and name.removesuffix(".weight").endswith(("o_proj", "down_proj")):
                with gathered_parameters([weight]):
                    weight /= math.sqrt(2 * self.layers)
        return lm

    def model(self) -> torch.nn.Module:
        return NextToken(self.new_decoder(self.decoder))

    def synthetic(self, size: int) -> Batch:
        batch = super().synthetic(size)
        return batch if self.eval_file else {"tokens": batch["tokens"]}

    def file_problems(self, folder: Path) -> Iterator[str]:
        def check(name: str, sequences: int) -> None:
            file = IndexedFile(folder / name)
            file.require_sequences(self.sequence, sequences)
            file.check_tokenizer(self.vocabulary)

        if self.eval_file:
            needed = dict.fromkeys(self.train_files, 1) | {self.eval_file: self.eval_sequences}
            yield from problems_of(*(partial(check, *pair) for pair in needed.items()))
        yield from super().file_problems(folder)

    def index(self, folder: Path, seed: int) -> None:
        if not self.eval_file:
            return
        samples = partial(
            Indexed, sequence=self.sequence, vocabulary=self.vocabulary, separator=self.separator
        )
        eval_seed = seed if self.shuffle_eval else None
        held_out = samples([folder / self.eval_file], seed=eval_seed, at_least=self.eval_sequences)
        self._indexed = Splits(
            samples([folder / name for name in self.train_files], seed=seed),
            Subset(held_out, self.eval_sequences),
        )

    def open(self, folder: Path) -> Splits:
        if not self.eval_file:
            return token_splits(folder / "tokens.bin", "u1", self.sequence, self.eval_sequences)
        assert self._indexed, "index() comes first"
        return self._indexed


def byte_tokenizer() -> Any:
    """A tokenizer whose tokens are the UTF-8 bytes of the text."""
    # These are slow to import, and few runs save their model.
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    # In this alphabet a printable byte stands for itself, and the other bytes follow in order.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    printable = [ord(character) for character in alphabet if ord(character) < 256]
    others = [byte for byte in range(256) if byte not in printable]
    tokenizer = Tokenizer(models.BPE(dict(zip(alphabet, printable + others, strict=True)), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)
