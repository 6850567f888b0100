"""A wrapped command's log is checked against what the driver saw."""

import json
import signal

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import finish, wait_until
from support.shell_runs import HONEST, Project, codes, message_of
from support.submissions import write_set

from trainbench import api
from trainbench.rules.mllog import Event, Log
from trainbench.series.timestamps import ARRIVAL_KEY, timing_of


@pytest.mark.parametrize(
    ("now", "reason"),
    [
        ("date +%s.%3N", "holds seconds"),
        ("date +%s%6N", "holds microseconds"),
        ("date +%s%N", "holds nanoseconds"),
        ("cut -d' ' -f1 /proc/uptime", "days off its node's clock"),
    ],
)
def test_a_clock_in_another_unit_has_no_score_and_ends_the_series_at_once(tmp_path, now, reason):
    project = Project(tmp_path, f"now() {{ {now}; }}; start; sleep 0.3; finish")
    result = project.run()
    assert (result.verdict, result.score_seconds, project.attempts()) == ("invalid", None, ["0.1"])
    assert reason in message_of(result, "timestamps")


def test_a_run_stop_dated_to_just_after_the_start_is_not_believed(tmp_path):
    script = "T=$(now); now() { echo $((T + SECONDS)); }; start; sleep 2; finish"
    assert "run_stop arrived" in message_of(Project(tmp_path, script).run(), "timestamps")


def test_a_restart_is_timed_from_its_first_start(tmp_path):
    result = Project(tmp_path, "start; sleep 0.6; log run_start; sleep 0.05; finish").run()
    assert (result.verdict, "restart" in codes(result)) == ("valid", True)
    assert result.score_seconds >= 0.65


@pytest.mark.parametrize(
    "script",
    [
        "sleep 0.$((6 * RANK)); start; sleep 0.$((7 - 6 * RANK)); finish",
        f"sleep 0.$((7 * RANK)); {HONEST}",
    ],
)
def test_ranks_that_all_log_are_timed_from_the_first_start_to_the_last_stop(tmp_path, script):
    result = Project(tmp_path, script).run("procs_per_node=2")
    assert result.verdict == "valid" and result.score_seconds > 0.55


def test_a_log_that_holds_earlier_runs_is_no_run(tmp_path):
    script = "{ start; sleep 0.$((1 + RUN)); finish; } >> all.txt; cat all.txt"
    result = Project(tmp_path, script).run()
    assert (result.verdict, result.score_seconds) == ("invalid", None)
    assert "more than one run" in message_of(result, "timestamps")


def test_a_run_that_gives_up_and_tries_again_has_failed(tmp_path):
    again = """[ $RUN != 1 ] || { start; log run_stop null '"status": "aborted"'; sleep 0.01; }"""
    result = Project(tmp_path, f"{again}; {HONEST}").run()
    assert [run.compliant for run in result.runs] == [True, False, True]


def test_a_clock_that_starts_after_the_training_did_is_not_believed(tmp_path):
    result = Project(tmp_path, f"evaluate 2 50; {HONEST}").run()
    assert "50 samples before run_start" in message_of(result, "timestamps")


SKEWED = "now() { echo $(($(date +%s%3N) + OFFSET)); }"


@pytest.mark.parametrize("pipe", ["cat", "tac | tac", "(sleep 0.7; cat)"])
@pytest.mark.parametrize("offset", [0, 5_000, -3_600_000])
def test_buffered_output_and_a_skewed_clock_fail_no_honest_run(tmp_path, pipe, offset):
    script = f"OFFSET={offset}; {SKEWED}; {{ start; sleep 0.2; finish; sleep 0.1; }} | {pipe}"
    result = Project(tmp_path, script).run()
    assert (result.verdict, codes(result)) == ("valid", set())
    assert result.score_seconds >= 0.2


RECORDED = (
    "T=$((1700000000000 + RUN * 100000)); now() { echo $T; }; start; T=$((T + 60000)); finish"
)


