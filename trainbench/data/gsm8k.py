"""Prepares GSM8K's questions and answers, packed as the LoRA reference packs GovReport."""

import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from trainbench.core.importing import needing

with needing("lora"):
    import pyarrow as pa
    from pyarrow import parquet

IGNORED = -100  # a label that the loss leaves out
SPLITS = {"train": "train.jsonl", "validation": "test.jsonl"}


def pack(sources: list[Path], out: Path, sequence: int, end: str) -> None:
    """Write data/, and link the other sources, which are the pretrained model, in checkpoint/."""
    files = {path.name: path for path in sources}
    for folder in ("data", "checkpoint"):
        (out / folder).mkdir()
    for name in files.keys() - SPLITS.values():
        (out / "checkpoint" / name).symlink_to(files[name])
    tokenizer = Tokenizer.from_file(str(files["tokenizer.json"]))
    for split, name in SPLITS.items():
        tokens: list[int] = []
        labels: list[int] = []
        for problem in map(json.loads, files[name].read_bytes().splitlines()):
            prompt = tokenizer.encode(f"### {problem['question']}\n ### The answer is:\n").ids
            answer = tokenizer.encode(f" {problem['answer']}{end}").ids
            tokens += prompt + answer
            labels += (prompt if split == "train" else [IGNORED] * len(prompt)) + answer
        usable = len(tokens) // sequence * sequence
        rows = np.array([tokens[:usable], labels[:usable]], np.int32).reshape(2, -1, sequence)
        rows = rows[:, (rows[1, :, 1:] != IGNORED).any(axis=1)]  # drop rows without any label
        table = pa.table({"input_ids": list(rows[0]), "labels": list(rows[1])})
        parquet.write_table(table, out / "data" / f"{split}.parquet")
