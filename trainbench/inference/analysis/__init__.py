"""Analysis of finished benchmarks: cost, ranking, what-if simulation and published results."""
