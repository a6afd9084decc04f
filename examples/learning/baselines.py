"""Features that need no model, of the same inputs and for the same probe."""

from pathlib import Path

import torch
from tokenizer import TOKENS
from torch.nn import functional as F

import taskdata

WINDOW, HOP, BANDS, PARTS = 400, 160, 40, 8


def log_mel(waveform: torch.Tensor) -> torch.Tensor:
    """Each band's mean in each eighth of a 16 kHz recording."""
    mels = torch.log1p(torch.linspace(0, 8000, WINDOW // 2 + 1) / 700)
    centres = torch.arange(1, BANDS + 1)[:, None]
    filters = (1 - (mels / mels[-1] * (BANDS + 1) - centres).abs()).clamp_min(0)
    spectra = waveform.stft(WINDOW, HOP, window=torch.hann_window(WINDOW), return_complex=True)
    return F.adaptive_avg_pool1d((filters @ spectra.abs().square() + 1e-2).log(), PARTS).flatten()


def pixels(image: torch.Tensor) -> torch.Tensor:
    return image.mean(dim=0).flatten()


def bag_of_words(tokens: torch.Tensor) -> torch.Tensor:
    return tokens.bincount(minlength=TOKENS).float()


FEATURES = {"audio": log_mel, "image": pixels, "text": bag_of_words}


def plain_features(source: torch.Tensor, mode: str, padding_mask=None) -> torch.Tensor:
    if padding_mask is not None:
        source = [row[~padding] for row, padding in zip(source, padding_mask, strict=True)]
    return torch.stack([FEATURES[mode](row) for row in source])


def probe_plain_features(cfg, split: str, out: Path) -> None:
    task = taskdata.setup_task(cfg)
    for name, folder in {"train": out / "fit", split: out}.items():
        task.load_dataset(name)
        with (
            task.get_batch_iterator(task.dataset(name), evaluation=True) as batches,
            taskdata.ResultDump(folder, batches) as dump,
        ):
            for batch in batches:
                dump.add(batch, {"features": plain_features(**batch["net_input"])})
        taskdata.merge_results(folder)
    taskdata.evaluate_results(out, "linear_probe")
