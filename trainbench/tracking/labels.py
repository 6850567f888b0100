"""What tells the jobs of one benchmark apart: `name=`, `tags.KEY=` and the git commit.

Labels are no part of a config, so they cannot change a result's identity.
"""

import re
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import Field

from trainbench.core.command_line import split
from trainbench.core.errors import BadInput
from trainbench.core.models import Frozen
from trainbench.tracking.store import MAX_KEY_LENGTH, MAX_VALUE_LENGTH

NAME, TAGS = "name", "tags."
MAX_NAME_LENGTH = 200  # leaves room for the verdict and the score in the name of an MLflow run
MAX_TAGS = 100
TAG_KEY = re.compile(r"\w[\w.-]*")
# The tags that trainbench and MLflow write themselves.
OWN_TAG = re.compile(
    r"(mlflow|trainbench|system|rcp|node)\..*|benchmark|division|exclude|findings|folder|kind"
    r"|measure|metric|name|nodes|overrides|ruleset|runs|scenario|shortened|source|subject"
    r"|verdict|winner",
    re.IGNORECASE,
)
GIT_TAGS = "mlflow.source.git."
GIT_TIMEOUT_S = 10
# Git must neither take a lock nor start a program that the repository's config names.
GIT = ("git", "--no-optional-locks", "-c", "core.fsmonitor=false")
SHORT_HASH = 12


class Commit(Frozen):
    hash: str
    is_dirty: bool  # a tracked file differs from the commit
    branch: str | None = None

    def __str__(self) -> str:
        return self.hash[:SHORT_HASH] + (" (dirty)" if self.is_dirty else "")


class Labels(Frozen):
    name: str | None = None
    tags: dict[str, str] = Field(default_factory=dict)
    commit: Commit | None = None

    @classmethod
    def from_overrides(cls, overrides: Sequence[str]) -> Self:
        """Read the labels among the overrides, and refuse any that MLflow could not store."""
        from trainbench.config.secrets import refuse_secrets_in_overrides

        words = list(filter(is_label, overrides))
        refuse_secrets_in_overrides(words)
        for word in words:
            _check(word)
        given = dict(map(split, words))
        name = given.pop(NAME, None)
        if len(given) > MAX_TAGS:
            raise BadInput(f"A job takes at most {MAX_TAGS} tags.")
        return cls(name=name or None, tags={k.removeprefix(TAGS): v for k, v in given.items()})

    @classmethod
    def from_mlflow_tags(cls, tags: Mapping[str, str]) -> Self:
        """The labels of a published job, with any tags that were added in MLflow since."""
        commit = None
        if found := tags.get(f"{GIT_TAGS}commit"):
            is_dirty = tags.get(f"{GIT_TAGS}dirty") == "true"
            commit = Commit(hash=found, is_dirty=is_dirty, branch=tags.get(f"{GIT_TAGS}branch"))
        users = {key: value for key, value in tags.items() if not OWN_TAG.fullmatch(key)}
        return cls(name=tags.get(NAME) or tags.get("mlflow.runName"), tags=users, commit=commit)

    @property
    def overrides(self) -> list[str]:
        """The words that give a job this name and these tags."""
        name = [f"{NAME}={self.name}"] if self.name else []
        return [*name, *(f"{TAGS}{key}={value}" for key, value in self.tags.items())]

    @property
    def mlflow_tags(self) -> dict[str, str]:
        tags = self.tags | ({NAME: self.name} if self.name else {})
        if commit := self.commit:
            tags[f"{GIT_TAGS}commit"] = commit.hash
            tags[f"{GIT_TAGS}dirty"] = str(commit.is_dirty).lower()
            if commit.branch:
                tags[f"{GIT_TAGS}branch"] = commit.branch
        return tags

    @property
    def facts(self) -> dict[str, str]:
        """The commit and the tags, with the keys that a comparison's list of changes uses."""
        commit = {"commit": str(self.commit)} if self.commit else {}
        return commit | {TAGS + key: value for key, value in self.tags.items()}


def is_label(override: str) -> bool:
    key = split(override)[0]
    return "=" in override and (key in (NAME, "tags") or key.startswith(TAGS))


def _check(word: str) -> None:
    key, value = split(word)
    if word.encode(errors="ignore").decode() != word or "\0" in word:
        raise BadInput(f"The value of {key!a} is not valid UTF-8 text.")
    if key != NAME:
        tag = key.removeprefix(TAGS)
        if tag == key or not TAG_KEY.fullmatch(tag) or len(tag) > MAX_KEY_LENGTH:
            raise BadInput(
                f"{key[:80]!r} cannot be a tag. Write tags.KEY=VALUE, where KEY has at most "
                f"{MAX_KEY_LENGTH} letters, digits, underscores, dots and hyphens."
            )
        if OWN_TAG.fullmatch(tag):
            raise BadInput(f"trainbench or MLflow sets the tag {tag} itself. Choose another key.")
    limit = MAX_NAME_LENGTH if key == NAME else MAX_VALUE_LENGTH
    if len(value) > limit:
        raise BadInput(f"{key} has {len(value):,} characters, and may have at most {limit:,}.")


def commit_of(folders: Iterable[Path]) -> Commit | None:
    """The commit of the first folder that lies in a git repository, if git can read it."""
    for folder in map(Path.resolve, folders):
        with suppress(OSError, subprocess.SubprocessError):
            if any((parent / ".git").exists() for parent in (folder, *folder.parents)):
                return _read_commit(folder)
    return None


def _read_commit(folder: Path) -> Commit | None:
    # Untracked files do not make it dirty, because results are often written into the repository.
    status = [*GIT, "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    done = subprocess.run(status, cwd=folder, capture_output=True, timeout=GIT_TIMEOUT_S)
    text = done.stdout.decode(errors="replace")
    if not (commit := re.search(r"^# branch\.oid ([0-9a-f]+)$", text, re.MULTILINE)):
        return None
    branch = re.search(r"^# branch\.head (?!\(detached\))(.+)$", text, re.MULTILINE)
    is_dirty = any(not line.startswith("#") for line in text.splitlines())
    return Commit(hash=commit[1], is_dirty=is_dirty, branch=branch[1] if branch else None)
