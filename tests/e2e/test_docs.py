"""The manual's commands, and its links."""

import re
import shlex
import subprocess
import sys

import pytest
import typer.main
from support import ROOT
from support.cluster import cluster_of
from typer.testing import CliRunner

from trainbench.cli import app
from trainbench.inference.job import InferenceJob
from trainbench.jobs.plan import Request

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PLANNED = ("run", "net", "scale")  # these can be run as far as their plan without a cluster


def scripts_in(page, language="sh"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands_in(page):
    lines = "".join(scripts_in(page)).replace("\\\n", "").splitlines()
    return [line for line in lines if line.startswith("trainbench ")]


def every_command(command, words=()):
    yield words, command
    for name, inner in getattr(command, "commands", {}).items():
        if not inner.hidden:
            yield from every_command(inner, (*words, name))


def examples():
    for words, command in every_command(typer.main.get_command(app)):
        if not hasattr(command, "commands") or words == ("infer",):
            yield words, re.findall(r"Example: (trainbench .*)", command.help)


def tried(line):
    words = shlex.split(line, comments=True)[1:]
    words = words[: words.index(">")] if ">" in words else words
    if words[0] == "infer" and all("=" in word for word in words[1:]):
        assert InferenceJob.draft(Request.of("infer", words[1:]))
        return
    is_planned = words[0] in PLANNED and "--from" not in words
    # Before --help is heeded, every command and option must have been found.
    done = CliRunner().invoke(app, [*words, "--dry-run" if is_planned else "--help"])
    assert done.exit_code == 0, f"{line}\n{done.output}\n{done.exception}"


@pytest.mark.parametrize("page", [p for p in PAGES if p.stem != "tour"], ids=lambda page: page.stem)
def test_a_pages_commands_are_accepted_and_its_links_lead_somewhere(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for line in commands_in(page):
        tried(line)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings
        ]


def test_every_commands_help_has_an_example_that_is_accepted():
    assert [words for words, lines in examples() if not lines] == []
    for _, lines in examples():
        tried(lines[0])


def test_the_shell_completes_commands(cli):
    asked = {
        "_TRAINBENCH_COMPLETE": "complete_bash",
        "COMP_WORDS": "trainbench re",
        "COMP_CWORD": 1,
    }
    assert cli(**asked).stdout.split() == ["resume", "report"]


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_the_tour_and_the_python_example_work_from_a_wheel(test_hosts, tmp_path, data_cache):
    site, folder = tmp_path / "site", tmp_path / "tour"
    subprocess.run([sys.executable, "-m", "build", "-w", "-o", tmp_path, ROOT], check=True)
    install = "-m", "pip", "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl")
    subprocess.run([sys.executable, *install], check=True)
    folder.mkdir()
    (folder / "example.py").write_text(*scripts_in(ROOT / "docs/results.md", "python"))
    script = "".join(scripts_in(ROOT / "docs/tour.md")) + "python example.py\n"
    env = f"PYTHONPATH={site}", f"TRAINBENCH_DATA={data_cache}"
    with cluster_of(2, "slurm") as cluster:
        command = [*cluster.prefix("ctl"), "env", *env, "bash", "-ec", script]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Result mine: valid" in done.stdout and "system speed" in done.stdout
    assert len(list(folder.glob("results/*/report.html"))) == 2
