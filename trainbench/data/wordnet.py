"""Prepares WordNet's verbs as a graph in IGBH's layout, with lexicographer files as the classes."""

import re
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.sparse import csc_array

FIRST_VERB_FILE = 29  # WordNet numbers its lexicographer files, and those of verbs start here
HELD_OUT_EVERY = 8  # about one verb in eight is for validation
RELATION_BY_SYMBOL = {
    "@": "hypernym",
    "~": "hyponym",
    "*": "entailment",
    ">": "cause",
    "^": "see_also",
    "$": "group",
    "!": "antonym",
}


def as_graph(sources: list[Path], out: Path, features: int) -> None:
    lines = [line for line in sources[0].read_text("ascii").splitlines() if line[0] != " "]
    node_at = {line[:8]: number for number, line in enumerate(lines)}
    nodes = np.arange(len(lines))
    word_vectors, labels = np.zeros((len(lines), features)), np.zeros(len(lines), np.float32)
    edges = defaultdict(list, itself=[(node, node) for node in range(len(lines))])
    for node, line in enumerate(lines):
        head, _, gloss = line.partition(" | ")
        fields = head.split()
        labels[node] = int(fields[1]) - FIRST_VERB_FILE
        lemmas = fields[4 : 4 + 2 * int(fields[3], 16) : 2]
        for word in set(re.findall("[a-z]{3,}", " ".join([*lemmas, gloss]).lower())):
            word_hash = zlib.crc32(word.encode())
            word_vectors[node, word_hash % features] += 1 if word_hash >> 31 else -1
        for symbol, other in re.findall(r" (\S) (\d{8}) v ", head):
            edges[RELATION_BY_SYMBOL[symbol]].append((node_at[other], node))
    word_vectors /= np.linalg.norm(word_vectors, axis=1, keepdims=True).clip(min=1)
    is_held_out = np.array([zlib.crc32(key.encode()) % HELD_OUT_EVERY == 0 for key in node_at])
    arrays = {
        "verb/node_feat_fp16": word_vectors.astype(np.float16),
        "verb/node_label_2K": labels,
        "train_idx": nodes[~is_held_out],
        "val_idx": nodes[is_held_out],
    }
    for name, pairs in edges.items():
        matrix = csc_array((np.ones(len(pairs)), np.array(pairs).T), shape=(len(lines),) * 2)
        arrays[f"CSC/verb__{name}__verb/indptr"] = matrix.indptr.astype(np.int64)
        arrays[f"CSC/verb__{name}__verb/indices"] = matrix.indices.astype(np.int64)
    for name, array in arrays.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(out / f"{name}.npy", array)
