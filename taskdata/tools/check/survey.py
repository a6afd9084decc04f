"""Reads every sample of one sub-task's split, and compares them with each other."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from taskdata import keys
from taskdata.addresses import public
from taskdata.config.groups import WorkerType
from taskdata.errors import DataError, blame
from taskdata.loading.dataset import Dataset, Draw, ids_of
from taskdata.loading.fetcher import Fetched, Fetcher, FetchRequest
from taskdata.loading.field import DIGEST_BYTES, FEWEST_TOKENS, Inspection
from taskdata.loading.workers.pool import Workers
from taskdata.system.parallel import started_ahead
from taskdata.system.progress import progress_bar
from taskdata.tasks.exclusions import Exclusion
from taskdata.tasks.subtask_split import SubtaskSplit, as_dataset, match_list

_SAMPLES_PER_JOB, _INSTANT_SAMPLES_PER_JOB = 16, 256
_MANY_UNKNOWN = 0.1
_RUN_LENGTH = 1000
_ADVICE = re.compile(r"\. Mend the file or remove it$")


class _Inspector(Dataset):
    """Stands in for a dataset, so that the loader's workers inspect it and name what is broken."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.load_traits = replace(dataset.load_traits, is_instant=False)

    def __len__(self) -> int:
        return len(self.dataset)

    def address(self, index: int) -> str:
        return self.dataset.address(index)

    def load(self, ids: np.ndarray) -> None:
        return None

    def transform(self, loaded: None, draw: Draw) -> dict[str, Any]:
        return {"inspections": self.dataset.inspect_samples(draw)}


@dataclass
class Survey:
    """The arrays have a row for each of `ids`."""

    subtask: SubtaskSplit
    split: str
    dataset: Dataset
    ids: np.ndarray
    excluded: dict[int, Exclusion]
    #: The lines of `exclude` that match nothing, with the reason.
    stale: dict[int, str]
    #: Empty where a sample is not to be compared.
    digests: np.ndarray
    #: The same, but of just what must not be on both sides of validation.
    leak_digests: np.ndarray
    lengths: np.ndarray
    #: By id, the kind of fault and the particulars. A sample has at most one.
    faults: dict[int, tuple[str, str]] = field(default_factory=dict)
    rates: Counter[int] = field(default_factory=Counter)
    #: An id with each rate.
    rate_examples: dict[int, int] = field(default_factory=dict)
    tokens: int = 0
    unknown: int = 0
    speakers: set[str] = field(default_factory=set)
    lines: bytearray = field(default_factory=bytearray)

    def address(self, index: int) -> str:
        return public(self.dataset.address(int(index)))

    def add(self, fetched: Fetched) -> None:
        for index, _, cause in fetched.broken:
            self.faults[index] = "broken", _ADVICE.sub("", cause)
        inspections: list[Inspection] = fetched.value["inspections"] if fetched.value else []
        rows = self.ids.searchsorted(fetched.ids.astype(self.ids.dtype)).tolist()
        for row, index, sample in zip(rows, fetched.ids.tolist(), inspections, strict=True):
            if sample.fault:
                self.faults[index] = sample.fault
            elif sample.digest:
                self.digests[row] = sample.digest
                self.leak_digests[row] = sample.leak_digest or sample.digest
            if sample.speaker:
                self.speakers.add(sample.speaker)
            if sample.rate:
                self.rates[sample.rate] += 1
                self.rate_examples.setdefault(sample.rate, index)
            self.lengths[row] = sample.length
            self.tokens += sample.tokens
            self.unknown += sample.unknown
            self.lines += sample.lines

    def find_wrong_sizes(self) -> None:
        """`sizes` may count anything, but if most are the length of `source`, all should be."""
        if self.dataset.sizes is None:
            return
        sizes, lengths = self.dataset.sizes[self.ids], self.lengths
        if 2 * np.count_nonzero(sizes == lengths) <= len(sizes):
            return
        # A shorter one may have been cropped. A longer one can take its batch over max_tokens.
        is_cropped = (lengths < sizes) & (lengths == lengths.max())
        for row in np.flatnonzero((sizes != lengths) & (lengths >= 0) & ~is_cropped):
            particulars = f"its length is {lengths[row]}, and sizes says {sizes[row]}"
            self.faults.setdefault(int(self.ids[row]), ("wrong_length", particulars))
            self.digests[row] = self.leak_digests[row] = b""

    def find_overlap(self, valid: Survey) -> None:
        """The fault is the training copy's, so that validation stays comparable between runs."""
        known, firsts = np.unique(valid.leak_digests, return_index=True)
        if not len(known):
            return
        digests = self.leak_digests
        places = np.minimum(known.searchsorted(digests), len(known) - 1)
        for row in np.flatnonzero((known[places] == digests) & (digests != b"")):
            other = valid.address(valid.ids[firsts[places[row]]])
            particulars = f'it is also in "{valid.split}", as {other}'
            self.faults.setdefault(int(self.ids[row]), ("overlap", particulars))

    def find_duplicates(self) -> None:
        """The first of its kind is not at fault."""
        _, firsts, kinds = np.unique(self.digests, return_index=True, return_inverse=True)
        originals = firsts[kinds]
        for row in np.flatnonzero((originals != np.arange(len(kinds))) & (self.digests != b"")):
            particulars = f"it is the same as {self.address(self.ids[originals[row]])}"
            self.faults.setdefault(int(self.ids[row]), ("duplicate", particulars))

    def warnings(self, trained_on: Sequence[Survey]) -> Iterator[tuple[str, str]]:
        """The kind and text of what no one sample is to blame for."""
        if len(self.rates) > 1:
            counts = (f"{count:,} at {rate} Hz" for rate, count in self.rates.most_common())
            rarest = self.address(self.rate_examples[self.rates.most_common()[-1][0]])
            yield "mixed_rates", f"{', '.join(counts)}, such as {rarest}. All are resampled"
        if self.unknown > _MANY_UNKNOWN * self.tokens:
            share = self.unknown / self.tokens
            yield "unknown_tokens", f"{share:.0%} of all tokens are not in the dictionary"
        lines, is_shared = np.frombuffer(self.lines, np.uint64), False
        for train in trained_on if len(lines) else ():
            is_shared |= _are_among(lines, np.frombuffer(train.lines, np.uint64))
        if shared := np.count_nonzero(is_shared):
            text = f"{shared:,} of {len(lines):,} lines with {FEWEST_TOKENS} tokens or more"
            yield "shared_lines", f"{text} are also trained on"
        if heard := sorted(self.speakers & {name for own in trained_on for name in own.speakers}):
            text = f"{len(heard):,} of {len(self.speakers):,} speakers are also trained on"
            yield "shared_speakers", f"{text}, such as {heard[0]}"
        if len(self.ids) > len(self.faults) and not (self.digests != b"").any():
            yield "not_compared", "duplicates cannot be found among samples like these"


