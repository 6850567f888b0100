"""Prepares text as tokens, in `tokens.bin`."""

import tarfile
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path

import numpy as np

from trainbench.config.text import text_pieces
from trainbench.core.errors import BadInput

TOKEN_TYPE = "<u4"  # of a tokenizer's tokens
LARGEST_TOKEN = "largest_token.txt"
PLAIN_TOKENIZER = '{"tokenizer_class": "PreTrainedTokenizerFast"}\n'
PIECES_AT_A_TIME = 64  # the tokenizer spreads these over the cores


def join_members(sources: list[Path], out: Path, pattern: str) -> None:
    """Write the matching files of tar archives, in name order, to `tokens.bin`."""
    with (out / "tokens.bin").open("wb") as tokens:
        for source in sources:
            with tarfile.open(source) as archive:
                for name in sorted(name for name in archive.getnames() if fnmatch(name, pattern)):
                    if member := archive.extractfile(name):
                        tokens.write(member.read())


def tokenize(sources: list[Path], out: Path) -> None:
    """Tokenise a text with the tokenizer.json that follows it, or else write its bytes."""
    text, *tokenizer_file = sources
    pieces = text_pieces(text)
    if not tokenizer_file:
        with (out / "tokens.bin").open("wb") as file:
            file.writelines(piece.encode() for piece in pieces)
        return
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_str("".join(text_pieces(tokenizer_file[0])))
    except Exception as error:  # the library raises no narrower class
        raise BadInput(f"{tokenizer_file[0]} is not a tokenizer.json: {error}.") from error
    (out / "tokenizer").mkdir()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.save(str(out / "tokenizer" / "tokenizer.json"))
    # Without this file, Transformers would rebuild a saved model's tokenizer by the model's type.
    (out / "tokenizer" / "tokenizer_config.json").write_text(PLAIN_TOKENIZER)
    largest = 0
    with (out / "tokens.bin").open("wb") as file:
        while batch := list(islice(pieces, PIECES_AT_A_TIME)):
            for encoding in tokenizer.encode_batch_fast(batch, add_special_tokens=False):
                tokens = np.array(encoding.ids, TOKEN_TYPE)
                largest = max(largest, int(tokens.max(initial=0)))
                file.write(tokens.tobytes())
        if not file.tell():
            raise BadInput(f"{tokenizer_file[0]} finds no tokens in {text}.")
    (out / LARGEST_TOKEN).write_text(f"{largest}\n")


def largest_token(folder: Path) -> int:
    """The largest token of a tokenised text, which is known without reading any sample."""
    return int((folder / LARGEST_TOKEN).read_text())
