"""What the trainer hands a plugin's model, and shows of it."""

import re
import sys

import numpy as np
import pytest
import torch

import taskdata
from tests.support.loading import Numbers


@taskdata.register_task("given_keys")
class GivenKeysTask(taskdata.Task):
    default_model = "with_stats"
    batch = None

    def load_dataset(self, split):
        self.datasets[split] = dataset = Numbers(4, None)
        dataset.transform = lambda loaded, draw: self.batch(np.ones((len(loaded), 2), np.float32))


@taskdata.register_model("with_stats")
class WithStats(taskdata.Model):
    host_inputs = ("spans",)

    def __init__(self, cfg):
        super().__init__(cfg)
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, views, spans, mode):
        assert [type(value) for value in (*views, *spans)] == [torch.Tensor, np.ndarray]
        stats = {"perplexity": torch.tensor(12.5), "codes/used": torch.tensor(0.25)}
        return taskdata.Loss((self.weight * views[0]).sum(), len(views[0]), stats)


@pytest.fixture
def run(train, tmp_path, monkeypatch):
    def run(batch):
        monkeypatch.setattr(GivenKeysTask, "batch", staticmethod(batch))
        keys = "common.log_interval=1", "optimization.max_update=2"
        return train("--task=given_keys", *keys, f"checkpoint.save_dir={tmp_path}")

    return run


def nested(rows):
    return {"net_input": {"views": [rows], "spans": (rows,)}}


def test_stats_reach_the_console(run):
    output = run(nested).succeeded()
    for split in ("train", "valid"):
        line = re.search(rf"{split} \| update 2 .*", output)[0]
        assert {"perplexity 12.5", "codes/used 0.25"} <= set(line.split(" | "))
        assert "grad_norm" not in line


def test_stats_reach_the_progress_bar(run, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    output = run(nested).succeeded()
    assert "2/2 " in output
    assert re.search(
        r"^\w+ \| perplexity 12.5 \| codes/used 0.25", output.replace("\r", "\n"), re.M
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["views", "spans"], 'The batch has no net_input, and no "source"'),
        (["source", "views", "spans"], 'the model gets only "source", its masks and "mode"'),
    ],
)
def test_a_missing_net_input_is_named(run, keys, message):
    assert message in run(lambda rows: dict.fromkeys(keys, rows)).refused()
