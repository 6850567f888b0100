"""Measuring the network. Only `collectives` and `pairs` import torch, and they run in ranks."""
