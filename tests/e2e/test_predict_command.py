"""The `predict` command."""

import json

from support.step_times import CLUSTERS, simulated_rows, write_table


def test_a_table_gets_one_object_for_each_row_without_a_time(cli):
    rows = [row | {"comment": "x"} for row in simulated_rows(CLUSTERS[0], 12, sizes=(1, 2))]
    write_table(cli.cwd / "steps.csv", [*rows, *(row | {"step_s": ""} for row in rows[:2])])
    done = cli("predict", "--from", "steps.csv", "--json", "--to", "answers.csv")
    answers = json.loads(done.stdout)
    assert [one["row"] for one in answers] == ["steps.csv:14", "steps.csv:15"]
    for step in (one["step_seconds"] for one in answers):
        assert 0 < step["low"] < step["value"] < step["high"]
    assert "unused_columns" in done.stderr
    assert "step_seconds_high" in (cli.cwd / "answers.csv").read_text()
