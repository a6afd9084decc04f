"""Shortcuts from overrides to batches, and a task whose samples cost nothing to load."""

from dataclasses import dataclass, field

import numpy as np

import taskdata
from taskdata.config.load import config_from, read_sources
from taskdata.planning.state import unpacked


class Numbers(taskdata.Dataset):
    def __init__(self, count, sizes):
        self.count = count
        self.sizes = np.array(sizes) if sizes else None

    def __len__(self):
        return self.count

    def load(self, ids):
        return ids

    def transform(self, loaded, draw):
        return {"source": draw.uniform(2, "noise")}


@dataclass
class NumbersConfig(taskdata.TaskConfig):
    count: int = 0
    sizes: list[int] = field(default_factory=list)


@taskdata.register_task("numbers", dataclass=NumbersConfig)
class NumbersTask(taskdata.Task):
    def load_dataset(self, split):
        self.datasets[split] = Numbers(len(self.cfg.sizes) or self.cfg.count, self.cfg.sizes)


def make_task(name, *overrides, splits=("train",)):
    """As the commands do it. `load_config` adds a trip through OmegaConf, which takes longer."""
    task = taskdata.setup_task(config_from(read_sources([], [f"task._name={name}", *overrides])))
    for split in splits:
        task.load_dataset(split)
    return task


def numbers_task(subtasks, *overrides):
    """A multimodal task from {name: keys of a `numbers` task}, with both splits loaded."""
    keys = [
        f"task.extra.{name}.{key}={value}"
        for name, own in subtasks.items()
        for key, value in {"_name": "numbers", **own}.items()
    ]
    return make_task(
        "multimodal_pretraining",
        *keys,
        "dataset.num_workers=0",
        *overrides,
        splits=("train", "valid"),
    )


def task_of(dataset, *overrides):
    """A task whose train split is `dataset`."""
    task = make_task("numbers", *overrides, splits=())
    task.datasets["train"] = dataset
    return task


def iterator(task, split="train", **arguments):
    return task.get_batch_iterator(task.dataset(split), **arguments)


def entries(batches):
    """Its state with all entries as keys, which is also the form that 0.1.0 gave."""
    return unpacked(batches.state_dict())


def one_epoch(name, *overrides, split="train", **arguments):
    with iterator(make_task(name, *overrides, splits=[split]), split, **arguments) as batches:
        return list(batches)


def sources_by_id(batches):
    """Each sample's `source`, without its padding."""
    found = {}
    for batch in batches:
        inputs = batch["net_input"]
        for row, index in enumerate(batch["id"].tolist()):
            source = inputs["source"][row]
            found[index] = (
                source[~inputs["padding_mask"][row]] if "padding_mask" in inputs else source
            )
    return dict(sorted(found.items()))


def frozen(value):
    """A batch, or a list of them, in a form that == compares bit for bit."""
    import torch  # Not at the top, since a worker process imports this file for `Numbers`.

    if isinstance(value, dict):
        return {key: frozen(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [frozen(entry) for entry in value]
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), value.numpy().tobytes()
    return value
