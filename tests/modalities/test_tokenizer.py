import csv
import sys
from configparser import ConfigParser
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import torch
from tokenizers import models, pre_tokenizers, processors, trainers

import taskdata
from taskdata import TaskdataError
from taskdata.modalities.text.bert import find_words
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.models.masked_lm import MaskedLMModel, MaskedLMModelConfig
from tests.support.commands import ROOT
from tests.support.loading import iterator, make_task, one_epoch
from tests.support.text import UNMASKED, blocks, words

ROBERTA, BERT = "FacebookAI/roberta-base", "google-bert/bert-base-uncased"
UNFETCHED = "task.tokenizer=some/other"  # A process keeps those that it has fetched.
BY_LINE, WHOLE = "task.sample_break_mode=eos", "task.mask_whole_words=true"


@pytest.fixture(scope="module")
def published(test_data, tmp_path_factory):
    """Paths of real tokenizers. Like the real data, they are left out of a run without it."""
    folder = tmp_path_factory.mktemp("tokenizers")
    paths = {ROBERTA: folder / "roberta.json", BERT: folder / "bert.json"}
    for name, path in paths.items():
        tokenizers.Tokenizer.from_pretrained(name).save(str(path))
    return paths


@pytest.fixture(scope="module")
def questions(test_data, tmp_path_factory):
    """A text file, and its lines."""
    with open(test_data / "corpora/text/banking77/test.csv", newline="", encoding="utf-8") as file:
        lines = [" ".join(row["text"].split()) for row in csv.DictReader(file)][::3]
    path = tmp_path_factory.mktemp("questions") / "questions.txt"
    path.write_text("".join(f" {line}  \n" for line in lines), encoding="utf-8")
    return path, lines


def own_tokenizer(folder, model, trainer, specials=()):
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    text = [f"w{n}" for n in range(40)]
    tokenizer.train_from_iterator(
        text, trainer(vocab_size=40, special_tokens=list(specials), show_progress=False)
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


@pytest.mark.parametrize(
    ("name", "specials"), [(ROBERTA, [0, 1, 2, 3, 50264]), (BERT, [101, 0, 102, 100, 103])]
)
def test_a_line_has_the_ids_that_the_tokenizer_gives_it(published, questions, name, specials):
    path, lines = questions
    dictionary, found = blocks(path, f"task.tokenizer={name}", BY_LINE)
    tokenizer = tokenizers.Tokenizer.from_file(str(published[name]))
    assert found == [encoding.ids for encoding in tokenizer.encode_batch(lines)]
    assert len(dictionary) == tokenizer.get_vocab_size()
    assert [getattr(dictionary, job)() for job in ("bos", "pad", "eos", "unk", "mask")] == specials
    assert dictionary.string(found[0][1:-1]).lower() == lines[0].lower()


def test_missing_special_tokens_are_added_and_saved_limits_are_dropped(tmp_path):
    tokenizer = own_tokenizer(tmp_path, models.BPE(), trainers.BpeTrainer, ["<end>"])
    tokenizer.post_processor = processors.TemplateProcessing("$A <end>", None, [("<end>", 0)])
    expected = tokenizer.encode("w1 w2 w3 w4").ids
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=20, pad_token="<end>")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.txt").write_text("w1 w2 w3 w4")
    dictionary, found = blocks(tmp_path, f"task.tokenizer={tmp_path}")
    assert found == [[40, *expected]]
    assert dictionary.symbols[40:] == ["<s>", "<unk>", "<mask>", "<pad>"]


def test_a_changed_tokenizer_binarises_anew(tmp_path):
    tokenizer = own_tokenizer(tmp_path, models.BPE(), trainers.BpeTrainer)
    (tmp_path / "a.txt").write_text("W1")
    assert words(tmp_path, f"task.tokenizer={tmp_path}") == ["<s> 1 </s>"]
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert words(tmp_path, f"task.tokenizer={tmp_path}") == ["<s> w1 </s>"]


def test_berts_special_ids_hold_in_batches_and_in_the_model(published, questions):
    keys = f"task.data={questions[0]}", f"task.tokenizer={published[BERT]}", BY_LINE
    task = make_task("masked_lm", *keys, "task.random_token_prob=0.9", "task.batch_size=8")
    batches = list(iterator(task))
    for batch in batches:
        source, target = batch["net_input"]["source"], batch["target"]
        padding = batch["net_input"]["padding_mask"]
        assert torch.equal(source == 0, padding)
        assert not target[padding].any()
        assert (source == 101).sum(dim=1).tolist() == (source[:, 0] == 101).tolist()
        assert not torch.isin(source, torch.tensor([100, 103])).any()

    model = MaskedLMModel(MaskedLMModel.config_for(MaskedLMModelConfig(), task))
    loss = model(**batches[0]["net_input"])
    assert loss.count == batches[0]["target"].count_nonzero() < batches[0]["ntokens"] / 4


def continuations(name, tokens, dictionary):
    """True where a token is in the same word as the one before it."""
    symbols = np.array(dictionary.symbols)[tokens]
    if name == BERT:
        return np.char.startswith(symbols, "##")
    inside = ~np.char.startswith(symbols, "Ġ") & (tokens > 3)
    inside[:, 1:] &= tokens[:, :-1] > 3
    return inside


