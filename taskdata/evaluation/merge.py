"""Merges the ranks' files in the data's order, holding a chunk of each at a time."""

from __future__ import annotations

import hashlib
import heapq
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from taskdata import keys
from taskdata.errors import PluginError, StateError, require_version, summarise
from taskdata.evaluation import results
from taskdata.system.files import atomic_write, head_of, in_the_way

_CHECKSUM_BYTES = 65
_CHUNK_BYTES = 1 << 16
_SAME_ON_ALL_RANKS = ("world_size", "about", "subtasks")


class DumpedSample(NamedTuple):
    """They sort in the data's order."""

    subtask: int
    #: Its place among a blend's, or else 0.
    corpus: int
    id: int
    line: bytes
    features: bytes


def write_rank_file(path: Path, header: Mapping[str, Any], records: Iterable[bytes]) -> None:
    """A header, the samples in the data's order, and a SHA-256 of all that.

    The header is a line of JSON. So is each sample, followed by the raw float32 of its features.
    """
    hasher = hashlib.sha256()
    first = results.json_line({"version": results.FORMAT_VERSION, **header})
    with atomic_write(path) as file:
        for chunk in itertools.chain([first], records):
            hasher.update(chunk)
            file.write(chunk)
        file.write(f"{hasher.hexdigest()}\n".encode())


