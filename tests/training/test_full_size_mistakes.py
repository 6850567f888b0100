"""Mistakes that would cost a full-size run, its model or its meaning."""

import json
from importlib.resources import files

import numpy as np
import pytest
from support.language_files import write_indexed

from trainbench.config.compose import compose
from trainbench.core.errors import BadInput
from trainbench.jobs.plan import Request
from trainbench.series.suite import Suite
from trainbench.training.loop import atomic_directory, check_writable
from trainbench.workloads.indexed import IndexedFile


@pytest.mark.parametrize("name", ["rgat", "retinanet", "dlrm_dcnv2", "flux1"])
def test_every_official_batch_size_converges_within_max_steps(name):
    benchmark = compose([f"benchmark={name}"], []).built_in
    table = files("mlperf_logging") / f"rcp_checker/training_{benchmark.ruleset}/rcps_{name}.json"
    unit = benchmark.samples[0] if benchmark.eval_epochs else 1
    for point in json.loads(table.read_text()).values():
        (counts,) = (value for key, value in point.items() if key.endswith("to converge"))
        assert 1.25 * max(counts) * unit / point["BS"] < benchmark.max_steps


@pytest.mark.parametrize("kind", [np.int32, np.uint16])
def test_c4_from_the_smaller_tokenizer_is_refused(tmp_path, kind):
    write_indexed(tmp_path / "mixtral", [np.arange(0, 32_000, 100)], kind)
    write_indexed(tmp_path / "llama", [np.arange(0, 128_000, 400)])
    for name, right, wrong in (("mixtral", 32_000, 128_256), ("llama", 128_256, 32_000)):
        IndexedFile(tmp_path / name).check_tokenizer(right)
        with pytest.raises(BadInput, match="another tokenizer"):
            IndexedFile(tmp_path / name).check_tokenizer(wrong)


def test_each_series_of_a_suite_saves_apart_and_can_be_carried_on(tmp_path):
    names, models, out = ["llama_tiny", "gpt_oss_tiny"], tmp_path / "models", tmp_path / "out"

    def suite(save=models):
        words = [f"benchmark={','.join(names)}", f"benchmark.save={save}", f"out={out}"]
        return Suite.draft(Request.of("run", words, dry_run=True))

    members = suite().members
    for name, series in zip(names, members, strict=True):
        assert series.config.built_in.save == models / name
        assert compose(series.plan.overrides, []).built_in.save == models / name
    with pytest.raises(BadInput, match="same folder"):
        suite(save=out)
    (models / "llama_tiny" / "model").mkdir(parents=True)
    with pytest.raises(BadInput, match=r"llama_tiny: .* in use"):
        suite()
    members[0].create()
    assert suite().member_names() == names


def test_a_model_is_saved_through_a_link_and_a_bad_place_is_refused(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (link := tmp_path / "link").symlink_to(scratch)
    check_writable(link)
    with atomic_directory(link) as partial:
        (partial / "model.pt").touch()
    assert sorted(tmp_path.iterdir()) == [link, scratch]
    assert (scratch / "model.pt").exists()
    with pytest.raises(BadInput, match="Not a directory"):
        check_writable(scratch / "model.pt" / "inside")
