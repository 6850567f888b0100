"""The only importer of LoadGen."""

import ctypes
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mlperf_loadgen as lg
import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from trainbench.inference.loadgen.protocol import LoadTest
from trainbench.inference.loadgen.request_log import Sink, Tokens

SCENARIOS = {
    "accuracy": "Offline",
    "offline": "Offline",
    "server": "Server",
    "single_stream": "SingleStream",
    "multi_stream": "MultiStream",
}
OFFLINE_SAMPLES = 24_576
UNBOUNDED_S = 10**6
HEADROOM = 4  # a stream's queries are made beforehand, and must not run out
MARGIN = 1.15  # by which a stream of whole passes is planned to outlast its duration


class LoadGen(Sink):
    """One test. A process may hold only one, since LoadGen reads its own rules only once."""

    def __init__(self, trial: LoadTest, samples: int, has_tokens: bool) -> None:
        self._samples, self._loaded = samples, min(samples, trial.system.loaded_samples or samples)
        self._logs_answers = trial.kind == "accuracy"
        # With tokens LoadGen judges TTFT and TPOT in place of the whole latency.
        bounds_tokens = trial.kind == "server" and trial.limit.seconds.keys() != {"latency"}
        self._with_tokens = has_tokens and (trial.kind == "offline" or bounds_tokens)
        self._is_offline = trial.kind == "offline"
        self.settings = _settings_of(trial, samples)
        self.settings.use_token_latencies = self._with_tokens
        if trial.kind == "server":
            self.schedule = _arrange_arrivals(self.settings, trial, self._loaded)

    def run(
        self,
        issue: Callable[[list[int], list[int]], None],
        load: Callable[[list[int]], None],
        folder: Path,
    ) -> None:
        """An exception in `issue` or `load` would abort the process."""
        logging = lg.LogSettings()
        logging.log_output.outdir = str(folder)
        logging.enable_trace = False
        system = lg.ConstructFastSUT(issue, lambda: None)
        library = lg.ConstructQSL(self._samples, self._loaded, load, lambda _: None)
        no_audit = str(folder / "audit.config")  # or one in the working directory would apply
        lg.StartTestWithLogSettings(system, library, self.settings, logging, no_audit)

    def first_tokens(self, ids: Sequence[int]) -> None:
        if self._with_tokens:
            lg.FirstTokenComplete([lg.QuerySampleResponse(id_, 0, 0) for id_ in ids])

    def complete(
        self, ids: Sequence[int], tokens: Sequence[Tokens], answers: Sequence[Any]
    ) -> None:
        response = lg.QuerySampleResponse
        if self._logs_answers:
            buffers = [ctypes.create_string_buffer(to_json(answer)) for answer in answers]
            pairs = zip(ids, buffers, strict=True)
            lg.QuerySamplesComplete(
                [response(i, ctypes.addressof(b), len(b) - 1) for i, b in pairs]
            )
        elif self._with_tokens:
            # Offline counts throughput and Server TPOT. LoadGen takes no count under 2.
            counts = (max(n.generated if self._is_offline else n.streamed, 2) for n in tokens)
            lg.QuerySamplesComplete(
                [response(i, 0, 0, n) for i, n in zip(ids, counts, strict=True)]
            )
        else:
            lg.QuerySamplesComplete([response(id_, 0, 0) for id_ in ids])


def _arrange_arrivals(settings: Any, trial: LoadTest, loaded: int) -> NDArray[np.float64]:
    """When Server will want each query to arrive, which it never tells.

    It draws exponential gaps from a Mersenne Twister, two 32-bit words to a gap. A few hundred of
    them miss their mean by several percent, so the target is set to make the offered rate exact.
    """
    shortest_gap = 1 / trial.qps - 1e-9  # on average, since each is cut to whole nanoseconds
    count = max(trial.min_queries, math.ceil(trial.duration_s / shortest_gap) + 2)
    if trial.whole_passes:
        count = math.ceil(count / loaded) * loaded
    twister = np.random.RandomState(settings.schedule_rng_seed % 2**32)
    words = twister.randint(0, 2**32, 2 * (count - 1), dtype=np.uint32).astype(np.float64)
    gaps = -np.log1p(-(words[0::2] + words[1::2] * 2**32) / 2**64)
    settings.min_query_count = count
    settings.server_target_qps = trial.qps * gaps.mean()
    nanoseconds = np.floor(gaps / settings.server_target_qps * 1e9)
    return np.concatenate([[0], np.cumsum(nanoseconds) / 1e9])


def _settings_of(trial: LoadTest, samples: int) -> Any:
    settings, scenario = lg.TestSettings(), SCENARIOS[trial.kind]
    settings.FromConfig(os.devnull, "trainbench", scenario)  # for the official seeds
    if trial.seed is not None:
        settings.qsl_rng_seed = trial.seed
        settings.sample_index_rng_seed = trial.seed + 1
        settings.schedule_rng_seed = trial.seed + 2
    settings.scenario = getattr(lg.TestScenario, scenario)
    is_timed = trial.kind != "accuracy"
    settings.mode = lg.TestMode.PerformanceOnly if is_timed else lg.TestMode.AccuracyOnly
    settings.min_duration_ms = round(trial.duration_s * 1000)
    settings.min_query_count = trial.min_queries
    if scenario == "Offline":
        settings.min_query_count = min(samples, OFFLINE_SAMPLES)
    settings.sample_concatenate_permutation = trial.whole_passes
    settings.offline_expected_qps = trial.qps
    settings.server_coalesce_queries = True
    settings.multi_stream_samples_per_query = trial.samples_per_query
    expected_ns = max(round(1e9 / trial.qps / HEADROOM), 1)
    if trial.whole_passes and scenario == "SingleStream":
        # LoadGen makes queries for twice the duration, and with whole passes it sends them all.
        expected_ns = max(round(2e9 / trial.qps / MARGIN), 1)
    settings.single_stream_expected_latency_ns = expected_ns
    settings.multi_stream_expected_latency_ns = expected_ns
    settings.single_stream_target_latency_percentile = trial.limit.fraction
    settings.multi_stream_target_latency_percentile = trial.limit.fraction
    settings.server_target_latency_percentile = trial.limit.fraction
    bounds = trial.limit.seconds
    settings.server_target_latency_ns = round(bounds.get("latency", UNBOUNDED_S) * 1e9)
    settings.ttft_latency = round(bounds.get("ttft", UNBOUNDED_S) * 1e9)
    settings.tpot_latency = round(bounds.get("tpot", UNBOUNDED_S) * 1e9)
    return settings
