"""One identity says what was measured, for RCP tables, the closed division and comparisons."""

import json
import shutil
from functools import cache

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel
from support import EXAMPLES, ROOT, write_files
from support.shell_runs import Project, codes

from trainbench import api
from trainbench.audit.export import NotSubmittable, export
from trainbench.config.closed_division import TUNABLE, forbidden_changes
from trainbench.config.compose import compose
from trainbench.config.identity import identity_of, is_under
from trainbench.core.errors import BadInput
from trainbench.jobs.plan import Request
from trainbench.rules.rcp_table import RcpPoint, RcpTable, VersionedTable
from trainbench.series import plan as planning
from trainbench.series.plan import make_plan
from trainbench.series.planning import checked_config
from trainbench.series.rcp_choice import choose_rcp_offline, remember
from trainbench.series.verdict import Evidence, judge_series

BUNDLED = sorted(path.stem for path in (ROOT / "conf/benchmark").glob("*.yaml"))
# All that may change without changing the identity, because the work stays the same.
CANNOT_CHANGE_THE_WORK = (
    *("out", "seed", "runs", "rcp", "tracking", "experiment"),
    *(f"benchmark.{key}" for key in ("name", "runs", "save", "target.metric", "user_files")),
    "origins",  # it only explains other keys
    *("submission", "launcher.power"),  # labels in the log, and a meter beside the run
    # Checks of what the other keys make.
    *("benchmark.parameters", "benchmark.samples", "benchmark.data.prepared"),
    "benchmark.data.supplied.required",
    # Read into other keys when composing.
    "benchmark.deepspeed.file",
    # Where the data comes from. Its content is pinned by hash, or by the plan's fingerprint.
    *(f"benchmark.data.{key}" for key in ("name", "folder", "user_files")),
    *(f"benchmark.data.sources.{key}" for key in ("url", "package", "path", "in_deb")),
    *(f"benchmark.data.sources.{key}" for key in ("members", "gunzipped", "is_text")),
    *("benchmark.data.supplied.what", "benchmark.data.supplied.how"),
    # How the job is scheduled and watched. The system that it gets is recorded by each attempt.
    *(f"launcher.{key}" for key in ("kind", "retries", "start_s", "silence_s", "stall_s")),
    *(f"launcher.{key}" for key in ("min_busbw", "peak_tflops")),
)


@cache
def shipped(name):
    return compose([f"benchmark={name}"])


def variants(value, step, key=""):
    """Each key in a config, with the config in which only that key is changed."""
    if isinstance(value, BaseModel | dict) and dict(value):
        for name, inner in dict(value).items():
            for path, new in variants(inner, step, f"{key}.{name}".lstrip(".")):
                # model_copy does not validate, and many of these made-up values are invalid.
                change = {name: new}
                yield (
                    path,
                    value | change if type(value) is dict else value.model_copy(update=change),
                )
    elif isinstance(value, list | tuple) and value:
        at = step % len(value)
        for path, new in variants(value[at], step, key):
            yield path, type(value)([*value[:at], new, *value[at + 1 :]])
    elif isinstance(value, bool):
        yield key, not value
    elif isinstance(value, int | float):
        yield key, value + step
    elif isinstance(value, dict):
        yield key, {"X": str(step)}
    elif not key.endswith(("sources", "supplied", "prepare", "user_files")) or value:
        yield key, [str(step)] if value == [] else f"{value}{step}"


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize("name", BUNDLED)
@settings(max_examples=3, phases=[Phase.generate])
@given(step=st.integers(1, 1000))
def test_every_setting_is_in_the_identity_or_cannot_change_the_work(name, step):
    config, seen = shipped(name), set()
    before = identity_of(config)
    for key, changed in variants(config, step):
        if changed.benchmark.eval_every and changed.benchmark.eval_epochs:
            continue  # no config has both
        after = identity_of(changed)
        assert after != before or is_under(key, CANNOT_CHANGE_THE_WORK), key
        if not config.benchmark.ruleset:  # RCP tables follow the task, and not the recipe
            assert (after.subject != before.subject) == (after.task != before.task), key
        elif after.task != before.task and not key.endswith(("ruleset", "attention")):
            assert forbidden_changes(changed), key
        seen.add(key)
    assert {"benchmark.optimizer.lr", "benchmark.target.value", "nodes"} <= seen


