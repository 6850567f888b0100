"""Starts trainbench's commands and agents by forking a process that has done the imports.

Importing takes most of the time of a short command: one to three seconds, and six more with
torch. A forked process is a real one, with its own streams, folder, environment and exit code,
and it is a child of whoever started it, so the process tree is the one that users get.

It differs from a new interpreter in what it has imported, in the command line that `ps` shows,
and in skipping the interpreter's shutdown. Mark a test `cold_start` if one of these matters.
"""

import ctypes
import gc
import importlib
import os
import pickle
import pkgutil
import re
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36
MADV_COLLAPSE = 25
MAX_REQUEST_BYTES = 2**20
PYTHONPATH = os.environ.get("PYTHONPATH")
PLUGINS = str(Path(__file__).with_name("plugins"))
WITH_PLUGINS = os.pathsep.join(filter(None, [PLUGINS, PYTHONPATH]))
CLUSTER_SCRIPT = str(Path(__file__).with_name("cluster.sh"))
HOST_INIT = "TEST_HOST_INIT"  # the id of the first process of a test host
NAMESPACES = "net", "uts", "ipc", "pid", "mnt"
HEAVY_LIBRARIES = ["ray", "torch", "deepspeed", "transformers", "diffusers"]
# trainbench sets these before it imports the libraries that read them.
READ_AT_IMPORT = {"DS_ACCELERATOR": "cpu", "DO_NOT_TRACK": "1", "MLFLOW_LOGGING_LEVEL": "ERROR"}
# Libraries that trainbench imports only at the moment when it needs them.
LATE_IMPORTS = [
    "aiohttp",
    "matplotlib.backends.backend_svg",
    "matplotlib.figure",
    "mlflow",
    "mlflow.store.tracking.sqlalchemy_store",
    "scipy.optimize",
    "scipy.stats",
]


def module_call(command, env):
    """The module and its arguments, if `command` is one that a fork can stand in for."""
    if not isinstance(command, list | tuple) or command[0] != sys.executable or "-m" not in command:
        return None
    flags, call = command[1 : command.index("-m")], command[command.index("-m") + 1 :]
    if not set(flags) <= {"-P", "-u"} or env.get("PYTHONPATH") not in (PYTHONPATH, WITH_PLUGINS):
        return None
    # A detached driver is recognised by its command line, so it needs a real one.
    is_command = call[0] == "trainbench" and "drive" not in call
    return [str(word) for word in call] if is_command or ".agent" in call[0] else None


def off_test_host(command):
    """Split a command that `Cli` runs on a test host into the command itself and its variables.

    Those include HOST_INIT, with which a fork joins that host. Returns None for other commands.
    """
    words = list(map(str, command)) if isinstance(command, list) else []
    if words[3:5] != [CLUSTER_SCRIPT, "on"] or words[6:7] != ["env"] or sys.executable not in words:
        return None
    start = words.index(sys.executable)
    if not all(re.match(r"\w+=", word) for word in words[7:start]):
        return None
    listed = subprocess.check_output([*words[:start], "env", "--null"], text=True)
    env = dict(entry.split("=", 1) for entry in listed.split("\0")[:-1])
    init = Path(words[1].removeprefix("TB_DIR="), words[5], "pid").read_text().strip()
    return words[start:], env | {HOST_INIT: init}


def join_test_host(init):
    """Do as nsenter does: join the namespaces, go on in a child, and exit with its exit code."""
    namespaces = [os.open(f"/proc/{init}/ns/{name}", os.O_RDONLY) for name in NAMESPACES]
    if any(ctypes.CDLL(None).setns(namespace, 0) for namespace in namespaces):
        os.write(2, b"Cannot join the test host.\n")
        os._exit(1)
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(code if code >= 0 else 128 - code)


class ForkServer:
    """The test process's end. The server starts on first use, and ends with the test process."""

    def __init__(self, *, with_torch):
        self._arguments = [sys.executable, "-P", __file__, "torch" if with_torch else "no-torch"]
        self._env, self._process, self._socket = dict(os.environ), None, None

    def fork(self, call, cwd, env, new_session, streams):
        """The id of a new child of this process."""
        if self._process is None:
            self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                self._process = subprocess.Popen(self._arguments, stdin=theirs, env=self._env)
            assert self._socket.recv(32) == b"ready"
        # The server makes an orphan, and the kernel hands orphans to the nearest subreaper.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
        try:
            socket.send_fds(self._socket, [pickle.dumps((call, cwd, env, new_session))], streams)
            return int(self._socket.recv(32))
        finally:
            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 0)


