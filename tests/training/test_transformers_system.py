"""The one system for Transformers models, and the plans that name the classes before it."""

import json

import pytest
from support import ROOT

from trainbench.config.compose import compose_inference
from trainbench.core.errors import BadInput
from trainbench.inference.job import Plan
from trainbench.inference.result import load_result
from trainbench.inference.samples import Sample


def old_plan(folder, name):
    """A plan of release 0.2.0 for `system=NAME`, which has not been run."""
    plan = json.loads((ROOT / "tests/stored/inference_1/inference.json").read_text())
    system = compose_inference([f"system={name}"]).system
    stored = system.model_dump(exclude={"task"})
    stored["_target_"] = f"trainbench.inference.systems.{name}.{name.title()}"
    plan["config"] |= {"system": stored, "scenario": "offline", "limit": {}, "duration_s": 0.2}
    (folder / "inference.json").write_text(json.dumps(plan))
    return system


@pytest.mark.parametrize("name", ["embedding", "language", "vision", "speech"])
def test_a_former_class_is_read_as_its_task(tmp_path, name):
    system = old_plan(tmp_path, name)
    assert Plan.load(tmp_path / "inference.json").config.system == system


@pytest.mark.slow
def test_a_plan_with_a_former_class_resumes(cli):
    (folder := cli.cwd / "old").mkdir()
    old_plan(folder, "embedding")
    cli("resume", "old")
    assert load_result(folder).verdict == "valid"


def test_an_unknown_task_is_refused():
    from trainbench.inference.systems.transformers_system import for_task

    with pytest.raises(BadInput, match=r"system\.task is embed\. Choose from text-generation"):
        for_task("embed", model="any")


@pytest.mark.slow
def test_ranking_scores_a_pair_the_same_in_any_batch():
    from trainbench.inference.systems.transformers_system import for_task

    system = for_task("text-ranking", "cpu", model="cross-encoder/ms-marco-MiniLM-L6-v2")
    query = "How tall is the tower?"
    pairs = [(query, "The tower is 300 m tall."), f"{query}\n\nBread needs flour, water and time."]
    inputs = [system.prepare(Sample(pair)) for pair in pairs]
    relevant, other = scores = system.predict(inputs).tolist()
    assert relevant > 0 > other
    assert scores == pytest.approx([system.predict([one]).item() for one in inputs], abs=1e-4)
    with pytest.raises(BadInput, match="a query and a passage"):
        system.prepare(Sample(query))
