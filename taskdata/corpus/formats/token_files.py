"""Which of a listing's files are foreign tokens: Megatron's, or flat ones such as nanoGPT's.

Unlike fairseq's, their ids are a tokenizer's own, and they come with no dictionary.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial

import numpy as np

from taskdata.corpus.formats.base import BaseFormat, Listing
from taskdata.corpus.formats.text import is_binarised
from taskdata.corpus.formats.token_headers import (
    OPENING_BYTES,
    NotTokens,
    bare_type,
    flat_header,
    is_megatrons,
)
from taskdata.corpus.index import cached_index
from taskdata.corpus.probing import filter_alike
from taskdata.corpus.splits.names import plain_split_of, splits_in
from taskdata.errors import DataError, reading

FLAT_EXTENSIONS = (".bin", ".npy")
_ABOUT_TOKENS = re.compile(
    r"(?<![a-z])(?:idx|index|indices|offsets?|lengths?|lens|sizes|labels?|masks?)[^a-z]*\.\w+$",
    re.IGNORECASE,
)


def claim_foreign_tokens(
    listing: Listing, format_: BaseFormat, wants_columns: bool, has_type: bool
) -> list[str]:
    """Their paths. Raw text among them loses its claim: it is what they were made from.

    `has_type` says that the config gives the type of their ids.
    """
    _claim_indexes_of_named_files(listing, format_)
    if indexes := list(filter(is_binarised, listing.claimed())):
        each = listing.location.store.each
        found = list(filter_alike(indexes, partial(_is_megatrons, listing), each))
    else:
        found = _flat_files(listing, format_, wants_columns, has_type)
    if found:
        listing.claims = dict.fromkeys([*indexes, *found], format_)
    return found


def _claim_indexes_of_named_files(listing: Listing, format_: BaseFormat) -> None:
    """A `.bin` that `data` names stands for its pair."""
    location = listing.location
    if location.matched is None:
        return
    indexes = [f"{path[:-4]}.idx" for path in listing.files if path.endswith(".bin")]
    indexes = [path for path in indexes if path not in listing.files]
    entries = location.store.each(location.store.look_for, list(map(location.address, indexes)))
    for path, entry in zip(indexes, entries, strict=True):
        if entry:
            listing.files[path], listing.claims[path] = entry._replace(name=path), format_


def _flat_files(
    listing: Listing, format_: BaseFormat, wants_columns: bool, has_type: bool
) -> list[str]:
    location, each = listing.location, listing.location.store.each
    own = [*listing.unclaimed(), *(p for p, owner in listing.claims.items() if owner is format_)]
    named = [path for path in own if path.endswith(FLAT_EXTENSIONS)]
    if location.is_one_file or not named:
        return named
    flat = [path for path in named if not _ABOUT_TOKENS.search(path)]
    if others := listing.claims.keys() - named:

        def are_made_from_others(paths: Sequence[str]) -> bool:
            folders = tuple({path[: path.rfind("/") + 1] for path in paths})
            return all(_may_be_a_source(path, folders) for path in others)

        # Text that has splits or folders of its own is a corpus, whatever lies beside it.
        if wants_columns or not are_made_from_others(flat):
            return []
        is_sure = partial(_is_surely_tokens, listing, has_type)
        if not are_made_from_others(filter_alike(flat, is_sure, each)):
            return []
    found = list(filter_alike(flat, partial(_may_be_tokens, listing), each))
    # If a pattern matches nothing else, they were meant, and opening one says what is wrong.
    return found or (named if location.matched else [])


def _may_be_a_source(path: str, folders: tuple[str, ...]) -> bool:
    """Of the tokens in these folders. Dolma lists the documents of a shard in a `.csv.gz`."""
    *above, name = path.split("/")
    has_split = splits_in(name) or any(splits_in(f"{folder}/") for folder in above)
    return path.startswith(folders) and (not has_split or name.endswith(".csv.gz"))


def _is_megatrons(listing: Listing, path: str) -> bool:
    return is_megatrons(_opening(listing, path), listing.files[path].size)


def _may_be_tokens(listing: Listing, path: str) -> bool:
    opening = _opening(listing, path)
    try:
        flat_header(opening, path)
    except DataError as error:  # A damaged shard is not left out: opening it says what is wrong.
        return not isinstance(error, NotTokens)
    return True


def _is_surely_tokens(listing: Listing, has_type: bool, path: str) -> bool:
    """Beside text, a NumPy array is more likely to be its labels, and a `.bin` to be anything."""
    is_npy, size = path.endswith(".npy"), listing.files[path].size
    try:
        opening = _opening(listing, path)
        if flat_header(opening, path):
            return not is_npy
        if not size or not (is_npy or plain_split_of(path.rpartition("/")[2])):
            return False
        return (
            has_type
            or not size % bare_type(np.frombuffer(opening, "u1"), size, None, path).itemsize
        )
    except DataError:
        return False


def _opening(listing: Listing, path: str) -> bytes:
    """A remote one is cached, so that a later start fetches nothing."""
    store, address = listing.location.store, listing.location.address(path)
    if not (entry := listing.files[path]).size:  # As a dead link has.
        return b""

    def read() -> bytes:
        with reading(address), store.open_sized(address, entry.size, OPENING_BYTES) as file:
            return file.read(OPENING_BYTES)

    if not store.is_remote:
        return read()
    identity = [store.identity(address), store.version(entry)]
    index = cached_index("opening", identity, lambda draft: {"bytes": read().hex()})
    return bytes.fromhex(index.facts["bytes"])
