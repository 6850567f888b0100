"""A document renders in every format, and users' text stays text in each of them."""

import csv
import io
import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree as ET

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from support import stored_result

from trainbench.audit import audit
from trainbench.audit.document import audit_document, overview_document, set_document
from trainbench.compare.comparison import compare
from trainbench.compare.document import comparison_document
from trainbench.core.errors import BadInput
from trainbench.core.findings import error, warning
from trainbench.inference import questions
from trainbench.inference.document import inference_document, ranking_document
from trainbench.inference.job import Plan
from trainbench.inference.result import load_result
from trainbench.report import terminal
from trainbench.report.document import (
    Command,
    Document,
    Facts,
    Plots,
    Table,
    Text,
    cell,
    summary_of,
)
from trainbench.report.formats import FORMATS, to_csv, to_html, to_junit, to_markdown
from trainbench.report.text import printable
from trainbench.scaling.document import study_document
from trainbench.series.document import series_document, suite_document
from trainbench.series.job import Series
from trainbench.series.rcp_document import rcp_list_document, rcp_table_document
from trainbench.series.suite_summary import Summary

STORED = Path(__file__).parents[1] / "stored"
SERIES, INFERENCE = STORED / "format_1/series", STORED / "inference_1"
HOSTILE = [
    "<script>alert(1)</script>\"'&amp; ]]>",
    "a|b \\| `c` ``` **d** _e_ ~~f~~ [g](h) ![i](j) $k$ #",
    "=1+1",
    " @SUM(A1)",
    "- item",
    "1. item",
    "---",
    "> quote",
    "\x1b[2J[/bold]:smile:\x00\x07\r\n# \ufffe\udc80\u202e",
]


def filled_with(text):
    """A document that has `text` in every place that takes text."""
    blocks = [Text(text), Text(text, is_heading=True), Table([{"Name": text}]), Command(text)]
    return Document(
        text,
        text,
        score=text,
        summary=text,
        key_figures={"Figure": text},
        findings=[error("code", "").model_copy(update={"message": text, "file": text})],
        sections={text: [*blocks, Facts({"Fact": text})]},
        parts=[Document(text, "failed", summary=text)],
    )


