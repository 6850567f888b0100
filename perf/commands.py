"""How long every command takes, on a small input and on one of ten times the usual size.

    python perf/commands.py [FOLDER]

Runs are scripted. Ten of them sleep for 0.55 s in all, and a hundred for 50.5 s. The inputs are
kept in FOLDER, if one is given.
"""

import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(TESTS := Path(__file__).absolute().parents[1] / "tests"))

from support.nccl_output import output
from support.submissions import SYSTEM, write_set

from trainbench.scaling.study import Study

SCRIPTED = f"--config-dir {TESTS / 'support/configs'} benchmark=scripted benchmark.division=closed"
SCRIPTED += " procs_per_node=1"
POINTS = 100
# The small case and the large. STORE stands for one of 1,000 series.
COMMANDS = {
    "--help": None,
    "list": None,
    "run --dry-run": None,
    "data verify": None,
    "doctor SCRIPTED": "doctor SCRIPTED STORE",
    "run SCRIPTED runs=10": "run SCRIPTED runs=100 STORE",
    "status runs_10": "status runs_100",
    "resume runs_10": "resume runs_100",
    "cancel runs_10": "cancel runs_100",
    "audit runs_10": "audit runs_100",
    "publish COPY_10": "publish COPY_100 STORE",
    "report runs_10": "report runs_100",
    "compare runs_10 runs_10": "compare runs_100 runs_100",
    "compare RUN RUN": "compare RUN RUN STORE",
    "compare @last RUN": "compare @last:10 RUN STORE",
    "history": "history STORE",
    "history scripted --to history.html": "history scripted --last 1000 STORE",
    "rcp list": "rcp list STORE",
    "rcp show llama_tiny": "rcp show llama_tiny STORE",
    "export set_1 --ruleset 5.1 --system system.json --to NEW": None,
    "scale nodes=1,2,4 launcher=slurm --dry-run": f"scale seed=range(0,{POINTS}) --dry-run",
    "status study_3": f"status study_{POINTS}",
    "scale --from study_3 tracking=off": f"scale --from study_{POINTS} tracking=off",
    "report study_3": f"report study_{POINTS}",
    "net --from nccl_1.log tracking=off": f"net --from nccl_{POINTS}.log tracking=off",
    "bench --dry-run": f"bench micro_batch=range(1,{POINTS + 1}) --dry-run",
    "status bench": None,
    "compare bench bench": None,
    "predict --from study_3 nodes=16": f"predict --from study_{POINTS} nodes=16",
    "infer what-if inference replicas=2": None,
    "report inference": None,
}


def trainbench(line: str, folder: Path) -> tuple[float, str]:
    env = [f"MLFLOW_TRACKING_URI=sqlite:///{folder}/large.db"] * ("STORE" in line)
    line = line.replace("SCRIPTED", SCRIPTED).replace("STORE", "").replace("NEW", uuid.uuid4().hex)
    started = time.perf_counter()
    command = ["env", *env, sys.executable, "-m", "trainbench", *line.split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode > 1:
        sys.exit(f"{line}: {done.stderr}")
    return time.perf_counter() - started, done.stderr


def prepare(folder: Path) -> None:
    trainbench("rcp generate SCRIPTED out=reference", folder)
    for runs in (10, 100):
        said = trainbench(f"run SCRIPTED runs={runs} out=runs_{runs}", folder)[1]
        (folder / f"id_{runs}").write_text(said.partition("as run ")[2][:32])
        if runs == 10:
            multiply(folder / "results/mlflow.db", folder / "large.db", 1000)
    write_set(folder / "set_1")
    (folder / "system.json").write_text(json.dumps(SYSTEM))
    shutil.copytree(TESTS / "stored/inference_1", folder / "inference")
    shutil.copytree(TESTS / "stored/bench_1", folder / "bench")
    for count in (1, POINTS):
        tests = (output([f"n{i}", f"m{i}"], factor=1) for i in range(count))
        (folder / f"nccl_{count}.log").write_text("".join(tests))
    sample = Study(TESTS / "stored/study_1/scale")
    for count in (3, POINTS):  # the sample's three sizes, at so many values of another axis
        points = [sample.plan.points[i % 3] for i in range(count)]
        points = [p.replace(values=p.values | {"x": str(i // 3)}) for i, p in enumerate(points)]
        study = Study(folder / f"study_{count}", sample.plan.replace(points=points)).create()
        for index in range(count):
            study.update(index, **dict(sample.outcome(index % 3)))
        study.save_result()  # as the study's driver does


def multiply(store: Path, copy: Path, series: int) -> None:
    """Rows are copied under new ids, since publishing so many would take ten minutes."""
    with closing(sqlite3.connect(shutil.copy(store, copy))) as database, database:
        query = "SELECT run_uuid FROM tags WHERE key = 'trainbench.id'"
        database.execute(f"CREATE TEMP TABLE ours AS {query}")
        for table in ("runs", "tags", "params", "metrics", "latest_metrics"):
            names = [column[1] for column in database.execute(f"PRAGMA table_info({table})")]
            renamed = {"run_uuid": "printf('%04x', :n) || substr(run_uuid, 5)"}
            if table == "runs":  # one series a night
                renamed["start_time"] = "start_time - (:n + 1) * 86400000"
            if table == "tags":
                renamed["value"] = "iif(key = 'trainbench.id', :n || value, value)"
            columns = ", ".join(renamed.get(name, f'"{name}"') for name in names)
            rows = f"SELECT {columns} FROM {table} WHERE run_uuid IN ours"
            insert = f"INSERT OR IGNORE INTO {table} {rows}"
            database.executemany(insert, ({"n": n} for n in range(series)))


def seconds_of(line: str, folder: Path) -> float:
    """The best of three."""
    times = []
    for _ in range(3):
        ready = line.replace("RUN", (folder / "id_10").read_text())
        for runs in (100, 10):  # a series that has not been published yet
            if f"COPY_{runs}" in ready:
                made = uuid.uuid4().hex
                trainbench(f"run SCRIPTED runs={runs} tracking=off out={made}", folder)
                ready = ready.replace(f"COPY_{runs}", made)
        times.append(trainbench(ready, folder)[0])
        if times[-1] > 5:
            break
    return min(times)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(next(iter(sys.argv[1:]), scratch)).absolute()).mkdir(exist_ok=True)
        if not (folder / f"study_{POINTS}").exists():
            prepare(folder)
        for small, large in COMMANDS.items():
            times = [
                f"{seconds_of(line, folder):6.2f} s" if line else " " * 8 for line in (small, large)
            ]
            print(*times, small, flush=True)


if __name__ == "__main__":
    main()
