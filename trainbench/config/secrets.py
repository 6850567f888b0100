"""Refusing secrets in what is stored with the results: the config, overrides and Python files.

These checks run when a config is composed. They are not validators of the models, which must go
on accepting every plan that an earlier release stored.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainbench.core.command_line import split
from trainbench.core.errors import BadInput
from trainbench.core.logins import has_user_and_password, without_login_passwords
from trainbench.core.redaction import (
    TOKEN,
    assigned_secret,
    is_generated,
    is_password_name,
    is_secret,
    redact,
    variable_behind,
)

# A name and the string assigned to it, as in `name = "value"` or `"name": "value"`.
PYTHON_SETTING = re.compile(r"""(?<![\w-])([\w-]{1,100})["'\] ]{0,3}[=:,] *["']([^\s"']+)["']""")


def refuse_secrets(value: Any, key: str = "") -> None:
    """Refuse a config, or the part of it at `key`, if it contains a secret."""
    if isinstance(value, dict):
        for name, inner in value.items():
            refuse_secrets(inner, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            refuse_secrets(item, f"{key}.{index}")
        # In a command given as a list, a flag and its value are separate items.
        _refuse_in_text(" ".join(item for item in value if isinstance(item, str)), key)
    elif isinstance(value, str | Path):
        _refuse_in_text(str(value), key)


def refuse_secrets_in_overrides(overrides: Iterable[str]) -> None:
    """Check every override, because even those that a later override replaces are stored."""
    for override in overrides:
        key, value = split(override)
        if value and re.fullmatch(r"~?[\w.-]+", key):
            _refuse_in_text(value, key)
        else:
            _refuse_in_text(override, "An override")


def refuse_secrets_in_source(text: str, path: Path) -> None:
    if variable := variable_behind(text):
        what = f"the secret in ${variable}"
    elif (
        TOKEN.search(text)
        or without_login_passwords(text) != text
        or any(_is_literal_secret(*setting) for setting in PYTHON_SETTING.findall(text))
    ):
        what = "a password or a token"
    else:
        return
    raise BadInput(
        f"{path} contains {what}, and the Python files of a config folder are stored with the "
        "results. Export it in your shell, and read it from os.environ."
    )


def _is_literal_secret(name: str, value: str) -> bool:
    """In code, a word such as `hostname` or `BMC_PASSWORD` may just be the next item of a list."""
    is_word = re.fullmatch(r"[a-z_]+|[A-Z_]+", value)
    is_password = is_password_name(name) and not is_word
    return is_secret(name, value) and (is_password or is_generated(value))


def _refuse_in_text(text: str, key: str) -> None:
    section, _, name = key.rpartition(".")
    is_meter = key.startswith("launcher.power")
    if variable := variable_behind(text):
        problem = f"{key} contains the secret in ${variable}"
    elif assigned_secret(f"--{name} {text}") == f"--{name}":
        problem = f"{key} looks like a secret"
    elif flag := assigned_secret(text):
        problem = f"In {key}, {flag} looks like a secret"
    elif redact(text, []) != text or without_login_passwords(text) != text:
        problem = f"{key} contains a password or a token"
    elif is_meter and has_user_and_password(text):
        problem = f"{key} contains a password"
    else:
        return
    if section.endswith(".env"):
        remedy = f"Export it in your shell and write `{name}: null` to pass it on."
    elif is_meter:
        remedy = (
            'Export it in your shell as BMC_PASSWORD, write "$BMC_PASSWORD" in its place, and add '
            "`BMC_PASSWORD: null` to launcher.env. Or have the tool read it from a file, as "
            "`ipmitool -f FILE` does."
        )
    elif key.startswith("system."):
        remedy = "Keep it in an environment variable, and name that in system.api_key_env."
    else:
        remedy = "Keep it in an environment variable, and name the variable instead."
    raise BadInput(f"{problem}, and configs are stored with the results. {remedy}")
