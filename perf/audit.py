"""Times `trainbench audit`.

python perf/audit.py round FOLDER [--ruleset 5.1.0] [--only SUBMITTER...]
    beside the official package checker and summarizer, which get a copy of FOLDER
python perf/audit.py large LOG [--ruleset 5.1.0] [--megabytes 1000]
    time and memory on LOG, blown up with other output, with MLLOG lines and with one long line
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from trainbench.core.files import sha256_of
from trainbench.rules.mllog import TOKEN, format_line

REPEATS = 3


class ScalePoint(NamedTuple):
    seconds: float
    peak_megabytes: float
    output: bytes


def measure(module: str, *arguments: object, cwd: Path) -> ScalePoint:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=cwd, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode not in ((0, 1) if module == "trainbench" else (0,)):
            sys.exit(f"{' '.join(command)} failed:\n{errors.read().decode()[-2000:]}")
        return ScalePoint(seconds, usage.ru_maxrss / 1024, output.read())


def audit(path: Path, ruleset: str) -> ScalePoint:
    return measure("trainbench", "audit", path, "--ruleset", ruleset, "--json", cwd=path.parent)


def digests(folder: Path) -> dict[Path, str]:
    return {path: sha256_of(path) for path in folder.rglob("*") if path.is_file()}


def side_by_side(folder: Path, ruleset: str, only: list[str], scratch: Path) -> None:
    copy = scratch / "round"
    names = only or sorted(path.parent.name for path in folder.glob("*/results"))
    submitters = [shutil.copytree(folder / name, copy / name) for name in names]
    before = digests(copy)
    audits = [audit(copy, ruleset) for _ in range(REPEATS)]
    ours = median(each.seconds for each in audits)
    print(f"{len(json.loads(audits[0].output))} result sets of {len(submitters)} submitters")
    print(f"trainbench audit   {ours:8.2f} s  {audits[0].peak_megabytes:.0f} MB")
    print(f"input unchanged    {digests(copy) == before}")
    checker = sum(
        measure("mlperf_logging.package_checker", path, "training", ruleset, cwd=scratch).seconds
        for path in submitters
    )
    print(f"package checker    {checker:8.2f} s")
    summarizer = measure(
        "mlperf_logging.result_summarizer", copy / "{*}", "training", ruleset, cwd=scratch
    ).seconds
    print(f"summarizer         {summarizer:8.2f} s")
    print(f"ratio              {(checker + summarizer) / ours:8.1f}")


def large(log: Path, ruleset: str, megabytes: int, scratch: Path) -> None:
    """Each case at half and at full size, so that growth shows."""
    stats = format_line("tracked_stats", {"loss": 3.25}, {"step": 1}, 1_700_000_000_000).encode()
    cases = {
        "other output": (b"", b"step 1000 | loss 3.25 | 1234.5 tokens/s | lr 1e-4\n", megabytes),
        "MLLOG lines": (b"", stats, megabytes),
        "one line": (b"", b"x", megabytes // 10),
        "one MLLOG line": (TOKEN, b"x", megabytes // 10),
    }
    path = scratch / "result_0.txt"
    for name, (start, filler, full_size) in cases.items():
        for size in (full_size // 2, full_size):
            with path.open("wb") as file:
                file.write(start)
                file.writelines(filler * (10**6 // len(filler)) for _ in range(size))
                file.write(b"\n" + log.read_bytes())
            seconds, memory, output = audit(path, ruleset)
            run = json.loads(output)[0]["runs"][0]
            print(
                f"{name:15}{size:6} MB {seconds:6.2f} s {memory:5.0f} MB  run: {run['seconds']} s"
            )


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("what", choices=["round", "large"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--ruleset", default="5.1.0")
    parser.add_argument("--only", nargs="+", default=[])
    parser.add_argument("--megabytes", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.what == "round":
            side_by_side(options.path, options.ruleset, options.only, Path(scratch))
        else:
            large(options.path, options.ruleset, options.megabytes, Path(scratch))


if __name__ == "__main__":
    main()
