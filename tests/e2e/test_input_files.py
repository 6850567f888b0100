"""A file that the runs really read counts, even if nothing in the code spells out its name."""

import json
import re
import sys
from pathlib import Path

import pytest
from support.shell_runs import HONEST, Project, codes, message_of

from trainbench import api
from trainbench.config.compose import compose
from trainbench.config.identity import identity_of
from trainbench.config.study import Scale
from trainbench.jobs import lifecycle
from trainbench.scaling.from_results import combine_results
from trainbench.scaling.plan import StudyOrigin
from trainbench.series.job import Series
from trainbench.series.python_environments import package_versions
from trainbench.series.watched_folders import MAX_WATCHES

FAILS_AT_RUN_2 = "[ $RUN = 2 -a -e ../broken ] && exit 1"


def hidden(name):
    """Shell words that give the name, and that no search of the script's text can follow."""
    return f'"$(echo {str(name)[::-1]!r} | rev)"'


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def project_with(root, script, files):
    project = Project(root, f"{script}\n{FAILS_AT_RUN_2}\n{HONEST}")
    write(project.conf, files)
    assert list(identity_of(compose(project.words(), [project.conf])).files) == ["train.sh"]
    return project


def interrupt(project, *overrides):
    """Leave a series with two of its three runs done."""
    (project.root / "broken").touch()
    with pytest.raises(api.InfrastructureError):
        project.run("launcher.retries=0", *overrides)
    (project.root / "broken").unlink()


def resume(project, accept_changes=False):
    series = Series(project.root / "out")
    series.accepts_changes = accept_changes
    lifecycle.resume(series)
    return series.result()


def during_run(run, line):
    return f"launcher.after_run=test run$TRAINBENCH_RUN_INDEX != run{run} || ({line})"


def comparison_of(a, b, *changed):
    return api.compare(a.path, b.path, changed=changed).pairs[0]


READERS = {
    "deep/down/sizes.txt": "cat",
    "settings.sh": ".",
    ".env": "cat",
    ".config/model.json": "cat",
    "corpus/a.md": "cat",
    "data.db": "exec 3<>",
    "results/tuned.json": "cat",
    "opened_for_update.bin": "exec 4<>",
    "../common/in_the_repository.cfg": "cat",
}


def test_an_edit_before_resume_is_refused_and_never_valid(tmp_path):
    (tmp_path / ".git").mkdir()
    script = "\n".join(f"{reader} {hidden(name)}" for name, reader in READERS.items())
    interrupt(project := project_with(tmp_path, script, dict.fromkeys(READERS, "A=1")))
    write(project.conf, dict.fromkeys(READERS, "A=2"))
    with pytest.raises(api.BadInput) as refusal:
        resume(project)
    result = resume(project, accept_changes=True)
    assert result.verdict == "provisional"
    for name in READERS:
        assert f"{Path(name).name} has been edited" in str(refusal.value)
        assert Path(name).name in message_of(result, "files_changed")


def test_a_file_that_is_gone_before_resume_is_refused(tmp_path):
    interrupt(project := project_with(tmp_path, f"cat {hidden('a.txt')}", {"a.txt": "1"}))
    (project.conf / "a.txt").unlink()
    with pytest.raises(api.BadInput, match=r"a\.txt is missing"):
        resume(project)
    assert "a.txt" in message_of(resume(project, accept_changes=True), "files_missing")


def test_a_variable_from_the_shell_is_held_to_its_value(tmp_path, monkeypatch):
    monkeypatch.setenv("DATA_DIR", "full")
    interrupt(project := project_with(tmp_path, "echo $DATA_DIR $OUTPUT_DIR", {}))
    monkeypatch.setenv("OUTPUT_DIR", "elsewhere")
    monkeypatch.setenv("DATA_DIR", "sample")
    with pytest.raises(api.BadInput, match=r"\(\$DATA_DIR differs in your shell\)"):
        resume(project)
    assert resume(project, accept_changes=True).verdict == "provisional"


