"""Checks that a cluster is fit to run a job."""
