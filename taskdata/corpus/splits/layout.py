"""The one rule for splits: from the paths of a corpus's files to the parts of each split.

It reads nothing, so it serves folders, patterns and the insides of archives alike.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from taskdata.corpus.splits.names import (
    HELD_OUT,
    MANY,
    TEST,
    TRAIN,
    VALID,
    have_nothing_in_common,
    named_splits,
    split_of,
    splits_in,
    words_of,
)
from taskdata.errors import DataError

# Beside splits, files with such names describe them.
_ASIDES = frozenset(
    {"about", "categories", "classes", "info", "labels", "merges", "metadata", "notes", "sources"}
    | {"stats", "submission", "vocab", "vocabulary"}
)
_FOLDS = frozenset({"cv", "fold", "k", "kfold", "seed", "split"})
#: Where a folder is: at the top or below wrappers, further down, or in a train split that has
#: other splits beside it.
FolderPlace = Literal["top", "deep", "in_train"]


class SplitPart(NamedTuple):
    """Files that belong to one split for one reason. `split` is None for those in no split."""

    split: str | None
    #: A folder, which ends with a slash or is empty for the whole, or a file.
    path: str
    files: Sequence[str]
    #: Whether `path` says which split it is. The rest is trained on because nothing holds it out.
    is_named: bool = True
    #: The list that has put these files of `path` into the split, if one has.
    by: str = ""

    def class_path(self, file: str) -> str:
        """The folders around a file but for the split's own, as `ABOVE//BELOW`."""
        folder = file[: file.rfind("/") + 1]
        if not self.is_named:
            return f"//{folder}"
        if not self.path.endswith("/") or not folder.startswith(self.path):
            return f"{folder.rstrip('/')}//"
        return f"{self.path[:-1].rpartition('/')[0]}//{folder[len(self.path) :]}"


