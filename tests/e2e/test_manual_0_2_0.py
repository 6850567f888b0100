"""Every command, option, key and import path in the manual of release 0.2.0 still works."""

import pkgutil
import shlex
import shutil

import pytest
import typer.main
import yaml
from support import ROOT

from trainbench.cli import app
from trainbench.config.folders import config_files

SHOWN = yaml.safe_load((ROOT / "tests/stored/manual_0.2.0.yaml").read_text())


def without_actions(command, called):
    if hasattr(command, "commands"):
        for inner in command.commands.values():
            without_actions(inner, called)
    else:
        command.callback = lambda **_: called.append(command.name)
    return command


def test_every_command_line_parses():
    called = []
    command = without_actions(typer.main.get_command(app), called)
    for line in SHOWN["commands"]:
        command.main(shlex.split(line)[1:], standalone_mode=False)
    assert len(called) == len(SHOWN["commands"])
    assert ["--install-completion"] in [option.opts for option in command.params]


@pytest.mark.parametrize("line", SHOWN["keys"], ids=lambda line: " ".join(line.split()[:3]))
def test_every_key_is_accepted(line, cli):
    for name, text in SHOWN["inputs"].items():
        (cli.cwd / name).parent.mkdir(parents=True, exist_ok=True)
        (cli.cwd / name).write_text(text)
    shutil.copy(ROOT / "rcp/llama_tiny.json", cli.cwd / "rcp.json")
    shutil.copytree(ROOT / "tests/stored/inference_1", cli.cwd / "served")
    assert cli(*shlex.split(line), "--dry-run").returncode == 0


def test_the_options_of_workloads_and_systems_still_exist():
    """A dry run does not load these classes, so it accepts any option of theirs."""
    keys = {word.partition("=")[0] for line in SHOWN["keys"] for word in shlex.split(line)}
    options = {".".join(key.split(".")[:2]) for key in keys if key.startswith("system.")}
    options |= {key for key in keys if key.startswith("benchmark.workload.")}
    page = (ROOT / "docs/reference/keys.md").read_text()
    assert {key for key in options if f"| `{key}` |" not in page} == {"benchmark.workload._target_"}


def test_every_config_file_is_bundled():
    shown = {f"{group}/{name}" for group, names in SHOWN["files"].items() for name in names}
    assert shown - config_files([]).keys() == set()


@pytest.mark.parametrize("path", SHOWN["imports"])
def test_every_import_path_resolves(path):
    found = pkgutil.resolve_name(path)
    assert [name for name in SHOWN["imports"][path] if not hasattr(found, name)] == []
