"""What a storage backend provides."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, BinaryIO, NamedTuple, TypeVar

from taskdata import keys
from taskdata.system.parallel import thread_map

CUT_SHORT = "the answer was cut short"
_READING_THREADS = 16
_Result = TypeVar("_Result")


class Entry(NamedTuple):
    """Describes a file or folder in a `Storage`."""

    #: Its name. From `list` it is the name within the folder, with no slash.
    name: str
    #: Whether it is a folder.
    is_folder: bool
    #: A file's size in bytes.
    size: int = 0
    #: Any string that changes when the file's content does, such as an ETag.
    version: str = ""


class Pin(NamedTuple):
    """A file as it was indexed. Offsets mean nothing in any other version of it."""

    size: int
    #: The `keys.number_of` its size and version, or 0 if it had no version.
    version: int

    @staticmethod
    def of(entry: Entry) -> Pin:
        return Pin(
            entry.size, keys.number_of(f"{entry.size} {entry.version}") if entry.version else 0
        )


class Span(NamedTuple):
    """`length` bytes of a file from `start`, or all the rest. `expected` is how many, if known."""

    address: str
    start: int = 0
    length: int | None = None
    expected: int | None = None
    pin: Pin | None = None

    @property
    def end(self) -> int | None:
        return None if self.length is None else self.start + self.length

    @property
    def http_range(self) -> str:
        return f"bytes={self.start}-{'' if self.end is None else self.end - 1}"

    def fits(self, size: int | None, version: str) -> bool:
        """Whether a file that says this of itself may be the pinned one."""
        if self.pin is None:
            return True
        now = Pin.of(Entry("", False, self.pin.size if size is None else size, version))
        is_same_version = now.version == self.pin.version or not (now.version and self.pin.version)
        return is_same_version and now.size == self.pin.size

    def require_fit(self, size: int | None, version: str) -> None:
        if not self.fits(size, version):
            raise UnsureAnswerError("it answered with another version of the file")

    def length_in(self, size: int) -> int:
        rest = max(size - self.start, 0)
        return rest if self.length is None else min(rest, self.length)


class UnsureAnswerError(ConnectionError):
    """A backend cannot vouch for an answer. Its `data` stands if the file's size bears it out."""

    def __init__(self, cause: str, data: bytes | None = None) -> None:
        super().__init__(cause)
        self.data = data


def result_or_error(work: Callable[..., _Result], *arguments: Any) -> _Result | Exception:
    try:
        return work(*arguments)
    except Exception as error:
        return error


def unwrap(result: _Result | Exception) -> _Result:
    """Of many requests, each gives its result or its error. This raises the error."""
    if isinstance(result, Exception):
        raise result
    return result


def total_size(content_range: str) -> int | None:
    """The size of the whole file, if this Content-Range header states it."""
    size = content_range.rpartition("/")[2]
    return int(size) if size.isdecimal() else None


class Storage(ABC):
    """A backend for the addresses that start with `NAME://`, where NAME is its registered name.

    Implement `stat`, `list` and `read`. Retries and caches are added for you. One instance is
    shared by threads and pickled for worker processes, so open any client on first use.

    Args:
        cfg: Its config, from `storage.options.NAME`. It is kept as `self.cfg`.

    Example:
        >>> @taskdata.register_storage("notes")
        ... class Notes(taskdata.Storage):
        ...     is_remote, files = False, {"notes://all/a.txt": b"Hello"}
        ...
        ...     def stat(self, address):
        ...         if address in self.files:
        ...             return taskdata.Entry("a.txt", False, len(self.files[address]))
        ...         if address.rstrip("/") == "notes://all":
        ...             return taskdata.Entry("all", True)
        ...
        ...     def list(self, address):
        ...         return map(self.stat, self.files)
        ...
        ...     def read(self, address, start=0, length=None):
        ...         if address not in self.files:
        ...             raise FileNotFoundError(address)
        ...         return self.files[address][start:][:length]
        >>> taskdata.open_storage("notes://all").read("notes://all/a.txt", 1, 3)
        b'ell'
    """

    #: Whether reads wait for a network. If so, many go out at once, and an `OSError` other than a
    #: missing file is tried again.
    is_remote = True
    #: It can send a part of a file for less than the whole.
    has_ranges = True
    #: It compares each answer with the span's pin and the file's size, which saves a `stat`.
    checks_answers = False

    def __init__(self, cfg: Any) -> None:
        self.cfg = cfg

    @abstractmethod
    def stat(self, address: str) -> Entry | None:
        """Describes one file or folder.

        Args:
            address: Its whole address, including `NAME://`. A folder's may end with a slash.

        Returns:
            Its `Entry`, or None if nothing is there.
        """

    @abstractmethod
    def list(self, address: str) -> Iterable[Entry]:
        """Lists a folder.

        Args:
            address: The folder's whole address, which may end with a slash.

        Returns:
            An `Entry` for each file and folder that is directly in it, in any order.
        """

    @abstractmethod
    def read(self, address: str, start: int = 0, length: int | None = None) -> bytes:
        """Reads a file, or a part of one.

        Args:
            address: The file's whole address.
            start: The offset of the first byte.
            length: How many bytes to read. None reads to the end.

        Returns:
            The bytes. There are fewer than `length` only if the file ends sooner.

        Raises:
            FileNotFoundError: There is no such file.
        """

    def read_many(self, spans: Sequence[Span]) -> Sequence[bytes | Exception]:
        """For each span, its bytes or what reading it raised."""

        def attempt(span: Span) -> bytes | Exception:
            return result_or_error(self.read, span.address, span.start, span.length)

        return list(thread_map(attempt, spans, _READING_THREADS if self.is_remote else 1))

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
