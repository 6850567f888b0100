"""Reproducing a published MLPerf result from the scripts of its submitter."""
