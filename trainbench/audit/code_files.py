"""Copies the user's code into a package, without secrets or what a results repository refuses."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from trainbench.audit.discovery import discover
from trainbench.config.file_kinds import is_python_environment
from trainbench.core.errors import BadInput
from trainbench.core.redaction import is_generated, is_secret, redact, secrets_in, variable_behind
from trainbench.jobs.kinds import TRACKING_STORES, open_job

MAX_FILE_BYTES = 50 * 2**20  # the official repository checker refuses larger files
SETTING = re.compile(r"""(?<![\w-])([\w-]{1,100})["'\] ]{0,3}[=:] *["']?([^\s"',;]+)""")
SHELL_FILES = (".sh", ".bash", ".sub", ".sbatch", ".slurm", ".env")


def code_under(folder: Path, package: Path) -> Iterator[Path]:
    """The files under `--code` that are code. Links to folders are not followed."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _is_not_code(Path(parent, name), package)]
        paths = (Path(parent, name) for name in sorted(names))
        yield from (path for path in paths if path.is_file() and not _is_not_code(path, package))


def _is_not_code(path: Path, package: Path) -> bool:
    """Whether a file or folder under `--code` is hidden, a cache, or output of trainbench."""
    if path.name.startswith((".", "mlflow.db")) or path.name in ("__pycache__", *TRACKING_STORES):
        return True
    if path == package or _is_job(path) or is_python_environment(path):
        return True
    # Only its content tells the default output folder from a user's package of the same name.
    if path.name != "results" or not path.is_dir():
        return False
    return (path / "mlflow.db").exists() or any(map(_is_job, path.iterdir())) or any(discover(path))


def _is_job(folder: Path) -> bool:
    """Whether the folder has a valid plan, and not just a user's file named like sweep.json."""
    try:
        return bool(open_job(folder).plan)
    except (BadInput, OSError):
        return False


def copy_file(source: Path, target: Path) -> list[str]:
    """Copy a file with its secrets masked, and return warnings about it."""
    if source.stat().st_size > MAX_FILE_BYTES:
        return [f"{source} is left out: a submission's files may have 50 MiB at most."]
    target.parent.mkdir(parents=True, exist_ok=True)
    content = source.read_bytes()
    masked = content if b"\0" in content else _without_secrets(content, source.suffix)
    target.write_bytes(masked)
    shutil.copymode(source, target)
    if masked != content:
        return [f"{source} contains a password or a token, which is *** in the package's copy."]
    if " " in target.name:
        return [f"Rename {target.name}: the official repository checker refuses names with spaces."]
    return []


def _without_secrets(content: bytes, suffix: str) -> bytes:
    text = content.decode(errors="surrogateescape")
    secrets = [secret for secret in secrets_in(os.environ) if variable_behind(secret)]
    # Outside the shell, `token = tokenizer.eos` is code, so a value must also look generated.
    secrets += [
        value
        for name, value in SETTING.findall(text)
        if is_secret(name, value)
        and (is_generated(value) or (suffix in SHELL_FILES and f"{name}=" in text))
    ]
    return redact(text, secrets).encode(errors="surrogateescape")
