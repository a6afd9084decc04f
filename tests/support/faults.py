"""A `--user-dir` plugin whose runs misbehave on cue, and note which samples they train on."""

import os
import resource
import signal
import threading
import time
from dataclasses import dataclass, field

import numpy as np
import torch

import taskdata
from taskdata.config.schema import ComponentConfig
from taskdata.models.data2vec import Data2VecMultiConfig, Data2VecMultiModel
from taskdata.runs import checkpoints, tensor_files

saves_may_go_on = threading.Event()


def is_cue(name, update):
    """Whether the variable `name` holds RANK:UPDATE for this rank and this update."""
    return os.environ.get(name) == f"{os.environ.get('RANK', 0)}:{update}"


def save_late(*arguments):
    """As on a slow disk: until the update of HOLD_SAVE has begun, and a little longer."""
    if not saves_may_go_on.is_set():
        assert saves_may_go_on.wait(60), "training waits for the write"
        time.sleep(0.5)
    tensor_files.save_tensors(*arguments)


if os.environ.get("HOLD_SAVE", "").startswith(f"{os.environ.get('RANK', 0)}:"):
    checkpoints.save_tensors = save_late


@taskdata.register_model("cued", dataclass=Data2VecMultiConfig)
class Cued(Data2VecMultiModel):
    def forward(self, *arguments, **inputs):
        update = self.num_updates + 1
        if is_cue("HOLD_SAVE", update) and self.training:
            saves_may_go_on.set()
        if is_cue("FILL_DISK", update):
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
            if is_cue(number.name if self.training else f"{number.name}_IN_VALIDATION", update):
                os.kill(os.getpid(), number)
        if is_cue("KILL", update) and os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        if is_cue("RAISE", update):
            raise ZeroDivisionError("on cue")
        if is_cue("HANG", update):
            print("hanging", flush=True)
            time.sleep(1000)
        return super().forward(*arguments, **inputs)


@dataclass
class PointsConfig(taskdata.TaskConfig):
    count: int = 23
    nan_at: list[int] = field(default_factory=list)
    delay: float = 0


class Points:
    uses_global_generators = False  # Or each rank would wait for workers to import torch.

    def __init__(self, cfg):
        self.cfg = cfg
        self.sizes = 1 + np.arange(cfg.count) % 5

    def __len__(self):
        return self.cfg.count

    def __getitem__(self, index):
        time.sleep(self.cfg.delay)
        value = np.nan if index in self.cfg.nan_at else index + 1
        return {"source": np.full(self.sizes[index], value, np.float32)}


@taskdata.register_task("points", dataclass=PointsConfig)
class PointsTask(taskdata.Task):
    default_model = "centre"

    def load_dataset(self, split):
        if split != "train":
            raise FileNotFoundError(split)
        self.datasets[split] = Points(self.cfg)


@taskdata.register_model("running_sums")
class RunningSums(taskdata.Model):
    """Has buffers that each rank changes in its own way, as a batch norm does."""

    def __init__(self, cfg):
        super().__init__(cfg)
        self.weight = torch.nn.Parameter(torch.zeros(2))
        for name in "abcd":
            self.register_buffer(name, torch.zeros(2))

    def forward(self, source, mode, padding_mask=None):
        for buffer in self.buffers():
            buffer += source.sum()
        return taskdata.Loss((self.weight.sum() - self.a[0].item()).square(), 1)


@taskdata.register_model("centre", dataclass=ComponentConfig)
class Centre(taskdata.Model):
    """One weight, whose loss and gradient a test can work out by hand."""

    def __init__(self, cfg):
        super().__init__(cfg)
        self.centre = torch.nn.Parameter(torch.zeros(2))

    def forward(self, source, mode, padding_mask=None):
        values = source[source != 0]
        if "NOTE_SAMPLES" in os.environ:
            with open(os.environ["NOTE_SAMPLES"], "a") as notes:
                notes.write(f"{[self.num_updates + 1, *(source[:, 0] - 1).int().tolist()]}\n")
        return taskdata.Loss((values - self.centre[0]).square().sum(), len(values))
