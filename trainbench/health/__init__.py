"""Checks that a cluster is fit to run a job: `doctor`, and the acceptance of `accept`."""
