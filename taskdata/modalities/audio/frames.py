"""How many frames the model's convolutions make of a waveform."""

from __future__ import annotations

import ast
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from taskdata.errors import ConfigError

_MAX_LAYERS = 64


class ConvLayer(NamedTuple):
    channels: int
    kernel: int
    stride: int
    #: "mel" makes the first layer a fixed log-mel filter bank over windows of `kernel` samples.
    kind: str = "learned"


@lru_cache(maxsize=32)
def parse_feature_encoder_spec(spec: str) -> tuple[ConvLayer, ...]:
    """Reads sums and repeats of lists of triples, as in fairseq's configs, without `eval`."""

    def layers(node: ast.expr) -> list[ConvLayer]:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            found = layers(node.left) + layers(node.right)
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            found = layers(node.left) * min(ast.literal_eval(node.right), _MAX_LAYERS + 1)
        else:
            found = [ConvLayer(*triple) for triple in ast.literal_eval(node)]
        numbers = [number for layer in found for number in layer[:3]]
        if len(found) > _MAX_LAYERS or any(type(n) is not int or n < 1 for n in numbers):
            raise ValueError
        return found

    try:
        first, *others = layers(ast.parse(spec.strip(), mode="eval").body)
        if first.kind in ("learned", "mel") and all(layer.kind == "learned" for layer in others):
            return first, *others
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
        pass
    raise ConfigError(
        f'feature_encoder_spec "{spec[:80]}" is not 1 to {_MAX_LAYERS} (channels, kernel, stride) '
        'triples. Write, for example, "[(512, 10, 5)] + [(512, 3, 2)] * 4".'
    )


@lru_cache(maxsize=32)
def receptive_field(spec: str) -> int:
    """The number of audio samples that make one frame."""
    field = 1
    for layer in reversed(parse_feature_encoder_spec(spec)):
        field = (field - 1) * layer.stride + layer.kernel
    return field


def count_frames(lengths: np.ndarray, spec: str) -> np.ndarray:
    """A waveform shorter than one frame is filled up with silence, so each has at least one."""
    field, hop = receptive_field(spec), _hop(spec)
    return (np.maximum(lengths, field) + (hop - field)) // hop


@lru_cache(maxsize=32)
def _hop(spec: str) -> int:
    """The number of audio samples from one frame to the next, or more than any waveform has."""
    return min(math.prod(layer.stride for layer in parse_feature_encoder_spec(spec)), 1 << 40)
