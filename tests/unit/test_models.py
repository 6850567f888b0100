"""`Frozen.replace` validates what it changes, and nothing else."""

from functools import cached_property
from typing import Annotated

import pytest
from pydantic import AfterValidator, Field, model_validator

from trainbench.config.inference import System
from trainbench.core.errors import BadInput
from trainbench.core.models import Frozen, InvalidReplacement


class Cluster(Frozen):
    nodes: int = Field(default=2, ge=1)
    spares: int = 0
    hosts: list[str] = Field(default_factory=list)
    label: Annotated[str, AfterValidator(lambda text: f"[{text}]")] = ""

    @model_validator(mode="after")
    def _check_spares(self):
        if self.spares > self.nodes:
            raise BadInput("There are more spares than nodes.")
        return self

    @cached_property
    def gpus(self):
        return 8 * self.nodes


@pytest.mark.parametrize(
    "changes",
    [{"nodez": 5}, {"nodes": -3}, {"hosts": [1]}, {"spares": 3}, {"gpus": 1}, {"nodes": 4, "x": 1}],
)
def test_an_invalid_change_is_a_bug_and_not_bad_input(changes):
    original = Cluster()
    with pytest.raises(InvalidReplacement) as caught:
        original.replace(**changes)
    assert not isinstance(caught.value, BadInput | ValueError)
    assert caught.value.__cause__ and original == Cluster()


def test_fields_that_are_checked_together_can_change_together():
    assert Cluster().replace(spares=5, nodes=6) == Cluster(nodes=6, spares=5)


def test_unchanged_fields_are_neither_copied_nor_validated_again():
    original = Cluster(hosts=["a"], label="x")
    changed = original.replace(nodes=3, spares=1)
    assert changed.hosts is original.hosts
    assert changed.label == "[x]"
    assert original.replace(label="y", nodes=3).label == "[y]"


def test_a_cached_property_is_computed_again():
    original = Cluster()
    assert (original.gpus, original.replace(nodes=3).gpus, original.gpus) == (16, 24, 16)


def test_a_model_that_allows_extra_fields_keeps_them():
    system = System(_target_="mine.Model", size=3).replace(target="other.Model", depth=2)
    assert (system.target, system.options) == ("other.Model", {"size": 3, "depth": 2})