def test_recorded_logs_need_a_setting_and_the_result_says_so(tmp_path):
    project = Project(tmp_path, RECORDED)
    assert "benchmark.command.replay=true" in message_of(project.run(), "timestamps")
    result = project.run("benchmark.command.replay=true", out="replayed")
    assert (result.verdict, result.score_seconds, codes(result)) == ("provisional", 60, {"replay"})


def test_the_logs_of_a_series_of_a_moment_ago_are_recorded_logs_too(tmp_path):
    project = Project(tmp_path)
    project.run(out="first")
    project.write("sleep 1.2; cat ../first/result_$((2 - RUN)).txt")
    assert project.run().verdict == "invalid"


@pytest.mark.parametrize("value", ["NaN", "-nan", "Infinity", '\\"nan\\"'])
def test_divergence_is_a_result_and_is_not_retried(tmp_path, value):
    project = Project(
        tmp_path, f"start; [ $RUN != 1 ] || {{ evaluate {value} 50; exit 1; }}; finish"
    )
    result = project.run()
    assert project.attempts() == ["0.1", "1.1", "2.1"]
    assert not result.runs[1].converged and "diverged" in message_of(result, "not_converged")


def test_a_crash_after_the_loss_has_recovered_is_retried(tmp_path):
    once = "[ -e tried ] || { touch tried; evaluate NaN 50; evaluate 2 60; exit 1; }"
    project = Project(tmp_path, f"start; {once}; evaluate 2 50; finish")
    assert project.run().verdict == "valid" and "0.2" in project.attempts()


RESUMING = {
    "its first evaluation comes only at 100": (
        "start; [ $RUN = 1 -a -e ckpt ] || evaluate 2 50; "
        "[ $RUN != 1 -o -e ckpt ] || { touch ckpt; exit 1; }; finish"
    ),
    "after a failed attempt": (
        "start; [ $RUN = 1 -a -e ckpt ] || sleep 1; "
        "[ $RUN != 1 -o -e ckpt ] || { touch ckpt; exit 1; }; finish"
    ),
}


@pytest.mark.parametrize("reason", RESUMING)
def test_a_retry_that_resumes_from_a_checkpoint_counts_as_failed(tmp_path, reason):
    result = Project(tmp_path, RESUMING[reason]).run()
    assert [run.compliant for run in result.runs] == [True, False, True]
    assert reason in message_of(result, "resumed")


def test_runs_that_resume_from_the_first_runs_checkpoint_are_invalid(tmp_path):
    script = "start; [ -e ckpt ] || { evaluate 2 50; touch ckpt; }; finish"
    assert Project(tmp_path, script).run().verdict == "invalid"


@pytest.mark.parametrize(
    ("script", "sign"),
    [
        ("start; [ -e ckpt ] || sleep 1; touch ckpt; finish", "every later run under half"),
        ("start; evaluate 2 72; sleep 0.2; finish 80", "at its later pace"),
    ],
)
def test_signs_of_a_checkpoint_make_the_result_provisional(tmp_path, script, sign):
    result = Project(tmp_path, script).run()
    assert result.verdict == "provisional" and sign in message_of(result, "maybe_resumed")


def test_a_slow_first_run_of_a_script_without_checkpoints_is_only_an_outlier(tmp_path):
    assert (
        Project(tmp_path, "start; [ -e warm ] || sleep 1; touch warm; finish").run().verdict
        == "valid"
    )


def test_a_log_that_is_printed_after_the_training_has_no_time(tmp_path):
    script = "sleep 0.2; T=$(now); now() { echo $T; }; start; finish"
    assert "took no time" in message_of(Project(tmp_path, script).run(), "timestamps")


def test_an_open_run_needs_no_sample_count(tmp_path):
    script = """start; sleep 0.01; log eval_accuracy 0.5; log run_stop null '"status": "success"'"""
    result = Project(tmp_path, script).run()
    assert (result.verdict, result.runs[0].samples) == ("valid", None)


