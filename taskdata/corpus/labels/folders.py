"""Which of the folders around a sample is its class."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from taskdata.corpus.splits.names import is_packaging, split_of

_Folders = tuple[str, ...]


def training_folders(class_paths: Sequence[str], counts: Sequence[int]) -> list[str | None]:
    """The class of each `SplitPart.class_path`, which `counts` samples have. None for no class."""
    for side in _sides(class_paths, lambda name: False):
        names = _first_to_differ(side, lambda name: False)
        in_classes = sum(count for name, count in zip(names, counts, strict=True) if name)
        if 2 * in_classes > sum(counts):
            return names
    return [None] * len(class_paths)


def held_out_folders(
    class_paths: Sequence[str], is_class: Callable[[str], bool]
) -> list[str | None]:
    """Folders are classes here only if training has one of them."""
    for side in _sides(class_paths, is_class):
        names = _first_to_differ(side, is_class)
        if any(map(is_class, filter(None, names))):
            return names
    return [None] * len(class_paths)


def _sides(class_paths: Sequence[str], is_class: Callable[[str], bool]) -> list[list[_Folders]]:
    """Classes are in a split's folder as a rule, but may each hold their own splits."""
    above, below = (
        [tuple(filter(None, path.split("//", 1)[side].split("/"))) for path in class_paths]
        for side in (0, 1)
    )
    return [_unpackaged(side, is_class) for side in (below, above)]


def _unpackaged(paths: list[_Folders], is_class: Callable[[str], bool]) -> list[_Folders]:
    """Without folders such as images/. One that others outnumber is theirs: fold, cut, pour."""
    votes: Counter[_Folders] = Counter()
    for folder in {path[: depth + 1] for path in paths for depth in range(len(path))}:
        votes[folder[:-1]] += -1 if is_packaging(folder[-1]) else 1

    def may_be_class(path: _Folders, depth: int) -> bool:
        is_outnumbered = votes[path[:depth]] > 0 and depth + 1 == len(path)
        return is_outnumbered or not is_packaging(path[depth]) or is_class(path[depth])

    return [tuple(name for n, name in enumerate(path) if may_be_class(path, n)) for path in paths]


def _first_to_differ(paths: list[_Folders], is_class: Callable[[str], bool]) -> list[str | None]:
    while firsts := {path[0] for path in paths if path}:
        if _is_an_alphabet(paths):
            return ["/".join(path[1:]) or None for path in paths]
        are_wrappers = len(firsts) == 1 or all(split_of(f"{name}/") for name in firsts)
        if not are_wrappers or any(map(is_class, firsts)):
            break
        paths = [path[1:] for path in paths]
    return [path[0] if path else None for path in paths]


def _is_an_alphabet(paths: list[_Folders]) -> bool:
    """As in Places365's a/abbey and c/church/indoor."""
    return all(
        len(path) > 1 and len(path[0]) == 1 and path[0].isalpha() and path[1].startswith(path[0])
        for path in paths
        if path
    ) and any(path[1][1:3].isalpha() for path in paths if path)
