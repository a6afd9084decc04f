import io
import json
import shutil

import datasets
import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import taskdata
from taskdata.testing import check_task
from taskdata_hf.config import HfConfig
from taskdata_hf.dataset import HfDataset

ROWS = [
    {"tokens": list(range(1, 2 + n % 5)), "label": n % 3, "score": n / 2, "text": f"row {n}"}
    for n in range(11)
]


@pytest.fixture
def saved(tmp_path):
    rows = datasets.Dataset.from_list(ROWS)
    splits = datasets.DatasetDict(train=rows, validation=rows.select([8, 9]), test=rows.select([3]))
    splits.save_to_disk(tmp_path / "saved")
    return tmp_path / "saved"


def generic(data, *keys):
    own = [f"task.dataset.{key}" for key in ("_name=hf", f"data={data}", *keys)]
    return ["task._name=generic", "task.batch_size=4", "dataset.num_workers=0", *own]


def column(batches, key):
    """The values of a key, in the order of the rows."""
    pairs = (pair for batch in batches for pair in zip(batch["id"], batch[key], strict=True))
    return [value for _, value in sorted(pairs, key=lambda pair: pair[0])]


def save(path, features=None, **columns):
    rows = datasets.Dataset.from_dict(columns, features and datasets.Features(features))
    rows.save_to_disk(path)
    return path


@pytest.mark.slow
def test_the_dataset_conforms(saved):
    check_task("generic", generic(saved, "columns={source: tokens, target: label}")[1:])


def test_columns_become_the_batchs_keys_with_their_types(saved, load):
    batch = load(*generic(saved), "task.sampler=sequential")[0]
    assert batch["tokens"].tolist() == [[1, 0, 0, 0], [1, 2, 0, 0], [1, 2, 3, 0], [1, 2, 3, 4]]
    assert batch["text"] == ["row 0", "row 1", "row 2", "row 3"]
    types = [batch[key].dtype for key in ("tokens", "label", "score")]
    assert types == [torch.int64, torch.int64, torch.float32]


def test_a_size_column_turns_on_max_tokens(saved, load):
    keys = generic(saved, "columns={source: tokens}", "size_column=tokens")
    batches = load(*keys, "task.max_tokens=6")
    assert max(batch["net_input"]["source"].numel() for batch in batches) <= 6
    assert sum(batch["ntokens"] for batch in batches) == sum(len(row["tokens"]) for row in ROWS)


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_a_file_or_a_folder_of_files_loads(tmp_path, load, kind):
    rows = datasets.Dataset.from_list(ROWS).remove_columns("tokens")
    (folder := tmp_path / "files").mkdir()
    write = {"jsonl": "to_json", "csv": "to_csv", "parquet": "to_parquet"}[kind]
    getattr(rows, write)(folder / f"train.{kind}")
    getattr(rows.select([5]), write)(folder / f"validation.{kind}")
    texts = [row["text"] for row in ROWS]
    assert column(load(*generic(folder)), "text") == texts
    assert column(load(*generic(folder), split="valid"), "text") == ["row 5"]
    assert column(load(*generic(folder / f"validation.{kind}")), "text") == ["row 5"]
    chosen = generic(folder, f"data_files={{train: 'val*.{kind}'}}")
    assert column(load(*chosen), "text") == ["row 5"]
    assert len(list(folder.iterdir())) == 2


def test_options_reach_the_librarys_reader(tmp_path, load):
    (tmp_path / "a.csv").write_text("Report\nscore;text\n1,5;one\n")
    (batch,) = load(*generic(tmp_path / "a.csv", "options={sep: ';', decimal: ',', skiprows: 1}"))
    assert (batch["score"].tolist(), batch["text"]) == ([1.5], ["one"])


def test_splits_are_found_by_name_and_a_missing_one_lists_them(saved, load):
    assert column(load(*generic(saved), split="valid"), "text") == ["row 8", "row 9"]
    assert column(load(*generic(saved, "valid_subset=test"), split="valid"), "text") == ["row 3"]
    with pytest.raises(FileNotFoundError, match='no "dev" split, only train, validation, test'):
        load(*generic(saved), split="dev")


