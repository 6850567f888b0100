"""Made-up MLLOG logs and submissions for any official benchmark, and the official tools' view."""

import ast
import json
import math
import subprocess
import sys
import tarfile
from contextlib import suppress
from functools import cache

from filelock import FileLock

from support import SHARED, require, shared_by_workers
from trainbench.config.compose import compose
from trainbench.launch.system import System
from trainbench.rules import official, system
from trainbench.rules.evaluation_schedule import interval_of, skipped_evaluations
from trainbench.rules.mllog import format_line
from trainbench.rules.rcp import reference_for
from trainbench.rules.run import COUNTED_IN_EPOCH_NUM
from trainbench.series.job import Series
from trainbench.series.plan import make_plan
from trainbench.series.rcp_choice import choose_rcp_offline

ROUNDS = [
    (ruleset, benchmark)
    for ruleset, benchmark in official.table_files()
    if official.version_of(ruleset) >= (4, 1) and ruleset in official.rulesets_with(benchmark)
]
SYSTEM = dict.fromkeys(system.FIELDS, "1") | {"division": "closed", "status": "Preview"}
STRUCTURE = ("_start", "_stop", "eval_accuracy", "cache_clear", "averaged_validation_loss")
LAUNCH_MS = 1_700_000_000_000
DAY_MS = 86_400_000


def candidates(checks, scope):
    """Every part of the checks that can be worked out, in the hope that one satisfies them."""
    for check in checks:
        for node in ast.walk(ast.parse(check.source)):
            with suppress(Exception):
                value = eval(ast.unparse(node), scope)
                if isinstance(value, int | float | str) and not isinstance(value, bool):
                    yield from (value, value / 1152) if isinstance(value, float) else (value,)


def satisfying(checks, preferred, scope):
    for value in (preferred, *candidates(checks, scope)):
        with suppress(TypeError):
            if all(eval(check.code, scope, {"v": {"value": value}}) for check in checks):
                return value
    raise AssertionError(f"nothing satisfies {[check.source for check in checks]}")


@cache
def recipe(ruleset, benchmark):
    """Values that the closed division's rule files accept, their state, and a passing quality."""
    batch_size = official.table_of(ruleset, benchmark).batch_sizes[0]
    values = {
        "submission_benchmark": benchmark,
        "submission_division": "closed",
        "global_batch_size": batch_size,
        "num_prompts_per_step": batch_size // 16,
    }
    for name in ("common", "closed_common", f"closed_{benchmark}"):
        file = official.rule_file(f"training_{ruleset}/{name}.yaml")
        scope = {"s": {}, "math": math, "enqueue_config": id, "is_integer": lambda x: x % 1 == 0}
        for snippet in file.begin:
            exec(snippet.code, scope, {"loglines": []})
        for key, rule in file.rules.items():
            if not key.endswith(STRUCTURE):
                values[key] = satisfying(rule.checks, values.get(key, 1), scope)
                for snippet in rule.after:
                    exec(snippet.code, scope, {"v": {"value": values[key]}})
    if benchmark == "stable_diffusion":
        return values, scope["s"], None
    targets = file.rules["eval_accuracy"].targets
    return values, scope["s"], satisfying(targets, 0.9, scope)


def schedule(ruleset, benchmark, share):
    """Evaluation points up to `share` of the RCP's mean."""
    values, state, _ = recipe(ruleset, benchmark)
    size = values["global_batch_size"]
    step = interval_of(benchmark, ruleset, size) or state.get("eval_interval_samples") or size
    step = 150_000 if benchmark == "bert" else step
    start = ((skipped_evaluations(benchmark, ruleset, size) or 0) + 1) * step
    start = state.get("first_eval_samples") or state.get("validation_start_samples") or start
    if benchmark == "deepseekv3_671b":
        start = size * math.floor(42 + 24576 / size)
    table = official.table_of(ruleset, benchmark)
    end = reference_for(table, size, official.rules_of(benchmark)).mean * share
    return [round(start + k * step, 6) for k in range(max(math.ceil((end - start) / step), 0) + 1)]


def events_of(index=0, ruleset="5.1.0", benchmark="llama31_8b", *, share=1, seconds=None, **values):
    """A compliant run as [key, value, metadata, time_ms] lists. It takes 100 + index seconds."""
    defaults, _, quality = recipe(ruleset, benchmark)
    status, quality = values.pop("status", "success"), values.pop("quality", quality)
    missed = values.pop("missed", 0.0)  # too low for an accuracy, and impossible for a loss
    start = LAUNCH_MS + index * DAY_MS
    stop = start + 1000 * (100 + index if seconds is None else seconds)
    events = [
        [key, value, {}, start] for key, value in (defaults | {"seed": index} | values).items()
    ]
    events += [[key, None, {}, start] for key in ("cache_clear", "init_start", "init_stop")]
    events += [["run_start", None, {}, start], ["tracked_stats", {"loss": 1.5}, {}, start]]
    points = schedule(ruleset, benchmark, share)
    for point in points:
        # The unit that the benchmark does not use is there too, and wrong.
        in_epochs = benchmark in COUNTED_IN_EPOCH_NUM
        at = {"epoch_num": point if in_epochs else 1, "samples_count": 1 if in_epochs else point}
        events += [["block_start", None, dict(at), stop], ["block_stop", None, dict(at), stop]]
        if benchmark == "stable_diffusion":
            fid = 80 if point == points[-1] else 200
            events.append(["eval_accuracy", 0.2, at | {"metric": "CLIP"}, stop])
            events.append(["eval_accuracy", fid, at | {"metric": "FID"}, stop])
        else:
            events.append(["eval_accuracy", quality if point == points[-1] else missed, at, stop])
    return [*events, ["run_stop", None, {"status": status}, stop]]


