"""The base of datasets that work on a batch at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from taskdata.corpus.file_column import FileColumn
from taskdata.errors import ConfigError
from taskdata.loading.draw import Draw
from taskdata.loading.field import Field, Inspection, Vocabulary, inspect_batch, require_finite
from taskdata.loading.tracing import each_sample
from taskdata.planning.samplers.batching import Limits
from taskdata.system.text import BrokenLine
from taskdata.system.wording import count_of

#: Any other pickle of a dataset, such as `mp.spawn` hands each rank, must be whole.
is_packing_for_worker = ContextVar("is_packing_for_worker", default=False)
_NO_IDS = np.empty(0, np.int64)


@dataclass(frozen=True)
class LoadTraits:
    """What an iterator must allow for in a dataset."""

    #: Such a dataset cannot share a process with other running threads.
    uses_global_generators: bool = False
    #: Its batches take less time to make than to hand from one thread to another.
    is_instant: bool = False
    #: Its `load` mostly waits for a network, so that many batches should load at once.
    is_remote: bool = False
    #: Its batches may hold their samples in another order, which their `id` then gives.
    may_reorder: bool = False
    #: Keys that a training state records, so that a run outlasts a change of their default.
    lasting_settings: dict[str, Any] = field(default_factory=dict)
    #: Whether evaluation runs none of the code that `uses_global_generators`.
    draws_only_in_training: bool = False

    def in_evaluation(self) -> LoadTraits:
        return replace(self, uses_global_generators=False) if self.draws_only_in_training else self

    @staticmethod
    def of_all(parts: Sequence[LoadTraits]) -> LoadTraits:
        """Of a dataset that uses the global generators, or a network, if any of its parts does."""
        in_evaluation = any(part.in_evaluation().uses_global_generators for part in parts)
        in_training = any(part.uses_global_generators for part in parts)
        is_remote = any(part.is_remote for part in parts)
        return LoadTraits(
            in_training, is_remote=is_remote, draws_only_in_training=not in_evaluation
        )


class SuspectIds(NamedTuple):
    """Samples that were broken or missing when the data was indexed."""

    unreadable: np.ndarray = _NO_IDS
    missing: np.ndarray = _NO_IDS


class ExtraFingerprints(NamedTuple):
    #: What else is known of the data, where `corpus.digests` says how that is compared.
    digests: Mapping[str, str]
    #: Those that an earlier release may have given these same samples. Seldom read, so best lazy.
    former: Iterable[str] = ()


class PreloadRequest(NamedTuple):
    name: str
    skips_errors: bool
    #: Whether samples are to be held decoded, and not as their files' bytes.
    is_decoded: bool = False
    #: The ids that are never to be read.
    excluded: np.ndarray = _NO_IDS


@dataclass(frozen=True)
class Lengths:
    """Tells `taskdata plan` and `taskdata preview` how long samples are, without reading any.

    Return `Lengths(unit, of)` from `Dataset.describe_lengths`. The rest is optional.
    """

    #: What the lengths count, such as `"steps"`.
    unit: str
    #: Maps ids to their lengths in `unit`, before any crop. It may leave out unknown ones.
    of: Callable[[np.ndarray], np.ndarray]
    #: The config key that samples are cut to, and its value in `unit`.
    limit: tuple[str, float] | None = None
    #: How many units of the dataset's `sizes` last a second. A plan then counts hours.
    sizes_per_second: float | None = None
    #: Maps the ids of some batches, and the bounds between those batches, to two arrays: each
    #: sample's size before any crop, and as training delivers it.
    crop: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None
    #: Of sound, the size of the whole split before any sample is left out or cropped.
    total_sound: int | None = None
    #: How many samples the dataset has itself left out for their length.
    filtered: int = 0
    #: For batches of several corpora: the second of what `crop` gives, from the first.
    crop_sizes: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None


class Dataset(ABC):
    """A dataset that makes a whole batch at a time, which is faster than `__getitem__`.

    Implement `__len__`, `load` and `transform`. They are called from several threads at once, so
    they must not change the dataset or use the global random generators. If each sample is a file,
    derive from `FileDataset` instead.

    Example:
        >>> class Noisy(taskdata.Dataset):
        ...     rows = np.zeros((6, 8), np.float32)
        ...
        ...     def __len__(self):
        ...         return len(self.rows)
        ...
        ...     def load(self, ids):
        ...         return self.rows[ids]
        ...
        ...     def transform(self, loaded, draw):
        ...         noise = draw.uniform(8, "noise") if draw.training else 0
        ...         return {"source": loaded + noise}
        >>> [batch["source"].shape for batch in taskdata.build_loader(Noisy(), batch_size=3)]
        [torch.Size([3, 8]), torch.Size([3, 8])]
    """

    #: The `mode` of its batches, if not the task's.
    mode: str | None = None
    #: The size of each sample, by id. Setting it makes `max_tokens` apply.
    sizes: np.ndarray | None = None
    #: The ids in this split, rising, if they are not all of 0 to len - 1.
    ids: np.ndarray | None = None
    #: The batch limits that hold when the config sets none.
    default_limits = Limits(batch_size=16)
    #: A sentence that ends the error about a sample that fits in no batch.
    too_long_advice = ""
    #: The `Field` that exports and previews use. Setting it promises that the field preprocesses as
    #: the dataset does. A subclass that overrides `load`, `decode` or `transform` is exported only
    #: if it sets it again.
    field_class: ClassVar[type[Field]] = Field
    load_traits = LoadTraits()
    #: What it has left out of its files under `on_error=skip`, and so has no id for.
    skipped_at_indexing: Sequence[BrokenLine] = ()

    @abstractmethod
    def __len__(self) -> int:
        """Counts the samples.

        Returns:
            The number of samples in this split.
        """

    @abstractmethod
    def load(self, ids: np.ndarray) -> Any:
        """Reads and decodes a batch's samples. The result must depend on nothing but `ids`.

        Args:
            ids: The samples' ids, as an array of integers.

        Returns:
            Anything that `transform` takes. With `echo`, it is transformed several times.

        Raises:
            DataError: A sample is broken.
        """

    @abstractmethod
    def transform(self, loaded: Any, draw: Draw) -> dict[str, Any]:
        """Crops, augments, masks and stacks the samples into a batch.

        Args:
            loaded: What `load` returned. Do not change it in place.
            draw: The batch's ids, and the source of all its randomness.

        Returns:
            The batch's keys, whose arrays become tensors. The model gets `source`, `padding_mask`
            and `precomputed_mask`, unless you give a dict of its arguments as `net_input`. Either
            way it also gets `mode`.
        """

    def address(self, index: int) -> str:
        """Names a sample in errors, previews and results.

        Args:
            index: The sample's id.

        Returns:
            Where a person would find the sample. By default it is the class's name and the id.
        """
        return f"{type(self).__name__}[{index}]"

    def sample_name(self, index: int) -> str | None:
        """What tells this sample from the others when the data moves or grows, if anything does."""
        return None

    def describe(self) -> str:
        """Summarises the split for the line that training, `plan` and `check` begin with.

        Returns:
            A sentence or two. By default it is the number of samples.
        """
        return f"{count_of(len(self), 'sample')}."

    def fingerprint(self) -> str:
        """Identifies the data, so that a resume can refuse other data.

        Returns:
            A string that changes when the data does, but not when it moves. It need not cover the
            ids and sizes, which are compared anyway.
        """
        return ""

    def encoder_settings(self) -> dict[str, Any]:
        """Tells the model what it must know of the data, such as `input_size`.

        Returns:
            A dict whose entries fill the keys of the same names in the encoder's config. Other
            entries are ignored.
        """
        return {}

    def other_inputs(self) -> Mapping[str, Dataset]:
        """The fields that go through the model besides `net_input`, by name."""
        return {}

    # What the tools ask.

    def input_field(self) -> Field:
        """Its `field_class`, with its `cfg` and `dictionary` if it has them."""
        found = self.field_class(getattr(self, "cfg", None))
        if isinstance(dictionary := getattr(self, "dictionary", None), Vocabulary):
            found.dictionary = dictionary
        return found

    def named_fields(self) -> Mapping[str, Field]:
        """Those of `batch["fields"]`, if its samples have several."""
        return {}

    def describe_lengths(self) -> Lengths | None:
        """Tells `taskdata plan` and `taskdata preview` how long the samples are.

        Returns:
            Their `Lengths`. By default they are the `sizes`, or None if there are no sizes.
        """
        return None if self.sizes is None else Lengths("size", self.sizes.__getitem__)

    def inspect_samples(self, draw: Draw) -> list[Inspection]:
        """Examines samples for `taskdata check`. Override it to find faults of your own.

        By default it loads and transforms each sample, and refuses NaN and infinite values.

        Args:
            draw: Its `ids` are the samples to examine.

        Returns:
            An `Inspection` for each of those samples.

        Raises:
            DataError: A sample cannot be loaded. It is reported as `broken`.
        """

        def inspect(index: int) -> Inspection:
            batch = self.transform(self.load_for(draw.only(index)), draw.only(index))
            require_finite(batch, self.address(index))
            return inspect_batch(batch)

        return each_sample(draw.ids, inspect, self.address)

    # What an iterator asks.

    def suspect_ids(self) -> SuspectIds:
        """Samples to try before training starts, to find out early that they cannot be loaded."""
        return SuspectIds()

    def expect_training(self) -> None:  # noqa: B027
        """It will be drawn from for training, so it may refuse now what only that needs."""

    def expect_reads(self, run_length: int, preload: PreloadRequest | None = None) -> None:
        """Runs of this many consecutive ids will be read close together in time."""
        if preload:
            raise ConfigError(
                "preload is for the built-in datasets and any taskdata.FileDataset. Remove it, and "
                "call taskdata.preload in the dataset instead."
            )

    def file_columns(self) -> list[tuple[int, FileColumn]]:
        """Those that its samples' files are in, each with the id of its first row."""
        return []

    def load_for(self, draw: Draw, echo_keys: Sequence[int] = ()) -> Any:
        """`load`, for a result that is transformed with this draw, or once with each echo's key."""
        return self.load(draw.ids)

    def identify(self, ids: np.ndarray) -> dict[str, Any]:
        """The keys by which a batch tells these samples."""
        return {"id": ids}

    def ids_in(self, batch: Mapping[str, Any]) -> list[int]:
        """The reverse of `identify`."""
        return batch["id"].tolist()

    def pad_values(self) -> Mapping[str, float]:
        """What packed rows are padded with, by key, where that is not 0 or a target's -100."""
        return {}

    def extra_fingerprints(self) -> ExtraFingerprints:
        return ExtraFingerprints({})

    def with_settings(self, saved: Mapping[str, Any]) -> Dataset:
        """Itself, or a copy with the `saved` lasting settings where its config leaves them open."""
        return self

    def _in_split(self, ids: np.ndarray) -> np.ndarray:
        return ids if self.ids is None or not len(ids) else ids[np.isin(ids, self.ids)]


