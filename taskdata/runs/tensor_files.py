"""Tensors by name, in torch.distributed.checkpoint's files, whatever their sharding."""

from __future__ import annotations

import functools
import io
import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from taskdata.errors import StateError, summarise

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


def save_tensors(tensors: Mapping[str, torch.Tensor], folder: Path) -> None:
    """All ranks call this. Raises `OSError` on all of them if any cannot write."""
    for name, value in tensors.items():
        if not isinstance(value, torch.Tensor):
            raise StateError(f"{name} is no tensor, and checkpoints hold no pickled objects.")
    try:
        with _quietly():
            dcp.save(
                dict(tensors), storage_writer=_Writer(folder), no_dist=not dist.is_initialized()
            )
    except dcp.CheckpointException as error:
        raise _first_cause(error) from error


def load_tensors(tensors: Mapping[str, torch.Tensor], folder: Path) -> None:
    """Fills `tensors` in place. Each rank reads its own part, and waits for no other."""
    try:
        with _quietly():
            dcp.load(dict(tensors), storage_reader=_Reader(folder), no_dist=True)
    except dcp.CheckpointException as error:
        raise StateError(f"{folder} cannot be loaded: {summarise(_first_cause(error))}.") from error
    finally:
        _parse_metadata.cache_clear()  # Loading comes last, and many ranks' metadata is large.


def saved_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    entries: Mapping[str, Any] = _Reader(folder).read_metadata().state_dict_metadata
    return {name: tuple(entry.size) for name, entry in entries.items()}


class _Writer(dcp.FileSystemWriter):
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
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _METADATA_NAMES.get(module, ()):
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return super().find_class(module, name)


def _first_cause(error: dcp.CheckpointException) -> BaseException:
    failure, _ = next(iter(error.failures.values()))
    cause: BaseException | None = failure
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    return cause or failure


@contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield
