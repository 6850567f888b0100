"""Compares two results: how much faster B is than A, how surely, and what changed."""
