"""How long `infer quick` takes against a real server, and how exact it is against known delays.

python perf/quick_sweep.py exact
python perf/quick_sweep.py time 'llama-server -m MODEL.gguf --port {port} --parallel 8' [OVERRIDES]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from trainbench.inference.quick.job import QuickSweep
from trainbench.inference.quick.result import Point

SERVER = Path(__file__).absolute().parents[1] / "tests/support/inference_configs/scripted_server.py"
TTFT, TPOT, TOKENS = 0.4, 0.1, 8
SLOW_EVERY = 13  # these take twice as long, which shows in p95 and p99 and not in p90


def sweep(serve: str, *overrides: str) -> tuple[float, list[Point]]:
    with tempfile.TemporaryDirectory() as scratch:
        words = ["infer", "quick", "system=endpoint", f"system.serve={serve}", *overrides]
        started = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "trainbench", *words, "out=out"], cwd=scratch, check=True
        )
        seconds = time.perf_counter() - started
        return seconds, QuickSweep(Path(scratch, "out")).result().curves[0].points


def exact() -> None:
    known = {"ttft": TTFT, "tpot": TPOT, "itl": TPOT, "latency": TTFT + (TOKENS - 1) * TPOT}
    serve = (
        f"{sys.executable} {SERVER} {{port}} --ttft {TTFT} --tpot {TPOT} --slow-every {SLOW_EVERY}"
    )
    for loads in ("concurrency=16,32", "qps=15,30"):
        for point in sweep(serve, loads, f"traffic.output_tokens={TOKENS}", "tracking=off")[1]:
            errors = {
                f"{name} {rank}": seconds / known[name] / (2 if rank in ("p95", "p99") else 1) - 1
                for name, ranks in point.percentiles.items()
                for rank, seconds in ranks.items()
            }
            worst = max(errors, key=lambda name: abs(errors[name]))
            print(f"{point.name}: the worst of {len(errors)} is {worst}, {errors[worst]:+.2%}")


if __name__ == "__main__":
    if sys.argv[1] == "exact":
        exact()
    else:
        keys = ["concurrency=1,2,4,8", "system.extra.ignore_eos=true", *sys.argv[3:]]
        seconds, _ = sweep(sys.argv[2], *keys)
        print(f"four concurrencies, with the server's start and publishing: {seconds:.1f} s")
