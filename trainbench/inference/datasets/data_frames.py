"""Reading a pandas DataFrame from JSON, Parquet or a pickle, without running code from the file."""

import gzip
import json
import pickle
import zlib
from pathlib import Path
from typing import Any

from trainbench.core.errors import BadInput
from trainbench.core.importing import needing

# What a pickled DataFrame of numbers, texts, lists and arrays is made of, from pandas 1.4 on.
PICKLED_PARTS = {
    "builtins": {"bytearray", "slice"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.numeric": {"_frombuffer"},
    "pandas": {
        "CategoricalDtype",
        "Categorical",
        "DataFrame",
        "Index",
        "RangeIndex",
        "StringDtype",
    },
    "pandas._libs.arrays": {"__pyx_unpickle_NDArrayBacked"},
    "pandas._libs.internals": {"_unpickle_block"},
    "pandas._libs.missing": {"NA"},
    "pandas.arrays": {"ArrowStringArray", "StringArray"},
    "pandas.core.arrays.categorical": {"Categorical"},
    "pandas.core.arrays.string_": {"StringArray", "StringDtype"},
    "pandas.core.dtypes.dtypes": {"CategoricalDtype"},
    "pandas.core.frame": {"DataFrame"},
    "pandas.core.indexes.base": {"Index", "_new_Index"},
    "pandas.core.indexes.range": {"RangeIndex"},
    "pandas.core.internals.managers": {"BlockManager"},
    "pyarrow.lib": {"_restore_array", "py_buffer", "type_for_alias"},
}
FORMER_NAMES = {("pandas.core.indexes.numeric", "Int64Index"): ("pandas", "Index")}


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")
        module, name = FORMER_NAMES.get((module, name), (module, name))
        if name not in PICKLED_PARTS.get(module, ()):
            raise pickle.UnpicklingError(
                f"it would call {module}.{name}, which plain data does not need. If you trust "
                "the file, convert it to Parquet with pandas"
            )
        return super().find_class(module, name)


def read_frame(path: Path) -> Any:
    """The content tells the format, but JSON Lines must be named .jsonl. Any may be gzipped."""
    with needing("presets"):
        import pandas as pd

    if not path.is_file():
        raise BadInput(f"{path} should be a file. docs/reference/presets.md names it.")
    with path.open("rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"
    try:
        with gzip.open(path) if is_gzipped else path.open("rb") as stream:
            start = stream.read(4)
            stream.seek(0)
            if start == b"PAR1":
                frame = pd.read_parquet(stream)
            elif start.startswith(pickle.PROTO):
                frame = _DataUnpickler(stream).load()
            elif ".jsonl" in path.suffixes:
                frame = pd.DataFrame([json.loads(line) for line in stream if line.strip()])
            else:
                frame = pd.DataFrame(json.load(stream))
    except (pickle.UnpicklingError, EOFError, zlib.error, TypeError, ValueError) as error:
        raise BadInput(f"Cannot read {path} as JSON, Parquet or a pickle: {error}.") from error
    if not isinstance(frame, pd.DataFrame):
        raise BadInput(f"{path} holds a {type(frame).__name__}, and should hold a DataFrame.")
    return frame


def column_of(frame: Any, path: Path, *names: str) -> list[Any]:
    """The values of the first of these columns that the frame has. None may be missing."""
    name = next((name for name in names if name in frame), None)
    if name is None:
        found = ", ".join(map(str, frame.columns))[:300] or "none"
        raise BadInput(f"{path} has no column {names[0]}. Its columns are: {found}.")
    if (missing := frame[name].isna().to_numpy()).any():
        raise BadInput(f"{path} has no {name} in row {missing.argmax() + 1}.")
    return list(frame[name])
