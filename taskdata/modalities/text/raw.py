"""Raw text, counted and binarised into the cache on first use."""

from __future__ import annotations

import array
import hashlib
import itertools
import logging
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from taskdata.corpus.broken_lines import allowed_skips
from taskdata.corpus.formats.base import CorpusFile
from taskdata.corpus.formats.text import DICTIONARY_FILE
from taskdata.corpus.index import Index, cached_index
from taskdata.corpus.text_corpus import TextTable
from taskdata.errors import DataError
from taskdata.modalities.text.binarised import TokenFile, token_type, write_idx
from taskdata.modalities.text.dictionary import Dictionary, dictionary_lines
from taskdata.modalities.text.words import split_texts
from taskdata.system.cores import process_cores
from taskdata.system.memory import have_memory_reused
from taskdata.system.parallel import thread_map
from taskdata.system.progress import progress_bar
from taskdata.system.text import BrokenLine

logger = logging.getLogger(__name__)

_MANY_UNKNOWN = 0.2
# Words and tokens take far more memory than their text, so only this much is split at a time.
_BATCH_CHARACTERS, _BATCH_LINES, _PART_CHARACTERS = 1 << 20, 1 << 15, 1 << 17
_BETWEEN_WORDS = re.compile(r"(?<=\S)\s")
#: Reading takes the GIL, and cannot feed more. A tokenizer has threads of its own.
_MOST_THREADS = 4

#: Stripped lines, long ones in parts, and the places of the parts that do not end a line.
_Batch = tuple[list[str], list[int]]
#: A batch's ids, and where its lines end among them.
_Encoded = tuple[np.ndarray, np.ndarray]


class Reading:
    """One pass over some text. Its notes are whole once the pass is over."""

    def __init__(self, sources: Sequence[TextTable], threads: int | None = None) -> None:
        self.sources = sources
        self.skipped: list[BrokenLine] = []
        #: The number of each file's first line, by its address.
        self.first_lines: dict[str, int] = {}
        self._threads = min(threads or process_cores(), _MOST_THREADS)

    def encoded(self, dictionary: Dictionary) -> Iterator[_Encoded]:
        def encode(batch: _Batch) -> _Encoded:
            ids, counts = dictionary.encode(batch[0])
            return ids, np.delete(np.cumsum(counts), batch[1])

        return thread_map(encode, self._batches("binarising"), self._threads)

    def words(self) -> Iterator[tuple[list[str], np.ndarray, _Encoded]]:
        """Each batch's words, how often each is used, and the batch as places among them."""

        def split(batch: _Batch) -> tuple[list[str], np.ndarray, _Encoded]:
            words, places, counts = split_texts(batch[0])
            ends = np.delete(np.cumsum(counts), batch[1])
            return words, np.bincount(places), (places.astype(token_type(len(words))), ends)

        return thread_map(split, self._batches("counting words"), self._threads)

    def _batches(self, label: str) -> Iterator[_Batch]:
        have_memory_reused()
        texts: list[str] = []
        unfinished: list[int] = []
        size, count, total = 0, 0, sum(source.size for source in self.sources)

        def noting_files(source: TextTable) -> Iterator[CorpusFile]:
            for file in source.files():
                self.first_lines[file.address] = count
                yield file

        noted = [replace(source, files=partial(noting_files, source)) for source in self.sources]
        with progress_bar(label, total, "B") as bar:
            for line in itertools.chain.from_iterable(each.lines(self.skipped) for each in noted):
                line, count = line.strip(), count + 1
                for part in _parts(line) if len(line) > _PART_CHARACTERS else (line,):
                    if part is None:
                        unfinished.append(len(texts) - 1)
                        continue
                    if size >= _BATCH_CHARACTERS or len(texts) >= _BATCH_LINES:
                        yield texts, unfinished
                        bar.update(size)
                        texts, unfinished, size = [], [], 0
                    texts.append(part)
                    size += len(part) + 1
        if texts:
            yield texts, unfinished


def count_dictionary(sources: Sequence[TextTable], max_words: int | None) -> Dictionary:
    """It leaves their tokens in the cache too, so that the text is read only once."""

    def build(draft: Path) -> dict[str, Any]:
        readings = [Reading([source]) for source in sources]
        with counted(readings, max_words, draft) as (dictionary, tokens):
            for reading, batches in zip(readings, tokens, strict=True):
                _cached_tokens(reading, batches, dictionary)
        return {"skipped": [line for reading in readings for line in reading.skipped]}

    identity = [*(part for source in sources for part in source.identity), max_words]
    index = cached_index("dictionary", identity, build)
    allowed_skips(index, sources[0].max_broken_lines)
    return read_counted(index.folder)


def write_counted(counts: Mapping[str, int], max_words: int | None, folder: Path) -> None:
    lines = dictionary_lines(counts, max_words)
    (folder / DICTIONARY_FILE).write_text("\n".join(lines) + "\n", encoding="utf-8")


