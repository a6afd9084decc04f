"""Which share of the batches is this process's: by arguments, a device mesh, or its launch."""

from __future__ import annotations

import operator
import os
import re
import sys
from typing import Any, Literal, NamedTuple

import numpy as np

from taskdata.errors import ConfigError

# Each launcher's count and rank. MPI's come first: mpirun inside a job inherits Slurm's too.
# SLURM_NTASKS would not do: a batch script, which runs once, has it as well.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
    ("PMIX_SIZE", "PMIX_RANK"),
)
_DATA_PARALLEL = {"dp", "ddp", "fsdp", "hsdp", "data", "batch", "replicate", "shard"}
_SAME_BATCH = {"tp", "cp", "sp", "pp", "mp", "tensor", "context", "sequence", "pipeline", "model"}
_PASS_THEM = "pass num_shards and shard_id (num_shards=1 gives a process all of the data)"


class Shard(NamedTuple):
    world_size: int
    rank: int
    #: The last three are guesses, which a process group overrules once it has started.
    source: Literal["caller", "group", "torchrun", "launcher", "nothing"]

    @property
    def is_guess(self) -> bool:
        return self.source not in ("caller", "group")

    def refreshed(self) -> Shard:
        """Itself, or in place of a guess, what is known by now."""
        return _of_process() if self.is_guess else self


def find_shard(num_shards: int | None, shard_id: int | None, mesh: Any) -> Shard:
    if mesh is not None:
        if num_shards is not None or shard_id is not None:
            raise ConfigError("mesh decides num_shards and shard_id. Pass it or them, not both.")
        return _of_mesh(mesh)
    if num_shards is None and shard_id is None:
        return _of_process()
    if shard_id is None and num_shards != 1:
        raise ConfigError(f"num_shards is {num_shards}, so pass this rank's shard_id too.")
    num_shards, shard_id = 1 if num_shards is None else num_shards, shard_id or 0
    if not 0 <= shard_id < num_shards:
        raise ConfigError(
            f"shard_id is {shard_id} and num_shards is {num_shards}. "
            "Pass the world size, and a rank from 0 to one below it."
        )
    return Shard(operator.index(num_shards), operator.index(shard_id), "caller")


def _of_process() -> Shard:
    """What the process group says, or else what it will most likely say, if one starts."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Shard(distributed.get_world_size(), distributed.get_rank(), "group")
    world_size, rank = _number("WORLD_SIZE"), _number("RANK")
    if world_size is not None and rank is not None:
        if rank >= world_size:
            raise ConfigError(f"RANK is {rank} and WORLD_SIZE is {world_size}. Mend or unset them.")
        return Shard(world_size, rank, "torchrun")
    for count_name, rank_name in _LAUNCHERS:
        if (rank := _number(rank_name)) is not None:
            count = max(_number(count_name) or 0, rank + 1)
            return Shard(count, rank, "launcher" if count > 1 else "nothing")
    return Shard(1, 0, "nothing")


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else None


def _of_mesh(mesh: Any) -> Shard:
    if not hasattr(mesh, "get_coordinate"):
        raise ConfigError(f'mesh is a {type(mesh).__name__}. Pass a DeviceMesh, as mesh["dp"].')
    if (coordinate := mesh.get_coordinate()) is None:
        raise ConfigError("This rank is not in the mesh. Pass one that it is a part of.")
    names, axes = mesh.mesh_dim_names or [""] * mesh.ndim, []
    for axis, name in enumerate(names):
        words = set(re.findall("[a-z]+", name.lower()))
        is_data, is_other = bool(words & _DATA_PARALLEL), bool(words & _SAME_BATCH)
        if not is_other and (is_data or mesh.ndim == 1):
            axes.append(axis)
        elif is_data == is_other:
            axes = []
            break
    if not axes:
        raise ConfigError(
            f"The mesh's dimensions are {mesh.mesh_dim_names or 'unnamed'}, which does not say "
            f'which are data-parallel. Pass those alone, as mesh["dp"], or {_PASS_THEM}.'
        )
    sizes = [mesh.size(axis) for axis in axes]
    rank = np.ravel_multi_index([coordinate[axis] for axis in axes], sizes)
    return Shard(int(np.prod(sizes)), int(rank), "group")


def read_too_early(was: Shard, now: Shard) -> ConfigError:
    return ConfigError(
        f"This process is rank {now.rank} of {now.world_size}, but before that was known it read "
        f"batches as rank {was.rank} of {was.world_size}, so ranks have had the same samples. "
        f"Start the process group first, call seek(0) to begin again, or {_PASS_THEM}."
    )


def require_right_share(shard: Shard, creator_pid: int) -> None:
    """Refuses a process that would read the wrong batches of an iterator."""
    data = sys.modules.get("torch.utils.data")
    # Each worker reads a copy of the iterator, and no copy moves the original.
    if (worker := data and data.get_worker_info()) and (
        creator_pid != os.getpid() or (worker.num_workers > 1 and shard.source != "caller")
    ):
        raise ConfigError(
            "A DataLoader's workers each read a copy of the iterator, and so would repeat batches. "
            "Set its num_workers to 0: the iterator has its own, which dataset.num_workers sets."
        )
    # Such tasks may as well be a sweep's, each of which needs all the data, as ranks of a run.
    if shard.source == "launcher":
        raise ConfigError(
            f"This is task {shard.rank} of several that srun or mpirun started, and there is no "
            "process group to say whether they share the data. Start the group before reading a "
            f"batch, or {_PASS_THEM}."
        )
