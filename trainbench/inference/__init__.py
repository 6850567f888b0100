"""Inference benchmarks on MLPerf's LoadGen: the maximum QPS under an SLO, and its cost."""
