"""Files from several places, as one list."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from taskdata import keys
from taskdata.corpus.digests import joined
from taskdata.corpus.file_index import of_one_width
from taskdata.corpus.file_list import FileList
from taskdata.corpus.index import cached_index
from taskdata.errors import SampleError


class JoinedList(FileList):
    """Numbers the files of each list in turn, and leaves reading them to that list."""

    def __init__(self, lists: Sequence[FileList]) -> None:
        self.lists = lists
        self._firsts = list(itertools.accumulate(map(len, lists), initial=0))
        index = cached_index("joined", [own.index.folder for own in lists], self._build)
        slowest = max(lists, key=lambda own: own.store.is_remote)
        super().__init__(slowest.store, lists[0].root, index)

    def __len__(self) -> int:
        return self._firsts[-1]

    def holder_of(self, number: int) -> FileList:
        return self._locate(number)[0]

    def name(self, number: int) -> str:
        holder, own = self._locate(number)
        return holder.name(own)

    def sample_name(self, number: int) -> str:
        holder, own = self._locate(number)
        return holder.sample_name(own)

    def side_keys(self) -> np.ndarray:
        return np.concatenate([own.side_keys() for own in self.lists])

    def address(self, number: int) -> str:
        holder, own = self._locate(number)
        return holder.address(own)

    def size(self, number: int) -> int | None:
        holder, own = self._locate(number)
        return holder.size(own)

    def local_path(self, number: int) -> str | None:
        holder, own = self._locate(number)
        return holder.local_path(own)

    def require_unchanged(self, number: int, path: str) -> None:
        holder, own = self._locate(number)
        holder.require_unchanged(own, path)

    def changed(self, number: int) -> SampleError:
        holder, own = self._locate(number)
        return holder.changed(own)

    def read(self, numbers: Sequence[int]) -> list[bytes | Exception]:
        contents: dict[int, bytes | Exception] = {}
        for holder, own in itertools.groupby(sorted(numbers), self.holder_of):
            wanted, holder.run_length = list(own), self.run_length
            read = holder.read([self._locate(number)[1] for number in wanted])
            contents.update(zip(wanted, read, strict=True))
        return [contents[number] for number in numbers]

    def _locate(self, number: int) -> tuple[FileList, int]:
        place = bisect.bisect(self._firsts, number) - 1
        return self.lists[place], number - self._firsts[place]

    def _build(self, draft: Path) -> dict[str, Any]:
        indexes = [own.index for own in self.lists]
        columns = {
            name: np.concatenate([index[name] for index in indexes])
            for name in ("is_broken", "bytes", "checksums")
            if all(name in index for index in indexes)
        }
        # As for one list, so that the same files are the same data however they are parted.
        contents = [columns[name] for name in ("bytes", "checksums") if name in columns]
        starts = zip(self._firsts, indexes, strict=False)
        return {
            **columns,
            "headers": np.concatenate(of_one_width([index["headers"] for index in indexes])),
            "fingerprint": keys.digest(*contents or (own.facts["fingerprint"] for own in indexes)),
            "digests": joined([own.digests() for own in self.lists]),
            "missing": [first + n for first, own in starts for n in own.facts.get("missing", [])],
        }
