"""What all contestants agree on."""

import itertools
import json
import time
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.memory import Peak

IMAGE_BATCH, IMAGE_SIDE = 16, 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
RATE, MIN_SAMPLES, MAX_SAMPLES, MAX_TOKENS = 16_000, 32_000, 320_000, 1_000_000
TEXT_BATCH, TEXT_BLOCK = 32, 512
SEGMENT_SECONDS, SEGMENT_BATCH = 10, 6
ROW, ROWS = 2048, 8
END_OF_TEXT = 50256  # GPT-2's last id.


def photo_paths(folder):
    return sorted(map(str, Path(folder).rglob("*.jpg")))


def speech_rows(folder):
    """The (path, frames at RATE) of a manifest's files that are long enough. All have one rate."""
    root, *lines = (Path(folder) / "train.tsv").read_text().splitlines()
    rows = [(f"{root}/{name}", int(frames)) for name, frames in (row.split("\t") for row in lines)]
    rate = soundfile.info(rows[0][0]).samplerate
    rows = [(path, frames * RATE // rate) for path, frames in rows]
    return [row for row in rows if row[1] >= MIN_SAMPLES]


def speech_batches(folder):
    """Batches of like length, for peers that have no token budget. Planning is not timed."""
    batches = [[]]
    for path, frames in sorted(speech_rows(folder), key=lambda row: (row[1], np.random.rand())):
        if (len(batches[-1]) + 1) * min(frames, MAX_SAMPLES) > MAX_TOKENS:
            batches.append([])
        batches[-1].append((path, frames))
    return [batches[number] for number in np.random.permutation(len(batches))]


def segment_batches(folder):
    """The rows of the manifest of segments, shuffled."""
    rows = list(map(json.loads, (Path(folder) / "train.jsonl").read_text().splitlines()))
    rows = [rows[number] for number in np.random.permutation(len(rows))]
    return [rows[at : at + SEGMENT_BATCH] for at in range(0, len(rows), SEGMENT_BATCH)]


def speech_like_sizes(count):
    """2 to 30 seconds, capped. Made in place, so that no temporary sets the peak of memory."""
    sizes, random = np.empty(count, np.int64), np.random.RandomState(0)
    for part in np.array_split(sizes, count // 100_000):
        part[:] = np.minimum(random.randint(2 * RATE, 30 * RATE, len(part)), MAX_SAMPLES)
    return sizes


def web_like_lengths(count, random):
    """In tokens: the median is 500, the mean 820, and one in twelve is longer than a row."""
    return random.lognormal(np.log(500), 1, count).astype(np.int64) + 2


def web_like_sizes(count):
    """Capped at a row, and made in place."""
    sizes, random = np.empty(count, np.int64), np.random.RandomState(0)
    for part in np.array_split(sizes, count // 100_000):
        part[:] = np.minimum(web_like_lengths(len(part), random), ROW)
    return sizes


class Packed:
    """Each batch's tokens, from pairs of those and its places. It keeps the fill so far."""

    def __init__(self, pairs):
        self._pairs, self._tokens, self._places = pairs, 0, 0

    def __iter__(self):
        return self

    def __next__(self):
        tokens, places = next(self._pairs)
        self._tokens, self._places = self._tokens + tokens, self._places + places
        return tokens

    @property
    def figures(self):
        return {"fill": self._tokens / self._places, "tokens": self._tokens}


def first_pass(meter, packed):
    """Seconds from the meter's start to the first batch, and to the last."""
    next(packed)
    meter.lap("batch")
    for _ in packed:
        pass
    meter.lap("rest")
    seconds = meter.figures
    return {"batch": seconds["batch"], "pass": seconds["batch"] + seconds["rest"], **packed.figures}


def first_batch(open_loader):
    """Seconds and memory until the loader that it opens gives a batch."""
    meter = Meter()
    next(iter(open_loader()))
    meter.lap("batch")
    return meter.figures


def endless(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


class Meter:
    """Seconds for each stage of planning, and the peak of memory above the start."""

    def __init__(self):
        self.figures = {}
        self._peak = Peak()
        self._since = time.perf_counter()

    def restart(self):
        self._since = time.perf_counter()

    def lap(self, name):
        self.figures[name] = time.perf_counter() - self._since
        self.figures[f"{name} MB"] = self._peak.mb()
        self.restart()


class PlainPhotos:
    """A dataset as users write them, for DataLoader and taskdata alike."""

    def __init__(self, folder):
        self.paths = photo_paths(folder)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        import torch
        from PIL import Image

        with Image.open(self.paths[index]) as image:
            left, top = (np.random.rand(2) * image.size / 4).astype(int)
            crop = image.convert("RGB").crop((left, top, image.width, image.height))
        pixels = np.array(crop.resize((IMAGE_SIDE, IMAGE_SIDE), Image.Resampling.BICUBIC))
        return {"source": torch.from_numpy(pixels).permute(2, 0, 1).float() / 255, "target": index}


class PlainRows:
    """The opposite: a sample costs almost nothing, so only the loader's own overhead shows."""

    uses_global_generators = False

    def __init__(self, folder):
        self.rows = np.zeros((100_000, 64), np.float32)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"source": self.rows[index], "target": index}
