import json
import shutil
import tarfile
from contextlib import suppress

import pytest
from hypothesis import given

import taskdata
from taskdata import DataError
from taskdata.errors import SampleError
from taskdata.tasks.exclusions import HEADING, entries_for, list_text, read_list
from tests.support.damage import damaged
from tests.support.files import write_audio, write_text
from tests.support.loading import frozen, iterator, make_task, one_epoch, sources_by_id


@pytest.fixture
def sounds(tmp_path):
    for number in range(5):
        write_audio(tmp_path / "sounds" / f"{number}.wav", 2000, seed=number)
    return tmp_path / "sounds"


def write_list(folder, *entries):
    path = folder / "list.jsonl"
    path.write_text("\n".join([HEADING, *map(json.dumps, entries)]))
    return f"task.exclude={path}"


def list_for(folder, task, *ids):
    entries = entries_for(task.dataset("train"), "train", dict.fromkeys(ids, "test"))
    (folder / "list.jsonl").write_text(list_text(entries))
    return f"task.exclude={folder}/list.jsonl"


def ids_of(name, *overrides, **arguments):
    batches = one_epoch(name, *overrides, **arguments)
    return sorted(index for batch in batches for index in batch["id"].tolist())


def test_the_other_samples_keep_their_ids_and_the_loss_is_counted(sounds, tmp_path, caplog):
    whole = sources_by_id(one_epoch("audio_pretraining", f"task.data={sounds}"))
    exclude = write_list(tmp_path, {"name": "1.wav"}, {"id": 3})
    rest = sources_by_id(one_epoch("audio_pretraining", f"task.data={sounds}", exclude))
    assert frozen(rest) == frozen({index: whole[index] for index in (0, 2, 4)})
    assert 'excluded 2 of 5 samples in "train"' in caplog.text


def test_a_list_follows_its_files_when_they_move_and_grow(sounds, tmp_path):
    exclude = list_for(tmp_path, make_task("audio_pretraining", f"task.data={sounds}"), 1)
    moved = sounds.rename(tmp_path / "moved")
    write_audio(moved / "00.wav", 2000)
    assert ids_of("audio_pretraining", f"task.data={moved}", exclude) == [0, 1, 3, 4, 5]


def test_a_manifest_of_absolute_paths_can_move_too(sounds, tmp_path):
    rows = "".join(f"{path}\t2000\n" for path in sorted(sounds.iterdir()))
    (tmp_path / "train.tsv").write_text(f"{sounds}\n{rows}")
    data = f"task.data={tmp_path}/train.tsv"
    exclude = list_for(tmp_path, make_task("audio_pretraining", data), 2)
    moved = sounds.rename(tmp_path / "moved")
    assert ids_of("audio_pretraining", data, f"task.root={moved}", exclude) == [0, 1, 3, 4]


def test_samples_with_one_name_are_told_apart(sounds, tmp_path):
    (shards := tmp_path / "shards").mkdir()
    for shard in "bc":
        with tarfile.open(shards / f"{shard}.tar", "w") as archive:
            for name in ("0.wav", "1.wav"):
                archive.add(sounds / name, name)
    exclude = list_for(tmp_path, make_task("audio_pretraining", f"task.data={shards}"), 2)
    assert ids_of("audio_pretraining", f"task.data={shards}", exclude) == [0, 1, 3]
    shutil.copy(shards / "b.tar", shards / "a.tar")
    with pytest.raises(DataError, match=r'list\.jsonl:2: "0\.wav" matches nothing in "train"'):
        ids_of("audio_pretraining", f"task.data={shards}", exclude)


def test_a_block_of_text_is_left_out_only_while_it_is_the_same_block(tmp_path):
    text = write_text(tmp_path / "a.txt", 20)
    own = [f"task.data={text}", "task.tokens_per_sample=16"]
    exclude = list_for(tmp_path, make_task("masked_lm", *own), 1)
    own[0] = f"task.data={text.rename(tmp_path / 'b.txt')}"
    assert ids_of("masked_lm", *own, exclude)[:2] == [0, 2]
    with pytest.raises(DataError, match=':2: id 1 matches nothing in "train"'):
        ids_of("masked_lm", *own, "task.tokens_per_sample=17", exclude)


