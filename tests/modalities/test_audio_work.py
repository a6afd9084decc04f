"""Holds the speed of audio by counting its work, and its shortcuts to the plain way's bits."""

import sys
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import soundfile
import soxr

from taskdata import Draw, TaskdataError
from taskdata.modalities.audio import decoding, waveforms
from taskdata.modalities.audio.dataset import AudioDataset
from taskdata.modalities.audio.field import AudioConfig, AudioMaskSettings
from taskdata.modalities.masking import lowest
from tests.support import files

MASKS = AudioMaskSettings(0.5, 5, 0.05, False, 8, None, "[(8, 10, 5)] + [(8, 3, 2)] * 6")
DRAW = Draw(np.arange(4), 3, training=True)


def sounds(folder, extension="flac", kind=AudioDataset, file=None, **keys):
    for number in range(4):
        path = folder / f"{number}.{extension}"
        files.write_audio(path, 70_000 + 99 * number, seed=number, **(file or {}))
    return kind(AudioConfig(data=str(folder), **keys), "train")


def batch_of(dataset, draw=DRAW):
    return dataset.transform(dataset.load_for(draw), draw)["net_input"]["source"]


def calls_of(dataset, draw):
    """Those that the code of audio, masks and keys makes. All of them start with the GIL."""

    def count(frame, event, argument):
        caller = frame.f_back if event == "call" else frame
        name = caller.f_globals["__name__"]
        events[event] += name.startswith(("taskdata.modalities.", "taskdata.keys"))

    events = Counter()
    batch_of(dataset, draw)
    sys.setprofile(count)
    try:
        batch_of(dataset, draw)
    finally:
        sys.setprofile(None)
    return events["call"] + events["c_call"]


def test_a_batch_of_speech_and_its_masks_take_few_calls(tmp_path):
    plain, masked = sounds(tmp_path / "a"), sounds(tmp_path / "b", precompute_mask_config=MASKS)
    of_four, of_two = calls_of(plain, DRAW), calls_of(plain, Draw(np.arange(2), 3, True))
    assert (of_four - of_two) / 2 <= 52
    assert 2 * of_two - of_four <= 66
    assert calls_of(masked, DRAW) - of_four <= 60


@pytest.mark.parametrize("extension", ["flac", "wav"])
def test_samples_of_16_bits_become_floats_only_in_their_batch(tmp_path, extension):
    size = batch_of(dataset := sounds(tmp_path, extension)).nbytes
    tracemalloc.start()
    try:
        loaded = dataset.load_for(DRAW)
        assert tracemalloc.get_traced_memory()[0] < 0.6 * size
        tracemalloc.reset_peak()
        dataset.transform(loaded, DRAW)
        assert tracemalloc.get_traced_memory()[1] < 1.7 * size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(
    ("extension", "file"),
    [
        ("flac", {}),
        ("flac", {"subtype": "PCM_S8"}),
        ("flac", {"subtype": "PCM_24"}),
        ("flac", {"channels": 2, "rate": 44_100}),
        ("wav", {"channels": 3}),
        ("wav", {"rate": 48_000}),
        ("aiff", {}),
    ],
)
def test_a_batch_has_the_bits_that_floats_would_give(tmp_path, extension, file, normalize):
    dataset, plain = sounds(tmp_path, extension, file=file, normalize=normalize), []
    for path in sorted(tmp_path.glob(f"*.{extension}")):
        channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
        mono = channels.mean(axis=1)
        plain.append(mono if rate == 16_000 else soxr.resample(mono, rate, 16_000))
    assert [own.tobytes() for own in dataset.load(DRAW.ids)] == [own.tobytes() for own in plain]
    expected = dataset.transform(plain, DRAW)["net_input"]["source"]
    assert batch_of(dataset).tobytes() == expected.tobytes()


def test_a_subclass_is_handed_floats(tmp_path):
    class Louder(AudioDataset):
        def transform(self, loaded, draw):
            return super().transform([waveform * 2 for waveform in loaded], draw)

    louder = batch_of(sounds(tmp_path, kind=Louder, normalize=False))
    assert (louder == 2 * batch_of(sounds(tmp_path, normalize=False))).all()


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_ordinary_stereo_is_mixed_without_its_covariances(monkeypatch, dtype):
    stereo = np.random.RandomState(0).randint(-(2**15), 2**15, (150_000, 2)).astype(dtype)
    stereo[:3] = -0.0
    monkeypatch.delattr(waveforms, "_covariances")
    expected = waveforms.as_floats(stereo).mean(axis=1)
    assert waveforms.mixed_down(stereo).tobytes() == expected.tobytes()


def test_stereo_that_cancels_only_after_a_quiet_start_is_inverted():
    sound = np.random.RandomState(0).randint(-9000, 9000, 200_000).astype(np.int16)
    sound[:140_000] //= 100
    stereo = np.stack([sound, np.append(sound[:140_000], -sound[140_000:])], 1)
    assert (waveforms.mixed_down(stereo)[140_000:] * 2**15 == sound[140_000:]).all()


@pytest.mark.parametrize("spare", [-1, 0, 1])
def test_a_flac_is_read_whole_and_checked_on_either_side_of_small(tmp_path, monkeypatch, spare):
    data = (path := files.write_audio(tmp_path / "a.flac", 9000)).read_bytes()
    monkeypatch.setattr(decoding, "_SMALL_BYTES", len(data) + spare)
    assert (decoding.decode(str(path))[0] == soundfile.read(path)[0]).all()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(TaskdataError, match="damaged"):
        decoding.decode(str(path))


@pytest.mark.parametrize("count", [0, 1, 5, 12])
def test_one_count_for_all_rows_settles_ties_to_the_left(count):
    scores = np.random.RandomState(0).randint(0, 4, (9, 12)).astype(np.uint32)
    ranks = scores.argsort(kind="stable").argsort()
    assert (lowest(scores, np.array([count]), None) == (ranks < count)).all()
