"""Helpers shared by the tests of inference."""

import sys
from pathlib import Path

from trainbench.inference.job import InferenceJob
from trainbench.inference.result import load_result
from trainbench.jobs import lifecycle
from trainbench.jobs.plan import Request

SYSTEMS = Path(__file__).with_name("inference_configs")


def drafted(*overrides, configs=SYSTEMS):
    return InferenceJob.draft(Request.of("infer", overrides, [configs]))


def infer(out, *overrides, configs=SYSTEMS):
    """The result of one benchmark, with this process as its driver."""
    lifecycle.start(job := drafted(*overrides, f"out={out}", "tracking=off", configs=configs))
    result = load_result(out)
    assert job.exit_code() == (result.verdict == "invalid")
    return result


def served(flags=""):
    """The overrides for an endpoint on the scripted server."""
    command = f"{sys.executable} {SYSTEMS}/scripted_server.py {{port}} {flags}"
    return ["system=endpoint", f"system.serve={command}", "traffic.prompt_tokens=[4,12]"]


def errors_of(result):
    return [finding.code for finding in result.findings if finding.level == "error"]


def message_of(result, code):
    return next(finding.message for finding in result.findings if finding.code == code)