OWN = {
    "mine.py": "import json\nfrom parts.layers import Block\nclass W: shape = 'shapes/wide.yaml'",
    "parts/__init__.py": "",
    "parts/layers.py": "class Block: act = 'gelu'",
    "config.json": '{"hidden": 128}',
    "shapes/wide.yaml": "include: base.toml",
    "shapes/base.toml": "depth = 2",
    "tokenizer/vocab.txt": "a b",
}
UNREAD = {"notes.md": "config.json is wide", "other.py": "x = 1", "unused.json": "{}"}


def own_workload(folder, base="llama_tiny", target="mine.W"):
    options = {"_target_": target, "file": f"{folder}/config.json", "words": f"{folder}/tokenizer"}
    text = f"defaults: [{base}, _self_]\nworkload: {json.dumps(options)}"
    write_files(folder, OWN | UNREAD | {"benchmark/mine.yaml": text})
    return lambda *words: identity_of(compose(["benchmark=mine", *words], [folder]))


@pytest.mark.parametrize("name", BUNDLED)
@settings(max_examples=3, phases=[Phase.generate])
@given(file=st.sampled_from(sorted(OWN | UNREAD)), number=st.integers(0, 99))
def test_every_file_behind_a_workload_is_in_the_identity(tmp_path_factory, name, file, number):
    identity = own_workload(folder := tmp_path_factory.mktemp("own"), name)
    before = identity()
    write_files(folder, {file: (OWN | UNREAD)[file] + f"\nextra = {number}"})
    assert (identity().task != before.task) == (file in OWN)


def test_the_identity_survives_moving_the_folder_and_renaming_modules(tmp_path):
    before = own_workload(tmp_path / "a")()
    moved = own_workload(tmp_path / "b", target="models.net.W")
    (tmp_path / "b/mine.py").unlink()
    shutil.move(tmp_path / "b/parts", tmp_path / "b/models")
    write_files(tmp_path / "b", {"models/net.py": OWN["mine.py"].replace("parts.", "models.")})
    assert moved().subject == before.subject
    ours = "benchmark.workload._target_=trainbench.moved.Llama"
    prepare = "benchmark.data.prepare._target_=trainbench.elsewhere.join_members"
    assert identity_of(compose([ours, prepare])).subject == identity_of(compose([])).subject


def test_a_stated_revision_stands_for_the_files(tmp_path):
    identity = own_workload(tmp_path)
    before = identity()
    write_files(tmp_path, {"config.json": "{}"})
    assert identity().subject != before.subject
    assert (
        identity(f"benchmark.revision={before.task['benchmark.revision']}").subject
        == before.subject
    )


SCRIPTS = {
    "run.sh": "source env/config_${SYSTEM}.sh\ncd src && python train.py model=small > last.txt",
    "Makefile": "train:\n\tbash run.sh",
    "go": "#!/bin/sh\nexec ./run.sh",
    "my run.sh": ". ./run.sh",
    "env/config_h100.sh": "export GBS=8",
    "src/train.py": "import lib.net\nopen('metrics.json', 'w')\nfit(output_dir='out')\n"
    "p.add_argument('--save-path', type=str, default='final.json')\nkeep('eval_history.csv')",
    "lib/net.py": "depth = 2",
    "hydra/model/small.yaml": "hidden: 8",
    "last.txt": "1",
    "metrics.json": "{}",
    "out/metrics.json": "{}",
    "out/state.json": "{}",
    "final.json": "{}",
    "eval_history.csv": "1",
}
READ = {"run.sh", "env/config_h100.sh", "src/train.py", "lib/net.py", "hydra/model/small.yaml"}


@pytest.mark.parametrize(
    ("command", "more"),
    [
        ("bash run.sh", ()),
        ("bash -c 'ulimit -n 99; bash ./run.sh | tee last.txt'", ()),
        ("""sh -c "sh -c 'cd . && numactl -l bash run.sh'" """, ()),
        ("bash -c 'bash $SCRIPT'", ()),
        ("bash HERE/run.sh", ()),
        ("bash 'my run.sh'", ["my run.sh"]),
        ("./go", ["go"]),
        ("make train", ["Makefile"]),
    ],
)
def test_the_files_behind_any_form_of_command_are_found_and_its_outputs_are_not(
    tmp_path, monkeypatch, command, more
):
    monkeypatch.setenv("SCRIPT", "run.sh")
    conf = Project(tmp_path).conf
    write_files(conf, SCRIPTS | UNREAD)
    words = ["benchmark=shell", f"benchmark.command.run={command.replace('HERE', str(conf))}"]
    assert set(identity_of(compose(words, [conf])).files) == READ | set(more)


