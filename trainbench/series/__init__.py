"""A series is the set of timed training runs behind one score.

This package plans, runs and judges series, of built-in workloads and of the user's own wrapped
commands. It also has the jobs that are made of several series: suites and RCP generation.
"""