class ForkingPopen(subprocess.Popen):
    """Takes the place of subprocess.Popen in the test process. Other programs start as usual."""

    server = None

    def _execute_child(self, args, *options):
        # These are the positions in CPython 3.11 to 3.14.
        cwd, env, pipes, new_session = options[4], options[5], options[9:15], options[20]
        env = dict(os.environ if env is None else env)
        command, env = (self.server and off_test_host(args)) or (args, env)
        if not (self.server and (call := module_call(command, env))):
            return super()._execute_child(args, *options)
        stdin, _, _, stdout, _, stderr = pipes
        streams = [own if fd == -1 else fd for own, fd in enumerate([stdin, stdout, stderr])]
        self.pid = self.server.fork(call, Path(cwd or ".").absolute(), env, new_session, streams)
        self._child_created = True
        return self._close_pipe_fds(*pipes)


class SelfForkingPopen(subprocess.Popen):
    """Takes the place of subprocess.Popen in a forked command, so that its agent is a fork too."""

    def __init__(self, args, *positional, **options):
        env = dict(options.get("env") or os.environ)
        if call := module_call(args, env):
            options["preexec_fn"] = lambda: run_module(call, env)
        super().__init__(args, *positional, **options)


def run_module(call, env):
    """Do in this newly forked process what `python -m` does. Never returns."""
    code = 1
    try:
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        os.environ.clear()
        os.environ.update(env)
        if env.get("PYTHONPATH") == WITH_PLUGINS:
            sys.path.insert(0, PLUGINS)
        tempfile.tempdir = None
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        sys.stdin, sys.stdout, sys.stderr = (
            open(fd, mode, buffering=1, closefd=False)  # noqa: SIM115
            for fd, mode in enumerate("rww")
        )
        gc.freeze()  # the parent's files must not be closed again when their numbers are reused
        gc.enable()
        sys.argv = call
        if not hasattr(sys.modules.get(call[0]), "__path__"):
            sys.modules.pop(call[0], None)  # or runpy warns that it runs the module a second time
        runpy.run_module(call[0], run_name="__main__", alter_sys=True)
        code = 0
    except SystemExit as ended:
        if isinstance(ended.code, int | None):
            code = ended.code or 0
        else:
            print(ended.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)


def import_everything(with_torch):
    os.environ.update(READ_AT_IMPORT)
    sys.modules.update(dict.fromkeys(HEAVY_LIBRARIES))  # makes importing them fail
    package = importlib.import_module("trainbench")
    for module in pkgutil.walk_packages(package.__path__, "trainbench."):
        if not module.name.endswith("__main__"):
            with suppress(Exception):  # a command that needs the module fails in the usual way
                importlib.import_module(module.name)
    for name in HEAVY_LIBRARIES:
        del sys.modules[name]
    for name in LATE_IMPORTS:
        importlib.import_module(name)
    if with_torch:
        preload = importlib.import_module("trainbench.training.spec").PRELOAD
        for name in [*preload, "trainbench.workloads.llama"]:
            importlib.import_module(name)


def fill_caches():
    """Pydantic's validators and Hydra's parser are built on first use, in every new process."""
    from pydantic import BaseModel

    from trainbench.config.compose import compose

    classes = [BaseModel]
    for model in classes:
        classes += model.__subclasses__()
        if model.__module__.startswith("trainbench"):
            model.model_rebuild(raise_errors=False)
    compose(["seed=1", "benchmark.optimizer.lr=1e-3"])


def use_huge_pages():
    """A fork copies the page tables, which are 512 times smaller then. Linux 6.1 added this."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions, _, _, inode, *_ = line.split()
        start, end = (int(address, 16) for address in addresses.split("-"))
        if permissions == "rw-p" and inode == "0":
            size = ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, MADV_COLLAPSE)


def serve(connection):
    connection.send(b"ready")
    while True:
        request, streams, _, _ = socket.recv_fds(connection, MAX_REQUEST_BYTES, 3)
        if not request:
            os._exit(0)
        reader, writer = os.pipe()
        if (middle := os.fork()) == 0:
            if child := os.fork():
                os.write(writer, b"%d" % child)
                os._exit(0)
            call, cwd, env, new_session = pickle.loads(request)
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            if HOST_INIT in env:
                join_test_host(env.pop(HOST_INIT))
            os.chdir(cwd)
            if new_session:
                os.setsid()
            run_module(call, env)
        os.waitpid(middle, 0)
        connection.send(os.read(reader, 32))
        for descriptor in (reader, writer, *streams):
            os.close(descriptor)


if __name__ == "__main__":
    gc.disable()
    import_everything(with_torch=sys.argv[1] == "torch")
    fill_caches()
    subprocess.Popen = SelfForkingPopen
    gc.freeze()
    use_huge_pages()
    serve(socket.socket(fileno=0))
