"""Counts the broken samples that `on_error: skip` leaves out."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from taskdata.errors import DataError, SampleError
from taskdata.loading.fetcher import BrokenSample, Fetched, Job

logger = logging.getLogger(__name__)

_LOGGED = 10


class TooManyErrors(DataError):
    pass


@dataclass
class SkippedSamples:
    """A sample counts once, however many epochs or echoes meet it."""

    max_errors: int
    records: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict)
    on_new: Callable[[dict[str, Any]], None] | None = None

    def first_readable(self, subtask: str, batch: Fetched, others: Iterable[Job]) -> Fetched:
        """The batch or, if nothing is left of it, one of the others. Counts what is broken."""
        for tried in itertools.chain([batch], (wait() for wait in others)):
            self._add(subtask, tried.broken)
            if len(tried.ids):
                return tried
        _, address, cause = batch.broken[0]
        raise SampleError(f"{address}: {cause}. No other sample can be read either.")

    def _add(self, subtask: str, broken: Iterable[BrokenSample]) -> None:
        for index, address, cause in broken:
            if (subtask, address) not in self.records:
                record = {"subtask": subtask, "id": index, "address": address, "cause": cause}
                self.records[subtask, address] = record
                if self.on_new:
                    self.on_new(record)
                if len(self.records) <= _LOGGED:
                    last = ". No more are logged" if len(self.records) == _LOGGED else ""
                    logger.warning("%s: skipped %s: %s%s", subtask, address, cause, last)
            if len(self.records) > self.max_errors:
                raise TooManyErrors(
                    f"{len(self.records)} samples are broken, over dataset.max_errors "
                    f"({self.max_errors}). The last is {address}: {cause}. Mend them, or raise it. "
                    '"taskdata check" finds them all.'
                )
