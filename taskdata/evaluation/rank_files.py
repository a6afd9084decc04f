"""One rank's file: a header, its samples in the data's order, and a SHA-256 of all that.

The header is a line of JSON. So is each sample, followed by the raw float32 of its features.
"""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from taskdata.errors import StateError, require_version, summarise
from taskdata.evaluation.files import FORMAT_VERSION, json_line
from taskdata.system.files import atomic_write

_CHECKSUM_BYTES = 65
_CHUNK_BYTES = 1 << 16


class Record(NamedTuple):
    """Records sort in the data's order."""

    subtask: int
    id: int
    line: bytes
    features: bytes


def write_rank_file(path: Path, header: Mapping[str, Any], records: Iterable[bytes]) -> None:
    hasher = hashlib.sha256()
    with atomic_write(path) as file:
        for part in itertools.chain([json_line({"version": FORMAT_VERSION, **header})], records):
            hasher.update(part)
            file.write(part)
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
                require_version(path, self.header["version"], FORMAT_VERSION)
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

    def __iter__(self) -> Iterator[Record]:
        places = {own["name"]: place for place, own in enumerate(self.header["subtasks"])}
        widths, offset = self.header["widths"], self._start
        while offset < self._end:
            records = []
            # Opened anew for each chunk: there may be more ranks than a process may have files.
            with open(self.path, "rb") as file:
                stop = min(file.seek(offset) + _CHUNK_BYTES, self._end)
                while offset < stop:
                    result = json.loads(line := file.readline())
                    features = file.read(4 * widths[result["subtask"]])
                    records.append(Record(places[result["subtask"]], result["id"], line, features))
                    offset += len(line) + len(features)
            yield from records
