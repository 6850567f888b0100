import gzip
import hashlib
import mmap
import shutil
import subprocess
import tarfile

import pytest
from support import require

from trainbench.config.data import Data
from trainbench.core.errors import BadInput
from trainbench.data import node
from trainbench.data.cache import fetch
from trainbench.data.node import evict, is_cached
from trainbench.data.sources import from_deb


def test_eviction_is_reported_truthfully(request):
    path = request.config.cache.mkdir("pages") / "file"  # the temporary folder may be in memory
    path.write_bytes(b"x" * 2**20)
    assert is_cached(path)
    require(evict(path), "the checkout is on a file system that keeps its pages")
    assert not is_cached(path)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        assert mapped[:] == b"x" * 2**20
        assert not evict(path)


def supplied(folder):
    parts = [
        {"what": "Clicks (4 TB)", "how": "Ask the shop.", "files": ["days/*.npy"]},
        {"what": "Weights", "how": "Ask the lab.", "files": ["model/weights.bin"]},
    ]
    return Data(name="big", supplied=parts, folder=folder)


def test_supplied_data_is_named_when_missing_and_then_read_in_place(tmp_path):
    data = supplied(folder := tmp_path / "a [b]")
    (folder / "days").mkdir(parents=True)
    (folder / "days/._0.npy").write_text("left by macOS")
    with pytest.raises(BadInput, match=r"(?s)into .*a \[b\].*Ask the shop.*days/\*.npy.*the lab"):
        fetch(data, {})
    with (folder / "days/0.npy").open("wb") as file:
        file.truncate(2**40)  # hashing this would take the better part of an hour
    with pytest.raises(BadInput, match=r"folder=.\n- Weights. Ask the lab.\n  Missing: model/w"):
        fetch(data, {})
    (tmp_path / "weights.bin").write_text("1234")
    (folder / "model").symlink_to(tmp_path)
    before = sorted(tmp_path.glob("*/*/*"))
    prepared = fetch(data, {}, repair=True)
    assert (node.locate(prepared), node.problem_with(prepared)) == (folder, None)
    assert sorted(tmp_path.glob("*/*/*")) == before
    assert data.digest == supplied(tmp_path).digest

    (tmp_path / "weights.bin").write_text("1235")
    assert "weights.bin differs from when" in node.problem_with(prepared)
    (folder / "days/1.npy").symlink_to("nowhere")
    with pytest.raises(BadInput, match=r"cannot read .*1\.npy"):
        fetch(data, {})
    (folder / "days/1.npy").unlink()
    (folder / "days/0.npy").unlink()
    assert "matches 0 files, not 1" in node.problem_with(prepared)


def test_every_missing_day_and_shard_is_named_at_once(tmp_path):
    part = {"what": "All", "how": "Ask.", "files": ["*.npy", "*.arrow", "*.safetensors"]}
    data = Data(name="big", folder=tmp_path, supplied=[part | {"required": ["{a,b}_{08..10}.npy"]}])
    missing = ["a_09.npy", "b_10.npy", "data-00000-of-00002.arrow", "m-00003-of-00003.safetensors"]
    present = ["a_08.npy", "a_10.npy", "b_08.npy", "b_09.npy", "data-00001-of-00002.arrow"]
    for name in (*present, "m-00001-of-00003.safetensors", "m-00002-of-00003.safetensors"):
        (tmp_path / name).touch()
    with pytest.raises(BadInput, match=f"Missing: {', '.join(missing)}$"):
        fetch(data, {})
    for name in missing:
        (tmp_path / name).touch()
    assert fetch(data, {}).supplied
    assert data.digest == Data(name="big", supplied=[part]).digest


def test_supplied_files_are_evicted(request):
    folder = request.config.cache.mkdir("supplied")
    for name in ("days/0.npy", "model/weights.bin"):
        (path := folder / name).parent.mkdir(exist_ok=True)
        path.write_bytes(b"x" * 2**16)
    prepared = fetch(supplied(folder), {})
    assert is_cached(path)
    require(node.clear_cache(prepared), "the checkout is on a file system that keeps its pages")
    assert not is_cached(path)


@pytest.mark.parametrize("packing", ["w:gz", "w:xz"])
def test_a_pin_of_the_content_holds_however_it_is_packed(tmp_path, monkeypatch, packing):
    monkeypatch.setenv("TRAINBENCH_DATA", str(tmp_path / "cache"))
    for name in "ba":
        (tmp_path / f"{name}.txt").write_text(name)
    with tarfile.open(tmp_path / "t.tar", packing) as tar:
        for name in ("b.txt", "a.txt"):
            tar.add(tmp_path / name, f"{packing}/{name}")
    (tmp_path / "g.gz").write_bytes(gzip.compress(b"ab", compresslevel=len(packing)))
    pin = {"sha256": hashlib.sha256(b"ab").hexdigest()}
    for source in ({"file": "t.tar", "members": "*.txt"}, {"file": "g.gz", "gunzipped": True}):
        data = Data(name="packed", sources=[source | pin])
        whole = (path := tmp_path / source["file"]).read_bytes()
        path.write_bytes(whole[: len(whole) // 3])
        with pytest.raises(BadInput, match="is not a whole"):
            fetch(data, {}, tmp_path)
        path.write_bytes(whole)
        assert list(fetch(data, {}, tmp_path).files) == [source["file"]]


def test_a_file_is_taken_out_of_a_debian_package(tmp_path):
    require(shutil.which("dpkg-deb"), "needs dpkg-deb")
    for name, text in {
        "DEBIAN/control": "Package: p\nVersion: 1\nArchitecture: all\n",
        "usr/share/words": "to be",
    }.items():
        (path := tmp_path / "p" / name).parent.mkdir(parents=True)
        path.write_text(text)
    subprocess.run(["dpkg-deb", "-Zxz", "--build", tmp_path / "p"], check=True)
    assert from_deb(tmp_path / "p.deb", "/usr/share/words") == b"to be"
    for package in ("p.deb", "p/DEBIAN/control"):
        with pytest.raises(BadInput, match="not a whole Debian package"):
            from_deb(tmp_path / package, "/usr/share/other")
