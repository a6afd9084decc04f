"""A pass takes one clip of a video, so a short video's frames come round more often than a long
one's. This sampler evens that out.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

import taskdata
from taskdata import setting


@dataclass
class DurationSamplerConfig:
    full_seconds: float = setting(60.0, "A video of this length comes in every pass.", above=0)


@taskdata.register_sampler("video_duration", dataclass=DurationSamplerConfig)
class DurationSampler(taskdata.Sampler):
    """A video's chance of being in a pass is its share of `full_seconds`. None comes twice."""

    def order(self, random: np.random.RandomState) -> np.ndarray:
        if not callable(seconds := getattr(self.samples.dataset, "seconds", None)):
            raise taskdata.ConfigError(
                'The sampler "video_duration" needs a dataset with seconds(ids), such as "video".'
            )
        ids = random.permutation(self.samples.ids)
        reach = np.cumsum(np.minimum(seconds(ids) / self.cfg.full_seconds, 1))
        # Marks one apart, on the chances laid end to end: passes differ in length by one at most.
        marks = np.arange(random.random_sample() * min(reach[-1], 1), reach[-1])
        return ids[reach.searchsorted(marks, "right")] if len(marks) else ids[:1]
