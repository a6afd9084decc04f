"""What datasets with one file per sample have in common."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from taskdata.errors import SampleError
from taskdata.loading.dataset import IndexedDataset
from taskdata.loading.tracing import each_sample
from taskdata.storage.file_list import FileList
from taskdata.storage.folders import unreadable

logger = logging.getLogger(__name__)


class FileDataset(IndexedDataset):
    def __init__(self, files: FileList, selected: np.ndarray | None) -> None:
        self.files = files
        if selected is not None and not selected.all():
            self.ids = np.flatnonzero(selected).astype(np.uint32)
        count, example = files.index.facts.get("other_files", (0, ""))
        if count:
            logger.info("%s: passed over %d other files, such as %s", files.root, count, example)

    @abstractmethod
    def decode(self, index: int) -> Any:
        """One file's content."""

    def __len__(self) -> int:
        return len(self.files if self.ids is None else self.ids)

    def address(self, index: int) -> str:
        return self.files.address(index)

    def fingerprint(self) -> str:
        return self.files.index.facts["fingerprint"]

    def trial_ids(self) -> np.ndarray:
        missing = np.array(self.files.index.facts.get("missing", []), np.int64)
        if self.ids is not None:
            missing = missing[np.isin(missing, self.ids)]
        return np.concatenate([super().trial_ids(), missing])

    def load(self, ids: np.ndarray) -> list[Any]:
        return self.each_file(ids, self.decode)

    def each_file(self, ids: np.ndarray, work: Callable[[int], Any]) -> list[Any]:
        """`work` on each id, with any error taken for a fault of that file."""

        def explained(index: int) -> Any:
            try:
                return work(index)
            except SampleError:
                raise
            except Exception as error:
                raise unreadable(self.address(index), error) from error

        return each_sample(ids, explained, self.address)

    def changed(self, index: int) -> SampleError:
        """The error for a file that is no longer as the index has it."""
        self.files.index.discard()
        return SampleError(
            f"{self.address(index)} has changed since it was indexed. Run again to index it anew."
        )
