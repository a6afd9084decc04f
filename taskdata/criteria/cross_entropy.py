"""Classification: a linear head on each sample's features."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from taskdata.config.schema import setting
from taskdata.corpus.classes import NO_CLASS
from taskdata.criteria.base import Example, HeadSpec, pooled_in_pieces
from taskdata.criteria.heads import HeadConfig, HeadCriterion
from taskdata.errors import ConfigError, DataError
from taskdata.loading.blend import BlendedDataset
from taskdata.loading.dataset import class_names, ids_of
from taskdata.loading.fetcher import Batch
from taskdata.models.base import Loss
from taskdata.models.positions import on_device
from taskdata.models.transformer import linear, rate
from taskdata.registry import register_criterion


@dataclass
class CrossEntropyConfig(HeadConfig):
    label_smoothing: float = rate(0.0, "The share of each target that is spread over all classes.")
    num_classes: int | None = setting(
        None, "For a dataset that does not list its classes.", at_least=2, at_most=1 << 24
    )


@register_criterion("cross_entropy", dataclass=CrossEntropyConfig)
class CrossEntropy(HeadCriterion):
    """Predicts each sample's class. Where samples have several, it decides on each class apart."""

    evaluator = "accuracy"
    cfg: CrossEntropyConfig
    #: The head's number for each of the data's classes, or -1, where they are numbered otherwise.
    _columns: np.ndarray | None = None

    def completed(self, spec: HeadSpec, example: Example) -> HeadSpec:
        target, dataset = example.batch.get("target"), example.dataset
        if not isinstance(target, torch.Tensor):
            raise ConfigError(
                "the data has no labels. They come from class folders, a manifest, label_column "
                'or a label field, which also takes several. Your own dataset gives a "target".'
            )
        count = self.cfg.num_classes
        classes = spec.classes or list(map(str, range(count or 0)))
        if count not in (None, len(classes)):
            raise ConfigError(f"num_classes is {count}, but the data has {len(classes)}. Drop it.")
        if not classes:
            raise ConfigError("the dataset does not list its classes. Set num_classes.")
        has_several = target.shape == (1, len(classes)) and target.is_floating_point()
        if not has_several and (target.shape != (1,) or target.is_floating_point()):
            raise ConfigError(
                f'"target" is {target.dtype} of {tuple(target.shape[1:])} for a sample. Give a '
                f"class's number, or {len(classes)} floats that are 1 for each class that it has."
            )
        if not has_several:
            _refuse_negative_labels(dataset)
        had = example.earlier.classes if example.earlier else []
        if isinstance(dataset, BlendedDataset) and set(classes) <= set(had):
            classes = had  # A corpus that is dropped leaves its classes in the head.
        spec = replace(spec, classes=classes, extras={"several_labels": has_several})
        return super().completed(spec, example)

    def build_heads(self) -> None:
        self.head = linear(self.feature_size, len(self.classes))

    def expect(self, dataset: Any) -> None:
        names, numbers = class_names(dataset), {name: n for n, name in enumerate(self.classes)}
        self._columns = None
        if names and names != self.classes:
            if numbers.keys().isdisjoint(names):
                raise DataError(
                    f'the head has classes such as "{self.classes[0]}", and none of the data\'s, '
                    f'such as "{names[0]}". Fine-tune on this data, or score it with a probe.'
                )
            self._columns = np.array([numbers.get(name, -1) for name in names])

    def forward(self, model: Any, batch: Batch) -> Loss:
        """In nats, over the samples that are in a class."""
        if (target := batch.get("target")) is None:  # A split may have no labels at all.
            shape = (len(batch["id"]), len(self.classes))[: 1 + self.spec.extras["several_labels"]]
            target = batch["id"].new_full(shape, NO_CLASS)
        logits = self._logits(self.pooled_features(model, self.augmented(batch["net_input"])))
        logits, target = self._in_datas_order(logits, target)
        known = logits.isneginf().logical_not()
        losses, counts, hits = (self._each_class if target.ndim > 1 else self._one_class)(
            logits.masked_fill(~known, 0), known, target
        )
        total, count = (losses * counts).sum(), counts.sum()
        if self.training:
            return Loss(total, count, {"accuracy": (hits * counts).sum() / count.clamp_min(1)})
        by_sample: dict[str, Any] = {"total": losses * counts, "count": counts, "logits": logits}
        by_sample["label"] = [
            NO_CLASS if not is_counted else np.flatnonzero(row).tolist() if target.ndim > 1 else row
            for row, is_counted in zip(target.tolist(), counts.tolist(), strict=True)
        ]
        return Loss(total, count, by_sample=by_sample)

    def predict(self, model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """`label` and its `score`. With several labels, lists of those that score over a half."""
        logits = self._logits(pooled_in_pieces(model, inputs))
        if not self.spec.extras["several_labels"]:
            scores, best = logits.softmax(dim=1).max(dim=1)
            return {"label": [self.classes[n] for n in best.tolist()], "score": scores.tolist()}
        scores, order = logits.sigmoid().sort(dim=1, descending=True)
        chosen = scores > 0.5
        rows = range(len(logits))
        return {
            "label": [[self.classes[n] for n in order[r, chosen[r]].tolist()] for r in rows],
            "score": [scores[r, chosen[r]].tolist() for r in rows],
        }

    def _logits(self, features: torch.Tensor) -> torch.Tensor:
        return self.head(F.dropout(features, self.cfg.final_dropout, self.training)).float()

    def _in_datas_order(
        self, logits: torch.Tensor, target: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The data's classes come first, with -inf for any that the head lacks."""
        if self._columns is None:
            return logits, target
        others = np.setdiff1d(np.arange(len(self.classes)), self._columns)
        columns = on_device(np.concatenate([self._columns, others]), logits.device)
        if target.ndim > 1:
            target = F.pad(target, (0, len(columns) - target.shape[1]))
        return F.pad(logits, (0, 1), value=-torch.inf)[:, columns], target

    def _one_class(
        self, logits: torch.Tensor, known: torch.Tensor, target: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        """Each sample's loss, whether it counts, and whether it is right."""
        counts = (target >= 0) & (target < logits.shape[1])
        # In validation, labels that are numbers may go past those of training.
        if self.training and len(strays := target[~counts & (target != NO_CLASS)]):
            raise DataError(
                f"A sample has the label {int(strays[0])}, but the classes are 0 to "
                f"{logits.shape[1] - 1}. Mend it, or the dataset's classes or num_classes."
            )
        target = (target * counts).long()[:, None]
        log_probs = logits.masked_fill(~known, -torch.inf).log_softmax(dim=1).masked_fill(~known, 0)
        smoothing = self.cfg.label_smoothing
        losses = -(1 - smoothing) * log_probs.gather(1, target)[:, 0]
        losses = losses - smoothing * log_probs.sum(dim=1) / len(self.classes)
        return losses, counts & known.gather(1, target)[:, 0], logits.argmax(dim=1) == target[:, 0]

    def _each_class(
        self, logits: torch.Tensor, known: torch.Tensor, target: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        counts, target = (target != NO_CLASS).all(dim=1), target.float().clamp_min(0)
        smoothed = target + self.cfg.label_smoothing * (0.5 - target)
        losses = F.binary_cross_entropy_with_logits(logits, smoothed, reduction="none")
        return (losses * known).sum(dim=1), counts, ((logits > 0) == (target > 0.5)).all(dim=1)


def _refuse_negative_labels(dataset: Any) -> None:
    if not callable(getattr(dataset, "labels", None)) or not hasattr(dataset, "address"):
        return
    labels = dataset.labels(ids := ids_of(dataset))
    if labels is not None and len(wrong := np.flatnonzero((labels < 0) & (labels != NO_CLASS))):
        raise DataError(
            f"{dataset.address(int(ids[wrong[0]]))} has the label {labels[wrong[0]]}. Number "
            "classes from 0, or give them names."
        )
