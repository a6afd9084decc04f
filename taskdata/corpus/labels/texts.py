"""What the text of a label is: a name, a number, a gap, or no class at all."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from decimal import Decimal

_NUMBER = re.compile(r"[-+]?\d{1,18}(?:\.\d{0,30})?(?:[eE][-+]?\d\d?)?")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?:[.,]\d{3})+")
_THREE_DECIMALS = re.compile(r"-?\d+\.\d{3}")
# "none" is a usual name of a class, so it is a gap only among numbers.
_GAP = re.compile(r"(?i:nan|n/a|<na>|null|#n/a|#[a-z/0]+[!?])|NA|NaT|")
_GAP_AMONG_NUMBERS = re.compile(r"na|none|-?inf|#.+|[-?.]", re.IGNORECASE)
_FULL_STOP = re.compile(r"(?<=[^\W\d]{3})\.$")
# Scripts without spaces have a word in about two characters.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{1,2}|[^\s_]+(?:_\S*)?")
_WORDS_IF_UNIQUE, _WORDS_IF_REPEATED = 3, 9


def plain(text: str) -> str:
    """One form for all that look the same."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def folded(text: str) -> str:
    """The same for all spellings of a class. A single letter's case is what it is about."""
    text = _FULL_STOP.sub("", plain(text))
    return text if len(text) == 1 else text.casefold()


def whole_number(text: str) -> int | None:
    """Spreadsheets, pandas and NumPy write 3 as 3.0 or 3.000e+00."""
    if not _NUMBER.fullmatch(text := plain(text)):
        return None
    number = Decimal(text)
    return int(number) if number == int(number) and abs(number) < 2**63 else None


def is_gap(text: str, among_numbers: bool) -> bool:
    text = plain(text)
    return bool(_GAP.fullmatch(text) or (among_numbers and _GAP_AMONG_NUMBERS.fullmatch(text)))


def may_have_thousands(texts: Counter[str]) -> str | None:
    """The first such as 12.000, unless all have three decimals as it does."""
    if all(map(_THREE_DECIMALS.fullmatch, texts)):
        return None
    return next((text for text in texts if _GROUPED.fullmatch(text)), None)


def are_scores(texts: Counter[str]) -> bool:
    return all(map(_NUMBER.fullmatch, texts)) and None in map(whole_number, texts)


def are_sentences(texts: Counter[str]) -> bool:
    """Transcripts and captions. A class's name is short, or at least comes again and again."""
    words = sum(len(_WORD.findall(text)) * count for text, count in texts.items())
    least = _WORDS_IF_UNIQUE if 2 * len(texts) > texts.total() else _WORDS_IF_REPEATED
    return words >= least * texts.total()
