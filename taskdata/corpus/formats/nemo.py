"""NeMo's tarred sets: `audio_N.tar`, with a manifest of them all and perhaps one for each."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from taskdata.addresses import without_extension
from taskdata.corpus.classes import whole_number
from taskdata.corpus.formats.base import TEXT, CorpusFile, Listing, Query
from taskdata.corpus.formats.path_list_file import SKIP_ME
from taskdata.corpus.formats.rows import Format
from taskdata.corpus.table import Row
from taskdata.errors import DataError
from taskdata.registry import register_format

_MANIFEST = re.compile(
    r"(?P<folder>(?:.*/)?)(?:tarred_audio_manifest(?:_version_(?P<version>\d+))?"
    r"|(?P<shard>sharded_manifests/manifest_\d+))\.jsonl?(?:\.(?:gz|bz2|xz|zst))?"
)
# A further row of one recording gets such a name.
_FURTHER_ROW = re.compile(r"-sub[1-9]\d*$")
_TARS_ALONE = "Copy it again, or read the tars alone with format=archive."


@register_format("nemo")
class NemoTarred(Format):
    """NeMo's tarred sets of audio, with their transcripts and labels."""

    title = "NeMo's tarred set"
    keeps_archive_order = True

    def serves(self, query: Query) -> bool:
        return query.sample.role in ("audio", TEXT)

    def usual_names(self, query: Query) -> Iterable[str]:
        return ["tarred_audio_manifest.json"]

    def claim(self, listing: Listing, query: Query) -> Iterable[str]:
        """Of a set's manifests, its latest whole one has all that the others have."""
        sets: dict[str, dict[str, int]] = {}
        for match in filter(None, map(_MANIFEST.fullmatch, listing.files)):
            rank = -1 if match["shard"] else int(match["version"] or 0)
            sets.setdefault(match["folder"], {})[match[0]] = rank
        sets = {f: ranks for f, ranks in sets.items() if _is_set(listing, f, min(ranks))}
        shards = tuple(f"{folder}audio_" for folder in sets)
        listing.stand_for(p for p in listing.files if p.startswith(shards) and p.endswith(".tar"))
        listing.stand_for(path for ranks in sets.values() for path in ranks)
        return [p for ranks in sets.values() for p in ranks if ranks[p] == max(ranks.values())]

    def rows(self, file: CorpusFile) -> Iterator[Row]:
        up = "../" * ("/sharded_manifests/manifest_" in file.address)
        line, last_shard, names = 0, None, set[str]()
        for line, record in file.records("audio_filepath"):
            if (shard := whole_number(str(record.get("shard_id")))) is None:
                raise DataError(f"{file.address}:{line} has no shard_id. {_TARS_ALONE}")
            names, last_shard = names if shard == last_shard else set(), shard
            # Without its extension, since a tar may have another codec than its rows.
            name = without_extension(str(record["audio_filepath"]))
            # A manifest that was filtered may have lost a recording's first row.
            if (first := _FURTHER_ROW.sub("", name)) in names or "offset" in record:
                name = first
            names.add(name)
            if not record.get(SKIP_ME):
                yield {**record, "audio": f"{up}audio_{shard}.tar/{name}"}
        if not line:
            raise DataError(f"{file.address} is empty. {_TARS_ALONE}")


def _is_set(listing: Listing, folder: str, manifest: str) -> bool:
    """Tars that have moved, or whose rows do not name them, are read by themselves."""
    tars = [path for path in listing.files if path.startswith(folder) and path.endswith(".tar")]
    if tars and not any(path.startswith(f"{folder}audio_") for path in tars):
        return False
    first = next(listing.file(manifest).records("audio_filepath"), None)
    return first is None or "shard_id" in first[1]
