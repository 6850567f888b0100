"""The calls into MLPerf's LoadGen. No other module imports it."""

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
from trainbench.inference.loadgen.request_log import Listener, Tokens

SCENARIOS = {
    "accuracy": "Offline",
    "offline": "Offline",
    "server": "Server",
    "single_stream": "SingleStream",
    "multi_stream": "MultiStream",
}
OFFLINE_SAMPLES = 24_576  # MLPerf's minimum, unless the data set is smaller
UNBOUNDED_S = 10**6  # stands for a latency bound that the SLO does not set
# LoadGen generates the queries of SingleStream and MultiStream in advance, from the expected QPS.
QPS_HEADROOM = 4  # so that it does not run out of them
# With `whole_passes`, each sample is sent equally often. This keeps such a run from ending early.
DURATION_MARGIN = 1.15


class LoadGen(Listener):
    """One LoadGen test. Each needs its own process, as LoadGen loads mlperf.conf only once."""

    def __init__(self, test: LoadTest, samples: int, has_tokens: bool) -> None:
        self._samples, self._loaded = samples, test.loaded_samples(samples)
        self._logs_answers = test.kind == "accuracy"
        # When it is given token counts, LoadGen judges TTFT and TPOT instead of the latency.
        bounds_tokens = test.kind == "server" and test.limit.seconds.keys() != {"latency"}
        self._with_tokens = has_tokens and (test.kind == "offline" or bounds_tokens)
        self._is_offline = test.kind == "offline"
        self.settings = _settings_of(test, samples)
        self.settings.use_token_latencies = self._with_tokens
        if test.kind == "server":
            self.schedule = _schedule_arrivals(self.settings, test, self._loaded)

    def run(
        self,
        issue: Callable[[list[int], list[int]], None],
        load: Callable[[list[int]], None],
        folder: Path,
    ) -> None:
        """Run the test. `issue` and `load` must not raise, since that would abort the process."""
        logging = lg.LogSettings()
        logging.log_output.outdir = str(folder)
        logging.enable_trace = False
        sut = lg.ConstructFastSUT(issue, lambda: None)
        qsl = lg.ConstructQSL(self._samples, self._loaded, load, lambda _: None)
        # Name a file that does not exist, or an audit.config in the working directory would apply.
        no_audit = str(folder / "audit.config")
        lg.StartTestWithLogSettings(sut, qsl, self.settings, logging, no_audit)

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
            responses = [response(i, ctypes.addressof(b), len(b) - 1) for i, b in pairs]
        elif self._with_tokens:
            # The count gives tokens/s in Offline and TPOT in Server. LoadGen needs at least 2.
            counts = (max(n.generated if self._is_offline else n.streamed, 2) for n in tokens)
            responses = [response(i, 0, 0, n) for i, n in zip(ids, counts, strict=True)]
        else:
            responses = [response(id_, 0, 0) for id_ in ids]
        lg.QuerySamplesComplete(responses)


def _schedule_arrivals(settings: Any, test: LoadTest, loaded: int) -> NDArray[np.float64]:
    """Set Server's query count and target QPS, and return the arrival times that will result.

    LoadGen does not expose its schedule, so this repeats its draws: exponential gaps from a
    Mersenne Twister, two 32-bit words for each gap. The mean of a few hundred gaps is off by
    several percent, so the target QPS is corrected to make the offered QPS exact.
    """
    min_mean_gap = 1 / test.qps - 1e-9  # LoadGen rounds each gap down to whole nanoseconds
    count = max(test.min_queries, math.ceil(test.duration_s / min_mean_gap) + 2)
    if test.whole_passes:
        count = math.ceil(count / loaded) * loaded
    twister = np.random.RandomState(settings.schedule_rng_seed % 2**32)
    words = twister.randint(0, 2**32, 2 * (count - 1), dtype=np.uint32).astype(np.float64)
    gaps = -np.log1p(-(words[0::2] + words[1::2] * 2**32) / 2**64)
    settings.min_query_count = count
    settings.server_target_qps = test.qps * gaps.mean()
    nanoseconds = np.floor(gaps / settings.server_target_qps * 1e9)
    return np.concatenate([[0], np.cumsum(nanoseconds) / 1e9])


def _settings_of(test: LoadTest, samples: int) -> Any:
    settings, scenario = lg.TestSettings(), SCENARIOS[test.kind]
    settings.FromConfig(os.devnull, "trainbench", scenario)  # loads the official seeds
    if test.seed is not None:
        settings.qsl_rng_seed = test.seed
        settings.sample_index_rng_seed = test.seed + 1
        settings.schedule_rng_seed = test.seed + 2
    settings.scenario = getattr(lg.TestScenario, scenario)
    is_timed = test.kind != "accuracy"
    settings.mode = lg.TestMode.PerformanceOnly if is_timed else lg.TestMode.AccuracyOnly
    settings.min_duration_ms = round(test.duration_s * 1000)
    settings.min_query_count = test.min_queries
    if scenario == "Offline":
        settings.min_query_count = min(samples, OFFLINE_SAMPLES)
    settings.sample_concatenate_permutation = test.whole_passes
    settings.offline_expected_qps = test.qps
    settings.server_coalesce_queries = True
    settings.multi_stream_samples_per_query = test.samples_per_query
    expected_ns = max(round(1e9 / test.qps / QPS_HEADROOM), 1)
    if test.whole_passes and scenario == "SingleStream":
        # LoadGen makes queries for twice the duration, and with `whole_passes` sends them all.
        expected_ns = max(round(2e9 / test.qps / DURATION_MARGIN), 1)
    settings.single_stream_expected_latency_ns = expected_ns
    settings.multi_stream_expected_latency_ns = expected_ns
    settings.single_stream_target_latency_percentile = test.limit.fraction
    settings.multi_stream_target_latency_percentile = test.limit.fraction
    settings.server_target_latency_percentile = test.limit.fraction
    bounds = test.limit.seconds
    settings.server_target_latency_ns = round(bounds.get("latency", UNBOUNDED_S) * 1e9)
    settings.ttft_latency = round(bounds.get("ttft", UNBOUNDED_S) * 1e9)
    settings.tpot_latency = round(bounds.get("tpot", UNBOUNDED_S) * 1e9)
    return settings