class Page(HTMLParser):
    """The tags of an HTML page, with their attributes' names, and its pieces of text."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, [name for name, _ in attrs if name != "style"]))

    def handle_data(self, data):
        self.texts.append(data.strip())


def markdown_page(document):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    return Page(parser.render(to_markdown(document)))


def csv_rows(document):
    return list(csv.DictReader(io.StringIO(to_csv(document))))


def outcomes(document):
    """Each JUnit test case's name and outcome, once the suite's counts are found to agree."""
    (suite,) = ET.fromstring(to_junit(document).encode())
    found = {case.get("name"): case[0].tag.replace("system-out", "passed") for case in suite}
    tags = list(found.values())
    counts = [int(suite.get(name)) for name in ("tests", "failures", "skipped")]
    assert counts == [len(tags), tags.count("failure"), tags.count("skipped")]
    return found


@pytest.mark.parametrize("text", HOSTILE, ids=ascii)
def test_hostile_text_stays_text_in_every_format(text, capsys):
    document, plain, shown = filled_with(text), filled_with("plain"), printable(text)
    for page_of in (lambda it: Page(to_html(it)), markdown_page):
        page, expected = page_of(document), page_of(plain)
        assert page.tags == expected.tags
        assert page.texts.count(shown.strip()) == expected.texts.count("plain") > 5

    is_formula = text.lstrip()[0] in "=+-@"
    assert csv_rows(document) == [{"Name": f"'{shown}" if is_formula else shown}]

    failures = ET.fromstring(to_junit(document).encode()).iter("failure")
    assert [failure.get("message") for failure in failures] == [shown, "failed", shown]

    terminal.show(document)
    printed = capsys.readouterr().out
    assert printed.count(shown) == 10 and printed.replace("\n", "").isprintable()


@settings(deadline=None)
@example("a\\")
@given(st.text("a1 _*`|\\<>&[]()!#-+=.~:;", min_size=1).filter(str.strip))
def test_markdown_keeps_any_punctuation(text):
    page = markdown_page(Document("T", sections={"S": [Text(text), Table([{"Name": text}])]}))
    assert [piece for piece in page.texts if piece][2:5] == [text.strip(), "Name", text.strip()]


def test_a_title_a_verdict_and_a_table_make_a_document(capsys):
    rows = [{"Host": "n1", "GB/s": 23.456789, "Unused": None}, {"Host": "n22", "GB/s": -1}]
    document = Document("Disk speed", "pass", score="23 GB/s", sections={"Hosts": [Table(rows)]})
    terminal.show(document)
    assert capsys.readouterr().out.splitlines()[1:] == [
        "Host   GB/s",
        "n1    23.46",
        "n22      -1",
        "",
        "Result Disk speed: pass, 23 GB/s",
    ]
    assert "| Host | GB/s |\n| --- | ---: |\n| n1 | 23.46 |" in to_markdown(document)
    assert to_csv(document) == "Host,GB/s,Unused\nn1,23.456789,\nn22,-1,\n"
    assert outcomes(document) == {"verdict": "passed"}


def test_csv_has_every_table_at_full_precision_or_else_the_headline():
    first, second = Table([{"Time": cell(1 / 3, "{:.1f} s".format)}]), Table([{"Count": 7}])
    document = Document("It", "pass", sections={"A": [first]}, details=lambda: {"B": [second]})
    assert to_csv(document) == f"section,Time,Count\nA,{1 / 3},\nB,,7\n"
    assert to_csv(Document("It", "fail", score="3 s")) == "title,verdict,score\nIt,fail,3 s\n"


@pytest.mark.parametrize(
    ("verdict", "findings", "expected"),
    [
        ("valid", [warning("after_run", "Harmless.")], ["passed"]),
        ("valid", [warning("throttled", "It ran hot.")], ["skipped"]),
        ("valid", [error("same", "One."), error("same", "Two.")], ["failure"] * 3),
        ("provisional", [], ["failure"]),
        ("invalid", [], ["failure"]),
        ("inconclusive", [], ["failure"]),
        ("any new verdict", [], ["failure"]),
        ("", [], ["skipped"]),
    ],
)
def test_junit_passes_only_a_green_headline(verdict, findings, expected):
    assert list(outcomes(Document("It", verdict, findings=findings)).values()) == expected


@pytest.mark.parametrize(
    ("verdict", "findings", "expected"),
    [
        ("valid", [], "32mvalid"),
        ("valid", [warning("throttled", "It ran hot.")], "33mvalid with warnings"),
        ("provisional", [], "33mprovisional"),
        ("invalid", [], "31minvalid"),
    ],
)
def test_the_terminal_colours_the_verdict(verdict, findings, expected, capsys, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    terminal.show(Document("It", verdict, findings=findings))
    assert f"Result It: \x1b[1;{expected}\x1b[0m" in capsys.readouterr().out


def test_a_summary_is_as_bad_as_its_worst_part():
    good, hot = Document("good", "valid"), Document("hot", "valid", findings=[warning("hot", "!")])
    assert outcomes(summary_of("All", [good])) == {"verdict": "passed", "good": "passed"}
    assert summary_of("All", [good, hot]).headline == ("valid with warnings", "warning")
    assert outcomes(summary_of("All", [])) == {"verdict": "failure"}
    assert outcomes(summary_of("All", [good, hot, Document("bad", "failed")])) == {
        "verdict": "failure",
        "good": "passed",
        "hot": "skipped",
        "bad": "failure",
    }


def test_only_html_draws_plots_and_only_files_compute_details():
    drawn, computed = [], []

    def draw(path):
        drawn.append(path.write_text("<svg/>"))

    def details():
        computed.append(True)
        return {}

    document = Document("It", sections={"Plots": [Plots([("a", draw)])]}, details=details)
    terminal.show(document)
    assert not computed
    for render in (to_markdown, to_csv, to_junit):
        render(document)
    assert computed and not drawn
    assert "data:image/svg+xml" in to_html(document) and len(drawn) == 1


def stored_study(name):
    return study_document(stored_result(STORED / "study_1" / name))


def stored_inference():
    return inference_document(load_result(INFERENCE), Plan.load(INFERENCE / "inference.json"))


# For each kind: its document, a text that people see, a CSV column, and its JUnit outcome.
KINDS = {
    "series": (lambda: series_document(Series(SERIES)), "dropped: fastest", "Seconds", "failure"),
    "suite": (
        lambda: suite_document(Summary.load(STORED / "format_1/suite.json")),
        "2 of 3 results valid",
        "Score (s)",
        "failure",
    ),
    "net": (lambda: stored_study("net"), "algbw", "busbw_bytes_per_s", "failure"),
    "scale": (lambda: stored_study("scale"), "not time to train", "efficiency", "skipped"),
    "inference": (stored_inference, "maximum QPS under the SLO", "QPS", "skipped"),
    "ranking": (
        lambda: ranking_document([load_result(INFERENCE)]),
        "valid, shortened",
        "per_1000_requests",
        "skipped",
    ),
    "result set": (lambda: set_document(SERIES, *audit(SERIES)), "3.217 s", "Seed", "failure"),
    "audit": (lambda: audit_document(SERIES, audit(SERIES)), "1.0051", "rcp_factor", "failure"),
    "overview": (
        lambda: overview_document(STORED, audit(SERIES), {"sweep": stored_study("net")}),
        "n3 is slow",
        "verdict",
        "failure",
    ),
    "comparison": (
        lambda: comparison_document(compare(SERIES, SERIES)),
        "no clear difference",
        "ratio_high",
        "skipped",
    ),
    "rcp list": (lambda: rcp_list_document([Series(SERIES).plan.rcp]), "bundled", "For", "skipped"),
    "rcp show": (lambda: rcp_table_document(Series(SERIES).plan.rcp), "4,503", "Mean", "skipped"),
}


def without_plots(document):
    """Plots take seconds to draw, and the browser tests look at them."""

    def kept(sections):
        return {
            heading: [block for block in blocks if not isinstance(block, Plots)]
            for heading, blocks in sections.items()
        }

    details = kept(document.details())
    return replace(document, sections=kept(document.sections), details=lambda: details)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_result_renders_in_every_format(kind, capsys):
    make, phrase, column, outcome = KINDS[kind]
    document = without_plots(make())
    terminal.show(document)
    assert phrase in capsys.readouterr().out
    assert phrase in FORMATS[".html"](document) and phrase in FORMATS[".md"](document)
    assert next(csv.DictReader(io.StringIO(FORMATS[".csv"](document))))[column]
    assert FORMATS[".xml"] is to_junit and outcomes(document)["verdict"] == outcome


def test_a_given_rate_is_not_called_the_maximum():
    result = load_result(INFERENCE)
    fixed = result.replace(config=result.config.replace(qps=50.0))
    document = inference_document(fixed, Plan.load(INFERENCE / "inference.json"))
    assert "maximum" not in (document.summary + document.key_figures["Metric"]).lower()


def test_rank_and_published_print_their_csv_rows_as_json(tmp_path, capsys):
    questions.rank([INFERENCE], [], None, None, as_json=True)
    (row,) = json.loads(capsys.readouterr().out)
    assert row["requests_per_s"] == load_result(INFERENCE).qps
    with pytest.raises(BadInput, match="Choose one"):
        questions.rank([INFERENCE], [], None, None, as_csv=True, as_json=True)

    (tmp_path / "mlperf_log_summary.txt").write_text(
        "MLPerf Results Summary\nScenario : Offline\nMode : PerformanceOnly\n"
        "Samples per second: 12.5\nResult is : INVALID\nNo errors encountered during test.\n"
    )
    assert questions.published(tmp_path, [], as_json=True) == 1
    (row,) = json.loads(capsys.readouterr().out)
    assert (row["verdict"], row["value"]) == ("invalid", 12.5)
