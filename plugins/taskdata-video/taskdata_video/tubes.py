"""Tube masks (Tong et al., 2022): a patch that is masked is masked in every frame of its clip."""

from __future__ import annotations

from typing import Any

import numpy as np

import taskdata


def grid_side(input_size: int, patch_size: int) -> int:
    if input_size % patch_size or input_size < 2 * patch_size:
        raise taskdata.ConfigError(
            f"input_size ({input_size}) must be a multiple of patch_size ({patch_size}), and at "
            "least twice it. Change it, or model.modalities.video.patch_size."
        )
    return input_size // patch_size


def count_positions(frames: np.ndarray, side: int, tubelet_size: int) -> np.ndarray:
    """A last tubelet that is short of frames counts."""
    return -(-frames // tubelet_size) * side * side


def draw_tubes(
    sample_keys: np.ndarray, lengths: np.ndarray, width: int, settings: Any, side: int
) -> np.ndarray:
    """As `taskdata.draw_masks`, for rows that are one grid of patches after another."""
    area = side * side
    grids = taskdata.draw_masks(
        sample_keys, np.full(len(lengths), area), area, settings, (side, side)
    )
    unpadded = np.arange(width) < np.repeat(lengths, settings.clone_batch)[:, None]
    return np.tile(grids, width // area) & unpadded
