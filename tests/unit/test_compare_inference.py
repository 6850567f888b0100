"""Gates and rankings do not let a worse or a changed inference system through."""

import json
import shutil
from pathlib import Path

import pytest
from support.inference import drafted

from trainbench import api
from trainbench.config.compose import compose_inference
from trainbench.config.inference import System
from trainbench.core.errors import BadInput
from trainbench.core.findings import warning
from trainbench.inference.analysis.cost import ranked
from trainbench.inference.document import ranking_document
from trainbench.inference.loadgen.accuracy import Answers
from trainbench.inference.loadgen.protocol import LatencyStats
from trainbench.inference.result import InferenceResult, load_result
from trainbench.inference.system_files import system_files

STORED = Path(__file__).parents[1] / "stored" / "inference_1"
RESULT = load_result(STORED)
GIVEN = RESULT.config.replace(qps=50)
TRACE = RESULT.config.replace(traffic=RESULT.config.traffic.replace(trace=Path("trace.csv")))


def result(*, tokens=None, tails=None, **fields):
    measured = RESULT.final.measurement.replace(output_tokens=tokens)
    if tails:
        times = {name: LatencyStats(mean=s, median=s, tail=s, max=s) for name, s in tails.items()}
        measured = measured.replace(times=times)
    return RESULT.replace(final=RESULT.final.replace(measurement=measured), **fields)


@pytest.fixture
def gate(tmp_path_factory):
    """Gates three repeats of one result against three of another."""

    def repeats(one):
        parent = tmp_path_factory.mktemp("side")
        for index in range(3):
            folder = shutil.copytree(STORED, parent / str(index))
            one.replace(final=one.final.replace(name=str(folder))).save(folder / "result.json")
        return parent

    return lambda a, b: api.compare(repeats(a), repeats(b), tolerance=0.03)


@pytest.mark.parametrize("config", [GIVEN, TRACE], ids=["qps", "trace"])
@pytest.mark.parametrize("slower", ["latency", "ttft", "tpot"])
def test_a_given_load_is_gated_on_each_latency(gate, config, slower):
    tails = {"latency": 0.1, "ttft": 0.02, "tpot": 0.004}
    a = result(config=config, tails=tails)
    assert gate(a, a).outcome == "pass"
    found = gate(a, result(config=config, tails=tails | {slower: 1.25 * tails[slower]}))
    assert found.outcome == "regression"
    assert sorted(pair.ratio.value for pair in found.pairs) == pytest.approx([1, 1, 1.25])


def test_different_given_loads_are_refused_and_an_invalid_result_is_a_regression(gate):
    a = result(config=GIVEN, tails={"latency": 0.1, "ttft": 0.02})
    with pytest.raises(api.BadInput, match="load"):
        gate(a, a.replace(config=GIVEN.replace(qps=40)))
    assert gate(a, a.replace(verdict="invalid", metric=None)).outcome == "regression"


def test_shorter_answers_do_not_pass_for_speed(gate):
    with pytest.raises(api.BadInput, match=r"from 5\.0 to 20\.0 tokens"):
        gate(result(tokens=20), result(tokens=5))
    with pytest.raises(api.BadInput, match=r"from 5\.0 to 20\.0 tokens"):
        ranked([result(tokens=20), result(tokens=5)])
    assert gate(result(tokens=20), result(tokens=18.5)).outcome == "inconclusive"
    assert gate(result(tokens=20), result(tokens=19.8)).outcome == "pass"


@pytest.mark.parametrize(
    "change",
    [
        {"findings": [warning("client_bottleneck", "The client was the bottleneck.")]},
        {"findings": [warning("compliance_skipped", "No compliance test was run.")]},
        {"findings": [warning("failed_requests", "3 requests failed.")]},
        {"findings": [warning("duplicate_samples", "Only 12 samples differ.")]},
        {"accuracy": RESULT.accuracy.replace(score=0.5, reference=0.5)},
        {"config": RESULT.config.replace(duration_s=0.5)},
        {"config": RESULT.config.replace(system=RESULT.config.system.replace(loaded_samples=1))},
    ],
)
def test_an_equal_figure_that_may_hide_a_worse_system_is_inconclusive(gate, change):
    assert gate(result(), result(**change)).outcome == "inconclusive"


