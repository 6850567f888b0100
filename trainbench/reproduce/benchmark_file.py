"""Writes the config folder that runs a submission's scripts as a wrapped benchmark."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from trainbench.config.yaml_file import without_interpolation
from trainbench.core.errors import BadInput
from trainbench.core.files import expanded, write_atomically
from trainbench.core.findings import Finding, note, warning
from trainbench.reproduce.logs import hyperparameters_in
from trainbench.reproduce.results import PublishedResult
from trainbench.reproduce.scripts import DOCKER_SCRIPT, SLURM_SCRIPT, Scripts, settings_of
from trainbench.series.published_settings import segment_of

# What each benchmark's run scripts expect in the folders that they mount.
FOLDERS = {
    ("llama31_8b", SLURM_SCRIPT): {"data": "the folder that holds 8b/, with C4 and 8b/tokenizer/"},
    ("llama31_8b", DOCKER_SCRIPT): {
        "data": "the folder with C4's .bin and .idx files",
        "model": "the tokenizer's folder",
    },
    ("llama2_70b_lora", SLURM_SCRIPT): {
        "data": "the folder with GovReport's train.npy and validation.npy",
        "model": "the folder of the NeMo checkpoint, with context/ and weights/",
    },
    ("llama2_70b_lora", DOCKER_SCRIPT): {"data": "the folder that holds data/ and model/"},
}
BENCHMARKS = list(dict.fromkeys(benchmark for benchmark, _ in FOLDERS))
VARIABLE_OF_INPUT = {"image": "CONT", "data": "DATADIR", "model": "MODEL"}
# trainbench does these jobs itself. The scripts would clear caches with sudo, and one of them
# gives sudo its author's password.
LEFT_TO_TRAINBENCH = {"CLEAR_CACHES": "0", "CHECK_COMPLIANCE": "0", "HANG_MONITOR_TIMEOUT": "0"}
# The scripts put paths and images into commands and mount lists without quoting them.
SAFE_PATH, SAFE_IMAGE = re.compile(r"[\w./+@=-]+"), re.compile(r"[\w/][\w./+@:#-]*")
STARTER = "start.sh"


class Inputs(NamedTuple):
    """What only the user can say."""

    image: str | None
    data: Path | None
    model: Path | None


class _Dumper(yaml.SafeDumper):
    """Writes each tuple, which is one published evaluation, on a single line."""


_Dumper.add_representer(
    tuple, lambda dumper, row: dumper.represent_sequence("tag:yaml.org,2002:seq", row, True)
)


def needed_inputs(result: PublishedResult, scripts: Scripts) -> dict[str, str]:
    image = f"the image that {scripts.folder.relative_to(result.submitter.parent)} builds"
    return {"image": image} | FOLDERS[result.folder.name, scripts.run.name]


def write_benchmark(
    result: PublishedResult, scripts: Scripts, inputs: Inputs, folder: Path
) -> Path:
    """Write the benchmark's file and its starter into a config folder, and return the former."""
    file, starter = folder / "benchmark" / f"{result.folder.name}.yaml", folder / STARTER
    if taken := next((path for path in (file, starter) if path.exists()), None):
        raise BadInput(f"{taken} already exists. Choose another folder with --to.")
    hardware, logged = result.hardware, hyperparameters_in(result.logs[0])
    size = {"DGXNNODES": str(hardware.nodes), "DGXNGPU": str(hardware.gpus_per_node)}
    env = scripts.env | size | LEFT_TO_TRAINBENCH | _variables(result, scripts, inputs)
    logs = _safe(folder, "--to") / "logs"
    benchmark = {
        "ruleset": result.ruleset,
        "division": result.result.division,
        "command": {
            "run": ["bash", str(starter), str(_safe(scripts.run, "The checkout")), str(logs)],
            "per": "job",
            "workdir": str(scripts.folder),
            "outputs": [f"{logs}/*"],
            "env": _escaped(env),
        },
        "hyperparameters": {
            key: int(value) if value.is_integer() else value
            for key, value in settings_of(scripts.env).items()
            if key in logged
        },
        "published": _escaped(result.summary(scripts.env).model_dump()),
    }
    heading = f"# Reproduces {result.name!a} with {scripts.config.name!a}.\n"
    text = yaml.dump(benchmark, Dumper=_Dumper, sort_keys=False, width=1000)
    file.parent.mkdir(parents=True, exist_ok=True)
    template = "start_slurm.sh" if scripts.needs_slurm else "start_docker.sh"
    write_atomically(starter, Path(__file__).with_name(template).read_bytes())
    write_atomically(file, heading + text)
    return file


