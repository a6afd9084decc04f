"""Arithmetic on each rank's own part of FSDP's tensors.

DTensor would do the same, but first works out the sharding of each new list of tensors in Python.
That takes seconds, and each sub-task has lists of its own.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch


@torch.no_grad()
def shards_of(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """They share the tensors' memory. One that is not sharded is given as it is."""
    return [each.to_local() if hasattr(each, "to_local") else each for each in tensors]


class AdamW(torch.optim.AdamW):
    """Its state stays sharded as the weights are, which is how a checkpoint must find it."""

    def _init_group(self, group: Any, *lists: list[torch.Tensor]) -> Any:
        has_complex = super()._init_group(group, *lists)
        for tensors in lists:
            tensors[:] = shards_of(tensors)
        return has_complex
