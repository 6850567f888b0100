"""Compliance against the official checker, its findings, and the check before the queue."""

import copy
import logging
import math
import random
from functools import cache

import pytest
import yaml
from mlperf_logging.benchmark_meta import get_allowed_benchmarks
from mlperf_logging.compliance_checker import mlp_compliance
from support.submissions import ROUNDS, events_of, official_complies, published, recipe, text_of

from trainbench.core.errors import BadInput
from trainbench.rules import official
from trainbench.rules.compliance import check_hyperparameters, violations
from trainbench.rules.mllog import TOKEN, parse_line, read_log
from trainbench.rules.submission import judged_keys

ODD_VALUES = [None, "", "x", "open", "bert", 0, -1, 1, 0.5, 16, 1e9, math.nan, True, [1], {"a": 1}]


@pytest.fixture(autouse=True)
def quick_official_checker(monkeypatch):
    """It parses its rule files and compiles their checks anew for every log, and logs at length."""
    parsed = cache(lambda text: yaml.load(text, yaml.BaseLoader))
    compiled = cache(lambda text: compile(text, "<string>", "eval"))

    class Yaml:
        BaseLoader = None
        load = staticmethod(lambda file, Loader: parsed(file.read()))

    def evaluate(text, *names):
        return eval(compiled(text), *names)

    monkeypatch.setattr(mlp_compliance, "yaml", Yaml)
    monkeypatch.setattr(mlp_compliance, "eval", evaluate, raising=False)
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


def found_in(tmp_path, text, ruleset="5.1.0"):
    (tmp_path / "log").write_text(text)
    return violations("log", read_log(tmp_path / "log", judged_keys()), ruleset)


def mutated(events, rng):
    events = [list(event) for event in events]
    for _ in range(rng.choice([1, 1, 2, 3])):
        key = rng.choice(sorted({event[0] for event in events}))  # rare keys as often as others
        index = rng.choice([i for i, event in enumerate(events) if event[0] == key])
        event = events[index]
        match rng.randrange(10):
            case 0:
                del events[index]
            case 1:
                events = [other for other in events if other[0] != key]
            case 2:
                events.insert(rng.randrange(len(events)), copy.deepcopy(event))
            case 3:
                events.insert(index + rng.randrange(2), [key, rng.choice(ODD_VALUES), *event[2:]])
            case 4:
                events.insert(rng.randrange(len(events)), events.pop(index))
            case 5:
                event[1] = rng.choice(ODD_VALUES)
            case 6 if isinstance(event[1], int | float):
                event[1] *= rng.choice([1.0, 1 + 1e-12, 1.01, 2])
            case 7 if event[2]:
                field = rng.choice(sorted(event[2]))
                others = {name: value for name, value in event[2].items() if name != field}
                event[2] = others | rng.choice([{}, {field: rng.choice(ODD_VALUES)}])
            case 8:
                for later in events[index:]:
                    later[3] += rng.choice([-1, 29, 31, 241]) * 60_000
    text = text_of(events)
    cut = rng.randrange(len(text))
    return rng.choice([text] * 17 + [text[:cut], text[:cut] + text[cut + 1 :], text + text])


def assert_agrees_on_mutants(tmp_path, events, ruleset, seed, count):
    verdicts = set()
    for trial in range(count):
        text = mutated(events, random.Random(f"{seed} {trial}")) if trial else text_of(events)
        found = found_in(tmp_path, text, ruleset)
        assert official_complies(tmp_path / "log", ruleset) == (not found), (trial, found)
        verdicts.add(not found)
    return verdicts


@pytest.mark.parametrize(("ruleset", "benchmark"), ROUNDS)
def test_random_changes_to_made_up_logs(tmp_path, ruleset, benchmark):
    events = events_of(0, ruleset, benchmark)
    assert found_in(tmp_path, text_of(events), ruleset) == []
    assert assert_agrees_on_mutants(tmp_path, events, ruleset, benchmark, 100) == {True, False}
    events = events_of(0, ruleset, benchmark, submission_division="open")
    assert_agrees_on_mutants(tmp_path, events, ruleset, f"open {benchmark}", 30)


def test_random_changes_to_published_logs(tmp_path, tmp_path_factory):
    root, expected = published(tmp_path_factory)
    for path in {entry["benchmark"]: path for path, entry in expected.items()}.values():
        lines = sorted((root / path).glob("result_*.txt"))[0].read_bytes().split(b"\n")
        parsed = [parse_line(line) for line in lines if TOKEN in line]
        events = [[e.key, e.value, e.metadata, e.time_ms] for e in parsed if e.key in judged_keys()]
        assert assert_agrees_on_mutants(tmp_path, events, "5.1.0", path, 60) == {True, False}


def test_every_installed_rule_file_compiles():
    names = [n for n in official.rule_file_paths() if n.split("/")[0][9:] in official.rulesets()]
    assert all(set(official.rule_file(name).rules) <= judged_keys() for name in names)
    assert len(names) > 200


