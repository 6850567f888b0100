"""Recognising tokens and passwords, and masking them in logs and messages."""

import os
import re
from collections.abc import Mapping
from functools import cache
from urllib.parse import unquote

MASK = "***"
SHORTEST_SECRET = 6  # masking "1" or "true" everywhere would only destroy the log
SHORTEST_GENERATED = 16  # a run of this many letters and digits looks like a generated key

# Stored plans are validated with this pattern, so it must not come to match more names.
_SECRET_NAME = re.compile(
    r"(TOKEN|(^|_)(PASS|JWT|CREDENTIALS?))_?\d*$"
    r"|(PASSWORD|(^|_)(SECRETS?|PASSWD|PASSPHRASE|API_?KEY|(ACCESS|PRIVATE|AUTH)_KEY))"
    r"($|_(?!PATH$|FILE$|ID$|DIR$|MODE$))",
    re.IGNORECASE,
)
_TOKENIZER_TOKEN_NAME = re.compile(
    r"(?i)(^|_)(PAD|BOS|EO[DST]|UNK|MASK|SEP|CLS|PER|MAX|START|END|STOP|SPECIAL|IMAGE)_TOKEN"
)
# Names that mean a secret whatever their value looks like.
_CREDENTIAL_NAME = re.compile(
    r"(?i)(^|_)(HF|HUB|HUGGING_?FACE|WANDB|NGC|NVIDIA|COMET|NEPTUNE|MLFLOW|KAGGLE|OPENAI|ANTHROPIC"
    r"|GH|GITHUB|GITLAB|AWS|AZURE|API|AUTH|ACCESS|ACCOUNT|LICEN[CS]E|ENCRYPTION|SIGNING)"
    r"_?(KEY|TOKEN|PAT)_?\d*$|^TOKEN$|(PASSWORD|PASSWD|SECRET)$"
)
# Names that mean a secret only if their value looks generated.
_KEY_NAME = re.compile(r"(?i)(^|_)(KEY|PAT|AUTH|PWD)_?\d*$")
_HARMLESS_NAME = re.compile(
    r"(?i)(SORT|CACHE|PUBLIC|PRIMARY|PARTITION|GROUP|INDEX|METRIC|DATA|S3|OBJECT)_KEY$"
    r"|_(ENV|VAR|VARIABLE|NAME|STDIN)$"
)
# A variable, a path, a flag, a placeholder or a tokenizer's special token, a number, a file.
_HARMLESS_VALUE = re.compile(r"[$`\\/~<\[{*-].*|\.\.?/.*|[\d.]+|.*\.(py|sh|txt|json|ya?ml|pem)")
# NAME=VALUE, NAME: VALUE and --flag VALUE. The value is not consumed, since it may be a flag.
_SETTING = re.compile(
    r"""(?<![\w-])(?:([\w-]{1,100})["']?(=|: ?)|(--?[\w.-]{1,100})["']?[\s,]+)"""
    r"""["']?(?=([^\s"',;\]}]{1,200}))"""
)
# Tokens whose issuers give them a prefix, and the credentials of an HTTP header.
TOKEN = re.compile(
    r"\b(?:(?:hf|gh[opsu])_[A-Za-z0-9]{30,}|(?:github_pat_|glpat-|nvapi-|xox[bp]-)[\w-]{20,}"
    r"|sk-(?=[\w-]{0,200}[A-Z])[\w-]{32,}|Authorization: ?(?:Bearer|Basic|[Tt]oken) [\w.+/=-]{6,})"
)
_URL_USER = re.compile(
    r"(?<=://)(?P<user>[^/\s:@]{0,256})(?::(?P<password>[^/\s]{1,1024}))?@(?!sha256:)"
)
_ORDINARY_USER_NAME = re.compile(r"(?!.*(token|secret))[a-z][a-z.-]{0,14}\d{0,2}")
_URL_QUERY = re.compile(
    r"(?i)(?<=[?&])([\w-]{0,32}(?:token|password|secret|key|signature)|sig)=([^&\s]+)"
)
_VARIABLE = re.compile(r"""["']?\$(\{?[A-Z_][A-Z0-9_]*\}?(?!\w)|[{(])""")


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _TOKENIZER_TOKEN_NAME.search(name)


