"""Spreads a model over the ranks, with DDP or FSDP2, and runs it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from taskdata.errors import PluginError
from taskdata.loading.generators import seed_generators
from taskdata.models.base import Loss, Model
from taskdata.runs.ranks import Ranks
from taskdata.training.sharding import shard


class ParallelModel:
    """Both backends leave the mean over ranks in the gradients, and None where no rank had one."""

    def __init__(self, model: Model, ranks: Ranks, sharded: bool, bf16: bool) -> None:
        self.model = model
        self._signature = inspect.signature(model.forward)
        self._device = ranks.device
        self._bf16 = bf16
        self._ddp: DistributedDataParallel | None = None
        self._buffers = sorted(model.state_dict().keys() & dict(model.named_buffers()).keys())
        self._world_size = ranks.world_size
        if sharded:
            shard(model, ranks, bf16)
            return
        model.to(ranks.device)
        if ranks.world_size > 1:
            # Each update leaves the other modalities' encoders unused.
            self._ddp = DistributedDataParallel(model, find_unused_parameters=True)
            # `share_buffers` does it once an update. The argument's name differs between versions.
            self._ddp.broadcast_buffers = False

    @property
    def has_running_statistics(self) -> bool:
        return bool(self._buffers)

    def syncing(self, sync: bool) -> AbstractContextManager[Any]:
        """Goes around forward and backward. FSDP always syncs, so that gradients stay sharded."""
        return nullcontext() if sync or self._ddp is None else self._ddp.no_sync()

    def share_buffers(self) -> None:
        """Give all ranks the first one's running statistics, since a checkpoint holds one copy."""
        for name in self._buffers if self._world_size > 1 else ():
            dist.broadcast(self.model.get_buffer(name), src=0)

    def computing(self, key: int) -> AbstractContextManager[Any]:
        """Goes around a call of the model: it sets the precision, and seeds all chance."""
        seed_with_device(key, self._device)
        return torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16)

    def loss(self, net_input: Mapping[str, Any], key: int) -> Loss:
        """A forward pass, all of whose chance follows from `key`."""
        module: nn.Module = self._ddp if self._ddp and self.model.training else self.model
        if net_input.keys() <= {"mode"}:
            raise PluginError(
                'The batch has no net_input, and no "source" to make one from. Have the dataset '
                'give "source", or a dict of the model\'s arguments as "net_input".'
            )
        try:
            self._signature.bind(**net_input)
        except TypeError as error:
            raise PluginError(
                f"The model cannot take a net_input with {', '.join(net_input)}: {error}. Have the "
                'dataset give a dict of the model\'s arguments as "net_input". Without one, the '
                'model gets only "source", its masks and "mode".'
            ) from None
        with self.computing(key):
            loss = module(**net_input)
        if not isinstance(loss, Loss):
            raise PluginError(
                f"{type(self.model).__name__}.forward returned a {type(loss).__name__}. "
                "Return taskdata.Loss(total, count)."
            )
        return loss


def seed_with_device(key: int, device: torch.device) -> None:
    seed_generators(key)
    if device.type == "cuda":
        torch.cuda.manual_seed(key)
