"""`finetune_from_model` gives no word the weights that were learned for another."""

import shutil

import pytest
import torch

import taskdata
from taskdata.cli.main import main
from taskdata.cli.train import main as train_main
from tests.support.files import write_text

WORDS = [f"w{number}" for number in range(43)]
#: With the special tokens, so that a width equals the size of the dictionary.
SIZE = 48
STILL_TEACHER = "model={ema_decay: 1, ema_end_decay: 1}"


def write_dictionary(path, words):
    path.write_text("".join(f"{word} 1\n" for word in words))
    return path


def arguments(data, run_dir, *keys):
    """With a rate of 0, a run saves the weights that it started with."""
    return [
        *("--task=masked_lm", f"task={{data: {data}, tokens_per_sample: 16, batch_size: 2}}"),
        *("optimization={max_update: 1, lr: [0]}", "dataset.disable_validation=true"),
        *(f"checkpoint.save_dir={run_dir}", *map(str, keys)),
    ]


def not_taken(source, run_dir):
    """The weights that differ from the source's."""
    was, now = (taskdata.load_model(path).state_dict() for path in (source, run_dir))
    return {name: now[name] for name in now if not torch.allclose(was[name], now[name])}


@pytest.fixture(
    scope="module", params=["masked_lm", pytest.param("data2vec_multi", marks=pytest.mark.slow)]
)
def source(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("source")
    keys = [
        f"task.dictionary={write_dictionary(root / 'words.txt', WORDS)}",
        f"model={{_name: {request.param}, embed_dim: {SIZE}, depth: 1, num_heads: 1}}",
        *("optimization.lr=[0.01]", "common.seed=5"),
    ]
    assert train_main(arguments(write_text(root / "a.txt", 20), root / "run", *keys)) == 0
    assert main(["export", f"--run-dir={root}/run", f"--out={root}/export"]) == 0
    return root


@pytest.mark.parametrize(("kind", "step"), [("run", 1), ("run", -1), ("export", -1)])
def test_only_the_same_dictionary_gets_the_embeddings(train, source, tmp_path, kind, step):
    words = write_dictionary(tmp_path / "words.txt", WORDS[::step])
    name = taskdata.load_model(source / kind).cfg._name
    keys = f"task.dictionary={words}", f"checkpoint.finetune_from_model={source / kind}"
    keys += (f"model._name={name}", *([STILL_TEACHER] if name == "data2vec_multi" else []))
    output = train(*arguments(source / "a.txt", tmp_path / "new", *keys)).succeeded()
    fresh = not_taken(source / kind, tmp_path / "new")
    assert bool(fresh) == ("trained with another dictionary" in output) == (step == -1)
    assert all(len(weight) == SIZE and f"model.{name}" in output for name, weight in fresh.items())
    assert not any(".blocks." in f".{name}" for name in fresh)


@pytest.fixture
def fairseqs(test_data, tmp_path):
    """Its checkpoint, the dictionary that it learned, and one with the same words in reverse."""
    lines = (test_data / "reference/text/bin/dict.txt").read_text().splitlines(keepends=True)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/dict.txt").write_text("".join(lines))
    (tmp_path / "other.txt").write_text("".join(reversed(lines)))
    return shutil.copy(test_data / "reference/data2vec2/text.pt", tmp_path / "model/text.pt")


def from_fairseq(path, data, run_dir):
    keys = f"checkpoint.finetune_from_model={path}", STILL_TEACHER
    return arguments(data, run_dir, *keys, "task.tokens_per_sample=128")


@pytest.mark.slow
@pytest.mark.parametrize("is_other", [False, True])
def test_the_dictionary_beside_fairseqs_file_is_taken_for_its_own(
    train, fairseqs, corpus, tmp_path, is_other
):
    keys = [f"task.dictionary={tmp_path}/other.txt"] if is_other else []
    train(*from_fairseq(fairseqs, corpus / "text", tmp_path / "new"), *keys).succeeded()
    assert bool(not_taken(fairseqs, tmp_path / "new")) == is_other


def test_no_counted_dictionary_gets_fairseqs_embeddings(train, fairseqs, tmp_path):
    words = [line.split()[0] for line in (tmp_path / "other.txt").read_text().splitlines()]
    (tmp_path / "model/dict.txt").unlink()
    (tmp_path / "a.txt").write_text("".join(f"new{word}\n" for word in words))
    message = train(*from_fairseq(fairseqs, tmp_path / "a.txt", tmp_path / "new")).refused()
    assert "Put its dict.txt beside it" in message
