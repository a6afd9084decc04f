"""Makes a batch from a sub-task's dataset, in a worker. Leaves out and counts broken samples."""

from __future__ import annotations

import copy
import itertools
import logging
import threading
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from taskdata import keys
from taskdata.addresses import public
from taskdata.errors import ConfigError, DataError, SampleError
from taskdata.loading.collators import count_tokens, require_keys
from taskdata.loading.dataset import Dataset, Draw, LoadTraits, identities
from taskdata.loading.draw import pass_number
from taskdata.loading.packing import packed
from taskdata.loading.tracing import OUR_OWN, blamed_on, each_sample, name_batch

logger = logging.getLogger(__name__)

Batch = dict[str, Any]
_MODEL_INPUTS = ("source", "padding_mask", "precomputed_mask")
_RESERVED = frozenset({"subtask", "filler", "ends_update"})
_CHECKED = _RESERVED | {"id", "nsentences"}
_LOGGED, _TRIED = 10, 100
#: That of a broken line, which was left out before samples were numbered.
NO_ID = -1


class FetchRequest(NamedTuple):
    ids: np.ndarray
    sample_key: int
    echo: int = 0
    pass_number: int = 0


class BrokenSample(NamedTuple):
    id: int
    address: str
    cause: str


class Fetched(NamedTuple):
    """What came of the samples `ids`: None if there are none, since all were `broken`."""

    ids: np.ndarray
    value: Any
    broken: tuple[BrokenSample, ...] = ()


#: Waits for a batch that has been started.
Job = Callable[[], Fetched]


@dataclass
class EchoCache:
    """What was loaded for a batch that echoes. Its first echo fills it, and the others wait."""

    loaded: Fetched | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(frozen=True)
class Fetcher:
    dataset: Dataset
    mode: str
    training: bool
    batch_shape: Callable[[np.ndarray, int, bool], tuple[int, int]] | None = None
    #: How many times each batch comes, or 0 if only once.
    echoes: int = 0
    skips_errors: bool = False
    #: The ids that are never to be read.
    excluded: np.ndarray | None = None
    row_size: int | None = None

    @property
    def load_traits(self) -> LoadTraits:
        traits = self.dataset.load_traits
        return traits if self.training else traits.in_evaluation()

    def make_batch(self, request: FetchRequest, cache: EchoCache | None = None) -> Fetched:
        ids, key, echo, number = request
        shape = self.batch_shape(ids, key, self.training) if self.batch_shape else None
        outer = pass_number.set(number if self.training else 0)
        try:
            if self.echoes:
                return self._echo(ids, key, echo, shape, cache or EchoCache())

            def read(kept: np.ndarray) -> Batch:
                dataset, draw = self.dataset, Draw(kept, key, self.training, shape, self.row_size)
                return self._completed(dataset.transform(dataset.load_for(draw), draw), kept)

            return self._unless_broken(ids, read)
        finally:
            pass_number.reset(outer)

    def one_sample(self) -> Batch:
        """A batch of the first that can be read."""
        ids, causes = self.dataset.ids, []
        for index in range(len(self.dataset)) if ids is None else ids:
            try:
                return self.make_batch(FetchRequest(np.array([index], np.int64), 0)).value
            except SampleError as error:
                causes.append(error)
                if len(causes) == _TRIED:
                    break
        raise causes[0] if causes else DataError("it has no samples. Check its data.")

    def require_present(self) -> None:
        """Tries the first sample, and those that were missing when the data was indexed."""
        if not self.skips_errors:
            first = 0 if self.dataset.ids is None else int(self.dataset.ids[0])
            self.load_singly(self._wanted(np.append(first, self.dataset.suspect_ids().missing)))

    def require_readable(self) -> None:
        """Tries one of the samples that were broken when the data was indexed."""
        if self.training:
            self.dataset.expect_training()
        try:
            if not self.skips_errors:
                self.load_singly(self._wanted(self.dataset.suspect_ids().unreadable)[:1])
        except SampleError as error:
            error.args = (f'{error} "taskdata check" lists all such files, for exclude.',)
            raise

    def load_singly(self, ids: np.ndarray) -> None:
        """Raises an error that names the first of these samples that cannot be loaded."""
        each_sample(ids, lambda index: self.dataset.load(np.array([index])), self.dataset.address)

    def _wanted(self, ids: np.ndarray) -> np.ndarray:
        return ids if self.excluded is None else ids[~np.isin(ids, self.excluded)]

    def _echo(
        self, ids: np.ndarray, key: int, echo: int, shape: tuple[int, int] | None, cache: EchoCache
    ) -> Fetched:
        draw = partial(Draw, training=self.training, shape=shape, row_size=self.row_size)

        def key_of(number: int) -> int:
            return keys.derive(key, "echo", number) if number else key

        def load(kept: np.ndarray) -> Any:
            return self.dataset.load_for(draw(kept, key), [*map(key_of, range(self.echoes))])

        def transform(kept: np.ndarray) -> Batch:
            # A copy, so that neither a transform nor the caller can change what later echoes get.
            value = copy.deepcopy(loaded.value) if kept is loaded.ids else load(kept)
            return self._completed(self.dataset.transform(value, draw(kept, key_of(echo))), kept)

        with cache.lock:
            loaded = cache.loaded = cache.loaded or self._unless_broken(ids, load)
        if not len(loaded.ids):
            return loaded
        fetched = self._unless_broken(loaded.ids, transform)
        return fetched._replace(broken=loaded.broken + fetched.broken)

    def _unless_broken(self, ids: np.ndarray, work: Callable[[np.ndarray], Any]) -> Fetched:
        """`work` on all of `ids` or, where errors are skipped, on those that it can do alone."""
        try:
            return Fetched(ids, self._blaming(ids, work))
        except SampleError:
            broken = self._find_broken(ids, work) if self.skips_errors else ()
            if not broken:
                raise
        ids = ids[~np.isin(ids, [sample.id for sample in broken])]
        return Fetched(ids, self._blaming(ids, work) if len(ids) else None, broken)

    def _blaming(self, ids: np.ndarray, work: Callable[[np.ndarray], Any]) -> Any:
        try:
            return work(ids)
        except OUR_OWN:
            raise
        except Exception as error:
            self.load_singly(ids)
            raise blamed_on(
                f"The batch of {name_batch(ids, self.dataset.address)}", error
            ) from error

    def _find_broken(
        self, ids: np.ndarray, work: Callable[[np.ndarray], Any]
    ) -> tuple[BrokenSample, ...]:
        broken = []
        for index in dict.fromkeys(ids.tolist()):
            try:
                each_sample(
                    np.array([index]), lambda one: work(np.array([one])), self.dataset.address
                )
            except SampleError as error:
                address = public(self.dataset.address(index))
                cause = str(error).removeprefix(address).lstrip(": ").rstrip(".")
                broken.append(BrokenSample(index, address, cause))
        return tuple(broken)

    def _completed(self, batch: Batch, ids: np.ndarray) -> Batch:
        dataset = self.dataset
        batch = batch.copy() if type(batch) is dict else require_keys(batch, dataset, ".transform")
        if not _CHECKED.isdisjoint(batch):
            self._check_keys(batch, ids)
            if "id" in batch:
                ids = np.asarray(batch["id"]).astype(np.int64)
        if "ntokens" not in batch:
            if (sizes := dataset.sizes) is None:
                batch["ntokens"] = count_tokens(batch, len(ids))
            else:
                batch["ntokens"] = int(np.add.reduce(sizes[ids], None))
        elif not isinstance(batch["ntokens"], int):
            batch["ntokens"] = int(np.asarray(batch["ntokens"]).sum())
        if "net_input" not in batch:
            batch["net_input"] = {key: batch[key] for key in _MODEL_INPUTS if key in batch}
        elif not isinstance(inputs := batch["net_input"], (dict, MutableMapping)):
            raise ConfigError(
                f"{dataset.address(int(ids[0]))}: net_input is a {type(inputs).__name__}. "
                "Make it a dict of the model's arguments."
            )
        if self.row_size and "cu_seqlens" not in batch["net_input"]:
            batch = packed(batch, self.row_size, dataset.pad_values())
        batch["net_input"]["mode"], batch["nsentences"] = self.mode, len(ids)
        batch.update(dataset.identify(ids.copy() if self.echoes else ids))
        return batch

    def _check_keys(self, batch: Batch, ids: np.ndarray) -> None:
        taken = sorted(_RESERVED.intersection(batch))
        # fairseq's collaters give both, and some of them sort the samples by length.
        if "nsentences" in batch and not np.array_equal(batch["nsentences"], len(ids)):
            taken.append("nsentences")
        if "id" in batch and not self._are_same_ids(batch["id"], ids):
            taken.append("id")
        if taken:
            raise ConfigError(
                f'{self.dataset.address(int(ids[0]))}: the key "{taken[0]}" is the iterator\'s '
                "own. Rename the dataset's, and drop no sample from a batch."
            )

    def _are_same_ids(self, given: Any, ids: np.ndarray) -> bool:
        if np.array_equal(given, ids):
            return True
        is_row = self.dataset.load_traits.may_reorder and np.shape(given) == ids.shape
        return is_row and np.array_equal(np.sort(np.asarray(given)), np.sort(ids))


