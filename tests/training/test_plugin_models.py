"""What the trainer hands a plugin's model, and shows of it."""

import copy
import re
import sys
import threading
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

import taskdata
from taskdata.cli.main import main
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


@dataclass
class TowerConfig:
    width: int = 2


@dataclass
class TowersConfig:
    modalities: dict[str, TowerConfig] = field(default_factory=dict)


@taskdata.register_model("towers", dataclass=TowersConfig)
class Towers(taskdata.Model):
    """A layer for each mode, and as its teacher that layer as it was made."""

    encoder_per_mode = True

    @classmethod
    def config_for(cls, cfg, task):
        modes = task.supported_modalities
        return cls.with_encoders(cfg, {m: cfg.modalities.get(m, TowerConfig()) for m in modes})

    def __init__(self, cfg):
        super().__init__(cfg)
        layers = {mode: torch.nn.Linear(1, each.width) for mode, each in cfg.modalities.items()}
        self.encoders = torch.nn.ModuleDict(layers)
        self.slow = copy.deepcopy(self.encoders).requires_grad_(False)

    def teacher_names(self):
        return {f"slow.{name}": f"encoders.{name}" for name in self.slow.state_dict()}

    def forward(self, source, mode, **others):
        return taskdata.Loss(self.encoders[mode](torch.ones(1)).sum(), 1)


def test_a_plugins_model_keeps_selects_and_averages_its_encoders(train, corpus, tmp_path):
    run, out = tmp_path / "run", tmp_path / "export"
    keys = ["--task=multimodal_pretraining", "model._name=towers", f"checkpoint.save_dir={run}"]
    keys += ["dataset.disable_validation=true", "optimization.lr=[0.1]"]
    image = f"task.image={{data: {corpus}/image, input_size: 16}}", "model.modalities.image.width=3"
    train(*keys, *image, "optimization.max_update=2").succeeded()
    first = taskdata.load_model(run)
    text = f"task.text.data={corpus}/text", "checkpoint.reset_dataloader=true"
    output = train(*keys, *text, "optimization.max_update=3").succeeded()
    assert 'No sub-task has the mode "image"' in output
    assert 'gains an encoder for "text"' in output
    both = taskdata.load_model(run)
    assert list(both.encoders) == ["image", "text"]
    assert torch.equal(both.encoders["image"].weight, first.encoders["image"].weight)

    flags = f"--run-dir={run}", f"--out={out}", "--teacher", "--modality=image"
    assert main(["export", *flags]) == 0
    exported = taskdata.load_model(out)
    assert list(exported.encoders) == ["image"]
    assert torch.equal(exported.encoders["image"].weight, first.slow["image"].weight)
    assert not torch.equal(first.encoders["image"].weight, first.slow["image"].weight)


@dataclass(slots=True)
class Slotted:
    count: int = 4


@dataclass
class WithALock:
    inner: Slotted = field(default_factory=Slotted)

    def __post_init__(self):
        self.count, self.lock = self.inner.count, threading.Lock()


class Pairs:
    def __init__(self, cfg, split):
        self.count = cfg.count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"source": np.full(2, index, np.float32)}


@taskdata.register_model("with_token_weights")
class WithTokenWeights(taskdata.Model):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.token_weights = torch.nn.Parameter(torch.ones(2))

    def forward(self, source, mode):
        return taskdata.Loss((self.token_weights * source).sum(), len(source))


@pytest.mark.parametrize("config", [Slotted, WithALock])
def test_any_dataclass_is_a_config_that_trains_and_resumes(train, tmp_path, config):
    taskdata.register_dataset(name := config.__name__, dataclass=config)(type(name, (Pairs,), {}))
    keys = "--task=generic", f"task.dataset={name}", "model=with_token_weights"
    for updates in (1, 2):
        run = train(*keys, f"checkpoint.save_dir={tmp_path}", f"optimization.max_update={updates}")
        assert f"valid | update {updates}" in run.succeeded()