@pytest.mark.parametrize("name", [ROBERTA, BERT])
def test_berts_masks_take_whole_words(published, questions, name):
    keys = f"task.data={questions[0]}", f"task.tokenizer={published[name]}", BY_LINE
    task = make_task("masked_lm", *keys, WHOLE)
    dictionary, counts = task.source_dictionary, np.zeros(4)
    for batch in iterator(task):
        source, target = batch["net_input"]["source"].numpy(), batch["target"].numpy()
        chosen, hidden = target != dictionary.pad(), source == dictionary.mask()
        inside = continuations(name, np.where(chosen, target, source), dictionary)[:, 1:]
        for flags in (chosen, hidden):
            assert (flags[:, 1:] == flags[:, :-1])[inside].all()
        assert not chosen[:, 0].any()
        ordinary = batch["ntokens"] - len(source)
        counts += ordinary, chosen.sum(), hidden.sum(), chosen[:, 1:][inside].sum()
    assert counts[1] / counts[0] == pytest.approx(0.15, abs=0.005)
    assert counts[2] / counts[1] == pytest.approx(0.8, abs=0.03)
    assert counts[3] > 20


@pytest.mark.parametrize("name", [ROBERTA, BERT])
def test_data2vecs_masks_take_whole_words(published, questions, name):
    keys = f"{{data: {questions[0]}, tokenizer: {published[name]}, sample_break_mode: eos}}"
    masks = "task.text.mask_whole_words=true", "model.modalities.text.mask_prob=0.48"
    task = make_task("multimodal_pretraining", f"task.text={keys}", *masks)
    masked_count = total = 0
    for batch in iterator(task):
        inputs = {key: np.asarray(value) for key, value in batch["net_input"].items()}
        masked = inputs["precomputed_mask"]
        clones = len(masked) // len(inputs["source"])
        inside = continuations(name, inputs["source"], task.source_dictionary).repeat(clones, 0)
        assert (masked[:, 1:] == masked[:, :-1])[inside[:, 1:]].all()
        assert not masked[inputs["padding_mask"].repeat(clones, 0)].any()
        masked_count, total = masked_count + masked.sum(), total + clones * batch["ntokens"]
    assert masked_count / total == pytest.approx(0.5, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["masked_lm", "data2vec_multi"])
def test_both_models_train_on_whole_words(corpus, tmp_path, train, model):
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    own_tokenizer(tmp_path, models.WordPiece(), trainers.WordPieceTrainer, specials)
    train(
        *("--task", "masked_lm", f"task.data={corpus}/text", f"task.tokenizer={tmp_path}", WHOLE),
        *(BY_LINE, f"model._name={model}", "optimization.max_update=2"),
        f"checkpoint.save_dir={tmp_path}/run",
    ).succeeded()
    loaded = taskdata.load_model(tmp_path / "run")
    assert loaded.num_updates == 2
    assert getattr(loaded.cfg, "pad_index", 0) == 0


@pytest.mark.parametrize(
    "text",
    ["un@@ like@@ ly it is", "▁un like ly ▁it ▁is", "un like ly</w> it</w> is</w>"],
)
def test_text_that_is_already_in_pieces_shows_its_words(text):
    dictionary = Dictionary(text.split())
    tokens = np.array([[0, 4, 5, 6, 7, 8, 2, 1]])
    numbers, counts = find_words(dictionary).number(tokens, np.array([7]))
    assert (numbers.tolist(), counts.tolist()) == ([[0, 1, 1, 1, 2, 3, 4, 5]], [5])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("{tokenizer: HERE/none.json}", r"none\.json: No such file"),
        ("{tokenizer: HERE/a.txt}", r"a\.txt is not a tokenizer\.json"),
        ("{tokenizer: not/a/name}", '"not/a/name" is no file here'),
        ("{tokenizer: HERE, dictionary: HERE/a.txt}", "both set"),
        ("{tokenizer: HERE, max_words: 5}", "Remove max_words"),
        ("{tokenizer: HERE, mask_whole_words: true}", "do not show where words start"),
        ("{mask_whole_words: true}", "tokens are numbers"),
    ],
)
def test_mistakes_are_named(tmp_path, keys, message):
    own_tokenizer(tmp_path, models.BPE(), trainers.BpeTrainer)
    (tmp_path / "a.txt").write_text(" ".join(map(str, range(500))))
    with pytest.raises(TaskdataError, match=message):
        one_epoch(
            "masked_lm", f"task.data={tmp_path}", f"task={keys.replace('HERE', str(tmp_path))}"
        )


def test_binarised_text_takes_only_a_tokenizer_of_its_size(test_data, published):
    with pytest.raises(TaskdataError, match=r"binarised with its own dict\.txt.*\(50,265\)"):
        words(test_data / "reference/text/bin", f"task.tokenizer={published[ROBERTA]}")


def test_the_missing_extra_is_named(corpus, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(TaskdataError, match="needs the tokenizers extra"):
        one_epoch("masked_lm", f"task.data={corpus}/text", UNMASKED, UNFETCHED)


@pytest.mark.parametrize("installed", [None, SimpleNamespace(__version__="1.0.0")])
def test_the_hint_installs_the_versions_of_the_extra(corpus, monkeypatch, installed):
    (metadata := ConfigParser()).read(ROOT / "setup.cfg")
    requirement = metadata["options.extras_require"]["tokenizers"].strip()
    monkeypatch.setitem(sys.modules, "tokenizers", installed)
    with pytest.raises(TaskdataError, match=f"pip install '{requirement}'"):
        make_task("masked_lm", f"task.data={corpus}/text", UNFETCHED)