class RankFile:
    """Checked in full when it is opened."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with open(path, "rb") as file:
                self._end = path.stat().st_size - _CHECKSUM_BYTES
                first = file.readline()
                self._start, self.header = len(first), json.loads(first)
                require_version(path, self.header["version"], results.FORMAT_VERSION)
                hasher = hashlib.sha256(first)
                while chunk := file.read(max(min(_CHUNK_BYTES, self._end - file.tell()), 0)):
                    hasher.update(chunk)
                self.checksum = hasher.hexdigest()
                is_whole = file.read() == f"{self.checksum}\n".encode()
        except FileNotFoundError:
            raise StateError(
                f"{path} is missing: that rank did not finish, or wrote to a folder that is not "
                "shared. Dump the results again."
            ) from None
        except OSError as error:
            raise StateError(f"{path}: {summarise(error)}. Make it readable.") from error
        except StateError:
            raise
        except (KeyError, TypeError, ValueError):
            is_whole = False
        if not is_whole:
            raise StateError(f"{path} is torn: it fails its checksum. Dump the results again.")

    def __iter__(self) -> Iterator[DumpedSample]:
        places = {each["name"]: place for place, each in enumerate(self.header["subtasks"])}
        corpora = [
            {name: place for place, name in enumerate(each.get("corpora", ()))}
            for each in self.header["subtasks"]
        ]
        widths, offset = self.header["widths"], self._start
        while offset < self._end:
            records = []
            # Opened anew for each chunk: there may be more ranks than a process may have files.
            with open(self.path, "rb") as file:
                stop = min(file.seek(offset) + _CHUNK_BYTES, self._end)
                while offset < stop:
                    result = json.loads(line := file.readline())
                    features = file.read(4 * widths[result["subtask"]])
                    own = corpora[place := places[result["subtask"]]]
                    corpus = own[result["corpus"]] if own else 0
                    records.append(DumpedSample(place, corpus, result["id"], line, features))
                    offset += len(line) + len(features)
            yield from records


def merge_results(folder: str | os.PathLike[str]) -> None:
    """Joins the ranks' dumps into `results.jsonl`, with an array for each sub-task's features.

    Call it in one process, after every rank's `ResultDump` has ended.

    Args:
        folder: The folder that the dumps were written to.

    Raises:
        TaskdataError: A rank's dump is missing or damaged, the dumps are from different
            evaluations, or a sample is missing or repeated.
    """
    folder = Path(folder).expanduser()
    ranks = _open_ranks(folder)
    header, checksum = ranks[0].header, keys.digest(*(rank.checksum for rank in ranks))
    earlier = _earlier_contents(folder)
    with results.writing_in(folder):
        widths = (rank.header["widths"] for rank in ranks)
        require_room(folder, {name for each in widths for name in each if each[name]})
        # The lines take their name first: until there are contents, they vouch for the arrays.
        with ExitStack() as drafts, atomic_write(folder / results.RESULTS) as lines:
            subtasks = {}
            groups = itertools.groupby(heapq.merge(*ranks), key=lambda record: record.subtask)
            for place, records in groups:
                name = header["subtasks"][place]["name"]
                width, array = _width(name, ranks), None
                if width:
                    array = drafts.enter_context(atomic_write(results.features_file(folder, name)))
                corpora = header["subtasks"][place].get("corpora", [])
                subtasks[name] = _copy(name, corpora, records, lines, array, width)
            for planned in header["subtasks"]:
                _complete(subtasks, planned, ranks, folder)
            # Only renames are left. Without the contents, no reader can mix old files with new.
            (folder / results.CONTENTS).unlink(missing_ok=True)
            if earlier.get("checksum") != checksum and results.is_ours(folder / results.METRICS):
                (folder / results.METRICS).unlink(missing_ok=True)
            for name in _with_features(earlier):
                results.features_file(folder, name).unlink(missing_ok=True)
        contents = {"about": header["about"], "checksum": checksum, "subtasks": subtasks}
        results.write_summary(folder / results.CONTENTS, contents)


def require_room(folder: Path, with_features: Iterable[str]) -> None:
    """Refuses a folder in which merging would replace a file that taskdata did not write."""
    results.require_ours(folder / results.RESULTS, folder / results.CONTENTS)
    earlier = _earlier_contents(folder)
    was_cut_off = not earlier and bool(head_of(folder / results.RESULTS))
    for name in sorted({*with_features} - {*_with_features(earlier)}):
        if os.path.lexists(path := results.features_file(folder, name)) and not was_cut_off:
            raise in_the_way(path, "folder for the results")


def _earlier_contents(folder: Path) -> dict[str, Any]:
    with suppress(StateError):
        return results.read_contents(folder)
    return {}


def _with_features(contents: Mapping[str, Any]) -> list[str]:
    return [name for name, each in contents.get("subtasks", {}).items() if each["feature_width"]]


def _open_ranks(folder: Path) -> list[RankFile]:
    """Rank 0 says how many there are, so the files of an earlier, larger launch are never read."""
    first = RankFile(results.rank_file(folder, 0))
    others = (results.rank_file(folder, rank) for rank in range(1, first.header["world_size"]))
    ranks = [first, *map(RankFile, others)]
    for number, rank in enumerate(ranks):
        differing = [key for key in _SAME_ON_ALL_RANKS if rank.header[key] != first.header[key]]
        if differing or rank.header["rank"] != number:
            raise StateError(
                f'{rank.path} is left from another evaluation: its "{[*differing, "rank"][0]}" '
                f"does not go with {first.path.name}. Dump the results again, on every rank."
            )
    return ranks


def _width(subtask: str, ranks: Sequence[RankFile]) -> int:
    widths = {rank.header["widths"].get(subtask) for rank in ranks} - {None}
    if len(widths) > 1:
        raise PluginError(
            f'The features of "{subtask}": one rank has {min(widths)} for each sample, and '
            f"another {max(widths)}. Give all the same number."
        )
    return widths.pop()


def _copy(
    subtask: str,
    corpora: Sequence[str],
    records: Iterator[DumpedSample],
    lines: BinaryIO,
    array: BinaryIO | None,
    width: int,
) -> dict[str, Any]:
    def start_array(rows: int) -> None:
        # NumPy leaves room in a header for the number of rows to grow.
        if array is not None:
            array.seek(0)
            shape = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
            np.lib.format.write_array_header_1_0(array, shape)

    start, count, last = lines.tell(), 0, None
    parts: dict[str, dict[str, int]] = {}
    start_array(0)
    for record in records:
        if (record.corpus, record.id) == last:
            raise StateError(
                f'Sample {record.id} of "{subtask}" was dumped twice. Add each batch once, from '
                "one loop over the batches."
            )
        if corpora:
            first = {"first": count, "byte": lines.tell(), "samples": 0}
            parts.setdefault(corpora[record.corpus], first)["samples"] += 1
        count, last = count + 1, (record.corpus, record.id)
        lines.write(record.line)
        if array is not None:
            array.write(record.features)
    start_array(count)
    described = {"samples": count, "bytes": [start, lines.tell()], "feature_width": width}
    return described | ({"corpora": parts} if parts else {})


def _complete(
    subtasks: dict[str, Any], planned: Mapping[str, Any], ranks: Sequence[RankFile], folder: Path
) -> None:
    """Adds what the plan says of a sub-task, and refuses one that lacks samples."""
    name = planned["name"]
    reported = (sample for rank in ranks for sample in rank.header["skipped"])
    skipped = {(s.get("corpus"), s["id"]): s for s in reported if s["subtask"] == name}
    found = subtasks[name]["samples"] if name in subtasks else 0
    if not found or found + len(skipped) < planned["planned"]:
        raise StateError(
            f"The files in {folder / 'ranks'} hold {found:,} of the {planned['planned']:,} samples "
            f'of "{name}". Add every batch to the dump, on every rank.'
        )
    subtasks[name].update(classes=planned["classes"], skipped=[skipped[n] for n in sorted(skipped)])