def text_of(events):
    return "".join(format_line(*event) for event in events)


def write_log(folder, index, *arguments, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"result_{index}.txt"
    path.write_text(text_of(events_of(index, *arguments, **changes)))
    return path


def write_set(folder, ruleset="5.1.0", benchmark="llama31_8b", runs=None, **changes):
    for index in range(runs or official.rules_of(benchmark).runs):
        write_log(folder, index, ruleset, benchmark, **changes)
    return folder


def write_submission(root, ruleset="5.1.0", benchmark="llama31_8b", described=SYSTEM, **changes):
    """Returns the folder of the set."""
    (root / "systems").mkdir(parents=True, exist_ok=True)
    (root / "systems" / "box.json").write_text(json.dumps(described))
    return write_set(root / "results" / "box" / benchmark, ruleset, benchmark, **changes)


def write_series(path, runs=3, findings=()):
    """A finished series of the default benchmark, in which every run takes 100 + index seconds."""
    config = compose(["nodes=2", "benchmark.runs=3", f"runs={runs}"]).placed(gpus=0)
    config = config.replace(benchmark=config.benchmark.replace(division="open"))
    folder = Series(path, make_plan(config, findings=list(findings), overrides=[])).create()
    made_on = System(software={"torch": "2.1", "deepspeed": "0.9"}, hardware={"cpu": "Z80"})
    for run in range(runs):
        attempt = folder.records.new_attempt(run).replace(
            outcome="finished", system=made_on, details={"os": "CP/M"}
        )
        log = write_log(
            folder.records.folder_of(attempt),
            run,
            submission_benchmark="llama_tiny",
            missed=9.0,
            quality=2.0,
        )
        log.rename(log.with_name("mllog.txt"))
        folder.records.save(attempt)
    return folder


def write_official_series(path, *overrides, **changes):
    """A finished series of the full-size llama31_8b, whose logs have the loop's own labels."""
    words = ["benchmark=llama31_8b", "nodes=2", "device=cpu", "tracking=off", *overrides]
    config = compose(words).placed(gpus=0)
    plan = make_plan(config, findings=[], overrides=words, rcp=choose_rcp_offline(config, None))
    series, benchmark = Series(path, plan.replace(findings=[])).create(), config.benchmark
    made_on = System(software={}, hardware={})
    logged = config.labels() | {"submission_division": benchmark.division} | changes
    for run in range(benchmark.runs):
        attempt = series.records.new_attempt(run).replace(outcome="finished", system=made_on)
        folder = series.records.folder_of(attempt)
        write_log(folder, run, benchmark.ruleset, **logged).rename(folder / "mllog.txt")
        series.records.save(attempt)
    return series


def write_power(folder, index, nodes=2):
    """Node K draws 1000 (K + 1) W for 1 s and twice that for 3 s; a switch draws 100 W."""
    place = folder / "power" / f"result_{index}"
    place.mkdir(parents=True)
    for node in range(nodes):
        watts = 1000 * (node + 1)
        readings = [
            ("power_reading", 9e9, {}, 0),
            ("power_measurement_start", None, {}, 1000),
            ("power_reading", 2 * watts, {}, 5000),
            ("power_reading", watts, {}, 2000),
            ("power_measurement_stop", None, {}, 5000),
            ("power_reading", 9e9, {}, 6000),
            ("conversion_eff", 0.8, {}, 6000),
        ]
        (place / f"node_{node}.txt").write_text(text_of(readings))
    (place / "sw_0.txt").write_text(text_of([("interconnect_power_est", 100, {}, 0)]))


def codes(result, level=None):
    return {finding.code for finding in result.findings if level in (None, finding.level)}


def only(result, code):
    (finding,) = (finding for finding in result.findings if finding.code == code)
    return finding


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-P", "-m", "trainbench", *map(str, arguments)],
        capture_output=True,
        text=True,
    )


def official_complies(path, ruleset):
    from mlperf_logging.compliance_checker import mlp_compliance

    mlp_compliance.enqueued_configs.clear()  # a global, which a crash leaves behind
    checker = mlp_compliance.make_checker("training", ruleset, quiet=True, werror=False)
    try:
        return checker.check_file(str(path), f"training_{ruleset}/common.yaml")
    except Exception:  # it crashes on some broken logs, and so does not accept them
        return False


def official_score(folder, ruleset):
    """Seconds and joules, both times the factor in scaling.json."""
    from mlperf_logging.result_summarizer.result_summarizer import _compute_strong_score_standalone

    minutes, joules, _ = _compute_strong_score_standalone(
        folder.name, "box", (folder / "power").exists(), str(folder), "training", ruleset
    )
    return minutes and minutes * 60, joules


def official_accepts(root, ruleset):
    """The package checker's verdict. It rewrites scaling.json."""
    from mlperf_logging.package_checker import package_checker

    return package_checker.check_systems(
        str(root), "training", ruleset
    ) and package_checker.check_training_result_files(
        str(root), "training", ruleset, True, False, False, False, False
    )


def published(tmp_path_factory):
    """The v5.1 round, unpacked once, and what the official tools say of each set."""
    archive = SHARED / "published" / "training_v5.1.tar.xz"
    require(archive.exists(), f"needs {archive}")
    folder = shared_by_workers(tmp_path_factory) / "training_v5.1"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with tarfile.open(archive) as tar:
                tar.extractall(folder, filter="data")
    expected = json.loads(archive.with_name("training_v5.1.expected.json").read_text())
    return folder, {entry["path"]: entry for entry in expected}
