"""What a resume compares of binarised text, whose fingerprint covers only pieces of it."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from taskdata.corpus.digests import Digests, digest_of
from taskdata.corpus.index import cached_index
from taskdata.modalities.text.binarised import TokenFile

#: Reading this much takes a fraction of a second, once for each version of the files.
MAX_BYTES_DIGESTED = 1 << 28


def token_digests(files: Sequence[TokenFile]) -> Digests:
    """Of all line lengths, and of all tokens unless there are too many."""
    if not files:
        return {}
    is_small = sum(own.tokens.nbytes for own in files) <= MAX_BYTES_DIGESTED

    def build(draft: Path) -> dict[str, Any]:
        found = digest_of("lines", "", _checksums(own.line_lengths for own in files))
        if is_small:
            types = " ".join(own.dtype.str for own in files)
            found |= digest_of("tokens", types, _checksums(own.read(0, len(own)) for own in files))
        return found

    return cached_index("digests", [*(own.identity() for own in files), is_small], build).facts


def _checksums(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.array([zlib.crc32(own.data) for own in arrays], "<u4")
