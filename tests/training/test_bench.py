"""`trainbench bench` on real ranks. The unit tests have its statistics, plans and comparisons."""

import json
import shlex
from collections import Counter

import pytest
from support import CONFIGS, ROOT, codes_of

from trainbench import api
from trainbench.tracking.store import experiment_id, open_store, runs_in

pytestmark = pytest.mark.trains
BRIEF = "steps=2", "repeats=1", "tracking=off", "out=out"
HUNGRY = "--config-dir", CONFIGS, "benchmark=hungry"
TINY = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
ARCHITECTURES = {
    **dict.fromkeys(
        ["llama", "qwen2", "qwen3", "gemma", "gemma2", "mistral", "phi3", "olmo2"], TINY
    ),
    "gpt2": {"vocab_size": 128, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64},
    "mixtral": TINY | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": TINY | EXPERTS | {"num_experts": 4},
}


@pytest.fixture
def cli(cli):
    """With an empty data cache, which `bench` must leave without any data set."""
    cli.env["TRAINBENCH_DATA"] = cli.cwd / "cache"
    (cli.cwd / "vmstat").write_text("oom_kill 0\n")
    yield cli
    assert {path.name for path in cli.cwd.glob("cache/*")} <= {"rcp"}


def result_of(cli, out="out"):
    return json.loads((cli.cwd / out / "bench.json").read_text())


def model_file(cli, name, **config):
    (cli.cwd / f"{name}.json").write_text(json.dumps({"model_type": name} | config))
    return f"{name}.json"


def test_a_model_is_measured_at_each_point_and_published(cli, shared_store):
    cli.env["MLFLOW_TRACKING_URI"] = shared_store
    model = f"model={model_file(cli, 'llama', **TINY)}", "seq_len=16", "precision=fp32"
    words = "micro_batch=1,8", "steps=3", "repeats=2", "launcher.peak_tflops=0.5", "out=out"
    shown = cli("bench", *model, *words).stdout
    result = result_of(cli)
    assert (result["format"], result["measure"]) == (1, "throughput")
    for micro_batch, point in zip((1, 8), result["points"], strict=True):
        assert (point["values"], point["status"]) == ({"micro_batch": str(micro_batch)}, "ok")
        assert (point["steps"], len(point["launch_seconds"])) == (6, 2)
        speed = point["performance"]
        assert speed["tokens_per_s"] == pytest.approx(2 * micro_batch * 16 / point["step_seconds"])
        # Six FLOPs per token for each weight of a matmul, and causal attention.
        weights = 2 * (2 * 32 * (32 + 16) + 3 * 32 * 64) + 128 * 32
        per_token = 6 * weights + 2 * 6 * 32 * 17
        assert speed["flops_per_s"] == pytest.approx(speed["tokens_per_s"] * per_token, rel=0.03)
        assert speed["utilisation"] == pytest.approx(speed["flops_per_s"] / 1e12)
        assert point["projected_seconds"] is None
    winner = result["points"][result["best"]]
    assert shlex.join(winner["overrides"]) in shown and "not a time to train" in shown

    with open_store(shared_store) as client:
        runs = {
            run.data.tags.get("name", run.info.run_name): run
            for run in runs_in(client, experiment_id(client, "trainbench"))
        }
    assert runs.keys() == {"out", "micro_batch=1", "micro_batch=8"}
    assert runs["out"].data.metrics["tokens_per_s"] == winner["performance"]["tokens_per_s"]
    compared = json.loads(cli("compare", runs["out"].info.run_id, "out", "--json").stdout)
    assert [pair["ratio"]["value"] for pair in compared["pairs"]] == [1, 1]


def test_an_oom_is_an_outcome_that_is_never_retried_and_other_deaths_are_not_ooms(cli):
    troubles = "benchmark.workload.trouble=holds_memory,refused,oom_kill,other_kill,none"
    cli("bench", *HUNGRY, *BRIEF, troubles, "launcher.retries=1", code=3)
    result = result_of(cli)
    large, refused, killed, failed, small = result["points"]
    assert [point["status"] for point in result["points"]] == ["ok", "oom", "oom", "failed", "ok"]
    assert "Rank 1 ran out of memory" in refused["message"] and "kernel" in killed["message"]
    assert "killed by signal 9" in failed["message"] and "failed_point" in codes_of(result)
    ranks = set((cli.cwd / "passes").read_text().splitlines())
    launches = Counter(line.split()[0] for line in ranks)
    assert launches == {"holds_memory": 1, "refused": 1, "oom_kill": 1, "other_kill": 2, "none": 1}
    # The peak is that of rank 1, and does not carry over to a later point.
    peaks = [point["performance"]["peak_memory_bytes"] for point in (large, small)]
    assert peaks[0] - peaks[1] == pytest.approx(2**28, rel=0.2)


