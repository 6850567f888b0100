"""Small files in the formats of the language references."""

import struct

import numpy as np

VALIDATION = "c4-validation-91205-samples.en_text_document"


def write_indexed(prefix, documents, kind=np.int32):
    """As Megatron's preprocess_data.py writes them: each document is one sequence."""
    lengths = np.array([len(document) for document in documents], np.int32)
    starts = (np.cumsum(lengths, dtype=np.int64) - lengths) * np.dtype(kind).itemsize
    code = {np.int32: 4, np.uint16: 8}[kind]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(lengths) + 1)
    ends = np.arange(len(lengths) + 1, dtype=np.int64)
    with open(f"{prefix}.idx", "wb") as index:  # noqa: PTH123
        index.write(header + lengths.tobytes() + starts.tobytes() + ends.tobytes())
    np.concatenate(documents).astype(kind).tofile(f"{prefix}.bin")


def write_c4(folder):
    """Documents that count up from a random token, so that there is something to learn."""
    random, documents = np.random.default_rng(0), {}
    for name in ("c4-train.en_6_text_document", "c4-train.en_7_text_document", VALIDATION):
        sizes = random.integers(5, 40, 30)
        documents[name] = [(np.arange(n) + random.integers(20)) % 20 for n in sizes]
        write_indexed(folder / name, documents[name])
    return documents


def write_govreport(folder, sequence):
    import pyarrow as pa
    from pyarrow import parquet

    (folder / "data").mkdir(exist_ok=True)
    for split in ("train", "validation"):
        tokens = np.random.default_rng(len(split)).integers(20, size=(24, sequence))
        prompts = np.arange(sequence) < (np.arange(24)[:, None] % 5 if split != "train" else 0)
        columns = {"input_ids": tokens.astype(np.int32), "labels": np.where(prompts, -100, tokens)}
        table = pa.table({name: list(rows) for name, rows in columns.items()})
        path = folder / "data" / f"{split}-00000-of-00001.parquet"
        parquet.write_table(table, path, row_group_size=10)
