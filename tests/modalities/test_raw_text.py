"""The fast ways from raw text to ids give the plain ways' ids, and do each piece of work once."""

import random
import re
import sys

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, trainers

from taskdata.corpus.text_corpus import TextCorpus, TextTable
from taskdata.modalities.text import raw, words
from taskdata.modalities.text.tokenizer import TokenizerDictionary
from tests.support.loading import make_task
from tests.support.text import blocks

SPACES = [chr(code) for code in range(sys.maxunicode + 1) if chr(code).isspace()]
ODD = ["\0", "\x08", "\x0e", "\x1b", "!", "\xa1", "é", "\u180e", "\u200b", "\u3001", "中", "😀"]
# Alike up to either side of each eighth byte, and past the last that is compared.
STEMS = ["a" * size for size in (1, 7, 8, 15, 16, 47, 48)]
TEXTS = st.lists(
    st.lists(st.sampled_from([*SPACES, *ODD, *STEMS, "\ud800", *" " * 20])).map("".join), min_size=1
)


def spelt(split):
    flat, ends = [split.words[place] for place in split.places], split.counts.cumsum()
    return [flat[end - count : end] for end, count in zip(ends, split.counts, strict=True)]


@pytest.mark.parametrize("scatter", [words._SCATTER, np.uint64(0)], ids=["hashed", "colliding"])
@given(texts=TEXTS)
def test_words_are_those_that_python_finds(scatter, texts):
    texts = [*texts, *texts, "x".join(SPACES), " ".join(s + o for s in STEMS for o in ODD)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(words, "FEWEST_CHARACTERS", 0)
        patch.setattr(words, "_SCATTER", scatter)
        assert spelt(words.split_texts(texts)) == [text.split() for text in texts]
        cut = [re.split(r"(?<=\S)(?= )", text) if text else [] for text in texts]
        assert spelt(words.split_before_spaces(texts)) == cut


def test_white_space_alone_has_no_words():
    assert spelt(words.split_texts(["", " \u3000" * words.FEWEST_CHARACTERS])) == [[], []]


def test_a_repeated_word_becomes_a_string_once():
    texts = [" ".join(f"{'w' * (n % 40)}{n}" for n in range(100))] * 500
    for split in (words.split_texts(texts), words.split_before_spaces(texts)):
        assert len(split.places) == 50_000
        assert len(split.words) < 1000


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def counted(self, *arguments, **options):
        calls.append(arguments)
        return original(self, *arguments, **options)

    monkeypatch.setattr(owner, name, counted)
    return calls


def test_text_is_read_once_to_count_and_binarise_it(command, tmp_path, monkeypatch):
    (data := tmp_path / "data").mkdir()
    (data / "train.txt").write_text("a b a\n" * 50)
    passes = counting(monkeypatch, TextTable, "lines")
    corpora = counting(monkeypatch, TextCorpus, "__init__")
    make_task("masked_lm", f"task.data={data}")
    assert len(passes) == 1
    assert len(corpora) == 2  # The task's, for its dictionary, and the dataset's.
    command("prepare", "text", data, "--out", tmp_path / "out")
    assert len(passes) == 2


def test_more_words_than_two_bytes_can_number_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(raw, "_BATCH_LINES", 100)
    lines = [
        f"<s> {' '.join(f'w{n}' for n in range(at, at + 200))}" for at in range(0, 70_000, 175)
    ]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    dictionary, found = blocks(tmp_path, "task.sample_break_mode=eos")
    twice = sorted(f"w{at + n}" for at in range(175, 70_000, 175) for n in range(25))
    assert dictionary.symbols[4 : 4 + len(twice)] == twice
    assert [dictionary.string(row[1:-1]) for row in found] == [
        line.replace("<s>", "<unk>") for line in lines
    ]


PARTS = [
    "a",
    "b",
    "Ab",
    "'s",
    "1",
    ".",
    "\u0301",
    "¨",
    "Σ",
    "中",
    "\0",
    "\n",
    "\xa0",
    "<m>",
    "</s>",
]
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
BERT = pre_tokenizers.BertPreTokenizer()
# A normalizer, a pre-tokenizer, an added token, and whether words can be tokenised apart.
KINDS = {
    "gpt2": (None, BYTES, AddedToken("<m>", lstrip=True), True),
    "prefixed": (normalizers.NFC(), pre_tokenizers.ByteLevel(), AddedToken("<m>"), True),
    "bert": (normalizers.BertNormalizer(), BERT, AddedToken("ab", single_word=True), True),
    "words": (normalizers.Lowercase(), pre_tokenizers.Whitespace(), AddedToken("<m>"), True),
    "split": (None, pre_tokenizers.WhitespaceSplit(), AddedToken("<m>", lstrip=True), True),
    "no regex": (None, pre_tokenizers.ByteLevel(use_regex=False), AddedToken("<m>"), False),
    "no pre-tokenizer": (None, None, AddedToken("<m>"), False),
    "strips": (normalizers.Strip(), BYTES, AddedToken("<m>"), False),
    "cleans": (normalizers.BertNormalizer(), BYTES, AddedToken("<m>"), False),
    "takes spaces": (None, BYTES, AddedToken("<m>", rstrip=True), False),
    "two words": (None, BERT, AddedToken("a b"), False),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_tokenizer_sees_a_word_once_where_that_gives_the_same_ids(kind, monkeypatch):
    chance, tokenizer = random.Random(0), tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    texts = ["".join(chance.choices([*PARTS, *" " * 9], k=n % 30)) for n in range(300)]
    tokenizer.normalizer, tokenizer.pre_tokenizer, added, is_apart = KINDS[kind]
    trainer = trainers.BpeTrainer(special_tokens=["<unk>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_tokens([added])
    dictionary = TokenizerDictionary(tokenizer, kind)
    alone = [dictionary.encode([text])[0].tolist() for text in texts]
    for text, ids in zip(texts, alone, strict=True):
        assert dictionary.eos() not in ids
        assert "</s>" in text or ids == tokenizer.encode(text).ids

    calls = counting(monkeypatch, TokenizerDictionary, "_each_encoded")
    ids, counts = dictionary.encode(texts * 10)
    assert [row.tolist() for row in np.split(ids, counts.cumsum()[:-1])] == alone * 10
    seen = len("".join(calls[0][1])) / len("".join(texts * 10))
    assert seen < 0.2 if is_apart else seen == 1
