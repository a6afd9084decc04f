"""A batch's masks, whether it brings them or the model draws them."""

from __future__ import annotations

import logging
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from taskdata.config.schema import build_component
from taskdata.errors import ConfigError, DataError, blame
from taskdata.loading.fetcher import Batch
from taskdata.loading.generators import generators_borrowed, seed_generators
from taskdata.models.data2vec import Data2VecMultiModel, masks_drawn_for
from taskdata.models.encoders.base import Encoder
from taskdata.registry import ENCODERS, MODELS
from taskdata.tasks.base import Task

logger = logging.getLogger(__name__)


class Masks(NamedTuple):
    #: "loader", "model", or None if there are none to show.
    drawn_by: str | None = None
    #: (samples, masks of each, positions), true where masked.
    rows: np.ndarray | None = None
    why_none: str | None = None

    def first_of(self, row: int) -> np.ndarray | None:
        return None if self.rows is None else self.rows[row, 0]


class MaskFinder:
    """Of the model it builds only encoders, and only those that draw masks."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._encoders: dict[str, Encoder] = {}
        self._why_no_encoder = (
            f"The batch brings none. If the model {task.context.model._name} draws its own, "
            "they are not shown."
        )

    def masks_of(self, batch: Batch, pad: int | None, key: int) -> Masks:
        """`key` is what the trainer seeds this forward pass with.

        `pad` is given if a `target` would be BERT's, which has that id wherever nothing is masked.
        """
        inputs, count = batch["net_input"], batch["nsentences"]
        source, given = inputs.get("source"), inputs.get("precomputed_mask")
        if isinstance(given, torch.Tensor) and given.ndim > 1 and not len(given) % count:
            return Masks("loader", given.bool().numpy().reshape(count, len(given) // count, -1))
        if given is not None:
            return Masks(why_none="precomputed_mask is not a tensor with rows for each sample.")
        if not isinstance(source, torch.Tensor):
            return Masks(why_none='The batch has no tensor "source" for the model to mask.')
        if pad is not None and getattr(inputs.get("target"), "shape", None) == source.shape:
            return Masks("loader", (inputs["target"] != pad).numpy()[:, None])
        with generators_borrowed(), torch.no_grad():
            if (encoder := self._encoder(str(inputs["mode"]))) is None:
                return Masks(why_none=self._why_no_encoder)
            seed_generators(key)
            try:
                rows = masks_drawn_for(encoder, source, inputs.get("padding_mask"))
            except DataError as error:
                return Masks(why_none=self._unfit(f'"{batch["subtask"]}"', error))
        return Masks("model", rows.reshape(len(source), -1, rows.shape[1]))

    def _encoder(self, mode: str) -> Encoder | None:
        if (cfg := self._model_config) is None or mode not in cfg.modalities:
            return None
        if mode not in self._encoders:
            with blame(f"model.modalities.{mode}"):
                self._encoders[mode] = build_component(ENCODERS, cfg.modalities[mode], cfg)
        return self._encoders[mode]

    @cached_property
    def _model_config(self) -> Any:
        cfg = self._task.context.model
        cls = MODELS.buildable(str(cfg._name))
        if not issubclass(cls, Data2VecMultiModel):
            return None
        try:
            return cls.config_for(cfg, self._task)
        except ConfigError as error:
            self._why_no_encoder = self._unfit("this task", error)
            return None

    def _unfit(self, data: str, error: Exception) -> str:
        """No error, since the batches may be meant for a loop and a model of the user's own."""
        text = f"The model {self._task.context.model._name} cannot train on {data}. {error}"
        logger.warning("%s", text)
        return text
