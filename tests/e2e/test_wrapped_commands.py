"""Benchmarks that wrap a command."""

import json
import re
import shlex

import pytest
from support import SCRIPTED, codes_of

from trainbench.config.compose import compose
from trainbench.core.errors import BadInput

TORCHRUN = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE NODE_RANK NNODES MASTER_ADDR NPROC_PER_NODE"


def told(cli):
    text = (cli.cwd / "out/attempts/0.1/output.log").read_text()
    return {int(rank): json.loads(env) for rank, env in re.findall(r"(\d+): told (\{.*\}) ", text)}


@pytest.mark.parametrize(("per", "processes"), [("rank", 3), ("node", 1)])
def test_a_command_gets_torchruns_variables_and_its_words_as_text(cli, per, processes):
    run = """benchmark.command.run=python scripted.py '$(touch pwned)' "a  b" ${HOME}"""
    cli(
        "run",
        *SCRIPTED,
        run,
        f"benchmark.command.per={per}",
        "procs_per_node=3",
        TELL=TORCHRUN,
        RANK=77,
    )
    assert sorted(told(cli)) == list(range(processes))
    last = str(processes - 1)
    expected = [last, last, str(processes), str(processes), "0", "1", "127.0.0.1", "3"]
    assert list(told(cli)[processes - 1].values()) == expected
    output = (cli.cwd / "out/attempts/0.1/output.log").read_text()
    assert "['$(touch pwned)', 'a  b', '${HOME}']" in output


@pytest.mark.parametrize(
    ("play", "converged", "code"),
    [
        ("late_crash", True, "after_run"),
        ("abort", False, "failed_run"),
        ("lie", False, "target_missed"),
        ("quit", False, "not_converged"),
        ("hang", False, "not_converged"),
    ],
)
def test_the_log_decides_and_no_such_run_is_retried(cli, play, converged, code):
    cli("run", *SCRIPTED, "benchmark.command.time_limit_s=3", PLAY=f"ok,{play},ok")
    result = cli.result()
    assert (result["verdict"], result["runs"][1]["converged"]) == ("valid", converged)
    assert code in codes_of(result)
    assert list(cli.attempts()) == ["0.1", "1.1", "2.1"]


def test_a_crash_is_retried_a_bounded_number_of_times_and_blamed(cli):
    done = cli("run", *SCRIPTED, PLAY="ok,crash", code=3)
    assert re.search(r"Run 1 failed 3 times. Rank 1 on node \S+ exited with code 1", done.stderr)
    assert "it broke here" in done.stderr
    assert list(cli.attempts()) == ["0.1", "1.1", "1.2", "1.3"]


def test_a_command_that_logs_nothing_or_does_not_exist_is_bad_input(cli):
    assert "logged no run_start" in cli("run", *SCRIPTED, PLAY="mute", code=2).stderr
    done = cli("run", *SCRIPTED, "benchmark.command.run=pyton x", "out=b", code=2)
    assert "Cannot start pyton" in done.stderr


def shell(script):
    return f"benchmark.command.run=bash -c {shlex.quote(script)}"


def test_output_is_read_to_its_end_through_a_slow_filter_that_glues_lines(cli):
    glue = 'while read -r line; do sleep 0.1; printf "%s and more" "$line"; done'
    cli("run", *SCRIPTED, shell(f"exec > >({glue}); python scripted.py"), "runs=1")
    assert cli.result()["runs"][0]["converged"]


def test_what_a_run_leaves_behind_is_ended_and_a_hooks_daemon_is_not(cli):
    note = f"setsid sleep 300 >/dev/null 2>&1 & echo $! >> {cli.cwd}/"
    alive = f"for p in $(cat {cli.cwd}/{{left,daemon}}); do "
    alive += "grep -qa sleep /proc/$p/cmdline && echo alive $p; done; true"
    hooks = f"launcher.before_run={note}daemon", f"launcher.after_run=sleep 0.5; {alive}"
    cli("run", *SCRIPTED, shell(f"{note}left; python scripted.py"), *hooks, "runs=1")
    output = (cli.cwd / "out/attempts/0.1/output.log").read_text()
    assert re.findall(r"alive (\d+)", output) == (cli.cwd / "daemon").read_text().split()