def test_the_installed_rule_files_use_only_what_the_checker_implements():
    """A release of mlperf-logging that adds a kind of rule must not have it ignored in silence."""
    implemented = {
        "BEGIN": {"CODE"},
        "KEY": {"NAME", "REQ", "PRE", "CHECK", "POST", "FIRST_CHECK", "ATLEAST_ONE_CHECK"},
        "END": {"PRE", "CHECK", "POST"},
    }
    occurrences = {"OPTIONAL", "EXACTLY_ONE", "AT_LEAST_ONE", "AT_LEAST", "AT_LEAST_ONE_OR"}
    for name, path in official.rule_file_paths().items():
        if name.split("/")[0].removeprefix("training_") in official.rulesets():
            for block in yaml.load(path.read_bytes(), yaml.CBaseLoader) or []:
                ((kind, fields),) = block.items()
                assert set(fields) <= implemented[kind], name
                assert fields.get("REQ", "OPTIONAL").partition("(")[0] in occurrences, name


@pytest.mark.parametrize("ruleset", ["1.0.0", "5.1.0", official.rulesets()[-1]])
def test_the_installed_package_has_a_target_and_an_rcp_table_for_each_benchmark(ruleset):
    benchmarks = set(get_allowed_benchmarks("training", ruleset)) - {"minigo"}  # it has no RCP
    assert benchmarks
    for benchmark in benchmarks:
        assert official.quality_keys(benchmark, ruleset, "closed"), benchmark
        assert official.table_of(ruleset, benchmark).points, benchmark


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"opt_adamw_beta_2": 0.99}, "opt_adamw_beta_2 is 0.99; the rule wants 0.95."),
        ({"opt_learning_rate_decay_steps": 5}, "decay_steps is 5; the rule wants 1199999."),
        ({"gradient_accumulation_steps": 0}, "is 0; the rule wants more than 0."),
        ({"gradient_accumulation_steps": "two"}, "is 'two'; the rule wants more than 0."),
        ({"quality": 3.4}, "the last is 3.4; the rule wants eval_accuracy <= 3.3"),
    ],
)
def test_a_finding_gives_the_line_what_was_found_and_what_is_wanted(tmp_path, changes, words):
    text = "other output\n" + text_of(events_of(**changes))
    (finding,) = found_in(tmp_path, text)
    assert words in finding.message
    assert finding.file == "log"
    assert (
        f'"value": {next(iter(changes.values()))!r}'.replace("'", '"')
        in (text.splitlines()[finding.line - 1])
    )


def test_slow_initialisation_is_allowed_only_in_the_open_division(tmp_path):
    def slow(division):
        events = events_of(0, "5.1.0", "rgat", submission_division=division)
        next(event for event in events if event[0] == "init_start")[3] -= 31 * 60_000
        return found_in(tmp_path, text_of(events))

    assert slow("open") == []
    assert "1860000.0; the rule wants less than 1800000.0" in slow("closed")[0].message


@pytest.mark.parametrize(
    "name", ["common", "llama31_8b.yaml/../../training_5.0.0/common", "'); import sys; ('", "\0"]
)
def test_a_log_cannot_choose_its_own_rule_file(tmp_path, name):
    found = found_in(tmp_path, text_of(events_of(submission_benchmark=name)))
    assert "the rule wants one of ['retinanet'" in found[0].message
    assert name == "common" or "does not exist" in found[1].message


def forecast(benchmark, ruleset="5.1.0", **known):
    return [finding.message for finding in check_hyperparameters(benchmark, ruleset, known)]


def test_the_allowed_value_is_named_before_the_queue():
    known = {"global_batch_size": 1008, "opt_learning_rate_warmup_steps": 9143}
    assert forecast("llama31_405b", opt_learning_rate_decay_steps=1_200_000, **known) == [
        "opt_learning_rate_decay_steps is 1200000; the rule wants 1362286."
    ]
    assert forecast("llama31_405b", opt_learning_rate_decay_steps=1_362_286, **known) == []


@pytest.mark.parametrize(
    ("benchmark", "ruleset", "batch_size"),
    [
        *(("llama31_405b", "6.0.0", size) for size in (576, 960, 1008, 1280, 2304)),
        ("deepseekv3_671b", "6.1.0", 18432),
    ],
)
def test_the_learning_rate_that_is_named_is_accepted(benchmark, ruleset, batch_size):
    known = {"global_batch_size": batch_size}
    (message,) = forecast(benchmark, ruleset, opt_base_learning_rate=1, **known)
    allowed = float(message.split("wants ")[1].split(",")[0].rstrip("."))
    assert forecast(benchmark, ruleset, opt_base_learning_rate=allowed, **known) == []


@pytest.mark.parametrize(("ruleset", "benchmark"), ROUNDS)
def test_rules_that_depend_on_unknown_keys_are_ignored(ruleset, benchmark):
    values = recipe(ruleset, benchmark)[0]
    assert forecast(benchmark, ruleset, **dict(reversed(values.items()))) == []
    for unknown in values:
        assert forecast(benchmark, ruleset, **{k: values[k] for k in values if k != unknown}) == []


def test_ranges_and_common_rules_are_checked_before_the_queue():
    known = {"global_batch_size": 8192, "opt_base_learning_rate": 1, "tensor_parallelism": 0}
    parallelism, rate = forecast("dlrmv4", "6.1", **known)
    assert "tensor_parallelism >= 1" in parallelism
    assert "<= opt_base_learning_rate <= 1.5" in rate


def test_a_benchmark_of_another_round_is_refused_before_the_queue():
    with pytest.raises(BadInput, match=r"it is in 5\.0\.0, 5\.1\.0"):
        forecast("retinanet", "6.0.0")
