import shutil
import time

import pytest

from taskdata import TaskdataError
from taskdata.corpus import file_column
from tests.support import files
from tests.support.loading import iterator, make_task


def audio(root):
    return make_task("audio_pretraining", f"task.data={root}")


def sizes(root):
    return audio(root).dataset("train").sizes.tolist()


def test_files_are_in_order_of_path_and_litter_is_passed_over(tmp_path):
    for number, name in enumerate(["B.WAV", "a-b.wav", "a/z.flac", "a0.wav", "é.wav"]):
        files.write_audio(tmp_path / "data" / name, 100 + number)
    for litter in (".DS_Store", "._a0.wav", "README.md", "__MACOSX/x.wav", ".git/y.wav"):
        (tmp_path / "data" / litter).parent.mkdir(exist_ok=True)
        (tmp_path / "data" / litter).write_text("not audio")
    (tmp_path / "data/a/loop").symlink_to(tmp_path / "data")
    (tmp_path / "data/ü").symlink_to(files.write_audio(tmp_path / "other/x.wav", 105).parent)
    assert sizes(tmp_path / "data") == [100, 101, 102, 103, 104, 105]


def test_nothing_is_written_beside_the_data(corpus, tmp_path):
    root = shutil.copytree(corpus, tmp_path / "copy")
    before = sorted(root.rglob("*"))
    keys = [f"task.{name}.data={root / name}" for name in ("audio", "image", "text")]
    assert list(iterator(make_task("multimodal_pretraining", *keys)))
    assert sorted(root.rglob("*")) == before


def test_a_cached_index_opens_no_file_until_one_changes(tmp_path, monkeypatch):
    for name in "ab":
        files.write_audio(tmp_path / f"{name}.wav", 100)
    assert sizes(tmp_path) == [100, 100]
    with monkeypatch.context() as patch:
        patch.delattr("taskdata.corpus.probing.probe_file")
        assert sizes(tmp_path) == [100, 100]
    files.write_audio(tmp_path / "b.wav", 200)
    assert sizes(tmp_path) == [100, 200]


def test_a_large_corpus_is_compared_by_folder_and_a_rewritten_file_is_caught_on_reading(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(file_column, "MAX_FILES_COMPARED", 0)
    monkeypatch.setattr(file_column, "FILES_SAMPLED", 1)  # A start does not look at b.wav.
    files.write_audio(tmp_path / "deep/a.wav", 100)
    assert sizes(tmp_path) == [100]
    time.sleep(0.02)  # Past the file system's clock tick.
    files.write_audio(tmp_path / "deep/b.wav", 200)
    assert sizes(tmp_path) == [100, 200]
    files.write_audio(tmp_path / "deep/b.wav", 300)
    with pytest.raises(TaskdataError, match=r"b\.wav has changed since it was indexed"):
        list(iterator(audio(tmp_path)))
    assert sizes(tmp_path) == [100, 300]


@pytest.mark.parametrize("keys", ["", "/train.tsv", ", manifest: list.txt"])
def test_a_mended_file_is_read_in_the_very_next_run(tmp_path, monkeypatch, keys):
    monkeypatch.setattr(file_column, "MAX_FILES_COMPARED", 0)
    monkeypatch.setattr(file_column, "MAX_FILES_COMPARED", 0)
    files.write_audio(tmp_path / "a.wav", 900)
    (tmp_path / "b.wav").write_text("broken")
    (tmp_path / "list.txt").write_text("a.wav\nb.wav")
    if "tsv" in keys:
        (tmp_path / "train.tsv").write_text(".\na.wav\t900\nb.wav\t900")
    arguments = "audio_pretraining", f"task={{data: {tmp_path}{keys}}}", "dataset.on_error=skip"
    first, again = (make_task(*arguments) for _ in range(2))
    assert first.dataset("train").files.index.folder == again.dataset("train").files.index.folder
    assert first.dataset("train").suspect_ids().unreadable.tolist() == [1]
    files.write_audio(tmp_path / "b.wav", 900)
    assert [batch["nsentences"] for batch in iterator(make_task(*arguments))] == [2]