def test_entries_hold_for_their_own_split_or_else_for_all(corpus, tmp_path):
    entries = {"name": "00.wav"}, {"split": "valid", "name": "01.wav"}, {"name": "17.wav"}
    own = f"task.data={corpus}/audio", write_list(tmp_path, *entries)
    assert ids_of("audio_pretraining", *own) == list(range(1, 17))
    assert ids_of("audio_pretraining", *own, split="valid") == [2, 3, 4]
    write_list(tmp_path, {"split": "valid", "name": "17.wav"})
    with pytest.raises(DataError, match=r':2: "17\.wav" matches nothing in "valid"'):
        ids_of("audio_pretraining", *own, split="valid")


def test_an_entry_may_be_for_a_split_that_the_run_does_not_load(tmp_path):
    for name in ("train/a", "test/b", "extra/c"):
        write_audio(tmp_path / f"data/{name}.wav", 2000)
    exclude = write_list(tmp_path, {"name": "b.wav"}, {"split": "extra", "name": "c.wav"})
    task = make_task("audio_pretraining", f"task.data={tmp_path}/data", exclude)
    assert [batch["id"].tolist() for batch in iterator(task)] == [[0]]
    assert list(task.datasets) == ["train"]


@pytest.mark.parametrize("given", [None, "train"])
def test_an_entry_may_be_for_a_sample_that_is_held_out_or_filtered(corpus, sounds, tmp_path, given):
    write_audio(sounds / "9.wav", 100)
    exclude = write_list(tmp_path, {"split": given, "name": "9.wav"})
    own = f"task.data={sounds}", "task.min_sample_size=200", exclude
    assert ids_of("audio_pretraining", *own) == [0, 1, 2, 3, 4]

    own = f"task.data={corpus}/image/train", "task.valid_fraction=0.9", "task.input_size=8"
    held = make_task("mae_image_pretraining", *own, splits=["valid"]).dataset("valid")
    exclude = write_list(
        tmp_path, *({"split": given, "name": held.sample_name(i)} for i in held.ids)
    )
    assert ids_of("mae_image_pretraining", *own, exclude) == ids_of("mae_image_pretraining", *own)


def test_a_misspelt_name_is_refused_by_its_line(test_data):
    case = test_data / "cases/tables_as_typed/exclude"
    with pytest.raises(DataError, match=r'list\.jsonl:3: "2\.pgn" matches nothing in any split'):
        ids_of("mae_image_pretraining", f"task={{data: {case}/images, exclude: {case}/list.jsonl}}")


@pytest.mark.parametrize("split", ["Train", " train ", "train.", "trian", "vaild", ""])
def test_a_misspelt_split_is_refused_by_its_line(sounds, tmp_path, split):
    exclude = write_list(tmp_path, {"split": "valid", "id": 0}, {"split": split, "id": 1})
    with pytest.raises(DataError, match=f'list.jsonl:3: there is no split "{split}"'):
        ids_of("audio_pretraining", f"task.data={sounds}", exclude)


def test_an_entry_holds_under_another_name_of_its_split(tmp_path):
    for name in ("train/a", "val/b", "val/c"):
        write_audio(tmp_path / f"data/{name}.wav", 2000)
    exclude = write_list(tmp_path, {"split": "val", "name": "b.wav"})
    assert ids_of("audio_pretraining", f"task.data={tmp_path}/data", exclude, split="valid") == [1]


def test_a_list_is_read_after_a_data_frame_has_filled_its_gaps(sounds, tmp_path):
    gaps = dict.fromkeys(["format", "version", "name", "id", "split"])
    exclude = write_list(tmp_path, {**gaps, "id": 3.0}, {**gaps, "name": "1.wav"})
    assert ids_of("audio_pretraining", f"task.data={sounds}", exclude) == [0, 2, 4]


