import itertools
import json
import re
import shutil

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.support import commands, files
from tests.support.commands import PythonJob, read_metrics
from tests.support.loading import iterator, make_task

EXAMPLES = commands.ROOT / "examples"
WEIGHTS = {
    "own_loop": lambda folder: torch.load(folder / "own_loop.pt")["model"],
    "lightning_loop": lambda folder: torch.load(folder / "lightning.ckpt")["state_dict"],
    "accelerate_loop": lambda folder: load_file(folder / "accelerate/model.safetensors"),
    "transformers_loop": lambda folder: load_file(
        folder / "transformers/checkpoint-12/model.safetensors"
    ),
}


def loop_keys(corpus):
    """Epochs of 14, 13 and 14 batches: four updates each, with fillers."""
    data = f"task.data={corpus}/image", "task.batch_size=2", "task.ratio=1.5"
    return [*data, "optimization.update_freq=[2]"]


def run_loop(name, corpus, folder, updates, fresh=False):
    """Returns the ids that each rank trained on."""
    keys = [
        *loop_keys(corpus),
        f"optimization.max_update={updates}",
        f"checkpoint.save_dir={folder}",
    ]
    output = PythonJob([EXAMPLES / f"{name}.py", *keys], 2, fresh).finish().succeeded()
    return [
        list(map(json.loads, re.findall(rf"rank {n} trains on (.*)", output))) for n in range(2)
    ]


@pytest.fixture(scope="module")
def undisturbed(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    run_loop("own_loop", corpus, folder, 12)
    return list(WEIGHTS["own_loop"](folder).values())


@pytest.mark.slow
@pytest.mark.parametrize("name", WEIGHTS)
def test_a_loop_on_two_ranks_resumes_mid_epoch_and_at_its_end(corpus, tmp_path, undisturbed, name):
    # One launch, which both resumes and is resumed, goes through torchrun as a user's does.
    launches = [run_loop(name, corpus, tmp_path, stop, fresh=stop == 7) for stop in (4, 7, 12)]
    task = make_task("mae_image_pretraining", *loop_keys(corpus))
    for rank in range(2):
        batches = iterator(task, num_shards=2, shard_id=rank)
        expected = [b["id"].tolist() for _ in range(3) for b in batches if not b["filler"]]
        assert [ids for launch in launches for ids in launch[rank]] == expected
    weights = sorted(WEIGHTS[name](tmp_path).values(), key=lambda tensor: -tensor.ndim)
    torch.testing.assert_close(weights, undisturbed)


@pytest.mark.slow
def test_the_series_plugin_trains_as_a_fourth_subtask(small_run, tmp_path):
    keys = ["task.extra.waves={_name: series, ratio: 0.25}", "dataset.worker_type=process"]
    keys += ["dataset.num_workers=1", f"--user-dir={EXAMPLES}/series_plugin.py"]
    commands.run_training([*small_run, *keys]).succeeded()
    for split in ("train", "valid"):
        trained = {line["subtask"] for line in read_metrics(tmp_path / "run", split)}
        assert trained == {"audio", "image", "text", "waves"}


def write_labelled_corpora(root):
    """The recipe's layout, in little. Each class has a tone, a shade or a word of its own."""
    words = {"low": "card", "high": "transfer"}
    for split, count in (("train", 12), ("test", 3)):
        rows = ["text,category"]
        for (level, name), n in itertools.product(enumerate(words), range(count)):
            (folder := root / "digits" / split / name).mkdir(parents=True, exist_ok=True)
            tone = np.sin(np.arange(3000 + 50 * n) * (0.2 + level)) / 2
            soundfile.write(folder / f"{n}.wav", tone, 8000)
            (folder := root / "pictures" / split / name).mkdir(parents=True, exist_ok=True)
            Image.new("L", (28, 28), 40 + 150 * level + n).save(folder / f"{n}.png")
            rows.append(f"where is my {words[name]} number {n},{name}")
        (folder := root / "text/banking77").mkdir(parents=True, exist_ok=True)
        (folder / f"{split}.csv").write_text("\n".join(rows))
    shutil.make_archive(root / "fashion/fashion-mnist-10k", "zip", root / "pictures")
    files.write_audio(root / "speech/1.flac", 20_000)
    files.write_text(root / "text/wikitext-2/valid.txt", 30)


@pytest.mark.slow
def test_the_learning_recipe_trains_all_five_corpora_and_prints_its_table(tmp_path):
    write_labelled_corpora(tmp_path / "corpora")
    folders = tmp_path / "corpora", tmp_path / "out"
    arguments = [EXAMPLES / "learning/run.py", *folders, "--seeds", "2"]
    output = PythonJob([*arguments, "optimization.max_update=12"]).finish().succeeded()
    rows = re.findall(r"^\| ([^|]+) \| [\d.]+ \(.+\) \| [\d.]+ \(.+\) \| 100.0 \|$", output, re.M)
    assert rows == ["Spoken digits", "Fashion-MNIST", "Banking77"]
    seed = tmp_path / "out/test/seed2"
    trained = {line["subtask"] for line in read_metrics(seed / "run")}
    assert trained == {"audio", "image", "text", "speech", "wikitext"}
    for name in ("pretrained", "untrained"):
        about = json.loads((seed / name / "metrics.json").read_text())["about"]
        assert (about["split"], about["seed"]) == ("test", 2)
        assert about["untrained"] == (name == "untrained")
    assert "Choose a new OUT" in PythonJob([*arguments, "model.ema_decay=0.9"]).finish().refused()


def test_the_learning_recipe_names_the_corpora_that_are_missing(tmp_path):
    (tmp_path / "digits/train").mkdir(parents=True)
    result = PythonJob([EXAMPLES / "learning/run.py", tmp_path, tmp_path / "out"]).finish()
    assert "lacks digits/test, fashion/" in result.refused()
