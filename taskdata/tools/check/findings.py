"""What shows only when samples are compared with each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from taskdata.tools.check.examiners import FEWEST_TOKENS
from taskdata.tools.check.survey import Survey

_MANY_UNKNOWN = 0.1


def find_wrong_sizes(survey: Survey) -> None:
    """A plugin's `sizes` may count anything. If most are the length of `source`, all should be."""
    if survey.dataset.sizes is None:
        return
    sizes, lengths = survey.dataset.sizes[survey.ids], survey.lengths
    if 2 * np.count_nonzero(sizes == lengths) <= len(sizes):
        return
    # A shorter one may have been cropped. A longer one can take its batch over max_tokens.
    is_cropped = (lengths < sizes) & (lengths == lengths.max())
    for row in np.flatnonzero((sizes != lengths) & (lengths >= 0) & ~is_cropped):
        particulars = f"its length is {lengths[row]}, and sizes says {sizes[row]}"
        survey.faults.setdefault(int(survey.ids[row]), ("wrong_length", particulars))
        survey.digests[row] = b""


def find_overlap(train: Survey, valid: Survey) -> None:
    """The fault is the training copy's, so that validation stays comparable between runs."""
    known, firsts = np.unique(valid.digests, return_index=True)
    if not len(known):
        return
    places = np.minimum(known.searchsorted(train.digests), len(known) - 1)
    for row in np.flatnonzero((known[places] == train.digests) & (train.digests != b"")):
        other = valid.address(valid.ids[firsts[places[row]]])
        particulars = f'it is also in "{valid.split}", as {other}'
        train.faults.setdefault(int(train.ids[row]), ("overlap", particulars))


def find_duplicates(survey: Survey) -> None:
    """The first of its kind is not at fault."""
    _, firsts, kinds = np.unique(survey.digests, return_index=True, return_inverse=True)
    originals = firsts[kinds]
    for row in np.flatnonzero((originals != np.arange(len(kinds))) & (survey.digests != b"")):
        particulars = f"it is the same as {survey.address(survey.ids[originals[row]])}"
        survey.faults.setdefault(int(survey.ids[row]), ("duplicate", particulars))


def warnings_about(survey: Survey, trained_on: Sequence[Survey]) -> Iterator[tuple[str, str]]:
    """The kind and text of what no one sample is to blame for."""
    if len(survey.rates) > 1:
        counts = (f"{count:,} at {rate} Hz" for rate, count in survey.rates.most_common())
        rarest = survey.address(survey.rate_examples[survey.rates.most_common()[-1][0]])
        yield "mixed_rates", f"{', '.join(counts)}, such as {rarest}. All are resampled"
    if survey.unknown > _MANY_UNKNOWN * survey.tokens:
        share = survey.unknown / survey.tokens
        yield "unknown_tokens", f"{share:.0%} of all tokens are not in the dictionary"
    lines, is_shared = np.frombuffer(survey.lines, np.uint64), False
    for train in trained_on if len(lines) else ():
        is_shared |= _are_among(lines, np.frombuffer(train.lines, np.uint64))
    if shared := np.count_nonzero(is_shared):
        text = f"{shared:,} of {len(lines):,} lines with {FEWEST_TOKENS} tokens or more"
        yield "shared_lines", f"{text} are also trained on"
    if len(survey.ids) > len(survey.faults) and not (survey.digests != b"").any():
        yield "not_compared", "duplicates cannot be found among samples like these"


def _are_among(few: np.ndarray, many: np.ndarray) -> np.ndarray:
    known = np.unique(few)
    seen = many[known[np.minimum(known.searchsorted(many), len(known) - 1)] == many]
    return np.isin(few, seen)
