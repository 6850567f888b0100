"""A real Slurm or Ray cluster of isolated hosts, made by cluster.sh."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

SCRIPT = Path(__file__).with_name("cluster.sh")
RAY_HEAD = "10.77.0.1"
# Outside a test cluster, Slurm's commands must neither reach a real cluster nor search DNS for one.
os.environ["SLURM_CONF"] = os.devnull


def why_unavailable():
    if os.geteuid():
        return "test hosts need root"
    path = os.environ["PATH"] + ":/usr/sbin"
    if missing := [t for t in ("slurmctld", "munged", "ip") if not shutil.which(t, path=path)]:
        return f"test hosts need {', '.join(missing)}"
    if subprocess.run(["unshare", "-n", "-p", "-m", "-f", "true"], capture_output=True).returncode:
        return "this machine does not allow namespaces"
    return None


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.env = os.environ | {"TB_DIR": str(folder), "TB_VENV": sys.prefix}
        self.env["PATH"] += ":/usr/sbin"

    def do(self, *words, **env):
        # Through a file, because the daemons that it starts would hold a pipe open.
        with tempfile.TemporaryFile("w+") as output:
            command = [SCRIPT, *map(str, words)]
            code = subprocess.call(
                command, env=self.env | env, stdout=output, stderr=output, stdin=subprocess.DEVNULL
            )
            output.seek(0)
            text = output.read()
        assert code == 0, text
        return text

    def prefix(self, host):
        """What goes before a command to run it on a host."""
        return ["env", f"TB_DIR={self.folder}", f"TB_VENV={sys.prefix}", str(SCRIPT), "on", host]

    def hide(self, host, path):
        """Give a host an empty folder of its own in place of a shared one."""
        self.do("on", host, "mount", "-t", "tmpfs", "private", path)

    def processes(self, host, containing):
        """Those of one test host whose command line holds a text, oldest first."""
        init = (self.folder / host / "pid").read_text().strip()
        namespace, found = Path(f"/proc/{init}/ns/pid").readlink(), []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                inside = Path(f"/proc/{process.pid}/ns/pid").readlink() == namespace
                if inside and containing in " ".join(process.cmdline()):
                    found.append(process)
        return sorted(found, key=lambda process: (process.create_time(), process.pid))


@contextmanager
def small_disk(path):
    """A file system of 4 MiB. Hosts see it if they are made afterwards."""
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "small", path], check=True)
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


@contextmanager
def cluster_of(nodes, *services, **env):
    with tempfile.TemporaryDirectory(prefix="tb") as scratch:
        cluster = Cluster(Path(scratch, "c"))
        try:
            cluster.do("up", nodes)
            for service in services:
                cluster.do(service, **env)
            yield cluster
        finally:
            cluster.do("down")
