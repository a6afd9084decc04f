"""data2vec 2.0's masks, drawn for a whole batch at once. True means masked.

A row depends on its key and its own length, never on the batch's width. Only the method `spans`
looks at the other rows.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

import numpy as np

from taskdata import keys
from taskdata.config.schema import setting
from taskdata.errors import ConfigError
from taskdata.loading.collators import padding_mask

MaskMethod = Literal["blocks", "spans"]
MASK_METHOD_HELP = "blocks masks an exact share. spans, as in wav2vec 2.0, overlap and mask less."

_Settings = TypeVar("_Settings", bound="MaskSettings")
_LAST = np.uint32(2**32 - 1)


@dataclass
class MaskSettings:
    """The settings of `draw_masks`. In a task's config, a key left out takes the model's value."""

    mask_prob: float | None = setting(None, "The share of positions masked.", above=0, below=1)
    mask_length: int | None = setting(None, "The side of a span or block.", at_least=1)
    mask_prob_adjust: float | None = setting(
        None, "Draw blocks for this much more, since they overlap.", at_least=0, at_most=1
    )
    inverse_mask: bool | None = setting(None, "The blocks are what stays visible.")
    clone_batch: int | None = setting(None, "Masks per sample.", at_least=1, at_most=1024)
    mask_method: MaskMethod | None = setting(None, MASK_METHOD_HELP)


def complete_from_model(settings: _Settings, model: Any, mode: str) -> _Settings:
    """`settings` with its gaps filled from the config of the model and its `mode` encoder."""
    encoder = getattr(model, "modalities", {}).get(mode)
    for source in (encoder, model):
        gaps = [name for name, value in vars(settings).items() if value is None]
        settings = replace(settings, **{name: getattr(source, name, None) for name in gaps})
    return settings


def require_complete(settings: MaskSettings | None) -> None:
    given = vars(settings) if settings else {}
    if gaps := [name for name in given if given[name] is None and name != "mask_method"]:
        raise ConfigError(
            f"precompute_mask_config lacks {', '.join(gaps)}, and there is no model to take them "
            "from. Set them."
        )


def draw_masks(
    sample_keys: np.ndarray,
    lengths: np.ndarray,
    width: int,
    settings: Any,
    grid: tuple[int, int] | None = None,
) -> np.ndarray:
    """Draws data2vec 2.0's masks for a batch.

    A row of two or more positions always has a masked one and a visible one.

    Args:
        sample_keys: A key for each sample, such as `draw.keys`. The same keys give the same masks.
        lengths: Each sample's number of positions, without its padding.
        width: The number of positions in a padded row.
        settings: An `EncoderConfig` whose `clone_batch` is set, or `MaskSettings` in which no key
            but `mask_method` is None.
        grid: The (height, width) that the positions form row by row, for masks in two dimensions.

    Returns:
        Booleans of the shape (samples * clone_batch, width), which are true where a position is
        masked and false at padding. Each sample's rows are adjacent.

    Example:
        >>> settings = taskdata.EncoderConfig(mask_prob=0.5, mask_length=3, clone_batch=2)
        >>> sample_keys, lengths = np.array([7, 8], np.uint64), np.array([20, 12])
        >>> taskdata.draw_masks(sample_keys, lengths, 20, settings).sum(axis=1)
        array([10, 10,  6,  6])
    """
    row_keys = keys.bits(sample_keys, settings.clone_batch, "clones").ravel()
    side, has_spans = settings.mask_length, settings.mask_method == "spans"
    distinct = set(np.asarray(lengths).tolist())
    # Rows of one length share their counts: NumPy broadcasts these, and needs no table of them.
    is_shared = len(distinct) == 1 and not has_spans
    lengths = np.array([*distinct]) if is_shared else np.repeat(lengths, settings.clone_batch)
    # Single positions are counted from the visible side, as in masked autoencoders.
    inverse = settings.inverse_mask or (side == 1 and not has_spans)
    share = 1 - settings.mask_prob if inverse else settings.mask_prob
    counts, covered = (lengths * share).astype(np.int64), None
    if has_spans:
        covered = _lay_spans(row_keys, lengths, share, side, width)
        # All rows get the count of the one whose spans overlap most.
        counts[:] = covered.sum(axis=1)[lengths > 1].min(initial=width)
    elif side > 1:
        area = side * side if grid else side
        blocks = (lengths * ((share + settings.mask_prob_adjust) / area)).astype(np.int64)
        covered = _lay_blocks(row_keys, lengths, blocks, side, grid or (1, width))
    counts = np.minimum(np.maximum(counts, 1), lengths - 1)
    if (shortest := min(distinct)) < 2:
        counts[lengths < 2] = lengths[lengths < 2] if inverse else 0

    # Single positions are added to what is covered, or taken from it, until the count is exact.
    scores = random_scores(row_keys, width, "trim")
    if covered is not None:
        scores |= ~covered * np.uint32(1 << 30)
    padding = padding_mask(lengths, width) if shortest < width else None
    chosen = lowest(scores, counts, padding)
    if not inverse:
        return chosen
    return ~chosen if padding is None else ~(chosen | padding)


def random_scores(row_keys: np.ndarray, width: int, purpose: str) -> np.ndarray:
    """30 random bits for each position: sorting those is much faster than sorting 64."""
    pairs = keys.bits(row_keys, (width + 1) // 2, purpose).astype("<u8", copy=False)
    return pairs.view("<u4")[:, :width] >> np.uint32(2)


def lowest(scores: np.ndarray, counts: np.ndarray, barred: np.ndarray | None) -> np.ndarray:
    """True at each row's `counts` lowest scores, never where `barred`. Ties go to the left.

    One count may serve all rows.
    """
    if barred is not None:
        scores = scores | barred * _LAST
    if len(counts) == 1:
        place, wanted = max(counts.item() - 1, 0), counts.item() * len(scores)
        last = np.partition(scores, place)[:, place]
    else:
        wanted = counts.sum()
        last = np.sort(scores)[np.arange(len(scores)), np.maximum(counts - 1, 0)]
    chosen = scores <= last[:, None]
    if np.count_nonzero(chosen) > wanted:  # A tie at an edge, or a count of none.
        counts = np.broadcast_to(counts, len(scores))
        for row in np.flatnonzero(chosen.sum(axis=1) > counts):
            chosen[row, np.argsort(scores[row], kind="stable")[counts[row] :]] = False
    return chosen


def _lay_spans(
    row_keys: np.ndarray, lengths: np.ndarray, share: float, side: int, width: int
) -> np.ndarray:
    """Spans with distinct starts, enough to cover `share` if none overlapped."""
    rounding = keys.uniform(row_keys, 1, "spans")[:, 0]
    spans = np.clip((lengths * share / side + rounding).astype(np.int64), 1, lengths - 1)
    too_late = padding_mask(np.maximum(lengths - side, spans + 1), width)
    starts = lowest(random_scores(row_keys, width, "starts"), spans, too_late)
    covered = starts.copy()
    for shift in range(1, min(side, width)):
        covered[:, shift:] |= starts[:, :-shift]
    return covered & ~padding_mask(lengths, width)


def _lay_blocks(
    row_keys: np.ndarray, lengths: np.ndarray, blocks: np.ndarray, side: int, grid: tuple[int, int]
) -> np.ndarray:
    rows, most = len(row_keys), max(blocks.tolist())
    centres = (keys.uniform(row_keys, most, "blocks") * lengths[:, None]).astype(np.int64)
    # With rows as the last axis of a grid, each shift moves long runs of memory.
    covered = np.zeros((grid[0] * grid[1], rows), bool, order="C" if grid[0] > 1 else "F")
    down, across = covered.strides
    places = centres * down + np.arange(0, rows * across, across)[:, None]
    drawn = places[~padding_mask(blocks, most)] if len(blocks) > 1 else places
    covered.ravel("K")[drawn] = True
    if grid[0] == 1:
        return _spread(covered, side).T
    covered = _spread(_spread(covered.reshape(*grid, rows), side).swapaxes(0, 1), side)
    return np.ascontiguousarray(covered.swapaxes(0, 1).reshape(-1, rows).T)


def _spread(centres: np.ndarray, side: int) -> np.ndarray:
    """Widens each true position of the first axis to `side` of them."""
    covered = centres.copy(order="K")
    for shift in range(1, side // 2 + 1):
        covered[:-shift] |= centres[shift:]
    for shift in range(1, side - side // 2):
        covered[shift:] |= centres[:-shift]
    return covered
