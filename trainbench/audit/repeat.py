"""Rebuilds the config folder and the code of a series inside a package, free of this machine.

The config is written out whole, so it depends neither on the user's other config files nor on the
defaults of a later release. Paths that lead to the code or to the user's home become variables.
"""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from trainbench.audit.code_files import code_under, copy_file
from trainbench.audit.command_files import configs_of_other_systems, output_folders, sourced_from
from trainbench.config.benchmark import Wrapped
from trainbench.config.compose import compose
from trainbench.config.file_kinds import SYSTEM_PATH, is_script, matches_any
from trainbench.config.identity import differences, identity_of
from trainbench.config.overrides import quoted
from trainbench.config.revision import modules_behind
from trainbench.config.schema import Config
from trainbench.config.yaml_file import SHELL_KEYS, without_interpolation
from trainbench.core.errors import BadInput
from trainbench.core.files import fingerprint_of
from trainbench.core.importing import TARGET
from trainbench.series.attempt import finished
from trainbench.series.changes import SeriesInputs
from trainbench.series.job import Series

ROOT_VARIABLE = "TRAINBENCH_IMPLEMENTATION"  # the scripts set it to their own folder
OUTPUTS_VARIABLE = "TRAINBENCH_OUTPUTS"  # they set it to a folder for the command's own files
EXPORTED = "exported_series"  # the name of the config files
METERED = "exported_with_power"  # the same launcher, with every setting of a meter but its commands
# These keys of a launcher name the site's accounts, hosts and meters, and change no measurement.
SITE_KEYS = {"partition", "account", "qos", "nodelist", "exclude", "address", "power"}
SITE_FLAG = re.compile(r"--(mail-\w+|account|partition|reservation|comment|wckey|qos)=.*")
ABSOLUTE_PATH = re.compile(r"(?<![\w./:}])/[\w.+-]+/[\w./+-]+")
MARKED = "\0%s\0"  # a variable inside a command's word, which cannot contain a NUL itself
MARKS = re.compile(MARKED % r"(\w+)")
MAX_LISTED = 5


