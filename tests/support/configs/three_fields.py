"""For an agent to import before it forks."""

from trainbench.workloads import dlrm, flux, rgat  # noqa: F401
