"""Streaming requests per second of client CPU: trainbench and its peers, against one local server.

python perf/infer_client.py PATH/TO/bin/guidellm PATH/TO/bin/aiperf

Install each peer in an environment of its own. Each client runs for a short and for a long time at
the same rate, and only the difference counts, so none pays for its start.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from trainbench.config.inference import Traffic
from trainbench.inference.result import load_result
from trainbench.inference.samples import Sample, with_defaults
from trainbench.launch.rendezvous import free_port
from trainbench.launch.supervisor import PR_SET_CHILD_SUBREAPER, prctl

SERVER = Path(__file__).absolute().parents[1] / "tests/support/inference_configs/scripted_server.py"
QPS, SHORT_S, LONG_S, OUTPUT_TOKENS = 30, 3, 23, 32
DELAYS = ["--ttft", "0.02", "--tpot", "0.01"]  # so that each token comes by itself
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
PROGRAMS = {Path(word).name: word for word in sys.argv[1:]}


def cpu_seconds_of(command: list[str], folder: Path) -> float:
    before, others = (
        sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]),
        psutil.Process().children(),
    )
    done = subprocess.run(command, cwd=folder, env=os.environ | QUIET, capture_output=True)
    if done.returncode:
        sys.exit((done.stdout + done.stderr).decode())
    # Workers that the command did not wait for have become our children.
    psutil.wait_procs(set(psutil.Process().children()) - set(others), timeout=10)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def trainbench(url: str, seconds: int, folder: Path) -> tuple[float, int]:
    words = ["system=endpoint", f"system.url={url}", "traffic.data=prompts.jsonl", f"qps={QPS}"]
    words += [f"traffic.output_tokens={OUTPUT_TOKENS}"]
    words += [f"duration_s={seconds}", "limit.percentile=90", "limit.tpot_ms=1000"]
    words += ["compliance=off", "system.concurrency=10", "tracking=off", f"out={seconds}"]
    spent = cpu_seconds_of([sys.executable, "-m", "trainbench", "infer", *words], folder)
    steps = load_result(folder / str(seconds)).steps
    return spent, sum(step.measurement.requests for step in steps)


def guidellm(url: str, seconds: int, folder: Path) -> tuple[float, int]:
    words = ["--backend", f"kind=openai_http,target={url},model=scripted"]
    words += ["--profile", f"kind=poisson,rate={QPS}", "--disable-console"]
    words += ["--constraint", f"kind=max_requests,count={QPS * seconds}"]
    words += ["--data", "kind=json_file,path=many.jsonl", "--output", "kind=json,path=report.json"]
    spent = cpu_seconds_of([PROGRAMS["guidellm"], "run", *words], folder)
    (report,) = json.loads((folder / "report.json").read_text())["benchmarks"]
    assert report["metrics"]["output_token_count"]["successful"]["mean"] == OUTPUT_TOKENS
    return spent, report["metrics"]["request_totals"]["successful"]


def aiperf(url: str, seconds: int, folder: Path) -> tuple[float, int]:
    """It runs with its cheapest settings: the server's counts, no display and no other metrics."""
    words = ["--url", url, "--model", "scripted", "--endpoint-type", "chat", "--streaming"]
    words += ["--request-rate", str(QPS), "--request-count", str(QPS * seconds)]
    words += ["--input-file", "texts.jsonl", "--custom-dataset-type", "single_turn"]
    words += ["--extra-inputs", f"max_tokens:{OUTPUT_TOKENS}", "--use-server-token-count"]
    words += ["--ui", "none", "--no-gpu-telemetry", "--no-server-metrics", "--artifact-dir", "ai"]
    words += ["--workers-max", "1", "--record-processors", "1", "--tokenizer"]
    # It always loads a tokenizer, and takes a folder only if it is not told to stay offline.
    words.append(snapshot_download(TOKENIZER, allow_patterns=["*.json", "merges.txt"]))
    spent = cpu_seconds_of(
        ["env", "-u", "HF_HUB_OFFLINE", PROGRAMS["aiperf"], "profile", *words], folder
    )
    report = json.loads((folder / "ai/profile_export_aiperf.json").read_text())
    assert report["output_sequence_length"]["avg"] == OUTPUT_TOKENS
    return spent, int(report["request_count"]["avg"])


def main() -> None:
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    peers = [peer for peer in (guidellm, aiperf) if peer.__name__ in PROGRAMS]
    port, rates = free_port(), {}
    prompts = [sample.input for sample in with_defaults([Sample()] * 32, Traffic(), 0)]
    rows = "".join(
        json.dumps({"prompt": p, "output_tokens_count": OUTPUT_TOKENS}) + "\n" for p in prompts
    )
    server = subprocess.Popen([sys.executable, SERVER, str(port), *DELAYS])
    try:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "prompts.jsonl").write_text(rows)
            Path(scratch, "many.jsonl").write_text(rows * QPS)
            texts = "".join(json.dumps({"text": prompt}) + "\n" for prompt in prompts)
            Path(scratch, "texts.jsonl").write_text(texts)
            for client in (trainbench, *peers):
                url = f"http://127.0.0.1:{port}"
                short, long = (client(url, seconds, Path(scratch)) for seconds in (SHORT_S, LONG_S))
                rate = rates[client] = (long[1] - short[1]) / (long[0] - short[0])
                print(f"{client.__name__:<12}{rate:7,.0f} requests per CPU second", flush=True)
    finally:
        server.kill()
    print(f"ratio to the fastest peer {rates[trainbench] / max(map(rates.get, peers)):.1f}")


if __name__ == "__main__":
    main()