def test_tuning_keeps_the_work_and_measures_its_winner_again(cli):
    fixed = "benchmark.compile=false", "deepspeed=zero1", "benchmark.workload.largest_micro_batch=2"
    cli("bench", *HUNGRY, *BRIEF, *fixed, "tune=true")
    result, stored = result_of(cli), json.loads((cli.cwd / "out/points/0.json").read_text())
    winner = result["points"][result["best"]]
    assert {point["global_batch_size"] for point in result["points"]} == {8}
    assert {point["status"] for point in result["points"] if point["micro_batch"] == 4} == {"oom"}
    assert {point["values"]["benchmark.deepspeed.recompute"] for point in result["points"]} == {
        "true",
        "false",
    }
    (repeat,) = stored["repeats"]
    assert winner["step_seconds"] == pytest.approx(sum(repeat["launch"]["seconds"]) / 2)
    assert repeat not in stored["trials"] and not winner["is_trial"]
    for command in ("bench", "run"):
        planned = cli(command, *HUNGRY, *fixed, *winner["overrides"], "--dry-run", "--json")
        (config,) = json.loads(planned.stdout)["configs"]
        assert config["benchmark"] == winner["config"]["benchmark"]


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("bert", TINY, "encoder"),
        ("llama", TINY | {"hidden_size": "wide"}, "hidden_size"),
        ("llama", TINY | {"hidden_size": 2**17, "intermediate_size": 2**22}, "cannot fit"),
    ],
    ids=["encoder", "broken", "too large"],
)
def test_a_model_that_cannot_be_measured_gets_one_message_and_no_folder(cli, name, config, message):
    done = cli("bench", f"model={model_file(cli, name, **config)}", *BRIEF, code=2)
    (line,) = done.stderr.splitlines()
    assert line.startswith("error: ") and message in line
    assert not (cli.cwd / "out").exists()


@pytest.mark.slow
def test_a_dry_run_knows_the_true_model_and_refuses_what_a_start_would(cli):
    sizes = {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672}
    sizes |= {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
    large, encoder = model_file(cli, "llama", **sizes), model_file(cli, "bert", **TINY)
    planned = cli("bench", f"model={large}", "--dry-run")
    assert "weights 131.4 GiB" in " ".join(planned.stderr.split())  # 70.55 billion parameters
    one_gpu = "launcher=slurm", "launcher.gpus_per_node=1"
    assert "cannot fit" in cli("bench", f"model={large}", *one_gpu, "--dry-run", code=2).stderr
    assert "encoder-only" in cli("bench", f"model={encoder}", "--dry-run", code=2).stderr


@pytest.mark.slow
def test_from_python_a_benchmark_with_an_rcp_gets_a_projected_time(cli, monkeypatch):
    monkeypatch.setenv("TRAINBENCH_DATA", str(cli.env["TRAINBENCH_DATA"]))
    monkeypatch.chdir(cli.cwd)
    result = api.bench("benchmark.global_batch_size=32,512", *BRIEF)
    covered, beyond = result.points
    assert result.path == str(cli.cwd / "out") and beyond.projected_seconds is None
    counts = json.loads((ROOT / "rcp/llama_tiny.json").read_text())["points"][1]["counts"]
    assert min(counts) < covered.projected_seconds * covered.performance.samples_per_s < max(counts)


@pytest.mark.slow
def test_eleven_architectures_run_unchanged_on_two_ranks(cli):
    files = [model_file(cli, name, **config) for name, config in ARCHITECTURES.items()]
    cli("bench", f"model={','.join(files)}", "seq_len=16", "procs_per_node=2", *BRIEF)
    points = result_of(cli)["points"]
    assert [point["values"]["model"] for point in points] == files
    assert all(point["performance"]["flops_per_s"] > 0 for point in points)


LLAMA = {"vocabulary": 256, "hidden": 32, "ffn": 64, "layers": 2, "heads": 4, "kv_heads": 2}
LLAMA |= {"sequence": 16}
# The options that shrink each full-size workload. The other benchmarks run as they are.
SHRUNK = {
    **dict.fromkeys(["llama_190m", "llama_1b", "llama31_8b", "llama2_70b_lora"], LLAMA),
    "llama31_405b": LLAMA,
    "gpt_oss_20b": LLAMA | {"head_dim": 8, "experts": 4, "attention": "eager", "separator": 1},
    "deepseekv3_671b": LLAMA
    | {"kv_heads": 4, "dense_layers": 1, "q_rank": 16, "kv_rank": 16, "head_dim": 8, "rope_dim": 8}
    | {"experts": 16, "expert_ffn": 16},
    "dlrm_dcnv2": {"table_rows": f"[{','.join(['100'] * 26)}]", "cross_rank": 8, "top": "[16]"},
    "flux1": {"double_layers": 1, "single_layers": 1, "heads": 1, "latent_side": 4}
    | {"text_tokens": 4, "text_width": 16},
    "rgat": {"features": 16, "hidden": 16, "fanouts": "[2,2,2]"},
    "retinanet": {"side": 64, "blocks": "[1,1,1,1]", "classes": 3, "narrower": 4}
    | {"groups": 2, "pyramid_width": 16},
}
PARALLELISM = {"llama31_405b": "tensor_parallel", "deepseekv3_671b": "expert_parallel"}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(file.stem for file in ROOT.glob("conf/benchmark/*.yaml")))
def test_every_bundled_benchmark_runs_without_its_data(cli, name):
    if name.startswith("retinanet"):
        pytest.importorskip("torchvision.ops", exc_type=Exception)
    words = [f"benchmark.workload.{key}={value}" for key, value in SHRUNK.get(name, {}).items()]
    if words:
        words += ["benchmark.global_batch_size=4", "benchmark.compile=false"]
    if name == "retinanet":  # convolutions in bf16 are very slow on many CPUs
        words.append("precision=fp32")
    if name in PARALLELISM:
        words.append(f"benchmark.deepspeed.{PARALLELISM[name]}=2")
    cli("bench", f"benchmark={name}", *words, *BRIEF)
    (point,) = result_of(cli)["points"]
    assert point["performance"]["flops_per_s"] > 0
    # A shrunk model does not converge like the one that the RCP is for.
    assert (point["projected_seconds"] is None) == (name in SHRUNK)
