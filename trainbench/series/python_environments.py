"""Finds, on a node, the Python environments of a command and what is installed in them."""

import json
import os
import re
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from trainbench.config.data import UserFiles
from trainbench.config.file_kinds import is_python_environment
from trainbench.core.models import digest

FROM_SOURCE = " from source "  # between the version and the hash of a package that the user built
# These set the speed of a command that never imports them by name.
FRAMEWORKS = {"torch", "deepspeed", "triton", "jax", "jaxlib", "tensorflow", "transformer_engine"}


def site_folders(user_files: UserFiles) -> list[Path]:
    """The site-packages of the environments that the code names, or else of the default one."""
    roots = list(filter(is_python_environment, user_files.outside))
    if not roots and (python := shutil.which("python") or shutil.which("python3")):
        roots.append(Path(python).parent.parent)
    roots += [folder / ".venv" for folder in user_files.folders]  # `uv run` uses it unasked
    return [site for root in roots for site in sorted(root.glob("lib/python*/site-packages"))]


def editable_checkouts(user_files: UserFiles) -> Iterator[Path]:
    """The folders behind `pip install -e` and behind .pth files, other than trainbench's own."""
    for site in dict.fromkeys([*site_folders(user_files), Path(sysconfig.get_path("purelib"))]):
        for package in sorted(site.glob("*.dist-info")):
            origin = _origin_of(package)
            if _is_editable(origin) and not package.name.startswith("trainbench-"):
                yield Path(unquote(origin.get("url", "").removeprefix("file://")))
        for listing in sorted(site.glob("*.pth")):
            if "trainbench" not in listing.name:
                paths = (site / line for line in _lines_of(listing) if line)
                yield from filter(os.path.isdir, paths)


def package_versions(user_files: UserFiles, command_line: str) -> dict[str, str]:
    """The versions of the frameworks, and of the packages that the command runs or imports."""
    imported = {name.removesuffix(".py") for name in user_files.wanted if name.endswith(".py")}
    imported.update(re.findall(r"\w+", command_line))
    versions: dict[str, str] = {}
    for site in site_folders(user_files):
        for package in sorted(site.glob("*.dist-info")):
            name, _, version = package.stem.lower().partition("-")
            modules = {name, *_lines_of(package / "top_level.txt")}
            if name == "trainbench" or not (name in FRAMEWORKS or imported & modules):
                continue
            origin = _origin_of(package)
            if _is_editable(origin):  # its files are watched, and its version may be a commit
                continue
            if name not in FRAMEWORKS and origin.keys() & {"dir_info", "vcs_info"}:
                version += FROM_SOURCE + _content_of(package)
            versions.setdefault(name, version)
    return versions


def _origin_of(package: Path) -> dict[str, Any]:
    """Where pip took a package from. It is empty for one from an index."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((package / "direct_url.json").read_bytes()))
    return {}


def _is_editable(origin: dict[str, Any]) -> bool:
    return bool(origin.get("dir_info", {}).get("editable"))


def _content_of(package: Path) -> str:
    """A hash of the package's own files, from the hashes that pip recorded."""
    varying = ("..", f"{package.name}/")  # launchers and metadata, which hold paths
    lines = _lines_of(package / "RECORD")
    return digest(sorted(x for x in lines if "sha256=" in x and not x.startswith(varying)))[:8]


def _lines_of(file: Path) -> list[str]:
    with suppress(OSError):
        return [line.strip() for line in file.read_text(errors="replace").splitlines()]
    return []
