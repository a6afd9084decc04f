import shutil

import pytest

from taskdata import TaskdataError
from tests.support import files
from tests.support.loading import frozen, iterator, make_task

TASKS = {"audio": "audio_pretraining", "image": "mae_image_pretraining", "text": "masked_lm"}


def addresses(task, split):
    batches = iterator(task, split, num_workers=0)
    return {address for batch in batches for address in batches.addresses(batch)}


@pytest.mark.parametrize("mode", TASKS)
def test_valid_fraction_splits_the_samples_whatever_the_seed(corpus, mode):
    data = f"task.data={corpus / mode / ('train.txt' if mode == 'text' else 'train')}"
    keys = [data, "task.sample_break_mode=eos"] if mode == "text" else [data]
    held = [*keys, "task.valid_fraction=0.3"]
    task = make_task(TASKS[mode], *held, splits=("train", "valid"))
    train, valid = addresses(task, "train"), addresses(task, "valid")
    assert 0 < len(valid) == len(task.dataset("valid")) < len(train)
    assert train ^ valid == addresses(make_task(TASKS[mode], *keys), "train")
    reseeded = make_task(TASKS[mode], *held, "common.seed=9", splits=["valid"])
    assert addresses(reseeded, "valid") == valid


def test_a_file_keeps_its_side_when_others_are_added(tmp_path):
    def held_out(numbers):
        for number in numbers:
            files.write_audio(tmp_path / f"{number:03d}.wav", 50)
        keys = f"task.data={tmp_path}", "task.valid_fraction=0.2"
        return addresses(make_task("audio_pretraining", *keys, splits=["valid"]), "valid")

    before, after = held_out(range(0, 400, 2)), held_out(range(1, 400, 2))
    assert before == {address for address in after if int(address[-7:-4]) % 2 == 0}
    assert 60 < len(after) < 100


def test_valid_fraction_beside_a_validation_split_is_refused(corpus):
    with pytest.raises(TaskdataError, match=r"valid_fraction is set, but there is .*valid"):
        make_task("audio_pretraining", f"task.data={corpus}/audio", "task.valid_fraction=0.1")


def test_a_subtask_without_the_split_is_left_out_of_it_aloud(corpus, caplog):
    keys = f"task.audio.data={corpus}/audio/train", f"task.text.data={corpus}/text"
    task = make_task("multimodal_pretraining", *keys, splits=["valid"])
    assert {batch["subtask"] for batch in iterator(task, "valid")} == {"text"}
    assert 'audio is left out of "valid"' in caplog.text


def test_a_folder_called_val_is_the_validation_split(corpus, tmp_path):
    root = shutil.copytree(corpus / "audio", tmp_path / "audio")
    (root / "valid").rename(root / "val")
    assert (
        len(make_task("audio_pretraining", f"task.data={root}", splits=["valid"]).dataset("valid"))
        == 5
    )


def test_what_is_trained_on_is_never_also_validated_on(corpus, tmp_path):
    root = shutil.copytree(corpus / "audio", tmp_path / "audio")
    (root / "train").rename(root / "train-clean")
    task = make_task("audio_pretraining", f"task.data={root}", splits=["train", "valid"])
    assert (len(task.dataset("train")), len(task.dataset("valid"))) == (18, 5)
    task = make_task("audio_pretraining", f"task.data={root}", "task.train_subset=.")
    assert len(task.dataset("train")) == 23
    with pytest.raises(TaskdataError, match='no "valid" split'):
        task.load_dataset("valid")


@pytest.mark.parametrize("key", ["dataset.train_subset", "task.train_subset"])
@pytest.mark.parametrize("mode", TASKS)
def test_a_train_split_with_another_name_is_treated_as_train_is(corpus, tmp_path, mode, key):
    def batches(root, *keys):
        train = "clean" if "dataset.train_subset=clean" in keys else "train"
        task = make_task(TASKS[mode], f"task.data={root}", *keys, splits=[train, "valid"])
        return [frozen(list(iterator(task, split))) for split in (train, "valid")]

    usual, renamed = (shutil.copytree(corpus / mode, tmp_path / name) for name in "ab")
    (train,) = renamed.glob("train*")
    train.rename(train.with_stem("clean"))
    assert batches(renamed, f"{key}=clean") == batches(usual)
    for valid in tmp_path.glob("*/valid*"):
        valid.rename(valid.with_stem("test"))
    held = ["task.valid_fraction=0.3"]
    assert batches(renamed, f"{key}=clean", *held) == batches(usual, *held)


def test_a_class_called_train_is_refused_until_train_subset_settles_it(tmp_path):
    for name in ("car", "train", "truck"):
        files.write_image(tmp_path / name / "1.png")
    with pytest.raises(TaskdataError, match=r"car, truck beside it.*train_subset=train"):
        make_task("mae_image_pretraining", f"task.data={tmp_path}")
    task = make_task("mae_image_pretraining", f"task.data={tmp_path}", "task.train_subset=train")
    assert len(task.dataset("train")) == 1
    task = make_task("mae_image_pretraining", f"task.data={tmp_path}", "task.train_subset=.")
    assert task.dataset("train").classes == ["car", "train", "truck"]
