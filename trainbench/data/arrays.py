"""Arrays mapped from disk, and never read whole."""

import io
import math
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from trainbench.core.errors import BadInput

Array = NDArray[Any]
MAX_HEADER_BYTES = 4096
ZIP_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and of the extra field
UNREADABLE = (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile, UnpicklingError)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a missing, cut or foreign file into bad input, which no retry can mend."""
    try:
        yield
    except UNREADABLE as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, FileNotFoundError):
            raise  # the file system failed, and may recover
        raise BadInput(f"{path} is missing, incomplete or in another format: {error}.") from error


def content_of(path: Path) -> Array:
    """The bytes, as a plain array, since indexing a memmap costs several times more."""
    with reading(path):
        return np.asarray(np.memmap(path, np.uint8, "r"))


def viewed(content: Array, dtype: Any, shape: tuple[int, ...], offset: int = 0) -> Array:
    return np.frombuffer(content.data, dtype, math.prod(shape), offset).reshape(shape)


def parsed(content: Array) -> Array:
    """The array at the start of bytes in NumPy's format, without a copy."""
    head = io.BytesIO(content[:MAX_HEADER_BYTES].tobytes())
    is_first = npy.read_magic(head) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    shape, by_column, dtype = read_header(head)
    array = viewed(content, dtype, shape[::-1] if by_column else shape, head.tell())
    return array.T if by_column else array


def mapped(path: Path) -> Array:
    with reading(path):
        return parsed(content_of(path))


def zip_offsets(path: Path) -> dict[str, int]:
    """Where the content of each member starts."""
    offsets = {}
    with reading(path), zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for member in archive.infolist():
            if member.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it is compressed, and must be saved without compression")
            file.seek(member.header_offset)
            lengths = ZIP_HEADER.unpack(file.read(ZIP_HEADER.size))
            offsets[member.filename] = file.tell() + sum(lengths)
    return offsets


def check_shape(name: object, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if found != wanted:
        raise BadInput(f"{name} has the shape {found}, and the benchmark needs {wanted}.")
