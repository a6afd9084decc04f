"""What is measured of a sample, for each kind of dataset. This is what runs in a worker."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from taskdata.errors import SampleError
from taskdata.loading.dataset import Dataset, Draw
from taskdata.loading.file_dataset import FileDataset
from taskdata.loading.tracing import each_sample
from taskdata.modalities.audio import decoding
from taskdata.modalities.audio.dataset import AudioDataset
from taskdata.modalities.audio.limits import require_resamplable
from taskdata.modalities.image.dataset import ImageDataset
from taskdata.modalities.text.dataset import TextDataset

DIGEST_BYTES = 16
#: A thousandth of full scale is -60 dB.
_SILENT_PEAK = 1e-3
#: Shorter samples and lines, such as headings, are alike or unknown by chance.
FEWEST_TOKENS = 8
# They differ between two copies of a sample.
_NOT_CONTENT = ("id", "target", "precomputed_mask")


class Measured(NamedTuple):
    #: Equal for exact duplicates. None if the sample is not to be compared.
    digest: bytes | None = None
    #: The kind of fault that the sample has by itself, and the particulars.
    fault: tuple[str, str] | None = None
    rate: int = 0
    #: Along the first axis of a plugin's `source`.
    length: int = -1
    tokens: int = 0
    unknown: int = 0
    #: Eight bytes for each line of text that is long enough to compare.
    lines: bytes = b""


class Examiner(Dataset):
    """Stands in for a dataset, so that the loader's workers run it and name what is broken.

    This one knows nothing of the dataset, and goes by what the model would get of each sample.
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.load_traits = replace(dataset.load_traits, is_instant=False)

    def __len__(self) -> int:
        return len(self.dataset)

    def address(self, index: int) -> str:
        return self.dataset.address(index)

    def load(self, ids: np.ndarray) -> None:
        return None

    def transform(self, loaded: None, draw: Draw) -> dict[str, Any]:
        return {"measured": self.measure(draw)}

    def measure(self, draw: Draw) -> list[Measured]:
        def measure_one(index: int) -> Measured:
            batch = self._finite(self.dataset.read(_alone(draw, index)), index)
            inputs = batch.get("net_input", batch)
            shape = list(getattr(inputs.get("source"), "shape", ()))
            content = {key: value for key, value in inputs.items() if key not in _NOT_CONTENT}
            digest = _digest(content) if content else None
            return Measured(digest, length=shape[1] if len(shape) > 1 else -1)

        return each_sample(draw.ids, measure_one, self.address)

    def _finite(self, batch: dict[str, Any], index: int) -> dict[str, Any]:
        for key, value in _leaves(batch):
            is_real = isinstance(value, np.ndarray) and value.dtype.kind in "fc"
            # A label may be NaN to say that there is none.
            if is_real and key != "target" and not np.isfinite(value).all():
                raise SampleError(f'{self.address(index)}: "{key}" holds NaN or infinite values.')
        return batch

    def _try_transform(self, loaded: list[Any], draw: Draw) -> None:
        """A dataset may leave decoding to `transform`, as for video, or run the user's code."""
        waiting = iter(loaded)
        self.dataset.each_file(
            draw.ids,
            lambda i: self._finite(self.dataset.transform([next(waiting)], _alone(draw, i)), i),
        )


class FileExaminer(Examiner):
    def measure(self, draw: Draw) -> list[Measured]:
        dataset = self.dataset
        self._try_transform(dataset.load(draw.ids), draw)

        def measure_one(index: int) -> Measured:
            if isinstance(data := dataset.files.read([index])[0], Exception):
                raise data
            return Measured(_digest(data))

        return dataset.each_file(draw.ids, measure_one)


class ImageExaminer(Examiner):
    def measure(self, draw: Draw) -> list[Measured]:
        dataset, measured = self.dataset, []
        # Decoded images are large. Only where a network is waited for is it worth holding many.
        for ids in dataset.lots(draw.ids) if self.is_remote else np.split(draw.ids, len(draw.ids)):
            loaded = dataset.load(ids)
            if dataset.cfg.transform:
                self._try_transform(loaded, Draw(ids, draw.pass_key, draw.training))
            measured += self._whole_pictures(ids, iter(loaded))
            del loaded
        return measured

    def _whole_pictures(self, ids: np.ndarray, pictures: Iterator[Any]) -> list[Measured]:
        def measure_one(index: int) -> Measured:
            whole = next(pictures).decoded(least_side=1, side=1)
            return Measured(_digest([whole.pixels, whole.orientation]))

        return self.dataset.each_file(ids, measure_one)


