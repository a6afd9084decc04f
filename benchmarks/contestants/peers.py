"""DataLoader with torchvision, SPDL, Grain, Lhotse, webdataset, Energon and litData."""

import itertools
import os
import random
import shutil
import subprocess
import sys
import tarfile
import timeit
from pathlib import Path

import numpy as np
import soundfile
import soxr
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, io, transforms
from torchvision.transforms import v2

from benchmarks.contestants import work

torch.set_num_threads(1)  # The workers are what fills the cores.

_CROP = {"scale": (0.2, 1), "interpolation": transforms.InterpolationMode.BICUBIC}
_ON_PILLOW = transforms.Compose(
    [
        transforms.RandomResizedCrop(work.IMAGE_SIDE, **_CROP),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(work.MEAN, work.STD),
    ]
)
_ON_BYTES = v2.Compose(
    [
        v2.RandomResizedCrop(work.IMAGE_SIDE, antialias=True, **_CROP),
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(work.MEAN, work.STD, inplace=True),
    ]
)


def with_pillow(path):
    with Image.open(path) as image:
        return _ON_PILLOW(image.convert("RGB"))


def with_v2(path):
    return _ON_BYTES(io.decode_jpeg(io.read_file(path), mode=io.ImageReadMode.RGB)).numpy()


def read_speech(path):
    waveform, rate = soundfile.read(path, dtype="float32")
    if waveform.ndim > 1:  # The usual `mean(axis=1)` would halve a peer's speed.
        waveform = (waveform[:, 0] + waveform[:, 1]) / 2
    return waveform if rate == work.RATE else soxr.resample(waveform, rate, work.RATE)


def speech_batch(rows):
    waveforms = [read_speech(path) for path, _ in rows]
    length = min(work.MAX_SAMPLES, *map(len, waveforms))
    starts = (random.randint(0, len(waveform) - length) for waveform in waveforms)
    batch = np.stack([wave[at : at + length] for wave, at in zip(waveforms, starts, strict=True)])
    return torch.nn.functional.layer_norm(torch.from_numpy(batch), (length,))


class Mapped:
    def __init__(self, function, items):
        self.function, self.items = function, items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.function(self.items[index])


def _dataloader(dataset, workers, batch_size):
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    return work.endless(DataLoader(dataset, batch_size, shuffle=True, **options))


def _spdl(function, items, workers, batch_size=None):
    from spdl.pipeline import PipelineBuilder

    random.shuffle(items)
    builder = PipelineBuilder().add_source(work.endless(items)).pipe(function, concurrency=workers)
    if batch_size:
        builder = builder.aggregate(batch_size).pipe(np.stack)
    pipeline = builder.add_sink(4).build(num_threads=workers + 1)
    with pipeline.auto_stop():
        yield from pipeline


def _grain(function, items, workers, batch_size=None):
    import grain

    dataset = grain.MapDataset.source(items).shuffle(seed=0).repeat().map(function)
    dataset = dataset.batch(batch_size) if batch_size else dataset
    return iter(dataset.to_iter_dataset(grain.ReadOptions(workers, 2 * workers)))


def _torch(function, items, workers, batch_size=None):
    return _dataloader(Mapped(function, items), workers, batch_size)


_LOADERS = {"dataloader": _torch, "spdl": _spdl, "grain": _grain}


def photos(folder, loader, workers, pillow=False):
    function = with_pillow if pillow else with_v2
    return map(len, _LOADERS[loader](function, work.photo_paths(folder), workers, work.IMAGE_BATCH))


def image_folder(folder, rounds):
    seconds = timeit.repeat(lambda: datasets.ImageFolder(folder), number=1, repeat=rounds)
    return {"index": np.median(seconds)}


def speech(folder, loader, workers):
    if loader == "lhotse":
        batches = _lhotse(work.speech_batches(folder), workers)
    else:
        batches = _LOADERS[loader](speech_batch, work.speech_batches(folder), workers)
    return (batch.numel() / work.RATE for batch in batches)


def _lhotse(batches, workers):
    from lhotse import CutSet, Recording
    from lhotse.dataset.collation import collate_audio

    paths = {path for rows in batches for path, _ in rows}
    cuts = {path: Recording.from_file(path).to_cut() for path in paths}

    def cropped(rows):
        seconds = min(work.MAX_SAMPLES, *(frames for _, frames in rows)) / work.RATE
        return CutSet.from_cuts(cuts[path].truncate(duration=seconds) for path, _ in rows)

    def load(cut_set):
        audio, _ = collate_audio(cut_set)
        return torch.nn.functional.layer_norm(audio, audio.shape[1:])

    return _torch(load, list(map(cropped, batches)), workers)


