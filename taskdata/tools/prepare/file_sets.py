"""The splits that `prepare` finds, and the files that each kind of it writes."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from taskdata.corpus.config import CorpusConfig
from taskdata.corpus.formats.text import DICTIONARY_FILE
from taskdata.corpus.splits.names import TEST, TRAIN, VALID
from taskdata.errors import DataError, MissingSplitError
from taskdata.modalities.text.binarised import TokenFile
from taskdata.system.files import head_of
from taskdata.tools.output import Checksums, FileSet

_SPLITS = (TRAIN, VALID, TEST)
_AUDIO_MANIFEST = re.compile(rb"(/|\w+://)[^\t\r\n]*\n[^\t\r\n]+\t\d+\n")
_IMAGE_MANIFEST = re.compile(rb'\{"path": "(?:[^"\\]|\\.)*"(, "label": "(?:[^"\\]|\\.)*")?\}\n')


def _audio_manifests(folder: Path) -> Checksums:
    heads = {f"{split}.tsv": head_of(folder / f"{split}.tsv") for split in _SPLITS}
    roots = {name: h.partition(b"\n")[0] for name, h in heads.items() if _AUDIO_MANIFEST.match(h)}
    return {name: None for name, root in roots.items() if root == roots.get("train.tsv")}


def _image_manifests(folder: Path) -> Checksums:
    names = (f"{split}.jsonl" for split in _SPLITS)
    found = {name: None for name in names if _IMAGE_MANIFEST.match(head_of(folder / name))}
    return found if "train.jsonl" in found else {}


def _binarised_text(folder: Path) -> Checksums:
    found: dict[str, None] = {}
    for split in _SPLITS:
        with suppress(DataError):
            TokenFile(str(folder / split))
            found |= dict.fromkeys([f"{split}.bin", f"{split}.idx"])
    by_fairseq = (folder / "preprocess.log").exists()
    return {**found, DICTIONARY_FILE: None} if "train.idx" in found and not by_fairseq else {}


AUDIO = FileSet(r"(train|valid|test)\.tsv", "train.tsv", _audio_manifests, r"(valid|test)\.tsv")
IMAGES = FileSet(
    r"(train|valid|test)\.jsonl", "train.jsonl", _image_manifests, r"(valid|test)\.jsonl"
)
# Another's train1.bin or valid.bin would be read with our dictionary.
TEXT = FileSet(
    r"(train|valid|test)[0-9]*\.(bin|idx)|dict\.txt", "train.idx", _binarised_text, r"dict\.txt"
)


_Split = TypeVar("_Split")


def open_splits(cfg: CorpusConfig, open_split: Callable[[str], _Split]) -> dict[str, _Split]:
    """Each under its usual name, whatever the config calls it."""
    found, names = {}, {TRAIN: cfg.train_split, VALID: cfg.valid_split}
    if TEST not in names.values():
        names[TEST] = TEST
    for split, name in names.items():
        with suppress(MissingSplitError):
            found[split] = open_split(name)
    return found
