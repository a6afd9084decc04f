"""Which split a folder's or a file's name stands for."""

from __future__ import annotations

import functools
import operator
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from taskdata.system.compression import without_suffix

TRAIN, VALID, TEST = "train", "valid", "test"
HELD_OUT = (VALID, TEST)
#: The usual word first.
SPELLINGS = {
    TRAIN: ("train", "training"),
    VALID: ("valid", "val", "validation", "dev", "development", "heldout", "holdout"),
    TEST: ("test", "testing", "eval", "evaluation", "tst", "devtest"),
}
SPLIT_OF_WORD = {word: split for split, words in SPELLINGS.items() for word in words}
#: So many names with no split word are what a folder is about, and not its odds and ends.
MANY = 10

# Words that say how data is packed, and nothing of what it shows.
_PACKAGING = frozenset(
    {"audio", "audios", "batch", "chunk", "clips", "data", "dataset", "files", "fold", "images"}
    | {"img", "imgs", "jpeg", "jpg", "part", "png", "shard", "shards", "wav", "wavs", "flac"}
)
_QUALIFIERS = _PACKAGING | {"clean", "final", "list", "of", "other", "set", "split", "text"}
# Two words written as one, as in trainval, testingset, newstest and testa.
_GLUED = {
    first + second: (first, second)
    for split in SPLIT_OF_WORD
    for first, second in (
        *((split, other) for other in (*SPLIT_OF_WORD, *_QUALIFIERS, "a", "b")),
        *((other, split) for other in (*_PACKAGING, "mini", "news")),
    )
    if first + second not in SPLIT_OF_WORD
}
# As in WHAM, in WSJ and CHiME, and in nnU-Net. Among others, most are also a language's code.
_INITIALS = (
    {"tr": TRAIN, "cv": VALID, "tt": TEST},
    {"tr": TRAIN, "dt": VALID, "et": TEST},
    {"tr": TRAIN, "ts": TEST},
)
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{3})")
_NO_LETTERS = re.compile(r"[\W\d_]+")


def words_of(name: str) -> list[str]:
    """In lower case. A folder's name ends with a slash, and a file's loses its extension."""
    if not name.endswith("/"):
        stem, _, extension = without_suffix(name).rpartition(".")
        name = stem if stem and not is_split_word(extension) else name
    words = _NO_LETTERS.sub(" ", _CAMEL_HUMP.sub(" ", name)).lower().split()
    return [part for word in words for part in _GLUED.get(word, (word,))]


def is_split_word(word: str) -> bool:
    return word.lower() in SPLIT_OF_WORD or word.lower() in _GLUED


def splits_in(name: str) -> Counter[str]:
    return Counter(SPLIT_OF_WORD[word] for word in words_of(name) if word in SPLIT_OF_WORD)


def split_of(name: str) -> str | None:
    """None without a split word, and for a name such as trainval."""
    return _one_of(splits_in(name))


def plain_split_of(name: str) -> str | None:
    """`split_of`, if the name says nothing else: as val2017 does, and test_tube does not."""
    return None if _subject(name) else split_of(name)


def splits_along(path: str) -> Iterator[str]:
    """Those that a path's steps stand for, as folders, from the top down."""
    return filter(None, (split_of(f"{step}/") for step in path.split("/")))


def first_plain_split(folders: Iterable[str]) -> str | None:
    """That of the first of these names that is plainly a split's."""
    return next(filter(None, (plain_split_of(f"{folder}/") for folder in folders)), None)


def is_packaging(folder: str) -> bool:
    """As images/ and part-01/ are."""
    words = words_of(f"{folder}/")
    return bool(words) and _PACKAGING.issuperset(words)


def named_splits(names: Collection[str], trusts_any: bool) -> dict[str, str]:
    """The split of each of a folder's names that stands for one, judged by the names beside it.

    With `trusts_any`, names that all have the same split's word count even if they say more.
    """
    if by_initials := _by_initials(names):
        return by_initials
    found = {name: splits_in(name) for name in names}
    shared = functools.reduce(operator.and_, found.values())
    if all(
        counts - shared for counts in found.values()
    ):  # As in dev_corpus_train and dev_corpus_test.
        found = {name: counts - shared for name, counts in found.items()}
    named = {name: split for name, counts in found.items() if (split := _one_of(counts))}
    if not named or (len(named) == len(names) and (trusts_any or len({*named.values()}) > 1)):
        return named
    subjects = {name: _subject(name) for name in names}
    rivals: dict[tuple[str, ...], set[str | None]] = {}
    for name, subject in subjects.items():
        rivals.setdefault(subject, set()).add(named.get(name))
    # A name is sure if it says nothing else, or if another differs from it only in the split.
    sure = {
        n: split for n, split in named.items() if not subjects[n] or len(rivals[subjects[n]]) > 1
    }
    others = len(names) - len(named)
    is_a_series = len(named) > others > 0 and len({_opening(name) for name in named}) == 1
    return named if is_a_series or (sure and others < MANY) else sure


def _by_initials(names: Collection[str]) -> dict[str, str]:
    """Only if each name has one of a set, and all of the set are there."""
    for splits in _INITIALS:
        found = {}
        for name in names:
            if len(initials := splits.keys() & words_of(name)) != 1:
                break
            found[name] = splits[initials.pop()]
        if len(found) == len(names) and {*found.values()} == {*splits.values()}:
            return found
    return {}


def _one_of(splits: Collection[str]) -> str | None:
    if TRAIN in splits:
        return TRAIN if len(splits) == 1 else None
    return TEST if TEST in splits else VALID if splits else None


def _subject(name: str) -> tuple[str, ...]:
    return tuple(w for w in words_of(name) if w not in SPLIT_OF_WORD and w not in _QUALIFIERS)


def have_nothing_in_common(names: Collection[str]) -> bool:
    """Whether each has a subject of its own, as bullet_train and test_tube have."""
    subjects = [{word for word in _subject(name) if len(word) > 2} for name in names]
    return all(subjects) and len(set().union(*subjects)) == sum(map(len, subjects))


def _opening(name: str) -> Sequence[str]:
    """The words before the split's."""
    words = words_of(name)
    return tuple(words[: next(n for n, word in enumerate(words) if word in SPLIT_OF_WORD)])
