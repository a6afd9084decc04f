"""What a storage backend provides, and how an address picks one."""

from __future__ import annotations

import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple

from taskdata.config.schema import build_component
from taskdata.errors import blame
from taskdata.registry import STORAGE

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+._-]*)://")


class Entry(NamedTuple):
    """A file or folder. `version` is anything that changes when its content does."""

    name: str
    is_folder: bool
    size: int = 0
    version: str = ""


class Storage(ABC):
    """A backend for the addresses that start with `NAME://`, where NAME is its registered name.

    It is shared by threads and copied into worker processes, so it opens its clients on first use.
    """

    def __init__(self, cfg: Any) -> None:
        self.cfg = cfg

    @abstractmethod
    def stat(self, address: str) -> Entry | None:
        """The entry at `address`, or None if there is none."""

    @abstractmethod
    def list(self, address: str) -> Iterable[Entry]:
        """The entries directly in a folder, in any order."""

    @abstractmethod
    def read(self, address: str, start: int = 0, length: int | None = None) -> bytes:
        """A file's bytes, or `length` of them from `start`."""

    def open(self, address: str) -> BinaryIO:
        return io.BytesIO(self.read(address))

    def local_path(self, address: str) -> str | None:
        """The file's path on this machine, if it has one. Decoders read paths faster."""
        return None

    def identity(self, address: str) -> str:
        """One spelling for all addresses of the same file or folder."""
        return address.rstrip("/")

    def is_file(self, address: str) -> bool:
        entry = self.stat(address)
        return entry is not None and not entry.is_folder

    def is_folder(self, address: str) -> bool:
        entry = self.stat(address)
        return entry is not None and entry.is_folder


def storage_for(address: str) -> Storage:
    scheme = _SCHEME.match(address)
    with blame(address):
        return build_component(STORAGE, scheme[1].lower() if scheme else "file")


def is_absolute(address: str) -> bool:
    return address.startswith("/") or bool(_SCHEME.match(address))


def absolute(address: str) -> str:
    """An address that stays right when the working folder changes."""
    return address if is_absolute(address) else os.path.abspath(os.path.expanduser(address))


def child(folder: str, name: str) -> str:
    return f"{folder.removesuffix('/')}/{name}"
