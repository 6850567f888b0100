"""The twins' data sets, from local copies and never from the internet."""

import functools
import os
import shutil
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

from support import SHARED, require
from trainbench.config.compose import compose
from trainbench.data.cache import fetch, folder_of


@functools.cache
def fetch_from_shared(benchmark, cache):
    """The prepared folder. Sources come from Debian's packages, the cache or ../shared/datasets."""
    data = compose([f"benchmark={benchmark}"]).benchmark.data
    with (
        mock.patch.dict(os.environ, TRAINBENCH_DATA=str(cache)),
        tempfile.TemporaryDirectory() as scratch,
    ):
        if not folder_of(data).is_dir():
            _gather(data, Path(scratch))
        return fetch(data, {}, Path(scratch)).folder


def _gather(data, folder):
    if installed := [source.path for source in data.sources if source.path]:
        require(all(path.is_file() for path in installed), f"needs {installed[0]} from Debian")
        return
    archive = SHARED / "datasets" / f"{data.name}.tar.xz"
    require(archive.is_file(), f"needs {archive}")
    if data.sources[0].members:
        shutil.copyfile(archive, folder / data.sources[0].file)
        return
    with tarfile.open(archive) as tar:
        for member in filter(tarfile.TarInfo.isfile, tar):
            (folder / Path(member.name).name).write_bytes(tar.extractfile(member).read())
