"""Fixtures for the plugins' tests. Like the plugins, they use only what any user can."""

import json
import logging
import signal
from importlib.metadata import entry_points
from typing import NamedTuple

import pytest
import torch

import taskdata

torch.set_num_threads(1)


class Run(NamedTuple):
    code: int
    output: str
    folder: object

    def losses(self, split="train"):
        """(sub-task, loss) for each line that a run has logged."""
        assert self.code == 0, self.output
        lines = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [(line["subtask"], line["loss"]) for line in lines if line["split"] == split]

    def refusal(self):
        assert self.code == 2, self.output
        return self.output[self.output.index("error: ") :]

    def weights(self):
        assert self.code == 0, self.output
        return _comparable(taskdata.load_model(self.folder).state_dict())


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TASKDATA_CACHE", str(tmp_path_factory.getbasetemp() / "plugin-cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def train(tmp_path, capsys, monkeypatch):
    """Runs `taskdata-train` in this process, and gives back the logger and signals it takes."""
    main = entry_points(group="console_scripts")["taskdata-train"].load()
    logger = logging.getLogger("taskdata")
    for name, value in {"handlers": [], "propagate": True}.items():
        monkeypatch.setattr(logger, name, value)
    handlers = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}

    def run(*arguments, name="run"):
        usual = "common={log_interval: 1, cpu: true}", f"checkpoint.save_dir={tmp_path / name}"
        code = main([*usual, *arguments])
        return Run(code, "".join(capsys.readouterr()), tmp_path / name)

    yield run
    logger.setLevel(logging.NOTSET)
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def load():
    """One epoch's batches of the task that the overrides describe."""

    def epoch(*overrides, split="train"):
        task = taskdata.setup_task(taskdata.load_config(None, list(overrides)))
        task.load_dataset(split)
        with task.get_batch_iterator(task.dataset(split)) as batches:
            return list(batches)

    return epoch


@pytest.fixture
def bits():
    """Gives batches a form that == compares bit for bit."""
    return _comparable


def _comparable(value):
    if torch.is_tensor(value):
        return value.dtype, value.shape, value.numpy().tobytes()
    if isinstance(value, list):
        return list(map(_comparable, value))
    return {k: _comparable(v) for k, v in value.items()} if isinstance(value, dict) else value
