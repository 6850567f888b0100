"""Prints the log of a run without training. These variables, in capitals, say how it behaves.

hold   run indices that wait, after run_start, for as long as the file hold_file exists
takes  seconds that each run takes, beyond a moment
play   per run: ok, abort, lie, quit, crash, late_crash, hang, mute
"""

import json
import os
import sys
import time
from pathlib import Path


def fault(name, default=""):
    """A variable that stands for bad luck. It is read in a way that trainbench does not pin."""
    return os.environ.copy().get(name.upper(), default)


run, rank = int(os.environ["TRAINBENCH_RUN_INDEX"]), int(os.environ["RANK"])
plays = fault("play", "ok").split(",")
play = plays[run % len(plays)]


def log(key, value=None, **metadata):
    if rank == 0:
        fields = {"time_ms": time.time_ns() // 10**6, "key": key, "value": value}
        print(":::MLLOG", json.dumps(fields | {"metadata": {"file": "s", "lineno": 1} | metadata}))


print(
    "told",
    json.dumps({n: os.environ.copy().get(n) for n in fault("tell").split()}),
    sys.argv[1:],
)
if play == "mute":
    sys.exit()
log("seed", int(os.environ.get("FIXED_SEED", os.environ["SEED"])))
log("global_batch_size", int(os.environ["TRAINBENCH_GLOBAL_BATCH_SIZE"]))
log("eval_accuracy", 9.0, samples_count=0)
log("run_start")
print("under way")
while str(run) in fault("hold").split(",") and Path(fault("hold_file")).exists():
    time.sleep(0.05)
time.sleep(3600 if play == "hang" else float(os.environ.get("TAKES", 0)) + 0.01 * (run + 1))
if play in ("quit", "crash"):
    sys.exit("it broke here" if play == "crash" and rank == 1 else 0)
samples = int(fault("samples", 100)) + run % 3
log("eval_accuracy", 2.0 if play in ("abort", "lie") else 0.5, samples_count=samples)
log("run_stop", status="aborted" if play == "abort" else "success")
sys.exit(1 if play == "late_crash" and rank == 0 else 0)
