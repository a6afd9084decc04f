"""Raw text, counted and binarised into the cache on first use."""

from __future__ import annotations

import array
import hashlib
import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from taskdata.corpus.broken_lines import allowed_skips
from taskdata.corpus.formats.base import CorpusFile
from taskdata.corpus.index import cached_index
from taskdata.corpus.text_corpus import TextTable
from taskdata.errors import DataError
from taskdata.modalities.text.binarised import TokenFile, token_type, write_idx
from taskdata.modalities.text.dictionary import DICTIONARY_FILE, Dictionary, dictionary_lines
from taskdata.system.parallel import Mapper
from taskdata.system.progress import progress_bar
from taskdata.system.text import BrokenLine

logger = logging.getLogger(__name__)

_MANY_UNKNOWN = 0.2
# Words and tokens take far more memory than their text, so only this much is split at a time.
_BATCH_CHARACTERS, _BATCH_LINES, _PART_CHARACTERS = 1 << 20, 1 << 15, 1 << 17
_BETWEEN_WORDS = re.compile(r"(?<=\S)\s")


_Batch = tuple[list[str], list[int]]


def count_dictionary(sources: Sequence[TextTable], max_words: int | None) -> Dictionary:
    def build(draft: Path) -> dict[str, Any]:
        return {"skipped": write_dictionary(sources, max_words, draft)}

    identity = [*(part for source in sources for part in source.identity), max_words]
    index = cached_index("dictionary", identity, build)
    allowed_skips(index, sources[0].max_broken_lines)
    dictionary = read_counted(index.folder)
    dictionary.is_counted = True
    return dictionary


def read_counted(folder: Path) -> Dictionary:
    # Words and counts alternate, as no word holds white space.
    return Dictionary((folder / DICTIONARY_FILE).read_text(encoding="utf-8").split()[::2])


def write_dictionary(
    sources: Sequence[TextTable], max_words: int | None, folder: Path, each: Mapper = map
) -> list[BrokenLine]:
    """Gives the lines that it has left out."""
    counts: Counter[str] = Counter()
    skipped: list[BrokenLine] = []
    batches = _batches(sources, "counting words", skipped)
    for found in each(_words if each is map else _counted, batches):
        counts.update(found)
    if not counts:
        raise DataError(f"{sources[0].address} holds no words: it is empty. Check the path.")
    lines = dictionary_lines(counts, max_words)
    (folder / DICTIONARY_FILE).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return skipped


def write_tokens(
    sources: Sequence[TextTable],
    dictionary: Dictionary,
    prefix: Path,
    each: Mapper = map,
    first_lines: dict[str, int] | None = None,
) -> dict[str, Any]:
    """Writes `PREFIX.bin` and `PREFIX.idx`, and gives the facts about them.

    `first_lines` gets the number of each file's first line, by its address.
    """
    dtype, hasher = token_type(len(dictionary)), hashlib.sha256()
    offsets, written, unknown = array.array("q", [0]), 0, 0
    skipped: list[BrokenLine] = []
    batches = _batches(sources, "binarising", skipped, first_lines)
    with open(prefix.with_suffix(".bin"), "wb") as file:
        for ids, ends in each(partial(_encoded, dictionary), batches):
            file.write(ids.astype(dtype).data)
            hasher.update(ids.astype("<i8", copy=False).data)
            offsets.frombytes((written + ends).tobytes())
            written += len(ids)
            unknown += int((ids == dictionary.unk()).sum())
    write_idx(prefix.with_suffix(".idx"), np.diff(offsets), dtype)
    counts = {"lines": len(offsets) - 1, "tokens": written, "unknown": unknown}
    return {**counts, "fingerprint": hasher.hexdigest(), "skipped": skipped}


def binarise(source: TextTable, dictionary: Dictionary) -> tuple[TokenFile, list[BrokenLine]]:
    """Its tokens, and the lines that those lack."""

    def build(draft: Path) -> dict[str, Any]:
        first_lines: dict[str, int] = {}
        facts = write_tokens([source], dictionary, draft / "text", first_lines=first_lines)
        is_inside = all(address.startswith(source.address) for address in first_lines)
        if source.rows or not is_inside or list(first_lines) == [source.address]:
            return facts
        names = [os.fsencode(address.removeprefix(source.address)) for address in first_lines]
        lines = np.array(list(first_lines.values()))
        tokens = np.append(0, TokenFile(str(draft / "text")).line_lengths).cumsum()[lines]
        return {**facts, "names": np.array(names), "first_lines": lines, "first_tokens": tokens}

    index = cached_index("text", [*source.identity, dictionary.encoding_identity()], build)
    skipped = allowed_skips(index, source.max_broken_lines)
    tokens = TokenFile(str(index.folder / "text"), index, index.facts["fingerprint"])
    if index.facts["unknown"] > _MANY_UNKNOWN * len(tokens):
        logger.warning(
            "%s: %.0f%% of the tokens are not in the dictionary, and become <unk>",
            *(source.address, 100 * index.facts["unknown"] / len(tokens)),
        )
    return tokens, skipped


def _words(batch: _Batch) -> list[str]:
    return " ".join(batch[0]).split()


def _counted(batch: _Batch) -> Counter[str]:
    """Less to send back from another process than the words themselves."""
    return Counter(_words(batch))


def _encoded(dictionary: Dictionary, batch: _Batch) -> tuple[np.ndarray, np.ndarray]:
    """The ids, with `</s>` after each line, and where the lines end."""
    texts, unfinished = batch
    ids, counts = dictionary.encode(texts)
    ends = np.delete(np.cumsum(counts), unfinished)
    return np.insert(ids, ends, dictionary.eos()), ends + np.arange(1, len(ends) + 1)


def _batches(
    sources: Sequence[TextTable],
    label: str,
    skipped: list[BrokenLine],
    first_lines: dict[str, int] | None = None,
) -> Iterator[_Batch]:
    """Stripped lines, long ones in parts, and the places of the parts that do not end a line."""
    texts: list[str] = []
    unfinished: list[int] = []
    size, count, total = 0, 0, sum(source.size for source in sources)

    def noting_files(source: TextTable) -> Iterator[CorpusFile]:
        for file in source.files():
            if first_lines is not None:
                first_lines[file.address] = count
            yield file

    noted = [replace(source, files=partial(noting_files, source)) for source in sources]
    with progress_bar(label, total, "B") as bar:
        for line in itertools.chain.from_iterable(source.lines(skipped) for source in noted):
            line, start, count = line.strip(), 0, count + 1
            while True:
                end = len(line) if len(line) - start <= _PART_CHARACTERS else _cut(line, start)
                if end < len(line):
                    unfinished.append(len(texts))
                texts.append(line[start:end])
                size += end - start + 1
                if size >= _BATCH_CHARACTERS or len(texts) >= _BATCH_LINES:
                    yield texts, unfinished
                    bar.update(size)
                    texts, unfinished, size = [], [], 0
                if (start := end) == len(line):
                    break
    if texts:
        yield texts, unfinished


def _cut(line: str, start: int) -> int:
    """Where a long line's part ends: after a word if there is a gap, so its tokens stay as is."""
    latest = min(start + 2 * _PART_CHARACTERS, len(line))
    gap = _BETWEEN_WORDS.search(line, start + _PART_CHARACTERS, latest)
    return gap.start() if gap else latest