def take_survey(subtask: SubtaskSplit, split: str, workers: int, worker_type: WorkerType) -> Survey:
    """An outage ends it with an error, and blames no sample."""
    dataset = as_dataset(subtask)
    if not len(dataset):
        raise DataError(f'{subtask.key} has no samples in "{split}". Check its data.')
    excluded, stale = match_list(subtask, dataset, split)
    ids = ids_of(dataset)
    ids = ids[~np.isin(ids, list(excluded))] if excluded else ids
    digests, lengths = np.zeros(len(ids), f"S{DIGEST_BYTES}"), np.full(len(ids), -1, np.int32)
    found = Survey(subtask, split, dataset, ids, excluded, stale, digests, digests.copy(), lengths)
    with (
        blame(subtask.key),
        progress_bar(f"checking {subtask.name} {split}", len(ids), "sample") as bar,
        closing(_inspected(found, workers, worker_type)) as jobs,
    ):
        for fetched in jobs:
            found.add(fetched)
            bar.update(len(fetched.ids) + len(fetched.broken))
    found.find_wrong_sizes()
    return found


def _inspected(
    found: Survey, count: int, worker_type: WorkerType
) -> Generator[Fetched, None, None]:
    """In order of id, which is the order that archives and tables are quickest to read in."""
    name, ids, dataset = found.subtask.name, found.ids, found.dataset
    fetcher = Fetcher(_Inspector(dataset), found.subtask.mode, training=False, skips_errors=True)
    size = _INSTANT_SAMPLES_PER_JOB if dataset.load_traits.is_instant else _SAMPLES_PER_JOB
    # A dataset that draws its samples at random must not give each split the same.
    key = keys.derive("check", name, found.split)
    dataset.expect_reads(_RUN_LENGTH)
    with closing(Workers({name: fetcher}, count, worker_type)) as workers:
        chunks = (ids[at : at + size].astype(np.int64) for at in range(0, len(ids), size))
        jobs = (workers.start(name, FetchRequest(chunk, key), None) for chunk in chunks)
        ahead = workers.batches_ahead(name) or 1
        yield from (result() for result in started_ahead(jobs, ahead))


def _are_among(few: np.ndarray, many: np.ndarray) -> np.ndarray:
    known = np.unique(few)
    seen = many[known[np.minimum(known.searchsorted(many), len(known) - 1)] == many]
    return np.isin(few, seen)
