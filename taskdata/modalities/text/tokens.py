"""A split's tokens: mapped as they are, or binarised first."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from taskdata.corpus.index import cached_index
from taskdata.errors import DataError
from taskdata.modalities.text.binarised import TokenFile
from taskdata.modalities.text.corpus import Binarised
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.modalities.text.raw import binarise
from taskdata.modalities.text.sources import TextSource

_TOKENS_AT_ONCE = 1 << 24


class Tokens(NamedTuple):
    address: str
    file: TokenFile
    #: None for text that came binarised.
    source: TextSource | None

    def lines(self, dictionary: Dictionary) -> Iterator[str]:
        if self.source:
            yield from self.source.lines()
            return
        start, symbols, eos = 0, dictionary.symbols, dictionary.eos()
        for length in map(int, self.file.line_lengths):
            ids = self.file.read(start, start + length).tolist()
            # An id past the dictionary is reported when its sample is loaded.
            yield " ".join(symbols[index % len(symbols)] for index in ids if index != eos)
            start += length


def open_tokens(parts: Sequence[TextSource | Binarised], dictionary: Dictionary) -> list[Tokens]:
    found = []
    for part in parts:
        if not isinstance(part, Binarised):
            found.append(Tokens(part.address, binarise(part, dictionary), part))
            continue
        files = [Tokens(address, file, None) for address, file in part.files()]
        if part.raw and (fault := _difference(part, part.raw, files, dictionary)):
            raise DataError(
                f"{part.raw.address} and {part.address} differ: {fault}. Binarise the text again "
                'with "taskdata prepare text", or point data at the one that is meant.'
            )
        found += files
    return found


def _difference(
    part: Binarised, raw: TextSource, files: Sequence[Tokens], dictionary: Dictionary
) -> str:
    """Empty if the raw text may be what was binarised, be it with another tokenizer."""

    def count(draft: Path) -> dict[str, Any]:
        return {"lines": sum(1 for _ in raw.lines())}

    lines = cached_index("lines", raw.identity, count).facts["lines"]
    binarised_lines = sum(len(own.file.line_lengths) for own in files)
    if lines != binarised_lines:
        return f"they have {lines:,} and {binarised_lines:,} lines"
    paths = [part.store.local_path(address) for address in (raw.address, part.address)]
    text_time, index_time = (os.stat(path).st_mtime if path else 0 for path in paths)
    if text_time <= index_time:
        return ""

    def compare(draft: Path) -> dict[str, Any]:
        tokens, start = binarise(raw, dictionary), 0
        for own in (own.file for own in files):
            for at in range(0, len(own), _TOKENS_AT_ONCE):
                piece = own.read(at, at + _TOKENS_AT_ONCE)
                if not np.array_equal(piece, tokens.read(start, start := start + len(piece))):
                    return {"is_same": False}
        return {"is_same": start == len(tokens)}

    identity = [
        *raw.identity,
        *(own.file.identity() for own in files),
        dictionary.encoding_identity(),
    ]
    is_same = cached_index("compared", identity, compare).facts["is_same"]
    return "" if is_same else "the text is newer, and gives other tokens"
