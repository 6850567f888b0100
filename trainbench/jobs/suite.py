"""Several benchmarks, one series after another, each in a folder of its own."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from trainbench.config.benchmark import BuiltIn
from trainbench.config.built_in import check_built_in
from trainbench.config.compose import compose
from trainbench.core.command_line import given, without
from trainbench.core.errors import BadInput, InfrastructureError
from trainbench.core.extras import extra_of, install_command, is_installed
from trainbench.core.files import out_folder
from trainbench.core.importing import TARGET
from trainbench.core.locks import owning
from trainbench.data.cache import fetch
from trainbench.jobs.carry_on import carry_on, conclude
from trainbench.jobs.dry_run import describe, dry_run
from trainbench.jobs.request import Request, request_from
from trainbench.jobs.start import start
from trainbench.report.terminal import console, show
from trainbench.series.document import suite_document
from trainbench.series.handover import needs_sbatch
from trainbench.series.job import Series
from trainbench.series.suite_summary import SUMMARY, Entry, Summary

KEY, SAVE = "benchmark", "benchmark.save"


def names_in(overrides: Sequence[str]) -> list[str] | None:
    """The benchmarks, if the overrides give a list of them."""
    if "," not in (listed := given(overrides, KEY) or ""):
        return None
    names = [name.strip() for name in listed.strip("[]").split(",")]
    if not all(names) or len(set(names)) < len(names):
        raise BadInput(f"In {KEY}={listed}, each benchmark must be named once, as in {KEY}=a,b,c.")
    return names


@dataclass(frozen=True)
class Suite:
    out: Path
    requests: dict[str, Request]

    @classmethod
    def of(
        cls, names: list[str], overrides: Sequence[str], config_dirs: Sequence[Path], *, dry: bool
    ) -> Self:
        others = without(overrides, KEY)
        requests = {}
        for name in names:
            try:
                requests[name] = _request(name, others, config_dirs, dry)
            except BadInput as error:
                raise BadInput(f"{name}: {error}") from error
        out = out_folder(requests[names[0]].config.out, "suite")
        requests = {name: replace(one, out=out / name) for name, one in requests.items()}
        for name, request in requests.items():
            _check_save(name, request)
        return cls(out, requests)

    def preview(self) -> int:
        for request in self.requests.values():
            if needs_sbatch(request.config):  # sbatch would take several scripts for one
                describe(request)
            else:
                print("---")
                dry_run(request)
        return 0

    def run(self, *, detach: bool) -> int:
        """The worst exit code of its series. One that fails does not stop the others."""
        self._check(detach)
        try:
            self.out.mkdir(parents=True, exist_ok=True)
        except PermissionError as error:
            raise BadInput(f"You cannot write to {self.out}. Choose another out=.") from error
        with owning(self.out / ".lock", f"Another process is running the suite in {self.out}."):
            return self._run_each(detach)

    def _run_each(self, detach: bool) -> int:
        entries = {name: Entry(folder=name) for name in self.requests}
        try:
            for name, request in self.requests.items():
                entries[name] = _entry(request, detach)
                Summary(series=list(entries.values())).save(self.out / SUMMARY)
        finally:
            show(suite_document(Summary(series=list(entries.values()))))
            if any(entry.result is None for entry in entries.values()):
                again = shlex.quote(f"out={self.out}")
                console(stderr=True).print(f"The same command with {again} carries on.")
        return max(entry.exit_code for entry in entries.values())

    def _check(self, detach: bool) -> None:
        """Whatever can be known now, so that the last series does not fail after days."""
        if detach and not all(needs_sbatch(one.config) for one in self.requests.values()):
            raise BadInput(
                "Detached, the series of a suite would run at once and slow each other. Only "
                "Slurm keeps them apart. Leave --detach out, and use nohup or tmux."
            )
        Series(self.out).check_unused()
        for name, request in self.requests.items():
            folder, benchmark = Series(request.out), request.config.benchmark
            if folder.plan_file.exists():
                if not _is_plan_of(folder, request):
                    raise BadInput(f"{folder.path} holds other runs. Choose another out=.")
                continue
            folder.check_unused()
            extra = isinstance(benchmark, BuiltIn) and extra_of(benchmark.workload[TARGET])
            if extra and request.config.launcher.kind == "local" and not is_installed(extra):
                raise BadInput(f"For {name}, run this in the checkout: {install_command(extra)}")
            if benchmark.data:
                fetch(benchmark.data, request.sources)


def _request(name: str, others: list[str], config_dirs: Sequence[Path], dry: bool) -> Request:
    """Each series saves its model in a folder of its own, within the one that was named."""
    words = [f"{KEY}={name}", *others]
    unsaved = without(words, SAVE)
    request = request_from(unsaved, config_dirs, dry=dry)
    if unsaved == words:
        return request
    save = compose(words, request.config_dirs).built_in.save
    benchmark = request.config.built_in.replace(save=save and save / name)
    word = f"{SAVE}=" + (f'"{benchmark.save}"' if save else "null")
    config = request.config.replace(benchmark=benchmark)
    return replace(request, config=config, overrides=[*unsaved, word])


def _check_save(name: str, request: Request) -> None:
    """A series that has begun may have saved its model already."""
    benchmark = request.config.benchmark
    if isinstance(benchmark, BuiltIn) and not Series(request.out).plan_file.exists():
        if benchmark.save == request.out:
            raise BadInput("benchmark.save and out= name the same folder. Choose two.")
        try:
            check_built_in(request.config)
        except BadInput as error:
            raise BadInput(f"{name}: {error}") from error


def _is_plan_of(folder: Series, request: Request) -> bool:
    """The launcher's settings may differ: the series keeps its own, which `resume` can change."""
    planned = folder.plan.config
    asked = request.config
    is_alike = folder.plan.is_of(asked.benchmark) and asked.launcher.kind == planned.launcher.kind
    same = {"out": planned.out, "launcher": planned.launcher, "benchmark": planned.benchmark}
    is_alike &= asked.launcher.env == planned.launcher.env  # these may change the work
    return is_alike and asked.replace(**same) == planned


def _entry(request: Request, detach: bool) -> Entry:
    folder = Series(request.out)
    try:
        if folder.plan_file.exists():
            carry_on(folder, detach=detach)
        else:
            start(request, detach=detach)
    except (BadInput, InfrastructureError) as error:
        console(stderr=True).print(f"error: {error}")
        return Entry(folder=folder.path.name, exit_code=error.exit_code, problem=str(error))
    result = None if folder.remaining() else folder.result()
    return Entry(folder=folder.path.name, exit_code=conclude(folder), result=result)
