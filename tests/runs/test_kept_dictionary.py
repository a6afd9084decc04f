"""A checkpoint keeps the ids that its model learned, for when the training text has gone."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import taskdata
from taskdata.config.load import config_from, read_sources
from taskdata.corpus.config import TextCorpusConfig
from taskdata.modalities.text.dictionary import Dictionary, format_dictionary, parse_dictionary
from taskdata.runs.saved_run import with_runs_dictionary
from taskdata.tools.prepare.text import prepare_text
from tests.support.files import write_text
from tests.support.text import write_tokenizer

SMALL = "model={embed_dim: 8, depth: 1, num_heads: 1}", "optimization.max_update=1"


@given(st.lists(st.text(' \t,;"ab1#\x85', min_size=1, max_size=4) | st.just("<s>"), max_size=5))
def test_any_dictionary_comes_back_from_its_file(words):
    lines = format_dictionary(Dictionary(words)).split("\n")
    assert parse_dictionary(lines, "dict.txt").symbols == Dictionary(words).symbols


def dictionary_for(run, override):
    cfg = config_from(read_sources([run / "config.yaml"], [override]))
    task = taskdata.setup_task(with_runs_dictionary(cfg, run / "checkpoint_00000001", ()))
    task.load_dataset("train")
    return task.encoder_settings()["text"]["dictionary_fingerprint"]


@pytest.mark.parametrize(
    ("task", "key", "own"),
    [
        ("masked_lm", "task", "max_words=9"),
        ("multimodal_pretraining", "task.text", "tokenizer=old/tokenizer.json"),
        ("generic", "task.dataset", "_name=text"),
    ],
)
def test_other_text_gets_the_runs_ids(task, key, own, train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_text(tmp_path / "old/train.txt", 20), write_text(tmp_path / "new.txt", 9, seed=1)
    write_tokenizer(tmp_path / "old/tokenizer.json")
    keys = f"{key}={{data: old/train.txt, tokens_per_sample: 16}}", f"{key}.{own}"
    train(f"--task={task}", *keys, *SMALL, "checkpoint.save_dir=run").succeeded()
    shutil.rmtree("old")
    cfg = taskdata.load_model("run").cfg
    learned = (cfg if task == "masked_lm" else cfg.modalities["text"]).dictionary_fingerprint
    assert dictionary_for(tmp_path / "run", f"{key}.data=new.txt") == learned
    if task == "masked_lm":
        prepare_text(TextCorpusConfig(data="new.txt"), None, 1, tmp_path / "bin", False, None)
        with pytest.raises(taskdata.DataError, match="binarised with its own"):
            dictionary_for(tmp_path / "run", "task.data=bin")