def read_counted(folder: Path) -> Dictionary:
    # Words and counts alternate, as no word holds white space.
    dictionary = Dictionary((folder / DICTIONARY_FILE).read_text(encoding="utf-8").split()[::2])
    dictionary.is_counted = True
    return dictionary


@contextmanager
def counted(
    readings: Sequence[Reading], max_words: int | None, folder: Path
) -> Iterator[tuple[Dictionary, list[Iterator[_Encoded]]]]:
    """Writes their dictionary in `folder`. Gives it, and each one's `encoded` with it.

    Until all are counted, words are numbered as they come, and the text waits in a file as those.
    """
    numbers: dict[str, int] = defaultdict(itertools.count().__next__)
    counts = array.array("q")
    with tempfile.TemporaryFile(dir=folder) as waiting:

        def put_by(words: list[str], uses: np.ndarray, batch: _Encoded) -> int:
            own, start = np.fromiter(map(numbers.__getitem__, words), np.int64), waiting.tell()
            counts.frombytes(bytes(counts.itemsize * (len(numbers) - len(counts))))
            np.add.at(np.frombuffer(counts, np.int64), own, uses)
            for values in (own, *batch):
                np.save(waiting, values)
            return start

        def renumbered(start: int) -> _Encoded:
            waiting.seek(start)
            own, places, ends = (np.load(waiting) for _ in range(3))
            return ids.take(own).take(places), ends

        starts = [list(itertools.starmap(put_by, reading.words())) for reading in readings]
        if not numbers:
            address = readings[0].sources[0].address
            raise DataError(f"{address} holds no words: it is empty. Check the path.")
        words = list(numbers)
        numbers.clear()
        write_counted(dict(zip(words, counts, strict=True)), max_words, folder)
        dictionary = read_counted(folder)
        ids = dictionary.ids_of(words).astype(token_type(len(dictionary)))
        yield dictionary, [map(renumbered, own) for own in starts]


def write_tokens(
    batches: Iterable[_Encoded], dictionary: Dictionary, prefix: Path
) -> dict[str, Any]:
    """Writes `PREFIX.bin` and `PREFIX.idx`, with `</s>` after each line, and gives their facts."""
    dtype, hasher = token_type(len(dictionary)), hashlib.sha256()
    offsets, written, unknown = array.array("q", [0]), 0, 0
    with open(prefix.with_suffix(".bin"), "wb") as file:
        for words, ends in batches:
            ids = np.insert(words.astype(dtype, copy=False), ends, dictionary.eos())
            file.write(ids.data)
            hasher.update(ids.astype("<i8").data)
            offsets.frombytes((written + ends + np.arange(1, len(ends) + 1)).tobytes())
            written += len(ids)
            unknown += int(np.count_nonzero(ids == dictionary.unk()))
    write_idx(prefix.with_suffix(".idx"), np.diff(offsets), dtype)
    counts = {"lines": len(offsets) - 1, "tokens": written, "unknown": unknown}
    return {**counts, "fingerprint": hasher.hexdigest()}


def binarise(source: TextTable, dictionary: Dictionary) -> tuple[TokenFile, list[BrokenLine]]:
    """Its tokens, and the lines that those lack."""
    reading = Reading([source])
    index = _cached_tokens(reading, reading.encoded(dictionary), dictionary)
    skipped = allowed_skips(index, source.max_broken_lines)
    tokens = TokenFile(str(index.folder / "text"), index, index.facts["fingerprint"])
    if index.facts["unknown"] > _MANY_UNKNOWN * len(tokens):
        logger.warning(
            "%s: %.0f%% of the tokens are not in the dictionary, and become <unk>",
            *(source.address, 100 * index.facts["unknown"] / len(tokens)),
        )
    return tokens, skipped


def _cached_tokens(reading: Reading, batches: Iterable[_Encoded], dictionary: Dictionary) -> Index:
    (source,), first_lines = reading.sources, reading.first_lines

    def build(draft: Path) -> dict[str, Any]:
        facts = write_tokens(batches, dictionary, draft / "text") | {"skipped": reading.skipped}
        is_inside = all(address.startswith(source.address) for address in first_lines)
        if source.rows or not is_inside or list(first_lines) == [source.address]:
            return facts
        names = [os.fsencode(address.removeprefix(source.address)) for address in first_lines]
        lines = np.array(list(first_lines.values()))
        tokens = np.append(0, TokenFile(str(draft / "text")).line_lengths).cumsum()[lines]
        return {**facts, "names": np.array(names), "first_lines": lines, "first_tokens": tokens}

    return cached_index("text", [*source.identity, dictionary.encoding_identity], build)


def _parts(line: str) -> Iterator[str | None]:
    """With None at each cut. That is after a word if there is a gap, so its tokens stay as is."""
    start = 0
    while len(line) - start > _PART_CHARACTERS:
        latest = start + 2 * _PART_CHARACTERS
        gap = _BETWEEN_WORDS.search(line, start + _PART_CHARACTERS, latest)
        if (end := gap.start() if gap else latest) >= len(line):
            break
        yield from (line[start:end], None)
        start = end
    yield line[start:]