@pytest.mark.parametrize("library", ["", "lib.sh"])
def test_a_variable_counts_however_the_code_reads_it(tmp_path, monkeypatch, library):
    code = 'opt() { printenv "$1"; }; opt step_time'
    script, files = (f". {hidden(library)}", {library: code}) if library else (code, {})
    interrupt(project := project_with(tmp_path, script, files))
    monkeypatch.setenv("step_time", "1")
    with pytest.raises(api.BadInput, match=r"\(\$step_time differs in your shell\)"):
        resume(project)
    assert "$step_time" in message_of(resume(project, accept_changes=True), "variables_changed")


def test_runs_that_switch_to_other_settings_are_provisional(tmp_path):
    script = f"cat {hidden('large.json')} > /dev/null"
    script = f"if [ -e ../flag ]; then cat {hidden('small.json')}; else {script}; fi"
    interrupt(project := project_with(tmp_path, script, {"large.json": "9", "small.json": "1"}))
    (tmp_path / "flag").touch()
    assert "large.json, small.json changed" in message_of(resume(project), "files_changed")


def test_a_file_whose_name_is_not_utf_8_does_not_stop_a_series(tmp_path):
    project = project_with(tmp_path, r"cat $'caf\xe9'", {"caf\udce9": "1"})
    assert project.run().verdict == "valid"


READS_SETTINGS = f"cat {hidden('knobs.json')}"
LISTS_SHARDS = f"cat {hidden('shards')}/*"
SHARDS = {"shards/1.csv": "1", "shards/2.csv": "2"}
# The script, its files, what a person does during the first run, and the name in the finding.
MID_SERIES = {
    "edited": (READS_SETTINGS, {"knobs.json": "1"}, "echo 2 > knobs.json", "knobs.json"),
    "replaced": (READS_SETTINGS, {"knobs.json": "1"}, "sed -i s/1/2/ knobs.json", "knobs.json"),
    "deleted": (READS_SETTINGS, {"knobs.json": "1"}, "rm knobs.json", "knobs.json"),
    "appeared": ("cat local.env", {}, "echo A=1 > local.env", "local.env"),
    "shard added": (LISTS_SHARDS, SHARDS, "echo 3 > shards/3.csv", "shards/*.csv"),
    "shard removed": (LISTS_SHARDS, SHARDS, "rm shards/2.csv", "shards/"),
}


@pytest.mark.parametrize("case", MID_SERIES)
def test_a_change_in_the_middle_of_a_series_makes_it_provisional(tmp_path, case):
    script, files, change, name = MID_SERIES[case]
    project = project_with(tmp_path, script, files)
    result = project.run(during_run(0, f"cd {project.conf}; {change}"))
    assert result.verdict == "provisional"
    assert name in " ".join(finding.message for finding in result.findings)


@pytest.mark.parametrize("target", ["{}/size.json", "{}"])
def test_a_symlink_that_is_pointed_elsewhere_is_an_edit(tmp_path, target):
    name = "current" if target.endswith("json") else "current/size.json"
    files = {"../big/size.json": "9", "../small/size.json": "1"}
    project = project_with(tmp_path, f"cat {hidden(name)}", files)
    (link := project.conf / "current").symlink_to(target.format("../big"))
    result = project.run(during_run(0, f"ln -sfn {target.format('../small')} {link}"))
    assert name in message_of(result, "files_changed")


def test_a_script_that_is_edited_after_two_runs_stops_the_series(tmp_path):
    project = project_with(tmp_path, f". {hidden('lib.sh')}", {"lib.sh": "A=1"})
    with pytest.raises(api.BadInput, match=r"lib\.sh has been edited"):
        project.run(during_run(1, f"echo A=2 > {project.conf}/lib.sh"))


