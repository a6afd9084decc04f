"""Starts Python commands as forks of a process that has torch imported, which saves 5 s each.

A fork has its own pid, environment, folder, signals, output and exit code. It differs in what is
already imported, in that it does not take its modules apart at the end, and in its hash seed,
which all forks share.
"""

import atexit
import functools
import gc
import importlib
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import cloudpickle
import numpy as np
import psutil
import torch
from PIL import Image

# No task or model is among them: each run still finds its own through the entry points.
_PRELOADED = (
    *("miniaudio", "simplejpeg", "soundfile", "soxr", "numpy.ma", "email.policy"),
    *("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.launcher"),
    *("taskdata.cli.train", "taskdata.training.launch"),
)
_READ_AT_START = ("PYTHON", "PYTORCH", "TORCH_", "OMP_", "MKL_", "OPENBLAS_", "LD_", "LC_", "LANG")
_SERVER_ENV = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
_OPTIONS = {"cwd", "preexec_fn", "start_new_session"}
_asking = threading.Lock()


def can_fork(env, options):
    """Whether a fork would do as a new interpreter does, with these arguments of `Popen`."""
    differing = {name for name, _ in env.items() ^ _SERVER_ENV.items()}
    return (
        sys.platform == "linux"  # macOS's own libraries do not survive a fork, nor does CUDA.
        and not torch.cuda.is_available()
        and not any(name.startswith(_READ_AT_START) for name in differing)
        and options.keys() <= _OPTIONS
    )


class Fork(psutil.Process):
    """Like a `psutil.Popen` of `python ARGUMENTS`, or with `ranks`, of torchrun around that."""

    def __init__(self, arguments, ranks, log, env, cwd=None, **options):
        self.returncode = None
        super().__init__(_ask((arguments, ranks, log, env, os.path.abspath(cwd or "."), options)))

    def poll(self):
        if self.returncode is None:
            self.returncode = _ask(self.pid)
        return self.returncode

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise psutil.TimeoutExpired(timeout, self.pid)
            time.sleep(0.01)
        return self.returncode


def _ask(request):
    with _asking:
        _server().send_bytes(cloudpickle.dumps(request))
        return _server().recv()


@functools.cache
def _server():
    ours, theirs = Pipe()
    with theirs:
        subprocess.run(
            [sys.executable, "-m", "tests.support.fork_server", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            cwd=Path(__file__).parents[2],
            env=_SERVER_ENV,
            check=True,
        )
    return ours


def _serve(tests):
    """Answers a pid with its exit code, and a command with its pid. Returns only in a fork."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # After Ctrl-C, the tests still clear up.
    if _fork():
        os._exit(0)  # Tests count their children, and must not find the server among them.
    gc.disable()
    for name in _PRELOADED:
        with suppress(ModuleNotFoundError):  # Not every decoder has a wheel everywhere.
            importlib.import_module(name)
    Image.init()
    gc.freeze()  # Or each fork's collector would walk through all of torch, and so copy it.
    gc.enable()
    with tests, suppress(EOFError, ConnectionError):
        while True:
            request = tests.recv()
            if isinstance(request, int):
                ended, status = os.waitpid(request, os.WNOHANG)
                tests.send(os.waitstatus_to_exitcode(status) if ended else None)
            elif pid := _fork():
                tests.send(pid)
            else:
                return request
    os._exit(0)  # The tests have ended.


def _fork():
    assert psutil.Process().num_threads() == 1, "a fork would lose the other threads"
    assert not torch.cuda.is_initialized()
    return os.fork()


def _become(arguments, ranks, log, env, cwd, options):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with open(log, "ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    if options.get("start_new_session"):
        os.setsid()
    if prepare := options.get("preexec_fn"):
        prepare()
    if ranks:
        _fork_ranks(ranks)
    # Runs that agree must not owe it to generators that they inherited.
    np.random.seed()
    torch.default_generator.seed()
    try:
        _run_python(*arguments)
    except SystemExit as ending:
        if not isinstance(ending.code, int):
            raise
        _end(ending.code)
    _end(0)


def _end(code):
    """As an interpreter ends, up to where it would spend half a second on taking torch apart."""
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _fork_ranks(count):
    """Returns only in the ranks. This process stays above them in torchrun's place."""
    listener, pids = socket.create_server(("127.0.0.1", 0)), set()
    port = listener.getsockname()[1]
    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        WORLD_SIZE=str(count),
        LOCAL_WORLD_SIZE=str(count),
        GROUP_RANK="0",
        TORCHELASTIC_RUN_ID="none",
        TORCHELASTIC_RESTART_COUNT="0",
        TORCHELASTIC_USE_AGENT_STORE="True",
    )
    for rank in map(str, range(count)):
        if not (pid := _fork()):
            listener.close()
            os.setsid()
            os.environ.update(RANK=rank, LOCAL_RANK=rank)
            sys.stdout.reconfigure(line_buffering=True)
            return
        pids.add(pid)
    _store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, master_listen_fd=listener.detach()
    )
    os._exit(_supervise(pids))


def _supervise(pids):
    """Passes signals on, and ends all ranks when one fails. Returns torchrun's exit code."""

    def pass_on(number, frame=None):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL if number == signal.SIGALRM else number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, pass_on)
    code = 0
    while pids:
        pid, status = os.wait()
        pids.remove(pid)
        if status and not code:
            code = 1
            pass_on(signal.SIGTERM)
            signal.alarm(30)
    return code


def _run_python(first, *rest):
    sys.path[0] = {"-c": "", "-m": os.getcwd()}.get(first, str(Path(first).resolve().parent))
    if first == "-c":
        sys.argv[:] = first, *rest[1:]
        sys.modules["__main__"] = main = type(sys)("__main__")
        exec(rest[0], vars(main))
    elif first == "-m":
        sys.argv[:] = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = first, *rest
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    _become(*_serve(Connection(int(sys.argv[1]))))
