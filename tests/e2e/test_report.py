"""Every kind of report, in a real browser."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from support import SCRIPTED, require
from support.submissions import published

from trainbench.audit.overview import write_report_of
from trainbench.series.suite_summary import Entry, Summary
from trainbench.tracking.store import open_store

STORED = Path(__file__).parents[1] / "stored"
HOSTILE = "<img src=http://localhost:9/x onerror=console.error(1)>$x$"
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


def report(*arguments, **options):
    return write_report_of(*arguments, **options)[0]


@pytest.fixture(scope="module")
def browser():
    require(shutil.which("chromium"), "needs chromium")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


def looked_at(browser, path):
    """The page's text, once it is found to be whole, alone and no wider than a phone."""
    page, trouble = browser.new_page(viewport={"width": 375, "height": 700}), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or trouble.append(r.url))
    page.goto(path.as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    page.set_viewport_size({"width": 1200, "height": 700})  # on a phone, CSS writes the headings
    text, images = page.inner_text("body"), page.evaluate("document.images.length")
    page.close()
    assert not trouble
    return text, images


@pytest.mark.parametrize(
    ("sample", "images", "phrases"),
    [
        (
            "format_1/series",
            3,
            ["dropped: fastest", "pass (mean", "trainbench run", "Evaluation"],
        ),
        ("study_1/net", 2, ["n3 is slow", "all_reduce", "trainbench net launcher=slurm"]),
        ("study_1/scale", 4, ["efficiency on", "PREDICTED", "Stragglers", "trainbench scale"]),
        ("inference_1", 1, ["valid with warnings", "Tests", "trainbench infer"]),
    ],
)
def test_each_stored_kind_has_a_report(browser, tmp_path, monkeypatch, sample, images, phrases):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/none.db")
    text, shown = looked_at(browser, report(shutil.copytree(STORED / sample, tmp_path / "it")))
    assert shown == images and [phrase for phrase in phrases if phrase not in text] == []


def test_audited_logs_have_reports(browser, tmp_path, tmp_path_factory):
    submitter = published(tmp_path_factory)[0] / "NVIDIA"
    one = submitter / "results/theia_ngpu8_ngc25.09_nemo/llama31_8b"
    text, images = looked_at(browser, report(one, tmp_path, "5.1"))
    assert "67.37 min valid" in text and "quality <= 3.3" in text and images == 3
    assert "results valid" in looked_at(browser, report(submitter, tmp_path, "5.1"))[0]


def test_text_stays_text_and_the_report_is_attached_in_mlflow(browser, cli):
    words = "tracking=on", f"launcher.env.X={HOSTILE}", "launcher.env.PLAY=ok,abort,abort"
    run_id = cli("run", *SCRIPTED, *words, code=1).stderr.partition("as run ")[2][:32]
    text, _ = looked_at(browser, cli.cwd / cli("report", "out").stdout.strip())
    assert HOSTILE in text and "No score invalid" in text and "did not converge" in text
    with open_store(f"sqlite:///{cli.cwd}/results/mlflow.db") as client:
        assert "report.html" in {file.path for file in client.list_artifacts(run_id)}
    assert "would be overwritten" in cli("report", "out", "--to=out/plan.json", code=2).stderr


def test_a_suite_with_a_failed_series_is_not_called_valid(browser, tmp_path):
    shutil.copytree(STORED / "format_1/series", tmp_path / "first")
    entries = [Entry(folder="first"), Entry(folder="second", exit_code=3, problem="No nodes.")]
    Summary(series=entries).save(tmp_path / "suite.json")
    text, _ = looked_at(browser, report(tmp_path))
    assert "0 of 2 results valid 1 invalid" in text and "No nodes." in text


@pytest.mark.parametrize(
    ("command", "sample"),
    [("status", "wrapped_1/series"), ("status", "study_1/net"), ("audit", "wrapped_1")],
)
def test_the_terminal_loads_no_library_for_plots_or_pages(command, sample):
    words = [sys.executable, "-X", "importtime", "-m", "trainbench", command, STORED / sample]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "Result " in done.stdout and "rich" in imported
    assert not imported & {"matplotlib", "jinja2", "scipy"}
