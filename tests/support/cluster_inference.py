"""The check that a launcher runs an inference benchmark on its own node."""

from support.inference import served
from trainbench.inference.loadgen.logs import read_summary


def check_server_and_tests_run_on_n1(login, cluster, *launcher):
    words = (*served("--ttft 0.01"), "scenario=offline", "duration_s=1", "traffic.output_tokens=2")
    login("infer", *words, *launcher, "out=out", "tracking=off")
    assert not cluster.processes("n1", "scripted_server")
    assert (login.result()["verdict"], login.result()["node"]["host"]) == ("provisional", "n1")
    assert read_summary(login.cwd / "out/mlperf_log_summary.txt").valid
