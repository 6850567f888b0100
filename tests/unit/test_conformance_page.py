"""The manual's page on the closed division says no more than the tests and the code do."""

import re

from support import ROOT

from trainbench.config.closed_division import TUNABLE

PAGE = (ROOT / "docs/reference/conformance.md").read_text()
TEST_NAME = r"`(test_\w+)`"


def rows_of(text):
    """The cells of each row of the tables of requirements."""
    tables = re.findall(r"(?m)^\| Requirement .*\n.*\n((?:\|.*\n)+)", text)
    rows = (row for table in tables for row in table.splitlines())
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows]


def test_each_test_that_the_page_names_exists():
    sources = "\n".join(path.read_text() for path in ROOT.glob("tests/*/test_*.py"))
    named = set(re.findall(TEST_NAME, PAGE))
    assert named and not named - set(re.findall(r"(?m)^def (test_\w+)", sources))


def test_each_requirement_has_a_status_and_each_that_is_met_has_a_test():
    assert rows_of(PAGE)
    for requirement, status, _, tests in rows_of(PAGE):
        assert status in ("Met", "Allowed", "Departure", "Unchecked"), requirement
        assert status != "Met" or re.search(TEST_NAME, tests), requirement


def test_each_official_benchmark_has_a_table():
    sections = dict(re.findall(r"(?ms)^## `(\w+)`\n(.*?)(?=^## |\Z)", PAGE))
    assert sections.keys() == TUNABLE.keys()
    assert all(map(rows_of, sections.values()))
