"""What a storage backend must do."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from taskdata.addresses import child, with_login_quoted
from taskdata.loading.dataset import Dataset, Draw
from taskdata.storage.base import Entry, Storage
from taskdata.storage.store import open_storage
from taskdata.tasks.loader import build_loader
from taskdata.testing.trial import CANNOT_CROSS, failing_as, require

_THREADS = 4


def check_storage(address: str, folder: str | os.PathLike[str], settings: Any = None) -> None:
    """Checks that a storage backend gives the same files as a local copy of them.

    It must list, describe and read them, whole and in ranges. It must do so from threads, and from
    a worker process that it is copied into after it has been used.

    Args:
        address: A folder in the store, such as `mystore://corpus`.
        folder: A local folder that holds the same files.
        settings: The storage settings, as for `open_storage`.

    Raises:
        AssertionError: The backend fails a check.
    """
    root = Path(folder)
    paths = sorted(path for path in root.rglob("*") if path.is_file())
    require(paths, f"{root} holds no files. Give a local copy of what is at {address}.")
    with failing_as("The backend cannot be made"):
        storage = open_storage(address, settings).backend
    subject = f"The backend {type(storage).__name__}"
    address = with_login_quoted(address) or address
    files = {child(address, path.relative_to(root).as_posix()): path.read_bytes() for path in paths}
    with failing_as(f"{subject} fails"):
        _check_folder(storage, address.removesuffix("/"), files, subject)
        for name, content in files.items():
            _check_file(storage, name, content, subject)
            _check_absent(storage, name, files, subject)
    with failing_as(f"{subject} fails in threads"), ThreadPoolExecutor(_THREADS) as threads:
        read = list(threads.map(storage.read, [*files] * _THREADS))
    require(read == [*files.values()] * _THREADS, f"{subject} reads other bytes in threads.")
    _check_crossing(storage, files, subject)


def _check_folder(storage: Storage, folder: str, files: dict[str, bytes], subject: str) -> None:
    inside = [name.removeprefix(f"{folder}/") for name in files if name.startswith(f"{folder}/")]
    wanted = {name.partition("/")[0]: "/" in name for name in inside}
    # "memory:/" is no address.
    for spelling in [f"{folder}/"] if folder.endswith(":/") else [folder, f"{folder}/"]:
        require(storage.is_folder(spelling), f"{subject}: stat({spelling!r}) must give a folder.")
        entries = list(storage.list(spelling))
        # Only some backends have empty folders.
        found = sorted(
            (entry.name, entry.is_folder)
            for entry in entries
            if not entry.is_folder or entry.name in wanted or "/" in entry.name
        )
        require(
            found == sorted(wanted.items()),
            f"{subject}: list({spelling!r}) must give the (name, is_folder) of what is directly "
            f"in it, {sorted(wanted.items())}, but gave {found}.",
        )
    for entry in entries:
        address = f"{folder}/{entry.name}"
        if wanted.get(entry.name):
            _check_folder(storage, address, files, subject)
        elif not entry.is_folder:
            described = Entry(entry.name, False, len(files[address]), entry.version)
            require(entry == described, f"{subject}: list gave {entry}, not {described}.")
            stated = storage.stat(address)
            require(stated == entry, f"{subject}: list gave {entry}, but stat gave {stated}.")


def _check_file(storage: Storage, address: str, content: bytes, subject: str) -> None:
    size = len(content)
    ranges = [(0, None), (size // 3, None), (0, size // 2), (size // 3, size // 3), (0, 0)]
    for start, length in [*ranges, (size // 2, size + 10)] if size else ranges[:1]:
        found, wanted = storage.read(address, start, length), content[start:][:length]
        require(
            isinstance(found, bytes) and found == wanted,
            f"{subject}: read({address!r}, {start}, {length}) must give {len(wanted)} bytes, "
            f"{wanted[:12]!r}..., but gave {len(found)}, {found[:12]!r}...",
        )
    with storage.open(address) as file:
        require(file.read() == content, f"{subject}: open({address!r}) reads other bytes.")
    if (path := storage.local_path(address)) is not None:
        require(Path(path).read_bytes() == content, f"{subject}: {path} is not {address}.")


def _check_absent(storage: Storage, address: str, files: dict[str, bytes], subject: str) -> None:
    """Addresses near a file's, which a search by prefix would take for it."""
    for absent in (address[:-1], f"{address}x", f"{address}/x"):
        if any(name == absent or name.startswith(absent.rstrip("/") + "/") for name in files):
            continue
        require(storage.stat(absent) is None, f"{subject}: stat({absent!r}) must give None.")
        try:
            storage.read(absent)
        except Exception:
            continue
        raise AssertionError(f"{subject}: read({absent!r}) must raise FileNotFoundError.")


def _check_crossing(storage: Storage, files: dict[str, bytes], subject: str) -> None:
    failure = f"{subject} {CANNOT_CROSS}"
    workers: dict[str, Any] = {"num_workers": 1, "worker_type": "process", "num_shards": 1}
    dataset = _Files(storage, list(files))
    with failing_as(failure), build_loader(dataset, sampler="sequential", **workers) as batches:
        read = [content for batch in batches for content in batch["content"]]
    require(read == list(files.values()), f"{failure}: it reads other bytes there.")


class _Files(Dataset):
    def __init__(self, storage: Storage, addresses: list[str]) -> None:
        self.storage = storage
        self.addresses = addresses

    def __len__(self) -> int:
        return len(self.addresses)

    def address(self, index: int) -> str:
        return self.addresses[index]

    def load(self, ids: np.ndarray) -> list[bytes]:
        return [self.storage.read(self.addresses[index]) for index in ids]

    def transform(self, loaded: list[bytes], draw: Draw) -> dict[str, Any]:
        return {"content": loaded}
