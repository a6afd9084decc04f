"""The keys of `data2vec_multi`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from taskdata.config.schema import component, setting
from taskdata.config.sources import Tree, merge
from taskdata.errors import ConfigError
from taskdata.modalities import Modality
from taskdata.models.encoders.base import EncoderConfig
from taskdata.models.presets import DATA2VEC_PRESETS, preset_for
from taskdata.models.transformer import TransformerConfig
from taskdata.registry import ENCODERS


@dataclass
class Data2VecMultiConfig(TransformerConfig):
    draws_masks = True
    shared_keys = ("clone_batch", "average_top_k_layers")

    preset: Literal["tiny", "base", "large"] = setting(
        "tiny", "The defaults of the other keys. Those shown are tiny's."
    )
    clone_batch: int = setting(
        2, "Masks per sample, which share one teacher pass.", at_least=1, at_most=1024
    )
    average_top_k_layers: int | None = setting(
        None, "The teacher's top layers that make the targets. By default all.", at_least=1
    )
    # A quicker teacher lets the features of text collapse into a few directions.
    ema_decay: float = setting(0.99995, "The teacher's decay at first.", at_least=0, at_most=1)
    ema_end_decay: float = setting(0.99999, "Its decay in the end.", at_least=0, at_most=1)
    ema_anneal_end_step: int = setting(100_000, "The update at which it gets there.", at_least=0)
    ema_encoder_only: bool = setting(
        False, "Average only the shared blocks. The teacher's other weights are the student's."
    )
    min_target_var: float = setting(
        0.1, "Targets whose spread stays below this have collapsed. 0 is off.", at_least=0
    )
    collapse_patience: int = setting(
        3, "Stop after this many such updates of a modality in a row.", at_least=1
    )
    collapse_grace_updates: int = setting(0, "The first this many do not count.", at_least=0)
    supported_modalities: list[str] = setting([], "Taken from the task.")
    modalities: dict[str, EncoderConfig] = component(ENCODERS, {}, "An encoder for each mode.")

    @classmethod
    def with_implied_keys(cls, given: Mapping[str, Any]) -> Tree:
        preset = preset_for(given, DATA2VEC_PRESETS)
        # A shared key that the user gives wins over the preset's for each modality.
        for encoder in preset.get("modalities", {}).values():
            for key in given.keys() & cls.shared_keys:
                encoder.pop(key, None)
        return merge({"modalities": {mode.value: {} for mode in Modality}}, preset, given)

    def check(self) -> None:
        super().check()
        for mode, encoder in self.modalities.items():
            if not isinstance(encoder, EncoderConfig):
                raise ConfigError(f'the config of encoder "{mode}" must derive from EncoderConfig.')
            top_k = encoder.average_top_k_layers or self.average_top_k_layers or 0
            if top_k > self.depth:
                raise ConfigError(
                    f"average_top_k_layers for {mode} ({top_k}) is above depth ({self.depth}). "
                    "Lower it."
                )
            if encoder.cls_loss and not encoder.num_extra_tokens:
                raise ConfigError(
                    f"cls_loss for {mode} needs a CLS token. Set num_extra_tokens=1, or cls_loss=0."
                )
