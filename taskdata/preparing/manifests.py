"""Manifests of a folder of audio or images, split as training would split the folder."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from taskdata.errors import DataError
from taskdata.modalities.audio import decoding as audio
from taskdata.modalities.image import decoding as image
from taskdata.modalities.splits import CorpusConfig, Split, find_split, labels_of, open_data
from taskdata.preparing.output import drafting
from taskdata.preparing.splits import SPLITS, find_splits
from taskdata.storage.addresses import child
from taskdata.storage.file_index import FileKind
from taskdata.storage.folders import inspect_files, list_folder, report_passed_over, require_files
from taskdata.storage.patterns import find_shards
from taskdata.storage.store import Store

DEFAULT_VALID_FRACTION = 0.01
# What a manifest's reader would take for something else, and bytes that are not UTF-8.
_UNFIT_FOR_TSV = re.compile(r"[\t\n\r\\\ud800-\udfff]")
_UNFIT_FOR_JSON = re.compile(r"\\")
# A spreadsheet would take the first four for a formula, and a reader would change the others.
_MISREAD_START = re.compile(r"""[-=+@~\s"']""")


class _File(NamedTuple):
    #: From the data's root.
    path: str
    folder: str | None
    header: list[int]


class _Found(NamedTuple):
    root: str
    splits: dict[str, list[_File]]
    left_out: list[dict[str, str]]


def prepare_audio(
    cfg: CorpusConfig, valid_fraction: float | None, out: Path, force: bool
) -> dict[str, Any]:
    kind = FileKind("audio", audio.EXTENSIONS, audio.probe)
    with drafting(out, r"(train|valid|test)\.tsv", "train.tsv", force) as draft:
        root, splits, left_out = _find(cfg, valid_fraction, kind, _UNFIT_FOR_TSV)
        if _UNFIT_FOR_TSV.search(root) or root != root.strip(" ,;"):
            raise DataError(f"A manifest cannot hold the root {root!r}. Rename the folder.")
        for split, files in splits.items():
            with open(draft / f"{split}.tsv", "w", encoding="utf-8") as manifest:
                manifest.write(f"{root}\n")
                for path, _, (frames, _) in files:
                    start = f"{root.rstrip('/')}/" if _MISREAD_START.match(path) else ""
                    manifest.write(f"{start}{path}\t{frames}\n")
    figures = {
        split: {
            "files": len(files),
            "hours": sum(file.header[0] / file.header[1] for file in files) / 3600,
        }
        for split, files in splits.items()
    }
    return {"splits": figures, "left_out": left_out, "keys": {"data": str(out)}}


def prepare_images(
    cfg: CorpusConfig, valid_fraction: float | None, out: Path, force: bool
) -> dict[str, Any]:
    kind = FileKind("image", image.EXTENSIONS, image.probe)
    with drafting(out, r"(train|valid|test)\.jsonl", "train.jsonl", force) as draft:
        root, splits, left_out = _find(cfg, valid_fraction, kind, _UNFIT_FOR_JSON)
        for split, files in splits.items():
            with open(draft / f"{split}.jsonl", "w", encoding="utf-8") as manifest:
                for path, folder, _ in files:
                    label = {} if folder is None else {"label": folder}
                    manifest.write(json.dumps({"path": path, **label}) + "\n")
    figures = {
        split: {"files": len(files), "classes": len({file.folder for file in files} - {None})}
        for split, files in splits.items()
    }
    keys = {"data": root, "manifest": f"{out}/{{split}}.jsonl"}
    return {"splits": figures, "left_out": left_out, "keys": keys}


def _find(
    cfg: CorpusConfig, valid_fraction: float | None, kind: FileKind, unfit: re.Pattern[str]
) -> _Found:
    store = open_data(cfg)
    _refuse_shards(store, store.root, kind)
    places = find_splits(cfg, partial(find_split, suffixes=()))
    if valid_fraction and "valid" in places:
        raise DataError(f"There is {places['valid'].address} already. Remove --valid-fraction.")
    found = _Found(store.root, {}, [])
    for split, where in places.items():
        if not where.is_folder:
            raise DataError(f"{where.address} is one file. Give a folder of {kind.name} files.")
        if where.address != store.root:
            _refuse_shards(store, where.address, kind)
        listing = list_folder(store, where.address, kind.extensions)
        require_files(listing, where.address, kind.name, kind.extensions)
        others = listing.other_files
        report_passed_over(where.address, len(others), min(others, default=""))
        names = [file.name for file in listing.files]
        columns = inspect_files(store, where.address, listing.files, kind)
        is_held = np.zeros(len(names), bool)
        if split == "train" and "valid" not in places:
            is_held = _held_out(where, names, valid_fraction)
        prefix = "" if where.address == store.root else f"{where.address.rpartition('/')[2]}/"
        has_classes = all("/" in name for name in names)
        rows = zip(names, columns["headers"].tolist(), columns["is_broken"], is_held, strict=True)
        for name, header, is_broken, held in rows:
            if is_broken or unfit.search(name):
                why = "it cannot be read" if is_broken else "a manifest cannot hold its name"
                found.left_out.append({"address": child(where.address, name), "why": why})
            else:
                file = _File(prefix + name, name.partition("/")[0] if has_classes else None, header)
                found.splits.setdefault("valid" if held else split, []).append(file)
        if split not in found.splits:
            last = found.left_out[-1]
            raise DataError(
                f'No file is left for "{split}". Of {last["address"]!r}, {last["why"]}. '
                "Mend the files."
            )
    return found._replace(splits={s: found.splits[s] for s in SPLITS if s in found.splits})


def _refuse_shards(store: Store, address: str, kind: FileKind) -> None:
    if find_shards(store, address, kind.extensions):
        raise DataError(
            f"{address}: archives and Parquet need no manifest. Train on them as they are, with "
            "valid_fraction if they have no validation split."
        )


def _held_out(where: Split, names: list[str], fraction: float | None) -> np.ndarray:
    if fraction is None:
        fraction = DEFAULT_VALID_FRACTION if len(names) > 1 else 0
    if fraction and len(names) < 2:
        raise DataError(f"{where.address} has too few files to share. Pass --valid-fraction 0.")
    held = replace(where, valid_fraction=fraction, held_out=True).select(lambda: labels_of(names))
    return np.zeros(len(names), bool) if held is None else held
