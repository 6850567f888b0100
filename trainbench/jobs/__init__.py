"""The folder and life cycle that all kinds of job share, from planning to publishing.

A job is one piece of trainbench's work, such as a series or a study. It is not a Slurm or Ray job:
those are called submissions here, and one job may need several of them.
"""
