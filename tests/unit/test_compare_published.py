"""Finding the published results that are closest to a system."""

import pytest
from support.submissions import published

from trainbench import api
from trainbench.compare.compared_result import Side
from trainbench.compare.comparison import nearest_first


def test_a_published_round_gives_the_results_on_the_closest_hardware(tmp_path_factory):
    results = published(tmp_path_factory)[0] / "NVIDIA/results"
    found = api.compare(
        results / "theia_ngpu8_ngc25.09_nemo/llama31_8b", results.parent, ruleset="5.1"
    )
    assert {one.benchmark for one in found.nearest} == {"llama31_8b"}
    assert "GB300" in found.nearest[0].accelerator and found.nearest[0].accelerators == 72
    assert found.pairs[0].ratio.value == pytest.approx(12.98 / 67.37, rel=1e-3)


def test_accelerators_are_matched_by_model_and_then_by_count():
    def side(gpu, nodes):
        return Side(
            f"{gpu} {nodes}", None, {"gpu": gpu, "nodes": str(nodes), "procs_per_node": "8"}
        )

    others = [side("NVIDIA H200-SXM5-141GB", 2), side("NVIDIA H100-SXM5-80GB", 64)]
    others += [side("AMD Instinct MI300X", 2), side("H100 SXM", 4)]
    ranked = nearest_first(side("NVIDIA H100 80GB HBM3", 2), others)
    assert [others.index(one) for one in ranked] == [3, 1, 0, 2]
