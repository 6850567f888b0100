"""Helpers shared by the tests."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"


def require(condition, reason):
    """Skip where a tool or file is lacking, except in CI, which must have them all."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
