"""Writes what the submission rules want beside a result: its code, scripts, README and metadata."""

import shlex
import shutil
from importlib.metadata import requires
from pathlib import Path

import jinja2

from trainbench import __version__
from trainbench.audit import relabel_logs
from trainbench.audit.code_files import code_under, copy_file
from trainbench.audit.package import Entry, write_json
from trainbench.audit.repeat import METERED, OUTPUTS_VARIABLE, ROOT_VARIABLE, Repeat
from trainbench.config.benchmark import BuiltIn
from trainbench.core.files import PACKAGE, bundled, sha256_of
from trainbench.core.models import digest
from trainbench.launch.hardware import LIBRARIES
from trainbench.rules.mllog import read_log
from trainbench.rules.run import value_of
from trainbench.series.attempt import facts_of
from trainbench.series.job import Series
from trainbench.series.plan import code_digest

SCRIPTS = ("setup.sh", "init_datasets.sh", "run_and_time.sh")
DATA_FOLDERS = ("conf", "launchers", "rcp", "slurm")
PRECISION_KEY = "lowest_numerical_precision_in_linear"
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("trainbench.audit"),
    undefined=jinja2.StrictUndefined,
    keep_trailing_newline=True,
    trim_blocks=True,
)


def write_implementation(entry: Entry, staged: Path, code: Path | None, package: Path) -> None:
    folder = staged / entry.implementation
    folder.mkdir(parents=True)
    if entry.series:
        name = _write_for_series(entry, entry.series, folder, code, package)
    else:
        name = _write_for_logs(entry, folder, code, package)
    metadata = folder / f"{entry.system_name}_{name}.json"
    if not metadata.exists():
        write_json(metadata, _metadata(entry, staged))


def _render(template: str, folder: Path, **values: object) -> None:
    text = TEMPLATES.get_template(f"{template}.jinja").render(**values)
    (folder / template).write_text(text, encoding="utf-8")
    if template in SCRIPTS:
        (folder / template).chmod(0o755)


def _write_for_logs(entry: Entry, folder: Path, code: Path | None, package: Path) -> str:
    """Logs do not say how they were made, so the scripts must come with the user's code."""
    if code:
        for path in code_under(code, package):
            entry.warnings += copy_file(path, folder / path.relative_to(code))
    if not (folder / "README.md").exists():
        _render("README.md", folder, entry=entry, repeat=None)
    missing = [name for name in SCRIPTS if not (folder / name).exists()]
    if missing := missing if code else ["the training code", *missing]:
        entry.warnings.append(
            f"Before submitting, add {', '.join(missing)} to {entry.implementation}. They can be "
            "written only for a series."
        )
    return entry.system_name


def _write_for_series(
    entry: Entry, series: Series, folder: Path, code: Path | None, package: Path
) -> str:
    """Write the scripts that repeat a series, and return the name of the implementation."""
    repeat, benchmark = Repeat(series, folder, code), series.config.benchmark
    entry.warnings += repeat.write(package)
    source, facts = _write_trainbench(folder.parent), facts_of(series.attempts())
    is_built_in = isinstance(benchmark, BuiltIn)
    if is_built_in and facts.get("code", series.plan.code_digest) != code_digest():
        entry.warnings.append(
            f"The series ran other training code (of trainbench {series.plan.trainbench}) than "
            f"this installation has. Replace {source} with the source that ran."
        )
    names = {"org": entry.system["submitter"], "platform": entry.system["system_name"]}
    values = {
        "entry": entry,
        "repeat": repeat,
        "benchmark": benchmark,
        "source": source,
        "root": ROOT_VARIABLE,
        "outputs": OUTPUTS_VARIABLE,
        "meter": series.config.launcher.power,
        "metered": METERED,
        "arguments": repeat.arguments(),
        "names": [shlex.quote(f"submission.{key}={name}") for key, name in names.items()],
        "labels": shlex.join(f"{key}={value}" for key, value in entry.labels.items()),
        "extras": _extras(benchmark) if isinstance(benchmark, BuiltIn) else "",
        # A local version, as in 2.13.0+cu130, is not on PyPI.
        "versions": {
            n: facts[n].partition("+")[0] for n in LIBRARIES if is_built_in and n in facts
        },
        "python": facts.get("python"),
        "passed_on": [
            k for k, v in (series.config.launcher.env | benchmark.env).items() if v is None
        ],
    }
    for template in (*SCRIPTS, "README.md", "constraints.txt"):
        _render(template, folder, **values)
    if entry.labels:
        shutil.copy(relabel_logs.__file__, folder)
    return source


def _requirements() -> dict[str, list[str]]:
    """What this installation requires, by the name of each extra. The base has the empty name."""
    by_extra: dict[str, list[str]] = {}
    for line in requires("trainbench") or []:
        requirement, _, extra = line.partition("; extra == ")
        by_extra.setdefault(extra.strip("'\""), []).append(requirement)
    return by_extra


def _extras(benchmark: BuiltIn) -> str:
    """The extras to install, as pip wants them. They are named like workloads and precisions."""
    needed = {*benchmark.workload_class.split("."), benchmark.precision} & _requirements().keys()
    return f"[{','.join(sorted(needed))}]" if needed else ""


def _write_trainbench(implementations: Path) -> str:
    """Write this installation as a project that pip can install, and return its folder's name."""
    files = {path.relative_to(PACKAGE): path for path in PACKAGE.rglob("*")}
    for kind in DATA_FOLDERS:
        data = bundled(kind)
        files |= {Path("_data", kind, path.relative_to(data)): path for path in data.rglob("*")}
    files = {
        name: path
        for name, path in sorted(files.items())
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in name.parts)
    }
    folder = implementations / f"trainbench-{digest([*map(sha256_of, files.values())])[:8]}"
    if not folder.exists():
        for name, path in files.items():
            (target := folder / "trainbench" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
        _render("pyproject.toml", folder, version=__version__, requirements=_requirements())
    return folder.name


def _metadata(entry: Entry, staged: Path) -> dict[str, str]:
    """The fields that the submission rules give an implementation's JSON file."""
    log = read_log(staged / entry.results / "result_0.txt", {PRECISION_KEY})
    benchmark = entry.series.config.benchmark if entry.series else None
    fields = dict.fromkeys(["starting_weights_filename", "weight_transformations"], "")
    fields |= dict.fromkeys(["weight_data_types", "input_data_types"], "")
    if isinstance(benchmark, BuiltIn):
        fields = {
            "starting_weights_filename": "As the workload in the config initialises or loads them",
            "weight_transformations": "No",
            "weight_data_types": benchmark.deepspeed.dtype,
            "input_data_types": f"As stored in the data set {benchmark.data.name}",
        }
    else:
        entry.warnings.append(
            f"Fill in the starting weights and the data types in {entry.implementation}/"
            f"{entry.system_name}_*.json. The logs do not state them."
        )
    notes = f"The {entry.system['division']} division of {entry.result.benchmark}."
    if precision := value_of(log, PRECISION_KEY):
        notes += f" The lowest precision in linear layers is {precision}."
    return fields | {"retraining": "No", "notes": notes}