@dataclass(frozen=True)
class Layout:
    #: For messages.
    address: str
    #: Whether a file is one sample. Others hold many, and their names count as a folder's does.
    is_sample: Callable[[str], bool]
    #: The user has named the train split, so a layout with two readings is no fault.
    is_settled: bool = False

    def parts(self, paths: Sequence[str], place: FolderPlace = "top") -> list[SplitPart]:
        found = self._parts("", paths, place)
        # With nothing to hold out or leave out, a word here and there is only a class's name.
        if any(part.split != TRAIN for part in found) or (found and all(p.is_named for p in found)):
            return found
        return [SplitPart(TRAIN, "", paths, False)] if paths else []

    def _parts(self, folder: str, paths: Sequence[str], place: FolderPlace) -> list[SplitPart]:
        """Empty if no name below `folder` stands for a split."""
        children = children_of(folder, paths)
        loose = [n for n in children if not n.endswith("/") and self.is_sample(n)]
        if len(loose) == len(children):
            return _by_file_names(folder, loose)
        asides = [n for n in children if "/" not in n and is_aside(n)]
        strays = [folder + name for name in dict.fromkeys(loose + asides)]
        voters = {name: inner for name, inner in children.items() if "/" in name}
        voters |= {n: children[n] for n in sorted(children.keys() - {*voters, *loose, *asides})}
        if not voters:
            return []
        if not (found := self._among(folder, voters, place, len(loose) >= MANY)):
            # As when an archive of validation images was unpacked beside the class folders.
            splits = {split_of(name) for name in loose}
            if place != "top" or len(loose) < 2 or splits not in ({VALID}, {TEST}):
                return []
            split, rest = splits.pop(), [file for inner in voters.values() for file in inner]
            held = SplitPart(split, f"{folder}*{split}*", [folder + name for name in loose])
            return [held, SplitPart(TRAIN, folder, rest, False)]
        # One stray file is no train split.
        has_rest = len(loose) > 1 or any(part.split == TRAIN for part in found)
        if strays and has_rest and not _named_train(found):
            return [*found, SplitPart(TRAIN, folder, strays, False)]
        return [*found, *(SplitPart(None, path, [path]) for path in strays)]

    def _among(
        self, folder: str, children: dict[str, list[str]], place: FolderPlace, has_many_loose: bool
    ) -> list[SplitPart]:
        (first, *more) = children
        if not more and first.endswith("/"):
            first_split = split_of(first)
            inside: FolderPlace = "deep" if first_split == TRAIN and place == "top" else place
            found = self._parts(folder + first, children[first], inside)
            has_held_out = any(part.split in HELD_OUT for part in found)
            # Whatever a lone folder is called, it only wraps the splits that are inside it.
            if first_split is None or (
                has_held_out and (first_split == TRAIN or _named_train(found))
            ):
                return self._beside_loose(folder, found, has_many_loose)
        named = named_splits(children, trusts_any=place == "top")
        others = [name for name in children if name not in named]
        splits = set(named.values())
        if place == "in_train" and (
            len(others) >= len(named) or not splits > {TRAIN} or have_nothing_in_common(named)
        ):
            return []
        holds_out = splits > {TRAIN} or (others and splits - {TRAIN})
        if (
            place == "top"
            and holds_out
            and not self.is_settled
            and have_nothing_in_common(children)
        ):
            raise DataError(
                f"{self.address}: {listed([folder + name for name in named])} may be splits, or "
                "only happen to hold their words. Next to data, set train_subset=train to take "
                "them as splits, or train_subset=. to train on everything."
            )
        if splits == {TRAIN} and others and not self.is_settled:
            if place == "top" and len(others) < MANY:
                raise self._two_readings(folder, next(iter(named)), others)
            named, others, splits = {}, list(children), set()
        parts = [
            part
            for name, split in named.items()
            for part in self._of_split(split, folder + name, children[name])
        ]
        if TRAIN not in splits:
            return parts + self._below(folder, {n: children[n] for n in others}, bool(parts))
        folders = sum(name.endswith("/") for name in others)
        if folders >= len(named) or len(others) >= max(MANY, len(named)):
            self._require_settled(folder, next(n for n in named if named[n] == TRAIN), others)
        parts += (SplitPart(None, folder + name, children[name]) for name in others)
        return self._beside_loose(folder, parts, has_many_loose)

    def _of_split(self, split: str, path: str, files: list[str]) -> list[SplitPart]:
        is_looked_into = split == TRAIN and path.endswith("/")
        found = self._parts(path, files, "in_train") if is_looked_into else []
        return found if any(p.split in HELD_OUT for p in found) else [SplitPart(split, path, files)]

    def _below(self, folder: str, children: dict[str, list[str]], is_rest: bool) -> list[SplitPart]:
        """Each folder may have splits of its own. With `is_rest`, held-out parts stand beside."""
        parts, unsplit, with_both = [], [], []
        for name, files in children.items():
            found = self._parts(folder + name, files, "deep") if name.endswith("/") else []
            named = {part.split for part in found if part.is_named}
            with_both += [name] if TRAIN in named and not named.isdisjoint(HELD_OUT) else []
            parts += found
            unsplit += [] if found else [name]
        folds = [name for name in with_both if _FOLDS.issuperset(words_of(name) or [""])]
        if len(folds) > 1 and not self.is_settled:
            raise DataError(
                f"{self.address}: {listed([folder + name for name in folds])} may be folds, each "
                "trained on what another holds out. Point data at one, or next to data set "
                "train_subset=train to join them."
            )
        if not (parts or is_rest) or not unsplit:
            return parts
        if with_both and (train := _named_train(parts)):
            # The others may be more data, or what the splits were copied from.
            self._require_settled(folder, train.path.removeprefix(folder), unsplit)
            return [*parts, *(SplitPart(None, folder + name, children[name]) for name in unsplit)]
        return [*parts, SplitPart(TRAIN, folder, [f for n in unsplit for f in children[n]], False)]

    def _beside_loose(
        self, folder: str, parts: list[SplitPart], has_many_loose: bool
    ) -> list[SplitPart]:
        if has_many_loose and (train := _named_train(parts)):
            self._require_settled(folder, train.path.removeprefix(folder), ["loose files"])
        return parts

    def _require_settled(self, folder: str, train: str, others: Sequence[str]) -> None:
        if not self.is_settled:
            raise self._two_readings(folder, train, others)

    def _two_readings(self, folder: str, train: str, others: Sequence[str]) -> DataError:
        return DataError(
            f"{self.address}: {folder}{train} may be the train split, or no more than "
            f"{listed(others)} beside it. Next to data, set train_subset=train for the split "
            "alone, train_subset=. for everything, or name the parts as train_subset=a,b."
        )