def test_scripts_outside_the_config_folder_are_followed(tmp_path):
    write_files(
        tmp_path / "code", {"main.py": "import net", "net.py": "x = 1", "unused.py": "x = 2"}
    )
    conf = Project(tmp_path, "cd ../code && python main.py").conf
    assert set(identity_of(compose(["benchmark=shell"], [conf])).files) == {
        "train.sh",
        "main.py",
        "net.py",
    }


@pytest.mark.parametrize(
    ("code", "files", "inputs"),
    [
        ("load('cfg.json')\n(out / 'cfg.json').write_text('')", ["cfg.json"], ["cfg.json"]),
        ("from linked.net import x", ["../lib/net.py"], ["linked/net.py"]),
        ("sys.path.insert(0, join(HERE, '..', 'lib'))\nimport net", ["../lib/net.py"], ["net.py"]),
        ("", ["corpus/val.txt"], ["corpus/val.txt"]),
        ("glob('shards/*.csv')", ["shards/a.csv", "shards/b.txt"], ["shards/a.csv"]),
        ("parse(['@flags.args', '-ce.yaml'])", ["flags.args", "e.yaml"], ["flags.args", "e.yaml"]),
        ("glob('*.csv')", ["a.csv", "old/b.csv"], ["a.csv"]),
        ("open(split + '.csv')", ["val.csv"], ["val.csv"]),
        ("os.listdir('shards')", ["shards/a.jsonl"], ["shards/a.jsonl"]),
        ("read('shards/a' + suffix)", ["shards/a.csv", "shards/b.csv"], ["shards/a.csv"]),
        ("torch.save({'net': net.state_dict()}, 'net.dat')", ["net.dat"], []),
        ("keep(net, 'net.pt')", ["net.pt"], []),
        ("SCORES = 'm.json'\nopen(SCORES, 'w')", ["m.json"], []),
    ],
)
def test_inputs_are_told_from_outputs(tmp_path, code, files, inputs):
    write_files(conf := Project(tmp_path).conf, {"go.py": f"{code}\n"} | dict.fromkeys(files, "1"))
    (conf / "linked").symlink_to("../lib")
    (conf / "loop").symlink_to("..")
    if "sys.path" in code:
        (conf / "linked").unlink()
    config = compose(["benchmark=shell", "benchmark.command.run=python go.py -d corpus"], [conf])
    assert set(identity_of(config).files) == {"go.py", *inputs}


def test_a_module_that_is_run_with_m_is_found(tmp_path):
    write_files(conf := Project(tmp_path).conf, SCRIPTS)
    config = compose(["benchmark=shell", "benchmark.command.run=python -m lib.net"], [conf])
    assert set(identity_of(config).files) == {"lib/net.py"}


# As release 0.2.0 worked them out.
@pytest.mark.parametrize(
    ("folder", "name", "subject"),
    [("own_workload", "next_byte", "c1c22899c7f798ba"), ("ddp", "ddp", "271a0ea204174d73")],
)
def test_the_subjects_of_stored_tables_are_still_known(folder, name, subject):
    config = compose([f"benchmark={name}"], [EXAMPLES / folder])
    assert identity_of(config).format_1_subject == subject


def test_the_code_digest_covers_the_learning_rate_schedule(tmp_path, monkeypatch):
    package = shutil.copytree(ROOT / "trainbench", tmp_path / "trainbench")
    monkeypatch.setattr(planning, "PACKAGE", package)
    before = planning.code_digest()
    (package / "workloads/llama.py").rename(package / "workloads/zebra.py")
    assert planning.code_digest() == before
    (schedule,) = (path for path in package.rglob("*.py") if "def lr_at" in path.read_text())
    schedule.write_text(schedule.read_text().replace("math.pi", "3"))
    assert planning.code_digest() != before


def planned(name, *overrides):
    nodes = {"llama31_405b": 72, "deepseekv3_671b": 64}.get(name, 1)
    words = [f"benchmark={name}", "launcher=slurm", "launcher.gpus_per_node=8", f"nodes={nodes}"]
    words += [f"benchmark.{override}" for override in overrides]
    return make_plan(
        checked_config(Request.of("run", words, dry_run=True)), findings=[], overrides=[]
    )


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("deepseekv3_671b", "workload.top_k=1"),
        ("rgat", "workload.fanouts=[1,1,1]"),
        ("retinanet", "workload.side=256"),
        ("llama31_405b", "workload.checkpoint=null"),
        ("llama2_70b_lora", "workload.dropout=0"),
        ("llama2_70b_lora", "optimizer.clip=0"),
        ("llama31_8b", "eval_every=1024"),
        ("llama31_8b", "workload.train_files=[c4-validation-91205-samples.en_text_document]"),
        ("llama31_8b", "parameters=null"),
        ("llama31_8b", "workload.shuffle_eval=false"),
        ("retinanet", "workload.stock_random=false"),
        # The official rule files do not check these formulas of the rules.
        ("llama31_8b", "optimizer.end_lr=0"),
        ("gpt_oss_20b", "optimizer.end_lr=4e-4"),
        ("llama31_405b", "optimizer.end_lr=8e-6"),
        ("llama31_8b", "optimizer.decay_vectors=true"),
        ("llama31_8b", "deepspeed.extra.progressive_layer_drop.enabled=true"),
        ("llama31_8b", "deepspeed.extra.zero_optimization.zero_quantized_gradients=true"),
    ],
)
def test_the_closed_division_refuses_what_changes_the_benchmark(name, override):
    with pytest.raises(
        api.BadInput, match=rf"does not allow this: benchmark.{override.split('=')[0]}"
    ):
        planned(name, override)


