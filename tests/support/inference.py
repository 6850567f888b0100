"""Helpers shared by the tests of inference."""

import sys
from pathlib import Path

from trainbench.inference.plan import planned
from trainbench.inference.result import load_result
from trainbench.jobs.infer import run_all

SYSTEMS = Path(__file__).with_name("inference_configs")


def infer(out, *overrides):
    """The result of one benchmark, with this process as its driver."""
    code = run_all(planned([*overrides, f"out={out}", "tracking=off"], [SYSTEMS]))
    result = load_result(out)
    assert code == (result.verdict == "invalid")
    return result


def served(flags=""):
    """The overrides for an endpoint on the scripted server."""
    command = f"{sys.executable} {SYSTEMS}/scripted_server.py {{port}} {flags}"
    return ["system=endpoint", f"system.serve={command}", "traffic.prompt_tokens=[4,12]"]


def errors_of(result):
    return [finding.code for finding in result.findings if finding.level == "error"]


def message_of(result, code):
    return next(finding.message for finding in result.findings if finding.code == code)
