"""Small data files for tests."""

import io

import numpy as np
import soundfile
from PIL import Image


def contents(folder):
    """The bytes of its files, by name. It fails where a folder is left among them."""
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write_audio(path, samples, rate=16_000, channels=1, seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    waveform = np.random.RandomState(seed).uniform(-0.4, 0.5, (samples, channels))
    # Given the path, it would wait for the disk.
    soundfile.write(sound := io.BytesIO(), waveform, rate, **{"format": path.suffix[1:], **options})
    path.write_bytes(sound.getvalue())
    return path


def write_image(path, size=(48, 40), seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.RandomState(seed).randint(0, 256, (6, 6, 3), np.uint8)
    Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).save(path)
    return path


def write_text(path, lines, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    random = np.random.RandomState(seed)
    rows = (random.randint(0, 40, random.randint(1, 14)) for _ in range(lines))
    path.write_text("".join(" ".join(f"w{word}" for word in row) + "\n" for row in rows))
    return path


def write_corpus(root):
    for split, count, seed in (("train", 18, 100), ("valid", 5, 200)):
        for n in range(count):
            write_audio(root / "audio" / split / f"{n:02d}.wav", 4000 + 211 * n, seed=seed + n)
            write_image(root / "image" / split / "ab"[n % 2] / f"{n:02d}.png", seed=seed + n)
        write_text(root / "text" / f"{split}.txt", 4 * count, seed)
    return root
