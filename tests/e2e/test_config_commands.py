"""What `trainbench run` does with a user's settings, good and bad."""

import json

import pytest
from support import CONFIGS, SCRIPTED

SECRET = "x7Kq92mPz4Lw81Rt"
PREFIXED = "hf_" + "aB" * 17  # made up, in the shape of a Hugging Face token
WORDS = ["1.10", "off", "0xFF", "1e3", "1_000", "no", "True", "007", "+1", ".5", "1:30", "NULL"]
VARIABLES = {f"V{index}": word for index, word in enumerate(WORDS)}
ENTRIES = ", ".join(f"{name}: {word}" for name, word in VARIABLES.items())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nodez=2"], "Unknown key nodez. Did you mean nodes?"),
        (["+nodez=2"], "Unknown key nodez. Did you mean nodes?"),
        (["++benchmark.optimizer.lrr=1"], "Did you mean benchmark.optimizer.lr?"),
        (
            ["+benchmark.workload.hiden=32"],
            "Unknown key benchmark.workload.hiden. Did you mean hidden?",
        ),
        (["deepspeed.zero=3"], "Did you mean benchmark.deepspeed.zero?"),
        (["launcher.partition=gpu"], "Unknown key launcher.partition for the local launcher"),
        (
            ["benchmark=lama_tiny"],
            "There is no benchmark named lama_tiny. Did you mean llama_tiny?",
        ),
        (["procs_per_node=3", "device=cpu"], "does not divide among 3 ranks"),
        (["nodes=0"], "nodes is 0, but it should be greater than or equal to 1"),
        (["nodes=2"], "launcher=local has one node"),
        (["nodes=1,2"], "a series takes one"),
        (["runs"], "Overrides look like"),
        (["benchmark.deepspeed.zero=4"], "less than or equal to 3"),
        (["benchmark.target.value=nan"], "finite"),
        (["launcher=slurm", "launcher.time=2h"], "not a Slurm time"),
        (["launcher=slurm", "launcher.account=a\n#SBATCH --x"], "no line break"),
        (["launcher.env.HF_TOKEN=hf_abcdefgh"], "looks like a secret"),
        (["launcher.before_run=curl https://me:hunter22@127.0.0.1"], "contains a password"),
        (["benchmark.workload.heads=5"], "multiple of twice the heads"),
        (["benchmark.workload._target_=nowhere.Model"], "Cannot import nowhere.Model"),
        (["benchmark.deepspeed.extra.gradient_cliping=1"], "Did you mean gradient_clipping?"),
        (
            ["launcher.before_run=export WANDB_API_KEY=hunter22"],
            "WANDB_API_KEY looks like a secret",
        ),
        (["rcp=7"], "No RCP table"),
        (["benchmark.deepspeed.extra.zero_optimization.stage=3"], "Set benchmark.deepspeed.zero"),
        (["benchmark.deepspeed.extra.comet.api_key=hunter22"], "comet.api_key looks like a secret"),
    ],
)
@pytest.mark.trains
def test_bad_input_gets_one_message_and_starts_nothing(cli, words, message):
    done = cli("run", "out=out", "tracking=off", *words, code=2)
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert "hunter22" not in done.stderr and "hf_abc" not in done.stderr
    assert not list(cli.cwd.iterdir())


def test_dry_run_writes_nothing_and_warns_of_a_missing_rcp(cli):
    done = cli("run", "--dry-run", "benchmark.global_batch_size=4096")
    assert "does not cover batch size 4096" in done.stderr
    assert "global_batch_size: 4096" in done.stdout
    assert not list(cli.cwd.iterdir())


@pytest.mark.trains
def test_own_deepspeed_json(cli):
    (cli.cwd / "ds.json").write_text("""{
        // as Transformers' users have it
        "train_batch_size": "auto", "train_micro_batch_size_per_gpu": 4, "gradient_clipping": 0.5,
        "bf16": {"enabled": "auto"}, "fp16": {"enabled": false},
        "optimizer": {"type": "AdamW", "params": {"lr": 0.002, "betas": "auto"}},
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 5e5},
    }""")
    words = "benchmark.deepspeed.file=ds.json", "benchmark.target.value=5", "device=cpu"
    done = cli("run", *words, "runs=1", "tracking=off", "out=out")
    assert "ZeRO-1 in fp32, global batch 32 = 2 ranks x 4 x 4 accumulation steps" in done.stderr
    benchmark = json.loads((cli.cwd / "out/plan.json").read_text())["config"]["benchmark"]
    assert (benchmark["optimizer"]["lr"], benchmark["optimizer"]["clip"]) == (0.002, 0.5)
    assert benchmark["deepspeed"]["extra"]["zero_optimization"] == {"reduce_bucket_size": 500_000}
    assert cli.result()["runs"][0]["converged"]


def test_a_command_gets_its_variables_and_words_as_typed(cli):
    script = "import json, os, sys; json.dump([sys.argv[1:], dict(os.environ)], open('seen', 'w'))"
    (cli.cwd / "show.py").write_text(script)
    words = f"benchmark.command.run=[python,show.py,{','.join(WORDS)}]", "launcher.env={A:1.10}"
    words += f"benchmark.command.env={{{ENTRIES}}}", "benchmark.command.workdir=.", "runs=1"
    cli.start("run", *SCRIPTED, *words, "procs_per_node=1", "launcher.retries=0").communicate()
    arguments, environment = json.loads((cli.cwd / "seen").read_text())
    assert arguments == WORDS
    assert environment.items() >= (VARIABLES | {"A": "1.10"}).items()


def test_a_secret_that_is_passed_on_reaches_no_file(cli):
    (cli.cwd / "run.sh").write_text(
        f'echo "key $WANDB_KEY, token {PREFIXED}"; exec python {CONFIGS}/scripted.py\n'
    )
    words = f"benchmark.command.run=bash {cli.cwd}/run.sh", "launcher.env.WANDB_KEY=null", "runs=1"
    done = cli("run", *SCRIPTED, *words, WANDB_KEY=SECRET)
    script = cli("run", *SCRIPTED, *words, "launcher=slurm", "out=b", "--dry-run", WANDB_KEY=SECRET)
    files = [path for path in (cli.cwd / "out").rglob("*") if path.is_file()]
    everything = "".join(path.read_text("latin-1") for path in files) + done.stderr + script.stdout
    assert "key ***, token ***" in everything and "#SBATCH" in everything
    assert SECRET not in everything
