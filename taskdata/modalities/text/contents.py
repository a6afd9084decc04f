"""Which of a location's files are text."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import BinaryIO, NamedTuple

from taskdata.corpus.archive_files import is_shard, refuse_unread, spent_archives
from taskdata.corpus.locations import Location
from taskdata.corpus.sniffing import has_no_extension, passing
from taskdata.corpus.splits.layout import is_aside
from taskdata.corpus.splits.names import SPLIT_OF_WORD, is_split_word, splits_in
from taskdata.errors import DataError, summarise
from taskdata.modalities.text.dictionary_file import DICTIONARY_FILE
from taskdata.modalities.text.sources import RECORD_READERS, format_of
from taskdata.storage.addresses import extension_of
from taskdata.storage.base import Entry
from taskdata.system.compression import unpacked, without_suffix
from taskdata.system.threads import Mapper

EXTENSIONS = (".txt", ".text", ".tokens", *RECORD_READERS)
#: These are text only if their first bytes say so, and their names do not call them notes.
DOUBTFUL_EXTENSIONS = (".raw", ".md", ".rst")
# As in train.en and valid.src. Those left out are programs, and HuBERT's labels.
_LANGUAGE = re.compile(r"\.(?!py|sh|js|ts|rb|cc|km)(?:[a-z]{2}|src|tgt|trg|source|target|tok|bpe)")
_HEAD_BYTES = 1 << 16
_NOTES = re.compile(
    r"(?:read_?me|licen[cs]e|copying|notice|(?:md5|sha\d+)sums?|dict(?:\.[\w-]+)?)\.txt",
    re.IGNORECASE,
)
_DOUBTFUL_NOTES = re.compile(
    r"(?:(?i:read_?me|licen[cs]e|change(?:log|s)|(?:make|docker)file|data_?(?:card|sheet)).*"
    r"|[A-Z][A-Z\d_-]{3,}(?:\.md|\.rst)?)"
)


class TextContents(NamedTuple):
    """Entries by their paths."""

    location: Location
    #: Raw text, the `.idx` of binarised text, archives and Parquet.
    texts: dict[str, Entry]
    others: dict[str, Entry]


def is_binarised(path: str) -> bool:
    return path.endswith(".idx")


def text_contents(location: Location, column: str, subsets: Collection[str]) -> TextContents:
    """`subsets` are the names that the run has for its splits."""
    endings = [".idx", *(own + end for own in (".txt", *RECORD_READERS) for end in ("", ".gz"))]
    stems = {"train", "valid", "val", "validation", "dev", "test", *subsets}
    usual = [DICTIONARY_FILE, *(stem + ending for stem in stems for ending in endings)]
    files = {entry.name: entry for entry in location.listing(usual).files}
    if location.is_one_file:
        if format_of(address := location.store.root) == ".bin":
            raise DataError(f"{address} is not text. For binarised text, give its folder.")
        return TextContents(location, files, {})

    def head_of(path: str) -> str:
        if not files[path].size:  # As a dead link has.
            return ""
        try:
            with location.store.open_sized(location.address(path), files[path].size) as file:
                return head_of_file(file, path)
        except OSError as error:
            cause = f"{location.address(path)}: {summarise(error)}"
            raise DataError(f"{cause}. Make it readable.") from error

    texts = set(texts_among(list(files), column, head_of, location.store.each))
    if location.matched is not None and not location.store.root.endswith(("*", "/")):
        texts.update(entry.name for entry in location.matched if _is_spelt_out(entry))
    texts.update(path for path in files if is_shard(path) or _is_an_index(path, files))
    texts -= {path for path in texts if path != (plain := without_suffix(path)) and plain in texts}
    texts -= spent_archives(location, files, lambda p: p in texts or format_of(p) in EXTENSIONS)
    refuse_unread(location, files, texts)
    # With nothing else, they are what was meant, and reading them says what is wrong.
    texts = texts or {path for path in files if format_of(path) == ".json"}
    if not texts:
        found = f", only others, such as {min(files)}" if files else ": it is empty"
        raise DataError(
            f"{location.setting.address} holds no text files ({', '.join(sorted(EXTENSIONS))})"
            f"{found}. Point data at a folder that does, or at the files."
        )
    return TextContents(
        location,
        {path: entry for path, entry in files.items() if path in texts},
        {path: entry for path, entry in files.items() if path not in texts},
    )


def texts_among(
    paths: Sequence[str], column: str, head_of: Callable[[str], str], each: Mapper = map
) -> list[str]:
    """The raw text. `head_of` gives a file's first characters, or none if it is not text."""
    has_column = re.compile(rf'"{re.escape(column)}"\s*:\s*(?:"|null)')

    def kind_of(path: str) -> str:
        name = without_suffix(path.rpartition("/")[2])
        if path.lower().endswith(".json"):
            return "json"
        if extension_of(name) in EXTENSIONS:
            return "" if _NOTES.fullmatch(name) else "sure"
        is_doubtful = extension_of(name) in DOUBTFUL_EXTENSIONS or has_no_extension(name)
        if not is_doubtful and splits_in(name):
            extension = extension_of(name)
            return "split" if is_split_word(extension[1:]) or _LANGUAGE.fullmatch(extension) else ""
        is_note = _DOUBTFUL_NOTES.fullmatch(name) and name.lower() not in SPLIT_OF_WORD
        return "doubtful" if is_doubtful and not is_note and not is_aside(name) else ""

    def is_records(path: str) -> bool:
        """Other JSON describes the data."""
        head = head_of(path)
        return bool(has_column.search(head.partition("\n")[0] if head[:1] == "{" else head))

    def is_prose(path: str) -> bool:
        return bool(head := head_of(path)) and not head.startswith("#!")

    kinds = {path: kind_of(path) for path in paths}
    texts = {path for path, kind in kinds.items() if kind == "sure"}
    for kind, test in (("json", is_records), ("doubtful", is_prose)):
        texts.update(passing([path for path in paths if kinds[path] == kind], test, each))
    # Beside splits in a usual form, train.en is what they were made from.
    usual = (path for path in paths if path in texts or is_binarised(path) or is_shard(path))
    by_split = [path for path in paths if kinds[path] == "split"]
    if by_split and not any(splits_in(path.rpartition("/")[2]) for path in usual):
        texts.update(passing(by_split, is_prose, each))
    return [path for path in paths if path in texts]


def head_of_file(file: BinaryIO, name: str) -> str:
    """Bytes that are not UTF-8 do not make it binary: reading it says which line has them."""
    try:
        data = unpacked(file, name).read(_HEAD_BYTES)
    except DataError:
        return "damaged"
    text = data.decode(json.detect_encoding(data), "replace")
    return "" if "\0" in text else text.lstrip()


def _is_spelt_out(entry: Entry) -> bool:
    name = entry.name.rpartition("/")[2]
    is_describing = _NOTES.fullmatch(name) or format_of(name) in (".bin", ".json")
    return not entry.is_folder and not is_describing


def _is_an_index(path: str, files: Mapping[str, Entry]) -> bool:
    stem = path.removesuffix(".idx")
    return stem != path and (f"{stem}.bin" in files or stem.rpartition("/")[2] in SPLIT_OF_WORD)
