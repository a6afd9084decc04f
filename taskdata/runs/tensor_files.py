"""Tensors by name, in torch.distributed.checkpoint's files, whatever their sharding."""

from __future__ import annotations

import enum
import functools
import heapq
import io
import pickle
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.tensor import DTensor

from taskdata import keys
from taskdata.errors import StateError, summarise
from taskdata.system.ranks import Ranks

_NO_RANKS_WARNING = "torch.distributed is (disabled|unavailable)"
#: Older torch, such as 2.10, gives it about a call in its own writer.
_STORAGE_WARNING = "TypedStorage is deprecated"
#: All that `.metadata` may name, by module, besides dtypes. torch's `weights_only` unpickler cannot
#: take the place of this list: it does not know the protocol that the file is pickled in.
_METADATA_NAMES = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("_MEM_FORMAT_ENCODING", "ChunkStorageMetadata", "Metadata", "MetadataIndex"),
        *("StorageMeta", "TensorProperties", "TensorStorageMetadata"),
    },
}


@dataclass(frozen=True)
class TensorShare:
    """What one rank writes of a checkpoint."""

    #: Plain tensors: of a sharded one, this rank's part. Copies may take their places.
    tensors: dict[str, torch.Tensor]
    #: Where each belongs in the whole.
    items: list[dcp.WriteItem]
    #: Of the names and sizes of all ranks' tensors, as this rank sees them.
    digest: str


def share_of(tensors: Mapping[str, torch.Tensor], ranks: Ranks) -> TensorShare:
    """This rank's shards, and an even part of the tensors that all ranks have. No collective."""
    for name, value in tensors.items():
        if not isinstance(value, torch.Tensor):
            raise StateError(f"{name} is no tensor, and checkpoints hold no pickled objects.")
    own = {name: value for name, value in tensors.items() if isinstance(value, DTensor)}
    local = {name: value.to_local().detach() for name, value in own.items()}
    common = sorted(((tensors[n].nbytes, n) for n in tensors.keys() - own.keys()), reverse=True)
    loads = [(0, rank) for rank in range(ranks.world_size)]
    for size, name in common:
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + size, rank))
        if rank == ranks.rank:
            local[name] = tensors[name].detach()
    # In the model's order, which is the one that they are read in.
    local = {name: local[name] for name in tensors if name in local}
    plan = create_default_local_save_plan({**local, **own}, ranks.is_first)
    # For `save_tensors`, in whose thread `catch_warnings` would undo other threads' filters.
    warnings.filterwarnings("ignore", _NO_RANKS_WARNING, UserWarning)
    warnings.filterwarnings("ignore", _STORAGE_WARNING, UserWarning, dcp.__name__)
    return TensorShare(local, plan.items, keys.digest(repr(common)))


def save_tensors(share: TensorShare, folder: Path, ranks: Ranks) -> None:
    """All ranks call this. Raises `OSError` on all of them if any cannot write."""
    if len(set(ranks.gather(share.digest))) > 1:
        raise StateError(
            "The ranks' models or optimizers hold different tensors, so no checkpoint can serve "
            "all. Make each buffer on every rank, or register it with persistent=False."
        )
    try:
        dcp.save(
            share.tensors,
            # Copying ahead would wait on CUDA's stream, even for tensors that are on the host.
            storage_writer=_Writer(folder, per_thread_copy_ahead=0),
            planner=_Planner(share),
            process_group=ranks.group,
            no_dist=ranks.world_size == 1,
        )
    except dcp.CheckpointException as error:
        raise _first_cause(error) from error


def load_tensors(tensors: Mapping[str, torch.Tensor], folder: Path) -> None:
    """Fills `tensors` in place. Each rank reads its own part, and waits for no other."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _NO_RANKS_WARNING)
            dcp.load(dict(tensors), storage_reader=_Reader(folder), no_dist=True)
    except dcp.CheckpointException as error:
        raise StateError(f"{folder} cannot be loaded: {summarise(_first_cause(error))}.") from error
    finally:
        _parse_metadata.cache_clear()  # Loading comes last, and many ranks' metadata is large.


def saved_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    entries: Mapping[str, Any] = _Reader(folder).read_metadata().state_dict_metadata
    return {name: tuple(entry.size) for name, entry in entries.items()}


class _Planner(dcp.DefaultSavePlanner):
    def __init__(self, share: TensorShare) -> None:
        super().__init__()
        self._share = share

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan(self._share.items, planner_data=self.mappings)

    def lookup_object(self, index: MetadataIndex) -> torch.Tensor:
        return self._share.tensors[index.fqn]


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:  # Other ranks get an error without what led to it.
            raise _os_error_behind(error) from None

    def storage_meta(self) -> None:
        return None  # It would pickle a path object, whose class differs between Pythons.


class _Reader(dcp.FileSystemReader):
    """torch's own reader unpickles whatever `.metadata` holds. This one runs none of it."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        path = Path(self.path) / ".metadata"
        try:
            return _parse_metadata(path.read_bytes())
        except Exception as error:
            raise StateError(
                f"{path} is not a taskdata checkpoint's: {summarise(error)}."
            ) from None


@functools.lru_cache(maxsize=1)
def _parse_metadata(pickled: bytes) -> Metadata:
    """A resume asks several times. Keyed by content, so that a replaced file is parsed anew."""
    metadata = _MetadataUnpickler(io.BytesIO(pickled)).load()
    entries = metadata.state_dict_metadata.values()
    if not all(isinstance(entry, TensorStorageMetadata) for entry in entries):
        raise ValueError("it lists something other than tensors")
    return metadata


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):
            return _enum_member
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _METADATA_NAMES.get(module, ()):
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return super().find_class(module, name)


def _enum_member(owner: Any, name: str) -> enum.Enum:
    """In place of `getattr`, by which some Pythons pickle one, such as Debian 12's 3.11.2."""
    if not isinstance(owner, enum.EnumMeta):
        raise pickle.UnpicklingError("it would run builtins.getattr")
    return owner[name]


def _first_cause(error: dcp.CheckpointException) -> BaseException:
    failure, _ = next(iter(error.failures.values()))
    return _os_error_behind(failure)


def _os_error_behind(failure: BaseException) -> BaseException:
    cause: BaseException | None = failure
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    return cause or failure
