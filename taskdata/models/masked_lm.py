"""A transformer that predicts the tokens under BERT's masks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from taskdata.config.schema import setting
from taskdata.errors import ConfigError
from taskdata.modalities import Modality
from taskdata.modalities.text.dictionary import PAD
from taskdata.models.positions import on_device, on_host
from taskdata.models.token_model import TokenModel, TokenModelConfig
from taskdata.registry import register_model
from taskdata.tasks.base import Task


@dataclass
class MaskedLMModelConfig(TokenModelConfig):
    pad_index: int | None = setting(None, "Taken from the task.", at_least=0)


@register_model("masked_lm", dataclass=MaskedLMModelConfig)
class MaskedLMModel(TokenModel):
    """A transformer that predicts the tokens under BERT's masks.

    The model `transformer_lm`, which predicts each next token, has the same methods.
    """

    predicts_next = False

    @classmethod
    def config_for(cls, cfg: TokenModelConfig, task: Task) -> TokenModelConfig:
        cfg = super().config_for(cfg, task)
        settings = task.encoder_settings()[Modality.TEXT]
        if settings.get("predicts_next"):  # Even under a criterion, for `sample_features`.
            raise ConfigError(
                "The model masked_lm would take next tokens for BERT's targets. Use the task "
                "masked_lm, or set model._name=transformer_lm."
            )
        if settings.get("skip_masking"):
            raise ConfigError(
                "The model masked_lm needs BERT's masks. Set the text task's skip_masking=false."
            )
        return cfg

    def __init__(self, cfg: MaskedLMModelConfig) -> None:
        super().__init__(cfg, no_target=PAD if cfg.pad_index is None else cfg.pad_index)

    def sample_features(self, net_input: Mapping[str, Any]) -> torch.Tensor | None:
        """Those of the text as it was before BERT's masks."""
        source = net_input["source"]
        if (target := net_input.get("target")) is not None:
            target = on_device(on_host(target), source.device)
            source = torch.where(target == self._no_target, source, target)
        return super().sample_features({**net_input, "source": source})
