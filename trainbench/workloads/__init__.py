"""What a benchmark trains: a model, its batches, its loss and its evaluation."""

from trainbench.workloads.base import Batch, Indices, Samples, Splits, Workload

__all__ = ["Batch", "Indices", "Samples", "Splits", "Workload"]