class TooManyErrors(DataError):
    pass


@dataclass
class SkippedSamples:
    """A sample counts once, however many epochs or echoes meet it."""

    max_errors: int
    records: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict)
    on_new: Callable[[dict[str, Any]], None] | None = None

    def first_readable(
        self, subtask: str, dataset: Dataset, batch: Fetched, others: Iterable[Job]
    ) -> Fetched:
        """The batch or, if nothing is left of it, one of the others. Counts what is broken."""
        for tried in itertools.chain([batch], (wait() for wait in others)):
            self._add(subtask, dataset, tried.broken)
            if len(tried.ids):
                return tried
        _, address, cause = batch.broken[0]
        raise SampleError(f"{address}: {cause}. No other sample can be read either.")

    def add_lines(self, subtask: str, dataset: Dataset, is_logged: bool) -> None:
        """Counts those that the dataset has left out."""
        lines = dataset.skipped_at_indexing
        broken = (BrokenSample(NO_ID, line.address, line.cause) for line in lines)
        self._add(subtask, dataset, broken, is_logged)

    def _add(
        self, subtask: str, dataset: Dataset, broken: Iterable[BrokenSample], is_logged: bool = True
    ) -> None:
        for index, address, cause in broken:
            if (subtask, address) not in self.records:
                which = {"id": NO_ID} if index == NO_ID else identities(dataset, [index])[0]
                record = {"subtask": subtask, **which, "address": address, "cause": cause}
                self.records[subtask, address] = record
                if self.on_new:
                    self.on_new(record)
                if is_logged and len(self.records) <= _LOGGED:
                    last = ". No more are logged" if len(self.records) == _LOGGED else ""
                    logger.warning("%s: skipped %s: %s%s", subtask, address, cause, last)
            if len(self.records) > self.max_errors:
                raise TooManyErrors(
                    f"{len(self.records)} samples are broken, over dataset.max_errors "
                    f"({self.max_errors}). The last is {address}: {cause}. Mend them, or raise it. "
                    '"taskdata check" finds them all.'
                )
