"""Secrets stay out of everything that is stored or printed, and honest configs pass."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CONFIGS, folder_with

from trainbench.config.compose import compose, compose_inference
from trainbench.config.overrides import axes_of
from trainbench.config.schema import Config
from trainbench.config.secrets import refuse_secrets_in_source
from trainbench.core.errors import BadInput
from trainbench.core.logins import without_login_passwords
from trainbench.core.redaction import redact, secrets_in
from trainbench.jobs.plan import Amendment

SECRET = "x7Kq92mPz4Lw81Rt"
PREFIXED = "hf_" + "aB" * 17  # made up, in the shape of a Hugging Face token


def refusal(action, *arguments):
    with pytest.raises(BadInput, match="stored with the results") as caught:
        action(*arguments)
    assert SECRET not in str(caught.value) and PREFIXED not in str(caught.value)
    return str(caught.value)


def with_command(tmp_path, run):
    text = f"defaults: [scripted, _self_]\ncommand: {{run: {json.dumps(run)}}}"
    return compose(["benchmark=mine"], [*folder_with(tmp_path, benchmark__mine=text), CONFIGS])


@pytest.mark.parametrize(
    "line",
    [
        f"train --hf-token {SECRET}",
        "train --hf_token abcdefgh",
        f"train --verbose --token {SECRET}",
        f"train --wandb.key={SECRET}",
        f"train --our-service-key {SECRET}",
        "train --password swordfish",
        f"train {PREFIXED}",
        f"env NGC_KEY={SECRET} train",
        f"pip install git+https://{SECRET}@example.org/a.git",
        f"git clone https://{SECRET}:x-oauth-basic@example.org/a.git",
        f"wget https://example.org/a?sv=1&sig={SECRET}",
        f"curl -H 'Authorization: Bearer {SECRET}' example.org",
        f"curl -H 'X-Api-Key: {SECRET}' example.org",
        f"curl -u me:{SECRET} example.org",
        f"docker login -u me -p {SECRET}",
        f"wandb login {SECRET}{SECRET}",
    ],
)
def test_a_command_with_a_secret_is_refused(tmp_path, line):
    for run in (line, line.split()):
        assert "benchmark.command.run" in refusal(with_command, tmp_path, run)


@pytest.mark.parametrize(
    "line",
    [
        "train --pad-token '<|pad|>' --eod-token endoftext --unk-token UNK_ID1 --tokenizer gpt2-xl",
        "train --max-tokens 4096 --max-token 1048576 --two-pass enabled --sort-key length2",
        'train --hf-token "$HF_TOKEN" --api-key ${KEY} --token=$(cat token) --password `pw`',
        "train --use-auth-token --epochs 3 --token-file secret1.txt --api-key-env MY_KEY",
        "python --use-auth-token train.py --metric-key eval_accuracy_top1",
        "git clone git@example.org:a/b.git ssh://git@example.org/a https://alice@example.org/a",
        "git clone https://$TOKEN@example.org/a https://me:${TOKEN}@example.org/a?token=$TOKEN",
        "docker login --password-stdin nvcr.io; mkdir -p results",
        "run docker://ubuntu:22.04@sha256:0a1b2c3d abfss://data2024x@account.example.org",
        "env SORT_KEY=created_at CACHE_KEY=0123456789abcdef0123 SSH_KEY=/home/me/id train",
        "echo token: missing",
        "squeue -u me -p gpu; sshpass -e ssh -p 2222 pdu; snmpget -v2c -c public pdu power.0",
    ],
)
def test_an_honest_command_is_accepted(tmp_path, line):
    assert with_command(tmp_path, [line]).benchmark.command.run == [line]
    assert with_command(tmp_path, line.split()).benchmark.command.run == line.split()


@pytest.mark.parametrize(
    "override",
    [
        f"launcher.env.WANDB_KEY={SECRET}",
        "launcher.env.NGC_KEY=abcdefgh",
        f"launcher.env={{OUR_KEY:{SECRET}}}",
        f"launcher.bind=[run,--hf-token,{SECRET}]",
        f"benchmark.deepspeed.extra.hub.auth.hf_token={SECRET}",
        f"benchmark.runs=({PREFIXED}",
        PREFIXED,
    ],
)
def test_an_override_with_a_secret_is_refused_even_if_a_later_one_replaces_it(override):
    words = [override, override.partition("=")[0] + "=null"]
    refusal(compose, words)
    refusal(compose_inference, words)
    refusal(axes_of, words, "scale")


def test_honest_variables_are_accepted():
    env = {"SORT_KEY": "created_at", "WANDB_KEY": None, "WANDB_MODE": "offline"}
    words = [f"launcher.env.{name}={value or 'null'}" for name, value in env.items()]
    assert compose(words).launcher.env == env


def test_a_secret_in_an_env_file_or_behind_an_interpolation(tmp_path, monkeypatch):
    (tmp_path / "env.sh").write_text(f"export WANDB_KEY={SECRET}\n")
    words = ["benchmark=scripted", f"benchmark.command.env_file={tmp_path}/env.sh"]
    assert "write `WANDB_KEY: null`" in refusal(compose, words, [CONFIGS])
    monkeypatch.setenv("NGC_KEY", SECRET)
    assert "the secret in $NGC_KEY" in refusal(compose, ["benchmark.runs=${oc.env:NGC_KEY}"])


def test_a_syntax_error_does_not_quote_its_line(tmp_path):
    folders = folder_with(tmp_path, launcher__site=f"kind: local\nenv: {{A: '{SECRET}}}")
    with pytest.raises(BadInput, match=r"not valid YAML: .* at line 2") as caught:
        compose(["launcher=site"], folders)
    assert SECRET not in str(caught.value)


def test_a_secret_in_a_python_file(tmp_path, monkeypatch):
    (folder,) = folder_with(tmp_path, launcher__site="kind: local")
    monkeypatch.setenv("HF_TOKEN", "hf_abc123")
    for code in ("login('hf_abc123')", f"login('{PREFIXED}')", f"env['WANDB_KEY'] = '{SECRET}'"):
        (folder / "mine.py").write_text(code)
        assert "mine.py contains" in refusal(compose, [], [folder])
    honest = "token = os.environ['HF_TOKEN']\npad_token = '<pad_0>'\nkey = 'input_ids'\n"
    (folder / "mine.py").write_text(honest + "url = f'https://{user}:{password}@host'")
    assert compose([], [folder]).benchmark.name == "llama_tiny"


def test_a_stored_plan_with_a_secret_still_opens_and_resume_adds_none():
    stored = compose(["benchmark=scripted", "launcher=ray"], [CONFIGS]).model_dump(mode="json")
    stored["launcher"]["env"] = {"WANDB_KEY": SECRET}
    stored["benchmark"]["command"]["run"] += ["--hf-token", SECRET]
    config = Config.model_validate(stored)
    assert Amendment(launcher={"retries": "5"}).applied_to(config).launcher.retries == 5
    refusal(Amendment(launcher={"address": f"https://{SECRET}@127.0.0.1"}).applied_to, config)


@given(
    st.sampled_from(["WANDB_KEY", "NGC_KEY", "OUR_KEY", "GH_PAT", "PIP_INDEX_URL"]),
    st.from_regex(r"[A-Za-z]\d[A-Za-z0-9]{14,40}", fullmatch=True),
)
def test_an_exported_key_is_masked(name, key):
    value = f"https://{key}@example.org/simple" if name.endswith("URL") else key
    assert redact(f"using {key}.", secrets_in({name: value})) == "using ***."


METER_LOGINS = [
    "ipmitool -I lanplus -H bmc -U root -P {} dcmi power reading",
    "ipmitool -H bmc \\\n  -P{} dcmi power reading",
    "ipmi-dcmi -h bmc -u root -p {} --get-system-power-statistics",
    "sudo /usr/sbin/ipmi-sensors --password={}",
    "ipmiutil dcmi power -N bmc -U root -P {}",
    "racadm -r bmc -u root -p {} getsensorinfo",
    "ilorest get PowerConsumedWatts --url bmc -u root -p {}",
    "redfishtool -r bmc -u root -p {} Chassis Power",
    "SMCIPMITool bmc ADMIN {} pminfo",
    "curl -sku root:{} https://bmc/redfish/v1/Chassis/1/Power",
    "snmpget -v3 -u me -a SHA -A {0} -x AES -X {0} pdu power.0",
    "snmpwalk -v2c -c {} pdu",
    "sshpass -p {} ssh pdu",
]


def with_meter(tmp_path, line):
    text = json.dumps({"kind": "local", "power": {"start": line}})
    return compose(["launcher=metered"], folder_with(tmp_path, launcher__metered=text))


@pytest.mark.parametrize("line", [*METER_LOGINS, "./our-pdu -u admin -p {}"])
def test_a_meter_takes_its_password_from_a_variable(tmp_path, line):
    with pytest.raises(BadInput, match=r'launcher\.power\.start.*write "\$BMC_PASSWORD"') as error:
        with_meter(tmp_path, line.format("calvin"))
    assert "calvin" not in str(error.value)
    assert with_meter(tmp_path, line.format('"$BMC_PASSWORD"')).launcher.power


@pytest.mark.parametrize("line", METER_LOGINS)
def test_the_whole_password_of_a_login_is_masked(line):
    assert without_login_passwords(line.format("admin")) == line.format("***")
    assert without_login_passwords(line.format("Ab,1!")) == line.format("***")


def test_a_python_poller_in_the_config_folder_has_no_password():
    for text in ('PASSWORD = "Calvin2024"', 'run(["ipmitool", "-P", "calvin"])'):
        with pytest.raises(BadInput, match="contains a password"):
            refuse_secrets_in_source(text, Path("poll.py"))
    honest = 'run(["ipmitool", "-P", password]); f"racadm -p {pw}"; ["password", "hostname"]'
    refuse_secrets_in_source(honest, Path("poll.py"))
