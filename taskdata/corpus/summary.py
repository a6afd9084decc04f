"""What was understood of a split, in one line, and the errors for one that is not there."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, fields

import numpy as np

from taskdata.corpus.classes import NO_CLASS, Classes
from taskdata.corpus.config import CorpusConfig
from taskdata.corpus.splits.layout import SplitPart, listed
from taskdata.corpus.splits.names import HELD_OUT, SPLIT_OF_WORD, TEST, TRAIN, VALID, words_of
from taskdata.corpus.splits.subsets import Selection, Subsets
from taskdata.errors import ConfigError, DataError, MissingSplitError, printable
from taskdata.system.wording import count_of


@dataclass
class Summary:
    """Plain lists, so that an index can keep it."""

    #: Those of the wanted subset's names that were found.
    found: list[str] = field(default_factory=list)
    formats: list[str] = field(default_factory=list)
    #: The parts of this split, those of the others, and those of none.
    parts: list[str] = field(default_factory=list)
    valid: list[str] = field(default_factory=list)
    test: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    #: How many files hold no samples, with an example, for each place that has some.
    other_files: list[tuple[int, str]] = field(default_factory=list)
    #: The same, where columns were read from such files.
    beside: list[tuple[int, str]] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        selection: Selection,
        prefix: str = "",
        unopened: Collection[str] = (),
        others: Sequence[str] = (),
    ) -> Summary:
        """`prefix` names what the paths start from. `unopened` archives may hold any split."""
        chosen = [part for parts in selection.chosen.values() for part in parts if part.files]
        taken = selection.files()

        def names(parts: Iterable[SplitPart]) -> list[str]:
            return [
                name for part in parts if (name := f"{prefix}/{part.by or part.path}".strip("/"))
            ]

        def left(*splits: str | None) -> list[str]:
            in_splits = (part for part in selection.parts if part.split in splits)
            return names(part for part in in_splits if not any(map(taken.__contains__, part.files)))

        found = [
            name
            for name, parts in selection.chosen.items()
            if any(not p.files or any(file not in unopened for file in p.files) for p in parts)
        ]
        other_files = [(len(others), min(others))] if others else []
        unused = left(None, TRAIN)
        return cls(found, [], names(chosen), left(VALID), left(TEST), unused, other_files)

    def add(self, other: Summary) -> None:
        for member in fields(self):
            joined = [*getattr(self, member.name), *getattr(other, member.name)]
            setattr(
                self,
                member.name,
                joined if member.name in ("other_files", "beside") else [*dict.fromkeys(joined)],
            )

    def require(self, cfg: CorpusConfig, subsets: Subsets, address: str) -> None:
        """Refuses a subset that is not all there, or a share beside a validation split."""
        missing = next((name for name in subsets.names if name not in self.found), None)
        if subsets.is_train and missing == TRAIN and (held := self.valid + self.test):
            words = (word for word in words_of(f"{held[0]}/") if word in SPLIT_OF_WORD)
            raise DataError(
                f"{address} has no train split, only held-out data: {listed(held)}. Name what to "
                f"train on, as train_subset={next(words, VALID)}, or take everything "
                "with train_subset=."
            )
        if subsets.is_train and (missing or not subsets.names):
            raise DataError(f'{address} has no "{missing or ""}" split. Check train_subset.')
        if missing and self.found:
            raise DataError(f'{address} has no "{missing}" split. Check its name.')
        if missing or not subsets.names:
            is_valid = subsets.wanted == subsets.valid
            advice = "Set valid_fraction to hold out a share." if is_valid else "Check its name."
            raise MissingSplitError(f'{address} has no "{subsets.wanted}" split. {advice}')
        held_out = self.test if SPLIT_OF_WORD.get(subsets.valid) == TEST else self.valid
        if cfg.valid_fraction and subsets.is_train and held_out:
            raise ConfigError(
                f"valid_fraction is set, but there is {listed(held_out)} in {address}. "
                "Remove one of the two."
            )


@dataclass(frozen=True)
class SplitReport:
    """What a dataset keeps, to say what it has made of its data."""

    summary: Summary
    classes: Classes
    valid_fraction: float
    is_train: bool

    def line(self, count: int, labels: np.ndarray | None, dropped: Sequence[str]) -> str:
        """`dropped` is what the dataset itself has left out."""
        summary = self.summary
        text = f"{count_of(count, 'sample')}{self._classes(labels)}"
        text += f", from {' and '.join(summary.formats)}"
        text += f": {listed(summary.parts, 6)}." if summary.parts else "."
        held = [
            f"{listed(names)} ({split})" for split in HELD_OUT if (names := getattr(summary, split))
        ]
        if self.valid_fraction:
            held.insert(0, f"{self.valid_fraction:.3g} of it (valid)")
        left_out = (
            [f"{listed(summary.unused)} (in no split)"] if summary.unused and self.is_train else []
        )
        left_out += _counted(summary.other_files)
        text += f" Held out: {'; '.join(held)}." if held and self.is_train else ""
        text += "".join(f" Beside them: {files}." for files in _counted(summary.beside))
        text += f" Left out: {'; '.join([*dropped, *left_out]) or 'nothing'}."
        return printable(text)

    def _classes(self, labels: np.ndarray | None) -> str:
        names, remark = self.classes.names, self.classes.remark
        if labels is None:
            return " with no classes" + f" ({remark})" * bool(remark)
        text = f" in {count_of(len(names), 'class')}" if names else " with labels"
        in_none = np.count_nonzero(labels == NO_CLASS)
        return text + f" ({in_none:,} in none)" * bool(in_none)


def _counted(files: Sequence[tuple[int, str]]) -> list[str]:
    if not (count := sum(count for count, _ in files)):
        return []
    example = min(example for _, example in files)
    return [
        f"{count:,} other files, such as {example}" if count > 1 else f"1 other file, {example}"
    ]
