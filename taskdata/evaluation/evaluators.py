"""Evaluators turn a sub-task's results into figures."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from taskdata.errors import DataError
from taskdata.evaluation.results import Results
from taskdata.registry import register_evaluator


class Evaluator(ABC):
    #: The keys that each sample's results must have. Features are computed only if they are here.
    needs: Sequence[str] = ()

    def __init__(self, cfg: Any) -> None:
        self.cfg = cfg

    @property
    def fit_split(self) -> str | None:
        """A split whose results it gets too, as `results.fit`. By default its key of this name."""
        return getattr(self.cfg, "fit_split", None)

    @abstractmethod
    def evaluate(self, results: Results) -> Mapping[str, Any]:
        """One sub-task's figures. In training, the figure `loss` picks the best checkpoint."""


@register_evaluator("loss")
class LossEvaluator(Evaluator):
    """The loss and the model's stats, as means in which each sample weighs its `count`."""

    needs = ("loss",)

    def evaluate(self, results: Results) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float, loss=0.0)
        count = 0
        for result in results:
            if not (weight := result.get("count", 1)):
                continue
            count += weight
            for name, mean in {**result.get("stats", {}), "loss": result["loss"]}.items():
                if not isinstance(mean, int | float | None):
                    raise DataError(f'the "{name}" of {result["address"]} is not one number.')
                sums[name] += weight * (math.nan if mean is None else mean)
        return {name: total / count if count else math.nan for name, total in sums.items()}