@pytest.mark.parametrize("preload", [False, True])
def test_a_run_starts_despite_excluded_broken_files(sounds, tmp_path, preload):
    (sounds / "0.wav").write_bytes(b"RIFF")
    (sounds / "3.wav").write_bytes(b"")
    own = f"task.data={sounds}", f"task.preload={preload}"
    with pytest.raises(SampleError, match=r'3\.wav.*"taskdata check"'):
        one_epoch("audio_pretraining", *own, write_list(tmp_path, {"name": "0.wav"}))
    exclude = write_list(tmp_path, {"name": "0.wav"}, {"name": "3.wav"})
    iterator(make_task("audio_pretraining", *own, exclude)).try_loading()
    assert ids_of("audio_pretraining", *own, exclude) == [1, 2, 4]


def test_an_excluded_sample_may_be_too_long(sounds, tmp_path):
    write_audio(sounds / "9.wav", 9000)
    own = f"task.data={sounds}", "task.max_tokens=4000", write_list(tmp_path, {"name": "9.wav"})
    assert ids_of("audio_pretraining", *own) == [0, 1, 2, 3, 4]


def test_build_loader_takes_a_list(tmp_path):
    write_list(tmp_path, {"id": 1})
    samples = [{"x": number} for number in range(3)]
    with taskdata.build_loader(samples, 8, exclude=tmp_path / "list.jsonl") as batches:
        assert sorted(next(iter(batches))["x"].tolist()) == [0, 2]
    for index in (3, 10**30, -1):
        write_list(tmp_path, {"id": index})
        with pytest.raises(DataError, match=f":2: id {index} matches nothing"):
            taskdata.build_loader(samples, 8, exclude=tmp_path / "list.jsonl")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file. Check exclude"),
        ("", "is not an exclude list"),
        ("1.wav\n", "is not an exclude list"),
        (HEADING.replace("1", "2"), "has version 2"),
        (HEADING.replace("1", '"1"'), 'has version "1"'),
        (f'{HEADING}\n{{"id": 1.5}}', ":2: expected an entry"),
        (f"{HEADING}\n\n1.wav", ":3: expected an entry"),
        (f'{HEADING}\n{{"id": "1"}}', ":2: expected an entry"),
        (f'{HEADING}\n{{"name": "a", "copy": [3, 2]}}', ":2: expected an entry"),
        (f'{HEADING}\n{{"nane": "a"}}', 'Did you mean "name"'),
        ("\n".join([HEADING, *(f'{{"id": {n}}}' for n in range(5))]), "leaves out every sample"),
    ],
)
def test_a_bad_list_is_refused_by_its_key(sounds, tmp_path, text, message):
    if text is not None:
        (tmp_path / "list").write_text(text)
    with pytest.raises(DataError, match=rf"task\.exclude.*{message}"):
        one_epoch("audio_pretraining", f"task.data={sounds}", f"task.exclude={tmp_path}/list")


@given(damaged(f'{HEADING}\n{{"split": "train", "name": "a", "id": 1, "copy": [1, 2]}}\n'.encode()))
def test_a_damaged_list_is_read_or_refused(tmp_path, data):
    (tmp_path / "list").write_bytes(data)
    with suppress(DataError):
        entries = read_list(str(tmp_path / "list"), None)
        assert all(entry.name is not None or entry.id is not None for entry in entries.values())


def test_an_entry_holds_for_a_split_whose_name_has_a_comma_and_a_space(corpus, tmp_path):
    split = "train, valid"
    keys = f"task.data={corpus}/audio", f"dataset.train_subset='{split}'"
    exclude = write_list(tmp_path, {"split": split, "id": 0})
    assert ids_of("audio_pretraining", *keys, exclude, split=split)[0] == 1
