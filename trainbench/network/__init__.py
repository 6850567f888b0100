"""Benchmarking the network: collectives, links between pairs of nodes, and nccl-tests' output."""
