"""Text reaches its destination as it was typed, and a config cannot grow without bound."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from support import folder_with

from trainbench.config.compose import compose, compose_inference
from trainbench.config.overrides import axes_of, split_items
from trainbench.config.yaml_file import read_yaml
from trainbench.core.errors import BadInput

WORDS = ["1.10", "off", "0xFF", "1e3", "1_000", "no", "True", "007", "+1", ".5", "1:30", "NULL"]
VARIABLES = {f"V{index}": word for index, word in enumerate(WORDS)}
WRAPPED = "target: {value: 1, direction: min}\nruns: 3\n"
ENTRIES = ", ".join(f"{name}: {word}" for name, word in VARIABLES.items())


def wrapped(tmp_path, text, *words):
    folders = folder_with(tmp_path, benchmark__mine=WRAPPED + text)
    return compose(["benchmark=mine", *words], folders).benchmark


def test_text_in_files(tmp_path):
    words = ", ".join(WORDS)
    folders = folder_with(
        tmp_path,
        benchmark__mine=f"{WRAPPED}command: {{run: [{words}, ~], env: {{{ENTRIES}}}}}",
        launcher__site="defaults: [slurm, _self_]\nqos: off\naccount: 1e3\nexclusive: off\n"
        f"env: {{{ENTRIES}, NO: yes, MINE: null}}\nsetup: [{words}]\nnodelist: [1.10, 0x1]",
    )
    config = compose(["benchmark=mine", "launcher=site"], folders)
    command, launcher = config.benchmark.command, config.launcher
    assert (command.run, command.env) == ([*WORDS, "~"], VARIABLES)
    assert (launcher.setup, launcher.env) == (WORDS, VARIABLES | {"NO": "yes", "MINE": None})
    assert (launcher.qos, launcher.account, launcher.nodelist) == ("off", "1e3", "1.10,0x1")
    assert launcher.exclusive is False


def test_numbers_stay_numbers_beside_text(tmp_path):
    text = "defaults: [llama_tiny, _self_]\nrevision: 1.10\ndata: {revision: 2.0}\n"
    text += "workload: {time: 1e3, name: off, tagged: !!str 1e3, hidden: 010}"
    benchmark = compose(["benchmark=mine"], folder_with(tmp_path, benchmark__mine=text)).benchmark
    assert (benchmark.revision, benchmark.data.revision) == ("1.10", "2.0")
    options = [benchmark.workload[key] for key in ("time", "name", "tagged", "hidden")]
    assert options == [1000.0, False, "1e3", "010"]


def test_an_alias_is_text_in_one_place_and_a_number_in_another(tmp_path):
    text = "hyperparameters: &all {LR: &lr 1.0e-3}\ncommand: {run: [a, *lr], env: {<<: *all}}"
    benchmark = wrapped(tmp_path, text)
    assert (benchmark.command.run, benchmark.command.env) == (["a", "1.0e-3"], {"LR": "1.0e-3"})
    assert benchmark.hyperparameters == {"LR": 0.001}


def test_a_file_that_names_its_package(tmp_path):
    text = "# @package _global_\n# Our site\nlauncher: {kind: local, env: {A: 1.10}}\nnodes: 1"
    config = compose(["launcher=site"], folder_with(tmp_path, launcher__site=text))
    assert config.launcher.env == {"A": "1.10"}


def test_text_in_a_systems_file(tmp_path):
    text = "defaults: [endpoint, _self_]\nserve: [serve, --share, 0.90]\nmodel: 3.10"
    system = compose_inference(["system=mine"], folder_with(tmp_path, system__mine=text)).system
    assert (system.serve, system.options["model"]) == (["serve", "--share", "0.90"], "3.10")


def test_text_in_overrides_with_brackets(tmp_path):
    words, entries = ",".join(WORDS), ENTRIES.replace(" ", "")
    run = f"benchmark.command.run=[{words},--lr=1e-3, 'a, b',c\\,d,null]"
    command = wrapped(tmp_path, "command: {}", run, f"benchmark.command.env={{{ENTRIES}}}").command
    assert (command.run, command.env) == ([*WORDS, "--lr=1e-3", "a, b", "c,d", "null"], VARIABLES)
    whole = f"benchmark.command={{run:[{words}],env:{{{entries},MINE:null}},linger_s:1e3}}"
    command = wrapped(tmp_path, "", whole).command
    assert (command.run, command.env) == (WORDS, VARIABLES | {"MINE": None})
    assert command.linger_s == 1000
    named = compose(["benchmark.name=1.10", "benchmark.data.revision=1_0"]).benchmark
    assert (named.name, named.data.revision) == ("1.10", "1_0")


@pytest.mark.parametrize("line", ["echo ${A%.*} ${#B[@]} ${C:-${D}}", r"echo \${A} \\${B} '\n'"])
def test_a_shell_line_keeps_its_variables(tmp_path, line):
    folders = folder_with(tmp_path, launcher__site=f"kind: local\nbefore_run:\n  - {line}")
    assert compose(["launcher=site"], folders).launcher.before_run == [line]
    assert compose([f"launcher.before_run={line}"]).launcher.before_run == [line]
    assert compose([f'launcher.before_run=["{line}"]']).launcher.before_run == [line]


@settings(max_examples=25)
@given(st.text(st.sampled_from("ab1 .,:=#$\\{}[]()'\"\né"), min_size=1, max_size=12))
def test_any_variable_on_the_command_line_arrives_whole(text):
    text = text if text[0] not in "'\"" else f"x{text}"
    assert compose([f"launcher.env.X={text}"]).launcher.env == {"X": text}


SCALARS = st.none() | st.booleans() | st.integers() | st.text(max_size=8)
TREES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text("abc: #", max_size=3), inner)
)


@settings(max_examples=40)
@given(TREES, st.booleans())
def test_rewriting_a_file_changes_nothing_outside_text_keys(tmp_path_factory, tree, is_flow):
    path = tmp_path_factory.getbasetemp() / "rewritten.yaml"
    path.write_text(yaml.safe_dump({"workload": tree}, default_flow_style=is_flow))
    assert yaml.safe_load(read_yaml(path, "benchmark")) == {"workload": tree}


@given(st.lists(st.sampled_from(["a", "it's", "'b,c'", '"]"', "[1,2]", "f(x,{y,z})"]), min_size=1))
def test_items_are_split_only_outside_quotes_and_brackets(items):
    assert split_items(", ".join(items)) == items


def test_the_last_override_wins_and_interpolations_see_it(tmp_path):
    assert compose(["launcher.env.X=1", "launcher.env.X=null"]).launcher.env == {"X": None}
    assert compose(["launcher.env.X=1", "launcher.env={X:2.0}"]).launcher.env == {"X": "2.0"}
    text = "kind: local\ninterface: a\nenv:\n  X: ${launcher.interface}"
    words = ["launcher=site", "launcher.interface=b"]
    assert compose(words, folder_with(tmp_path, launcher__site=text)).launcher.env == {"X": "b"}


def test_a_key_that_hydra_cannot_spell():
    config = compose(["launcher=ray", "launcher.resources.accelerator_type:H100=1"])
    assert config.launcher.resources == {"accelerator_type:H100": 1}


@pytest.mark.parametrize(
    ("value", "points"),
    [
        ("range(1,9)", list("12345678")),
        ("choice(1.10,off)", ["1.10", "off"]),
        ("1.10,1.1,0xFF,1e3", ["1.10", "1.1", "0xFF", "1e3"]),
        ("'a,b',1.10", ["a,b", "1.10"]),
        ("f(1,2)", ["f(1,2)"]),
        ('{"a":1,"b":[2,3]}', ['{"a":1,"b":[2,3]}']),
    ],
)
def test_a_variable_as_an_axis(value, points):
    axes = axes_of([f"launcher.env.X={value}"], "net")
    assert [compose(axes.overrides(point)).launcher.env["X"] for point in axes.points()] == points


def nested(template, levels=30):
    """Each level names the one before it three times."""
    lines = [
        f"  k{n}: {template.replace('N', str(n)).replace('M', str(n - 1))}"
        for n in range(1, levels)
    ]
    return "\n".join(["defaults: [llama_tiny, _self_]\nworkload:\n  k0: &k0 [1]", *lines])


@pytest.mark.parametrize(
    "template",
    [
        "&kN [*kM, *kM, *kM]",
        "${.kM}${.kM}${.kM}",
        "['${benchmark.workload.kM}', '${..kM}', '${..kM}']",
        "${oc.select:.kM}${oc.select:.kM}${oc.select:.kM}",
    ],
)
def test_nested_references_are_bounded(tmp_path, template):
    small = folder_with(tmp_path, benchmark__mine=nested(template, levels=3))
    assert str(compose(["benchmark=mine"], small).benchmark.workload["k2"]).count("[1]") == 9
    with pytest.raises(BadInput, match=r"too large once .* at most 20,000"):
        compose(["benchmark=mine"], folder_with(tmp_path, benchmark__mine=nested(template)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("runs: &a [*a]", r"alias \*a"),
        ("runs: ${.max_steps}\nmax_steps: ${.runs}", "Recursive interpolation"),
        ("save: false", "benchmark.save is False"),
        ("name: {{ name }}", "line 2: a key must be a name"),
        ("---\nruns: 3", "several YAML documents"),
    ],
)
def test_a_file_that_cannot_be_meant(tmp_path, text, message):
    folders = folder_with(tmp_path, benchmark__mine=f"defaults: [llama_tiny, _self_]\n{text}")
    with pytest.raises(BadInput, match=message):
        compose(["benchmark=mine"], folders)
