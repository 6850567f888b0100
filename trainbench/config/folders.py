"""Finding and reading the files in the bundled config folder and in the user's."""

from collections.abc import Sequence
from pathlib import Path

from trainbench.config.secrets import refuse_secrets_in_source
from trainbench.core.errors import BadInput
from trainbench.core.files import bundled

# The config groups from which an override such as launcher=slurm chooses a file.
CHOICES = ("benchmark", "deepspeed", "launcher")
INFERENCE_CHOICES = ("system", "preset", "launcher")
GROUPS = (*CHOICES, "data", "system", "preset")
MAX_CONFIG_BYTES = 2**20
MAX_SOURCE_BYTES = 8 * 2**20


def config_files(user_folders: Sequence[Path]) -> dict[str, Path]:
    """Files by `group/name`. A user's file replaces a bundled one, and the first folder wins."""
    group_folders = [(group, bundled("conf") / group) for group in GROUPS]
    group_folders.append(("launcher", bundled("launchers")))
    for folder in reversed(user_folders):
        if not any((folder / group).is_dir() for group in GROUPS):
            raise BadInput(
                f"{folder} is not a config folder: it has no benchmark/, launcher/ or system/ "
                "inside. Name the folder that contains those."
            )
        group_folders += [(group, folder / group) for group in GROUPS]
    return {
        f"{group}/{path.stem}": path
        for group, group_folder in group_folders
        for path in sorted(group_folder.glob("[!.]*.y*ml"))
    }


def read_text(path: Path) -> str:
    """Read a file that the user wrote, and report any problem with it as bad input."""
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise BadInput(f"{path} is too large: the limit is {MAX_CONFIG_BYTES:,} bytes.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from error


def python_sources(user_folders: Sequence[Path]) -> dict[str, str]:
    """The modules and packages at the top of the user's folders, by relative path."""
    sources: dict[str, str] = {}
    for folder in reversed(user_folders):
        packages = [marker.parent for marker in folder.glob("*/__init__.py")]
        paths = [*folder.glob("[!.]*.py"), *(p for root in packages for p in root.rglob("*.py"))]
        if sum(path.stat().st_size for path in paths) > MAX_SOURCE_BYTES:
            raise BadInput(
                f"{folder} has over {MAX_SOURCE_BYTES:,} bytes of Python, all of which would be "
                "stored with the series. Install large packages on the nodes instead."
            )
        for path in paths:
            sources[path.relative_to(folder).as_posix()] = text = read_text(path)
            refuse_secrets_in_source(text, path)
    return sources
