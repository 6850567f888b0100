"""Memory-mapping arrays from .npy and zip files, so that they are never read whole."""

import io
import math
import struct
import zipfile
from collections.abc import Callable, Iterator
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
    """Report a missing, truncated or malformed file as bad input, so that it is not retried."""
    try:
        yield
    except UNREADABLE as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, FileNotFoundError):
            raise  # the file system failed, and may recover
        raise BadInput(f"{path} is missing, incomplete or in another format: {error}.") from error


def problems_of(*checks: Callable[[], object]) -> Iterator[str]:
    """Run every check, and give the message of each that raises BadInput."""
    for check in checks:
        try:
            check()
        except BadInput as error:
            yield str(error)


def mapped_bytes(path: Path) -> Array:
    """Map a file's bytes as a plain array, which is several times faster to index than a memmap."""
    with reading(path):
        return np.asarray(np.memmap(path, np.uint8, "r"))


def view_as(content: Array, dtype: Any, shape: tuple[int, ...], offset: int = 0) -> Array:
    return np.frombuffer(content.data, dtype, math.prod(shape), offset).reshape(shape)


def parse_npy(content: Array) -> Array:
    """The array at the start of bytes in NumPy's format, without a copy."""
    head = io.BytesIO(content[:MAX_HEADER_BYTES].tobytes())
    is_version_1 = npy.read_magic(head) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, is_fortran_order, dtype = read_header(head)
    array = view_as(content, dtype, shape[::-1] if is_fortran_order else shape, head.tell())
    return array.T if is_fortran_order else array


def mapped_npy(path: Path) -> Array:
    with reading(path):
        return parse_npy(mapped_bytes(path))


def zip_offsets(path: Path) -> dict[str, int]:
    """Where the content of each member of an uncompressed zip file starts."""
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
