"""Masks the secrets in the code and the logs that go into a package, which will be published."""

import os
import re
from collections.abc import Iterator

from trainbench.config.file_kinds import SCRIPTS, SETTINGS
from trainbench.core.logins import without_login_passwords
from trainbench.core.redaction import (
    MASK,
    SHORTEST_SECRET,
    TOKEN,
    is_generated,
    is_password_name,
    is_secret,
    redact,
    secrets_in,
    variable_behind,
)

NAME_PARTS = "PASS|PWD|SECRET|TOKEN|KEY|JWT|CREDENTIAL|PAT|AUTH"  # a secret's name has one of these
# NAME=VALUE, NAME: VALUE, ${NAME:-VALUE} and --flag VALUE. The value is not consumed, since it may
# hold further settings.
SETTING = re.compile(
    rf"(?<![\w-])(?=[\w-]{{0,100}}?(?i:{NAME_PARTS}))(?P<name>[\w-]{{1,100}})"
    r"""(?:(?P<default>:[-=])|(?P<sign>["'\] ]{0,3}[=:] *| +))(?=(?P<quote>["']?)"""
    r"""(?P<value>(?<=")[^"\n]+|(?<=')[^'\n]+|(?(default)[^\s"'}]+|[^\s"';]+)))"""
)
# A variable, a path, a flag, a placeholder, a mask, or a word that means "no password".
NO_PASSWORD = re.compile(r"(?i)([$`/~<{}(\[=-]|\*\*\*|\.\.?/).*|(null|none|true|false|yes|no),?")
REST_OF_LINE = re.compile(r"[^\r\n]*")
MAY_HOLD_SECRET = re.compile(rf"""({NAME_PARTS})\w{{0,100}}["']?[=:]""".encode())
SECRET_TOKEN = re.compile(TOKEN.pattern.encode())
PROGRAM_FILES = {".py", ".ipynb", ".c", ".cc", ".cpp", ".cu", ".h", ".go", ".rs", ".js", ".lua"}


def masked_file(content: bytes, suffix: str) -> bytes:
    text = _without_settings(content.decode(errors="surrogateescape"), suffix)
    exported = [secret for secret in secrets_in(os.environ) if variable_behind(secret)]
    return without_login_passwords(redact(text, exported)).encode(errors="surrogateescape")


def masked_log_line(line: bytes) -> bytes:
    """A command may print its environment. The events that are scored keep their values."""
    if b"MLLOG" not in line and MAY_HOLD_SECRET.search(line):
        text = _without_settings(line.decode(errors="surrogateescape"), ".log")
        line = text.encode(errors="surrogateescape")
    return SECRET_TOKEN.sub(MASK.encode(), line)


def _without_settings(text: str, suffix: str) -> str:
    """Mask each secret where it is set and, unless it is a word or a number, everywhere else."""
    kept, done, secrets = [], 0, set()
    for start, end in _secret_spans(text, suffix):
        if start >= done:
            kept.append(text[done:start])
            secrets.add(text[start:end])
            done = end
    text = MASK.join([*kept, text[done:]])
    for secret in sorted(secrets, key=len, reverse=True):
        is_mixed = re.search(r"\d", secret) and re.search(r"[A-Za-z]", secret)
        if is_mixed and len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, MASK)
    return text


def _secret_spans(text: str, suffix: str) -> Iterator[tuple[int, int]]:
    # Any other file may list the environment, where a value has no quotes and ends with its line.
    may_be_listing = suffix not in {"", *SCRIPTS, *SETTINGS, *PROGRAM_FILES}
    for setting in SETTING.finditer(text):
        name, value, (start, end) = setting["name"], setting["value"], setting.span("value")
        is_password = is_password_name(name) and not NO_PASSWORD.fullmatch(value)
        if not (is_password or is_secret(name, value)):
            continue
        if is_generated(value) or _is_literal(setting, suffix):
            is_listed = may_be_listing and setting["sign"] == "=" and not setting["quote"]
            rest = REST_OF_LINE.match(text, end) if is_listed else None
            yield start, rest.end() if rest else end


def _is_literal(setting: re.Match[str], suffix: str) -> bool:
    """Whether the value is the secret itself, unlike in `token = tokenizer.eos` or in prose."""
    name, sign, value = setting["name"], setting["sign"], setting["value"]
    if sign and sign.isspace():
        return name.startswith("--") and suffix not in PROGRAM_FILES
    if suffix in PROGRAM_FILES:
        # In `input("Password: ")`, the quote ends a string and does not start one.
        is_string = bool(setting["quote"]) and value[0] not in " ),.+%]"
        return is_string and (is_password_name(name) or (name.isupper() and not value.isalpha()))
    if setting["default"] or sign == "=":
        return True
    if suffix in SETTINGS:
        return sign != ":" and (is_password_name(name) or name.isupper())
    # A program may print its environment as a dict, or as `NAME: VALUE`.
    return name.isupper() and "_" in name and (bool(setting["quote"]) or not value.isalpha())