def is_password_name(name: str) -> bool:
    """Whether the name says that its value is a password, however short or plain that is."""
    return _as_variable(name).upper().endswith(("PASSWORD", "PASSWD", "PASSPHRASE", "SECRET"))


def is_generated(value: str) -> bool:
    """Whether a value has a long run of mixed letters and digits, as keys have and names do not."""
    runs = re.findall(rf"[A-Za-z0-9+]{{{SHORTEST_GENERATED},}}|[0-9a-f-]{{32,}}", value)
    return any(re.search(r"\d", run) and re.search(r"[A-Za-z]", run) for run in runs)


def is_secret(name: str, value: str) -> bool:
    """Whether a variable, key or flag of this name holds a secret when it has this value."""
    name = _as_variable(name)
    if len(value) < SHORTEST_SECRET or _HARMLESS_VALUE.fullmatch(value):
        return False
    if _HARMLESS_NAME.search(name):
        return False
    if is_secret_name(name) or _CREDENTIAL_NAME.search(name):
        return True
    return bool(_KEY_NAME.search(name)) and is_generated(value)


def _as_variable(name: str) -> str:
    return re.sub(r"[.-]", "_", name.lstrip("-"))


def _is_plain_word(text: str) -> bool:
    return text.isalpha() and text.islower()


def assigned_secret(text: str) -> str | None:
    """The variable, key or flag that a shell line or a command sets to a literal secret."""
    for name, sign, flag, value in _SETTING.findall(text):
        # `--two-pass enabled` and `echo token: missing` hold no secret.
        is_prose = _is_plain_word(value) and sign != "="
        if is_prose and not _CREDENTIAL_NAME.search(_as_variable(flag)):
            continue
        if is_secret(name or flag, value):
            return str(name or flag)
    return None


def secrets_in(environment: Mapping[str, str]) -> list[str]:
    """The secrets among the variables, longest first, since one secret may contain another."""
    found = set()
    for name, value in environment.items():
        if is_secret_name(name) or is_secret(name, value):
            found.add(value)
        in_urls = [*map(_user_secret, _URL_USER.finditer(value))]
        in_urls += map(_query_secret, _URL_QUERY.finditer(value))
        found |= {*in_urls, *map(unquote, in_urls)}
    # Masking a bare number could damage a logged time.
    masked = (s for s in found if len(s) >= SHORTEST_SECRET and not s.replace(".", "").isdigit())
    return sorted(masked, key=len, reverse=True)


def _user_secret(match: re.Match[str]) -> str:
    """The password in a URL or, since Git hosts take one there, a token in the user's place."""
    user, password = match["user"], match["password"]
    if password in (None, "x-oauth-basic"):
        is_web = match.string.endswith(("http://", "https://"), 0, match.start())
        password = user if is_web and not _ORDINARY_USER_NAME.fullmatch(user) else ""
    return "" if _VARIABLE.match(password) else password


def _query_secret(match: re.Match[str]) -> str:
    return "" if _HARMLESS_NAME.search(match[1]) or _VARIABLE.match(match[2]) else match[2]


def variable_behind(text: str) -> str | None:
    """The exported variable whose secret is in a text. Plain words and paths are ignored."""
    for name, value in os.environ.items():
        for secret in _secrets_of(name, value):
            is_path = secret.startswith("/") and os.access(secret, os.F_OK)
            if secret in text and not _is_plain_word(secret) and not is_path:
                return name
    return None


@cache
def _secrets_of(name: str, value: str) -> list[str]:
    return secrets_in({name: value})


def redact(text: str, secrets: list[str] | None = None) -> str:
    """Mask tokens, secrets in URLs, and the secrets of this process's environment unless given."""
    if "://" in text:
        text = _URL_USER.sub(lambda m: f"{MASK}@" if _user_secret(m) else m[0], text)
        text = _URL_QUERY.sub(lambda m: f"{m[1]}={MASK}" if _query_secret(m) else m[0], text)
    for secret in secrets_in(os.environ) if secrets is None else secrets:
        text = text.replace(secret, MASK)
    return TOKEN.sub(MASK, text)
