"""Keeping tokens and passwords out of logs, plans and MLflow."""

import os
import re
from collections.abc import Mapping
from functools import cache
from urllib.parse import unquote

MASK = "***"
SHORTEST_SECRET = 6  # masking "1" or "true" everywhere would only destroy the log

_SECRET_NAME = re.compile(
    r"(TOKEN|(^|_)(PASS|JWT|CREDENTIALS?))_?\d*$"
    r"|(PASSWORD|(^|_)(SECRETS?|PASSWD|PASSPHRASE|API_?KEY|(ACCESS|PRIVATE|AUTH)_KEY))"
    r"($|_(?!PATH$|FILE$|ID$|DIR$|MODE$))",
    re.IGNORECASE,
)
_TOKEN_OF_TEXT = re.compile(r"(?i)(^|_)(PAD|BOS|EOS|UNK|MASK|SEP|CLS|PER|MAX|START|END)_TOKEN")
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]{1,100})=["']?(?![$`/]|\d+\b)[^\s"']{6}""")
_URL_USER = re.compile(r"(?<=://)[^/\s:@]{0,256}:(?P<password>[^/\s]{1,1024})@")
_URL_QUERY = re.compile(r"(?i)(?<=[?&])(\w{0,32}(?:token|password|secret|key)=)([^&\s]+)")


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _TOKEN_OF_TEXT.search(name)


def secrets_in(environment: Mapping[str, str]) -> list[str]:
    """Longest first, so that one secret inside another leaves nothing behind."""
    found = set()
    for name, value in environment.items():
        if is_secret_name(name):
            found.add(value)
        for password in _URL_USER.findall(value) + [v for _, v in _URL_QUERY.findall(value)]:
            found |= {password, unquote(password)}
    # Masking a bare number could damage a logged time.
    masked = (s for s in found if len(s) >= SHORTEST_SECRET and not s.replace(".", "").isdigit())
    return sorted(masked, key=len, reverse=True)


def assigned_secret(text: str) -> str | None:
    """The name of a secret that a shell line or a flag sets to a literal value."""
    names = (name.strip("-").replace("-", "_") for name in _ASSIGNMENT.findall(text))
    return next(filter(is_secret_name, names), None)


def variable_behind(text: str) -> str | None:
    """The variable whose secret is in a text. A password that is a plain word proves nothing."""
    for name, value in os.environ.items():
        if any(s in text and not (s.isalpha() and s.islower()) for s in _secrets_of(name, value)):
            return name
    return None


@cache
def _secrets_of(name: str, value: str) -> list[str]:
    return secrets_in({name: value})


def redact(text: str, secrets: list[str] | None = None) -> str:
    """Mask passwords in URLs, and the secrets of this process's environment unless given."""
    if "://" in text:
        text = _URL_QUERY.sub(rf"\1{MASK}", _URL_USER.sub(f"{MASK}@", text))
    for secret in secrets_in(os.environ) if secrets is None else secrets:
        text = text.replace(secret, MASK)
    return text
