"""A study says when its points did not all run on the same system."""

import pytest
from support import ROOT

from trainbench.launch.system import System
from trainbench.scaling.plan import Outcome, StudyPlan
from trainbench.scaling.result import outcome_findings


@pytest.mark.parametrize(
    ("planned", "codes"), [({}, ["system_changed"]), ({"NCCL_ALGO": "Tree"}, [])]
)
def test_a_variable_from_the_shell_changes_the_system_and_an_axis_does_not(planned, codes):
    plan = StudyPlan.load(ROOT / "tests/stored/study_1/net/study.json")
    first, second = plan.points
    config = second.config.replace(launcher=second.config.launcher.replace(env=planned))
    plan = plan.replace(points=[first, second.replace(config=config)])
    outcomes = [
        Outcome(system=System(software={}, hardware={}, settings=settings))
        for settings in ({}, {"NCCL_ALGO": "Tree"})
    ]
    assert [finding.code for finding in outcome_findings(plan, outcomes)] == codes