def ids_of(dataset: Dataset) -> np.ndarray:
    return np.arange(len(dataset), dtype=np.uint32) if dataset.ids is None else dataset.ids


def id_count(dataset: Dataset) -> int:
    """Its ids may have gaps, as where another split has some of them."""
    if dataset.sizes is not None:
        return len(dataset.sizes)
    return len(dataset) if dataset.ids is None else int(dataset.ids[-1]) + 1


def class_names(dataset: Any) -> list[str]:
    """In the order of their numbers, for a `Dataset` or a plain one."""
    classes = getattr(getattr(dataset, "samples", None), "classes", None)
    classes = getattr(dataset, "classes", classes)
    return list(map(str, classes)) if isinstance(classes, (list, tuple, np.ndarray)) else []


def identities(dataset: Dataset, ids: Sequence[int] | np.ndarray) -> list[dict[str, Any]]:
    """For each sample its `id`, and in a blend its `corpus`, as plain values."""
    columns = {k: np.asarray(v).tolist() for k, v in dataset.identify(np.asarray(ids)).items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def overrides(
    dataset: Dataset, base: type, steps: Sequence[str] = ("load", "decode", "transform")
) -> bool:
    """Whether it has replaced one of these steps of `base`, whose shortcuts then do not hold."""
    return any(getattr(type(dataset), s, None) is not getattr(base, s, None) for s in steps)


def pickled_state(instance: object, *unused_in_workers: str) -> dict[str, Any]:
    """For `__getstate__`: a worker process is spared what it never reads."""
    unused = unused_in_workers if is_packing_for_worker.get() else ()
    return {**vars(instance), **dict.fromkeys(unused)}