def test_answers_without_labels_must_agree_with_those_of_a(gate):
    unlabelled = result(accuracy=RESULT.accuracy.replace(measure="agreement"))
    same = gate(unlabelled, unlabelled)
    assert same.pairs[0].gate.outcome == "pass"
    a, b = Path(same.pairs[0].a), Path(same.pairs[0].b)
    for file in b.glob("*/answers.json"):
        answers = Answers.load(file)
        answers.replace(values=["wrong"] * len(answers.values)).save(file)
    decision = api.compare(a, b, tolerance=0.03).pairs[0].gate
    assert decision.outcome == "inconclusive" and "agree only" in decision.reason


def test_a_server_passes_only_if_the_search_found_its_limit(gate):
    at_ceiling = result(style="stream", steps=[RESULT.final])
    assert gate(at_ceiling, at_ceiling).outcome == "inconclusive"
    overloaded = RESULT.final.measurement.replace(offered_qps=80)
    found = result(
        style="stream", steps=[RESULT.final.replace(measurement=overloaded, problem="x")]
    )
    assert gate(found, found).outcome == "pass"


def test_comparisons_and_rankings_name_edited_files(gate):
    a, b = (result(files={"mine.py": mark, "same.json": "0"}) for mark in "12")
    assert [change.what for change in gate(a, b).pairs[0].changes] == ["mine.py"]
    (finding,) = ranking_document([a, b]).findings
    assert finding.message.startswith("mine.py changed")
    assert not ranking_document([a, a]).findings


def test_edited_code_is_named_from_the_plan_of_an_old_result(tmp_path):
    edited = shutil.copytree(STORED, tmp_path / "edited")
    plan = json.loads((edited / "inference.json").read_text())
    plan["sources"]["scripted_systems.py"] = "EDITED = True"
    (edited / "inference.json").write_text(json.dumps(plan))
    (pair,) = api.compare(STORED, edited).pairs
    assert [change.what for change in pair.changes] == ["scripted_systems.py"]


def test_a_system_has_its_code_its_weights_and_its_server_script(tmp_path):
    project, model = tmp_path / "project", tmp_path / "model"
    for path in (
        project / "table.json",
        project / "serve.py",
        project / "other.json",
        model / "w.gguf",
    ):
        path.parent.mkdir(exist_ok=True)
        path.write_text("1")
    settings = {"_target_": "mine.S", "model": str(model), "serve": f"python {project}/serve.py"}
    sources = {"mine.py": "TABLE = open('table.json').read()", "unused.py": ""}
    found = system_files(System.model_validate(settings), sources, [project])
    assert found.keys() == {"mine.py", "table.json", "serve.py", str(model / "w.gguf")}


def test_a_sweep_stops_if_its_model_was_replaced(tmp_path):
    (weights := tmp_path / "model.pt").write_text("old")
    words = ("system=doubler", f"+system.weights={weights}", "system.max_batch=4,8", "tracking=off")
    first, second = drafted(*words, f"out={tmp_path / 'sweep'}").create().members
    files = system_files(first.plan.config.system, first.plan.sources, first.plan.config_dirs)
    result(files=files).save(first.path / "result.json")
    second.new_procedure().check_files([first.result()])
    weights.write_text("new")
    with pytest.raises(api.BadInput, match=r"model\.pt changed.*--accept-changes"):
        second.run_unit(0)
    second.accepts_changes = True
    (procedure := second.new_procedure()).check_files([first.result()])
    assert "files_changed" in [finding.code for finding in procedure.result().findings]


def test_results_with_other_accuracy_targets_are_not_ranked_together():
    def judged(*overrides):
        config = compose_inference(["preset=llama2-70b", "dataset.path=orca.pkl", *overrides])
        return InferenceResult(**dict(RESULT) | {"config": config, "basis": {}})

    assert len(ranked([judged(), judged("system.max_batch=2")])) == 2
    with pytest.raises(BadInput, match=r"differ in accuracy\.targets"):
        ranked([judged(), judged("accuracy.targets.rouge1.reference=1")])
