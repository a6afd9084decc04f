"""Generated files that cost about what real ones do to load, and the keys that train on them."""

import os

import numpy as np
import soundfile
import torch
from PIL import Image

MODES = ("audio", "image", "text")
_RATE = 16_000
_RECIPES_MEMORY = 40e9


class Workload:
    def __init__(self, folder):
        self.folder, self.on_gpu = folder, torch.cuda.is_available()
        has_affinity = hasattr(os, "sched_getaffinity")
        self.cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count()

    def keys_for(self, modes):
        """On a GPU, the batches of data2vec 2.0's recipes, cut down where memory is short."""
        if self.on_gpu:
            share = min(torch.cuda.get_device_properties(0).total_memory / _RECIPES_MEMORY, 1)
            sound, images, lines = (max(round(size * share), 1) for size in (1e6, 16, 4))
            preset, sound, side, tokens = "base", max(sound, 20 * _RATE), 224, 512
        else:
            preset, sound, images, lines, side, tokens = "tiny", 2 * _RATE, 2, 2, 64, 32
        sizes = {
            "audio": f"max_tokens: {sound}",
            "image": f"batch_size: {images}, input_size: {side}",
            "text": f"batch_size: {lines}, tokens_per_sample: {tokens}",
        }
        return [
            "task._name=multimodal_pretraining",
            *(f"task.{mode}={{{sizes[mode]}}}" for mode in modes),
            *(f"task.{mode}.data={self.folder / mode}" for mode in modes),
            *(f"task.mix.weights.{mode}=1" for mode in modes),
            f"model.preset={preset}",
            "common={bf16: true, log_interval: 1}",
            "dataset.disable_validation=true",
        ]

    def write(self):
        """Sound as long as LibriSpeech's, and photos as large as ImageNet's."""
        random = np.random.default_rng(0)
        files, longest, words = (64, 20, 1_000_000) if self.on_gpu else (4, 1, 5000)
        for mode in MODES:
            (self.folder / mode).mkdir()
        for number in range(files):
            path = self.folder / f"audio/{number}.flac"
            soundfile.write(path, _melody(random, random.uniform(0.25, 1) * longest), _RATE)
            _link_copies(path)
            path = self.folder / f"image/{number}.jpg"
            _picture(random).save(path, quality=90)
            _link_copies(path)
        lines = (random.zipf(1.2, words) % 30_000).reshape(-1, 50).tolist()
        text = "".join(" ".join(f"w{word}" for word in line) + "\n" for line in lines)
        (self.folder / "text/train.txt").write_text(text)


def _melody(random, seconds):
    samples, note = round(seconds * _RATE), _RATE // 8
    hertz = np.repeat(random.uniform(100, 1000, samples // note + 1), note)[:samples]
    return 0.3 * np.sin(2 * np.pi * np.cumsum(hertz) / _RATE) + random.normal(0, 0.01, samples)


def _picture(random):
    blotches = Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8)).resize((500, 375))
    grainy = np.asarray(blotches) + random.normal(0, 16, (375, 500, 1))
    return Image.fromarray(grainy.clip(0, 255).astype(np.uint8))


def _link_copies(path):
    """So that passes are long, at no cost in time or room."""
    for copy in range(1, 32):
        os.link(path, path.with_stem(f"{path.stem}-{copy}"))
