"""Cuts a model into shards with FSDP2."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from taskdata.models.base import Model
from taskdata.runs.ranks import Ranks

# Autocast runs these in bfloat16 whatever their weights are.
_MATRIX_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def shard(model: Model, ranks: Ranks, bf16: bool) -> None:
    """With `bf16`, weights are gathered in bfloat16. Shards and sums of gradients stay float32."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import (
        FSDPModule,
        MixedPrecisionPolicy,
        fully_shard,
        register_fsdp_forward_method,
    )

    # A linear layer's output is a view. That matters only to code that changes it in place.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    mesh = init_device_mesh(ranks.device.type, (ranks.world_size,))
    policy = MixedPrecisionPolicy()
    if bf16:
        # Inputs stay as they are: bfloat16 would leave a waveform eight bits.
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        _widen_on_use(model)
    for unit in [*model.shard_units(), model]:
        # FSDP's own hook goes between these two.
        unit.register_forward_hook(lambda _, __, output: (output, list(_in_dataclasses(output))))
        # Resharding the root too means that between passes every weight is its shard.
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        # In torch 2.8, gloo's mean is a sum, and NCCL's can be wrong for one rank.
        cast(FSDPModule, unit).set_force_sum_reduction_for_comms(True)
        unit.register_forward_hook(lambda _, __, pair: pair[0])
    register_fsdp_forward_method(model, "sample_features")


def _in_dataclasses(output: Any, is_inside: bool = False) -> Iterator[torch.Tensor]:
    """FSDP gathers weights for backward when it reaches an output. Older ones overlook these."""
    for leaf in tree_leaves(output):
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            values = [getattr(leaf, field.name) for field in dataclasses.fields(leaf)]
            yield from _in_dataclasses(values, is_inside=True)
        elif is_inside and isinstance(leaf, torch.Tensor):
            yield leaf


def _widen_on_use(model: nn.Module) -> None:
    """Norms and the like compute in float32, as under DDP. Some refuse weights of another type."""
    for module in model.modules():
        own = module.named_parameters(recurse=False)
        names = [name for name, weight in own if weight.dtype == torch.float32]
        if names and not isinstance(module, _MATRIX_LAYERS):
            module.register_forward_pre_hook(partial(_widen, names))


def _widen(names: list[str], module: Any, inputs: Any) -> None:
    for name in names:  # FSDP puts its own back when it reshards.
        module._parameters[name] = module._parameters[name].float()
