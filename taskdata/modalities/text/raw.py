"""Raw text, split at white space and binarised into the cache on first use."""

from __future__ import annotations

import array
import hashlib
import itertools
import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from taskdata.encodings import read_lines, read_text
from taskdata.errors import DataError, summarise
from taskdata.modalities.splits import Split
from taskdata.modalities.text.binarised import TokenFile, token_type, write_idx
from taskdata.modalities.text.dictionary import EOS, UNK, Dictionary, dictionary_lines
from taskdata.storage.base import child
from taskdata.storage.folders import extension_of, list_folder, require_files
from taskdata.storage.index_cache import cached_index

logger = logging.getLogger(__name__)

EXTENSIONS = frozenset({".txt"})
DICTIONARY_FILE = "dict.txt"
# Read as plain text, their markup would be trained on.
_NOT_PLAIN = frozenset({".bin", ".csv", ".gz", ".json", ".jsonl", ".parquet", ".tsv", ".zip"})
_MANY_UNKNOWN = 0.2


class RawText:
    """One file, or the `.txt` files below a folder in order of path."""

    def __init__(self, where: Split) -> None:
        self._storage = where.storage
        self.address = where.address
        if where.is_folder:
            listing = list_folder(where.storage, where.address, EXTENSIONS)
            listing.files[:] = [file for file in listing.files if file.name != DICTIONARY_FILE]
            require_files(listing, where.address, "text", EXTENSIONS)
            self._files = {child(where.address, file.name): file for file in listing.files}
            if others := listing.other_files:
                logger.info(
                    "%s: passed over %d other files, such as %s",
                    *(where.address, len(others), min(others)),
                )
        elif extension_of(where.address) in _NOT_PLAIN:
            raise DataError(f"{where.address} is not plain text. Put its text into a .txt file.")
        else:
            entry = where.storage.stat(where.address)
            assert entry is not None
            self._files = {where.address: entry}
        self._identity = [where.storage.identity(where.address), *self._files.values()]

    def dictionary(self, max_words: int | None) -> Dictionary:
        def build(draft: Path) -> dict[str, Any]:
            counts: Counter[str] = Counter()
            for text in self._pieces("counting words"):
                counts.update(text.split())
            if not counts:
                raise DataError(f"{self.address} holds no words: it is empty. Check the path.")
            lines = dictionary_lines(counts, max_words)
            (draft / DICTIONARY_FILE).write_text("\n".join(lines) + "\n", encoding="utf-8")
            return {}

        index = cached_index("dictionary", [*self._identity, max_words], build)
        with open(index.folder / DICTIONARY_FILE, "rb") as file:
            return Dictionary.from_lines(read_lines(file, file.name), file.name)

    def tokens(self, dictionary: Dictionary) -> TokenFile:
        def build(draft: Path) -> dict[str, Any]:
            dtype, line_lengths, unknown = token_type(len(dictionary)), array.array("q"), 0
            hasher = hashlib.sha256()
            with open(draft / "text.bin", "wb") as file:
                for text in self._pieces("binarising"):
                    ids, lengths = _encode(text, dictionary)
                    file.write(ids.astype(dtype).data)
                    hasher.update(ids.astype("<i8", copy=False).data)
                    line_lengths.extend(lengths)
                    unknown += int((ids == UNK).sum())
            write_idx(draft / "text.idx", np.array(line_lengths), dtype)
            return {"unknown": unknown, "fingerprint": hasher.hexdigest()}

        index = cached_index("text", [*self._identity, dictionary.fingerprint], build)
        tokens = TokenFile(str(index.folder / "text"), index.facts["fingerprint"])
        if index.facts["unknown"] > _MANY_UNKNOWN * len(tokens.tokens):
            logger.warning(
                "%s: %.0f%% of the tokens are not in the dictionary, and become <unk>",
                *(self.address, 100 * index.facts["unknown"] / len(tokens.tokens)),
            )
        return tokens

    def _pieces(self, label: str) -> Iterator[str]:
        total = sum(entry.size for entry in self._files.values())
        with tqdm(
            desc=label, total=total, unit="B", unit_scale=True, delay=2, disable=None, leave=False
        ) as bar:
            for address in self._files:
                try:
                    with self._storage.open(address) as file:
                        for text in read_text(file, address):
                            bar.update(len(text))
                            yield text
                except OSError as error:
                    raise DataError(f"{address}: {summarise(error)}. Make it readable.") from error


def _encode(text: str, dictionary: Dictionary) -> tuple[np.ndarray, list[int]]:
    """The ids of whole lines, each ended by `</s>`, and the lines' lengths."""
    lines = [line.split() for line in text[:-1].split("\n")]
    words = itertools.chain.from_iterable(lines)
    ids = np.fromiter(map(dictionary.indices.get, words, itertools.repeat(UNK)), np.int64)
    counts = np.fromiter(map(len, lines), np.int64, len(lines))
    return np.insert(ids, np.cumsum(counts), EOS), (counts + 1).tolist()
