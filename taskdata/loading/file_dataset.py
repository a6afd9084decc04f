"""The base of datasets with one file for each sample."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any, BinaryIO, ClassVar

import numpy as np

from taskdata import keys
from taskdata.corpus.arrays import by_pieces, each_number, taken
from taskdata.corpus.columns import Strings, pack_values
from taskdata.corpus.config import FileConfig
from taskdata.corpus.file_column import FileColumn
from taskdata.corpus.file_corpus import FileCorpus, FileSplit
from taskdata.corpus.formats.base import BaseFormat
from taskdata.corpus.formats.folders import Folders
from taskdata.corpus.index import Index, mapped
from taskdata.corpus.probing import FileKind
from taskdata.corpus.sorting import in_sorted_order
from taskdata.corpus.splits.subsets import held_out
from taskdata.corpus.summary import SplitReport
from taskdata.corpus.table import LABEL
from taskdata.errors import ConfigError, DataError
from taskdata.loading.dataset import (
    Dataset,
    Draw,
    ExtraFingerprints,
    PreloadRequest,
    SuspectIds,
    overrides,
    pickled_state,
)
from taskdata.loading.field import Inspection, content_digest, require_finite
from taskdata.loading.preloaded_samples import preload_samples
from taskdata.loading.tracing import each_sample
from taskdata.storage.base import result_or_error, unwrap
from taskdata.system.memory import in_pieces
from taskdata.system.parallel import thread_map


class FileDataset(Dataset):
    """A dataset with one file for each sample.

    It finds the files in any layout and store, splits and labels them, and indexes, fetches and
    caches them. A subclass gives `extensions`, and implements `probe`, `decode` and `transform`.

    Args:
        cfg: A `FileConfig`, which is kept as `self.cfg`.
        split: The split to open. In a task, get both arguments from `self.context.own_split`.

    Raises:
        MissingSplitError: The data has no such split.
        DataError: The data is missing, or has no readable file with one of `extensions`.

    Attributes:
        classes: The names of the classes, in the order of their labels. All splits have the same.

    Example:
        >>> class Arrays(taskdata.FileDataset):
        ...     extensions, class_folders = (".npy",), True
        ...
        ...     @staticmethod
        ...     def probe(source):
        ...         return np.load(source).shape
        ...
        ...     def decode(self, index, source):
        ...         return np.load(source)
        ...
        ...     def transform(self, loaded, draw):
        ...         return {"source": np.stack(loaded), **self.targets(draw.ids)}
        >>> dataset = Arrays(taskdata.FileConfig(data="arrays"), "train")
        >>> dataset.classes
        ['falling', 'rising']
        >>> next(iter(taskdata.build_loader(dataset, sampler="sequential")))["target"]
        tensor([0, 0, 1, 1])
    """

    #: Its files' extensions, in lower case and with the dot.
    extensions: ClassVar[Collection[str]]
    #: Whether sub-folders are classes, where the data gives no labels.
    class_folders: ClassVar[bool] = False

    #: Whether `probe` refuses every other kind of file, and so can judge one with no extension.
    _probe_tells_kind: ClassVar[bool] = False
    #: Whether `decode` gives only a row's stretch of time and its channels.
    _reads_segments: ClassVar[bool] = False
    #: Whether `headers` may be a list's estimates, which `decode` then compares with the files.
    _takes_durations: bool = False
    _labels: Index | None = None

    def __init__(self, cfg: FileConfig, split: str, _opened: FileSplit | None = None) -> None:
        self.cfg: Any = cfg
        # `_opened` is a column of a corpus that has several, in place of that which `cfg` names.
        if (opened := _opened) is None:
            corpus = FileCorpus(cfg, split, file_kind(self), self._own_formats())
            opened = corpus.open(self.class_folders)
        tables, self.files, labels, classes, summary, address = self._as_samples(opened)
        if self.files.has_segments and not self._reads_segments:
            index = next(n for n in range(len(self.files)) if self._segment_name(n))
            raise DataError(
                f"{self.address(index)} is a segment, and {type(self).__name__} reads whole files. "
                "Cut the segments into files of their own, and list those."
            )
        given = tables[0].values.get(LABEL) if len(tables) == 1 else None
        #: Their texts and codes, where release 0.1.0 read them too.
        self._given_labels = given[:2] if given and tables[0].format != Folders.title else None
        self.load_traits = replace(self.load_traits, is_remote=self.files.store.is_remote)
        if cfg.valid_fraction and cfg.subsets_for(split).is_train:
            is_held = held_out(self.files.side_keys(), cfg.valid_fraction, address)
            self._keep(is_held if split != cfg.train_split else ~is_held)
        if len(broken := self.suspect_ids().unreadable) == len(self):
            self.load(broken[:1])
        #: The names of the classes, in the order of their labels. All splits have the same.
        self.classes = classes.names
        self._labels = None if labels is None else mapped(labels)
        self._report = SplitReport(summary, classes, cfg.valid_fraction, split == cfg.train_split)

    def __getstate__(self) -> dict[str, Any]:
        return pickled_state(self, "ids", "_given_labels")

    @staticmethod
    @abstractmethod
    def probe(source: str | BinaryIO) -> Sequence[int]:
        """Reads a few numbers from a file's header, once, when the corpus is indexed.

        Any error marks the file as broken.

        Args:
            source: The file's path, or a seekable binary file.

        Returns:
            The same number of integers for every file, such as its shape. They become `headers`.
        """

    @abstractmethod
    def decode(self, index: int, source: str | BinaryIO) -> Any:
        """Decodes one file, with no randomness. An error is reported with the file's address.

        Args:
            index: The sample's id.
            source: The file's path, or a seekable binary file.

        Returns:
            The sample. `transform` gets a list of these.
        """

    @property
    def headers(self) -> np.ndarray:
        """What `probe` returned for each file, by id. A file that it could not read has zeros."""
        return self.files.headers

    def labels(self, ids: np.ndarray) -> np.ndarray | None:
        """Looks up the samples' classes.

        Args:
            ids: The samples' ids.

        Returns:
            Each sample's class number, or -100 for one that is in no class. It is None if the split
            has no labels.
        """
        return None if self._labels is None else self._labels["values"][ids]

    def targets(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """Gives the labels in the form that `transform` adds to its batch.

        Args:
            ids: The samples' ids, which are `draw.ids`.

        Returns:
            A dict with the key `target`, or an empty one if the split has no labels.
        """
        labels = self.labels(ids)
        return {} if labels is None else {"target": labels}

    def __len__(self) -> int:
        return len(self.files if self.ids is None else self.ids)

    def address(self, index: int) -> str:
        column, row = self.files.locate(index)
        return column.address(row) + column.segment_name(row)

    def sample_name(self, index: int) -> str:
        column, row = self.files.locate(index)
        return column.sample_name(row) + column.segment_name(row)

    def _segment_name(self, index: int) -> str:
        column, row = self.files.locate(index)
        return column.segment_name(row)

    def describe(self) -> str:
        labels = None if self._labels is None else self._labels["values"]
        if labels is not None and self.ids is not None:
            labels = taken(labels, self.ids)
        return self._report.line(len(self), labels, self._left_out())

    def fingerprint(self) -> str:
        return self._fingerprint_with(b"" if self._labels is None else self._labels["values"])

    def extra_fingerprints(self) -> ExtraFingerprints:
        return ExtraFingerprints(self.files.digests, self._former_fingerprints())

    def suspect_ids(self) -> SuspectIds:
        missing = np.array(self.files.missing_ids(), np.int64)
        broken = np.flatnonzero(self.files.is_broken)
        return SuspectIds(self._in_split(broken), self._in_split(missing))

    def inspect_samples(self, draw: Draw) -> list[Inspection]:
        """Loads and transforms each file, and compares files by their bytes."""
        if overrides(self, FileDataset, ["load"]):
            return super().inspect_samples(draw)
        self._transform_singly(self.load(draw.ids), draw)

        def inspect(index: int) -> Inspection:
            data = unwrap(self.files.read([index])[0])
            return Inspection(content_digest([data, self._segment_name(index)]))

        return self.each_file(draw.ids, inspect)

    def _transform_singly(self, loaded: list[Any], draw: Draw) -> None:
        """A dataset may leave decoding to `transform`, as for video, or run the user's code."""
        waiting = iter(loaded)

        def transform(index: int) -> None:
            require_finite(self.transform([next(waiting)], draw.only(index)), self.address(index))

        self.each_file(draw.ids, transform)

    def expect_reads(self, run_length: int, preload: PreloadRequest | None = None) -> None:
        if preload:
            (self._preload_decoded if preload.is_decoded else self._preload_files)(preload)
            self.load_traits = replace(self.load_traits, is_remote=False)
        for column in self.files.columns:
            column.run_length = 1 if preload else run_length

    def file_columns(self) -> list[tuple[int, FileColumn]]:
        return self.files.numbered_columns()

    def _preload_files(self, request: PreloadRequest) -> None:
        files = self.files
        if files.preloaded is not None:
            return

        def read(index: int) -> bytes:
            return self.each_file(np.array([index]), lambda _: unwrap(files.read([index])[0]))[0]

        ids = np.arange(len(files)) if self.ids is None else self.ids
        ids, places = files.distinct(ids) if files.has_segments else (ids, None)
        # An excluded segment's file may be another's too, so all are read.
        request = request._replace(skips_errors=request.skips_errors or bool(len(request.excluded)))
        sizes = None if files.sizes is None else files.sizes[ids]
        files.preloaded = preload_samples(files, ids, read, sizes, request, "files", places)

    def _preload_decoded(self, request: PreloadRequest) -> None:
        raise ConfigError(
            f"preload: decoded is for the built-in audio and images, and {type(self).__name__} "
            "decodes in its own way. Set preload: true."
        )

    def load(self, ids: np.ndarray) -> list[Any]:
        return self._decode_each(ids, self.decode, seeks=self.files.has_segments)

    def _decode_each(
        self, ids: np.ndarray, decode: Callable[[int, str | BinaryIO], Any], seeks: bool
    ) -> list[Any]:
        """With `seeks`, a file's bytes are fetched only as `decode` reads them."""
        files, is_broken = self.files, self.files.is_broken
        self._require_intact_indexes(ids)
        sources = None if seeks else iter(files.sources(ids.tolist()))

        def decode_one(index: int) -> Any:
            source = files.open(index) if sources is None else unwrap(next(sources))
            if is_broken[index]:
                self.probe(source)  # To say why.
                raise self.changed(index)
            try:
                return decode(index, source)
            finally:  # Only now can it be known that the file was the same all along.
                if isinstance(source, str):
                    column, row = files.locate(index)
                    column.require_unchanged(row, source)

        if not seeks or not self.load_traits.is_remote:
            return self.each_file(ids, decode_one)
        # Each seek waits for the one before, so a batch's files are read side by side.
        attempt = partial(result_or_error, decode_one)
        results = iter([*thread_map(attempt, ids.tolist(), files.store.cfg.concurrency)])
        return self.each_file(ids, lambda index: unwrap(next(results)))

    def _require_intact_indexes(self, ids: np.ndarray) -> None:
        if self._labels is not None:
            self._labels.require_unchanged()
        self.files.require_intact_index(ids.tolist())

    def each_file(self, ids: np.ndarray, work: Callable[[int], Any]) -> list[Any]:
        """Works on each sample in turn, so that an error in `transform` names the file at fault.

        Args:
            ids: The samples' ids.
            work: A function of one id.

        Returns:
            What `work` returned for each id.

        Raises:
            DataError: `work` failed. The message starts with that sample's address.
        """
        return each_sample(ids, work, self.address, self._explain)

    def changed(self, index: int) -> Exception:
        """Makes the error for a file that no longer matches its row of `headers`.

        Args:
            index: The sample's id.

        Returns:
            The error, for `decode` to raise.
        """
        column, row = self.files.locate(index)
        return column.changed(row)

    def _explain(self, index: int, error: Exception) -> Exception:
        column, row = self.files.locate(index)
        return column.explain(row, error)

    def _as_samples(self, opened: FileSplit) -> FileSplit:
        return opened

    def _own_formats(self) -> list[BaseFormat]:
        return []

    def _left_out(self) -> list[str]:
        return []

    def _former_fingerprints(self) -> Iterator[str]:
        """Release 0.1.0 took wrappers and sentences for classes, and lost all to one loose file.

        The same classes under other numbers are other data: a model has learned the old ones.
        """
        yield self._fingerprint_with(b"")
        first, *others = self.files.columns
        if not others and (signed := first.contents.get("signed_fingerprint")):
            yield keys.digest(signed, b"")  # It took in the signatures of URLs.
        texts, codes = self._given_labels or self._first_folders()
        # With no folders, there are as many texts as files.
        used = ((texts[code], code) for code in each_number(np.unique(codes)))
        groups = itertools.groupby(in_sorted_order(used, itemgetter(0)), itemgetter(0))
        numbers, classes, are_classes = np.zeros(len(texts), np.int64), set(self.classes), True
        for number, (text, alike) in enumerate(groups):
            for _, code in alike:
                numbers[code] = number
            are_classes &= text in classes
        if not are_classes or numbers.max() + 1 != len(classes):
            yield self._fingerprint_with(by_pieces(numbers.take, codes))

    def _first_folders(self) -> tuple[Sequence[str], np.ndarray]:
        names = map(self.sample_name, range(len(self.files)))
        folders = pack_values(name.partition("/")[0] for name in names)
        return Strings(folders), folders["codes"]

    def _fingerprint_with(self, labels: np.ndarray | bytes) -> str:
        part = labels if isinstance(labels, bytes) else in_pieces(labels)
        return keys.digest(self.files.fingerprint, part)

    def _keep(self, selected: np.ndarray | None) -> None:
        if selected is not None and not selected.all():
            self.ids = np.flatnonzero(selected).astype(np.uint32)


def file_kind(dataset: FileDataset | type[FileDataset]) -> FileKind:
    name = str(dataset.mode or "data")
    traits = dataset._probe_tells_kind, dataset._takes_durations
    return FileKind(name, dataset.extensions, dataset.probe, *traits)
