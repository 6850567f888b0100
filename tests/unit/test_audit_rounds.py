"""The rules that belong to one round or one benchmark, and logs of other rounds."""

import re

import pytest
from support.submissions import (
    codes,
    events_of,
    official_complies,
    only,
    text_of,
    write_set,
    write_submission,
)

from trainbench.audit import audit
from trainbench.core.errors import BadInput
from trainbench.rules import official
from trainbench.rules.compliance import not_in_ruleset
from trainbench.rules.mllog import read_log
from trainbench.rules.run import evaluation_seconds

QWEN = "qwen35_397b_grpo"


def write_qwen(folder, stop_early_ms=0):
    """Training ends after 100 s, and its checkpoints are evaluated an hour later."""
    for index in range(3):
        *events, stop = events_of(index, "6.1.0", QWEN)
        late, samples = stop[3] + 3_600_000, events[-1][2]["samples_count"]
        training = [event for event in events if event[0] != "eval_accuracy"]
        training.append(["block_start", None, {"samples_count": samples - 1}, stop[3] - 5000])
        evaluations = [
            [key, value if key == "eval_accuracy" else None, at, late + offset]
            for name, value, at, _ in events
            if name == "eval_accuracy"
            for offset, key in enumerate(("eval_start", "eval_accuracy", "eval_stop"))
        ]
        stop[3] -= stop_early_ms
        (folder / f"result_{index}.txt").write_text(text_of([*training, *evaluations, stop]))
    return audit(folder)[0]


def test_qwens_run_stop_is_backdated_by_rule(tmp_path):
    result = write_qwen(tmp_path)
    assert official_complies(tmp_path / "result_0.txt", "6.1.0")
    assert (result.verdict, result.raw_score_seconds, codes(result)) == ("valid", 101, set())
    assert evaluation_seconds(read_log(tmp_path / "result_0.txt")) == 0


def test_qwens_run_stop_cannot_precede_the_training_of_its_checkpoint(tmp_path):
    assert codes(write_qwen(tmp_path, stop_early_ms=50_000)) == {"time_backwards"}


def test_every_benchmark_of_6_1_has_its_target():
    names = [name for ruleset, name in official.table_files() if ruleset == "6.1.0"]
    targets = {name: official.target_of(name, "6.1.0") for name in names}
    assert all(targets.values())
    assert (targets["dlrmv4"], targets[QWEN]) == ((">", 0.75), (">", 0.69))


def test_a_broken_rule_of_dlrmv4_is_given_in_numbers(tmp_path):
    (result,) = audit(write_set(tmp_path, "6.1.0", "dlrmv4", runs=1, quality=0.7))
    assert "eval_accuracy >= 0.75" in only(result, "target_missed").message


def test_a_misspelt_official_name_gets_a_suggestion(tmp_path):
    (result,) = audit(write_set(tmp_path, runs=1, submission_benchmark="gpt-oss-20b"))
    assert only(result, "unknown_benchmark").message.endswith("Did you mean gpt_oss_20b?")
    assert not_in_ruleset("Llama3.1-8B", "6.0.0").endswith("Did you mean llama31_8b?")
    assert "Did you mean" not in not_in_ruleset("llama_tiny", "6.0.0")


@pytest.mark.parametrize("name", ["result_0.txt", "run.log"])
def test_logs_without_times_are_not_called_garbled(tmp_path, name):
    (tmp_path / name).write_text(re.sub(r'"time_ms": \d+, ', "", text_of(events_of())))
    messages = " ".join(finding.message for finding in audit(tmp_path)[0].findings)
    assert "has no time_ms" in messages and "garbled" not in messages
    with pytest.raises(BadInput, match="have no time_ms"):
        audit(tmp_path / name)


def test_logs_that_predate_mllog_are_named_as_such(tmp_path):
    (log := tmp_path / "result_0.txt").write_text(':::MLL 1558.1 run_start: {"value": null}\n')
    with pytest.raises(BadInput, match="predates MLLOG"):
        audit(log)


def test_logs_of_another_round_are_told_their_ruleset(tmp_path):
    (result,) = audit(write_set(tmp_path, "5.1.0", runs=3), "6.1")
    assert result.verdict == "invalid"
    assert "comply with 5.1.0" in only(result, "other_round").message


@pytest.mark.parametrize(
    ("ruleset", "reasons"),
    [("4.0.0", ["by their minimum", "--rcp-bypass"]), ("5.1.0", ["--rcp-bypass"])],
)
def test_a_failed_rcp_of_an_older_submission_is_explained(tmp_path, ruleset, reasons):
    write_submission(tmp_path, ruleset, "llama2_70b_lora", share=0.5)
    notes = [f for f in audit(tmp_path, ruleset)[0].findings if f.code == "other_round"]
    assert all(reason in note.message for reason, note in zip(reasons, notes, strict=True))
