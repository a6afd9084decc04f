"""The base of datasets that work on a batch at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from taskdata.errors import ConfigError
from taskdata.loading.draw import Draw
from taskdata.loading.field import Field, Inspection, Vocabulary, inspect_batch, require_finite
from taskdata.loading.tracing import each_sample
from taskdata.planning.samplers.batching import Limits
from taskdata.system.text import BrokenLine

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
    """How long a dataset's samples are, for `plan` and `preview`, without reading any."""

    unit: str
    #: From ids to their lengths in `unit`, before any crop. It may leave out those not known.
    of: Callable[[np.ndarray], np.ndarray]
    #: The config's key that samples are cut to, and its value in `unit`.
    limit: tuple[str, float] | None = None
    #: How many of `sizes` last a second. A plan then counts hours.
    sizes_per_second: float | None = None
    #: From the ids of some batches, and the bounds between those, to two sizes for each sample:
    #: before any crop, and as training delivers it.
    crop: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None
    #: Of sound, the size of the whole split before any sample is left out or cropped.
    total_sound: int | None = None
    #: How many samples the dataset has itself left out for their length.
    filtered: int = 0
    #: For batches of several corpora: the second of what `crop` gives, from the first.
    crop_sizes: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None


class Dataset(ABC):
    """Loads in two steps, from several threads at once: `load`, then `transform`."""

    #: The `mode` of its batches, if not the task's.
    mode: str | None = None
    #: The size of each sample, by id. It turns on `max_tokens`.
    sizes: np.ndarray | None = None
    #: The ids in this split, rising, if they are not all of 0 to len - 1.
    ids: np.ndarray | None = None
    #: The limits that hold when the config has none.
    default_limits = Limits(batch_size=16)
    #: What to do about a sample that is too long, besides raising the limit.
    too_long_advice = ""
    #: A class that sets it vouches that the field preprocesses as its own steps do. A subclass
    #: that overrides `load`, `decode` or `transform` is exported only if it sets it again.
    field_class: ClassVar[type[Field]] = Field
    load_traits = LoadTraits()
    #: What it has left out of its files under `on_error=skip`, and so has no id for.
    skipped_at_indexing: Sequence[BrokenLine] = ()

    @abstractmethod
    def __len__(self) -> int:
        """The number of samples in this split."""

    @abstractmethod
    def load(self, ids: np.ndarray) -> Any:
        """Read and decode these samples. The result may depend on nothing but `ids`."""

    @abstractmethod
    def transform(self, loaded: Any, draw: Draw) -> dict[str, Any]:
        """Crop, mask and stack what `load` gave, without changing it. Arrays become tensors."""

    def address(self, index: int) -> str:
        """Where a person would find this sample."""
        return f"{type(self).__name__}[{index}]"

    def sample_name(self, index: int) -> str | None:
        """What tells this sample from the others when the data moves or grows, if anything does."""
        return None

    def describe(self) -> str:
        """What it has made of its data, for the line that training, plan and check begin with."""
        return f"{len(self):,} sample{'s' * (len(self) != 1)}."

    def fingerprint(self) -> str:
        """Changes when the data does, but not when it moves. Ids and sizes are counted anyway."""
        return ""

    def encoder_settings(self) -> dict[str, Any]:
        """What a model must know of the data. Those that are keys of its encoder fill them."""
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
        """For `plan` and `preview`. By default its `sizes`, or None without them."""
        return None if self.sizes is None else Lengths("size", self.sizes.__getitem__)

    def inspect_samples(self, draw: Draw) -> list[Inspection]:
        """For `check`, one for each of `draw.ids`. An error makes its sample `broken`."""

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
