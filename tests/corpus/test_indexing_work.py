"""Holds the speed of a first index by counting its work: opens, bytes read, stats and calls."""

import builtins
import cProfile
import io
import os
import pstats
import threading
import time

import numpy as np
import pytest
import soundfile
from PIL import Image

from taskdata.corpus import probing
from taskdata.corpus.probing import HEAD_BYTES
from taskdata.storage.local import LocalStorage
from tests.support.loading import make_task

COUNT = 40


def folder_of(root, extension, count=COUNT):
    """The keys for that many files, each of which is several times as long as its head."""
    root.mkdir(exist_ok=True)
    first, noise = root / f"0.{extension}", np.random.RandomState(0).rand(400, 400)
    if is_image := extension in ("jpg", "png"):
        Image.fromarray((255 * noise).astype(np.uint8)).save(first)
    else:
        soundfile.write(first, noise.ravel(), 16_000)
    assert first.stat().st_size > 3 * HEAD_BYTES
    for number in range(1, count):
        os.link(first, root / f"{number}.{extension}")
    return "mae_image_pretraining" if is_image else "audio_pretraining", f"task.data={root}"


def spy_on_files(monkeypatch, root, on_open, on_read=lambda data: None):
    class Watched(io.FileIO):
        def read(self, size=-1):
            on_read(data := super().read(size))
            return data

    def watched_open(path, *rest, real=open, **options):
        if not str(path).startswith(str(root)):
            return real(path, *rest, **options)
        on_open(path)
        return Watched(path)

    monkeypatch.setattr(builtins, "open", watched_open)


@pytest.mark.parametrize("extension", ["jpg", "png", "wav", "flac"])
def test_a_file_is_opened_once_for_its_head_and_by_no_decoder(tmp_path, monkeypatch, extension):
    keys, opened, read, asked = folder_of(root := tmp_path / "data", extension), [], [], []
    spy_on_files(monkeypatch, root, opened.append, lambda data: read.append(len(data)))
    for owner, name in ((Image, "open"), (soundfile, "SoundFile")):
        monkeypatch.setattr(owner, name, None)
    stat = LocalStorage.stat
    monkeypatch.setattr(LocalStorage, "stat", lambda *own: asked.append(own[1]) or stat(*own))
    dataset = make_task(*keys).dataset("train")
    assert (len(dataset), dataset.files.is_broken.any()) == (COUNT, False)
    assert len(opened) == len(set(opened)) == COUNT
    assert not set(asked) & set(opened)  # The listing has told their sizes and versions.
    tail = HEAD_BYTES * (extension == "flac")  # Its last block bears out its length.
    assert COUNT * HEAD_BYTES <= sum(read) <= COUNT * (HEAD_BYTES + tail)


def test_a_jpeg_is_indexed_with_few_calls(tmp_path, monkeypatch):
    def calls_for(count):
        profile = cProfile.Profile(builtins=False)
        profile.runcall(make_task, *folder_of(tmp_path / str(count), "jpg", count))
        return pstats.Stats(profile).total_calls

    # Other threads' calls would not count.
    monkeypatch.setattr(probing, "thread_map_if_slow", lambda probe, items, _: map(probe, items))
    calls_for(10)  # A process's first read also looks for plugins.
    assert 0 < calls_for(300) - calls_for(100) < 200 * 60


def test_files_on_a_slow_file_system_are_opened_several_at_a_time(tmp_path, monkeypatch):
    def wait_for_server(path):
        threads.add(threading.get_ident())
        time.sleep(0.003)

    keys, threads = folder_of(root := tmp_path / "data", "jpg"), set()
    spy_on_files(monkeypatch, root, wait_for_server)
    make_task(*keys)
    assert len(threads) > 4
