"""What masked_lm and transformer_lm share: blocks on tokens, and a head tied to the embedding."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from taskdata.config.schema import setting
from taskdata.config.sources import Tree, merge
from taskdata.errors import ConfigError, DataError
from taskdata.modalities import Modality
from taskdata.models.base import Loss, Model, required, sums_by_sample, take_from_data
from taskdata.models.encoders.text import EmbeddingConfig, TokenFrontend
from taskdata.models.feature_masks import FeatureMasks
from taskdata.models.next_tokens import refuse_other_targets
from taskdata.models.packed_rows import sample_bias, samples_at
from taskdata.models.positions import ArrayLike, lengths_of, on_device, on_host, padding_of
from taskdata.models.presets import TRANSFORMER_PRESETS, preset_for
from taskdata.models.transformer import (
    BlockStack,
    TransformerConfig,
    chosen_layers,
    linear,
    padding_bias,
    shared_bias,
)
from taskdata.registry import MODELS
from taskdata.tasks.base import Task


@dataclass
class TokenModelConfig(EmbeddingConfig, TransformerConfig):
    preset: Literal["tiny", "base", "large"] = setting(
        "tiny", "The defaults of the other keys. Those shown are tiny's."
    )

    @classmethod
    def with_implied_keys(cls, given: Mapping[str, Any]) -> Tree:
        return merge(preset_for(given, TRANSFORMER_PRESETS), given)


class TokenModel(Model):
    host_inputs = ("padding_mask", "target", "position_ids", "cu_seqlens")
    architecture_keys = frozenset({"num_heads", "dictionary_fingerprint"})

    @classmethod
    def config_for(cls, cfg: TokenModelConfig, task: Task) -> TokenModelConfig:
        settings = task.encoder_settings()
        if others := sorted(settings.keys() - {Modality.TEXT}):
            raise ConfigError(
                f"The model {MODELS.name_of(cls)} takes text alone, not {others[0]}. "
                "Set model._name=data2vec_multi."
            )
        refuse_other_targets(cls, task)
        cfg = take_from_data(cfg, settings[Modality.TEXT], "model")
        return replace(cfg, seed=task.context.seed if cfg.seed is None else cfg.seed)

    def __init__(self, cfg: TokenModelConfig, no_target: int) -> None:
        """`target` has `no_target` wherever nothing is to be predicted."""
        super().__init__(cfg)
        width = cfg.embed_dim
        self._no_target, self._is_causal = no_target, bool(self.predicts_next)
        self.frontend = TokenFrontend(cfg, width)
        self.blocks = BlockStack(cfg, cfg.depth, cfg.layerdrop, "shared", self._is_causal)
        self.head = nn.Sequential(linear(width, width), nn.GELU(), nn.LayerNorm(width))
        self.output_bias = nn.Parameter(torch.zeros(required(cfg, "vocab_size")))

    def forward(
        self,
        source: torch.Tensor,
        target: ArrayLike,
        mode: str | None = None,
        padding_mask: ArrayLike | None = None,
        position_ids: ArrayLike | None = None,
        cu_seqlens: ArrayLike | None = None,
    ) -> Loss:
        """Computes the language model's loss. Call it as `model(**batch["net_input"])`.

        Args:
            source: Token ids, of the shape (rows, tokens).
            target: The id to predict at each position, as the task gives it.
            mode: Either `text` or None.
            padding_mask: True at the padding of `source`.
            position_ids: For packed rows, each token's position within its own document.
            cu_seqlens: For packed rows, the bounds between documents, as the batch gives them.

        Returns:
            The cross-entropy in nats, summed over the positions that have a target, with their
            number as the count.
        """
        flat_target = on_host(target).ravel()
        chosen = np.flatnonzero(flat_target != self._no_target)
        expected = on_device(flat_target[chosen], source.device)
        x = self.extract_features(
            source, mode, padding_mask, position_ids=position_ids, cu_seqlens=cu_seqlens
        )["x"].flatten(0, 1)
        x = self.head(x.index_select(0, on_device(chosen, source.device)))
        logits = F.linear(x, self.frontend.tokens.weight, self.output_bias).float()
        accuracy = (logits.argmax(dim=1) == expected).sum() / max(len(chosen), 1)
        count = torch.full((), len(chosen), device=source.device)
        losses = F.cross_entropy(logits, expected, reduction="none")
        loss = Loss(losses.sum(), count, {"accuracy": accuracy})
        if self.training:
            return loss
        if cu_seqlens is None:
            sums = sums_by_sample(losses, chosen // source.shape[1], len(source))
        else:
            samples = samples_at(lengths_of(source, padding_mask), source.shape[1], cu_seqlens)
            sums = sums_by_sample(losses, samples.ravel()[chosen], len(cu_seqlens) - 1)
        return replace(loss, by_sample=sums)

    def extract_features(
        self,
        source: torch.Tensor,
        mode: str | None = None,
        padding_mask: ArrayLike | None = None,
        mask: Literal[False] | FeatureMasks = False,
        layers: Sequence[int] = (),
        position_ids: ArrayLike | None = None,
        cu_seqlens: ArrayLike | None = None,
    ) -> dict[str, Any]:
        """Computes the last block's features of a batch.

        Args:
            source: Token ids, of the shape (rows, tokens).
            mode: Either `text` or None.
            padding_mask: True at the padding of `source`.
            mask: Leave it false, since this model draws no masks.
            layers: The blocks whose outputs are wanted too. They count from 0, or back from -1.
            position_ids: For packed rows, each token's position within its own document.
            cu_seqlens: For packed rows, the bounds between documents, as the batch gives them.

        Returns:
            A dict with `x`, of the shape (rows, tokens, width), and its `padding_mask`, which is
            None if nothing is padded. If `layers` were asked for, their outputs are a list under
            that key. Packed rows stay packed.

        Raises:
            ConfigError: `mode` is not text, `mask` is true, or there is no such layer.
            DataError: Only one of `position_ids` and `cu_seqlens` is given.
        """
        if mode is not None and mode.lower() != Modality.TEXT:
            raise ConfigError(f'The model has no mode "{mode}". It takes text alone.')
        if mask is True:
            raise ConfigError("This model draws no masks. Pass mask=False.")
        if (position_ids is None) != (cu_seqlens is None):
            raise DataError("Packed rows need both position_ids and cu_seqlens. Pass both.")
        if mask and cu_seqlens is not None:
            raise ConfigError("Masks are drawn by the row. Pass mask=False with packed rows.")
        lengths, x = lengths_of(source, padding_mask), self.frontend(source, position_ids)
        padding = padding_of(lengths, source.shape[1], source.device)
        if cu_seqlens is None:
            # Padding comes last, so causal attention never reaches it.
            bias = None if self._is_causal else padding_bias(padding)
        else:
            samples = samples_at(lengths, source.shape[1], cu_seqlens)
            bias = sample_bias(samples, source.device, self._is_causal)
        x = mask.apply(x, lengths) if mask else x
        x, outputs = self.blocks(x, shared_bias(bias), self.num_updates, outputs=True)
        chosen = chosen_layers(outputs, layers)
        return {"x": x, "padding_mask": padding} | ({"layers": chosen} if chosen else {})

    def compile_units(self) -> Iterable[nn.Module]:
        return self.blocks

    def shard_units(self) -> Iterable[nn.Module]:
        return self.blocks  # The embedding is also the output layer, so it stays with the root.
