"""A user's own text as a data set, whose hash is computed and need not be given."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainbench.core.errors import BadInput
from trainbench.core.importing import TARGET

MAX_FILES = 1_000_000
PIECE_CHARACTERS = 2**18


def text_data(text: Path, tokenizer: Path | None) -> dict[str, Any]:
    """The `data` section for a text. Without a tokenizer, the tokens are its bytes."""
    paths = {"text": text} | ({"tokenizer.json": tokenizer} if tokenizer else {})
    sources = [
        {"file": name, "path": path, "sha256": text_sha256(path), "is_text": True}
        for name, path in paths.items()
    ]
    prepare = {TARGET: "trainbench.data.text.tokenize"}
    return {"name": "text", "sources": sources, "prepare": prepare}


def text_sha256(path: Path) -> str:
    found = hashlib.sha256()
    for piece in text_pieces(path):
        found.update(piece.encode())
    return found.hexdigest()


def text_pieces(path: Path) -> Iterator[str]:
    """The text of a file, or of a folder's files in name order, in pieces of whole lines.

    BOMs are dropped, and every line ends in a line feed. The pieces depend on the joined text
    alone, so equal hashes mean equal tokens.
    """
    pending = ""
    for block in _blocks(path):
        pending += block
        while len(pending) > PIECE_CHARACTERS:
            head = pending[:PIECE_CHARACTERS]
            cut = head.rfind("\n") + 1 or max(head.rfind(" "), 0) or len(head)
            yield pending[:cut]
            pending = pending[cut:]
    if not pending:
        raise BadInput(f"{path} has no text in it.")
    yield pending


def _blocks(path: Path) -> Iterator[str]:
    for file in _files(path):
        last = "\n"
        try:
            with file.open(encoding="utf-8-sig") as stream:
                while block := stream.read(PIECE_CHARACTERS):
                    if "\0" in block:
                        raise UnicodeError
                    yield (last := block)
        except UnicodeError as error:
            raise BadInput(f"{file} is not UTF-8 text. Save it as UTF-8, or move it.") from error
        except OSError as error:
            raise BadInput(f"Cannot read {file}: {error.strerror}.") from error
        if not last.endswith("\n"):
            yield "\n"


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise BadInput(f"The text {path} is not a file or a folder.")
    files = []
    for file in path.rglob("*"):
        is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
        if not is_hidden and file.is_file():
            files.append(file)
        if len(files) > MAX_FILES:
            raise BadInput(f"{path} has over {MAX_FILES:,} files. Join them into fewer.")
    return sorted(files)
