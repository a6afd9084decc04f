"""Samples with several fields."""

import json
import shutil

import numpy as np
import pytest
import torch

import taskdata
from taskdata.testing import check_field, check_task
from tests.support.files import write_audio, write_image
from tests.support.loading import frozen, iterator, make_task, one_epoch
from tests.support.objectives import write_rows
from tests.support.packing import files_below, write_tar
from tests.support.text import write_tokenizer

COUNT = 6
SAID = [" ".join(f"w{n + k}" for k in range(n + 1)) for n in range(COUNT)]
FRAMES = [3200 + 640 * n for n in range(COUNT)]


def rows_of(folder):
    return [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("paired"), []
    for n in range(COUNT):
        write_audio(folder / f"wavs/{n}.wav", FRAMES[n], seed=n)
        write_image(folder / f"photos/{n}.jpg", seed=n)
        np.save(folder / f"{n}.npy", np.full((n + 1, 2), n))
        rows.append(
            {"audio": f"wavs/{n}.wav", "image": f"photos/{n}.jpg", "text": SAID[n]}
            | {"speaker": "ba"[n % 2], "captions": [f"one {n}", f"two {n}", f"three {n}"]}
            | {"km": " ".join(map(str, range(FRAMES[n] // 320))), "features": f"{n}.npy"}
            | {"vector": [n, 0.5], "score": n / 4}
        )
    write_rows(folder / "rows.jsonl", rows)
    return folder


@pytest.fixture
def copy(table, tmp_path):
    return shutil.copytree(table, tmp_path / "copy")


def keys_for(folder, fields):
    return f"task.data={folder}", f"task.manifest={folder}/rows.jsonl", f"task.fields={fields}"


def epoch(folder, fields, *keys, **arguments):
    return one_epoch("paired", *keys_for(folder, fields), *keys, num_workers=0, **arguments)


def by_id(batches, name, key="source"):
    found = {}
    for batch in batches:
        field = batch["fields"][name]
        for row, index in enumerate(batch["id"].tolist()):
            is_padded = key == "source" and "lengths" in field
            found[index] = (
                field[key][row][: field["lengths"][row]] if is_padded else field[key][row]
            )
    return [found[index] for index in sorted(found)]


def test_speech_comes_whole_with_its_transcript_and_speaker(table):
    keys = keys_for(table, "{audio: {normalize: false}, text: , speaker: label}")
    task = make_task("paired", *keys, "task.max_tokens=13000")
    with iterator(task, num_workers=0) as batches:
        batches = list(batches)
    sounds = taskdata.build_field("audio")
    for n, waveform in enumerate(by_id(batches, "audio")):
        assert np.array_equal(waveform, sounds.load(table / f"wavs/{n}.wav"))
    assert by_id(batches, "text", "strings") == SAID
    decoded = list(map(task.target_dictionary.string, by_id(batches, "text")))
    assert decoded == [f"<s> {text} </s>" for text in SAID]
    assert (task.dataset("train").classes, by_id(batches, "speaker")) == (["a", "b"], [1, 0] * 3)
    for batch in batches:
        audio = batch["fields"]["audio"]
        assert audio["source"].numel() <= 13000
        assert batch["ntokens"] == sum(FRAMES[n] for n in batch["id"])
        assert frozen(batch["net_input"]) == frozen({k: audio[k] for k in audio if k != "lengths"})
        assert torch.equal(batch["target"], batch["fields"]["speaker"]["source"])
    assert [field["mode"] for field in batch["fields"].values()] == ["audio", "text", "label"]


def test_the_first_field_has_the_crops_of_its_own_task_and_a_second_view_has_others(table):
    fields = "{image: {input_size: 32}, again: {_name: image, column: image, input_size: 32}}"
    paired = epoch(table, fields)
    sub = "task.extra.paired={_name: mae_image_pretraining, input_size: 32}"
    keys = (key.replace("task.", "task.extra.paired.") for key in keys_for(table, "")[:2])
    alone = one_epoch("multimodal_pretraining", sub, *keys, "task.extra.paired.column=image")
    assert frozen([b["net_input"] for b in epoch(table, "{image: {input_size: 32}}")]) == frozen(
        [batch["net_input"] for batch in alone]
    )
    assert not any(map(torch.equal, by_id(paired, "image"), by_id(paired, "again")))
    still = epoch(table, fields, evaluation=True)
    assert all(map(torch.equal, by_id(still, "image"), by_id(still, "again")))


def test_two_views_of_one_column_decode_it_once(table, monkeypatch):
    from taskdata.modalities.audio.dataset import AudioDataset

    task = make_task(
        "paired",
        *keys_for(table, "{audio: , crop: {_name: audio, column: audio, max_sample_size: 800}}"),
    )
    with iterator(task, num_workers=0) as batches:
        decoded, decode = [], AudioDataset._decode_compactly
        monkeypatch.setattr(
            AudioDataset, "_decode_compactly", lambda *a: decoded.append(a[1]) or decode(*a)
        )
        assert {len(crop) for crop in by_id(list(batches), "crop")} == {800}
    assert sorted(decoded) == list(range(COUNT))


def test_a_cell_with_several_values_gives_one_for_each_pass_and_its_first_in_validation(table):
    task = make_task("paired", *keys_for(table, "{image: {input_size: 32}, captions: text}"))
    with iterator(task, num_workers=0) as batches:
        passes = [by_id(list(batches), "captions", "strings") for _ in range(12)]
    assert {own[0] for own in passes} == {"one 0", "two 0", "three 0"}
    with iterator(task, num_workers=0, evaluation=True) as batches:
        assert by_id(list(batches), "captions", "strings") == [f"one {n}" for n in range(COUNT)]


@pytest.mark.parametrize("evaluation", [False, True])
@pytest.mark.parametrize("first", ["", "text: ,"])
def test_frame_labels_are_cropped_with_their_sound(table, evaluation, first):
    fields = f"{{{first} audio: {{normalize: false, max_sample_size: 1600}}, km: frame_labels}}"
    batches, sounds = epoch(table, fields, evaluation=evaluation), taskdata.build_field("audio")
    for n, (crop, labels) in enumerate(
        zip(by_id(batches, "audio"), by_id(batches, "km"), strict=True)
    ):
        whole = sounds.load(table / f"wavs/{n}.wav")
        start = next(s for s in range(len(whole)) if np.array_equal(whole[s : s + 1600], crop))
        assert labels.tolist() == list(range(round(start / 320), round(start / 320) + 5))


def test_frame_labels_at_another_rate_are_refused(table):
    with pytest.raises(
        taskdata.DataError, match=r'"km": \d+ labels last .* Check label_rate \(25\)'
    ):
        epoch(table, "{audio: , km: {_name: frame_labels, label_rate: 25}}")


def test_arrays_come_from_files_and_from_cells(table):
    batches = epoch(table, "{features: array, vector: array, score: array}", "task.max_tokens=8")
    assert [own.tolist() for own in by_id(batches, "features")] == [
        [[n, n]] * (n + 1) for n in range(COUNT)
    ]
    assert [own.tolist() for own in by_id(batches, "vector")] == [[n, 0.5] for n in range(COUNT)]
    assert by_id(batches, "score") == [n / 4 for n in range(COUNT)]
    assert max(batch["fields"]["features"]["padding_mask"].numel() for batch in batches) <= 8


@pytest.mark.parametrize("cells", [["7", "1 2", "3"], ["1 2", "7", "3"]])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_lone_number_among_lists_is_a_list_of_one(tmp_path, cells, batch_size):
    (tmp_path / "train.csv").write_text("text,units\n" + "".join(f"a,{c}\n" for c in cells))
    keys = f"task.data={tmp_path}", "task.fields={units: array, text: }"
    batches = one_epoch("paired", *keys, f"task.batch_size={batch_size}")
    found = [own.tolist() for own in by_id(batches, "units")]
    assert found == [list(map(float, cell.split())) for cell in cells]


def test_a_pickled_array_is_never_loaded(copy):
    np.save(copy / "2.npy", np.array([{}], object), allow_pickle=True)
    with pytest.raises(taskdata.DataError, match=r"2\.npy: it holds object"):
        epoch(copy, "{features: array}")


def test_a_table_with_no_files_pairs_its_texts(tmp_path):
    (tmp_path / "train.csv").write_text("en,de,label\ngood day,guten tag,x\nyes,ja,y\n")
    tokenizer = write_tokenizer(tmp_path / ".tokenizer.json")
    fields = f"{{en: text, de: {{_name: text, tokenizer: {tokenizer}}}, label: }}"
    keys = f"task.data={tmp_path}", f"task.fields={fields}", "dataset.worker_type=process"
    batches = one_epoch("paired", *keys, num_workers=1)
    assert [by_id(batches, name, "strings") for name in ("en", "de")] == [
        ["good day", "yes"],
        ["guten tag", "ja"],
    ]
    ids = taskdata.build_field("text", tokenizer=tokenizer).load("ja")
    assert by_id(batches, "de")[1][1:-1].tolist() == ids.tolist()
    assert by_id(batches, "label") == [0, 1]


def test_a_broken_cell_drops_its_whole_row(copy):
    rows = rows_of(copy)
    rows[1]["text"] = None
    write_rows(copy / "rows.jsonl", rows)
    (copy / "photos/4.jpg").write_bytes(b"no photo")
    fields = "{audio: , text: , image: {input_size: 32}}"
    with pytest.raises(taskdata.DataError, match=r'1\.wav has no "text"'):
        epoch(copy, fields)
    with iterator(make_task("paired", *keys_for(copy, fields), "dataset.on_error=skip")) as batches:
        assert by_id(list(batches), "text", "strings") == [SAID[n] for n in (0, 2, 3, 5)]
        assert sorted(each["id"] for each in batches.skipped) == [1, 4]


def test_a_broken_line_of_a_table_of_text_is_skipped_and_counted(tmp_path):
    (tmp_path / "train.csv").write_bytes(b"text,label\nhi,a\ncaf\xe9,b\nho,b\n")
    keys = f"task.data={tmp_path}", "task.fields=[text,label]", "dataset.on_error=skip"
    with iterator(make_task("paired", *keys), num_workers=0) as batches:
        assert by_id(list(batches), "text", "strings") == ["hi", "ho"]
        assert [each["address"] for each in batches.skipped] == [f"{tmp_path}/train.csv:3"]


def test_a_second_fields_files_are_no_rows(tmp_path):
    for name in ("a.jpg", "a.mask.png"):
        write_image(tmp_path / name)
    task = make_task("paired", f"task.data={tmp_path}", "task.fields={image: , mask: image}")
    assert len(task.dataset("train")) == 1


def test_a_mistyped_train_transform_is_refused_before_any_batch(table):
    task = make_task("paired", *keys_for(table, "{text: , audio: {train_transform: 'absent:f'}}"))
    with pytest.raises(taskdata.ConfigError, match="cannot be imported"):
        task.get_batch_iterator(task.dataset("train"))


def test_echoes_and_preloading_keep_rows_together(table):
    fields = "{audio: {max_sample_size: 1600}, km: frame_labels, text: }"
    plain, echoed = epoch(table, fields), epoch(table, fields, "task.echo=2", "task.preload=true")
    assert frozen(echoed[0]) == frozen(plain[0])
    assert by_id(echoed[1:], "text", "strings") == SAID
    assert not torch.equal(*(batch["fields"]["km"]["source"] for batch in echoed))


def test_valid_fraction_and_min_sample_size_take_whole_rows(table):
    keys = *keys_for(table, "{audio: {min_sample_size: 3300}, text: }"), "task.valid_fraction=0.4"
    task, said = make_task("paired", *keys, splits=["train", "valid"]), []
    for split in ("train", "valid"):
        with iterator(task, split, num_workers=0) as batches:
            said += by_id(list(batches), "text", "strings")
    assert sorted(said) == SAID[1:]


def test_a_resume_notices_another_transcript_but_not_a_move(table, copy):
    def opened(folder):
        return iterator(make_task("paired", *keys_for(folder, "[audio,text]")), num_workers=0)

    state = opened(table).state_dict()
    opened(copy).load_state_dict(state)
    rows = rows_of(copy)
    write_rows(copy / "rows.jsonl", [row | {"text": SAID[-1 - n]} for n, row in enumerate(rows)])
    with pytest.raises(taskdata.TaskdataError, match="has changed"):
        opened(copy).load_state_dict(state)


def test_captions_in_tars_on_a_server_equal_those_beside_loose_files(table, web):
    loose = shutil.copytree(table / "photos", web.folder / "loose")
    for n in range(COUNT):
        (loose / f"{n}.txt").write_text(SAID[n])
    write_tar(web.folder / "shard.tar", files_below(loose))
    found = [
        one_epoch("paired", f"task.data={data}", "task.fields={image: {input_size: 32}, text: }")
        for data in (loose, f"{web.url}/shard.tar")
    ]
    assert frozen(found[0]) == frozen(found[1])
    assert by_id(found[0], "text", "strings") == SAID


@pytest.mark.slow
def test_it_keeps_the_guarantees_as_a_subtask(table):
    keys = keys_for(table, "{audio: {max_sample_size: 1600}, km: frame_labels, captions: text}")
    keys = [key.replace("task.", "task.extra.paired.") for key in keys]
    check_task(
        "multimodal_pretraining", [*keys, "task.batch_size=2", f"task.image.data={table}/photos"]
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("{}", "task.fields is not set"),
        ("{speaker: {}}", "task.fields.speaker._name is missing.*--user-dir"),
        ("{audio: , words: text}", '"words"'),
        ("{image: , km: frame_labels}", "belong to an audio field"),
        ("{audio: , text: array}", "expected numbers"),
    ],
)
def test_a_wrong_field_is_named(table, fields, message):
    with pytest.raises(taskdata.TaskdataError, match=message):
        epoch(table, fields)


@taskdata.register_field("noisy")
class Noisy(taskdata.Field):
    def load(self, cell):
        return np.ones(len(cell))

    def transform(self, loaded, draw):
        batch = super().transform(loaded, draw)
        return batch | {"source": batch["source"] * len(loaded)}


@taskdata.register_field("understated")
class Understated(taskdata.Field):
    def load(self, cell):
        return np.ones(len(cell))

    def size(self, cell):
        return 1


@pytest.mark.parametrize(
    ("name", "fault"), [("noisy", "otherwise alone"), ("understated", "size says")]
)
def test_the_conformance_check_names_a_fields_fault(table, name, fault):
    with pytest.raises(AssertionError, match=fault):
        check_field(name, table / "rows.jsonl", [f"task.fields.{name}.column=text"])


def test_check_finds_lost_and_empty_cells_leaks_and_shared_speakers(copy, command, monkeypatch):
    monkeypatch.chdir(copy)
    rows = [row | {"split": "train"} for row in rows_of(copy)]
    rows[0]["text"], rows[1]["text"] = " ", None
    rows += [rows[2] | {"text": "w1", "split": "dev"}, rows[3] | {"text": "w2"}]
    write_rows(copy / "rows.jsonl", rows)
    keys = keys_for(copy, "{audio: , text: , speaker: label}")
    report = json.loads(command("check", "--task=paired", *keys, "--json", code=1))
    splits = report["subtasks"]["paired"]["splits"]
    assert [(f["id"], f["kind"]) for f in splits["train"]["faults"]] == [
        (0, "empty"),
        (1, "broken"),
        (2, "overlap"),
    ]
    assert "1 of 1 speakers" in splits["valid"]["warnings"]["shared_speakers"]


def test_preview_shows_a_samples_fields_together(table, command, tmp_path):
    keys = keys_for(table, "{audio: , text: , speaker: label, image: {input_size: 32}}")
    command("preview", "--task=paired", *keys, f"--out={tmp_path}/page.html", "--samples=6")
    figures = (tmp_path / "page.html").read_text().split('<figure class="sample">')[1:]
    second = next(figure for figure in figures if "wavs/1.wav" in figure)
    assert all(part in second for part in ("<audio", "w1 w2", "<dd>a</dd>", "data:image/png"))


def test_a_run_trains_on_the_first_field_and_exports_its_preprocessing(
    table, train, command, tmp_path
):
    keys = keys_for(table, "{audio: , text: }")
    run = f"checkpoint.save_dir={tmp_path}/run", "task.valid_fraction=0.3"
    for updates in (1, 2):
        train("--task=paired", *keys, *run, f"optimization.max_update={updates}").succeeded()
    inputs = taskdata.load_preprocessor(tmp_path / "run")([table / "wavs/0.wav"], "paired")
    assert inputs["source"].shape == (1, FRAMES[0])
