"""Model sizes. `tiny` is the dataclasses' own defaults, and the others are changes to those.

`base` and `large` follow the recipes of Baevski et al. (2023). Those give each modality a
transformer of its own, so the shared settings here are the ones that most of them agree on.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from taskdata.config.sources import Scalar, Tree, leaves, merge, text_of
from taskdata.errors import ConfigError

_DROPOUT = {"encoder_dropout": 0.1, "attention_dropout": 0.1, "post_mlp_drop": 0.1}
TRANSFORMER_PRESETS: dict[str, Tree] = {
    "tiny": {},
    "base": {"embed_dim": 768, "depth": 12, "num_heads": 12, **_DROPOUT},
    "large": {"embed_dim": 1024, "depth": 24, "num_heads": 16, **_DROPOUT},
}
PAPER_TEXT_OBJECTIVE: Tree = {
    "mask_prob": 0.48,
    "instance_norm_target_layer": True,
    "layer_norm_target_layer": False,
    "layer_norm_targets": False,
    "cls_loss": 0.0,
    "num_extra_tokens": 0,
    "ema_local_encoder": False,
}


def _decoder(dim: int, groups: int, kernel: int, layers: int, **others: float) -> Tree:
    sizes = {"dim": dim, "groups": groups, "kernel": kernel, "layers": layers}
    return {"decoder": {**{f"decoder_{name}": size for name, size in sizes.items()}, **others}}


_BASE: Tree = {
    "clone_batch": 8,
    "ema_decay": 0.9998,
    "modalities": {
        "audio": {
            "mask_length": 5,
            "ema_local_encoder": False,
            "feature_encoder_spec": "[(512, 10, 5)] + [(512, 3, 2)] * 4 + [(512, 2, 2)] * 2",
            "conv_pos_depth": 5,
            "conv_pos_width": 95,
            "conv_pos_groups": 16,
            "prenet_dropout": 0.1,
            "learned_alibi_scale": True,
            "average_top_k_layers": 8,
            **_decoder(384, 16, 7, 4, input_dropout=0.1),
        },
        "image": {"clone_batch": 16, "average_top_k_layers": 10, **_decoder(768, 16, 3, 6)},
        "text": {
            **PAPER_TEXT_OBJECTIVE,
            "dropout": 0.1,
            "loss_scale": 1.0,
            **_decoder(768, 1, 9, 5, input_dropout=0.1, projection_layers=2),
        },
    },
}
_LARGE_CHANGES: Tree = {
    "audio": {
        "mask_prob": 0.55,
        "mask_prob_adjust": 0.1,
        "clone_batch": 12,
        "average_top_k_layers": 16,
        **_decoder(768, 16, 7, 4),
    },
    "image": {
        "mask_prob": 0.75,
        "mask_prob_adjust": 0.1,
        "average_top_k_layers": 18,
        **_decoder(1024, 16, 5, 3),
    },
    "text": {
        "mask_prob": 0.5,
        "instance_norm_target_layer": False,
        "layer_norm_target_layer": True,
        "instance_norm_targets": True,
    },
}
DATA2VEC_PRESETS: dict[str, Tree] = {
    "tiny": {},
    "base": merge(TRANSFORMER_PRESETS["base"], _BASE),
    "large": merge(TRANSFORMER_PRESETS["large"], _BASE, {"modalities": _LARGE_CHANGES}),
}


def preset_for(given: Mapping[str, Any], presets: Mapping[str, Tree]) -> Tree:
    """A copy of the defaults of the preset that `given` names."""
    chosen = given.get("preset")
    own_keys = {key for key, _ in leaves(given)}
    # A run's config.yaml spells out every key, which would make this override do nothing.
    is_override = isinstance(chosen, Scalar) and not chosen.place
    if is_override and own_keys >= {key for key, _ in leaves(presets["large"])}:
        raise ConfigError("every key of the preset is set as well, so it has no effect. Drop them.")
    return merge(presets.get(text_of(chosen), {}))
