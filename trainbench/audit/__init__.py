"""Checks and scores result sets on disk, and writes them out as a submission."""

from trainbench.audit.auditor import audit

__all__ = ["audit"]
