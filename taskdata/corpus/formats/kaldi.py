"""Kaldi's data folders: `wav.scp`, with `segments`, `text` and `utt2spk` beside it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from taskdata.corpus.file_cells import Reference
from taskdata.corpus.formats.archives import Archives
from taskdata.corpus.formats.base import ColumnRequest, CorpusFile, Listing, Query
from taskdata.corpus.formats.commands import file_in
from taskdata.corpus.formats.rows import split_of_path
from taskdata.corpus.formats.toolkit_lists import ToolkitList
from taskdata.corpus.formats.transcripts import keyed_cells
from taskdata.corpus.probing import FileKind
from taskdata.corpus.refusals import refused
from taskdata.corpus.splits.names import TRAIN, VALID, splits_along
from taskdata.corpus.splits.subsets import Subsets
from taskdata.corpus.table import Row
from taskdata.errors import DataError
from taskdata.registry import register_format
from taskdata.system.text import BrokenLine

_RECORDINGS, _SEGMENTS, _GENDERS = "wav.scp", "segments", "spk2gender"
_COLUMNS = {"text": "text", "utt2spk": "speaker", "utt2lang": "language"}
_NUMBER = r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?"
_TIMES = re.compile(rf"(\S+)\s+({_NUMBER})\s+({_NUMBER})(?:\s+(\d\d?))?")
# What recipes leave behind: drafts, and a copy in pieces for each job.
_COPY = re.compile(r"(?:^|/)(?:local|split\d+(?:utt)?/\d+)/")


@register_format("kaldi")
class Kaldi(ToolkitList):
    """Kaldi's data folders, with their segments, transcripts and speakers."""

    title = "Kaldi's lists"

    def usual_names(self, query: Query) -> Iterable[str]:
        return [_RECORDINGS]

    def has_extension(self, path: str) -> bool:
        return path.rpartition("/")[2] == _RECORDINGS

    def companions(self, name: str) -> list[str]:
        return [_SEGMENTS, _GENDERS, *_COLUMNS]

    def lists_in(self, listing: Listing, query: Query) -> list[str]:
        paths = super().lists_in(listing, query)
        return [path for path in paths if not _COPY.search(path)] or paths

    def outweighs_files(self, listing: Listing, paths: list[str], kind: FileKind) -> bool:
        """Or only its folders give the splits. Loose files in no splits give way in any case."""
        archives = [path for path, own in listing.claims.items() if own.file_type != "sample"]
        places = {path.rpartition("/")[0] for path in listing.claims}
        named = {*map(_split, places), *(split_of_path(p, True) or TRAIN for p in archives)}
        named.discard(None)
        listed = {_split(path.rpartition("/")[0]) for path in paths} - {None}
        if archives and not listed <= named:
            named.update(_splits_inside(listing, archives, kind))
        return not named or not listed <= named or super().outweighs_files(listing, paths, kind)

    def rows(self, file: CorpusFile) -> Iterator[Row]:
        cells = {name: _by_key(own) for name in _COLUMNS if (own := file.beside(name))}
        genders = _by_key(own) if (own := file.beside(_GENDERS)) else {}
        recordings: Iterable[tuple[str, Reference]] = (
            (key, _recording(rest, place)) for place, key, rest in _entries(file)
        )
        if segments := file.beside(_SEGMENTS):
            recordings = _segments(segments, dict(recordings))
        for key, audio in recordings:
            row = {n: cells[name].get(key) for name in cells for n in (name, _COLUMNS[name])}
            if genders:
                row["gender"] = genders.get(str(row.get("speaker")))
            yield {"id": key, "audio": audio, **row}


def _entries(file: CorpusFile) -> Iterator[tuple[str, str, str | BrokenLine]]:
    """Each id once. With two meanings, it would get another utterance's sound or words."""
    seen: dict[str, str | BrokenLine] = {}
    for place, key, rest in keyed_cells(file):
        if key not in seen:
            seen[key] = rest
            yield place, key, rest
        elif seen[key] != rest:
            raise DataError(f'{place}: an earlier line has the id "{key[:80]}" too. Remove one.')


def _by_key(file: CorpusFile) -> dict[str, str | BrokenLine]:
    return {key: rest for _, key, rest in _entries(file)}


def _recording(entry: str | BrokenLine, place: str) -> Reference:
    if isinstance(entry, BrokenLine):
        return refused(place, f"{entry.cause}. {entry.advice}.")
    if entry.endswith("|"):
        return file_in(entry[:-1], place)
    if not entry or re.search(r"\.ark:\d+$", entry):
        return refused(place, "it names no sound file. Write its sound to one, and list that.")
    return Reference(entry)


def _segments(
    file: CorpusFile, recordings: dict[str, Reference]
) -> Iterator[tuple[str, Reference]]:
    if not any(_entries(file)):
        raise DataError(f"{file.address} is empty. Remove it, to read whole recordings.")
    for place, key, rest in _entries(file):
        if not (found := isinstance(rest, str) and _TIMES.fullmatch(rest)):
            raise DataError(f'{place}: expected "utterance recording start end". Mend the line.')
        start, end = float(found[2]), float(found[3])
        audio = recordings.get(found[1]) or refused(place, "wav.scp lacks its recording. Add it.")
        channels = audio.channels or ((int(found[4]),) if found[4] else None)
        duration = None if end == -1 else end - start
        yield key, audio._replace(start_time=start, duration=duration, channels=channels)


def _splits_inside(listing: Listing, archives: list[str], kind: FileKind) -> set[str | None]:
    """Those that their folders are named for. Reading them needs the same indexes."""
    query = Query(Subsets(TRAIN, VALID), ColumnRequest(kind.name), kind)
    entries = list(map(listing.entry, archives))
    files = Archives().table(listing.location.store, entries, query).samples
    folders = {path.rpartition("/")[0] for path in files.paths}
    return {_split(files.contents["folder"] + folder) for folder in folders}


def _split(folder: str) -> str | None:
    return next(splits_along(folder), None)
