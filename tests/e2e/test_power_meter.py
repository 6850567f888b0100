"""A site's power meter around the runs of a series. The meters here are shell scripts."""

import signal
from contextlib import suppress

import psutil
import pytest
import yaml
from support import SCRIPTED

# Like MLCommons' example scripts, it goes into the background and writes MLLOG files itself.
WRITES_FILES = """
(while :; do
  fields="\\"time_ms\\": $(date +%s%3N), \\"metadata\\": {}"
  echo ":::MLLOG {$fields, \\"key\\": \\"power_reading\\", \\"value\\": 700}"
  sleep 0.05
done > $TRAINBENCH_POWER_DIR/node_0.txt) &
echo $! > meter.pid
"""
PER_JOB = 'while :; do echo "$TRAINBENCH_HOSTS 1000"; echo sw_0 100; echo noise; sleep 0.05; done'


def words_for(cli, **meter):
    (cli.cwd / "site/launcher").mkdir(parents=True)
    launcher = {"kind": "local", "power": {"timeout_s": 1} | meter}
    (cli.cwd / "site/launcher/metered.yaml").write_text(yaml.safe_dump(launcher))
    return "run", *SCRIPTED, "--config-dir", "site", "launcher=metered", "runs=1"


def run_with(cli, **meter):
    done = cli(*words_for(cli, **meter), TAKES=0.3)
    result = cli.result()
    (run,) = result["runs"]
    assert run["converged"] and list(cli.attempts()) == ["0.1"]
    if (pid_file := cli.cwd / "meter.pid").exists():
        assert not psutil.pid_exists(int(pid_file.read_text()))
    messages = " ".join(f["message"] for f in result["findings"] if f["code"] == "power")
    if watts := run["energy_joules"] and run["energy_joules"] / run["seconds"]:
        assert f"a mean of {watts:,.0f} W" in done.stdout
    else:
        assert "power/result_0: " in done.stderr
    return watts, messages


def test_one_meter_reads_every_node_and_switch(cli):
    watts, messages = run_with(cli, start=PER_JOB, per="job", conversion_eff=0.9, switch_watts=[50])
    assert watts == pytest.approx(0.9 * (1000 + 100) + 50)
    assert "rules want at least 60" in messages
    names = sorted(path.name for path in (cli.cwd / "out/power/result_0").iterdir())
    assert names == ["node_0.txt", "sw_0.txt", "sw_1.txt"]


def test_a_meter_in_the_background_is_stopped_by_its_own_command(cli):
    watts, _ = run_with(cli, start=WRITES_FILES, stop="kill $(cat meter.pid); touch stopped")
    assert watts == pytest.approx(700) and (cli.cwd / "stopped").exists()


@pytest.mark.parametrize(
    ("meter", "words"),
    [
        ({"start": "echo no BMC; exit 7"}, "exited with code 7. Its last output: no BMC"),
        ({"start": "trap '' TERM; echo $$ > meter.pid; exec sleep 99"}, "ignored SIGTERM"),
        ({"start": "true", "stop": "echo $$ > meter.pid; exec sleep 99"}, "did not stop"),
    ],
)
def test_a_meter_that_fails_or_hangs_is_a_finding_and_is_ended(cli, meter, words):
    watts, messages = run_with(cli, **meter)
    assert watts is None and words in messages and "node_0 has no readings" in messages


def test_a_line_per_power_supply_gives_no_energy(cli):
    watts, messages = run_with(cli, start="while :; do echo 3000; echo 5000; sleep 0.05; done")
    assert watts is None and "several readings at once" in messages


@pytest.mark.parametrize("signalled", ["driver", "every process"])
def test_the_stop_command_runs_when_the_job_is_cancelled(cli, signalled):
    """Slurm cancels a job by sending SIGTERM to all of its processes."""
    words = words_for(cli, start=WRITES_FILES, stop="sleep 0.2; echo once >> stopped")
    driver = cli.start(*words, "launcher.env.TAKES=99")
    cli.await_line("0.1", "under way")
    others = psutil.Process(driver.pid).children(recursive=True)
    driver.send_signal(signal.SIGTERM)
    for process in others if signalled == "every process" else ():
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    driver.communicate()
    assert (cli.cwd / "stopped").read_text() == "once\n"
    with suppress(psutil.NoSuchProcess):  # it may still have to be reaped
        meter = psutil.Process(int((cli.cwd / "meter.pid").read_text()))
        assert meter.status() == psutil.STATUS_ZOMBIE
