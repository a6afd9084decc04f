"""Loads a split into memory that all ranks and workers of a node share."""

from __future__ import annotations

import io
import mmap
import operator
import pickle
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, BinaryIO

import numpy as np

from taskdata import keys
from taskdata.errors import DataError, SampleError, TaskdataError, summarise
from taskdata.loading.arrays import is_numeric_array
from taskdata.system.memory import SharedFile, free_bytes, is_shared, shared_file
from taskdata.system.parallel import thread_map
from taskdata.system.progress import progress_bar

_SHARE_OF_FREE_MEMORY = 0.9
_SAMPLES_WEIGHED = 32
_THREADS = 16
_PAGED_AT_ONCE = 1 << 22
_BYTES_BETWEEN_CHECKS = 1 << 28
_PLAIN_BYTES, _PLAIN_ARRAY = b"\0", b"\1"  # No pickle starts so.
_ALIGNMENT = 16
#: An item as it is written: how it starts, and then the values of a plain array.
_Packed = tuple[bytes, np.ndarray | None]


class Preloaded(Sequence[Any]):
    """Each item is a fresh copy, so that no caller can change what is held."""

    def __init__(self, file: SharedFile, count: int) -> None:
        self._file = file
        self._bounds = file.data[: 8 * (count + 1)].cast("q")

    def __reduce__(self) -> tuple[Any, ...]:
        return Preloaded, (self._file, len(self))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        item = self.view(range(len(self))[operator.index(index)])
        if type(item) is np.ndarray and not item.flags.writeable:
            return item.copy()
        return bytes(item) if isinstance(item, memoryview) else item

    def view(self, index: int) -> Any:
        """The item, but bytes and arrays are not copied: a crop or segment needs only a part."""
        data = self._file.data[self._bounds[index] : self._bounds[index + 1]]
        # Only this user's own live processes can have written these bytes.
        if data[:1] == _PLAIN_ARRAY:
            shape, dtype, size = pickle.loads(data[1:])
            return np.ndarray(shape, dtype, data, len(data) - size)
        return data[1:] if data[:1] == _PLAIN_BYTES else pickle.loads(data)


def preload(
    load: Callable[[int], Any],
    count: int,
    *,
    key: str,
    name: str = "",
    threads: int = _THREADS,
    total_bytes: int | None = None,
) -> Preloaded:
    """Loads samples into memory that all the ranks and workers of a node share.

    The first process to ask loads them, and the others wait and then map the same memory.

    Args:
        load: A function from an index to a sample, which may be anything that can be pickled. It is
            called from several threads.
        count: The number of samples.
        key: Tells this data from any other, as its address and split do. Processes that give the
            same `key` and `count` share one copy.
        name: What the progress bar and errors call the data. By default it is `key`.
        threads: How many samples are loaded at once.
        total_bytes: How much memory they will take. By default a few samples give an estimate.

    Returns:
        A read-only sequence of the samples, which gives a fresh copy of one each time.

    Raises:
        DataError: The samples would not fit in the free memory, or `load` failed.

    Example:
        >>> squares = taskdata.preload(lambda index: np.arange(index) ** 2, 5, key="squares")
        >>> len(squares), squares[4]
        (5, array([0, 1, 4, 9]))
    """
    name = name or key

    def packed(index: int) -> _Packed:
        try:
            return _pack(load(index))
        except TaskdataError:
            raise
        except Exception as error:
            raise SampleError(f"Preloading {name}, sample {index}: {summarise(error)}") from error

    def fill(file: BinaryIO) -> None:
        weighed: dict[int, _Packed] = {}
        expected = total_bytes
        if expected is None:
            spread = sorted(
                {count * n // _SAMPLES_WEIGHED for n in range(_SAMPLES_WEIGHED) if count}
            )
            weighed = dict(zip(spread, thread_map(packed, spread, threads), strict=True))
            sizes = (len(head) + getattr(rest, "nbytes", 0) for head, rest in weighed.values())
            expected = sum(sizes) * count // max(len(spread), 1)
        _require_room(name, expected)
        bounds = np.empty(count + 1, np.int64)
        start = file.tell()
        bounds[0] = checked = file.seek(start + bounds.nbytes) - start
        items = thread_map(lambda n: weighed.pop(n, None) or packed(n), range(count), threads)
        bar = progress_bar(f"preloading {name}", count, "sample", at_once=True)
        with closing(items), bar:  # type: ignore[type-var]
            for done, (head, values) in enumerate(items, 1):
                end = bounds[done - 1] + file.write(head)
                if values is not None:
                    end += file.write(bytes(-end % _ALIGNMENT)) + file.write(values.data)
                bounds[done] = end
                bar.update()
                if end - checked > _BYTES_BETWEEN_CHECKS:  # The estimate may have been too low.
                    checked = end
                    _require_room(
                        name, min(int(end) // done * (count - done), 4 * _BYTES_BETWEEN_CHECKS), end
                    )
        file.seek(start)
        file.write(bounds.data)

    return Preloaded(shared_file(_file_key(key, count), fill), count)


def is_preloaded(key: str, count: int) -> bool:
    return is_shared(_file_key(key, count))


def _file_key(key: str, count: int) -> str:
    return keys.digest(key, str(count), letters=32)


def page_in(mapped: Sequence[np.ndarray], name: str) -> None:
    """Preloads memory-mapped arrays. The page cache is already one copy for the node."""
    parts = [
        array.view(np.uint8)[start : start + _PAGED_AT_ONCE]
        for array in mapped
        for start in range(0, array.nbytes, _PAGED_AT_ONCE)
    ]
    _require_room(name, total := sum(map(len, parts)))
    with progress_bar(f"preloading {name}", total, "B", at_once=True) as bar:
        touched = thread_map(
            lambda part: (part[:: mmap.PAGESIZE].max(), len(part)), parts, _THREADS
        )
        for _, size in touched:
            bar.update(size)


def _require_room(name: str, more: int, held: int = 0) -> None:
    if more > (free := free_bytes()) * _SHARE_OF_FREE_MEMORY:
        raise DataError(
            f"Preloading {name} would take {(held + more) / 1e9:,.2f} GB or more, and "
            f"{(held + free) / 1e9:,.2f} GB of memory is free. Turn preload off, or use "
            "storage.disk_cache. Decoded samples take less as files (preload: true), and images "
            "with max_side."
        )


def _pack(item: Any) -> _Packed:
    if type(item) is bytes:
        return _PLAIN_BYTES + item, None
    if type(item) is np.ndarray and is_numeric_array(item) and item.flags.c_contiguous:
        return _PLAIN_ARRAY + pickle.dumps((item.shape, item.dtype.str, item.nbytes)), item
    stream = io.BytesIO()
    _Packer(stream, pickle.HIGHEST_PROTOCOL).dump(item)
    return stream.getvalue(), None


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A tensor as an array: torch would pickle all of the storage that it is a view of."""
        if type(value).__name__ != "Tensor" or type(value).__module__ != "torch":
            return NotImplemented
        import torch

        flat = value.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        return _tensor, (flat.view(torch.uint8).numpy(), value.dtype, value.shape)


def _tensor(data: np.ndarray, dtype: Any, shape: Sequence[int]) -> Any:
    import torch

    return (
        torch.from_numpy(data).view(dtype).reshape(shape)
        if data.size
        else torch.empty(shape, dtype=dtype)
    )
