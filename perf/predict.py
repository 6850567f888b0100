"""How true and how quick `predict` is.

python perf/predict.py errors [TABLE...]   fit the rows of up to 4 nodes, and predict the others,
                                           of these tables and of three simulated clusters
python perf/predict.py speed               the whole command on a table of 1,000 rows
"""

import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.step_times import CLUSTERS, held_out, simulated_rows, write_table

SIZE_COLUMNS = ("nodes", "global_batch", "step_s")


def summary(errors: list[float]) -> str:
    figures = f"median {median(errors):.1%}, mean {fmean(errors):.1%}, worst {max(errors):.0%}"
    return f"{len(errors)} rows, {figures}"


def describe(pairs: list) -> str:
    held = fmean(step.low <= true <= step.high for step, true in pairs)
    width = median(step.high / step.low for step, _ in pairs)
    errors = [abs(step.value / true - 1) for step, true in pairs]
    return f"{summary(errors)}; intervals hold {held:.0%}, with a median high/low of {width:.2f}"


def perfect_scaling(row: dict, rows: list[dict]) -> float | None:
    """The step time at the throughput per GPU of the same job on the most nodes up to four."""
    keys = [key for key in row if key not in SIZE_COLUMNS]
    small = [r for r in rows if int(r["nodes"]) <= 4 and all(r[key] == row[key] for key in keys)]
    if not (base := max(small, key=lambda r: int(r["nodes"]), default=None)):
        return None
    share, base_share = (int(r["global_batch"]) / int(r["nodes"]) for r in (row, base))
    return float(base["step_s"]) * share / base_share


def errors(scratch: Path, *paths: str) -> None:
    tables = {path: list(csv.DictReader(Path(path).read_text().splitlines())) for path in paths}
    tables |= {hardware.gpu: simulated_rows(hardware, 240) for hardware in CLUSTERS}
    for name, rows in tables.items():
        large = [row for row in rows if int(row["nodes"]) > 4]
        pairs = held_out(scratch, rows)
        print(f"{name}\n  the model: {describe(pairs)}")
        naive = [
            (perfect_scaling(row, rows), *pair) for row, pair in zip(large, pairs, strict=True)
        ]
        print("  perfect scaling:", summary([abs(a / true - 1) for a, _, true in naive if a]))
        print("  the model on those:", summary([abs(b.value / t - 1) for a, b, t in naive if a]))
        by_model = {m: held_out(scratch, rows, m) for m in sorted({row["model"] for row in large})}
        print(f"  a model left out: {describe([p for pairs in by_model.values() for p in pairs])}")
        for model, pairs in by_model.items():
            print(f"    {model}: {describe(pairs)}", flush=True)


def speed(scratch: Path) -> None:
    rows = simulated_rows(CLUSTERS[0], 1000)
    for asked in (10, 500, 990):
        table = [row | {"step_s": ""} for row in rows[:asked]] + rows[asked:]
        command = [sys.executable, "-m", "trainbench", "predict", "--json", "--from"]
        started = time.monotonic()
        path = write_table(scratch / "steps.csv", table)
        subprocess.run([*command, path], check=True, capture_output=True)
        print(f"{1000 - asked} rows fitted, {asked} predicted: {time.monotonic() - started:.1f} s")


def main() -> None:
    parts = {part.__name__: part for part in (errors, speed)}
    if not sys.argv[1:] or sys.argv[1] not in parts:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        parts[sys.argv[1]](Path(scratch), *sys.argv[2:])


if __name__ == "__main__":
    main()
