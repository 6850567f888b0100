"""A suite: a series of each of several benchmarks, run one after another."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trainbench.config.schema import Config
from trainbench.core.command_line import given, without
from trainbench.core.errors import BadInput
from trainbench.core.files import out_folder
from trainbench.core.importing import extra_of, install_command, is_installed
from trainbench.jobs.group import Group
from trainbench.jobs.plan import Request
from trainbench.report.document import Document
from trainbench.series.adapter import adapter_of
from trainbench.series.document import suite_document
from trainbench.series.job import Series
from trainbench.series.plan import Plan
from trainbench.series.suite_summary import SUMMARY, Entry, Summary

BENCHMARK, SAVE = "benchmark", "benchmark.save"


def benchmarks_in(overrides: Sequence[str]) -> list[str] | None:
    """The names of the benchmarks, if the overrides give a list of them."""
    if "," not in (listed := given(overrides, BENCHMARK) or ""):
        return None
    names = [name.strip() for name in listed.strip("[]").split(",")]
    if not all(names) or len(set(names)) < len(names):
        raise BadInput(
            f"In benchmark={listed}, each benchmark must be named once, as in benchmark=a,b,c."
        )
    return names


class Suite(Group[Summary, Series]):
    """`suite.json` is both its plan and its result: it lists the series and how each ended."""

    kind, unit, command = "suite", "benchmark", "run"
    plan_name, plan_type, member_type = SUMMARY, Summary, Series
    own_files = ()

    @classmethod
    def draft(cls, request: Request) -> "Suite":
        names, members, out = benchmarks_in(request.overrides) or [], [], None
        for name in names:
            try:
                member_request, config = _series_request(name, request)
                out = out or out_folder(config.out, "suite")
                members.append(_member(out / name, member_request, config))
            except BadInput as error:
                raise BadInput(f"{name}: {error}") from error
        assert out
        return cls(out, Summary(series=[Entry(folder=name) for name in names]), members)

    def prepare(self) -> None:
        """Check what can be checked now, so that the last series does not fail after days."""
        for series in self.members:
            workload = series.config.benchmark.workload_class
            extra = extra_of(workload) if workload else None
            if extra and series.draft_plan and series.launcher.is_local and not is_installed(extra):
                command = install_command(extra)
                raise BadInput(f"For {series.path.name}, run this in the checkout: {command}")
        super().prepare()

    def warnings(self) -> list[str]:
        kept = [
            f"{series.path.name}: {series.progress()} are kept from "
            f"{series.plan.created.astimezone():%Y-%m-%d %H:%M}, and are not run again. To measure "
            "anew, choose another out=."
            for series in self.members
            if not series.draft_plan and series.done
        ]
        return [*kept, *super().warnings()]

    def member_names(self) -> list[str]:
        return [entry.folder for entry in self.plan.series]

    def result(self) -> Summary:
        return Summary(series=list(map(_entry, self.members, self.plan.series)))

    def save_result(self) -> Summary:
        (summary := self.result()).save(self.plan_file)
        return summary

    def finish(self) -> None:
        self.save_result()

    def document(self) -> Document:
        return suite_document(self.result())


def _series_request(name: str, suite: Request) -> tuple[Request, Config]:
    """Build one series' request and config, with its own subfolder of benchmark.save."""
    from trainbench.config.compose import compose
    from trainbench.series.planning import checked_config

    words = [f"{BENCHMARK}={name}", *without(suite.overrides, BENCHMARK)]
    request = replace(suite, overrides=without(words, SAVE))
    config = checked_config(request)
    if request.overrides == words:
        return request, config
    save = compose(words, request.config_dirs).built_in.save
    benchmark = config.built_in.replace(save=save / name if save else None)
    word = f'{SAVE}="{benchmark.save}"' if save else f"{SAVE}=null"
    request = replace(request, overrides=[*request.overrides, word])
    return request, config.replace(benchmark=benchmark)


def _member(path: Path, request: Request, config: Config) -> Series:
    """The series that an earlier call left in the folder, or else the draft of a new one."""
    from trainbench.series.planning import draft_plan

    if (earlier := Series(path)).plan_file.exists():
        if _is_plan_of(earlier.plan, config):
            return earlier
        if earlier.is_begun() or earlier.submission_file.exists():
            raise BadInput(f"{path} holds other runs. Choose another out=.")
    if config.benchmark.save:
        if config.benchmark.save == path:
            raise BadInput("benchmark.save and out= name the same folder. Choose two.")
        adapter_of(config).check_config()
    return Series(path, draft_plan(request, config))


def _is_plan_of(plan: Plan, asked: Config) -> bool:
    """Whether the plan matches the config. Of the launcher, only kind and env must match."""
    planned = plan.config
    if (asked.launcher.kind, asked.launcher.env) != (planned.launcher.kind, planned.launcher.env):
        return False
    ignored = {"out": planned.out, "launcher": planned.launcher, "benchmark": planned.benchmark}
    asked = asked.replace(origins=planned.origins)
    return plan.is_of(asked.benchmark) and asked.replace(**ignored) == planned


def _entry(series: Series, stored: Entry) -> Entry:
    name = series.path.name
    if not series.plan_file.exists():
        if stored.result:
            return Entry(
                folder=name, exit_code=BadInput.exit_code, problem="Its folder is missing."
            )
        return stored
    if not series.remaining():
        result = series.result()
        return Entry(folder=name, exit_code=int(result.verdict == "invalid"), result=result)
    if (stop := series.last_stop()) and not series.cancel_file.exists():
        return Entry(folder=name, exit_code=stop.exit_code, problem=stop.message)
    return Entry(folder=name)