class Repeat:
    """The files and arguments with which `trainbench run` repeats a series."""

    def __init__(self, series: Series, folder: Path, code: Path | None) -> None:
        self._series, self._folder, self._code = series, folder, code
        self._config, benchmark = series.config_as_run(), series.config.benchmark
        self._workdir = benchmark.command.workdir if isinstance(benchmark, Wrapped) else None
        own = [_normal(path) for path in (self._workdir, *series.plan.config_dirs) if path]
        self._base = own[0] if own else None  # the series names its files relative to this
        if code and (inside := [path for path in own if path.is_relative_to(code)]):
            own.insert(own.index(inside[0]), code)
        outermost = [path for path in dict.fromkeys(own) if not set(path.parents) & set(own)]
        # Each of the user's folders, and its name in the package.
        names = ["code", "config", *(f"config_{number}" for number in range(2, len(outermost)))]
        self._roots = dict(zip(outermost, names, strict=False))
        self._unused = configs_of_other_systems(benchmark)
        # A repeat writes these beside its results, since their own place would be in the code.
        self.output_folders = [
            folder for folder in output_folders(benchmark) if not self._placed(folder).is_absolute()
        ]
        config_dirs = series.plan.config_dirs
        self.config_dir = self._placed(_normal(config_dirs[0])) if config_dirs else Path("config")
        # A command's code mentions the benchmark, so a file of that name would count as its input.
        self.config_name = EXPORTED if isinstance(benchmark, Wrapped) else benchmark.name
        self.outside_paths: set[str] = set()  # absolute paths that the config still names

    def _placed(self, path: Path) -> Path:
        """The place of a path in the package, or the path itself if it is in no copied folder."""
        root = next((root for root in self._roots if path.is_relative_to(root)), None)
        return Path(self._roots[root], path.relative_to(root)) if root else path

    def write(self, package: Path) -> list[str]:
        """Write the code and the config, and return warnings."""
        warnings = list(self._copy_code(package))
        for name, text in self._python_sources().items():
            self._write(self.config_dir / name, text)
        self._write_yaml(f"benchmark/{self.config_name}.yaml", self._benchmark(), "benchmark")
        self._write_yaml(f"launcher/{EXPORTED}.yaml", self._launcher(), "launcher")
        if meter := self._config.launcher.power:
            power = meter.model_dump(mode="json", exclude={"start", "stop"})
            metered = self._launcher() | {"power": power}
            self._write_yaml(f"launcher/{METERED}.yaml", metered, "launcher")
        return [*warnings, *self._check_identity()]

    def _write(self, name: Path, text: str) -> None:
        (path := self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # a copied file may be read-only
        path.write_text(text, encoding="utf-8")

    def _write_yaml(self, name: str, content: dict[str, Any], key: str) -> None:
        text = yaml.safe_dump(self._portable(content, key), sort_keys=False, allow_unicode=True)
        self._write(self.config_dir / name, text)

    def _copy_code(self, package: Path) -> Iterator[str]:
        """Copy all of `--code`, and every other file that the series is known to have read."""
        copied: dict[Path, Path] = {}
        if self._code:
            # Any folder but a config folder may be a copy of the code as it was.
            is_config = any(map(self._code.is_relative_to, list(self._roots)[1:]))
            place = self._placed(self._code) if is_config else Path("code")
            paths = code_under(self._code, package, self._output_test(self._code))
            copied = {place / path.relative_to(self._code): path for path in paths}
        for path, fingerprint in self._files_read().items():
            target = self._placed(path)
            source = copied.get(target, path)
            if target.is_absolute():
                if not SYSTEM_PATH.search(str(path)):
                    yield f"The runs read {path}, which is not exported. If it is code, add it."
            elif not source.is_file():
                yield f"The runs read {path}, which is gone. Give a copy of it with --code."
            else:
                if fingerprint and fingerprint_of(source) != fingerprint:
                    changed = f"{source} is not the {path.name} that {self._series.path} ran."
                    if is_script(source):
                        raise BadInput(f"{changed} Give --code as it was.")
                    yield changed
                copied[target] = source
        data = self._config.benchmark.data
        for origin in (source.path for source in data.sources) if data else ():
            if origin and origin.is_dir() and not self._placed(origin).is_absolute():
                yield f"init_datasets.sh needs the data in {origin} at {self._placed(origin)}."
        for target, source in copied.items():
            yield from copy_file(source, self._folder / target)

    def _output_test(self, code: Path) -> Callable[[Path], bool]:
        """A test of whether the runs wrote a path under `--code`."""
        patterns = self._config.benchmark.output_patterns
        inputs = SeriesInputs(self._series.attempts())
        absolute = [pattern for pattern in patterns if pattern.startswith("/")]

        def is_output(path: Path) -> bool:
            name = path.relative_to(code)
            if self._base and path.is_relative_to(self._base):
                name = path.relative_to(self._base)
            is_declared = matches_any(name, patterns) or matches_any(path, absolute)
            return is_declared or inputs.is_output(str(name)) or inputs.is_output(str(path))

        return is_output

    def _files_read(self) -> dict[Path, str | None]:
        """The user's files that the series depends on, with their fingerprints where known."""
        benchmark, attempts = self._config.benchmark, finished(self._series.attempts())
        data, inputs = benchmark.data, SeriesInputs(attempts)
        files: dict[Path, str | None] = dict(
            data.user_files.files if data and data.user_files else {}
        )
        seen = attempts[-1].files | inputs.of_every_run() if attempts else {}
        for path, fingerprint in benchmark.pinned_files.items():
            if not inputs.is_output(name := benchmark.file_name(path)):
                files[path] = seen.pop(name, fingerprint)
        if self._base:
            files |= {_normal(self._base / name): found for name, found in seen.items()}
            files = {path: files[path] for path in files if path not in self._unused}
        others = [source.path for source in data.sources] if data else []
        if isinstance(benchmark, Wrapped) and benchmark.command.env_file:
            others += sourced_from(_normal(benchmark.command.env_file))
        # Empty files have no fingerprint, and Python needs those that mark a package.
        others += [parent / "__init__.py" for path in files for parent in path.parents]
        present = (path for path in others if path and os.path.isfile(path))  # noqa: PTH113
        return {path: None for path in present if not self._placed(path).is_absolute()} | files

    def _python_sources(self) -> dict[str, str]:
        """The plan's copies of the modules behind the user's workload and preparation."""
        benchmark, sources = self._config.benchmark, self._series.plan.sources
        prepare = benchmark.data.prepare if benchmark.data else None
        targets = filter(None, [benchmark.workload_class, prepare[TARGET] if prepare else None])
        return {name: sources[name] for each in targets for name in modules_behind(each, sources)}

    def _benchmark(self) -> dict[str, Any]:
        benchmark = self._config.benchmark
        tree = benchmark.model_dump(mode="json", exclude={"user_files", "save"})
        if benchmark.has_computed_revision:
            del tree["revision"]
        if data := tree["data"]:
            data["folder"], pinned = None, data.pop("user_files")
            if pinned and not pinned["revision_is_stated"]:
                del data["revision"]
        # The settings of these two files are already in the config.
        if isinstance(benchmark, Wrapped):
            tree["command"]["env_file"] = None
            tree["command"]["workdir"] = str(_normal(benchmark.command.workdir))
        else:
            tree["deepspeed"]["file"] = None
        return tree

    def _launcher(self) -> dict[str, Any]:
        tree = self._config.launcher.model_dump(mode="json", exclude=SITE_KEYS)
        if "sbatch" in tree:
            tree["sbatch"] = [flag for flag in tree["sbatch"] if not SITE_FLAG.fullmatch(flag)]
        return tree

    def _portable(self, value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: self._portable(inner, f"{key}.{name}") for name, inner in value.items()}
        if isinstance(value, list):
            return [self._portable(item, key) for item in value]
        if not isinstance(value, str):
            return value
        if SHELL_KEYS.fullmatch(key):
            text = self._with_variables(value, "${%s}")
        else:
            text = self._with_variables(without_interpolation(value), "${oc.env:%s}")
        if not self._is_from_published_system(key, value):
            self.outside_paths.update(ABSOLUTE_PATH.findall(text))
        return text

    def _is_from_published_system(self, key: str, value: str) -> bool:
        """Whether a value came with a reproduced result, and so names no path of this site."""
        benchmark = self._config.benchmark
        if not (isinstance(benchmark, Wrapped) and benchmark.published):
            return False
        stated = benchmark.published.env.get(key.removeprefix("benchmark.command.env."))
        is_in_image = stated == value and not os.path.exists(value)  # noqa: PTH110
        return is_in_image or key.startswith("benchmark.published.")

    def _with_variables(self, text: str, template: str) -> str:
        places = {one: f"{template % OUTPUTS_VARIABLE}/{one.name}" for one in self.output_folders}
        places |= {root: f"{template % ROOT_VARIABLE}/{name}" for root, name in self._roots.items()}
        places.setdefault(Path.home(), template % "HOME")
        for folder, variable in places.items():
            if folder.name:  # a home may be the root folder
                text = re.sub(rf"(?<![\w./}}\0]){re.escape(str(folder))}(?![\w.-])", variable, text)
        return text

    def _overrides(self) -> list[str]:
        """The overrides that choose this config. Variables in them are MARKED."""
        config, benchmark = self._config, self._config.benchmark
        values = config.model_dump(include={"nodes", "procs_per_node", "device", "runs"})
        if isinstance(benchmark, Wrapped):
            if config.device == "cpu" and "CUDA_VISIBLE_DEVICES" not in benchmark.env:
                del values["device"]  # it was `auto`, and stating it would hide the nodes' GPUs
            # A config cannot expand variables in a command's words, so the script does that.
            words = [self._with_variables(word, MARKED) for word in benchmark.command.run]
            if words != benchmark.command.run:
                values["benchmark.command.run"] = f"[{','.join(map(quoted, words))}]"
        values = {"benchmark": self.config_name, "launcher": EXPORTED, **values}
        return [f"{key}={value}" for key, value in values.items() if value is not None]

    def arguments(self) -> list[str]:
        """The arguments that choose this config, as words for bash."""
        folder = f"--config-dir={MARKED % ROOT_VARIABLE}/{self.config_dir}"
        return [_for_bash(word) for word in (folder, *self._overrides())]

    def _check_identity(self) -> Iterator[str]:
        """Compose the exported config, and warn if it would measure something else."""
        os.environ[ROOT_VARIABLE] = str(self._folder)
        os.environ[OUTPUTS_VARIABLE] = str(self._folder / "out")
        try:
            words = [MARKS.sub(lambda m: os.getenv(m[1], ""), word) for word in self._overrides()]
            again = compose(words, [self._folder / self.config_dir])
        except BadInput as problem:
            yield f"run_and_time.sh cannot repeat the series yet: {problem}"
            return
        finally:
            del os.environ[ROOT_VARIABLE], os.environ[OUTPUTS_VARIABLE]
        again = again.replace(device=self._config.device)  # `auto` is settled only on the nodes
        changes = differences(self._identity(again), self._identity(self._config))
        # Release 0.2.0 pinned no files to compare with, and unused ones are left out on purpose.
        if self._series.plan.format == 1 or self._unused:
            changes = [one for one in changes if one.key not in ("benchmark.revision", "the files")]
        if changes:
            listed = ", ".join(change.key for change in changes[:MAX_LISTED])
            yield f"run_and_time.sh would not repeat the series exactly. These differ: {listed}."

    def _identity(self, config: Config) -> dict[str, str]:
        """A config's identity as text, with the user's folders where the package has them."""
        identity = identity_of(config)
        files = sorted((Path(name).name, found) for name, found in identity.files.items())
        facts = identity.task | identity.recipe | {"the files": files}
        texts = {key: json.dumps(value, ensure_ascii=False) for key, value in facts.items()}
        places = dict.fromkeys(self.output_folders, "out")
        places |= {self._folder / "out" / folder.name: "out" for folder in self.output_folders}
        places |= {self._folder / name: name for name in self._roots.values()} | self._roots
        for folder, name in places.items():
            texts = {key: text.replace(str(folder), name) for key, text in texts.items()}
        return texts


def _for_bash(word: str) -> str:
    """Quote a word so that bash expands only its MARKED variables."""
    if not MARKS.search(word):
        return shlex.quote(word)
    escaped = re.sub(r'[\\"$`]', r"\\\g<0>", word)
    return '"' + MARKS.sub(r"${\1}", escaped) + '"'


def _normal(path: Path) -> Path:
    return Path(os.path.normpath(path))
