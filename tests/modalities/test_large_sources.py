"""Memory follows the batch and one source, and the batch is what it would be otherwise."""

import os
import tracemalloc

import numpy as np
import pytest
import soundfile

from taskdata import FileDataset, TaskdataError
from taskdata.modalities import base as cropping
from tests.support import files
from tests.support.loading import frozen, iterator, make_task, one_epoch

TASKS = {"audio": "audio_pretraining", "image": "mae_image_pretraining"}


def jitter(waveform):
    return waveform[np.random.randint(500) :] * np.random.rand()


def corner(image):
    left = np.random.randint(8)
    return image.crop((left, 0, left + 32, 32))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for split in ("train", "valid"):
        for n in range(9):
            rate = 8000 if n == 4 else 16_000
            files.write_audio(root / f"audio/{split}/{n}.wav", 900 + 9000 * n, rate, seed=n)
            name = f"image/{split}/{'ab'[n % 2]}/{n}.{'png' if n % 3 else 'jpg'}"
            files.write_image(root / name, (200 + 30 * n, 300), n)
    return root


@pytest.mark.parametrize(
    ("kind", "keys", "split"),
    [
        ("audio", "max_sample_size: 2000", "train"),
        ("audio", "max_sample_size: 2000", "valid"),
        ("audio", "max_sample_size: 2000, enable_padding: false", "train"),
        ("audio", "max_sample_size: 2000, enable_padding: false", "valid"),
        ("audio", "max_sample_size: 2000, echo: 3", "train"),
        ("audio", f"max_sample_size: 2000, echo: 2, transform: '{__name__}:jitter'", "train"),
        ("image", "input_size: 32", "train"),
        ("image", "input_size: 32", "valid"),
        ("image", "input_size: 32, echo: 3", "train"),
        ("image", "input_size: 32, sampler: {_name: image_size, multiple: 8}", "train"),
        ("image", f"input_size: 32, transform: '{__name__}:corner'", "train"),
    ],
)
def test_sources_that_are_cut_one_by_one_give_the_same_batches(
    data, monkeypatch, kind, keys, split
):
    arguments = TASKS[kind], f"task={{data: {data / kind}, batch_size: 9, {keys}}}"
    loads, load = [], FileDataset._decode_each
    monkeypatch.setattr(
        FileDataset,
        "_decode_each",
        lambda *given, **named: loads.append(1) or load(*given, **named),
    )
    expected, whole_batches = frozen(one_epoch(*arguments, split=split)), len(loads)
    monkeypatch.setattr(cropping, "CHUNK_BYTES", 0)
    assert frozen(one_epoch(*arguments, split=split)) == expected
    assert len(loads) > 2 * whole_batches


@pytest.mark.slow
@pytest.mark.parametrize("echo", [1, 3])
@pytest.mark.parametrize("kind", TASKS)
def test_a_batch_holds_one_large_source_at_a_time(tmp_path, monkeypatch, kind, echo):
    monkeypatch.setattr(cropping, "CHUNK_BYTES", 1 << 20)
    if kind == "audio":
        # Floats are read whole. Of whole numbers, only the crop would be.
        first = files.write_audio(tmp_path / "0.wav", 750_000, subtype="FLOAT")
        keys = "max_sample_size: 2000"
    else:
        first, keys = files.write_image(tmp_path / "0.png", (1000, 1000)), "input_size: 32"
    for n in range(1, 8):
        os.link(first, first.with_stem(str(n)))

    def peak(batch_size):
        own = f"task={{data: {tmp_path}, batch_size: {batch_size}, echo: {echo}, {keys}}}"
        with iterator(make_task(TASKS[kind], own, "dataset.num_workers=0")) as batches:
            tracemalloc.start()
            try:
                assert next(iter(batches))["nsentences"] == batch_size
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    peak(1)  # Imports count too.
    assert 3e6 < peak(8) < peak(1) + 1e6


def test_a_file_at_1_hz_is_a_broken_sample(tmp_path):
    soundfile.write(tmp_path / "slow.wav", np.zeros(80_000), 1)
    arguments = "audio_pretraining", f"task.data={tmp_path}"
    refusal = r"slow\.wav: its header says 1 Hz.* 64 times its rate"
    with pytest.raises(TaskdataError, match=refusal):
        make_task(*arguments)
    files.write_audio(tmp_path / "sound.wav", 900)
    with pytest.raises(TaskdataError, match=refusal):
        one_epoch(*arguments)
    assert [batch["id"].tolist() for batch in one_epoch(*arguments, "dataset.on_error=skip")] == [
        [1]
    ]


@pytest.mark.parametrize(
    ("kind", "key", "message"),
    [
        ("image", "input_size=50000", "input_size.* at most 8,?192"),
        ("image", "sampler={_name: image_size, size: [50000]}", "size.* at most 8,?192"),
        ("image", "input_size=8192", "18 images of 8,192 by 8,192 .* Lower batch_size"),
        ("audio", "sample_rate=2000000000", "sample_rate.* at most 4,?000,?000"),
    ],
)
def test_a_key_that_asks_for_a_huge_batch_is_refused(corpus, kind, key, message):
    with pytest.raises(TaskdataError, match=message):
        one_epoch(TASKS[kind], f"task={{data: {corpus / kind}, batch_size: 18}}", f"task.{key}")