class AudioExaminer(Examiner):
    """Decodes for itself: the dataset hides a file's own rate, and stops at a wrong length."""

    def measure(self, draw: Draw) -> list[Measured]:
        return [own for ids in self.dataset.lots(draw.ids) for own in self._lot(ids, draw)]

    def _lot(self, ids: np.ndarray, draw: Draw) -> list[Measured]:
        sources = iter(self.dataset.files.sources(ids.tolist()))
        return self.dataset.each_file(ids, lambda i: self._one(i, next(sources), draw))

    def _one(self, index: int, source: str | BinaryIO | Exception, draw: Draw) -> Measured:
        if isinstance(source, Exception):
            raise source
        dataset, fault = self.dataset, None
        waveform, rate, stated = decoding.decode(source)
        target = dataset.cfg.sample_rate
        require_resamplable(decoding.resampled_length(len(waveform), rate, target), rate, target)
        frames = int(dataset.headers[index, 0])
        is_wrong = frames not in (len(waveform), stated)
        is_listed = dataset.manifest_of(index) is not None
        if dataset.files.index["is_broken"][index] or (is_wrong and not is_listed):
            raise dataset.changed(index)
        if is_wrong:
            fault = "wrong_length", f"it has {len(waveform)} frames, and the manifest says {frames}"
        elif np.ptp(waveform) < 2 * _SILENT_PEAK:
            fault = "silent", "it never reaches -60 dB"
        elif dataset.cfg.transform:
            resampled = decoding.resample(waveform, rate, target)
            self._try_transform([resampled], _alone(draw, index))
        return Measured(_digest([waveform, rate]), fault, rate)


class TextExaminer(Examiner):
    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._unk, self._eos = dataset.dictionary.unk(), dataset.dictionary.eos()

    def measure(self, draw: Draw) -> list[Measured]:
        blocks, lengths = self.dataset.load(draw.ids)
        rows = blocks.astype("<u4")
        ends = [rows.shape[1]] * len(rows) if lengths is None else lengths.tolist()
        return [self._one(row[:end]) for row, end in zip(rows, ends, strict=True)]

    def _one(self, tokens: np.ndarray) -> Measured:
        count, unknown = len(tokens), int(np.count_nonzero(tokens == self._unk))
        if count < FEWEST_TOKENS:
            return Measured(tokens=count, unknown=unknown)
        ends = np.flatnonzero(tokens == self._eos).tolist()
        lines = b"".join(
            hashlib.blake2b(tokens[before + 1 : end].data, digest_size=8).digest()
            for before, end in zip([-1, *ends], ends, strict=False)
            if end - before > FEWEST_TOKENS
        )
        fault = None
        if 2 * unknown > count:
            fault = "unknown_tokens", f"{unknown} of its {count} tokens are not in the dictionary"
        digest = hashlib.sha256(tokens.data).digest()[:DIGEST_BYTES]
        return Measured(digest, fault, tokens=count, unknown=unknown, lines=lines)


def examiner_for(dataset: Dataset) -> Examiner:
    """A subclass that reads its samples in another way is taken for any other dataset."""
    for built_in, examiner in (
        (AudioDataset, AudioExaminer),
        (ImageDataset, ImageExaminer),
        (TextDataset, TextExaminer),
    ):
        is_as_built_in = all(
            getattr(type(dataset), method, None) is getattr(built_in, method, None)
            for method in ("load", "decode", "transform")
        )
        if isinstance(dataset, built_in) and is_as_built_in:
            return examiner(dataset)
    is_of_files = isinstance(dataset, FileDataset) and type(dataset).load is FileDataset.load
    return FileExaminer(dataset) if is_of_files else Examiner(dataset)


def _alone(draw: Draw, index: int) -> Draw:
    return Draw(np.array([index]), draw.pass_key, draw.training)


def _digest(content: Any) -> bytes | None:
    """None if it holds anything but arrays, images and plain values."""
    hasher = hashlib.sha256()
    for key, value in _leaves(content):
        if isinstance(value, np.ndarray):
            data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
            hasher.update(f"{key!r} {value.dtype} {value.shape}".encode())
            hasher.update(data)
        elif isinstance(value, bytes):
            hasher.update(f"{key!r} {len(value)}".encode())
            hasher.update(value)
        elif isinstance(value, (str, int, float, np.generic)) or value is None:
            hasher.update(ascii((key, value)).encode())
        else:
            return None
    return hasher.digest()[:DIGEST_BYTES]


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """What is in nested dicts and lists, with tensors and images as arrays."""
    if isinstance(value, Mapping):
        for name, entry in value.items():
            yield from _leaves(entry, str(name))
    elif isinstance(value, (list, tuple)):
        for entry in value:
            yield from _leaves(entry, key)
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        yield from _leaves(value.tolist(), key)
    elif isinstance(value, Image.Image):
        yield key, np.asarray(value)
    elif hasattr(value, "is_floating_point") and str(value.layout) == "torch.strided":
        # NumPy lacks bfloat16.
        yield key, (value.double() if value.is_floating_point() else value).numpy(force=True)
    else:
        yield key, value