def test_a_command_that_lingers_is_ended_and_one_that_hangs_before_its_clock_is_retried(cli):
    cli(
        "run",
        *SCRIPTED,
        shell("python scripted.py; sleep 999"),
        "benchmark.command.linger_s=0.5",
        "runs=1",
    )
    assert cli.result()["runs"][0]["converged"]
    words = shell("sleep 999"), "benchmark.command.time_limit_s=0.5", "launcher.retries=1"
    assert "failed 2 times" in cli("run", *SCRIPTED, *words, "out=b", code=3).stderr


def test_logs_that_break_the_rules_are_reported_at_once_and_end_the_series(cli):
    official = (
        "~benchmark.target",
        "benchmark.ruleset=5.1",
        "benchmark.name=llama31_8b",
        "benchmark.runs=10",
        "benchmark.division=closed",
    )
    done = cli("run", *SCRIPTED, *official, code=1)
    assert "submission_org" in done.stderr
    assert list(cli.attempts()) == ["0.1", "1.1"]


def test_a_command_that_ignores_its_seed_is_invalid_in_the_closed_division(cli):
    cli("run", *SCRIPTED, "benchmark.division=closed", FIXED_SEED=7, code=1)
    assert "seed" in codes_of(cli.result())


OFFICIAL = """
name: llama31_405b
ruleset: 5.1
command: {run: bash run.sh, env_file: config_big.sh}
hyperparameters:
  global_batch_size: $GBS
  opt_learning_rate_warmup_steps: $WARMUP
  opt_learning_rate_decay_steps: ${DECAY}
"""


@pytest.fixture
def submitter(tmp_path):
    (tmp_path / "benchmark").mkdir()
    (tmp_path / "benchmark/big.yaml").write_text(OFFICIAL)
    (tmp_path / "common.sh").write_text("export DGXNGPU=8\nexport NOTE='two\nlines'")
    (tmp_path / "config_big.sh").write_text(
        'source "$(dirname "${BASH_SOURCE[0]}")/common.sh"\n'
        "export DGXNNODES=63 WARMUP=9143 DECAY=${DECAY:-1200000}\n"
        "export MOE_TOKEN_DISPATCHER_TYPE=alltoall GBS=$((DGXNNODES * 16))\n"
    )
    return tmp_path


def test_variables_come_from_a_config_sh(submitter, monkeypatch):
    monkeypatch.setenv("DECAY", "5")
    config = compose(["benchmark=big"], [submitter])
    assert (config.nodes, config.procs_per_node, config.benchmark.runs) == (63, 8, 3)
    assert config.benchmark.global_batch_size == 1008
    env = config.benchmark.command.env
    assert set(env) == {
        "DGXNGPU",
        "NOTE",
        "DGXNNODES",
        "WARMUP",
        "DECAY",
        "GBS",
        "MOE_TOKEN_DISPATCHER_TYPE",
    }
    assert (env["DECAY"], env["NOTE"]) == ("5", "two\nlines")


@pytest.mark.parametrize(
    ("text", "message"),
    [("export A=1\r\n", "Windows line ends"), ("source gone.sh", "gone.sh"), ("A=1", "GBS")],
)
def test_a_broken_config_sh_is_named(submitter, text, message):
    (submitter / "config_big.sh").write_bytes(text.encode())
    with pytest.raises(BadInput, match=message):
        compose(["benchmark=big"], [submitter])


def test_hyperparameters_are_checked_before_the_queue(cli, submitter):
    words = "run", "--config-dir", submitter, "benchmark=big", "launcher=slurm"
    assert "1362286" in cli(*words, code=2).stderr.replace(",", "")
    done = cli(*words, "--dry-run", DECAY=1362286)
    assert "RCP table (official" in done.stderr and "#SBATCH --nodes=63" in done.stdout
    cli(*words, "--dry-run", "benchmark.division=open")
    misspelt = cli(*words, "benchmark.hyperparameters.opt_adamw_beta2=0.5", code=2)
    assert "Did you mean opt_adamw_beta_2?" in misspelt.stderr
