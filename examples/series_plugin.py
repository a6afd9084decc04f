"""A task and an encoder for time series, in one file.

taskdata-train --user-dir examples/series_plugin.py --task series optimization.max_update=50
"""

from dataclasses import dataclass

import numpy as np
from torch import nn

import taskdata


class Waves:
    """Anything with `__len__` and a `__getitem__` that returns a dict."""

    def __init__(self, count, window):
        self.sizes = window + np.arange(count) % window  # Optional. It turns on max_tokens.

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        # The global generators are seeded from the sample's key, so this is repeatable.
        angles = np.random.uniform(0, 6) + np.arange(self.sizes[index]) / (2 + index % 5)
        return {"source": np.sin(angles, dtype=np.float32)[:, None]}


@dataclass
class SeriesConfig(taskdata.TaskConfig):
    window: int = 32


@taskdata.register_task("series", dataclass=SeriesConfig)
class SeriesTask(taskdata.Task):
    def load_dataset(self, split):
        self.datasets[split] = Waves(400 if split == "train" else 40, self.cfg.window)


@taskdata.register_encoder("series")
class SeriesEncoder(taskdata.Encoder):
    def build_frontend(self, width):
        return nn.Linear(1, width)
