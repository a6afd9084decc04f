"""fairseq's data2vec 2.0 weights under our names."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from taskdata.errors import StateError

TOKENS, TOKEN_POSITIONS = "encoders.text.frontend.tokens.weight", "encoders.text.frontend.positions"
PATCH_POSITIONS = "encoders.image.context.positions.table"
_FIRST_POSITION = 2  # fairseq counts positions from after the id of <pad>.
_DISAGREE = "Only whole pretraining checkpoints of fairseq's own data2vec_multi can be opened."

_RENAMES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"^(\d)", r"blocks.\1"),  # A teacher of the shared blocks alone.
    (r"^modality_encoders\.(\w+)", lambda found: f"encoders.{found[1].lower()}"),
    (r"\.(attn|mlp)\.", "."),
    (r"local_encoder\.conv_layers\.(\d+)\.0", r"frontend.convs.\1"),
    (r"local_encoder\.conv_layers\.(\d+)\.2\.1", r"frontend.norms.\1"),
    (r"project_features\.1|local_encoder\.layernorm_embedding", "frontend.norm"),
    (r"project_features\.2|local_encoder\.(0\.)?proj", "frontend.proj"),
    (r"local_encoder\.1", "frontend.resize"),
    (r"local_encoder\.embed_tokens", "frontend.tokens"),
    (r"local_encoder\.embed_positions\.weight", "frontend.positions"),
    (r"fixed_positional_encoder\.positions", "context.positions.table"),
    (
        r"relative_positional_encoder\.(\d{1,4})\.0",
        lambda found: f"context.positions.{int(found[1]) - 1}.conv",
    ),
    (r"context_encoder\.blocks", "context.prenet"),
    (r"context_encoder", "context"),
    (r"(alibi_scale|extra_tokens)", r"context.\1"),
    (r"decoder\.blocks\.(\d+)\.0", r"decoder.layers.\1.conv"),
    (r"decoder\.proj\.(weight|bias)", r"decoder.proj.0.\1"),
]


def renamed(saved: Mapping[Any, Any]) -> dict[str, torch.Tensor]:
    """The tensors of a student or a teacher, both under the names of our student's."""
    tensors = {}
    for name, tensor in saved.items():
        if isinstance(name, str) and isinstance(tensor, torch.Tensor):
            for pattern, replacement in _RENAMES:
                name = re.sub(pattern, replacement, name)
            is_offset = name == TOKEN_POSITIONS and tensor.ndim
            tensors[name] = (tensor[_FIRST_POSITION:] if is_offset else tensor).detach()
    return tensors


def student_name(name: str) -> str:
    """The student's weight that a teacher's follows."""
    name = re.sub(r"^teacher\.(context|frontend)s\.(\w+)", r"encoders.\2.\1", name)
    return name.removeprefix("teacher.")


def arranged(
    student: Mapping[str, torch.Tensor],
    teacher: Mapping[str, torch.Tensor],
    shapes: Mapping[str, torch.Size],
) -> dict[str, torch.Tensor]:
    """A tensor for each of our model's `shapes`. What the teacher lacks is the student's."""
    if extra := sorted({*student, *teacher} - {*shapes, PATCH_POSITIONS}):
        raise StateError(f"its config has no place for the weight {extra[0]}. {_DISAGREE}")
    tensors = {}
    for name, shape in shapes.items():
        own = student_name(name)
        tensor = teacher[own] if own != name and own in teacher else student.get(own)
        if tensor is None:
            raise StateError(f"it lacks the weight {name}, which its config needs. {_DISAGREE}")
        # Our convolutions over time are 2-D, with a height of 1.
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            raise StateError(
                f"its weight {name} is {tuple(tensor.shape)}, but its config makes that "
                f"{tuple(shape)}. {_DISAGREE}"
            )
        tensors[name] = tensor.reshape(shape)
    return tensors