def children_of(folder: str, paths: Iterable[str]) -> dict[str, list[str]]:
    """The paths below each name in `folder`. A folder's name ends with a slash."""
    children: dict[str, list[str]] = {}
    start = len(folder)
    for path in paths:
        children.setdefault(path[start : path.find("/", start) + 1 or None], []).append(path)
    return children


def parts_called(
    name: str, paths: Sequence[str], is_sample: Callable[[str], bool]
) -> list[SplitPart]:
    """The parts that a subset's name picks: a path, or else the topmost that are or hold it."""
    if "/" in name:
        folder = f"{name.removeprefix('./').rstrip('/')}/"
        below = [path for path in paths if path.startswith((folder, f"{folder[:-1]}."))]
        below += (path for path in paths if path == folder[:-1])
        return [SplitPart(None, folder, below)] if below else []
    end = r"(?![^\W_])" if name[-1].isdigit() else r"(?![^\W\d_])"
    holds = re.compile(rf"(?<![^\W_]){re.escape(name)}{end}", re.IGNORECASE)
    level = {"": list(paths)}
    while level:
        found = {
            (folder, child): inner
            for folder, below in level.items()
            for child, inner in children_of(folder, below).items()
            if child.endswith("/") or not is_sample(child)
        }
        exact = [at for at in found if f"{at[1].rstrip('/')}.".startswith(f"{name}.")]
        # "clean" must not bring in test-clean.
        near = (
            at
            for at in found
            if holds.search(at[1]) and splits_in(at[1]).keys() <= {TRAIN, *splits_in(f"{name}/")}
        )
        if chosen := exact or list(near):
            return [
                SplitPart(None, folder + child, found[folder, child]) for folder, child in chosen
            ]
        level = {folder + child: inner for (folder, child), inner in found.items() if "/" in child}
    return []


def listed(names: Sequence[str], most: int = 4) -> str:
    shown = [name.rstrip("/") for name in names[: most if len(names) <= most else most - 1]]
    return ", ".join(shown) + (f" and {len(names) - len(shown):,} more" * (len(names) > most))


def _named_train(parts: Iterable[SplitPart]) -> SplitPart | None:
    return next((part for part in parts if part.split == TRAIN and part.is_named), None)


def is_aside(name: str) -> bool:
    return not _ASIDES.isdisjoint(words_of(name)) and not splits_in(name)


def _by_file_names(folder: str, names: Sequence[str]) -> list[SplitPart]:
    """As in train_001.jpg and test_001.jpg. One test.wav among others is only a file."""
    files: dict[str, list[str]] = {}
    unnamed = []
    for name in names:
        if split := split_of(name):
            files.setdefault(split, []).append(folder + name)
        else:
            unnamed.append(folder + name)
            if len(unnamed) >= min(MANY, len(names) / 2):
                return []
    if TRAIN not in files or len(files) < 2:
        return []
    parts = [SplitPart(split, f"{folder}*{split}*", group) for split, group in files.items()]
    return parts + [SplitPart(None, path, [path]) for path in unnamed]
