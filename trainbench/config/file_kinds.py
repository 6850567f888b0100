"""Tells scripts, settings, weights and outputs apart by the names of their files."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trainbench.config.folders import GROUPS

SCRIPTS = {".py", ".sh", ".bash", ".sub", ".sbatch", ".slurm", ".mk", ".pl", ".jl", ".lua"}
SETTINGS = {".json", ".jsonnet", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".env"}
HAND_WRITTEN = SETTINGS - {".json"}
WEIGHTS = {".pt", ".pth", ".ckpt", ".safetensors", ".distcp", ".bin", ".pkl", ".npz"}
DOCUMENTS = {".md", ".rst", ".html"}
LOGS = {".log", ".out", ".err", ".lock"}
# Code often mentions such a file without reading it. It counts once a run is seen to read it.
LEFT_TO_THE_WATCH = {*DOCUMENTS, *LOGS, ".pyc", ".db"}
# The usual names that training scripts give to the files and folders that they write.
OUTPUT_NAME = re.compile(
    r"(?i)(^|[\W_])(results?|metrics|outputs?|out|logs?|runs|history|summary|wandb|"
    r"checkpoints?|ckpts?|caches?|cached)([\W_\d]|$)"
)
# A folder that contains one of these is a Python environment or a job folder.
PYTHON_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}
FOREIGN_MARKERS = {"plan.json", "study.json", "inference.json", *PYTHON_ENVIRONMENT}
SYSTEM_PATH = re.compile(
    r"^/(etc|usr|s?bin|lib(32|64|x32)?|boot|var|run|proc|sys|dev)/|/(profile\.d|site-packages)/"
)


def is_script(path: Path) -> bool:
    return path.suffix in SCRIPTS or path.name == "Makefile"


def is_opened_by_people(path: Path) -> bool:
    """Whether a person may well open such a file on a node while a series runs."""
    return is_script(path) or path.suffix in DOCUMENTS | LOGS


def is_python_environment(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in PYTHON_ENVIRONMENT)  # noqa: PTH110


def is_our_config(path: Path) -> bool:
    """Whether a file one level below a config folder is one of trainbench's own configs."""
    return path.parent.name in GROUPS and path.suffix in (".yaml", ".yml")


def looks_like_output(name: Path) -> bool:
    """Judge by the name alone. YAML and TOML never count, since programs seldom write them."""
    is_usual = name.suffix in WEIGHTS | LOGS or any(map(OUTPUT_NAME.search, name.parts))
    return is_usual and name.suffix not in HAND_WRITTEN


def matches_any(name: Path, patterns: Sequence[str]) -> bool:
    """Whether a file, or a folder that it lies in, matches one of the patterns."""
    return any(path.match(pattern) for path in (name, *name.parents) for pattern in patterns)


def is_script_or_settings(path: Path) -> bool:
    if path.suffix or is_script(path):
        return is_script(path) or path.suffix in SETTINGS
    with suppress(OSError), path.open("rb") as file:
        return file.read(2) == b"#!"
    return False
