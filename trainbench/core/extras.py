"""The model libraries, which are installed only for the benchmarks that need them."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from trainbench.core.errors import BadInput

# Each is named after the module in `workloads` that imports these packages.
EXTRAS = {
    "dlrm": ["torchmetrics"],
    "flux": ["diffusers", "pyarrow"],
    "lora": ["peft", "pyarrow"],
    "retinanet": ["torchvision", "pycocotools", "PIL"],
    "rgat": ["torch_geometric"],
}


def extra_of(workload: str) -> str | None:
    """Given the workload's dotted name."""
    module = workload.removeprefix("trainbench.workloads.").partition(".")[0]
    return module if module in EXTRAS and workload.startswith("trainbench.") else None


def install_command(extra: str) -> str:
    return f"pip install '.[{extra}]'"


def is_installed(extra: str) -> bool:
    return all(find_spec(package) for package in EXTRAS[extra])


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around the imports of an extra's packages."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise BadInput(
            f"This benchmark needs the package {error.name}. In the checkout, run: "
            f"{install_command(extra)}"
        ) from error
    except (ImportError, RuntimeError) as error:
        raise BadInput(
            f"The packages of the extra {extra} are installed, but do not import: {error}. "
            "Install builds of them that match this torch."
        ) from error
