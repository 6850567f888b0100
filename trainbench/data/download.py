"""Downloading one source file."""

import ast
import os
import ssl
import subprocess
import sys
from pathlib import Path
from typing import cast

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn
from unearth import PackageFinder
from unearth.auth import MultiDomainBasicAuth
from unearth.fetchers import Fetcher, PyPIClient

from trainbench.config.data import Source
from trainbench.core.errors import InfrastructureError
from trainbench.core.redaction import redact

TIMEOUT_S = 30
CHUNK_BYTES = 2**16


def download(source: Source, target: Path) -> None:
    pip = _pip_settings() if source.package else {}
    default = PackageFinder().sources[0]["url"]
    indexes = [pip.get("index-url", default)]
    indexes += pip.get("extra-index-url", "").split()
    try:
        trust = ssl.create_default_context(cafile=pip.get("cert"))
        hosts = pip.get("trusted-host", "").split()
        with PyPIClient(verify=trust, trusted_hosts=hosts, timeout=TIMEOUT_S) as client:
            client.auth = MultiDomainBasicAuth(prompting=False, index_urls=indexes)
            client.follow_redirects = True
            _save(client, source.url or _sdist_url(client, source, indexes), target, source.file)
    except Exception as error:  # the client's own errors have no public base class
        cause = str(error).partition("\n")[0] or repr(error)
        origin = f"{source.in_deb} in {source.url}" if source.in_deb else source.url
        installed = f", or install it as {source.path}" if source.path else ""
        raise InfrastructureError(
            redact(
                f"Could not download {source.file}: {cause}. Without internet, get it from "
                f"{origin or source.package}, save it under that name and run `trainbench data "
                f"fetch --from FOLDER` with the same benchmark={installed}."
            )
        ) from None


def _pip_settings() -> dict[str, str]:
    """The user's package index, as pip itself reads it from its files and variables."""
    command = [sys.executable, "-m", "pip", "config", "list"]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    listed = {key: ast.literal_eval(value) for key, _, value in (s.partition("=") for s in lines)}
    settings = (
        {"index-url": os.environ["UV_DEFAULT_INDEX"]} if "UV_DEFAULT_INDEX" in os.environ else {}
    )
    for section in ("global.", "install.", ":env:."):
        settings |= {k.removeprefix(section): v for k, v in listed.items() if k.startswith(section)}
    return settings


def _sdist_url(client: PyPIClient, source: Source, indexes: list[str]) -> str:
    finder = PackageFinder(cast(Fetcher, client), index_urls=indexes, ignore_compatibility=True)
    for package in finder.find_matches(str(source.package)):
        if package.link.filename == source.file:
            return package.link.url_without_fragment
    raise LookupError(f"the package index is unreachable or does not offer {source.package}")


def _save(client: PyPIClient, url: str, target: Path, name: str) -> None:
    console = Console(stderr=True)
    console.print(f"Downloading {name}", markup=False, highlight=False)
    columns = TextColumn(name, markup=False), BarColumn(), DownloadColumn(), TransferSpeedColumn()
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    # Without this a server may label a .gz as compressed in transit, and it would be unpacked.
    as_is = {"Accept-Encoding": "identity"}
    with client.stream("GET", url, headers=as_is) as response, target.open("wb") as file, progress:
        response.raise_for_status()
        task = progress.add_task("", total=int(response.headers.get("Content-Length", 0)) or None)
        for chunk in response.iter_raw(CHUNK_BYTES):
            progress.advance(task, file.write(chunk))
