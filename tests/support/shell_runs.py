"""Series of small shell scripts, driven in this process."""

from pathlib import Path

from trainbench import api
from trainbench.core.findings import DISTURBED

BENCHMARK = """
command: {run: bash train.sh}
target: {metric: loss, value: 1.0, direction: min}
global_batch_size: 8
runs: 3
division: open
"""
# `log KEY [VALUE [METADATA]]` prints an MLLOG line. Scripts replace `now` to change its clock.
FUNCTIONS = r"""
now() { date +%s%3N; }
log() {
    printf ':::MLLOG {"time_ms": %s, "key": "%s", "value": %s, "metadata": {%s}}\n' \
        "$(now)" "$1" "${2:-null}" '"file": "t", "lineno": 1'"${3:+, $3}"
}
evaluate() { log eval_accuracy "$1" "\"samples_count\": $2"; }
start() { log seed "$SEED"; log global_batch_size 8; evaluate 9 0; log run_start; }
finish() { sleep 0.002; evaluate 0.5 "${1:-100}"; log run_stop null '"status": "success"'; }
RUN=$TRAINBENCH_RUN_INDEX
"""
HONEST = "start; sleep 0.05; finish"


class Project:
    """A config folder with one wrapped benchmark, `shell`."""

    def __init__(self, root: Path, script=HONEST):
        self.root, self.conf = root, root / "conf"
        (self.conf / "benchmark").mkdir(parents=True)
        (self.conf / "benchmark/shell.yaml").write_text(BENCHMARK)
        self.write(script)

    def write(self, script):
        (self.conf / "train.sh").write_text(FUNCTIONS + script + "\n")

    def words(self, *overrides, out="out"):
        own = "benchmark=shell", "tracking=off", "procs_per_node=1", "launcher.clear_cache=true"
        return [*own, f"out={self.root / out}", *overrides]

    def run(self, *overrides, out="out"):
        return api.run(*self.words(*overrides, out=out), config_dirs=[self.conf])

    def attempts(self, out="out"):
        return sorted(path.name for path in (self.root / out / "attempts").glob("[0-9]*"))


def codes(result):
    """Without the disturbances, which the tests that run beside this one really cause."""
    return {finding.code for finding in result.findings} - set(DISTURBED)


def message_of(result, code):
    return next(finding.message for finding in result.findings if finding.code == code)
