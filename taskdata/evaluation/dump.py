"""Takes one rank's results, batch by batch and as plain values, to a file of its own."""

from __future__ import annotations

import array
import dataclasses
import math
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from taskdata.addresses import public
from taskdata.errors import PluginError, blame
from taskdata.evaluation.merge import write_rank_file
from taskdata.evaluation.results import Results, json_line, rank_file, require_ours, writing_in
from taskdata.loading.blend import BlendedDataset
from taskdata.loading.dataset import Dataset, class_names
from taskdata.loading.fetcher import NO_ID, Batch
from taskdata.loading.iterator import GroupedEpochBatchIterator

#: The keys that each line has, whatever the results are.
_SAMPLE_KEYS = ("subtask", "id", "address")


def plain_value(value: Any, keep_nan: bool = False) -> Any:
    """Numbers, text, lists and dicts. JSON has no NaN or infinity, so those become None."""
    if isinstance(value, torch.Tensor):
        value = value.detach().to_dense()
        # Not every narrow float has a tolist of its own.
        value = value.float() if value.is_floating_point() and value.itemsize < 4 else value
    if isinstance(value, (torch.Tensor, np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, (float, np.floating)):
        return float(value) if keep_nan or math.isfinite(value) else None
    if value is None or isinstance(value, (int, str)):
        return value
    if isinstance(value, complex):
        value = value.real, value.imag
    if isinstance(value, (list, tuple)):
        return [plain_value(entry, keep_nan) for entry in value]
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(plain_value(key)): plain_value(each, keep_nan) for key, each in value.items()}
    raise PluginError(
        f"a {type(value).__name__} has no plain form. Give numbers, text, tensors or arrays, or "
        "lists and dicts of them."
    )


def rows_of(value: Any, count: int) -> list[Any]:
    """A plain value for each of a batch's samples. A dict is split key by key."""
    if isinstance(value, Mapping):
        columns = {str(key): rows_of(column, count) for key, column in value.items()}
        return [{key: columns[key][row] for key in columns} for row in range(count)]
    rows = plain_value(value)
    if not isinstance(rows, list) or len(rows) != count:
        found = f"{len(rows)} entries" if isinstance(rows, list) else "one value"
        raise PluginError(f"it has {found} for {count} samples. Give an entry for each sample.")
    return rows


def feature_rows(features: Any, count: int) -> np.ndarray:
    """Little-endian float32, of (count, width). None has no columns."""
    if features is None:
        return np.empty((count, 0), "<f4")
    if isinstance(features, (list, tuple)) and features and torch.is_tensor(features[0]):
        features = [row.detach().float().cpu().numpy() for row in features]
    elif isinstance(features, torch.Tensor):
        features = features.detach().float().cpu().numpy()
    try:
        rows = np.asarray(features, "<f4")
    except (TypeError, ValueError):
        raise PluginError("they are no array of numbers. Give each sample one vector.") from None
    if rows.ndim != 2 or len(rows) != count or not rows.shape[1]:
        raise PluginError(
            f"they have the shape {rows.shape}, for {count} samples. Give each sample one vector, "
            "such as its mean over positions."
        )
    return rows