def test_images_become_normalised_squares_whatever_their_mode(tmp_path, load):
    grey = Image.new("L", (30, 20), 128)
    deep = Image.fromarray(np.full((9, 14), 128 << 8, np.uint16))
    save(tmp_path / "images", image=[grey, deep, grey.convert("P"), grey.convert("RGBA")])
    (batch,) = load(*generic(tmp_path / "images", "input_size=8"))
    expected = (128 / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    torch.testing.assert_close(batch["image"], expected[:, None, None].expand(4, 3, 8, 8))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        "{_name: vit_mae, image_size: 32, num_hidden_layers: 1, decoder_num_hidden_layers: 1}",
        "{depth: 1, modalities: {hf: {_name: image, input_size: 32, patch_size: 8}}}",
    ],
)
def test_a_column_of_images_trains(tmp_path, train, model):
    pixels = np.random.RandomState(0).randint(0, 256, (6, 40, 50, 3), np.uint8)
    save(tmp_path / "images", image=list(map(Image.fromarray, pixels)))
    keys = generic(tmp_path / "images", "columns={source: image}", "input_size=32")
    losses = train(*keys, f"model={model}", "optimization.max_update=2").losses()
    assert [loss > 0 for _, loss in losses] == [True, True]


def test_audio_becomes_mono_at_the_rate_asked_for(tmp_path):
    wave, stored = np.sin(np.arange(800) * 2 * np.pi * 100 / 8000), io.BytesIO()
    soundfile.write(stored, np.stack([wave, 0 * wave], axis=1), 8000, format="WAV")
    rows = datasets.Dataset.from_dict({"audio": [{"bytes": stored.getvalue(), "path": "a.wav"}]})
    rows.cast_column("audio", datasets.Audio()).save_to_disk(tmp_path / "audio")
    waveform = HfDataset(HfConfig(data=str(tmp_path / "audio")), "train")[0]["audio"]
    expected = 0.5 * np.sin(np.arange(1600) * 2 * np.pi * 100 / 16_000)
    assert (waveform.dtype, waveform.shape) == (np.float32, (1600,))
    np.testing.assert_allclose(waveform[100:-100], expected[100:-100], atol=0.01)


def test_a_transforms_chance_follows_the_seed(saved, load, tmp_path, monkeypatch):
    code = "import random\ndef jitter(row): return {'source': row['score'] + random.random()}"
    (tmp_path / "my_transforms.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    keys = generic(saved, "transform=my_transforms:jitter")
    runs = [column(load(*keys, f"common.seed={seed}"), "source") for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]
    assert all(0 < found - row["score"] < 1 for found, row in zip(runs[0], ROWS, strict=True))


def test_the_fingerprint_notices_a_change_but_not_a_move(tmp_path):
    def fingerprint(path):
        return HfDataset(HfConfig(data=str(path)), "train").fingerprint()

    (tmp_path / "a/train/cats").mkdir(parents=True)
    Image.new("RGB", (4, 4)).save(tmp_path / "a/train/cats/1.png")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert fingerprint(tmp_path / "a") == fingerprint(tmp_path / "b")
    one, other = (save(tmp_path / str(last), x=[1, 2, last]) for last in (3, 4))
    assert fingerprint(one) != fingerprint(other)


@pytest.mark.parametrize(("bad", "cause"), [(None, '"x" is null'), ([1, None], "has a null")])
def test_a_broken_row_is_named(tmp_path, load, bad, cause):
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"x": x}) for x in ([1], [2], bad)))
    with pytest.raises(taskdata.DataError, match=rf"rows\.jsonl, split train, row 2: .*{cause}"):
        load(*generic(tmp_path / "rows.jsonl"))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("data=owner/typo", "owner/typo is not on this machine"),
        ("data=null", "set either data"),
        ("repo=owner/name", "set either data"),
        ("revision=main", "revision is for a repo"),
        ("name=en", "name does not apply"),
        ("options.sep=x", "options does not apply"),
        ("options.streaming=true", "streaming is not supported"),
        ("columns={source: token}", 'no column "token". Choose from: tokens, label'),
        ("size_column=text", "must have a whole number or a list"),
        ("transform=absent:f", 'transform "absent:f" cannot be imported'),
        ("transform=builtins:len", "must return the sample's dict"),
    ],
)
def test_a_wrong_key_is_refused(saved, load, key, message):
    with pytest.raises(taskdata.TaskdataError, match=message):
        load(*generic(saved, key))


@pytest.mark.parametrize(("name", "cause"), [("a.parquet", "Parquet"), ("a.odd", "extension. C")])
def test_a_malformed_file_is_refused_by_name(tmp_path, load, name, cause):
    (tmp_path / name).write_text("no table at all")
    with pytest.raises(taskdata.DataError, match=f"{name} cannot be loaded: .*{cause}"):
        load(*generic(tmp_path / name))
