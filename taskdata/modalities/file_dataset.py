"""The base of datasets with one file for each sample."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, BinaryIO, ClassVar

import numpy as np

from taskdata import keys
from taskdata.errors import SampleError
from taskdata.loading.dataset import IndexedDataset
from taskdata.loading.preloading import preload
from taskdata.loading.tracing import each_sample
from taskdata.modalities.file_sources import FileConfig, find_files
from taskdata.modalities.label_numbers import label_numbers, number_classes
from taskdata.modalities.splits import Split, labels_of
from taskdata.storage.addresses import is_absolute
from taskdata.storage.file_index import FileKind, unreadable
from taskdata.storage.file_list import FileList
from taskdata.storage.folders import report_passed_over

logger = logging.getLogger(__name__)

_LOCAL_PRELOAD_THREADS = 8


class FileDataset(IndexedDataset):
    """Finds, indexes, fetches and caches the files. A subclass probes, decodes and transforms."""

    #: In lower case, with the dot.
    extensions: ClassVar[Collection[str]]
    #: Whether sub-folders are classes, where the data gives no labels.
    class_folders: ClassVar[bool] = False

    def __init__(self, cfg: FileConfig, split: str) -> None:
        self.cfg: Any = cfg
        self.files, where = self._find(split)
        where.voice_doubts()
        report_passed_over(where.address, *self.files.index.facts.get("other_files", (0, "")))
        self.is_remote = self.files.store.is_remote
        self._keep(where.select(lambda: labels_of(self.files.names())))
        if len(broken := self.unreadable_ids()) == len(self):
            self.load(broken[:1])
        #: The names of the classes, in the order of their labels.
        self.classes, self._label_of_code = self._number_classes(
            where.held_out or split == cfg.train_split
        )

    @staticmethod
    @abstractmethod
    def probe(source: str | BinaryIO) -> Sequence[int]:
        """The same few numbers from each file's header. `source` is a path or a seekable file."""

    @abstractmethod
    def decode(self, index: int, source: str | BinaryIO) -> Any:
        """One file's content. `transform` gets a list of these."""

    @property
    def headers(self) -> np.ndarray:
        """What `probe` said of each file, by id. All zeros for a file that it could not read."""
        return self.files.index["headers"]

    def labels(self, ids: np.ndarray) -> np.ndarray | None:
        """None if the data has none."""
        if not len(self._label_of_code):
            return None
        return self._label_of_code[self.files.index["label_codes"][ids]]

    def targets(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        labels = self.labels(ids)
        return {} if labels is None else {"target": labels}

    def __len__(self) -> int:
        return len(self.files if self.ids is None else self.ids)

    def address(self, index: int) -> str:
        return self.files.address(index)

    def sample_name(self, index: int) -> str:
        if not is_absolute(name := self.files.name(index)):
            return name
        return self.address(index).removeprefix(f"{self.files.root.rstrip('/')}/")

    def fingerprint(self) -> str:
        labels = self.labels(np.arange(len(self.files) if len(self._label_of_code) else 0))
        return keys.digest(self.files.index.facts["fingerprint"], b"" if labels is None else labels)

    def trial_ids(self) -> np.ndarray:
        missing = np.array(self.files.index.facts.get("missing", []), np.int64)
        return np.concatenate([super().trial_ids(), self._in_split(missing)])

    def unreadable_ids(self) -> np.ndarray:
        return self._in_split(np.flatnonzero(self.files.index["is_broken"]))

    def expect_runs(self, length: int) -> None:
        self.files.run_length = length

    def preload(self, name: str, skips_errors: bool) -> None:
        files, index = self.files, self.files.index
        if files.preloaded is not None:
            return
        ids = np.arange(len(files)) if self.ids is None else self.ids
        is_wanted = np.zeros(len(files), bool)
        is_wanted[ids] = True

        def read(number: int) -> bytes | Exception | None:
            data = files.read([number])[0] if is_wanted[number] else None
            if not isinstance(data, Exception):
                return data
            error = self.explain(number, data)
            if skips_errors and isinstance(error, SampleError):
                return error
            raise error from data

        files.preloaded = preload(
            read,
            len(files),
            key=keys.digest(str(index.folder), files.root, is_wanted, letters=32),
            name=name,
            threads=files.store.cfg.concurrency if self.is_remote else _LOCAL_PRELOAD_THREADS,
            total_bytes=int(index["bytes"][ids].sum()) if "bytes" in index else None,
        ).__getitem__
        self.is_remote = False

    def load(self, ids: np.ndarray) -> list[Any]:
        sources = iter(self.files.sources(ids.tolist()))
        is_broken = self.files.index["is_broken"]

        def decode(index: int) -> Any:
            if isinstance(source := next(sources), Exception):
                raise source
            if is_broken[index]:
                self.probe(source)  # To say why.
                raise self.files.changed(index)
            return self.decode(index, source)

        return self.each_file(ids, decode)

    def each_file(self, ids: np.ndarray, work: Callable[[int], Any]) -> list[Any]:
        """`work` on each id, with any error taken for a fault of that file."""

        def explained(index: int) -> Any:
            try:
                return work(index)
            except Exception as error:
                if (ours := self.explain(index, error)) is error:
                    raise
                raise ours from error

        return each_sample(ids, explained, self.address)

    def changed(self, index: int) -> Exception:
        """The error for a file that is no longer as `probe` found it."""
        return self.files.changed(index)

    def explain(self, index: int, error: Exception) -> Exception:
        return unreadable(self.address(index), error)

    def _indexers(self) -> Mapping[str, Callable[[Split], FileList]]:
        return {}

    def _find(self, split: str) -> tuple[FileList, Split]:
        kind = FileKind(str(self.mode or "data"), self.extensions, self.probe)
        return find_files(self.cfg, split, kind, self._indexers())

    def _keep(self, selected: np.ndarray | None) -> None:
        if selected is not None and not selected.all():
            self.ids = np.flatnonzero(selected).astype(np.uint32)

    def _in_split(self, ids: np.ndarray) -> np.ndarray:
        return ids if self.ids is None else ids[np.isin(ids, self.ids)]

    def _number_classes(self, is_train: bool) -> tuple[list[str], np.ndarray]:
        facts = self.files.index.facts
        are_given = facts.get("labels_are_given")
        own = facts.get("label_texts", []) if are_given or self.class_folders else []
        if self.class_folders and facts.get("in_no_folder"):
            logger.warning(
                "%s is in no class folder, so there are no labels", facts["in_no_folder"]
            )
        if not own:
            return [], np.empty(0, np.int64)
        train = facts if is_train else self._find(self.cfg.train_split)[0].index.facts
        known = train.get("label_texts", [])

        def first_with(label: str) -> str:
            return self.address(int((self.files.index["label_codes"] == own.index(label)).argmax()))

        given = label_numbers(own, known, first_with) if are_given else {}
        return number_classes(own, known, given, facts.get("class_names"))
