"""`taskdata predict`, and the preprocessor on what is in memory."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import taskdata
from taskdata.cli.main import main
from taskdata.criteria import base
from tests.support.files import write_audio


@pytest.fixture
def predict(command, one_rank):
    def run(*arguments):
        return [json.loads(line) for line in command("predict", one_rank, *arguments).splitlines()]

    return run


@pytest.fixture(scope="module")
def alone(one_rank):
    model, preprocess = taskdata.load_model(one_rank), taskdata.load_preprocessor(one_rank)

    def result(given, subtask, route=None):
        with torch.no_grad():
            return model.criteria[subtask].predict(model, preprocess(given, route or subtask))

    return result


def test_a_folder_is_transcribed_in_batches_as_each_file_is_alone(
    table, predict, alone, monkeypatch
):
    monkeypatch.chdir(table)
    lines = predict("media", "--subtask=speech", "--batch-size=4")
    assert [line["file"] for line in lines] == sorted(
        f"media/{p.name}" for p in table.glob("*/*.wav")
    )
    assert [[line["text"]] for line in lines] == [alone(x["file"], "speech")["text"] for x in lines]
    assert len({line["text"] for line in lines}) > 1


def test_each_kind_of_file_goes_to_the_head_that_takes_it(table, tmp_path, predict, alone):
    (tmp_path / "said.tokens").write_text("abba c\n\ncab\n")
    sound, picture = table / "media/valid-00.wav", table / "media/valid-00.png"
    first, *texts = predict(sound, tmp_path / "said.tokens")
    assert first.keys() == {"file", "text"}
    assert [line["line"] for line in texts] == [1, 3]
    expected = alone("cab", "captions", "captions.text")["embedding"][0]
    torch.testing.assert_close(torch.tensor(texts[1]["embedding"]), expected)
    (line,) = predict(picture, "--subtask=kinds")
    assert ([line["label"]], [line["score"]]) == tuple(alone(picture, "kinds").values())
    assert len(predict(sound, "--subtask=audio")[0]["embedding"]) == 16


def test_a_long_recording_is_embedded_in_pieces(one_rank, tmp_path, predict, monkeypatch):
    monkeypatch.setattr(base, "_LONGEST_SOUND", 5000)
    path, model = write_audio(tmp_path / "long.wav", 12_000), taskdata.load_model(one_rank)
    pieces = taskdata.load_preprocessor(one_rank)(path, "audio")["source"].reshape(3, 4000)
    expected = model.extract_features(pieces, "audio")["x"].mean(dim=(0, 1))
    torch.testing.assert_close(
        torch.tensor(predict(path, "--subtask=audio")[0]["embedding"]), expected
    )


def test_a_broken_file_or_too_long_a_text_loses_no_other_line(table, one_rank, tmp_path, capsys):
    for name in ("a.wav", "c.wav"):
        shutil.copy(table / "media/valid-00.wav", tmp_path / name)
    (tmp_path / "b.wav").write_bytes(b"no sound")
    (tmp_path / "long.txt").write_text("ab\n" + "ab " * 600 + "\nba\n")
    assert main(["predict", str(one_rank), str(tmp_path), f"{tmp_path}/long.txt"]) == 2
    printed, logged = capsys.readouterr()
    failed = ["error" in json.loads(line) for line in printed.splitlines()]
    assert failed == [False, True, False] * 2
    assert f"error: {tmp_path}/b.wav: " in logged


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["media/valid-00.png"], "Pick one with --subtask: captions, kinds"),
        (["media", "--subtask=speach"], 'Did you mean "speech"'),
        (["train.jsonl"], "is it audio or image or text"),
        (["media/*.png", "--subtask=speech"], "holds no audio files"),
        (["absent.wav"], "does not exist"),
    ],
)
def test_what_is_unclear_is_refused(table, one_rank, command, monkeypatch, arguments, error):
    monkeypatch.chdir(table)
    assert error in command("predict", one_rank, *arguments, code=2)


def test_sound_in_memory_is_prepared_as_its_file_is(one_rank, tmp_path):
    preprocess = taskdata.load_preprocessor(one_rank)
    path = write_audio(tmp_path / "a.wav", 3000, rate=8000, channels=2)
    (samples, rate), expected = soundfile.read(path), preprocess(path, "speech")["source"]
    for given in (
        (samples, rate),
        soundfile.read(path, dtype="int16"),
        (torch.from_numpy(samples.T), rate),
        {"array": samples, "sampling_rate": rate},
    ):
        assert preprocess(given, "speech")["source"].equal(expected)
    rows = preprocess([samples[:, 0], (samples, rate)], "speech")
    assert (~rows["padding_mask"]).sum(dim=1).tolist() == [3000, 6000]
    with pytest.raises(taskdata.DataError, match="several recordings as a list"):
        preprocess(np.zeros((16, 4000)), "speech")


def test_a_picture_in_memory_is_prepared_as_its_file_is(table, one_rank):
    preprocess, path = taskdata.load_preprocessor(one_rank), table / "media/valid-00.png"
    with Image.open(path) as image:
        pixels, expected = np.array(image), preprocess(path, "kinds")["source"]
        planes = torch.from_numpy(pixels).permute(2, 0, 1)
        for given in (
            image,
            image.convert("RGBA"),
            image.convert("CMYK"),
            pixels,
            planes,
            planes / 255,
        ):
            assert preprocess(given, "kinds")["source"].equal(expected)
    with pytest.raises(taskdata.DataError, match="do not normalise it"):
        preprocess(expected[0], "kinds")
