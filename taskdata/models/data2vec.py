"""data2vec 2.0 (Baevski et al., 2023), with one transformer shared by all modalities."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, cast

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from taskdata.config.schema import build_component, component, config_class_for, setting
from taskdata.config.sources import Tree, merge
from taskdata.errors import ConfigError, DataError, TrainingError, blame, suggest
from taskdata.loading.byte_images import normalise
from taskdata.loading.collators import padding_mask as padding_from_lengths
from taskdata.modalities import Modality
from taskdata.models.base import Loss, Model, sums_by_sample, take_from_data
from taskdata.models.encoders.base import Encoder, EncoderConfig, run_frontend
from taskdata.models.feature_masks import FeatureMasks, mask_keys
from taskdata.models.next_tokens import refuse_other_targets
from taskdata.models.positions import (
    ArrayLike,
    find_visible,
    lengths_of,
    mean_over_positions,
    on_device,
    on_host,
    padding_of,
    zero_at,
)
from taskdata.models.presets import DATA2VEC_PRESETS, preset_for
from taskdata.models.teacher import Teacher
from taskdata.models.transformer import Block, BlockStack, TransformerConfig, chosen_layers
from taskdata.registry import ENCODERS, register_model
from taskdata.tasks.base import Task

_INPUT_WEIGHT = re.compile(r"encoders\.[^.]+\.(?!decoder\.)")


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


@register_model("data2vec_multi", dataclass=Data2VecMultiConfig)
class Data2VecMultiModel(Model):
    """data2vec 2.0, whose student predicts its teacher's features at masked positions."""

    cfg: Data2VecMultiConfig
    host_inputs = ("padding_mask", "precomputed_mask")
    encoder_per_mode = True
    predicts_next = False
    architecture_keys = frozenset(
        {
            "decoder_residual",
            "dictionary_fingerprint",
            "feature_encoder_spec",
            "input_size",
            "num_heads",
        }
    )

    @classmethod
    def config_for(cls, cfg: Data2VecMultiConfig, task: Task) -> Data2VecMultiConfig:
        settings = {str(mode): keys for mode, keys in task.encoder_settings().items()}
        for mode in cfg.modalities.keys() - settings.keys() - set(Modality):
            raise ConfigError(
                f"model.modalities.{mode}: no task has this mode. {suggest(mode, settings)}"
            )
        refuse_other_targets(cls, task)
        if not settings.get(Modality.TEXT, {}).get("skip_masking", True):
            raise ConfigError(
                "The text has BERT's masks, but data2vec_multi draws its own. "
                "Set the text task's skip_masking=true."
            )
        if cfg.supported_modalities and set(cfg.supported_modalities) != settings.keys():
            raise ConfigError(
                f"model.supported_modalities is {cfg.supported_modalities}, but the task has "
                f"{sorted(settings)}. Leave it out: the model takes it from the task."
            )
        encoders = {}
        for mode in sorted(settings):
            with blame(f'The model needs an encoder for the mode "{mode}"'):
                encoder = cfg.modalities.get(mode) or config_class_for(ENCODERS, mode)(_name=mode)
            shared = {key: getattr(encoder, key) or getattr(cfg, key) for key in cfg.shared_keys}
            encoder = replace(encoder, **shared)
            encoders[mode] = take_from_data(encoder, settings[mode], f"model.modalities.{mode}")
        seed = task.context.seed if cfg.seed is None else cfg.seed
        return cls.with_encoders(replace(cfg, seed=seed), encoders)

    @classmethod
    def with_encoders(cls, cfg: Any, encoders: Mapping[str, Any]) -> Data2VecMultiConfig:
        return replace(cfg, modalities=dict(encoders), supported_modalities=list(encoders))

    @classmethod
    def mask_drawer(cls, cfg: Data2VecMultiConfig, mode: str) -> Callable[..., np.ndarray] | None:
        if mode not in cfg.modalities:
            return None
        return partial(_masks_drawn_for, _build_encoder(cfg, mode))

    def __init__(self, cfg: Data2VecMultiConfig) -> None:
        super().__init__(cfg)
        encoders = {mode: _build_encoder(cfg, mode) for mode in cfg.supported_modalities}
        self.encoders = nn.ModuleDict(encoders)
        self.blocks = BlockStack(cfg, cfg.depth, cfg.layerdrop, "shared")
        self.teacher = Teacher(encoders, self.blocks)
        self._trained_mode: str | None = None
        self._collapsed_updates: Counter[str] = Counter()

    def forward(
        self,
        source: torch.Tensor,
        mode: str | None = None,
        padding_mask: ArrayLike | None = None,
        precomputed_mask: ArrayLike | None = None,
        pixel_mean: torch.Tensor | None = None,
        pixel_std: torch.Tensor | None = None,
    ) -> Loss:
        """Computes the pretraining loss. Call it as `model(**batch["net_input"])`.

        Args:
            source: Waveforms, images or token ids, with a row for each sample.
            mode: The modality, which picks the encoder. It may be None if the model has only one.
            padding_mask: True at the padding of `source`.
            precomputed_mask: Masks as `draw_masks` gives them. Without any, the model draws its own
                from torch's generator.
            pixel_mean: For images of `dtype: uint8`, the batch's value of this name.
            pixel_std: For images of `dtype: uint8`, the batch's value of this name.

        Returns:
            The error summed over the masked positions, with their number as the count.

        Raises:
            ConfigError: The model has no such mode.
        """
        mode, encoder = self._encoder(mode)
        cfg, device, source = encoder.cfg, source.device, normalise(source, pixel_mean, pixel_std)
        # Before any dropout, which takes from the same generator on a CPU but not on a GPU.
        row_keys = mask_keys(len(source)) if precomputed_mask is None else None
        recompute = self.cfg.checkpoint_activations
        source, features, lengths = run_frontend(encoder, source, padding_mask, recompute)
        width = features.shape[1]
        padding = padding_of(lengths, width, device)
        targets = self.teacher(mode, cfg, source, features, padding)

        if row_keys is None:
            masked = _checked_masks(precomputed_mask, lengths, width)
        else:
            masked = encoder.draw_masks(row_keys, lengths, width)
        clones = len(masked) // len(source)
        padded = padding_from_lengths(np.repeat(lengths, clones), width)
        visible = find_visible(masked | padded, device)
        rows, places = np.nonzero(masked & ~padded)
        cloned_padding = None if padding is None else padding.repeat_interleave(clones, 0)
        cloned = features.repeat_interleave(clones, 0)
        x, bias = encoder.context(cloned, cloned_padding, visible, self.num_updates)
        x = self.blocks(x, bias, self.num_updates)[0]

        extra, wanted = cfg.num_extra_tokens, on_device(rows * width + places, device)
        predicted = encoder.decoder(x[:, extra:], visible, cloned_padding, wanted).float()
        expected = targets.flatten(0, 1)[on_device(rows // clones * width + places, device)]
        errors = _errors(predicted, expected, cfg.loss_beta)
        total, cls_errors = errors.sum(), None
        if cfg.cls_loss:
            summary = mean_over_positions(targets, padding)[:, 0].repeat_interleave(clones, 0)
            cls_errors = _errors(x[:, extra - 1], summary, cfg.loss_beta)
            # Weighted by the count, so that it is not lost when the total is divided by that.
            total = total + cls_errors.sum() * cfg.cls_loss * len(rows)
        stats = _stats(predicted.detach(), expected)
        scale = cfg.loss_scale or self.cfg.embed_dim**-0.5
        loss = Loss(total * scale, torch.full((), len(rows), device=device), stats)
        if self.training:
            self._trained_mode = mode
            return loss
        sums = sums_by_sample(errors.sum(dim=1) * scale, rows // clones, len(source))
        if cls_errors is not None:
            cls_sums = cls_errors.reshape(len(source), -1).sum(dim=1)
            sums["total"] += cls_sums * cfg.cls_loss * len(rows) * scale
        return replace(loss, by_sample=sums)

    def extract_features(
        self,
        source: torch.Tensor,
        mode: str | None = None,
        padding_mask: ArrayLike | None = None,
        mask: bool | FeatureMasks = False,
        layers: Sequence[int] = (),
        pixel_mean: torch.Tensor | None = None,
        pixel_std: torch.Tensor | None = None,
    ) -> dict[str, Any]:
        """Computes the student's features of a batch.

        Args:
            source: Waveforms, images or token ids, with a row for each sample.
            mode: The modality, which picks the encoder. It may be None if the model has only one.
            padding_mask: True at the padding of `source`.
            mask: Whether the positions that pretraining would hide are zeroed first.
            layers: The blocks whose outputs are wanted too. They count from 0, with the mode's own
                blocks first, or back from -1.
            pixel_mean: For images of `dtype: uint8`, the batch's value of this name.
            pixel_std: For images of `dtype: uint8`, the batch's value of this name.

        Returns:
            A dict with `x`, of the shape (rows, positions, width) and without any CLS token, and
            its `padding_mask`, which is None if nothing is padded. If `layers` were asked for,
            their outputs are a list under that key.

        Raises:
            ConfigError: The model has no such mode or layer.
        """
        _, encoder = self._encoder(mode)
        source = normalise(source, pixel_mean, pixel_std)
        recompute, update = self.cfg.checkpoint_activations, self.num_updates
        _, features, lengths = run_frontend(encoder, source, padding_mask, recompute)
        padding = padding_of(lengths, features.shape[1], source.device)
        if isinstance(mask, FeatureMasks):
            features = mask.apply(features, lengths, encoder.grid())
        elif mask:
            clones = encoder.draw_masks(mask_keys(len(source)), lengths, features.shape[1])
            features = zero_at(
                features, on_device(clones[:: encoder.cfg.clone_batch], source.device)
            )
        x, bias = encoder.context(features, padding, runs_prenet=False)
        x, own = encoder.context.prenet(x, bias, update, outputs=True)
        x, shared = self.blocks(x, bias, update, outputs=True)
        extra = encoder.cfg.num_extra_tokens
        chosen = [output[:, extra:] for output in chosen_layers(own + shared, layers)]
        return {"x": x[:, extra:], "padding_mask": padding} | ({"layers": chosen} if chosen else {})

    def layer_depths(self) -> dict[str, int]:
        """A mode's own blocks come right before the shared ones. Decoders and heads are on top."""
        prenets = [cast(Encoder, each).context.prenet for each in self.encoders.values()]
        before = max(map(len, prenets))
        layers = [(n, block) for own in prenets for n, block in enumerate(own, before - len(own))]
        layers += enumerate(self.blocks, before)
        depths = {weight: n + 1 for n, block in layers for weight in block.parameters()}
        top = before + len(self.blocks) + 1
        return {
            name: depths.get(weight, 0 if _INPUT_WEIGHT.match(name) else top)
            for name, weight in self.named_parameters()
        }

    def finish_update(self) -> None:
        super().finish_update()
        if self._trained_mode is not None:
            mode, encoder = self._encoder(self._trained_mode)
            cfg = self.cfg
            progress = min(self.num_updates / max(cfg.ema_anneal_end_step, 1), 1)
            decay = cfg.ema_decay + (cfg.ema_end_decay - cfg.ema_decay) * progress
            self.teacher.follow(mode, encoder, self.blocks, decay, cfg.ema_encoder_only)
            self._trained_mode = None

    def check_stats(self, mode: str, stats: Mapping[str, float]) -> None:
        collapsed = stats["target_var"] < self.cfg.min_target_var
        collapsed = collapsed and self.num_updates > self.cfg.collapse_grace_updates
        self._collapsed_updates[mode] = self._collapsed_updates[mode] + 1 if collapsed else 0
        if self._collapsed_updates[mode] >= self.cfg.collapse_patience:
            raise TrainingError(
                f"The {mode} targets have collapsed: their variance (target_var) is "
                f"{stats['target_var']:.3g}, below model.min_target_var "
                f"({self.cfg.min_target_var:g}), so the teacher says the same of every position. "
                "Go back to an earlier checkpoint with a lower optimization.lr, a longer "
                "lr_scheduler.warmup_updates or a higher model.ema_decay, and check that the "
                "data is not silent or blank."
            )

    def teacher_names(self) -> dict[str, str]:
        students = {"teacher.blocks.": "blocks."}
        for mode in self.encoders:
            students[f"teacher.contexts.{mode}."] = f"encoders.{mode}.context."
            students[f"teacher.frontends.{mode}."] = f"encoders.{mode}.frontend."
        return {
            name: student + name.removeprefix(teacher)
            for name in self.state_dict()
            for teacher, student in students.items()
            if name.startswith(teacher)
        }

    def compile_units(self) -> Iterator[nn.Module]:
        return (module for module in self.modules() if isinstance(module, Block))

    def shard_units(self) -> Iterator[nn.Module]:
        # The teacher is cut up exactly as the student is, so that their shards line up.
        yield from self.compile_units()
        for encoder in self.encoders.values():
            yield from encoder.children()
        yield from self.teacher.contexts.values()
        yield from self.teacher.frontends.values()

    def _encoder(self, mode: str | None) -> tuple[str, Encoder]:
        if mode is None and len(self.encoders) == 1:
            (mode,) = self.encoders
        # fairseq spells the built-in modes in capitals.
        name = str(mode) if str(mode) in self.encoders else str(mode).lower()
        if name not in self.encoders:
            raise ConfigError(f'The model has no mode "{mode}". {suggest(name, self.encoders)}')
        return name, cast(Encoder, self.encoders[name])


def _build_encoder(cfg: Data2VecMultiConfig, mode: str) -> Encoder:
    with blame(f"model.modalities.{mode}"):
        return build_component(ENCODERS, cfg.modalities[mode], cfg)


def _masks_drawn_for(
    encoder: Encoder, source: torch.Tensor, padding_mask: ArrayLike | None
) -> np.ndarray:
    """The masks that `forward` would draw now for a batch that brings none."""
    row_keys = mask_keys(len(source))
    width = run_frontend(encoder, source[:1], None)[1].shape[1]
    if padding_mask is None:
        return encoder.draw_masks(row_keys, np.full(len(source), width), width)
    lengths = encoder.count_positions(lengths_of(source, padding_mask))
    return encoder.draw_masks(row_keys, lengths, width)


def _checked_masks(precomputed: Any, lengths: np.ndarray, width: int) -> np.ndarray:
    masked = on_host(precomputed).astype(bool, copy=False)
    if masked.ndim != 2 or masked.shape[1] != width or len(masked) % len(lengths):
        raise DataError(
            f"precomputed_mask is {masked.shape}, but the model makes {width} positions of each of "
            f"{len(lengths)} samples. Leave patch_size and feature_encoder_spec out of "
            "precompute_mask_config, so that they are the model's."
        )
    return masked


def _errors(predicted: torch.Tensor, expected: torch.Tensor, beta: float) -> torch.Tensor:
    if beta:
        return F.smooth_l1_loss(predicted.float(), expected, reduction="none", beta=beta)
    return (predicted - expected).square()


def _stats(predicted: torch.Tensor, expected: torch.Tensor) -> dict[str, torch.Tensor]:
    """Targets grow richer as the teacher learns, so `explained` says more than the loss does."""
    if not len(expected):
        predicted = expected = expected.new_zeros(1, 1)
    variances = expected.var(dim=0, correction=0)
    return {
        # Standard deviations, under the names that fairseq logs them by.
        "target_var": variances.sqrt().mean(),
        "pred_var": predicted.std(dim=0, correction=0).mean(),
        "explained": 1 - (predicted - expected).square().mean() / variances.mean().clamp_min(1e-6),
    }
