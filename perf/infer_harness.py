"""The highest Server rate of a system that does nothing: on bare LoadGen, and in the harness.

python perf/infer_harness.py
"""

import multiprocessing
import os
import resource
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import mlperf_loadgen as lg

from trainbench.config.inference import Limit, System, Traffic
from trainbench.inference.loadgen.harness import run
from trainbench.inference.loadgen.logs import SUMMARY, read_summary
from trainbench.inference.loadgen.protocol import LoadTest
from trainbench.inference.loadgen.slo import find_max_qps

BOUND_MS, SECONDS, SAMPLES = 50, 2, 256


class Nothing:
    def predict(self, inputs: list[str]) -> list[int]:
        return [0] * len(inputs)


def bare(coalesce: bool, qps: float, folder: Path) -> None:
    def issue(ids: list[int], _: list[int]) -> None:
        lg.QuerySamplesComplete([lg.QuerySampleResponse(id_, 0, 0) for id_ in ids])

    settings, logging = lg.TestSettings(), lg.LogSettings()
    settings.scenario, settings.mode = lg.TestScenario.Server, lg.TestMode.PerformanceOnly
    settings.server_target_qps, settings.server_coalesce_queries = qps, coalesce
    settings.server_target_latency_ns, settings.min_duration_ms = BOUND_MS * 10**6, SECONDS * 1000
    logging.log_output.outdir, logging.enable_trace = str(folder), False
    system = lg.ConstructFastSUT(issue, lambda: None)
    library = lg.ConstructQSL(SAMPLES, SAMPLES, lambda _: None, lambda _: None)
    lg.StartTestWithLogSettings(system, library, settings, logging, str(folder / "audit.config"))


def harness(qps: float, folder: Path) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    test = LoadTest(
        kind="server",
        system=System(_target_="__main__.Nothing", max_batch=4096),
        traffic=Traffic(samples=SAMPLES),
        limit=Limit(latency_ms=BOUND_MS),
        qps=qps,
        duration_s=SECONDS,
    )
    (folder / SUMMARY).write_text(run(test).logs[SUMMARY])


def measure(name: str, test: Callable[[float, Path], None]) -> float:
    cpu_per_query = {}

    def probe(qps: float) -> str:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        with tempfile.TemporaryDirectory() as folder:
            process = multiprocessing.get_context("fork").Process(
                target=test, args=(qps, Path(folder))
            )
            process.start()
            process.join()
            spent = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
            cpu_per_query[qps] = spent / (qps * SECONDS)
            return "pass" if read_summary(Path(folder, SUMMARY)).valid else "fail"

    peak = find_max_qps(probe, 200_000, resolution=1.1) or 0
    cpu = cpu_per_query[peak or 200_000] * 1e6
    print(f"{name:<40}{peak:>12,.0f} queries/s {cpu:6.1f} CPU us a query", flush=True)
    return peak


def main() -> None:
    print(f"p99 <= {BOUND_MS} ms, {SECONDS} s a test, as judged by LoadGen")
    plain = measure("bare LoadGen", partial(bare, False))
    coalesced = measure("bare LoadGen, late queries coalesced", partial(bare, True))
    ours = measure("trainbench", harness)
    if plain and coalesced:
        print(f"trainbench reaches {ours / plain:.2f} and {ours / coalesced:.2f} times those rates")


if __name__ == "__main__":
    main()
