"""The CPU time and memory that one rank needs to work out the order of a C4 shard.

The files are made up: an index of random lengths, and a sparse file of tokens.

    python perf/c4_index.py [DOCUMENTS]
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from trainbench.workloads.indexed import INDEX_HEADER, INDEX_MAGIC, Indexed

SHARD_DOCUMENTS = 45_600_000  # an eighth of C4's 365 million
MEAN_TOKENS, TOKEN_BYTES, INT32_CODE = 460, 4, 4
CHUNK = 100_000  # documents that are written at a time, so that writing takes no memory


def write_shard(prefix: Path, documents: int) -> None:
    lengths = np.random.default_rng(0).geometric(1 / MEAN_TOKENS, CHUNK).astype("<i4")
    ends = np.cumsum(lengths, dtype="<i8") * TOKEN_BYTES
    chunks = -(-documents // CHUNK)
    with prefix.with_suffix(".idx").open("wb") as index:
        index.write(INDEX_HEADER.pack(INDEX_MAGIC, 1, INT32_CODE, chunks * CHUNK, 0))
        for _ in range(chunks):
            lengths.tofile(index)
        for chunk in range(chunks):
            (chunk * ends[-1] + ends - lengths * TOKEN_BYTES).tofile(index)
    with prefix.with_suffix(".bin").open("wb") as tokens:
        tokens.truncate(chunks * ends[-1])


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def main() -> None:
    documents = int(sys.argv[1]) if sys.argv[1:] else SHARD_DOCUMENTS
    with tempfile.TemporaryDirectory() as folder:
        write_shard(prefix := Path(folder, "shard"), documents)
        memory, start = peak_mb(), time.process_time()
        samples = Indexed([prefix], 8192, 128_256, seed=0)
        print(f"{len(samples):,} sequences in {time.process_time() - start:.1f} CPU seconds")
        shared = prefix.with_suffix(".idx").stat().st_size / 1e6
        print(f"Peak: {peak_mb() - memory:,.0f} MB, of which ranks share {shared:,.0f} MB")
        start = time.process_time()
        samples[np.arange(100)]
        print(f"Reading a sequence: {10 * (time.process_time() - start):.2f} CPU ms")


if __name__ == "__main__":
    main()
