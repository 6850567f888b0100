"""An exported package holds no secrets, no outputs, and nothing that the series never used."""

import pytest
import yaml
from support import write_files
from support.submissions import write_official_series

from trainbench.audit.export import _label_advice, _write_results
from trainbench.audit.masking import masked_file, masked_log_line
from trainbench.audit.package import Entry
from trainbench.audit.repeat import Repeat
from trainbench.config.compose import compose
from trainbench.series.job import Series
from trainbench.series.plan import make_plan


@pytest.mark.parametrize(
    ("suffix", "text", "secret"),
    [
        (".txt", "HOME=/root\nIPMI_PASSWORD=@\r\nUSER=me", "a b;c,d"),
        (".txt", "0: MY_API_TOKEN=@", "s3cr3tvalue123"),
        (".txt", "environ({'HOME': '/root', 'IPMI_PASSWORD': '@', 'USER': 'me'})", "calvin"),
        (".txt", "HOME: /root\nMY_API_TOKEN: @\n", "s3cr3tvalue"),
        ("", "ENV DB_PASSWORD=@ OTHER=1", "admin"),
        (".sh", "export PDU_PASSWORD='@'; run", "two words"),
        (".sh", 'PW="${BMC_PASSWORD:-@}"', "calvin"),
        (".sh", "PDU_PASSWORD=@; echo done", "1234"),
        (".sh", "poll --password @ --once", "calvin"),
        (".sh", "MY_TOKEN=@\nsend @", "abc123"),
        (".yaml", "start: ipmi-dcmi -u root -p @ --get-system-power-statistics", "calvin"),
        (".yaml", "bmc:\n  password: @\n  user: root", "calvin"),
        (".json", '{"Password":"@","UserName":"root"}', "calvin"),
        (".py", 'connect(password="@", user=user)', "calvin"),
    ],
)
def test_a_secret_is_masked_by_its_name_in_any_file(suffix, text, secret):
    assert (
        masked_file(text.replace("@", secret).encode(), suffix) == text.replace("@", "***").encode()
    )


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        (".py", 'token = tokenizer.eos\nlogin(password=args.password)\nROLE_TOKEN = "assistant"'),
        (".py", 'pw = input("Password: ") + "x"\nrun(["ipmitool", "-P", password], key="name")'),
        (".sh", 'PASSWORD="$1" PASSWORD_FILE=pw.txt MAX_TOKEN=4096 X=${PASSWORD:-} Y=${SECRET:?}'),
        (".yaml", 'password: null\npad_token: endoftext\nrun: poll "${PASSWORD:?missing}"'),
        (".md", "HF_TOKEN: needed for the download"),
        (".md", "The password is in your mail. On the login node, run sbatch -p batch run.sub."),
    ],
)
def test_code_that_only_handles_secrets_is_unchanged(suffix, text):
    assert masked_file(text.encode(), suffix) == text.encode()


def test_a_log_loses_the_secrets_of_a_printed_environment():
    assert masked_log_line(b"0: IPMI_PASSWORD=calvin\n") == b"0: IPMI_PASSWORD=***\n"
    assert masked_log_line(b"{'PDU_PASSWORD': 'calvin'}") == b"{'PDU_PASSWORD': '***'}"
    assert masked_log_line(line := b"PATH=/bin MAX_TOKEN=4096\n") == line


def test_a_reproduction_is_exported_with_only_what_it_uses(tmp_path):
    vendor, ours, package = tmp_path / "vendor", tmp_path / "ours", tmp_path / "package"
    scripts = {
        "run.sub": "source config_mounts.sh config_${DGXSYSTEM}.sh; /bin/bash -c train",
        "config_mounts.sh": "MOUNTS=1",
        "config_small.sh": "source config_common.sh",
        "config_common.sh": "DEPTH=1",
        "config_large.sh": "NODES=512",
    }
    write_files(vendor, scripts)
    env = {"DGXSYSTEM": "small", "NCCL_CFG_PATH": "/in-image/nccl.yaml"}
    benchmark = {
        "ruleset": "5.1.0",
        "command": {
            "run": ["bash", f"{ours}/start.sh", f"{vendor}/run.sub", f"{ours}/made"],
            "workdir": str(vendor),
            "outputs": [f"{ours}/made/*"],
            "env": env | {"CONT": "/site/images/a.sqsh"},
        },
        "published": {"name": "Acme/box", "score_seconds": 9, "samples": 9, "env": env}
        | {"evaluations": [[9, 9, 3.0]], "system": {"image": "/vendor/images/a.sqsh"}},
    }
    files = {"start.sh": "source $1", "made/run_0/variables": "A=1", "slurm-1.out": "A=1"}
    write_files(ours, files | {"benchmark/llama31_8b.yaml": yaml.safe_dump(benchmark)})
    config = compose(["benchmark=llama31_8b"], [ours]).placed(gpus=8)
    assert vendor / "config_large.sh" in config.benchmark.pinned_files
    assert not [path for path in config.benchmark.user_files.outside if path.name == "bash"]
    assert ours / "made/run_0/variables" not in config.benchmark.pinned_files

    plan = make_plan(config, findings=[], config_dirs=[ours])
    series = Series(tmp_path / "series", plan).create()
    repeat = Repeat(series, package, ours)
    assert repeat.write(package) == []
    assert {str(path.relative_to(package)) for path in package.rglob("*") if path.is_file()} == {
        *(f"code/{name}" for name in scripts.keys() - {"config_large.sh"}),
        *("config/start.sh", "config/benchmark/llama31_8b.yaml"),
        *("config/benchmark/exported_series.yaml", "config/launcher/exported_series.yaml"),
    }
    assert repeat.outside_paths == {"/site/images/a.sqsh"}
    assert "${TRAINBENCH_OUTPUTS}/made" in " ".join(repeat.arguments())


def test_the_advice_on_placeholders_fits_what_the_user_did():
    labels = {"submission_org": "Acme", "submission_platform": "Box"}
    assert _label_advice(compose(["submission.org=Acme"]), labels) == (
        " To log them from the start, run with submission.platform=."
        " The command was given MLPERF_SUBMISSION_ORG, and has to log what it gets."
    )


def test_a_meter_that_gave_no_power_logs_is_mentioned(tmp_path):
    series = write_official_series(tmp_path / "series", "launcher.power.start=echo 0")
    system = {"submitter": "Acme", "system_name": "Box", "number_of_nodes": 2}
    _write_results(entry := Entry(series.path, series.result(), system), tmp_path / "package")
    assert "The package has no power logs, since result_0.txt has none." in entry.warnings
