"""Evaluators turn a sub-task's validation results into figures."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from taskdata.registry import register_evaluator


class Evaluator(ABC):
    def __init__(self, cfg: Any) -> None:
        self.cfg = cfg

    @abstractmethod
    def evaluate(self, results: Iterable[Mapping[str, Any]]) -> dict[str, float]:
        """Figures from each batch's `ids`, `total`, `count` and `stats`, given in the data's order.

        The figure `loss`, if there is one, picks the best checkpoint.
        """


@register_evaluator("loss")
class LossEvaluator(Evaluator):
    """The loss and the model's stats, as means over the whole count."""

    def evaluate(self, results: Iterable[Mapping[str, Any]]) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        count = 0
        for result in results:
            count += result["count"]
            sums["loss"] += result["total"]
            for name, mean in result["stats"].items():
                sums[name] += mean * result["count"]
        return {name: total / count if count else float("nan") for name, total in sums.items()}
