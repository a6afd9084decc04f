"""Judges files by their first bytes, where their names do not say what they are."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence

from taskdata.system.threads import Mapper

_NO_EXTENSION = re.compile(r"[^.]*|.*\.(?:\d+|[a-z]{2,4}[-_:?&=].*|[a-z]+[-_]\d.*)", re.IGNORECASE)
_TRIED = 64


def has_no_extension(name: str) -> bool:
    """True for 0001, scan.2020, a.jpg_large and news.en-00001-of-00100."""
    return bool(_NO_EXTENSION.fullmatch(name))


def passing(paths: Sequence[str], test: Callable[[str], bool], each: Mapper) -> Sequence[str]:
    """Many files are taken to be alike if a spread of them is."""
    spread = paths[:: len(paths) // _TRIED or 1]
    verdicts = list(each(test, spread))
    if len(spread) < len(paths):
        verdicts = [verdicts[0]] * len(paths) if len({*verdicts}) == 1 else [*each(test, paths)]
    return list(itertools.compress(paths, verdicts))
