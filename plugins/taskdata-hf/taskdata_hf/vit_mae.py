"""transformers' `ViTMAEForPreTraining` as a model: a masked autoencoder (He et al., 2022)."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

import taskdata
from taskdata import setting
from taskdata_hf.inputs import normalised


@dataclass
class VitMaeConfig:
    """The keys of transformers' `ViTMAEConfig`, at a size that trains on a CPU."""

    image_size: int | None = setting(None, "Taken from the task.", at_least=1)
    patch_size: int = setting(16, "The side of a patch, in pixels.", at_least=1)
    mask_ratio: float = setting(0.75, "The share of patches masked.", above=0, below=1)
    norm_pix_loss: bool = setting(True, "Predict each patch's normalised pixels.")
    hidden_size: int = setting(192, "The encoder's width.", at_least=4)
    num_hidden_layers: int = setting(4, "The encoder's depth.", at_least=1)
    num_attention_heads: int = setting(3, "Heads in each of its layers.", at_least=1)
    intermediate_size: int = setting(768, "The width of its MLPs.", at_least=1)
    decoder_hidden_size: int = setting(128, "The decoder's width.", at_least=4)
    decoder_num_hidden_layers: int = setting(2, "The decoder's depth.", at_least=1)
    decoder_num_attention_heads: int = setting(4, "Heads in each of its layers.", at_least=1)
    decoder_intermediate_size: int = setting(512, "The width of its MLPs.", at_least=1)
    hidden_dropout_prob: float = setting(0.0, "Dropout in each layer.", at_least=0, below=1)
    attention_probs_dropout_prob: float = setting(
        0.0, "Dropout of attention weights.", at_least=0, below=1
    )

    # What the keys left out of a task's precompute_mask_config default to: single patches.
    mask_length: ClassVar[int] = 1
    mask_prob_adjust: ClassVar[float] = 0.0
    inverse_mask: ClassVar[bool] = False
    clone_batch: ClassVar[int] = 1

    @property
    def mask_prob(self) -> float:
        return self.mask_ratio

    def check(self) -> None:
        for part in ("", "decoder_"):
            width = getattr(self, f"{part}hidden_size")
            heads = getattr(self, f"{part}num_attention_heads")
            if width % 4 or width % heads:
                raise taskdata.ConfigError(
                    f"{part}hidden_size ({width}) must be a multiple of 4 and of "
                    f"{part}num_attention_heads ({heads}). Change one."
                )
        if self.image_size is None:
            return
        if self.image_size % self.patch_size:
            raise taskdata.ConfigError(
                f"images of {self.image_size} pixels cannot be cut into patches of "
                f"{self.patch_size}. Change input_size or model.patch_size."
            )
        patches = (self.image_size // self.patch_size) ** 2
        if not int(patches * (1 - self.mask_ratio)):
            raise taskdata.ConfigError(
                f"mask_ratio {self.mask_ratio} leaves none of {patches} patches visible. "
                "Lower it, or model.patch_size."
            )


@taskdata.register_model("vit_mae", dataclass=VitMaeConfig)
class VitMaeModel(taskdata.Model):
    """Predicts the pixels of masked patches. `mae` is transformers' model."""

    cfg: VitMaeConfig
    host_inputs = ("precomputed_mask",)
    architecture_keys = frozenset({"num_attention_heads", "decoder_num_attention_heads"})

    @classmethod
    def config_for(cls, cfg: VitMaeConfig, task: taskdata.Task) -> VitMaeConfig:
        modes = {str(mode): keys for mode, keys in task.encoder_settings().items()}
        if len(modes) > 1 or modes.keys() & {"audio", "text"}:
            raise taskdata.ConfigError(
                f"vit_mae takes only images, but the task has {', '.join(sorted(modes))}. "
                "Use the task mae_image_pretraining, or the model data2vec_multi."
            )
        size = next(iter(modes.values())).get("input_size", cfg.image_size)
        if size is None:
            raise taskdata.ConfigError("The task does not give model.image_size. Set it.")
        if cfg.image_size not in (None, size):
            raise taskdata.ConfigError(
                f"model.image_size is {cfg.image_size}, but the task's images are {size} pixels. "
                "Leave it out: the model takes it from the task."
            )
        cfg = replace(cfg, image_size=size)
        cfg.check()
        return cfg

    def __init__(self, cfg: VitMaeConfig) -> None:
        # Imported late: it takes seconds, which --help and a mistake in the config need not wait.
        from transformers import ViTMAEConfig, ViTMAEForPreTraining

        super().__init__(cfg)
        keys = {key.name: getattr(cfg, key.name) for key in fields(VitMaeConfig)}
        self.mae: Any = ViTMAEForPreTraining(ViTMAEConfig(**keys))
        embeddings = self.mae.vit.embeddings
        self._patches: int = embeddings.patch_embeddings.num_patches
        # transformers leaves both frozen position tables at zero in a model that it does not load
        # from a checkpoint. Every masked patch of an image would then get the same prediction.
        with torch.no_grad():
            for table in (embeddings.position_embeddings, self.mae.decoder.decoder_pos_embed):
                table[0, 1:] = _grid_positions(round(self._patches**0.5), table.shape[-1])
            for token in (embeddings.cls_token, self.mae.decoder.mask_token):
                nn.init.normal_(token, std=self.mae.config.initializer_range)

    def forward(
        self,
        source: torch.Tensor,
        mode: str | None = None,
        precomputed_mask: torch.Tensor | np.ndarray | None = None,
        pixel_mean: torch.Tensor | None = None,
        pixel_std: torch.Tensor | None = None,
    ) -> taskdata.Loss:
        """Each masked patch's mean squared error, summed, and the number of those patches."""
        source = self._checked_images(source, pixel_mean, pixel_std)
        if precomputed_mask is None:
            # transformers draws from torch's generator, which the trainer seeds for each batch.
            output = self.mae(source)
        else:
            masked, visible = self._checked_masks(precomputed_mask, len(source))
            clones = source.repeat_interleave(len(masked) // len(source), 0)
            with self._showing(visible):
                output = self.mae(clones, noise=self._ranks(masked.to(source.device)))
        count = output.mask.sum()
        return taskdata.Loss(output.loss * count, count)

    def extract_features(
        self,
        source: torch.Tensor,
        mode: str | None = None,
        pixel_mean: torch.Tensor | None = None,
        pixel_std: torch.Tensor | None = None,
    ) -> dict[str, Any]:
        """The encoder's output `x` for every patch, row by row, less CLS."""
        source = self._checked_images(source, pixel_mean, pixel_std)
        unmasked = torch.zeros(len(source), self._patches, device=source.device)
        with self._showing(self._patches):
            x = self.mae.vit(source, noise=self._ranks(unmasked)).last_hidden_state
        return {"x": x[:, 1:], "padding_mask": None}

    def shard_units(self) -> list[nn.Module]:
        lists = (module for module in self.mae.modules() if isinstance(module, nn.ModuleList))
        return [layer for layers in lists for layer in layers]

    def compile_units(self) -> list[nn.Module]:
        return self.shard_units()

    def _checked_images(self, source: torch.Tensor, mean: Any, std: Any) -> torch.Tensor:
        shape = (3, self.cfg.image_size, self.cfg.image_size)
        if source.shape[1:] != shape:
            raise taskdata.DataError(
                f"This model takes a batch of images of {shape}, not {tuple(source.shape)}. "
                "Resize them."
            )
        if mean is not None:
            return normalised(source, mean, std)
        if not source.is_floating_point():  # transformers would make floats of them as they are.
            raise taskdata.DataError(
                f"This model takes normalised images, not {source.dtype}. Under dtype=uint8, pass "
                "all of the batch's net_input, which has pixel_mean and pixel_std."
            )
        return source

    def _checked_masks(self, masks: Any, images: int) -> tuple[torch.Tensor, int]:
        masked = torch.as_tensor(masks).bool()
        if masked.ndim != 2 or masked.shape[1] != self._patches or len(masked) % images:
            raise taskdata.DataError(
                f"precomputed_mask is {tuple(masked.shape)}, but the model makes {self._patches} "
                f"patches of each of {images} images. Leave patch_size out of "
                "precompute_mask_config, so that it is the model's."
            )
        visible, *others = (~masked).sum(dim=1).unique().tolist()
        if others or not 0 < visible < self._patches:
            raise taskdata.DataError(
                "precomputed_mask must hide the same number of patches in each row: some, not all."
            )
        return masked, visible

    def _ranks(self, masked: torch.Tensor) -> torch.Tensor:
        """Noise that puts the visible patches first and in order: transformers keeps the lowest."""
        return torch.arange(self._patches, device=masked.device) + masked * self._patches

    @contextmanager
    def _showing(self, visible: int) -> Iterator[None]:
        """transformers takes the number of visible patches from its config alone."""
        self.mae.config.mask_ratio = max(1 - (visible + 0.5) / self._patches, 0.0)
        try:
            yield
        finally:
            self.mae.config.mask_ratio = self.cfg.mask_ratio


def _grid_positions(side: int, width: int) -> torch.Tensor:
    """Sines and cosines of the column, then of the row, as in the published MAE weights."""
    places, quarter = torch.arange(side * side), width // 4
    frequencies = 10_000 ** (-torch.arange(quarter, dtype=torch.float64) / quarter)
    angles = [axis[:, None] * frequencies for axis in (places % side, places // side)]
    return torch.cat([wave for angle in angles for wave in (angle.sin(), angle.cos())], dim=1)
