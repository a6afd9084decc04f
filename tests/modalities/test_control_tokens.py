"""A control token's name in raw text is text."""

import pickle

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from taskdata.modalities.text.tokenizer import parse_tokenizer
from tests.support.text import blocks

BY_LINE = "task.sample_break_mode=eos"
ROBERTA = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
BERT = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
PLAIN = "the badger paints a kettle"


@pytest.mark.parametrize("given", ["", "badger 2\n<mask> 1\n"])
def test_marks_are_unknown_to_a_dictionary(test_data, tmp_path, given):
    (tmp_path / "dict.txt").write_text(given)
    keys = [f"task.dictionary={tmp_path}/dict.txt"] if given else []
    dictionary, found = blocks(test_data / "cases/special_tokens", BY_LINE, *keys)
    assert [(len(block), block[4]) for block in found] == [(9, dictionary.unk())] * 5


def trained(model, trainer, pre_tokenizer, marks):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.train_from_iterator([PLAIN, *marks, " ".join(marks)] * 9, trainer)
    return tokenizer


def bert():
    model, trainer = models.WordPiece(), trainers.WordPieceTrainer(special_tokens=BERT)
    tokenizer = trained(
        model, trainer, pre_tokenizers.BertPreTokenizer(), [*BERT, *map(str.lower, BERT)]
    )
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer, BERT


def byte_level(marks):
    trainer = trainers.BpeTrainer(special_tokens=marks)
    return trained(models.BPE(), trainer, pre_tokenizers.ByteLevel(False), marks), marks


def merging():
    """The marks are no added tokens, but its merges make them."""
    trainer = trainers.BpeTrainer(continuing_subword_prefix="##")
    model = models.BPE(unk_token="<unk>")
    return trained(model, trainer, pre_tokenizers.WhitespaceSplit(), ROBERTA), ROBERTA


def word_level():
    vocabulary = {word: n for n, word in enumerate([*ROBERTA, *PLAIN.split()])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer, ROBERTA


def unigram():
    letters = sorted({"▁", *PLAIN, *"".join(ROBERTA)})
    pieces = [*((mark, 0.0) for mark in ROBERTA), *((letter, -2.0) for letter in letters)]
    tokenizer = Tokenizer(models.Unigram(pieces, 3))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.add_special_tokens(ROBERTA)
    return tokenizer, ROBERTA


KINDS = {
    "bert": bert,
    "roberta": lambda: byte_level(ROBERTA),
    "gpt2": lambda: byte_level(["<|endoftext|>"]),
    "merging": merging,
    "word_level": word_level,
    "unigram": unigram,
}


@pytest.mark.parametrize("kind", KINDS)
def test_marks_are_pieces_or_unknown_to_a_tokenizer(tmp_path, kind):
    tokenizer, marks = KINDS[kind]()
    tokenizer.save(str(tmp_path / "own.json"))
    (tmp_path / "a.txt").write_text(f"{PLAIN}\nthe {' '.join(marks)} a\n")
    dictionary, found = blocks(tmp_path / "a.txt", BY_LINE, f"task.tokenizer={tmp_path}/own.json")
    plain, marked = (block[1:-1] for block in found)
    assert plain == tokenizer.encode(PLAIN, add_special_tokens=False).ids
    assert set(dictionary.special_ids()) & set(marked) <= {dictionary.unk()}
    assert marked.count(dictionary.unk()) == {"gpt2": 0, "word_level": 5}.get(kind, 1)
    if kind in ("roberta", "gpt2"):
        assert (
            dictionary.string(marked).replace(" ", "").replace("Ġ", " ")
            == f"the {' '.join(marks)} a"
        )
    # As a worker of "prepare text" has it, and an export.
    for copy in (
        pickle.loads(pickle.dumps(dictionary)),
        parse_tokenizer(dictionary.to_json(), "a"),
    ):
        assert copy.encode([f"the {' '.join(marks)} a"])[0].tolist() == marked