def segments(folder, workers, seeks=True):
    from lhotse import CutSet, MonoCut, Recording, SupervisionSegment
    from lhotse.dataset.collation import collate_audio

    recordings = {path.name: Recording.from_file(path) for path in Path(folder).glob("*.flac")}

    def cut_of(row):
        recording, name = (
            recordings[row["audio_filepath"]],
            f"{row['audio_filepath']} {row['offset']}",
        )
        said = SupervisionSegment(name, recording.id, 0, row["duration"], text=row["text"])
        return MonoCut(name, row["offset"], row["duration"], 0, [said], recording=recording)

    def from_whole_file(cut):
        start, waveform = round(cut.start * work.RATE), cut.recording.load_audio()[0]
        return torch.from_numpy(waveform[start : start + cut.num_samples].copy())

    def load(cuts):
        audio = collate_audio(cuts)[0] if seeks else torch.stack(list(map(from_whole_file, cuts)))
        texts = [cut.supervisions[0].text for cut in cuts]
        return torch.nn.functional.layer_norm(audio, audio.shape[1:]), texts

    # A whole file takes so long that a batch of them would outlast a turn.
    rows = [own if seeks else own[:1] for own in work.segment_batches(folder)]
    batches = _torch(load, [CutSet.from_cuts(map(cut_of, own)) for own in rows], workers)
    return (audio.numel() / work.RATE for audio, _ in batches)


def _captioned(jpeg, caption):
    data = torch.frombuffer(bytearray(jpeg), dtype=torch.uint8)
    return _ON_BYTES(io.decode_jpeg(data, mode=io.ImageReadMode.RGB)), caption.decode()


def webdataset(folder, workers):
    import webdataset as wds

    shards = wds.WebDataset(sorted(map(str, Path(folder).glob("*.tar"))), shardshuffle=100)
    samples = shards.shuffle(200).map(lambda sample: _captioned(sample["jpg"], sample["txt"]))
    loader = DataLoader(samples, work.IMAGE_BATCH, num_workers=workers, persistent_workers=True)
    return (len(captions) for _, captions in work.endless(loader))


def energon(folder, workers):
    from megatron import energon

    own = Path(f"{folder}-energon-{workers}")  # It writes beside the shards.
    shutil.rmtree(own, ignore_errors=True)
    own.mkdir()
    for shard in Path(folder).glob("*.tar"):
        os.link(shard, own / shard.name)
    prepare = [Path(sys.executable).with_name("energon"), "prepare", own, "--non-interactive"]
    subprocess.run([*prepare, "--split-ratio=1,0,0", "--sample-type=CrudeWebdataset"], check=True)

    @energon.stateless
    def cook(sample):
        image, caption = _captioned(sample["jpg"], sample["txt"])
        return energon.CaptioningSample(
            **energon.basic_sample_keys(sample), image=image, caption=caption
        )

    class Encoder(energon.DefaultTaskEncoder):
        decoder = None
        cookers = (energon.Cooker(cook),)

    dataset = energon.get_train_dataset(
        own,
        batch_size=work.IMAGE_BATCH,
        shuffle_buffer_size=200,
        max_samples_per_sequence=100,
        task_encoder=Encoder(),
        worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=workers),
    )
    return (len(batch.caption) for batch in energon.get_loader(dataset))


def litdata(folder, workers):
    import litdata as ld

    own = Path(f"{folder}-litdata-{workers}")  # It reads only chunks in a format of its own.
    shutil.rmtree(own, ignore_errors=True)
    own.mkdir()
    chunks, numbers = ld.streaming.Cache(str(own), chunk_size=250), itertools.count()
    for path in sorted(Path(folder).glob("*.tar")):
        with tarfile.open(path) as shard:
            members = (shard.extractfile(member).read() for member in shard)
            for jpeg, caption in zip(members, members, strict=True):
                chunks[next(numbers)] = {"jpg": jpeg, "txt": caption}
    chunks.done()
    chunks.merge()
    samples = ld.StreamingDataset(
        str(own), shuffle=True, transform=lambda sample: _captioned(sample["jpg"], sample["txt"])
    )
    loader = ld.StreamingDataLoader(samples, batch_size=work.IMAGE_BATCH, num_workers=workers)
    return (len(captions) for _, captions in work.endless(loader))


def plain(folder, dataset, workers):
    batches = _dataloader(getattr(work, dataset)(folder), workers, work.IMAGE_BATCH)
    return (len(batch["target"]) for batch in batches)


def plain_start(folder, dataset, workers):
    return work.first_batch(lambda: plain(folder, dataset, workers))