def advice(result: PublishedResult, scripts: Scripts, inputs: Inputs) -> Iterator[Finding]:
    """What the user should know before the scripts run."""
    yield from (warning("scripts", doubt) for doubt in scripts.doubts)
    for path in (inputs.data, inputs.model):
        if path and not expanded(path).is_dir():
            yield warning("no_folder", f"{path} is no folder here. It must be one on the nodes.")
    if scripts.needs_slurm and scripts.env.get("VBOOST_VALUE", "0") != "0":
        message = (
            "run.sub calls `sudo nvidia-smi boost-slider` on every node. If you have no sudo "
            "there, pass benchmark.command.env.VBOOST_VALUE=0, which may cost some speed."
        )
        yield warning("needs_sudo", message)
    for helper in scripts.helpers_with_sudo:
        message = f"{scripts.run.name} runs {helper}, which calls sudo. Read that too."
        yield warning("needs_sudo", message)
    for name in scripts.skipped_helpers:
        message = (
            f"{scripts.run.name} does not run {name}, since that line is commented out. If the "
            "submitter tuned the host with it, your runs may be slower. Read it, and run it "
            "yourself if you agree with it."
        )
        yield warning("skipped_script", message)
    if segment := segment_of(scripts.env, result.hardware.nodes):
        message = (
            f"The config keeps groups of {segment} nodes within one NVLink domain. If Slurm has a "
            f"block topology, the job asks for --segment={segment}. Otherwise, choose such nodes "
            "with launcher.nodelist, or the runs may be slower."
        )
        yield warning("segment", message)
    if scripts.binds_cpus:
        yield warning("cpu_bind", "run.sub binds the ranks to the submitter's own CPU numbers.")
    for name in sorted(name for name in scripts.env if name.startswith("SBATCH_")):
        message = f"Export {name}={scripts.env[name]} before you submit, as the config does."
        yield warning("sbatch_variable", message)
    effect = "removes all your enroot containers on the job's nodes"
    if not scripts.needs_slurm:
        effect = "starts a Docker container with the host's network and GPUs"
    yield note("read_first", f"Read {scripts.run} first. It runs with your rights, and {effect}.")


def _variables(result: PublishedResult, scripts: Scripts, inputs: Inputs) -> dict[str, str]:
    needed, variables = needed_inputs(result, scripts), {}
    for name, value in inputs._asdict().items():
        if name not in needed and value:
            raise BadInput(f"These scripts take no --{name}. --data is {needed['data']}.")
        if name in needed and not value:
            raise BadInput(f"Also pass --{name}, which is {needed[name]}.")
        if isinstance(value, Path):
            variables[VARIABLE_OF_INPUT[name]] = str(_safe(value, f"--{name}"))
        elif value:
            variables[VARIABLE_OF_INPUT[name]] = _safe_image(value)
    return variables


def _safe(path: Path, what: str) -> Path:
    path = expanded(path).absolute()
    if not SAFE_PATH.fullmatch(str(path)):
        raise BadInput(
            f"{what} is at {str(path)!r}. The submitter's scripts do not quote paths, so use one "
            "with only letters, digits and ./_+@=-, such as a symbolic link."
        )
    return path


def _safe_image(image: str) -> str:
    if image.startswith((".", "~")) or image.endswith(".sqsh"):  # a file, not a registry's name
        return str(_safe(Path(image), "--image"))
    if not SAFE_IMAGE.fullmatch(image):
        raise BadInput(f"--image is {image!r}, which is neither an image's name nor a .sqsh file.")
    return image


def _escaped(tree: dict[str, Any]) -> dict[str, Any]:
    """Keep Hydra from reading ${...} in a stranger's text as an interpolation."""
    escaped = {key: _escaped(value) for key, value in tree.items() if isinstance(value, dict)}
    texts = {key: value for key, value in tree.items() if isinstance(value, str)}
    return tree | escaped | {key: without_interpolation(text) for key, text in texts.items()}