def test_a_module_counts_when_python_loads_only_its_compiled_form(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    script = f"{sys.executable} -Sc \"__import__('ten'[::-1])\""
    project = project_with(tmp_path, script, {"net.py": "depth = 2"})
    result = project.run()
    assert list(project.conf.glob("__pycache__/net.*.pyc"))
    assert (result.inputs.of_every_run, codes(result)) == (["net.py"], set())


def shards(suffix):
    return {f"{suffix}/{number}.{suffix}": "1" for number in range(300)}


def made_once(name):
    return f'F={hidden(name)}; mkdir -p "$(dirname $F)"; [ -e $F ] || echo 1 > $F; cat $F'


# By the name in the finding: the script, the files at first, and the file that is then written.
DIFFERING = [
    {
        "knobs.json": (READS_SETTINGS, {"knobs.json": "1"}, "knobs.json"),
        "new.json": (f"cat {hidden('new.json')}", {}, "new.json"),
        "val.csv": ("cat ROOT/data/val.csv", {"../data/val.csv": "1"}, "../data/val.csv"),
        "data.db": ("cat data.db", {"data.db": "1"}, "data.db"),
        "model.json": (
            f"cat {hidden('.config')}/model.json",
            {".config/model.json": "1"},
            ".config/model.json",
        ),
    },
    {
        "*.x": (f"cat {hidden('x')}/*", shards("x"), "x/7.x"),
        "*.bin": (f"cat {hidden('bin')}/*", shards("bin"), "bin/7.bin"),
        # The command writes default settings or a cache once, and its user then edits them.
        "a.ini": (made_once("a.ini"), {}, "a.ini"),
        "tokens.dat": (made_once("cache/tokens.dat"), {}, "cache/tokens.dat"),
    },
]


@pytest.mark.parametrize("cases", DIFFERING)
def test_compare_names_a_file_that_differs(tmp_path, cases):
    script = "\n".join(script for script, _, _ in cases.values())
    before = {name: text for _, files, _ in cases.values() for name, text in files.items()}
    project = project_with(tmp_path, script.replace("ROOT", str(tmp_path)), before)
    a, same = project.run(out="a"), project.run(out="same")
    assert not codes(a) and not codes(comparison_of(a, same))
    write(project.conf, {edited: "22" for _, _, edited in cases.values()})
    pair = comparison_of(a, b := project.run(out="b"))
    for name in cases:
        assert name in message_of(pair, "other_command")
        assert any(change.what.endswith(name) for change in pair.changes)
    assert not codes(comparison_of(a, b, *(f"*{name}" for name in cases)))


def test_a_stated_revision_covers_code_but_not_settings(tmp_path):
    script = f"{READS_SETTINGS}; . {hidden('lib.sh')}"
    project = project_with(tmp_path, script, {"knobs.json": "1", "lib.sh": "A=1"})
    a = project.run("benchmark.revision=v1", out="a")
    write(project.conf, {"knobs.json": "2", "lib.sh": "A=2"})
    pair = comparison_of(a, b := project.run("benchmark.revision=v1"))
    assert codes(pair) == {"unexplained"} and "in knobs.json, which" in pair.findings[0].message
    assert not codes(comparison_of(a, b, "knobs.json"))


def test_settings_that_a_script_writes_back_are_no_state_but_hide_an_edit(tmp_path):
    script = f"F={hidden('net.json')}; cat $F; now > $F"
    project = project_with(tmp_path, script, {"net.json": "1"})
    a, b = (project.run(out=out) for out in "ab")
    assert (a.verdict, codes(a)) == ("valid", set())
    assert "reads net.json and then rewrites it" in message_of(comparison_of(a, b), "unexplained")


def test_a_variable_that_differs_keeps_the_gate_and_the_curve_apart(tmp_path, monkeypatch):
    project = Project(tmp_path, f"env | grep ^APP_; [ $RANK = 0 ] || exec sleep 0.5; {HONEST}")
    a = project.run(out="a")
    for name in ("NCCL_ALGO", "BUILD_NUMBER", "SLURM_JOB_NAME", "KRB5CCNAME", "MICRO_BATCH"):
        monkeypatch.setenv(name, "2")
    honest = project.run("procs_per_node=2", out="honest")
    assert not codes(comparison_of(a, honest))
    monkeypatch.setenv("APP_LAYERS", "2")
    b = project.run("benchmark.command.env.DEPTH=2", "procs_per_node=3", out="b")
    pair = api.compare(a.path, b.path, tolerance=0.49).pairs[0]
    assert pair.gate.outcome != "pass"
    assert "differ in $APP_LAYERS, $DEPTH, which" in message_of(pair, "unexplained")
    assert not codes(comparison_of(a, b, "APP_*", "DEPTH"))
    folders = [Path(result.path) for result in (a, honest, b)]
    curve = combine_results(StudyOrigin(), Scale(), folders, None)
    assert [point.name for point in curve.points] == ["a", "honest"]
    assert "$APP_LAYERS" in message_of(curve, "unlike_work")


def test_a_variable_that_no_code_names_counts_if_the_pace_changes_with_it(tmp_path, monkeypatch):
    script = f"{FAILS_AT_RUN_2}; start; env | grep -q ^A[P]P && sleep 0.5; finish"
    interrupt(project := Project(tmp_path, script))
    monkeypatch.setenv("APP_LAYERS", "8")
    result = resume(project)
    assert result.verdict == "provisional"
    assert "$APP_LAYERS" in message_of(result, "variables_changed")


def test_an_unknown_variable_is_listed_and_one_that_the_code_names_counts(tmp_path, monkeypatch):
    project = Project(tmp_path, f"echo $CKPT_DIR; {HONEST}")
    a = project.run(out="a")
    for name in ("CKPT_DIR", "ImageOS"):
        monkeypatch.setenv(name, "2")
    pair = comparison_of(a, project.run())
    assert "differ in $CKPT_DIR, which" in message_of(pair, "unexplained")
    assert "$ImageOS" in [change.what for change in pair.changes]


def test_the_python_environment_of_a_command_is_part_of_what_it_ran(tmp_path):
    site = "env/lib/python3.11/site-packages"
    files = {"env/pyvenv.cfg": "", "env/bin/activate": "", f"{site}/my.pth": f"{tmp_path}/checkout"}
    files |= {f"{site}/net-1.dist-info/direct_url.json": '{"dir_info": {}}'}
    script = f". ../env/bin/activate; : import net, lib; cat {hidden('../checkout/model.py')}"
    project, results = Project(tmp_path, f"{script}; {HONEST}"), []
    for n in "12":
        write(tmp_path, files | {f"{site}/net-1.dist-info/RECORD": f"net.py,sha256={n},1"})
        write(tmp_path, {"checkout/model.py": n, f"{site}/lib-{3 - int(n)}.dist-info/RECORD": ""})
        results.append(project.run(out=n))
    assert "checkout/model.py" in message_of(comparison_of(*results), "other_command")
    pair = comparison_of(*results, "*/model.py")
    assert "differ in net, which" in message_of(pair, "unexplained")
    assert ("lib", "2", "1") in [(change.what, change.a, change.b) for change in pair.changes]


@pytest.mark.parametrize(
    "words", ["conda activate train", "micromamba run --no-capture-output -n train python"]
)
def test_a_conda_environment_is_found_by_its_name(tmp_path, monkeypatch, words):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name, version in (("other", 1), ("train", 2)):
        site = f"envs/{name}/lib/python3.11/site-packages"
        write(
            tmp_path, {f"envs/{name}/conda-meta/x": "", f"{site}/torch-{version}.dist-info/x": ""}
        )
    write(tmp_path, {".conda/environments.txt": f"{tmp_path}/envs/other\n{tmp_path}/envs/train\n"})
    project = Project(tmp_path, f"# conda activate other\n{words}")
    user_files = compose(project.words(), [project.conf]).benchmark.user_files
    assert package_versions(user_files, "") == {"torch": "2"}


def test_logged_settings_count_under_a_stated_revision(tmp_path):
    project, results = Project(tmp_path), []
    for n in "12":
        project.write(f"log num_layers {n}; log torch_version {n}; {HONEST}")
        results.append(project.run("benchmark.revision=v1", out=n))
    assert "settings: num_layers is 1 against 2." in message_of(
        comparison_of(*results), "unexplained"
    )
    assert not codes(comparison_of(*results, "num_layers"))


def test_data_that_only_the_first_run_derives_on_the_clock_is_provisional(tmp_path):
    derive = "mkdir -p cache; [ -e $F ] || { sleep 0.6; now > $F; }"
    result = Project(tmp_path, f"F=cache/features.pkl; start; {derive}; cat $F; finish").run()
    assert result.verdict == "provisional"
    assert "cache/features.pkl" in message_of(result, "derived_data")
    assert "slow_first_run" in codes(result)


def test_an_axis_that_changes_the_model_gives_no_speed_up(cli):
    project = Project(cli.cwd, f"log model_parameters $SIZE; {HONEST}")
    words = project.words("runs=1", "launcher.env.SIZE=4000,2000")
    assert "unlike_work" in cli("scale", "--config-dir", project.conf, *words).stdout
    points = json.loads((cli.cwd / "out/scale.json").read_text())["points"]
    assert [point["speedup"] for point in points] == [None, None]


OWN_FILES = {
    "cache": "F={a.dat}; [ -e $F ] || now > $F; cat $F",
    "new folder": "D={work}; mkdir -p $D; cat $D/*; now > $D/$SEED.json",
    "generated settings": "F={ds.json}; now > $F; cat $F",
    "counter": "F={count}; N=$(cat $F); echo $((N + 1)) > $F",
    "best so far": "F={best_metrics.json}; cat $F; [ $RUN = 1 ] && now > $F",
    "renamed into place": "F={b.dat}; [ -e $F ] || (now > $F.tmp; mv $F.tmp $F); cat $F",
    "file of each run": "cat {per_run}$RUN",
    "a tracker's records": "D={mlruns/0}; mkdir -p $D; cat $D/*; sleep 0.01; now > $D/meta.yaml",
    "a person's script": "F={plot.py}; [ $RUN = 2 ] || (cat $F; now >> $F)",
}


def test_what_is_no_input_leaves_a_series_valid_and_comparable(tmp_path):
    lines = (re.sub("{(.*)}", lambda name: hidden(name[1]), line) for line in OWN_FILES.values())
    files = ["count", "best_metrics.json", "plot.py", "per_run0", "per_run1", "per_run2"]
    project = project_with(tmp_path, "\n".join(lines), dict.fromkeys(files, "1"))
    a, b = (project.run(out=f"conf/results/{out}") for out in "ab")
    assert (a.verdict, codes(a), codes(b)) == ("valid", set(), set())
    assert not codes(comparison_of(a, b))


def reading_then_saving(name, save="now > $F"):
    return f'F={hidden(name)}; cat $F; start; sleep 0.05; mkdir -p "$(dirname $F)"; {save}; finish'


@pytest.mark.parametrize(
    ("name", "save", "overrides"),
    [
        ("checkpoint.pt", "[ -e $F ] || now > $F", []),
        ("work/progress.json", "now > $F", []),
        ("saved/last.pt", "now > $F", ["benchmark.command.outputs=[saved]"]),
    ],
)
def test_state_that_one_run_leaves_for_the_next_is_provisional(tmp_path, name, save, overrides):
    result = Project(tmp_path, reading_then_saving(name, save)).run(*overrides)
    assert result.verdict == "provisional" and name in message_of(result, "carried_state")


def test_state_is_seen_beside_a_tracker_and_outside_the_config_folder(tmp_path):
    names = hidden("wandb/run/files/a.dat"), hidden("mlruns/b.dat"), "../store/c.dat"
    far = hidden(tmp_path / "far/away/d.dat")  # only its open descriptor gives this one away
    for folder in ("conf/wandb/run/files", "conf/mlruns", "store", "far/away"):
        (tmp_path / "project" / folder).mkdir(parents=True)
    (tmp_path / "far").symlink_to("project/far")
    save = "; ".join(f"F={name}; now > $F" for name in (*names, far))
    load = f"for F in {' '.join(names[:2])}; do cat $F; done; F={names[2]}; cat $F"
    script = f"{load}; sleep 1.5 < {far}; start; sleep 0.05; {save}; finish"
    message = message_of(Project(tmp_path / "project", script).run(), "carried_state")
    assert all(f"{name}.dat" in message for name in "abcd"), message


def test_a_run_that_ends_at_its_first_evaluation_has_not_shown_that_it_was_untrained(tmp_path):
    project = Project(tmp_path, f"cat {hidden('model.pt')}; log run_start; sleep 0.05; finish")
    result = project.run(out="no file")
    assert (result.verdict, codes(result)) == ("valid", {"first_evaluation"})
    write(project.conf, {"model.pt": "6"})
    result = project.run()
    assert result.verdict == "provisional" and "model.pt" in message_of(result, "carried_state")


def test_logs_and_caches_may_be_left_for_the_next_run(tmp_path):
    names = "train.log results.csv kernel_cache/a.bin tuned.dat own/$TRAINBENCH_SEED/checkpoint.pt"
    save = 'mkdir -p "$(dirname $F)"; now >> $F'
    script = f"cat {names}; start; sleep 0.05; for F in {names}; do {save}; done; finish"
    result = Project(tmp_path, script).run("benchmark.command.caches=[tuned.dat]")
    assert (result.verdict, codes(result)) == ("valid", set())


@pytest.mark.parametrize("name", ["checkpoint.pt", hidden("checkpoint.pt")])
def test_a_checkpoint_from_a_trial_by_hand_never_passes(tmp_path, name):
    project = Project(tmp_path, "start; sleep 0.2; finish")
    a = project.run("benchmark.revision=v1", out="a")
    project.write(f"start; cat {name} || {{ sleep 1; now > {name}; }}; sleep 0.05; finish")
    write(project.conf, {"checkpoint.pt": "6"})
    pair = api.compare(a.path, project.run("benchmark.revision=v1").path, tolerance=0.03).pairs[0]
    assert pair.gate.outcome == "inconclusive" and "carried_state" in codes(pair)


def test_a_latest_checkpoint_is_carried_state_wherever_it_lies(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTPUT_DIR", str(tmp_path / "elsewhere"))
    script = f'for D in $OUTPUT_DIR .checkpoints saved; do cat "$D/last.ckpt"; done; {HONEST}'
    project = Project(tmp_path / "project", script)
    names = [f"{folder}/last.ckpt" for folder in (tmp_path / "elsewhere", ".checkpoints", "saved")]
    write(project.conf, dict.fromkeys(names, "6"))
    result = project.run()
    assert result.verdict == "provisional"
    assert all(name in message_of(result, "carried_state") for name in names)


def test_a_side_that_skips_the_first_evaluation_never_passes(tmp_path):
    project = Project(tmp_path, "start; sleep 0.1; evaluate 2.0 50; sleep 0.1; finish")
    a = project.run("benchmark.revision=v1", out="a")
    project.write(HONEST)  # as if it had resumed, from a place that is not watched
    pair = api.compare(a.path, project.run("benchmark.revision=v1").path, tolerance=0.03).pairs[0]
    assert pair.gate.outcome == "inconclusive" and "maybe_resumed" in codes(pair)


def test_a_state_file_from_a_trial_by_hand_is_carried_state(tmp_path):
    project = Project(
        tmp_path, f"cat out/state_*.json; {HONEST}; trap 'now > out/state_$N.json' TERM"
    )
    write(project.conf, {"out/state_6.json": "6"})
    assert "out/state_6.json" in message_of(project.run(), "carried_state")


def test_a_variable_from_the_shell_belongs_to_the_recipe_of_an_rcp_table(cli):
    project = Project(cli.cwd, f"echo $N_LAYERS; {HONEST}")
    words = "--config-dir", project.conf, *project.words("benchmark.division=closed")
    cli("rcp", "generate", *words, "out=reference")
    words = *words, "rcp=reference/rcp.json"
    cli("run", *words, "out=deep", N_LAYERS=30)
    assert cli.result("deep")["verdict"] == "provisional"
    assert "another $N_LAYERS in the shell" in json.dumps(cli.result("deep"))
    pooling = cli("rcp", "generate", *words, "runs=3", "out=more", N_LAYERS=30, code=2)
    assert "$N_LAYERS differs in your shell" in pooling.stderr


def test_a_point_that_ran_another_batch_size_has_no_speed_up(cli):
    project = Project(cli.cwd)  # it always logs 8
    words = project.words("runs=1", "benchmark.global_batch_size=8,16")
    done = cli("scale", "--config-dir", project.conf, *words, code=1)
    assert "ran the global batch size 8 instead of 16" in " ".join(done.stdout.split())
    points = json.loads((cli.cwd / "out/scale.json").read_text())["points"]
    assert (points[1]["status"], points[1]["speedup"]) == ("invalid", None)


def test_an_edit_unties_the_rcp_table(cli):
    project = project_with(cli.cwd, READS_SETTINGS, {"knobs.json": "1"})
    words = "--config-dir", project.conf, *project.words("tracking=on", "benchmark.division=closed")
    cli("rcp", "generate", *words, "out=reference")
    cli("run", *words, "out=a")
    write(project.conf, {"knobs.json": "2"})
    cli("run", *words, "out=b")
    assert [cli.result(out)["verdict"] for out in "ab"] == ["valid", "provisional"]
    assert "knobs.json changed after the RCP table" in json.dumps(cli.result("b"))


def test_an_edit_between_the_points_of_a_study_is_refused(cli):
    project = project_with(cli.cwd, READS_SETTINGS, {"knobs.json": "1"})
    edit = during_run(0, f"echo 2 > {project.conf}/knobs.json")
    words = *project.words(edit, "runs=1"), "launcher.env.A=1,2"
    done = cli("scale", "--config-dir", project.conf, *words, code=2)
    assert "knobs.json changed since the other points" in done.stdout
    assert "knobs.json changed between" in cli("resume", "out", "--accept-changes").stdout


def test_data_deep_in_a_named_folder_is_an_input(tmp_path):
    project = Project(tmp_path / "project", f"find {tmp_path}/corpus -type f | xargs cat; {HONEST}")
    write(tmp_path, {"corpus/train/a/session/1.flac": "1"})
    assert any(name.endswith("1.flac") for name in project.run().inputs.files)


def test_a_tree_that_is_too_large_to_watch_is_disclosed(tmp_path):
    project = Project(tmp_path)
    for number in range(MAX_WATCHES):
        (project.conf / f"folder{number}").mkdir()
    result = project.run()
    assert (result.verdict, codes(result)) == ("valid", {"unwatched_files"})


def test_a_file_that_one_rank_generates_is_no_input_of_another(tmp_path):
    generate = f"F={hidden('hosts.json')}; [ $RANK = 0 ] && now > $F; sleep 0.1; cat $F"
    project = project_with(tmp_path, f"{generate}; {READS_SETTINGS}", {"knobs.json": "1"})
    result = project.run("procs_per_node=2")
    assert (result.verdict, list(result.inputs.files)) == ("valid", ["knobs.json"])


WORKLOAD = """
from pathlib import Path

from trainbench.workloads.llama import Llama


class Mine(Llama):
    def loss(self, model, batch):
        return super().loss(model, batch) * float(Path("txt.elacs"[::-1]).read_text())
"""


def test_the_files_that_a_workload_reads_are_recorded(cli):
    config = "defaults: [llama_tiny, _self_]\nworkload: {_target_: mine.Mine}"
    write(cli.cwd, {"scale.txt": "1", "conf/mine.py": WORKLOAD, "conf/benchmark/mine.yaml": config})
    words = "benchmark=mine", "runs=1", "procs_per_node=1", "benchmark.target.value=100"
    cli("run", "--config-dir", "conf", *words, "benchmark.eval_every=1", "tracking=off", "out=out")
    assert cli.result()["inputs"]["of_every_run"] == [str(cli.cwd / "scale.txt")]
