"""A shard for each class: cat.tar beside dog.tar stands for the folder cat/."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from taskdata.addresses import without_extension
from taskdata.corpus.formats.base import ShardFile
from taskdata.corpus.splits.names import (
    HELD_OUT,
    SPLIT_OF_WORD,
    is_packaging,
    split_of,
    words_of,
)
from taskdata.corpus.splits.subsets import Subsets

_HASH = re.compile(r"(?<![^\W_])(?=[a-f]*\d)[0-9a-f]+(?![^\W_])", re.IGNORECASE)
# The command `split` counts so: xaa, xab, or corpus-aa, corpus-ab.
_FIRST_BY_LETTERS = re.compile(r"x?a{2,}")
_SPLIT_WORD = re.compile(rf"(?:^|[\W_])(?:{'|'.join(SPLIT_OF_WORD)})(?![^\W_])", re.IGNORECASE)
_SYNSET = re.compile(r"n(?:0[1-9]|1[0-5])\d{6}")  # WordNet's nouns, as ImageNet has them.


def class_paths(shards: Sequence[ShardFile], subsets: Subsets) -> list[str]:
    """Of shards that have no folders inside: each one's own, and its name if that is a class."""
    around, paths = [shard.class_path for shard in shards], [shard.path for shard in shards]
    stems = list(map(stem_of, paths))
    # Folders that differ are the classes already, and a subset's name never becomes one.
    are_subsets = not (subsets.names - SPLIT_OF_WORD.keys()).isdisjoint(stems)
    if len({*around}) > 1 or are_subsets:
        return around
    # cat_train.tar stands for train/cat.tar, where there is a cat_val.tar or the like.
    splits = {split_of(f"{stem}/") for stem in stems}
    if len(splits) == 1 and (split := splits.pop()) and shards[0].beside:
        stems = [_SPLIT_WORD.sub("", stem).strip("-_. ") for stem in stems]
        paths = [f"{split}/{stem}.tar" for stem in stems]
    if not are_named_for_classes(paths):
        return around
    return [f"{around[0]}{stem}/" for stem in stems]


def are_named_for_classes(paths: Sequence[str]) -> bool:
    """Whether most of these shards' names say what is in them, and not which of a series it is."""
    stems = set(map(stem_of, paths))
    # Training on one class is no use, but a held-out split may well lack the others.
    if len(stems) < 2 and split_of(paths[0].rpartition("/")[0] + "/") not in HELD_OUT:
        return False
    subjects = Counter(map(_subject, stems))
    if any(subject and _FIRST_BY_LETTERS.fullmatch(subject[-1]) for subject in subjects):
        return False
    return 2 * sum(count == 1 for subject, count in subjects.items() if subject) > len(stems)


def stem_of(path: str) -> str:
    return without_extension(path.rpartition("/")[2])


def _subject(stem: str) -> tuple[str, ...]:
    """Its words without what counts. Empty if it speaks of a split, or of how data is packed."""
    if _SYNSET.fullmatch(stem):
        return (stem,)
    words = words_of(f"{_HASH.sub(' ', stem)}/")
    if any(word in SPLIT_OF_WORD or is_packaging(word) for word in words):
        return ()
    # In many scripts, one character is a word.
    return tuple(word for word in words if len(word) > 1 or not word.isascii())
