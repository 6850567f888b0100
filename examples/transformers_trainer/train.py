"""Transformers' Trainer under the clock: one callback does it."""

import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from trainbench import Clock

SEQUENCE, HELD_OUT = 64, 128
clock = Clock()
batch_size = int(os.environ["TRAINBENCH_GLOBAL_BATCH_SIZE"])


class StopAtTarget(TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, **_):
        if clock.stops_at(metrics["eval_loss"], samples=state.global_step * batch_size):
            control.should_training_stop = True


def as_batch(rows):
    tokens = torch.from_numpy(np.stack(rows).astype(np.int64))
    return {"input_ids": tokens, "labels": tokens}


on_gpu = torch.cuda.is_available()
arguments = TrainingArguments(
    tempfile.gettempdir(),
    use_cpu=not on_gpu,
    ddp_backend="nccl" if on_gpu else "gloo",
    per_device_train_batch_size=batch_size // int(os.environ["WORLD_SIZE"]),
    learning_rate=3e-3,
    max_steps=1000,
    eval_strategy="steps",
    eval_steps=10,
    prediction_loss_only=True,
    remove_unused_columns=False,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    seed=clock.seed,
)
torch.manual_seed(clock.seed)
shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2}
model = LlamaForCausalLM(
    LlamaConfig(vocab_size=256, num_attention_heads=4, use_cache=False, **shape)
)

clock.start()
tokens = np.memmap(Path(os.environ["TRAINBENCH_DATA_FOLDER"], "tokens.bin"), mode="r")
rows = tokens[: len(tokens) // SEQUENCE * SEQUENCE].reshape(-1, SEQUENCE)
Trainer(
    model,
    arguments,
    data_collator=as_batch,
    train_dataset=rows[:-HELD_OUT],
    eval_dataset=rows[-HELD_OUT:],
    callbacks=[StopAtTarget()],
).train()