def test_the_closed_division_holds_the_405b_to_the_warm_up_of_its_batch_size():
    """The official rule file checks its decay, and not its warm-up."""
    recipe = "global_batch_size=2304", "optimizer.decay_steps=596000"
    assert not planned("llama31_405b", *recipe, "optimizer.warmup_steps=4000").findings
    with pytest.raises(api.BadInput, match="warmup_steps is 8000 against 4000 in the rules"):
        planned("llama31_405b", *recipe, "optimizer.warmup_steps=8000")


def test_the_closed_division_allows_what_submitters_tune():
    recipe = "optimizer.lr=2e-3", "optimizer.end_lr=2e-4", "global_batch_size=128"
    schedule = "optimizer.warmup_steps=256", "optimizer.decay_steps=1199744"
    system = (
        "deepspeed.zero=1",
        "deepspeed.extra.zero_optimization.overlap_comm=true",
        "compile=true",
    )
    assert not planned("llama31_8b", *recipe, *schedule, *system, "ruleset=5.1").findings
    assert not planned("rgat", "division=open", "workload.hidden=8").findings


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("rgat", ["target.value=0.3"], "fall short of the official target"),
        ("rgat", ["target.direction=min"], "fall short of the official target"),
        ("llama31_8b", [], "wants eval_accuracy < 1"),
        ("flux1", [], "wants averaged_validation_loss"),
        ("llama31_405b", ["workload.sequence=4096"], "max_sequence_length"),
    ],
)
def test_an_open_series_that_cannot_be_valid_is_refused_before_the_queue(name, overrides, message):
    from trainbench.training.loop import check

    with pytest.raises(api.BadInput, match=message):
        check(planned(name, "division=open", *overrides).config)


@pytest.mark.parametrize("name", TUNABLE)
def test_no_bundled_benchmark_is_provisional_for_a_departure(name):
    plan = planned(name)
    assert not any("cannot be exported as closed" in text for text in plan.warnings())
    assert "departure" not in codes(judge_series(plan, Evidence({})))


def as_0_2_0_planned(plan):
    """Without the revision that our changed workloads have had since."""
    benchmark = plan.config.benchmark.replace(revision=None)
    return plan.replace(format=1, findings=[], config=plan.config.replace(benchmark=benchmark))


@pytest.mark.parametrize(
    "name", ["gpt_oss_20b", "llama31_8b", "llama31_405b", "deepseekv3_671b", "flux1", "rgat"]
)
def test_a_closed_result_from_before_its_workload_changed_is_provisional(name):
    old = judge_series(as_0_2_0_planned(planned(name)), Evidence({}))
    (finding,) = (one for one in old.findings if one.code == "departure")
    assert "benchmark.revision is not set against" in finding.message


def test_a_stored_plan_is_compared_with_todays_reference_and_one_departure_is_reported():
    plan = planned("llama31_8b")
    benchmark = plan.config.benchmark
    benchmark = benchmark.replace(workload=benchmark.workload | {"shuffle_eval": False})
    older = plan.config.replace(benchmark=benchmark)
    for stored in plan.replace(config=older), make_plan(older, findings=[], overrides=[]):
        findings = judge_series(stored, Evidence({})).findings
        (finding,) = (one for one in findings if one.code == "departure")
        assert "shuffle_eval is False against True" in finding.message


