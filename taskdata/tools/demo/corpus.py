"""A small corpus of ordinary files, each with structure that a masked part can be guessed from."""

from __future__ import annotations

import errno
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

from taskdata import keys
from taskdata.errors import DataError, summarise
from taskdata.system.cache_folder import make_private, private_folder
from taskdata.system.locks import locked

_SIDE = 96
_RATE = 16_000
_SPLIT_SIZES = {"train": 10, "valid": 1}
_SCALE_HERTZ = 220 * 2 ** (np.array([0, 2, 4, 7, 9, 12, 14, 16]) / 12)
_HABITS = {
    "baker": ("kneads the dough", "in the warm kitchen"),
    "sailor": ("mends the net", "on the windy deck"),
    "farmer": ("feeds the goats", "behind the old barn"),
    "painter": ("mixes the colours", "under the tall window"),
    "teacher": ("marks the essays", "at the wooden desk"),
    "doctor": ("reads the charts", "beside the white bed"),
}
_TIMES = ("every morning", "before noon", "after supper", "late at night")


def ensure_corpus(folder: Path) -> None:
    """Write the corpus, unless it is there. Any number of ranks may ask at once."""
    try:
        make_private(folder.parent)
        with locked(Path(f"{folder}.lock")):
            if not folder.exists():
                with private_folder(folder) as draft:
                    _write_splits(draft)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST) and folder.is_dir():
            return  # A node whose lock this one cannot see was first.
        raise DataError(
            f"Cannot write the demo corpus to {folder}: {summarise(error)}. "
            "Set TASKDATA_CACHE to a writable folder."
        ) from error


def _write_splits(folder: Path) -> None:
    for split, size in _SPLIT_SIZES.items():
        random = keys.generator(keys.derive("demo", split))
        _write_melodies(folder / "audio" / split, 24 * size, random)
        _write_patterns(folder / "image" / split, 48 * size, random)
        _write_stories(folder / "text" / f"{split}.txt", 150 * size, random)


def _write_melodies(folder: Path, count: int, random: np.random.RandomState) -> None:
    """A motif of three notes, repeated."""
    folder.mkdir(parents=True)
    for number in range(count):
        notes = np.resize(random.choice(_SCALE_HERTZ, 3, replace=False), random.randint(6, 13))
        note_samples = random.randint(_RATE // 5, _RATE // 3)
        phase = 2 * np.pi * np.cumsum(np.repeat(notes, note_samples)) / _RATE
        tone = sum(np.sin(harmonic * phase) / harmonic for harmonic in (1, 2, 3))
        fading = np.tile(np.linspace(1, 0.2, note_samples), len(notes))
        waveform = 0.3 * tone * fading + 0.01 * random.randn(len(phase))
        soundfile.write(folder / f"melody-{number:03d}.wav", waveform, _RATE)


def _write_patterns(folder: Path, count: int, random: np.random.RandomState) -> None:
    """Two colours in wide stripes, rings or checks."""
    rows, columns = np.mgrid[:_SIDE, :_SIDE] / _SIDE
    for number in range(count):
        across, down = columns - random.rand(), rows - random.rand()
        angle, waves = np.pi * random.rand(), 2 * np.pi * random.uniform(1, 2)
        patterns = {
            "stripes": np.sin(waves * (across * np.cos(angle) + down * np.sin(angle))),
            "rings": np.sin(waves * np.hypot(across, down)),
            "checks": np.sin(waves * across) * np.sin(waves * down),
        }
        name = list(patterns)[number % len(patterns)]
        dark, light = random.uniform(0, 110, 3), random.uniform(145, 255, 3)
        pixels = dark + (light - dark) * (patterns[name][:, :, None] + 1) / 2
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number:03d}.png")


def _write_stories(path: Path, count: int, random: np.random.RandomState) -> None:
    """Each trade has its own work and its own place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = []
    for _ in range(count):
        who, visitor = random.choice(list(_HABITS), 2, replace=False)
        work, place = _HABITS[who]
        when = random.choice(_TIMES)
        lines.append(f"{when} the {who} {work} {place} , and the {visitor} visits the {who} .\n")
    path.write_text("".join(lines), encoding="utf-8")
