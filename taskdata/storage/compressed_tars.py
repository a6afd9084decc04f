"""A compressed tar has no place to seek to, so it is refused."""

from __future__ import annotations

import re
import shlex

from taskdata.errors import DataError

COMPRESSED_TAR = re.compile(r"\.t(?:ar\.)?(gz|bz2|xz|zst)$", re.IGNORECASE)
_UNPACKERS = {"gz": "gzip", "bz2": "bzip2", "xz": "xz", "zst": "zstd"}


def refuse_compressed(address: str, suffix: str) -> DataError:
    name = address.rpartition("/")[2] if "://" in address else address
    plain = COMPRESSED_TAR.sub(".tar", name)
    plain = plain if plain != name else f"{name.removesuffix('.tar')}-plain.tar"
    return DataError(
        f"{address} is compressed, so its files cannot be read one by one. Point data at the "
        f"result of: {_UNPACKERS[suffix]} -dc < {shlex.quote(name)} > {shlex.quote(plain)}"
    )
