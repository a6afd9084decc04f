"""Reads every sample of one sub-task's split, and keeps what is needed to judge it."""

from __future__ import annotations

import itertools
import re
from collections import Counter, deque
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from taskdata import keys
from taskdata.config.groups import WorkerType
from taskdata.errors import DataError, blame
from taskdata.loading.dataset import Dataset
from taskdata.loading.fetcher import Fetched, Fetcher, FetchRequest
from taskdata.loading.workers.pool import REMOTE_THREADS_PER_WORKER, Workers
from taskdata.tasks.exclusions import Exclusion
from taskdata.tasks.subtask_split import SubtaskSplit, as_dataset, match_list
from taskdata.tools.check.examiners import DIGEST_BYTES, Measured, TextExaminer, examiner_for
from taskdata.urls import public

_SAMPLES_PER_JOB, _BLOCKS_PER_JOB = 16, 256
_RUN_LENGTH = 1000
_ADVICE = re.compile(r"\. Mend the file or remove it$")


@dataclass
class Survey:
    """The arrays have a row for each of `ids`."""

    part: SubtaskSplit
    split: str
    dataset: Dataset
    ids: np.ndarray
    excluded: dict[int, Exclusion]
    #: The lines of `exclude` that match nothing, with the reason.
    stale: dict[int, str]
    #: Empty where a sample is not to be compared.
    digests: np.ndarray
    lengths: np.ndarray
    #: By id, the kind of fault and the particulars. A sample has at most one.
    faults: dict[int, tuple[str, str]] = field(default_factory=dict)
    rates: Counter[int] = field(default_factory=Counter)
    #: An id with each rate.
    rate_examples: dict[int, int] = field(default_factory=dict)
    tokens: int = 0
    unknown: int = 0
    lines: bytearray = field(default_factory=bytearray)

    def address(self, index: int) -> str:
        return public(self.dataset.address(int(index)))

    def add(self, made: Fetched) -> None:
        for index, _, cause in made.broken:
            self.faults[index] = "broken", _ADVICE.sub("", cause)
        measured: list[Measured] = made.value["measured"] if made.value else []
        rows = self.ids.searchsorted(made.ids.astype(self.ids.dtype)).tolist()
        for row, index, sample in zip(rows, made.ids.tolist(), measured, strict=True):
            if sample.fault:
                self.faults[index] = sample.fault
            elif sample.digest:
                self.digests[row] = sample.digest
            if sample.rate:
                self.rates[sample.rate] += 1
                self.rate_examples.setdefault(sample.rate, index)
            self.lengths[row] = sample.length
            self.tokens += sample.tokens
            self.unknown += sample.unknown
            self.lines += sample.lines


def survey(part: SubtaskSplit, split: str, workers: int, worker_type: WorkerType) -> Survey:
    """An outage ends it with an error, and blames no sample."""
    dataset = as_dataset(part)
    if not len(dataset):
        raise DataError(f'{part.key} has no samples in "{split}". Check its data.')
    excluded, stale = match_list(part, dataset, split)
    ids = np.arange(len(dataset), dtype=np.uint32) if dataset.ids is None else dataset.ids
    ids = ids[~np.isin(ids, list(excluded))] if excluded else ids
    digests, lengths = np.zeros(len(ids), f"S{DIGEST_BYTES}"), np.full(len(ids), -1, np.int32)
    found = Survey(part, split, dataset, ids, excluded, stale, digests, lengths)
    label = f"checking {part.name} {split}"
    with (
        blame(part.key),
        tqdm(None, label, len(ids), unit="sample", delay=1, disable=None, leave=False) as bar,
        closing(_examined(found, workers, worker_type)) as jobs,
    ):
        for made in jobs:
            found.add(made)
            bar.update(len(made.ids) + len(made.broken))
    return found


def _examined(found: Survey, count: int, worker_type: WorkerType) -> Generator[Fetched, None, None]:
    """In order of id, which is the order that archives and tables are quickest to read in."""
    name, ids, examiner = found.part.name, found.ids, examiner_for(found.dataset)
    fetcher = Fetcher(examiner, found.part.mode, training=False, skips_errors=True)
    size = _BLOCKS_PER_JOB if isinstance(examiner, TextExaminer) else _SAMPLES_PER_JOB
    # A dataset that draws its samples at random must not give each split the same.
    key = keys.derive("check", name, found.split)
    found.dataset.expect_runs(_RUN_LENGTH)
    with closing(Workers({name: fetcher}, count, worker_type)) as workers:
        orders = (
            FetchRequest(ids[at : at + size].astype(np.int64), key)
            for at in range(0, len(ids), size)
        )
        started = (workers.start(name, order, None) for order in orders)
        ahead = count * (REMOTE_THREADS_PER_WORKER if workers.waits_for(name) else 2)
        running = deque(itertools.islice(started, ahead))
        while running:
            yield running.popleft()()
            running.extend(itertools.islice(started, 1))
