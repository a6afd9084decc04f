"""Folders as people have them, for each modality."""

import os

import pytest

from taskdata import TaskdataError
from tests.support import files
from tests.support.loading import frozen, one_epoch, sources_by_id

# In order of code points, whatever the file system, its case rules and the locale.
NAMES = ["007/10", "007/9", "B", "a b", "a-b", "a/z", "a0", "é"]
LITTER = [
    ".DS_Store",
    "._B{}",
    "__MACOSX/B{}",
    ".git/x{}",
    "README.md",
    "a/README.txt",
    "Thumbs.db",
]
KINDS = {
    "audio_pretraining": (".wav", lambda path, seed: files.write_audio(path, 500, seed=seed)),
    "mae_image_pretraining": (".png", lambda path, seed: files.write_image(path, seed=seed)),
    "masked_lm": (".txt", lambda path, seed: files.write_text(path, 3, seed)),
}


def samples(task, root):
    batches = one_epoch(task, f"task.data={root}", evaluation=True)
    return frozen(list(sources_by_id(batches).values()))


@pytest.mark.parametrize("task", KINDS)
def test_an_untidy_folder_gives_what_a_tidy_one_does(tmp_path, task):
    (extension, write), tidy, untidy = KINDS[task], tmp_path / "tidy", tmp_path / "untidy"
    for number, name in reversed(list(enumerate(NAMES))):
        write(tidy / f"{number}{extension}", number)
        write(untidy / f"{name}{extension.upper() if number % 2 else extension}", number)
    for litter in LITTER:
        path = untidy / litter.format(extension)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"\0\5\26\7")
    for linked in ("007", f"B{extension}"):
        (untidy / linked).symlink_to((untidy / linked).rename(tmp_path / linked))
    (untidy / "a/up").symlink_to("..")
    (untidy / "itself").symlink_to("itself")
    (tmp_path / "007/back").symlink_to(untidy)
    assert samples(task, untidy) == samples(task, tidy)


def test_the_order_of_a_listing_does_not_matter(corpus, tmp_path, monkeypatch):
    class Reversed(list):
        def __enter__(self):
            return reversed(self)

        def __exit__(self, *error):
            return None

    expected, scandir = samples("audio_pretraining", corpus / "audio"), os.scandir
    with monkeypatch.context() as patch:
        patch.setenv("TASKDATA_CACHE", str(tmp_path))
        patch.setattr(os, "scandir", lambda path: Reversed(scandir(path)))
        assert samples("audio_pretraining", corpus / "audio") == expected


@pytest.mark.parametrize("task", KINDS)
def test_a_dead_link_with_a_samples_name_is_reported(tmp_path, task):
    extension, write = KINDS[task]
    write(tmp_path / f"a{extension}", 0)
    (tmp_path / f"dead{extension}").symlink_to("nowhere")
    with pytest.raises(TaskdataError, match=rf"dead\{extension}"):
        samples(task, tmp_path)
