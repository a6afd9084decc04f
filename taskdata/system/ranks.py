"""This process's place among the ranks that torchrun started, and what they tell each other."""

from __future__ import annotations

import gc
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from taskdata.errors import ConfigError

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    device: torch.device
    #: Shared by the ranks of this launch. None for a process that runs alone.
    store: dist.Store | None = None
    #: None for the default one.
    group: dist.ProcessGroup | None = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def with_own_group(self, timeout_seconds: float) -> Ranks:
        """For another thread, on the CPU. All ranks call this."""
        if self.world_size == 1:
            return self
        timeout = timedelta(seconds=timeout_seconds)
        return replace(self, group=dist.new_group(backend="gloo", timeout=timeout))

    def gather(self, value: _Value) -> list[_Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def gather_rows(self, row: torch.Tensor) -> torch.Tensor:
        """Every rank's row of numbers, without leaving the device."""
        if self.world_size == 1:
            return row[None]
        rows = list(row.new_empty(self.world_size, len(row)))
        dist.all_gather(rows, row, self.group)
        return torch.stack(rows)

    def on_first(self, action: Callable[[], _Value]) -> _Value:
        """Run `action` on rank 0. All ranks wait for it, and get its result."""
        return cast(_Value, self.gather(action() if self.is_first else None)[0])

    def wait_for_all(self) -> None:
        """Call this after work that may take some ranks any time, such as indexing or a probe.

        Unlike a collective, it has no time-out. Heartbeats tell if a rank is lost meanwhile.
        """
        if self.store is None:
            return
        arrivals, pause = self.store.add("arrivals", 1), 0.001
        everyone = arrivals + -arrivals % self.world_size  # The count goes on from call to call.
        while self.store.add("arrivals", 0) < everyone:
            time.sleep(pause := min(pause * 1.5, 0.5))

    def leave(self) -> None:
        """Call this once the model is out of reach."""
        if dist.is_initialized():
            # If DDP outlived the group, it would free it while holding the GIL, and wait for ever
            # for a gloo thread that needs the GIL to let go of its last tensors.
            gc.collect()
            self.gather(None)  # No rank goes while another still needs it.
            dist.destroy_process_group()


def join_ranks(force_cpu: bool, needs_group: bool, timeout_seconds: float) -> Ranks:
    device = _claim_device(force_cpu)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    timeout = timedelta(seconds=timeout_seconds)
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        if needs_group:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        return Ranks(0, 1, device)
    try:
        shared, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore(_name_this_launch(shared, rank, world_size, timeout), shared)
    except (dist.DistError, ValueError) as error:
        raise ConfigError(
            f"The ranks could not meet: {str(error).splitlines()[0].rstrip('.')}. "
            "Check torchrun's arguments, and the log of each node."
        ) from error
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    return Ranks(rank, world_size, device, store)


def _claim_device(force_cpu: bool) -> torch.device:
    if force_cpu or not torch.cuda.is_available():
        return torch.device("cpu")
    number = int(os.environ.get("LOCAL_RANK", 0))
    if number >= torch.cuda.device_count():
        raise ConfigError(
            f"This node has {torch.cuda.device_count()} GPUs, too few for local rank {number}. "
            "Lower --nproc-per-node, or set common.cpu=true."
        )
    torch.cuda.set_device(number)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each length, in any model.
    return torch.device("cuda", number)


def _name_this_launch(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> str:
    """A name that all live ranks agree on, and that no earlier launch had.

    torchrun keeps its store over elastic restarts, with the addresses of the dead ranks in it. Its
    restart count will not do as a name: nodes count differently.
    """
    token = uuid.uuid4().hex
    if rank:
        store.set(f"taskdata/asks/{rank}", token)
        name = store.get(f"taskdata/answer/{token}").decode()
        store.set(f"{name}/joined/{rank}", "")
        return name
    waiting, deadline = range(1, world_size), time.monotonic() + timeout.total_seconds()
    while missing := [other for other in waiting if not store.check([f"{token}/joined/{other}"])]:
        if time.monotonic() > deadline:
            raise ConfigError(f"Rank {missing[0]} never joined. Look at the log of its node.")
        for question in (f"taskdata/asks/{other}" for other in missing):
            if store.check([question]):
                store.set(f"taskdata/answer/{store.get(question).decode()}", token)
        time.sleep(0.02)
    return token