@pytest.mark.parametrize(
    ("base", "code", "change"),
    [
        ("flux_tiny", "from trainbench.workloads.flux import Flux as B", "reference-order"),
        ("gpt_oss_tiny", "import trainbench.workloads.gpt_oss as m\nB = m.GptOss", "reference-net"),
        ("llama31_8b", "from trainbench.workloads import llama\nB = llama.Llama", "shuffled-doc"),
        ("rgat", "from trainbench.workloads.rgat import Rgat as B", "exchanged-features"),
        ("llama_tiny", "from trainbench.workloads.llama import Llama as B", None),
        ("llama31_8b", "import models\nB = models.Llama", None),
    ],
)
def test_a_users_subclass_changes_along_with_the_bundled_workload(tmp_path, base, code, change):
    from trainbench.config.revision import refuse_outdated

    sources = {"mine.py": "from base import B\nclass W(B): pass", "base.py": code}
    file = f"defaults: [{base}, _self_]\nname: {base}\nworkload: {{_target_: mine.W}}"
    write_files(tmp_path, sources | {"benchmark/mine.yaml": file})
    benchmark = compose(["benchmark=mine"], [tmp_path]).built_in
    refuse_outdated(benchmark, sources)
    own, _, ours = benchmark.revision.partition("+")
    assert ours.startswith(change) if change else not ours
    if change:
        assert change in benchmark.user_files.format_1_revision  # which finds 0.2.0's RCP tables
        with pytest.raises(BadInput, match=change):
            refuse_outdated(benchmark.replace(revision=own), sources)


def test_the_old_gpt_oss_keeps_its_subject_and_is_never_mixed_with_the_new(tmp_path):
    from trainbench.jobs.lifecycle import amend_and_reopen
    from trainbench.series.job import Series
    from trainbench.training.loop import build_workload

    new = planned("gpt_oss_tiny")
    old = as_0_2_0_planned(new)
    assert identity_of(old.config).subject == "3f81463cd774fb62"  # that of 0.2.0's table
    for plan in (new, planned("gpt_oss_tiny", "revision=mine")):
        assert not identity_of(plan.config).has_subject("3f81463cd774fb62")
        assert "reference-network" in identity_of(plan.config).task["benchmark.revision"]
    Series(tmp_path / "old", old).create()
    assert Series(tmp_path / "old").result().benchmark == "gpt_oss_tiny"
    with pytest.raises(BadInput, match="has changed since this job was planned"):
        amend_and_reopen(Series(tmp_path / "old"), [])
    with pytest.raises(BadInput, match="reference-network"):  # a requeued job, a study or `bench`
        build_workload(old.config)


def test_an_older_rcp_table_of_flux_fits_only_older_plans():
    new = planned("flux_tiny")
    assert identity_of(as_0_2_0_planned(new).config).subject == "013cdec143b22865"
    assert not identity_of(new.config).has_subject("013cdec143b22865")


def test_every_official_benchmark_has_an_allow_list():
    assert set(TUNABLE) == {name for name in BUNDLED if shipped(name).benchmark.ruleset}


def test_a_result_that_departs_from_its_reference_cannot_be_exported(tmp_path):
    from support.submissions import write_series

    from trainbench.config.closed_division import departures

    older = as_0_2_0_planned(planned("flux1")).config
    folder = write_series(tmp_path / "series", findings=departures(older))
    with pytest.raises(NotSubmittable, match=r"provisional.*reference-order"):
        export([folder.path], tmp_path / "package")


def test_official_series_of_different_models_do_not_compare():
    from trainbench.compare.compared_result import Side
    from trainbench.compare.same_work import require_alike

    plans = [planned("rgat", "division=open", f"workload.hidden={size}") for size in (128, 8)]
    a, b = (Side("x", judge_series(plan, Evidence({})), plan=plan) for plan in plans)
    with pytest.raises(api.BadInput, match=r"benchmark\.workload\.hidden is 128 and 8"):
        require_alike(a, b, a.result, b.result)


def test_an_official_benchmark_takes_the_official_table_wherever_that_reaches(tmp_path):
    own = RcpTable(
        benchmark="llama31_8b",
        subject="mlperf-6.0.0",
        points=[RcpPoint(batch_size=size, counts=[61_440] * 20) for size in (48, 4096)],
    )
    generated = VersionedTable(table=own, digest=own.digest, version=2, origin="generated")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINBENCH_DATA", str(tmp_path))
        remember("store", (own.subject, own.benchmark), [generated])
        plans = [planned("llama31_8b", f"global_batch_size={size}") for size in (48, 4096)]
        tables = [choose_rcp_offline(plan.config, "store") for plan in plans]
    assert [table.origin for table in tables] == ["official", "generated"]
    results = [
        judge_series(p.replace(rcp=t), Evidence({})) for p, t in zip(plans, tables, strict=True)
    ]
    assert ["rcp_unofficial" in codes(result) for result in results] == [False, True]
