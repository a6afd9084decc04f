"""Runs the real commands, alone or on several ranks, always on loopback."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from taskdata.cli.train import main
from taskdata.runs import tensor_files
from taskdata.runs.checkpoints import list_checkpoints
from taskdata.system.files import sha256_of
from tests.support import fork_server

ROOT = Path(__file__).parents[2]
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
TRAIN = str(Path(sys.executable).with_name("taskdata-train"))
FAULTS = f"--user-dir={ROOT}/tests/support/faults.py"
CUED = FAULTS, "model._name=cued"
SHARDED = "distributed_training.ddp_backend=fully_sharded"
_TIMEOUT = 600  # Only a guard against hangs: up to eight ranks share two cores.
_started = []
_tensors_by_content = {}


class Result(NamedTuple):
    code: int
    output: str

    def succeeded(self):
        assert self.code == 0, self.output
        return self.output

    def refused(self):
        """The error message of a command that ended as a user's mistake should."""
        assert self.code == 2, self.output
        assert "Traceback" not in self.output
        return self.output[self.output.index("error: ") :]


class Job:
    """A process in the background, whose output can be read while it runs."""

    def __init__(self, command, env=None, **options):
        self.log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = self._start(list(map(str, command)), {**os.environ, **(env or {})}, options)
        _started.append(self)

    def _start(self, command, env, options):
        streams = {"stdin": subprocess.DEVNULL, "stdout": self.log, "stderr": subprocess.STDOUT}
        return psutil.Popen(command, env=env, **streams, **options)

    @property
    def output(self):
        return Path(self.log.name).read_text()

    def wait_until(self, condition, interval=0.005):
        deadline = time.monotonic() + _TIMEOUT
        while not condition():
            assert self.process.poll() is None or condition(), self.output
            assert time.monotonic() < deadline, self.output
            time.sleep(interval)

    def wait_for(self, text):
        self.wait_until(lambda: text in self.output)

    def finish(self):
        self.wait_until(lambda: self.process.poll() is not None, interval=0.03)
        return Result(self.process.poll(), self.output)

    def kill(self):
        """SIGKILL to the process and all below it, as when a node is lost."""
        if self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                self.process.suspend()  # Or it could start a child after they are listed.
                for process in [self.process, *self.process.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
        return self.finish()


class PythonJob(Job):
    """`python ARGUMENTS`, alone or on several ranks, from the fork server wherever that is safe.

    The arguments start with a script, `-m` or `-c`. `fresh` is for tests of the start itself: it
    gives each rank a new interpreter with a hash seed of its own, under the real torchrun.
    """

    def __init__(self, arguments, ranks=1, fresh=False, **options):
        self._ranks, self._fresh = ranks, fresh
        super().__init__(arguments, **options)

    def _start(self, arguments, env, options):
        ranks = self._ranks if self._ranks > 1 else None
        forks = fork_server.can_fork(env, options)
        if ranks and (self._fresh or not forks):
            arguments, ranks = [*map(str, torchrun(ranks)[1:]), *arguments], None
        elif self._fresh:
            forks = False
        if forks:
            return fork_server.Fork(arguments, ranks, self.log.name, env, **options)
        return super()._start([sys.executable, *arguments], env, options)


def end_leftovers():
    while _started:
        job = _started.pop()
        job.kill()
        job.log.close()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *options, port=None):
    address = ["--master-addr", "127.0.0.1", "--master-port", port or free_port()]
    launcher = [sys.executable, "-m", "torch.distributed.run"]
    return [*launcher, "--nproc-per-node", ranks, *address, *options]


def start_training(arguments, ranks=1, **options):
    program = [TRAIN] if ranks == 1 else ["-m", "taskdata.train"]
    return PythonJob([*program, *arguments], ranks, **options)


def start_ranks(arguments, ranks):
    """Ranks with no torchrun above them, so that each one's own exit code and output show."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    return [start_training(arguments, env={**shared, "RANK": str(rank)}) for rank in range(ranks)]


def run_training(arguments, ranks=1, **options):
    return start_training(arguments, ranks, **options).finish()


def run_taskdata(arguments, ranks=1, **options):
    """`taskdata COMMAND ...`."""
    return PythonJob(["-m", "taskdata", *arguments], ranks, **options).finish()


def train_here(arguments, capsys):
    capsys.readouterr()
    code = main(list(map(str, arguments)))
    captured = capsys.readouterr()
    return Result(code, captured.err + captured.out)


def small_run(corpus, run_dir):
    """An epoch has 7 audio, 5 image and 9 text batches. Every kind of dropout is on."""
    return [
        "--task=multimodal_pretraining",
        f"task.audio={{data: {corpus}/audio, max_tokens: 20000, enable_padding: true}}",
        f"task.image={{data: {corpus}/image, input_size: 32, batch_size: 4}}",
        f"task.text={{data: {corpus}/text, tokens_per_sample: 24, batch_size: 3}}",
        "model={embed_dim: 16, depth: 2, num_heads: 2, ema_decay: 0.9, layerdrop: 0.2}",
        "model={encoder_dropout: 0.1, attention_dropout: 0.1, post_mlp_drop: 0.1}",
        "model.modalities.image={patch_size: 8, mask_prob: 0.6, prenet_depth: 1}",
        "model.modalities.audio.learned_alibi_scale=true",
        "common={log_interval: 1, cpu: true}",
        "optimization.max_update=12",
        f"checkpoint.save_dir={run_dir}",
    ]


def points(run_dir, *keys):
    """The arguments of a run of the task `points`, from faults.py."""
    defaults = "common={log_interval: 1, cpu: true}", "task.batch_size=2"
    return [FAULTS, "--task=points", *defaults, f"checkpoint.save_dir={run_dir}", *keys]


def read_metrics(run_dir, split="train"):
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["split"] == split]


def figures(run_dir):
    """All of `metrics.jsonl` that does not depend on the clock."""
    timed = ("seconds", "data_wait", "samples_per_second", "tokens_per_second")
    lines = read_metrics(run_dir) + read_metrics(run_dir, "valid")
    return [{key: line[key] for key in line if key not in timed} for line in lines]


def _newest(folder):
    return folder if (folder / "manifest.json").exists() else list_checkpoints(folder)[0]


def saved_tensors(checkpoint):
    """Model, teacher and optimizer, from a checkpoint or a run's newest."""
    checkpoint = _newest(checkpoint)
    shapes = tensor_files.saved_shapes(checkpoint)
    tensors = {name: torch.empty(shape) for name, shape in shapes.items()}
    tensor_files.load_tensors(tensors, checkpoint)
    return tensors


def _saved_tensors_read_once(checkpoint):
    """Reading takes a millisecond for each tensor, and most comparisons are of equal files."""
    checkpoint = _newest(checkpoint)
    paths = [checkpoint / ".metadata", *sorted(checkpoint.glob("*.distcp"))]
    if (content := tuple(map(sha256_of, paths))) not in _tensors_by_content:
        _tensors_by_content[content] = saved_tensors(checkpoint)
    return _tensors_by_content[content]


def differing_tensors(first, second):
    first, second = map(_saved_tensors_read_once, (first, second))
    same = {name for name in first.keys() & second if torch.equal(first[name], second[name])}
    return sorted({*first, *second} - same)


def has_ended(process, within):
    """For a process that is not our child, and that nothing may be left to reap."""
    deadline = time.monotonic() + within
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
    return True


def newest_update(run_dir):
    found = list_checkpoints(run_dir) if run_dir.exists() else []
    return int(found[0].name.rpartition("_")[2]) if found else 0