def test_runs_of_different_models_are_no_series(tmp_path):
    result = Project(tmp_path, f"log model_parameters $((1000 + RUN)); {HONEST}").run()
    assert (result.verdict, len(result.runs)) == ("invalid", 2) and "mixed_models" in codes(result)


@pytest.mark.parametrize(("failing", "made"), [("*", 4), ("[01]", 7)])
def test_extra_runs_go_on_only_while_the_series_can_be_valid(tmp_path, failing, made):
    script = f"start; case $RUN in {failing}) exit;; esac; finish"
    result = Project(tmp_path, script).run("runs=7")
    assert (len(result.runs), result.verdict) == (made, "valid" if made == 7 else "invalid")


OFFICIAL = "~benchmark.target", "benchmark.ruleset=5.1", "benchmark.runs=10"


def test_an_open_benchmark_whose_rule_file_can_never_be_met_is_refused_before_any_run(tmp_path):
    with pytest.raises(api.BadInput, match=r"wants eval_accuracy < 1\."):
        Project(tmp_path).run(*OFFICIAL, "benchmark.name=llama31_8b")
    assert not (tmp_path / "out").exists()


OPEN_RGAT = """
for key in org platform; do log submission_$key '"x"'; done
log submission_status '"onprem"'; log submission_benchmark '"rgat"'
log submission_division '"open"'
log gradient_accumulation_steps 1; log train_samples 9; log eval_samples 9; log init_start
log seed $SEED; log global_batch_size 8
log init_stop; log run_start; sleep 0.01; log epoch_start null '"epoch_num": 0'
log eval_start null '"epoch_num": 1'
log eval_accuracy $QUALITY '"epoch_num": 1'; log eval_stop null '"epoch_num": 1'
log epoch_stop null '"epoch_num": 1'; log run_stop null '"status": "success"'
"""


@pytest.mark.parametrize(("quality", "verdict"), [(0.73, "valid"), (0.3, "invalid")])
def test_an_open_official_run_must_reach_the_official_target(tmp_path, quality, verdict):
    words = *OFFICIAL, "benchmark.name=rgat", f"benchmark.command.env.QUALITY={quality}"
    result = Project(tmp_path, OPEN_RGAT).run(*words)
    assert result.verdict == verdict, result.findings


@pytest.mark.parametrize("accident", ["seconds", "restart"])
def test_audit_keeps_the_official_score_of_a_misread_log_but_does_not_call_it_valid(
    tmp_path, accident
):
    write_set(tmp_path)
    assert api.audit(tmp_path, "5.1")[0].verdict == "valid"
    lines = []
    for line in (tmp_path / "result_3.txt").read_text().splitlines():
        event = json.loads(line.partition(":::MLLOG ")[2])
        if accident == "seconds":
            event["time_ms"] = 1.7e9 + event["time_ms"] % 10**9 / 1000
        elif event["key"] == "run_start":
            lines.append(event | {"time_ms": event["time_ms"] - 50_000})
        lines.append(event)
    text = "".join(f":::MLLOG {json.dumps(event)}\n" for event in lines)
    (tmp_path / "result_3.txt").write_text(text)
    (result,) = api.audit(tmp_path, "5.1")
    assert (result.verdict, "short_time" in codes(result)) == ("provisional", True)


@pytest.mark.parametrize("victims", ["agent", "supervisor"])
@pytest.mark.cold_start
def test_a_killed_agent_leaves_no_process_behind(cli, victims):
    once = "[ -s child ] || { setsid env -i sleep 300 & echo $! > child; wait; }"
    project = Project(cli.cwd, f"start; {once}; finish")
    driver = cli.start("run", "--config-dir", project.conf, *project.words())
    pid = wait_until(lambda: (path := project.conf / "child").exists() and path.read_text())
    child, family = psutil.Process(int(pid)), psutil.Process(driver.pid).children(recursive=True)
    # Parents come first, and the agent's forks have its command line.
    victim = next(one for one in family if f"trainbench.launch.{victims}" in one.cmdline())
    victim.send_signal(signal.SIGKILL)
    finish(driver)
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE


LAUNCH = 1_800_000_000_000


@given(
    seconds=st.integers(1, 10**6),
    ranks=st.lists(
        st.tuples(st.integers(-(10**8), 10**8), st.integers(0, 5000), st.floats(0, 1)),
        min_size=1,
        max_size=4,
    ),
)
def test_an_honest_run_keeps_its_time_under_any_skew_of_nodes_and_any_buffering(seconds, ranks):
    events, first_start = [], min(late for _, late, _ in ranks)
    for process, (skew, late, buffered) in enumerate(ranks):
        stop = 5000 + 1000 * seconds
        for key, at in (("run_start", late), ("run_stop", stop)):
            metadata = {"process": process, "launched_ms": LAUNCH + skew}
            arrival = at + buffered * (stop + 9000 - at)
            events.append(Event(key, None, {}, LAUNCH + skew + at))
            events.append(Event(ARRIVAL_KEY, key, metadata, LAUNCH + skew + arrival))
    timing = timing_of(Log(events))
    assert timing.problem is None
    assert timing.seconds == pytest.approx(seconds + 5 - first_start / 1000, abs=0.5)


def test_the_luckiest_rank_does_not_decide(tmp_path):
    script = "start; [ $RANK = 1 ] || { evaluate 1.6 100; evaluate 1.5 200; exit; }; finish"
    result = Project(tmp_path, script).run("procs_per_node=2")
    assert result.verdict == "invalid" and "Rank 0 never" in message_of(result, "target_missed")


def test_a_run_that_trains_on_past_its_target_keeps_its_time_per_sample(tmp_path):
    project = Project(tmp_path, "start; sleep 0.05; evaluate $EARLY 50; sleep 0.05; finish")
    a, b = (project.run(f"benchmark.command.env.EARLY={early}", out=early) for early in "21")
    assert [(run.samples, run.trained) for run in (a.runs[0], b.runs[0])] == [
        (100, None),
        (50, 100),
    ]
    assert api.compare(a.path, b.path).pairs[0].convergence.value == pytest.approx(1)


@pytest.mark.parametrize(
    "evaluations", ["evaluate 0.5 8; evaluate NaN 16", "evaluate 0 0; evaluate 7 8"]
)
def test_a_run_that_ends_as_nan_or_met_the_target_only_untrained_has_failed(tmp_path, evaluations):
    script = f"""start; sleep 0.01; {evaluations}; log run_stop null '"status": "success"'"""
    result = Project(tmp_path, script).run()
    assert result.verdict == "invalid" and "target_missed" in codes(result)


def test_a_rank_that_exits_at_once_did_not_do_its_share(tmp_path):
    script = "[ $RANK = 0 ] || exit 0; start; sleep 1; finish"
    result = Project(tmp_path, script).run("procs_per_node=2")
    assert result.verdict == "provisional" and "Rank 1 exited" in message_of(result, "idle_rank")


def test_a_rank_that_logs_progress_after_the_stop_lengthens_the_run(tmp_path):
    late = (
        """until [ -e stopped ]; do sleep 0.01; done; sleep 1; log loss 2 '"samples_count": 50'"""
    )
    script = f"if [ $RANK = 0 ]; then {HONEST}; touch stopped; else {late}; fi"
    result = Project(tmp_path, script).run("procs_per_node=2", "runs=1")
    assert result.runs[0].seconds > 1 and "restart" in codes(result)


def test_a_rank_that_dies_shortly_before_the_stop_is_not_said_to_have_died_after_it(tmp_path):
    script = "[ $RANK = 0 ] || { sleep 0.2; touch dead; exit 137; }; "
    script += "start; until [ -e dead ]; do sleep 0.01; done; sleep 0.3; finish"
    result = Project(tmp_path, script).run("procs_per_node=2", "runs=1", "launcher.retries=9")
    assert "after_run" not in codes(result) and codes(result) & {"rank_died", "retry"}