class ResultDump:
    """Writes one rank's results for each sample, in an evaluation loop of your own.

    Use it in a `with` block around one whole loop over `batches`. When every rank has left the
    block, call `merge_results` and then `evaluate_results`.

    Args:
        folder: Where the results go. All ranks must give the same folder, and be able to reach it.
        batches: The iterator, which must be one for evaluation.
        about: Any JSON values that say what is being scored, which go into `metrics.json`. All
            ranks must give the same.

    Raises:
        ConfigError: `batches` is for training.
        TaskdataError: The folder cannot be written, or a file of yours is in the way.

    Example:
        >>> batches = taskdata.build_loader([1.0, 2.0, 6.0], batch_size=2, evaluation=True)
        >>> with taskdata.ResultDump("results", batches) as dump:
        ...     for batch in batches:
        ...         dump.add(batch, {"loss": batch["source"]})
        >>> taskdata.merge_results("results")
        >>> taskdata.evaluate_results("results", "loss")
        {'dataset': {'loss': 3.0, 'samples': 3}}
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        batches: GroupedEpochBatchIterator,
        about: Mapping[str, Any] | None = None,
    ) -> None:
        self._batches, self._about = batches, plain_value(about or {})
        self._counts, self._datasets = batches.sample_counts(), batches.datasets
        self._places = {name: place for place, name in enumerate(self._datasets)}
        self._widths: dict[str, int] = {}
        self._index = array.array("q")  # Each sample's sub-task, id, offset and size.
        self._path = rank_file(Path(folder).expanduser(), batches.rank)
        with writing_in(self._path.parent.parent):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            require_ours(self._path)
            self._path.unlink(missing_ok=True)
            self._spool = tempfile.TemporaryFile(dir=self._path.parent)  # noqa: SIM115

    def __enter__(self) -> ResultDump:
        """Starts the block. This rank's file appears only if the block ends without an error.

        Returns:
            The dump itself.
        """
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        try:
            if kind is None:
                with writing_in(self._path.parent):
                    write_rank_file(self._path, self._header(), self._in_order())
        finally:
            with suppress(OSError):  # On a full disk, closing tries the failed write again.
                self._spool.close()

    def add(self, batch: Batch, results: Mapping[str, Any]) -> None:
        """Records a batch's results. A filler is ignored.

        Args:
            batch: A batch from the iterator.
            results: A dict in which each value has an entry for each sample. `features` must be one
                vector for each sample. `label` is taken from the data unless you give it.

        Raises:
            ConfigError: A value has the wrong length, or is not made of numbers and text.
        """
        if batch["filler"]:
            return
        subtask = batch["subtask"]
        ids = self._datasets[subtask].ids_in(batch)
        lines = sample_lines(self._batches, batch, results)
        features = self._features(subtask, results.get("features"), len(ids))
        with writing_in(self._path.parent):
            offset = self._spool.tell()
            for row, index in enumerate(ids):
                size = self._spool.write(json_line(lines[row]) + features[row].tobytes())
                self._index.extend((self._places[subtask], index, offset, size))
                offset += size

    def _features(self, subtask: str, given: Any, count: int) -> np.ndarray:
        with blame(f'The features of "{subtask}"'):
            rows = feature_rows(given, count)
            if (width := self._widths.setdefault(subtask, rows.shape[1])) != rows.shape[1]:
                raise PluginError(
                    f"one batch has {width} for each sample, and another {rows.shape[1]}. "
                    "Give all the same number."
                )
        return rows

    def _header(self) -> dict[str, Any]:
        batches = self._batches
        subtasks = [
            {
                "name": name,
                "planned": self._counts[name],
                "fingerprint": batches.fingerprints[name],
                "classes": class_names(dataset),
                **(
                    {"corpora": list(dataset.corpora)}
                    if isinstance(dataset, BlendedDataset)
                    else {}
                ),
            }
            for name, dataset in self._datasets.items()
        ]
        return {
            "rank": batches.rank,
            "world_size": batches.schedule.world_size,
            "about": self._about,
            "subtasks": subtasks,
            "widths": self._widths,
            "skipped": list(filter(self._is_in_the_split, batches.skipped)),
        }

    def _is_in_the_split(self, skipped: Mapping[str, Any]) -> bool:
        """A run counts the broken samples of training and validation together."""
        dataset, index = self._datasets.get(skipped["subtask"]), skipped["id"]
        if isinstance(dataset, BlendedDataset):
            dataset = dataset.corpora.get(skipped.get("corpus", ""))
        if dataset is None or index == NO_ID:
            return False
        if not (index < len(dataset) if dataset.ids is None else index in dataset.ids):
            return False
        return public(dataset.address(index)) == skipped["address"]

    def _in_order(self) -> Iterator[bytes]:
        """Batches come by size, not by id. Only the index is sorted in memory."""
        index = np.array(self._index, np.int64).reshape(-1, 4)
        self._spool.flush()
        for _, _, offset, size in index[np.lexsort((index[:, 1], index[:, 0]))]:
            yield os.pread(self._spool.fileno(), size, offset)


class BatchResults(Results):
    """Those of one batch, held in memory."""

    def __init__(
        self, batches: GroupedEpochBatchIterator, batch: Batch, results: Mapping[str, Any]
    ) -> None:
        subtask, self._lines = batch["subtask"], sample_lines(batches, batch, results)
        super().__init__(Path(), subtask, {"classes": class_names(batches.datasets[subtask])})
        with blame(f'The features of "{subtask}"'):
            self._features = feature_rows(results.get("features"), len(self))

    def __len__(self) -> int:
        return len(self._lines)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(dict, self._lines)

    @property
    def features(self) -> np.ndarray:
        return self._features


def sample_lines(
    batches: GroupedEpochBatchIterator, batch: Batch, results: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """All of a batch's results but its features."""
    subtask, ids = batch["subtask"], batch["id"].tolist()
    if not isinstance(results, Mapping):
        raise PluginError(f"A batch's results are a dict, not a {type(results).__name__}.")
    for key in filter(results.__contains__, _SAMPLE_KEYS):
        raise PluginError(f'The key "{key}" of results is the dump\'s own. Rename yours.')
    columns = {"subtask": [subtask] * len(ids), "id": ids, "address": batches.addresses(batch)}
    if isinstance(dataset := batches.datasets[subtask], BlendedDataset):
        columns["corpus"] = batch["corpus"]
    if (labels := _labels_in(batch, dataset)) is not None:
        columns["label"] = labels
    for key in (key for key in results if key != "features"):
        with blame(f'The result "{key}"'):
            columns[key] = rows_of(results[key], len(ids))
    return [{key: columns[key][row] for key in columns} for row in range(len(ids))]


def _labels_in(batch: Batch, dataset: Dataset) -> list[Any] | None:
    """The dataset's own, as a batch's `target` may be BERT's. Or else a `target` of classes."""
    if callable(labels := getattr(dataset, "labels", None)):
        found = labels(np.array(dataset.ids_in(batch)))
        if found is not None or not isinstance(dataset, BlendedDataset):
            return plain_value(found)
    target = batch.get("target")
    if isinstance(target, torch.Tensor):
        is_whole = not target.is_floating_point() and not target.is_complex()
        return target.long().tolist() if is_whole and target.shape == batch["id"].shape else None
    if not isinstance(target, list) or len(target) != len(batch["id"]):
        return None
    return target if all(isinstance(name, str) for name in target) else None
