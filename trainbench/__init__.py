"""Time-to-train benchmarks, scored and checked by the MLPerf Training rules."""

__version__ = "0.1.0"
